/* What every kernel is given. Kernels neither allocate nor exit. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#pragma GCC visibility push(default)
#include "plan.h"
#pragma GCC visibility pop

#include "pool.h"
#include "tuning.h"
#include "vector.h"

typedef struct {
    const uz_instruction *op;
    const uz_tensor *t;
    uz_pool *pool;
    int64_t turn; /* of the innermost loop */
    atomic_bool out_of_range;
    const int *cancelled;
} call;

/* A row of the segment table. */
typedef struct {
    int32_t start, length, first_position, slot;
} segment;

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/* The start of one of `parts` near-equal ranges of `length`, which are cut at multiples of `unit`. */
static inline int64_t cut(int64_t length, int64_t unit, int64_t part, int64_t parts) {
    return min64(length, ceil_div(length, unit) * part / parts * unit);
}

static inline int64_t element_count(const uz_tensor *t) {
    int64_t count = 1;
    for (int axis = 0; axis < t->rank; axis++) count *= t->shape[axis];
    return count;
}

static inline float *row(const uz_tensor *t, int64_t index) { return (float *)t->data + index * t->strides[0]; }

/* Whether every segment lies within `tokens`. If not, the call is marked. */
static inline bool segments_fit(call *c, const uz_tensor *table, int64_t tokens) {
    for (int64_t i = 0; i < table->shape[0]; i++) {
        const segment *s = (const segment *)row(table, i);
        if (s->start < 0 || s->length < 0 || s->first_position < 0 || (int64_t)s->start + s->length > tokens)
            c->out_of_range = true;
    }
    return !c->out_of_range;
}

/* Likewise, whether every segment's slot is one of `slots`. */
static inline bool slots_fit(call *c, const uz_tensor *table, int64_t slots) {
    for (int64_t i = 0; i < table->shape[0]; i++) {
        const segment *s = (const segment *)row(table, i);
        if (s->slot < 0 || s->slot >= slots) c->out_of_range = true;
    }
    return !c->out_of_range;
}

/* Likewise, whether every id is one of `count`. */
bool ids_fit(call *c, const uz_tensor *ids, int64_t count);

/* Runs `body` over `count` items of about `elements` elements each, on as many threads as that is worth. */
static inline void for_each(call *c, int64_t count, int64_t elements, range_body *body) {
    parallel_for(c->pool, count, ceil_div(TASK_ELEMENTS, max64(elements, 1)), body, c);
}

/* As uz_run, on tensors whose live lengths are set. */
int64_t run_all(uz_pool *pool, const uz_instruction *instructions, int64_t count, int64_t turn, double *seconds,
                const int *cancelled);

/* Python asks for a kernel by its name. */
#define EACH_KERNEL(X)                                                                                                 \
    X(map) X(reduce) X(map_loop) X(repeat) X(take) X(put) X(pack_op)                                                   \
    X(matmul) X(quantize) X(rounded_matmul) X(packed_matmul) X(packed_gather) X(gather) X(scatter_add)                 \
    X(top_k) X(order_by_expert) X(expert_matmul) X(expert_contract) X(batched_matmul) X(cumsum)                        \
    X(positions) X(rotate) X(attention) X(attention_grad) X(cached_attention)                                          \
    X(shift) X(kept_shift) X(wkv7) X(wkv7_grad) X(kept_wkv7)                                                           \
    X(dropout) X(noise)                                                                                                \
    X(normalize) X(normalize_grad) X(cross_entropy) X(cross_entropy_grad) X(adamw) X(packed_adamw)

typedef void kernel(call *);
#define DECLARED(name) kernel name;
EACH_KERNEL(DECLARED)
