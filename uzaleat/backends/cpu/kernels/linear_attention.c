/* Linear attention in chunks, as graph/ops/linear_attention.py sets it out. x and its gradient are [tokens, all parts];
   y, u and dy are [tokens, heads, D]. ints: keeps; each part's heads; each part's width.

   A task is one head of one segment. The backward pass stores no state: one sweep makes the state's gradient, and
   another makes the state again. */
#include "functions.h"
#include "tile.h"

enum { Q, K, V, LOG_DECAY, BETA, PARTS };
enum { C = LINEAR_CHUNK, MAX_K = 256, MAX_D = 512, MAX_STATE = 1 << 16 };
_Static_assert(C % LANES == 0 && C % 4 == 0, "a row of pairs is whole vectors");
enum { PADDED_STATE = MAX_STATE + LANES * (MAX_K + MAX_D + LANES) };
_Static_assert(2 * PADDED_STATE + C * (12 * MAX_K + 6 * MAX_D + 4 * C) <= SCRATCH_FLOATS, "the widest head fits");

/* Matrices have rows of `kw` floats if they are as wide as a key, `dw` if as a value, and else C. Where one has two
   halves, the first is of the queries and the second, from row `n` on, is of e. */
typedef struct {
    const call *c;
    const segment *segment;
    int64_t index, at[PARTS], grad_at[PARTS], width[PARTS], kw, dw;
    int64_t first, n, rows;   /* the chunk's first token; its tokens; those of both halves, if there is a beta */
    float *state, *turned;    /* [K, D], and transposed */
    float *readers, *keys, *decays; /* q and e; k; the decays */
    float *reads, *writes, *fade;   /* the readers times P; k times E; P[last] */
    float *pairs, *slopes;    /* the readers' products with the keys before them, and the gradients of those */
    float *values, *u;        /* results or their gradients, in two halves; u */
    float *sums, *across;     /* as wide as keys, in two halves; keys or values, transposed */
    float *running;           /* the decay's gradient */
} head;

#define EACH_VECTOR(j, width) for (int64_t j = 0; j < (width); j += LANES)

static head head_of(const call *c, int64_t task, float *scratch) {
    const int64_t *counts = &c->op->ints[1], *widths = counts + PARTS;
    int64_t heads = 0, at = 0, grad_at = 0, kw = round_up(widths[K], LANES), dw = round_up(widths[V], LANES);
    for (int part = 0; part < PARTS; part++) heads = max64(heads, counts[part]);
    head h = {c, (const segment *)row(&c->t[1], task / heads), task % heads, .kw = kw, .dw = dw};
    for (int part = 0; part < PARTS; at += counts[part] * widths[part], grad_at += heads * widths[part], part++) {
        h.width[part] = widths[part];
        h.at[part] = at + h.index / (heads / counts[part]) * widths[part];
        h.grad_at[part] = grad_at + h.index * widths[part];
    }
#define TAKE(name, floats) h.name = scratch, scratch += (floats)
    TAKE(state, kw * dw), TAKE(turned, kw * dw), TAKE(fade, kw), TAKE(running, kw);
    TAKE(readers, 2 * C * kw), TAKE(keys, C * kw), TAKE(decays, C * kw), TAKE(reads, 2 * C * kw), TAKE(writes, C * kw);
    TAKE(pairs, 2 * C * C), TAKE(slopes, 2 * C * C), TAKE(values, 2 * C * dw), TAKE(u, C * dw);
    TAKE(sums, 2 * C * kw), TAKE(across, C * max64(kw, dw));
    return h;
}

static const float *part_of(const head *h, int part, int64_t i) { return row(&h->c->t[0], h->first + i) + h->at[part]; }
static float *grad_of(const head *h, int part, int64_t i) { return row(&h->c->t[4], h->first + i) + h->grad_at[part]; }
static float *value_of(const head *h, const uz_tensor *t, int64_t i) {
    return row(t, h->first + i) + h->index * h->width[V];
}
static left_matrix by_rows(const float *data, int64_t stride) { return (left_matrix){data, stride, 1}; }
static left_matrix by_columns(const float *data, int64_t stride) { return (left_matrix){data, 1, stride}; }

/* Tokens lie too far apart for the processor to foresee, so those of the chunk that comes next are fetched. */
static void fetch_next(const float *vector, int64_t width, const uz_tensor *t, int direction) {
    for (int64_t j = 0; j < width; j += 16) fetch_ahead(vector + j, direction * C * 4 * t->strides[0]);
}

