/* Positions, and their rotary encoding. */
#include "kernel.h"

/* segments; positions [tokens]. */
void positions(call *c) {
    if (!segments_fit(c, &c->t[0], c->t[1].shape[0])) return;
    int32_t *out = c->t[1].data;
    for (int64_t index = 0; index < c->t[0].shape[0]; index++) {
        const segment *s = (const segment *)row(&c->t[0], index);
        for (int64_t i = 0; i < s->length; i++) out[s->start + i] = s->first_position + i;
    }
}

static void rotate_rows(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    int64_t heads = c->t[0].shape[1], width = c->t[0].shape[2], pairs = c->t[1].shape[1];
    float direction = c->op->reals[0];
    for (int64_t token = begin; token < end; token++) {
        for (int64_t i = 0; i < pairs; i += LANES) {
            int64_t left = pairs - i;
            vec cosine = load_upto(row(&c->t[1], token) + i, left);
            vec sine = load_upto(row(&c->t[2], token) + i, left) * direction;
            const float *x = row(&c->t[0], token) + i;
            float *y = row(&c->t[3], token) + i;
            for (int64_t head = 0; head < heads; head++, x += width, y += width) {
                vec low = load_upto(x, left), high = load_upto(x + pairs, left);
                store_upto(y, left, low * cosine - high * sine);
                store_upto(y + pairs, left, high * cosine + low * sine);
            }
        }
        for (int64_t rest = 2 * pairs; 2 * pairs < width && rest < heads * width; rest += width)
            copy_floats(row(&c->t[3], token) + rest, row(&c->t[0], token) + rest, width - 2 * pairs);
    }
}

/* x [tokens, heads, width], cos and sin [tokens, pairs]; y. reals: the direction, 1 or -1. */
void rotate(call *c) { for_each(c, c->t[0].shape[0], c->t[0].shape[1] * c->t[0].shape[2], rotate_rows); }
