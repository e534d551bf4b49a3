/* A fused program's result, seen as [outer, length, inner], summed or maximised over its middle axis.
   ints: whether to maximise, the length (0 for the live tokens' share), inner. The output is dense.

   The pieces of work depend on the shape alone, so the sums repeat for any number of threads. */
#include "recipe.h"

typedef struct {
    const call *c;
    bool maximise;
    int64_t outer, length, inner;
    int64_t pieces; /* of the outer axis; or, where that is 1, of the length, each with its own row in `out` */
    float *out;
} reduction;

INLINE vec combine(bool maximise, vec a, vec b) { return maximise ? max_or_nan(a, b) : a + b; }
INLINE float identity(bool maximise) { return maximise ? -INFINITY : 0; }

INLINE void fold_along(bool maximise, float *total, const float *values, int64_t count) {
    vec folded = splat(identity(maximise));
    for (int64_t i = 0; i < count; i += LANES)
        folded = combine(maximise, folded, load_or(values + i, count - i, identity(maximise)));
    *total = maximise ? lane_max(max_or_nan(folded, splat(*total))) : *total + lane_sum(folded);
}

INLINE void fold_across(bool maximise, float *totals, const float *values, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        store_upto(totals + i, count - i,
                   combine(maximise, load_upto(totals + i, count - i), load_upto(values + i, count - i)));
}

/* Folds the elements from `first` to `last` into `out`. */
static void fold(const reduction *r, int64_t first, int64_t last, float *out, float *scratch) {
    int64_t group = r->length * r->inner, span = r->inner == 1 ? r->length : r->inner;
    int64_t in_group = first % group, in_span = first % span;
    out += first / group * r->inner;
    for (; first < last; first += PROGRAM_BLOCK) {
        int64_t count = min64(PROGRAM_BLOCK, last - first);
        const float *values = evaluate(r->c, first, count, NULL, scratch);
        for (int64_t done = 0, run; done < count; done += run) {
            run = min64(count - done, span - in_span);
            if (r->inner == 1) fold_along(r->maximise, out, values + done, run);
            else fold_across(r->maximise, out + in_span, values + done, run);
            if ((in_span += run) == span) in_span = 0;
            if ((in_group += run) == group) in_group = 0, out += r->inner;
        }
    }
}

static void fold_pieces(void *context, int64_t begin, int64_t end, float *scratch) {
    const reduction *r = context;
    bool rows = r->outer > 1;
    int64_t count = rows ? r->outer : r->length, size = rows ? r->length * r->inner : r->inner;
    for (int64_t i = begin; i < end; i++)
        fold(r, count * i / r->pieces * size, count * (i + 1) / r->pieces * size, r->out + (rows ? 0 : i * r->inner),
             scratch);
}

void reduce(call *c) {
    const uz_tensor *out = &c->t[c->op->tensor_count - 1];
    int64_t total = element_count(&c->t[0]), inner = c->op->ints[2], outer = element_count(out) / inner;
    reduction r = {c, c->op->ints[0], outer, c->op->ints[1] ? c->op->ints[1] : total / inner, inner, 1, out->data};
    if (!c->op->accumulate) fill_floats(r.out, identity(r.maximise), outer * inner);
    if (total == 0) return;

    int64_t most = outer > 1 ? outer : min64(min64(SUM_PARTS, r.length), SCRATCH_FLOATS / inner);
    r.pieces = max64(1, min64(most, total / TASK_ELEMENTS));
    bool partial = outer == 1 && r.pieces > 1;
    if (partial) fill_floats(r.out = pool_shared_scratch(c->pool), identity(r.maximise), r.pieces * inner);
    parallel_for(c->pool, r.pieces, 1, fold_pieces, &r);
    for (int64_t i = 0; partial && i < r.pieces; i++) fold_across(r.maximise, out->data, r.out + i * inner, inner);
}
