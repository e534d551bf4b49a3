/* x; y, which may be x. Both are dense. ints: the axis, and whether the sums run from its end. */
#include "kernel.h"

/* An item has the axis and all after it. */
static void sum_blocks(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    int64_t length = c->t->shape[c->op->ints[0]], inner = size_from(c->t, c->op->ints[0] + 1);
    int64_t step = c->op->ints[1] ? -inner : inner;
    const float *x = c->t[0].data;
    float *y = c->t[1].data;
    for (int64_t block = begin; block < end; block++) {
        int64_t first = (block * length + (step < 0 ? length - 1 : 0)) * inner;
        float sum = 0;
        for (int64_t i = 0; inner == 1 && i < length; i++) y[first + i * step] = sum += x[first + i * step];
        for (int64_t j = 0; inner > 1 && j < inner; j += LANES) {
            vec sums = splat(0);
            for (int64_t i = 0, at = first + j; i < length; i++, at += step)
                store_upto(y + at, inner - j, sums += load_upto(x + at, inner - j));
        }
    }
}

void cumsum(call *c) {
    int64_t block = size_from(c->t, c->op->ints[0]);
    for_each(c, element_count(c->t) / block, block, sum_blocks);
}
