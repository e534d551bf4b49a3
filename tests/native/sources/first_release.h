/* The declarations of the first uzaleat.h. Never change them. */
#include <stddef.h>
#include <stdint.h>
enum { UZALEAT_ABI_VERSION = 1 };
typedef struct ModelMetrics {
    uint64_t step;
    float loss;
    float ppl;
    uint64_t fl_updates;
    uint64_t gpu_calls;
    uint64_t cpu_fallbacks;
    char custom_info[256];
} ModelMetrics;
void model_init(int hidden_size, int num_layers, int vocab_size, int context_size, int tt_rank, int num_experts,
                int window_size, int update_interval);
float model_train_step(const int *input, const int *target, int seq_len, float learning_rate, ModelMetrics *metrics);
int model_generate(const int *prompt, int prompt_len, int *output, int max_tokens, float temperature, float top_p);
void model_save(const char *path);
void model_load(const char *path);
void model_cleanup(void);
size_t model_get_tokenizer_size(void);
void model_get_tokenizer_data(char *buffer, size_t size);
void model_load_holdout(const char *path);
int model_abi_version(void);
const char *model_last_error(void);
void model_seed(uint64_t seed);
const char *model_describe(void);
void model_set(const char *name, const char *value);
float model_train_batch(const int *input, const int *target, const int *bounds, int segments, float learning_rate,
                        ModelMetrics *metrics);
void model_score(const int *input, const int *target, const int *bounds, int segments, float *losses);
void model_logits(const int *tokens, int count, int position, float *logits);
typedef uint64_t UzTensor;
enum { UZ_OK = 0, UZ_FAILED = 1 };
enum { UZ_FLOAT32 = 0, UZ_INT32 = 1 };
enum { UZ_MAX_RANK = 6, UZ_TOKENS = -2 };
enum { UZ_NIL = 0, UZ_BOOL = 1, UZ_INT = 2, UZ_REAL = 3, UZ_TEXT = 4, UZ_TENSOR = 5, UZ_INTS = 6, UZ_LIST = 7 };
typedef struct UzValue {
    const char *name;
    int kind;
    int count;
    int64_t integer;
    double real;
    const char *text;
    UzTensor tensor;
    const int64_t *ints;
    const struct UzValue *items;
} UzValue;
typedef struct UzHost {
    size_t size;
    const char *(*last_error)(void);
    int (*create)(const int64_t *shape, int rank, int dtype, UzTensor *result);
    int (*upload)(UzTensor variable, const void *data, size_t bytes);
    int (*read)(UzTensor tensor, void *data, size_t bytes);
    int (*release)(UzTensor tensor);
    int (*shape)(UzTensor tensor, int64_t *shape, int *rank, int *dtype);
    int (*op)(const char *name, const UzValue *arguments, int count, UzTensor *results, int *result_count);
    int (*gradients)(UzTensor loss, const UzTensor *tensors, int count, UzTensor *results);
    int (*assign)(const UzTensor *variables, const UzTensor *values, int count);
} UzHost;
void model_attach(const UzHost *host);
UzTensor model_forward(UzTensor tokens, UzTensor *extra_loss);
