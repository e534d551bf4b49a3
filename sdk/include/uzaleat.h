/* The uzaLEAT plugin ABI. This header is its specification; a plugin needs neither it nor any library of ours.

   A plugin is a shared library that exports, with C linkage, either the five required functions or model_forward.
   All else is optional.

   Order:    model_abi_version, model_attach, model_set and model_describe, model_seed, model_init, model_load,
             model_load_holdout; then training, generation and saving in any order; model_cleanup last.
   Threads:  the host makes one call at a time. Call the host table only from within such a call, on its thread.
   Pointers: unless a comment says otherwise, the caller owns the memory, and it is valid until the call returns.
   Text:     UTF-8, ended by a zero byte. */
#ifndef UZALEAT_H
#define UZALEAT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* BEGIN PLAIN DECLARATIONS: the host reads from here to the end mark, so no preprocessor line may stand between. */

enum { UZALEAT_ABI_VERSION = 1 };

/* The host's one struct, zeroed at first and kept between calls. It shows what the plugin puts here. */
typedef struct ModelMetrics {
    uint64_t step;
    float loss;
    float ppl;
    uint64_t fl_updates;
    uint64_t gpu_calls;
    uint64_t cpu_fallbacks;
    char custom_info[256]; /* it may lack its terminator */
} ModelMetrics;

/* ---- The five required functions ---- */

/* Makes a fresh model. On resuming and chatting it gets the stored sizes, and model_load follows. */
void model_init(int hidden_size, int num_layers, int vocab_size, int context_size, int tt_rank, int num_experts,
                int window_size, int update_interval);

/* Learns from one sequence of one document, at most context_size long. target[i] is the token after input[i].
   Returns the mean loss per token. */
float model_train_step(const int *input, const int *target, int seq_len, float learning_rate, ModelMetrics *metrics);

/* Writes the continuation alone to `output`, which has room for max_tokens, and returns its length. The host cuts it
   at the stop token. A temperature of 0 asks for the likeliest token. */
int model_generate(const int *prompt, int prompt_len, int *output, int max_tokens, float temperature, float top_p);

/* The whole state, in a format of the plugin's own. The path is temporary: the bytes go into the model file. */
void model_save(const char *path);
void model_load(const char *path);

/* ---- Optional functions ---- */

/* Runs once, on every way out but a crash. */
void model_cleanup(void);

/* A tokenizer.json or tokenizer.bin, for a model file of the plugin's own format. A size of 0 means none. */
size_t model_get_tokenizer_size(void);
void model_get_tokenizer_data(char *buffer, size_t size);

/* The held-out records, as JSONL. The file lasts until training ends. */
void model_load_holdout(const char *path);

/* ---- Extensions ---- */

/* Return UZALEAT_ABI_VERSION. A host that is older than that refuses the plugin before any other call. */
int model_abi_version(void);

/* Asked after every other call: why that call failed, or NULL. The plugin owns the text, until its next call. */
const char *model_last_error(void);

/* Seeds the plugin's randomness: before model_init, for its weights, and again before each generation. */
void model_seed(uint64_t seed);

/* JSON: {"settings": {"heads": 4}, "defaults": {"hidden": 64, "lr": 0.003}}. It is asked before model_init, and again
   after. The plugin owns the text, until its next call. */
const char *model_describe(void);

/* Gives a value from --set, or one of the sizes by its flag's name, such as proj_rank. Ignore unknown names. */
void model_set(const char *name, const char *value);

/* One step on a whole batch, in place of model_train_step. Sequence i is tokens bounds[i] to bounds[i + 1], so the
   batch has bounds[segments] tokens. A target of -1 is not to be scored. Returns the mean loss of the others. */
float model_train_batch(const int *input, const int *target, const int *bounds, int segments, float learning_rate,
                        ModelMetrics *metrics);

/* Writes the loss, in nats, of each scored token of such a batch to its place in `losses`. Learns nothing. */
void model_score(const int *input, const int *target, const int *bounds, int segments, float *losses);

/* Reads `count` tokens and writes vocab_size logits for the next. `position` is 0 to start afresh, and otherwise the
   number of tokens read since then. Together they never pass context_size. */
void model_logits(const int *tokens, int count, int position, float *logits);

/* For --cluster, which averages the weights of all ranks. They are `count` floats, in any order that stays the same.
   An optimiser's state is best left out, and then stays each rank's own. */
size_t model_get_weight_count(void);
void model_get_weights(float *weights, size_t count);
void model_set_weights(const float *weights, size_t count);

/* ---- The host table ---- */

/* A tensor on the host's device; 0 is none. Each one that the host gives is the plugin's to release.
   Tensors are lazy: an op only notes what to do, and sees its variables as they are when it is read or assigned. */
typedef uint64_t UzTensor;

