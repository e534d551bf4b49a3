/* The recurrence of RWKV-7, as graph/ops/wkv7.py sets it out. x and its gradient are [tokens, 6, heads, width];
   y, z and their gradients are [tokens, heads, width].

   A task is one head of one segment, whose matrix stays in L1. Every sweep over the tokens repeats the same step, on the
   state or its gradient, laid one way or the other so that no sum runs across the lanes of a vector. */
#include "functions.h"
#include "tile.h"

enum { R, LOG_W, K, V, KAPPA, B };
enum { MAX_WIDTH = 128 };

static const float ZEROS[MAX_WIDTH];

/* The matrix fades, and gains two outer products; then two weighted sums of its rows are taken. */
typedef struct {
    const float *log_decay;
    struct {
        const float *down, *across;
    } gains[2];
    struct {
        const float *weights;
        float *result;
    } sums[2];
} step;

typedef enum { KEYS_DOWN, KEYS_ACROSS } lie; /* the decay goes with the keys */

typedef struct {
    const segment *segment;
    int64_t index, heads, width, stride, first, last;
    float *matrix; /* [width, stride] */
    float *unwanted;
} head;

/* The columns from `j` on. `vectors` and `keys` are constants at each use, so all but the matrix stays in registers. */
INLINE void step_strip(int vectors, lie keys, const head *h, const step *s, const float *decay, int64_t j) {
    vec fade[TILE_VECTORS], across[2][TILE_VECTORS], sums[2][TILE_VECTORS];
    int64_t width = h->width, stride = h->stride;
    UNROLL for (int v = 0; v < vectors; v++) {
        fade[v] = load(decay + j + v * LANES);
        UNROLL for (int n = 0; n < 2; n++) {
            across[n][v] = load_upto(s->gains[n].across + j + v * LANES, width - j - v * LANES);
            sums[n][v] = splat(0);
        }
    }
    const step own = *s; /* which no store can alias */
    float *line = h->matrix + j;
    for (int64_t i = 0; i < width; i++, line += stride) {
        float row_fade = decay[i], down[] = {own.gains[0].down[i], own.gains[1].down[i]};
        float weights[] = {own.sums[0].weights[i], own.sums[1].weights[i]};
        UNROLL for (int v = 0; v < vectors; v++) {
            vec m = load(line + v * LANES) * (keys == KEYS_DOWN ? splat(row_fade) : fade[v]);
            UNROLL for (int n = 0; n < 2; n++) m += across[n][v] * down[n];
            UNROLL for (int n = 0; n < 2; n++) sums[n][v] += m * weights[n];
            store(line + v * LANES, m);
        }
    }
    UNROLL for (int v = 0; v < vectors; v++)
        UNROLL for (int n = 0; n < 2; n++)
            store_upto(own.sums[n].result + j + v * LANES, width - j - v * LANES, sums[n][v]);
}

static void take_step(const head *h, lie keys, const step *s) {
    float decay[MAX_WIDTH];
    for (int64_t j = 0; j < h->width; j += LANES) store(decay + j, vexp(load_upto(s->log_decay + j, h->width - j)));
#define STRIPS(vectors)                                                                                                \
    for (; j + (vectors) * LANES <= h->stride; j += (vectors) * LANES)                                                 \
        keys == KEYS_DOWN ? step_strip(vectors, KEYS_DOWN, h, s, decay, j)                                             \
                          : step_strip(vectors, KEYS_ACROSS, h, s, decay, j)
    int64_t j = 0;
    STRIPS(TILE_VECTORS);
    if (TILE_VECTORS > 2) STRIPS(2);
    STRIPS(1);
}

/* One of the head's vectors. Tokens lie too far apart for the processor to foresee, so a later one's is fetched. */
INLINE float *vector_at(const head *h, const uz_tensor *t, int part, int64_t token, int direction) {
    float *vector = row(t, token) + (part * h->heads + h->index) * h->width;
    for (int64_t j = 0; j < h->width; j += 16) __builtin_prefetch(vector + direction * WKV_AHEAD * t->strides[0] + j);
    return vector;
}

/* Within a sweep, which has `h` and a `direction`. Past the segment's ends, zeros are read and results are dropped. */
#define INSIDE(token) ((token) >= h->first && (token) <= h->last)
#define IN(t, part, token) (INSIDE(token) ? vector_at(h, t, part, token, direction) : ZEROS)
#define OUT(t, part, token) (INSIDE(token) ? vector_at(h, t, part, token, direction) : h->unwanted)

static head head_of(const call *c, int64_t task, float *scratch) {
    int64_t heads = c->t[0].shape[2], width = c->t[0].shape[3];
    const segment *s = (const segment *)row(&c->t[1], task / heads);
    return (head){s, task % heads, heads, width, round_up(width, LANES), s->start, s->start + s->length - 1,
                  .matrix = scratch + MAX_WIDTH, .unwanted = scratch};
}

static void clear(const head *h) { fill_floats(h->matrix, 0, h->width * h->stride); }