/* Takes up the chunk that starts so far into the segment. */
static void begin_chunk(head *h, int64_t offset, int direction) {
    int64_t n = h->n = min64(C, h->segment->length - offset), kw = h->kw, width = h->width[K];
    h->first = h->segment->start + offset, h->rows = h->width[BETA] ? 2 * n : n;
    for (int64_t i = 0; i < n; i++) {
        for (int part = 0; part < PARTS; part++) fetch_next(part_of(h, part, i), h->width[part], h->c->t, direction);
        const float *q = part_of(h, Q, i), *k = part_of(h, K, i), *log_decay = part_of(h, LOG_DECAY, i);
        float beta = h->width[BETA] ? *part_of(h, BETA, i) : 0;
        vec common = h->width[LOG_DECAY] == 1 ? vexp(splat(*log_decay)) : splat(1);
        EACH_VECTOR(j, kw) {
            vec key = load_upto(k + j, width - j);
            store(h->readers + i * kw + j, load_upto(q + j, width - j));
            store(h->readers + (n + i) * kw + j, -beta * key);
            store(h->keys + i * kw + j, key);
            store(h->decays + i * kw + j, h->width[LOG_DECAY] > 1 ? vexp(load_upto(log_decay + j, width - j)) : common);
        }
    }
    const head own = *h; /* which no store can alias */
    EACH_VECTOR(j, kw) {
        vec from_start = splat(1), to_end = splat(1);
        for (int64_t at = j, back = (n - 1) * kw + j; back >= 0; at += kw, back -= kw) {
            from_start *= load(own.decays + at);
            store(own.reads + at, load(own.readers + at) * from_start);
            store(own.reads + n * kw + at, load(own.readers + n * kw + at) * from_start);
            store(own.writes + back, load(own.keys + back) * to_end);
            to_end *= load(own.decays + back);
        }
        store(own.fade + j, from_start);
    }
}

/* With the keys' tokens along the lanes, each key fades from its own token on. That is done for four tokens at a time.
   A key's product with its own e is never read. */
static void find_pairs(const head *h) {
    int64_t n = h->n, kw = h->kw, width = h->width[K];
    if (n == 1) return (void)(*h->pairs = dot(h->readers, h->keys, kw));
    float *faded = h->sums, *across = h->across;
    transpose(n, width, h->keys, kw, across, C, true);
    fill_floats(faded, 0, width * C);
    fill_floats(h->pairs, 0, 2 * n * C);
    EACH_VECTOR(j, n)
        for (int64_t first = j; first < n; first += 4) {
            vec sums[2][4] = {0};
            const float *q = h->readers + first * kw, *e = q + n * kw, *decay = h->decays + first * kw;
            ivec token = lane_index() + (int32_t)(j - first);
            for (int64_t channel = 0; channel < width; channel++) {
                vec keys = load(faded + channel * C + j), fresh = load(across + channel * C + j);
                UNROLL for (int i = 0; i < 4; i++) { /* past the chunk's end, stale rows give sums that are dropped */
                    keys = pick(token == i, fresh, keys * decay[i * kw + channel]);
                    sums[0][i] += keys * q[i * kw + channel];
                    sums[1][i] += keys * e[i * kw + channel];
                }
                store(faded + channel * C + j, keys);
            }
            UNROLL for (int i = 0; i < 4; i++)
                UNROLL for (int half = 0; half < 2; half++)
                    if (first + i < n) store(h->pairs + (half * n + first + i) * C + j, sums[half][i]);
        }
}

static void fade_state(const head *h) {
    if (!h->width[LOG_DECAY]) return;
    float *line = h->state;
    for (int64_t channel = 0, dw = h->dw; channel < h->width[K]; channel++, line += dw) {
        float fade = h->fade[channel];
        EACH_VECTOR(j, dw) store(line + j, load(line + j) * fade);
    }
}

static void write_state(const head *h, const float *u) {
    fade_state(h);
    multiply(h->width[K], h->dw, h->n, by_columns(h->writes, h->kw), u, h->dw, h->state, h->dw, true);
}

static void take_values(const head *h, const uz_tensor *t, float *to, int direction) {
    for (int64_t i = 0; i < h->n; i++) fetch_next(value_of(h, t, i), h->width[V], t, direction);
    copy_padded(h->n, h->width[V], value_of(h, t, 0), t->strides[0], to, h->dw);
}