enum { UZ_OK = 0, UZ_FAILED = 1 };
enum { UZ_FLOAT32 = 0, UZ_INT32 = 1 };
enum { UZ_MAX_RANK = 6, UZ_TOKENS = -2 }; /* in a shape, UZ_TOKENS is the token axis */
enum { UZ_NIL = 0, UZ_BOOL = 1, UZ_INT = 2, UZ_REAL = 3, UZ_TEXT = 4, UZ_TENSOR = 5, UZ_INTS = 6, UZ_LIST = 7 };

/* An argument of an op. `kind` says which of the fields count. */
typedef struct UzValue {
    const char *name; /* NULL for an argument by position */
    int kind;
    int count;                   /* of `ints` or `items` */
    int64_t integer;             /* UZ_BOOL, UZ_INT */
    double real;                 /* UZ_REAL */
    const char *text;            /* UZ_TEXT */
    UzTensor tensor;             /* UZ_TENSOR */
    const int64_t *ints;         /* UZ_INTS: a shape */
    const struct UzValue *items; /* UZ_LIST */
} UzValue;

/* It only ever grows at its end: a function exists if its offset is below `size`. All return UZ_OK or UZ_FAILED. */
typedef struct UzHost {
    size_t size;

    /* Why the last call failed. The host owns the text, until the next failure. */
    const char *(*last_error)(void);

    /* A variable of zeros, which stays on the device. */
    int (*create)(const int64_t *shape, int rank, int dtype, UzTensor *result);
    /* Fills a variable or parameter, and reads any tensor, densely in row-major order. `bytes` must be its size. */
    int (*upload)(UzTensor variable, const void *data, size_t bytes);
    int (*read)(UzTensor tensor, void *data, size_t bytes);
    /* Ends the handle. Tensors that were made from it stay good. */
    int (*release)(UzTensor tensor);
    /* `shape` has room for UZ_MAX_RANK. */
    int (*shape)(UzTensor tensor, int64_t *shape, int *rank, int *dtype);

    /* Any tensor function by name, `param` too. Most give one result; `split` gives several. `*result_count` is the
       room in `results` on the way in, and their number on the way out. */
    int (*op)(const char *name, const UzValue *arguments, int count, UzTensor *results, int *result_count);
    /* The gradient of the one number `loss` for each of `count` tensors. */
    int (*gradients)(UzTensor loss, const UzTensor *tensors, int count, UzTensor *results);
    /* Computes all the values, and then stores each in its variable or parameter. */
    int (*assign)(const UzTensor *variables, const UzTensor *values, int count);

    /* Sets *result to 1 if the tensors are on a Vulkan device, else to 0. */
    int (*on_gpu)(int *result);
    /* On a Vulkan device, runs `main` of a compute shader in groups[0] x groups[1] x groups[2] workgroups. Variable i
       is the storage buffer at set 0, binding i, densely in row-major order. The shader must stay within them. */
    int (*dispatch)(const uint32_t *spirv, size_t spirv_bytes, const UzTensor *variables, int count,
                    const void *push_constants, size_t push_bytes, const uint32_t *groups);

    /* The tensor function `scan`. It calls `step` once, with one token's `state_count` states and then its
       `input_count` inputs. The step writes as many new states and then its outputs, `room` at most, to `results`, and
       returns their number, or -1 if it failed. The handles that it gets are its own, and those that it writes become
       the host's. `*output_count` is the room in `outputs` on the way in, and their number on the way out. */
    int (*scan)(int (*step)(void *context, const UzTensor *arguments, UzTensor *results, int room), void *context,
                const UzTensor *states, int state_count, const UzTensor *inputs, int input_count, UzTensor *outputs,
                int *output_count);
} UzHost;

/* The table is the host's, and valid until model_cleanup returns. */
void model_attach(const UzHost *host);

/* Builds the logits [tokens, vocab_size] from the token ids [tokens], on the host table. The host calls it once, after
   model_init, and supplies gradients, optimiser, decoding and saving. It takes over the handle that is returned, and
   any that is put in `extra_loss`: one number that is added to the loss in training. */
UzTensor model_forward(UzTensor tokens, UzTensor *extra_loss);

/* END PLAIN DECLARATIONS */

/* ---- Ops from packs ---- */

/* The C kernel of an op; `UzOpKernel name;` declares one. inputs[i] has `rows` rows of widths[i] floats, end to end,
   or if that tensor is shared, widths[i] floats in all. The width after the inputs' is that of `result`, of which the
   kernel writes every element. `numbers` are the op's fields, in order.
   Several threads call it at once, each on rows of its own. No pointer is aligned to more than a float. */
typedef void UzOpKernel(int64_t rows, const float *const *inputs, const int64_t *widths, const double *numbers,
                        float *result);

/* Likewise for a sequence op. A call has the next `tokens` tokens of one segment, and updates `state`, which is zeros
   at the segment's start. Several threads call it at once, each on a segment of its own. */
typedef void UzSequenceKernel(int64_t tokens, const float *const *inputs, const int64_t *widths, const double *numbers,
                              float *result, float *state);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
