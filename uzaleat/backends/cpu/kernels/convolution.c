/* The tokens just before. x, y and their gradients are [tokens, width], and w is [taps, width]. In decoding, a ring
   [slots, rows, width] comes before y. It has the last rows that each slot has seen, each at its position modulo
   `rows`. */
#include "kernel.h"

typedef struct {
    const uz_tensor *x, *segments, *ring, *y;
    int64_t width;
} operands;

static operands operands_of(const call *c, int table) {
    const uz_tensor *y = &c->t[c->op->tensor_count - 1];
    return (operands){c->t, &c->t[table], c->op->ints[0] ? &c->t[table + 1] : NULL, y, row_size(y)};
}

static float *ring_row(const operands *o, const segment *s, int64_t position) {
    return row(o->ring, s->slot) + position % o->ring->shape[1] * o->width;
}

/* The row of x that lies so far before a token, or NULL where the text has none. */
INLINE const float *row_before(const operands *o, const segment *s, int64_t token, int64_t distance) {
    int64_t place = token - distance - s->start;
    if (place >= 0) return place < s->length ? row(o->x, token - distance) : NULL;
    return o->ring && s->first_position + place >= 0 ? ring_row(o, s, s->first_position + place) : NULL;
}

/* Runs `body` over the tokens, and then has the ring take in the last of each segment. */
static void over_tokens(call *c, int table, range_body *body) {
    operands o = operands_of(c, table);
    if (!recurrence_fits(c, table)) return;
    for_each(c, o.y->shape[0], o.width, body);
    for (int64_t index = 0; o.ring && index < o.segments->shape[0]; index++) {
        const segment *s = (const segment *)row(o.segments, index);
        if (!s->first_position) fill_floats(row(o.ring, s->slot), 0, row_size(o.ring));
        for (int64_t i = max64(0, s->length - o.ring->shape[1]); i < s->length; i++)
            copy_floats(ring_row(&o, s, s->first_position + i), row(o.x, s->start + i), o.width);
    }
}

static void shift_rows(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    operands o = operands_of(c, 1);
    for (int64_t token = begin; token < end; token++) {
        const float *source = row_before(&o, segment_of(o.segments, token), token, c->op->ints[1]);
        if (source) copy_floats(row(o.y, token), source, o.width);
        else fill_floats(row(o.y, token), 0, o.width);
    }
}

/* x, segments; y. ints: keeps, the step. */
void shift(call *c) { over_tokens(c, 1, shift_rows); }

enum { MAX_TAPS = 128 };

/* One row of the convolution, which with a `direction` of -1 looks ahead. */
static void convolve(const operands *o, const uz_tensor *w, int64_t token, int direction) {
    const float *sources[MAX_TAPS], *weights[MAX_TAPS];
    const segment *s = segment_of(o->segments, token);
    int count = 0;
    for (int64_t tap = 0; tap < w->shape[0]; tap++) {
        sources[count] = row_before(o, s, token, direction * (w->shape[0] - 1 - tap));
        if (sources[count]) weights[count++] = row(w, tap);
    }
    float *y = row(o->y, token);
    for (int64_t j = 0, left = o->width; left > 0; j += LANES, left -= LANES) {
        vec sum = splat(0);
        for (int i = 0; i < count; i++) sum += load_upto(weights[i] + j, left) * load_upto(sources[i] + j, left);
        store_upto(y + j, left, sum);
    }
}

static void convolve_rows(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    operands o = operands_of(c, 2);
    for (int64_t token = begin; token < end; token++) convolve(&o, &c->t[1], token, 1);
}

/* x, w, segments; y. ints: keeps. */
void causal_conv(call *c) { over_tokens(c, 2, convolve_rows); }

enum { X, W, SEGMENTS, GRAD, GRAD_X, GRAD_W };

static void convolve_rows_back(void *context, int64_t begin, int64_t end, float *scratch) {
    const uz_tensor *t = ((const call *)context)->t;
    operands o = {&t[GRAD], &t[SEGMENTS], NULL, &t[GRAD_X], t[X].shape[1]};
    for (int64_t token = begin; token < end; token++) convolve(&o, &t[W], token, -1);
}

/* An item is a strip of channels, whose sums run over all the tokens in order. */
static void sum_taps(void *context, int64_t begin, int64_t end, float *scratch) {
    const uz_tensor *t = ((const call *)context)->t;
    int64_t taps = t[W].shape[0], first = begin * CONV_STRIP, width = min64(end * CONV_STRIP, t[X].shape[1]) - first;
    for (int64_t tap = 0; tap < taps; tap++) fill_floats(row(&t[GRAD_W], tap) + first, 0, width);
    for (int64_t token = 0; token < t[X].shape[0]; token++) {
        const float *grad = row(&t[GRAD], token) + first;
        for (int64_t j = 0; j < width; j += 16) {
            fetch_ahead(grad + j, ROWS_AHEAD * 4 * t[GRAD].strides[0]);
            fetch_ahead(row(&t[X], token) + first + j, ROWS_AHEAD * 4 * t[X].strides[0]);
        }
        int64_t reach = min64(taps - 1, token - segment_of(&t[SEGMENTS], token)->start);
        for (int64_t distance = 0; distance <= reach; distance++) {
            const float *x = row(&t[X], token - distance) + first;
            float *sums = row(&t[GRAD_W], taps - 1 - distance) + first;
            for (int64_t j = 0, left = width; left > 0; j += LANES, left -= LANES) {
                vec sum = load_upto(sums + j, left) + load_upto(grad + j, left) * load_upto(x + j, left);
                store_upto(sums + j, left, sum);
            }
        }
    }
}

/* x, w, segments, the gradient of y; the gradients of x and w. */
void causal_conv_grad(call *c) {
    int64_t tokens = c->t[X].shape[0], width = c->t[X].shape[1];
    if (!recurrence_fits(c, SEGMENTS)) return;
    for_each(c, tokens, width, convolve_rows_back);
    for_each(c, ceil_div(width, CONV_STRIP), tokens * CONV_STRIP, sum_taps);
}
