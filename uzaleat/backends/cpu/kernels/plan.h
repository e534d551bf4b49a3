/* What Python hands to the kernels. cffi reads this file as it stands, so it holds no preprocessor lines. */

enum { UZ_MAX_RANK = 6, UZ_MAX_OPERANDS = 8, UZ_MAX_VALUES = 32, UZ_MAX_LOOP_VALUES = 96 };

typedef enum {
    UZ_COPY,
    UZ_ADD,
    UZ_SUBTRACT,
    UZ_MULTIPLY,
    UZ_DIVIDE,
    UZ_MAXIMUM,
    UZ_MINIMUM,
    UZ_LESS,
    UZ_LESS_EQUAL,
    UZ_EQUAL,
    UZ_WHERE,
    UZ_SQUARE,
    UZ_SQRT,
    UZ_EXP,
    UZ_LOG,
    UZ_SIN,
    UZ_COS,
    UZ_TANH,
    UZ_SIGMOID,
    UZ_GELU,
    UZ_GELU_SLOPE,
    UZ_NORMAL_CDF,
    UZ_ABS,
    UZ_FLOOR,
    UZ_TRUNC,
    UZ_STOP_GRADIENT,
    UZ_FLOOR_DIVIDE,
    UZ_PRODUCT_REMAINDER,
    UZ_ROUND,
    UZ_XOR
} uz_formula;

typedef struct {
    uint8_t formula, sources[3];
} uz_step;

/* A fused elementwise program. Values are numbered: operands, numbers, then steps. The last is the result. */
typedef struct {
    int32_t operand_count, number_count, step_count;
    float numbers[UZ_MAX_LOOP_VALUES];
    uz_step steps[UZ_MAX_LOOP_VALUES];
} uz_recipe;

typedef struct {
    void *data;
    int32_t rank, is_int;
    int64_t shape[UZ_MAX_RANK], strides[UZ_MAX_RANK]; /* in elements */
    /* With axis >= 0, each run sets shape[0] = clamp(counts[axis] - start, 0, capacity) * factor. */
    int64_t axis, start, capacity, factor;
} uz_tensor;

/* An op from a pack. It has a kernel, or else the plan pauses for `in_python`, which returns 0 if it failed. */
typedef struct {
    void (*kernel)(int64_t rows, const float *const *inputs, const int64_t *widths, const double *numbers, float *result);
    void (*sequence_kernel)(int64_t tokens, const float *const *inputs, const int64_t *widths, const double *numbers,
                            float *result, float *state);
    int (*in_python)(int64_t rows, int64_t segments);
    const char **running, *blame; /* `*running` is `blame` while the kernel runs, so that a crash is laid there */
    int32_t shared[UZ_MAX_OPERANDS];
    int64_t widths[UZ_MAX_OPERANDS];
    double numbers[UZ_MAX_OPERANDS];
} uz_pack_op;

typedef struct uz_instruction {
    int32_t kernel; /* from uz_kernel_number */
    int32_t accumulate, tensor_count;
    uz_tensor *tensors; /* the inputs, then the outputs */
    const uz_recipe *recipe;
    const uz_pack_op *pack_op;
    int64_t ints[12]; /* fixed arguments, which each kernel names */
    double reals[6];
    const struct uz_instruction *body; /* what `repeat` repeats; it has no symbolic axis */
    int64_t body_count;
} uz_instruction;

/* A Format of graph/formats.py. */
typedef struct {
    const char *name;
    int low_bits, high_bits, zero, group, block, has_minimum, factor_bits, factor_zero, scale_bits;
    const int8_t *table; /* of 16 levels, or NULL */
} uz_format;

/* The format that kernels know by that number, or NULL. */
const uz_format *uz_format_numbered(int number);

/* The number of the kernel of that name, or -1. */
int32_t uz_kernel_number(const char *name);

typedef struct uz_pool uz_pool;

enum { UZ_HAS_AVX2 = 1, UZ_HAS_AVX512 = 2 };
int uz_cpu_features(void);

/* Whether this library can multiply in bf16 on this CPU. If not, nothing may ask for `half`. */
int uz_has_bf16(void);

/* The caller's thread counts as one. NULL if memory or threads cannot be had. */
uz_pool *uz_pool_create(int threads);
void uz_pool_destroy(uz_pool *pool);

/* Over all runs that were given `seconds`: how long work was shared out, and how much of that a mean thread worked. */
typedef struct {
    double shared, busy;
} uz_pool_times;
uz_pool_times uz_pool_times_of(const uz_pool *pool);

typedef enum { UZ_FP32, UZ_HALF, UZ_INT8 } uz_precision; /* each has twice the products in a word */

/* Has every thread multiply and add in registers, `rounds` times over, and returns the operations done in a second. */
double uz_peak_flops(uz_pool *pool, int64_t rounds, uz_precision precision);

/* Returns -1, or the index of the instruction that met an id outside its table, or whose `in_python` failed; nothing
   after that one has run. If `seconds` is not NULL, each instruction's time is added to its entry. Another thread may
   set `*cancelled`, and then the next instruction fails without running. */
int64_t uz_run(uz_pool *pool, uz_instruction *instructions, int64_t count, const int64_t *counts, double *seconds,
               const int *cancelled);
