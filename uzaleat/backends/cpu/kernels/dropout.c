/* x, the random state (seed, step, first token); y, which is dense. ints: elements per token, salt. */
#include "kernel.h"

INLINE uvec scramble(uvec x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

typedef struct {
    uvec key;
    uint32_t first; /* the place in the whole batch of this run's first element */
} stream;

INLINE stream stream_of(const call *c) {
    const uint32_t *random = c->t[1].data, per_token = c->op->ints[0], salt = c->op->ints[1];
    return (stream){scramble(scramble(scramble((uvec){0} + random[0]) + random[1]) + salt), random[2] * per_token};
}

INLINE uvec random_bits(const stream *s, int64_t element) {
    return scramble(((uvec)lane_index() + (s->first + (uint32_t)element)) * 0x9e3779b1u ^ s->key);
}

static void drop_vectors(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const stream s = stream_of(c);
    const uint32_t threshold = c->op->ints[2];
    const float *x = c->t[0].data, factor = c->op->reals[0];
    float *y = c->t[2].data;
    for (int64_t i = begin * LANES, count = element_count(&c->t[2]); i < end * LANES; i += LANES) {
        ivec kept = random_bits(&s, i) >= threshold;
        store_upto(y + i, count - i, pick(kept, load_upto(x + i, count - i) * factor, splat(0)));
    }
}

/* x is dense. One more int: the threshold under which a hash drops its element. reals: the factor on the rest. */
void dropout(call *c) { for_each(c, ceil_div(element_count(&c->t[2]), LANES), LANES, drop_vectors); }

static void noise_vectors(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const stream s = stream_of(c);
    float *y = c->t[2].data;
    for (int64_t i = begin * LANES, count = element_count(&c->t[2]); i < end * LANES; i += LANES)
        store_upto(y + i, count - i, to_real((ivec)(random_bits(&s, i) >> 8 | 1)) * 0x1p-24f);
}

/* x is not read. */
void noise(call *c) { for_each(c, ceil_div(element_count(&c->t[2]), LANES), LANES, noise_vectors); }