/* Each step gives y, and the next token's z. So it starts a token early, with a step that changes nothing. */
static void sweep_forward(const head *h, const uz_tensor *x, const uz_tensor *y, const uz_tensor *z) {
    const int direction = 1;
    for (int64_t t = h->first - 1; t <= h->last; t++)
        take_step(h, KEYS_DOWN,
                  &(step){IN(x, LOG_W, t),
                          {{IN(x, B, t), IN(z, 0, t)}, {IN(x, K, t), IN(x, V, t)}},
                          {{IN(x, R, t), OUT(y, 0, t)}, {IN(x, KAPPA, t + 1), OUT(z, 0, t + 1)}}});
}

static void heads_forward(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const uz_tensor *y = &c->t[c->op->tensor_count - 2];
    for (int64_t task = begin; task < end; task++) {
        head h = head_of(c, task, scratch);
        float *kept = c->op->ints[0] ? row(&c->t[2], h.segment->slot) + h.index * h.width * h.width : NULL;
        if (kept && h.segment->first_position) copy_padded(h.width, h.width, kept, h.width, h.matrix, h.stride);
        else clear(&h);
        sweep_forward(&h, &c->t[0], y, y + 1);
        for (int64_t i = 0; kept && i < h.width; i++) copy_floats(kept + i * h.width, h.matrix + i * h.stride, h.width);
    }
}

/* The state's gradient, once each way: for the gradients of v and z, and then for those of k and b. */
static void sweep_back(const head *h, const uz_tensor *x, const uz_tensor *z, const uz_tensor *dy, const uz_tensor *dx,
                       const uz_tensor *dz) {
    const int direction = -1;
    clear(h);
    for (int64_t t = h->last; t >= h->first; t--)
        take_step(h, KEYS_DOWN,
                  &(step){IN(x, LOG_W, t + 1),
                          {{IN(x, KAPPA, t + 1), IN(dz, 0, t + 1)}, {IN(x, R, t), IN(dy, 0, t)}},
                          {{IN(x, K, t), OUT(dx, V, t)}, {IN(x, B, t), OUT(dz, 0, t)}}});
    clear(h);
    for (int64_t t = h->last; t >= h->first; t--)
        take_step(h, KEYS_ACROSS,
                  &(step){IN(x, LOG_W, t + 1),
                          {{IN(dz, 0, t + 1), IN(x, KAPPA, t + 1)}, {IN(dy, 0, t), IN(x, R, t)}},
                          {{IN(x, V, t), OUT(dx, K, t)}, {IN(z, 0, t), OUT(dx, B, t)}}});
}

/* The state again: for the gradients of r and kappa, and with all the others at hand, for that of the decay. */
static void sweep_again(const head *h, const uz_tensor *x, const uz_tensor *z, const uz_tensor *dy, const uz_tensor *dx,
                        const uz_tensor *dz) {
    const int direction = 1;
    clear(h);
    fill_floats(OUT(dx, KAPPA, h->first), 0, h->width);
    fill_floats(OUT(dx, LOG_W, h->first), 0, h->width);
    for (int64_t t = h->first; t <= h->last; t++) {
        take_step(h, KEYS_ACROSS,
                  &(step){IN(x, LOG_W, t),
                          {{IN(z, 0, t), IN(x, B, t)}, {IN(x, V, t), IN(x, K, t)}},
                          {{IN(dy, 0, t), OUT(dx, R, t)}, {IN(dz, 0, t + 1), OUT(dx, KAPPA, t + 1)}}});
        const float *before = IN(dx, LOG_W, t), *log_w = IN(x, LOG_W, t + 1);
        const float *factors[][2] = {{IN(x, K, t), IN(dx, K, t)},
                                     {IN(x, B, t), IN(dx, B, t)},
                                     {IN(x, R, t), IN(dx, R, t)},
                                     {IN(x, KAPPA, t + 1), IN(dx, KAPPA, t + 1)}};
        float *after = OUT(dx, LOG_W, t + 1);
        for (int64_t j = 0, left = h->width; left > 0; j += LANES, left -= LANES) {
            vec terms[4];
            UNROLL for (int n = 0; n < 4; n++)
                terms[n] = load_upto(factors[n][0] + j, left) * load_upto(factors[n][1] + j, left);
            vec sum = load_upto(before + j, left) + (terms[0] + terms[1] - terms[2] - terms[3]);
            store_upto(after + j, left, pick(load_upto(log_w + j, left) < logf(WIPING_DECAY), splat(0), sum));
        }
    }
}

static void heads_back(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    for (int64_t task = begin; task < end; task++) {
        head h = head_of(c, task, scratch);
        sweep_back(&h, &c->t[0], &c->t[2], &c->t[3], &c->t[4], &c->t[5]);
        sweep_again(&h, &c->t[0], &c->t[2], &c->t[3], &c->t[4], &c->t[5]);
    }
}

/* x, segments, and in decoding kept [slots, heads, width, width]; y, z. ints: keeps. */
void wkv7(call *c) { for_each_head(c, c->t->shape[2], c->t->shape[3] * c->t->shape[3], heads_forward); }

/* x, segments, z, the gradient of y; the gradients of x and z. */
void wkv7_grad(call *c) { for_each_head(c, c->t->shape[2], c->t->shape[3] * c->t->shape[3], heads_back); }