static void sweep_forward(head *h, const uz_tensor *y, const uz_tensor *notes) {
    int64_t dw = h->dw, width = h->width[V];
    for (int64_t offset = 0; offset < h->segment->length; offset += C) {
        begin_chunk(h, offset, 1);
        find_pairs(h);
        int64_t n = h->n;
        float *u = h->values + n * dw;
        multiply(h->rows, dw, h->width[K], by_rows(h->reads, h->kw), h->state, dw, h->values, dw, false);
        if (!h->width[BETA]) copy_padded(n, width, part_of(h, V, 0), h->c->t->strides[0], u, dw);
        for (int64_t i = 0; h->width[BETA] && i < n; i++) {
            const float *v = part_of(h, V, i), beta = *part_of(h, BETA, i);
            EACH_VECTOR(j, dw) store(u + i * dw + j, load(u + i * dw + j) + beta * load_upto(v + j, width - j));
            multiply(1, dw, i, by_rows(h->pairs + (n + i) * C, C), u, dw, u + i * dw, dw, true);
        }
        multiply(n, dw, n, by_rows(h->pairs, C), u, dw, h->values, dw, true);
        write_state(h, u);
        for (int64_t i = 0; i < n; i++) {
            copy_floats(value_of(h, y, i), h->values + i * dw, width);
            copy_floats(value_of(h, notes, i), u + i * dw, width);
        }
    }
}

static void heads_forward(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const uz_tensor *y = &c->t[c->op->tensor_count - 2];
    for (int64_t task = begin; task < end; task++) {
        head h = head_of(c, task, scratch);
        int64_t height = h.width[K], width = h.width[V];
        float *kept = c->op->ints[0] ? row(&c->t[2], h.segment->slot) + h.index * height * width : NULL;
        if (kept && width == h.dw) h.state = kept;
        if (!kept || !h.segment->first_position) fill_floats(h.state, 0, height * h.dw);
        else if (h.state != kept) copy_padded(height, width, kept, width, h.state, h.dw);
        sweep_forward(&h, y, y + 1);
        for (int64_t i = 0; kept && h.state != kept && i < height; i++)
            copy_floats(kept + i * width, h.state + i * h.dw, width);
    }
}

/* With dy and du in `values`: the pairs' gradients, and the products of `rows` rows of `left` with the turned state. */
static void find_slopes(const head *h, const float *left, int64_t rows) {
    transpose(h->n, h->width[V], h->u, h->dw, h->across, C, true);
    multiply(h->rows, h->n, h->width[V], by_rows(h->values, h->dw), h->across, C, h->slopes, C, false);
    transpose(h->width[K], h->width[V], h->state, h->dw, h->turned, h->kw, true);
    multiply(rows, h->kw, h->width[V], by_rows(left, h->dw), h->turned, h->kw, h->sums, h->kw, false);
}

/* The state's gradient. It leaves du in the place of dv, and in that of dk what k gets for writing. */
static void sweep_back(head *h, const uz_tensor *u, const uz_tensor *dy) {
    int64_t kw = h->kw, dw = h->dw;
    fill_floats(h->state, 0, h->width[K] * dw);
    for (int64_t offset = round_up(h->segment->length, C) - C; offset >= 0; offset -= C) {
        begin_chunk(h, offset, -1);
        find_pairs(h);
        take_values(h, dy, h->values, -1);
        take_values(h, u, h->u, -1);
        int64_t n = h->n;
        float *du = h->values + n * dw, *sums = h->sums;
        multiply(n, dw, h->width[K], by_rows(h->writes, kw), h->state, dw, du, dw, false);
        multiply(n, dw, n, by_columns(h->pairs, C), h->values, dw, du, dw, true);
        for (int64_t i = n - 1; h->width[BETA] && i > 0; i--)
            multiply(1, dw, n - i, by_columns(h->pairs + (n + i) * C + i - 1, C), du + i * dw, dw,
                     du + (i - 1) * dw, dw, true);

        find_slopes(h, h->u, n);
        for (int64_t i = n - 1; i > 0; i--) { /* Horner's rule brings in the decays */
            const float *of_q = h->slopes + i * C, *of_e = h->width[BETA] ? of_q + n * C : of_q; /* or e is zero */
            EACH_VECTOR(j, kw) {
                vec q = load(h->readers + i * kw + j), e = load(h->readers + (n + i) * kw + j);
                vec decay = load(h->decays + i * kw + j);
                for (int64_t m = 0; m < i; m++)
                    store(sums + m * kw + j, (load(sums + m * kw + j) + of_q[m] * q + of_e[m] * e) * decay);
            }
        }
        for (int64_t i = 0; i < n; i++) {
            copy_floats(grad_of(h, K, i), sums + i * kw, h->width[K]);
            copy_floats(grad_of(h, V, i), du + i * dw, h->width[V]);
        }
        fade_state(h);
        multiply(h->width[K], dw, h->rows, by_columns(h->reads, kw), h->values, dw, h->state, dw, true);
    }
}

