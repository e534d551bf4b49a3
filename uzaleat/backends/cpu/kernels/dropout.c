/* x, the random state (seed, step, first token); y. Both are dense.
   ints: the threshold under which a hash drops its element, elements per token, salt. reals: the factor on the rest. */
#include "kernel.h"

INLINE uvec scramble(uvec x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

static void drop_vectors(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const uint32_t *random = c->t[1].data, threshold = c->op->ints[0], first = random[2] * (uint32_t)c->op->ints[1];
    uvec key = scramble(scramble(scramble((uvec){0} + random[0]) + random[1]) + (uint32_t)c->op->ints[2]);
    const float *x = c->t[0].data, factor = c->op->reals[0];
    float *y = c->t[2].data;
    for (int64_t i = begin * LANES, count = element_count(&c->t[0]); i < end * LANES; i += LANES) {
        uvec place = (uvec)lane_index() + (first + (uint32_t)i);
        ivec kept = scramble(place * 0x9e3779b1u ^ key) >= threshold;
        store_upto(y + i, count - i, pick(kept, load_upto(x + i, count - i) * factor, splat(0)));
    }
}

void dropout(call *c) { for_each(c, ceil_div(element_count(&c->t[0]), LANES), LANES, drop_vectors); }
