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

/* The elements of the axes from `first` on. */
static inline int64_t size_from(const uz_tensor *t, int64_t first) {
    int64_t count = 1;
    for (int64_t axis = first; axis < t->rank; axis++) count *= t->shape[axis];
    return count;
}
static inline int64_t element_count(const uz_tensor *t) { return size_from(t, 0); }
static inline int64_t row_size(const uz_tensor *t) { return size_from(t, 1); }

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

/* Both, for a recurrence whose table is that operand. Next come the state that it may keep, and a tensor of tokens. */
static inline bool recurrence_fits(call *c, int table) {
    const uz_tensor *segments = &c->t[table];
    int64_t tokens = segments[1 + c->op->ints[0]].shape[0];
    return segments_fit(c, segments, tokens) && (!c->op->ints[0] || slots_fit(c, segments, segments[1].shape[0]));
}

/* The last segment that does not start after the token. */
static inline const segment *segment_of(const uz_tensor *table, int64_t token) {
    int64_t low = 0;
    for (int64_t high = table->shape[0] - 1; low < high;) {
        int64_t middle = (low + high + 1) / 2;
        if (((const segment *)row(table, middle))->start <= token) low = middle;
        else high = middle - 1;
    }
    return (const segment *)row(table, low);
}

/* Likewise, whether every id is one of `count`. */
bool ids_fit(call *c, const uz_tensor *ids, int64_t count);

/* Runs `body` over `count` items of about `elements` elements each, on as many threads as that is worth. */
static inline void for_each(call *c, int64_t count, int64_t elements, range_body *body) {
    parallel_for(c->pool, count, ceil_div(TASK_ELEMENTS, max64(elements, 1)), body, c);
}

/* For a recurrence of one tensor, whose items are the heads of each segment, with so large a state. */
static inline void for_each_head(call *c, int64_t heads, int64_t state, range_body *body) {
    int64_t segments = c->t[1].shape[0];
    if (recurrence_fits(c, 1)) for_each(c, segments * heads, c->t[0].shape[0] / max64(segments, 1) * state, body);
}

/* As uz_run, on tensors whose live lengths are set. */
int64_t run_all(uz_pool *pool, const uz_instruction *instructions, int64_t count, int64_t turn, double *seconds,
                const int *cancelled);

/* Python asks for a kernel by its name. */
#define EACH_KERNEL(X)                                                                                                 \
    X(map) X(reduce) X(map_loop) X(repeat) X(take) X(put) X(pack_op) X(pack_recurrence)                                \
    X(matmul) X(quantize) X(rounded_matmul) X(packed_matmul) X(int8_matmul) X(packed_gather) X(gather) X(scatter_add)  \
    X(top_k) X(order_by_expert) X(expert_matmul) X(expert_contract) X(batched_matmul) X(cumsum)                        \
    X(positions) X(rotate) X(attention) X(attention_grad) X(cached_attention)                                          \
    X(shift) X(causal_conv) X(causal_conv_grad) X(linear_attention) X(linear_attention_grad) X(wkv7) X(wkv7_grad)      \
    X(dropout) X(noise)                                                                                                \
    X(normalize) X(normalize_grad) X(cross_entropy) X(cross_entropy_grad) X(adamw) X(packed_adamw)

typedef void kernel(call *);
#define DECLARED(name) kernel name;
EACH_KERNEL(DECLARED)