/* With what q and e get for reading in `sums`, less a token's reading of its own key. */
static void finish_token(const head *h, int64_t i) {
    int64_t kw = h->kw, width = h->width[K];
    float *grad_q = grad_of(h, Q, i), *grad_k = grad_of(h, K, i), *grad_decay = grad_of(h, LOG_DECAY, i);
    float own = h->slopes[i * C + i], beta = h->width[BETA] ? *part_of(h, BETA, i) : 0;
    vec through_e = splat(0), total = splat(0);
    EACH_VECTOR(j, kw) {
        vec q = load(h->readers + i * kw + j), k = load(h->keys + i * kw + j), dq = load(h->sums + i * kw + j);
        vec de = h->width[BETA] ? load(h->sums + (h->n + i) * kw + j) : splat(0);
        vec running = pick(load(h->decays + i * kw + j) < WIPING_DECAY, splat(0), load(h->running + j));
        vec dk = load_upto(grad_k + j, width - j);
        store_upto(grad_q + j, width - j, dq + own * k);
        store_upto(grad_k + j, width - j, dk + own * q - beta * de);
        if (h->width[LOG_DECAY] > 1) store_upto(grad_decay + j, width - j, running);
        store(h->running + j, running + (k * (dk + beta * de) - q * dq));
        through_e += k * de, total += running;
    }
    if (h->width[LOG_DECAY] == 1) *grad_decay = lane_sum(total);
    if (!h->width[BETA]) return;
    const float *du = h->values + (h->n + i) * h->dw;
    float *grad_v = grad_of(h, V, i);
    *grad_of(h, BETA, i) = dot(du, part_of(h, V, i), h->width[V]) - lane_sum(through_e);
    EACH_VECTOR(j, h->dw) store_upto(grad_v + j, h->width[V] - j, beta * load(du + j));
}

/* The state again, for all that reads it. */
static void sweep_again(head *h, const uz_tensor *u, const uz_tensor *dy) {
    int64_t kw = h->kw;
    fill_floats(h->state, 0, h->width[K] * h->dw);
    fill_floats(h->running, 0, kw);
    for (int64_t offset = 0; offset < h->segment->length; offset += C) {
        begin_chunk(h, offset, 1);
        int64_t n = h->n;
        take_values(h, dy, h->values, 1);
        take_values(h, u, h->u, 1);
        for (int64_t i = 0; i < n; i++)
            for (int part = K; part <= V; part++) fetch_next(grad_of(h, part, i), h->width[part], &h->c->t[4], 1);
        copy_padded(h->rows - n, h->width[V], grad_of(h, V, 0), h->c->t[4].strides[0], h->values + n * h->dw, h->dw);
        find_slopes(h, h->values, h->rows);
        for (int64_t half = 0; half < h->rows; half += n)
            for (int64_t m = 0; m < n; m++) {
                float *sums = h->sums + half * kw;
                const float *slopes = h->slopes + half * C + m;
                EACH_VECTOR(j, kw) {
                    vec key = load(h->keys + m * kw + j), decay = load(h->decays + m * kw + j);
                    store(sums + m * kw + j, load(sums + m * kw + j) * decay);
                    for (int64_t i = m + 1; i < n; i++)
                        store(sums + i * kw + j, load(sums + i * kw + j) * decay + slopes[i * C] * key);
                }
            }
        for (int64_t i = 0; i < n; i++) finish_token(h, i);
        write_state(h, h->u);
    }
}

static void heads_back(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    for (int64_t task = begin; task < end; task++) {
        head h = head_of(c, task, scratch);
        sweep_back(&h, &c->t[2], &c->t[3]);
        sweep_again(&h, &c->t[2], &c->t[3]);
    }
}

/* x, segments, and in decoding kept [slots, heads, K, D]; y, u. */
void linear_attention(call *c) {
    const uz_tensor *u = &c->t[c->op->tensor_count - 1];
    for_each_head(c, u->shape[1], c->op->ints[1 + PARTS + K] * u->shape[2], heads_forward);
}

/* x, segments, u, the gradient of y; the gradient of x. */
void linear_attention_grad(call *c) {
    for_each_head(c, c->t[2].shape[1], c->op->ints[1 + PARTS + K] * c->t[2].shape[2], heads_back);
}
