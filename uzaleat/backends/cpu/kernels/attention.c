/* Attention within segments. q, out and their gradients are [tokens, heads, width]; k and v are [tokens, key heads,
   width]; log_sum is [tokens, heads]. ints: causal, window. reals: scale.

   Scores exist a block at a time, as [keys, queries]. With the queries along the vector lanes, the softmax needs no
   sums across lanes, and keys and values are read where they lie, in the activations or in the cache. */
#include "functions.h"
#include "tile.h"

enum { Q, K, V, SEGMENTS };
enum { MAX_WIDTH = 1024, QUERY_VECTORS = QUERY_BLOCK / LANES, SCORES = KEY_BLOCK * QUERY_BLOCK };
_Static_assert(2 * SCORES + 5 * MAX_WIDTH * QUERY_BLOCK <= SCRATCH_FLOATS, "the blocks of the widest head fit");

/* One head's rows. */
typedef struct {
    float *data;
    int64_t stride;
} rows;

/* A block of queries, the keys that any of them sees, and the rule by which each does. */
typedef struct {
    int64_t position, count, lanes; /* of the first query; how many; that, in whole vectors */
    int64_t first_key, last_key;
    int64_t ahead, behind; /* a query sees keys up to this far after and before it */
} sight;

static rows head_rows(const uz_tensor *t, int64_t token, int64_t head) {
    return (rows){row(t, token) + head * t->shape[2], t->strides[0]};
}
static float *at(rows r, int64_t index) { return r.data + index * r.stride; }
static left_matrix plain(rows r, int64_t first) { return (left_matrix){at(r, first), r.stride, 1}; }
static left_matrix transposed(rows r, int64_t first) { return (left_matrix){at(r, first), 1, r.stride}; }

static sight sight_of(const call *c, int64_t position, int64_t count, int64_t keys) {
    int64_t behind = c->op->ints[1] ? min64(c->op->ints[1] - 1, keys) : keys, ahead = c->op->ints[0] ? 0 : behind;
    count = min64(count, QUERY_BLOCK);
    return (sight){position, count, round_up(count, LANES), max64(0, position - behind),
                   min64(keys, position + count + ahead), ahead, behind};
}

/* scores[keys, QUERY_BLOCK] for the keys from `first` on; minus infinity where a query may not look. */
static void score(sight s, rows k, int64_t first, int64_t keys, int64_t width, const float *queries, float *scores) {
    multiply(keys, s.lanes, width, plain(k, first), queries, QUERY_BLOCK, scores, QUERY_BLOCK, false);
    for (int64_t j = 0; j < keys; j++) {
        int64_t own = first + j - s.position; /* the lane of the query at this key's position */
        if (own - s.ahead <= 0 && own + s.behind >= s.count - 1) continue;
        for (int64_t i = 0; i < s.lanes; i += LANES) {
            ivec distance = lane_index() + (int32_t)(i - own);
            float *p = scores + j * QUERY_BLOCK + i;
            store(p, pick((distance >= (int32_t)-s.ahead) & (distance <= (int32_t)s.behind), load(p), splat(-INFINITY)));
        }
    }
}

static void scale_lanes(float *block, int64_t height, int64_t lane, vec factor) {
    for (float *p = block + lane; height--; p += QUERY_BLOCK) store(p, load(p) * factor);
}

/* queries[width, QUERY_BLOCK], times the scale. */
static void take_queries(const call *c, sight s, rows q, int64_t width, float *queries) {
    transpose(s.count, width, q.data, q.stride, queries, QUERY_BLOCK, true);
    for (int64_t i = 0; i < s.lanes; i += LANES) scale_lanes(queries, width, i, splat(c->op->reals[0]));
}

/* One block of queries. The softmax is kept relative to the largest score so far, and rescaled when that rises. */
static void attend(const call *c, sight s, rows q, rows k, rows v, rows out, rows log_sum, float *scratch) {
    int64_t width = c->t[Q].shape[2];
    float *scores = scratch, *queries = scores + SCORES, *mixed = queries + width * QUERY_BLOCK;
    vec peak[QUERY_VECTORS], total[QUERY_VECTORS];
    for (int i = 0; i < QUERY_VECTORS; i++) peak[i] = splat(-3e38f), total[i] = splat(0);
    take_queries(c, s, q, width, queries);

    for (int64_t first = s.first_key; first < s.last_key; first += KEY_BLOCK) {
        int64_t keys = min64(KEY_BLOCK, s.last_key - first);
        score(s, k, first, keys, width, queries, scores);
        for (int64_t i = 0; i < s.lanes / LANES; i++) {
            float *column = scores + i * LANES;
            vec highest = peak[i], sum = splat(0);
            for (int64_t j = 0; j < keys; j++) highest = vmax(load(column + j * QUERY_BLOCK), highest);
            for (int64_t j = 0; j < keys; j++) {
                vec weight = vexp(load(column + j * QUERY_BLOCK) - highest);
                store(column + j * QUERY_BLOCK, weight);
                sum += weight;
            }
            vec fade = vexp(peak[i] - highest);
            if (first > s.first_key) scale_lanes(mixed, width, i * LANES, fade);
            peak[i] = highest, total[i] = total[i] * fade + sum;
        }
        multiply(width, s.lanes, keys, transposed(v, first), scores, QUERY_BLOCK, mixed, QUERY_BLOCK,
                 first > s.first_key);
    }

    for (int64_t i = 0; i < s.lanes / LANES; i++) {
        scale_lanes(mixed, width, i * LANES, 1 / total[i]);
        store(scores + i * LANES, peak[i] + vlog(total[i]));
    }
    transpose(width, s.count, mixed, QUERY_BLOCK, out.data, out.stride, false);
    for (int64_t i = 0; log_sum.data && i < s.count; i++) *at(log_sum, i) = scores[i];
}

static const segment *segment_at(const call *c, int64_t index) { return (const segment *)row(&c->t[SEGMENTS], index); }

/* An item is one head of one segment. */
static void attend_heads(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const uz_tensor *out = &c->t[4], *log_sum = &c->t[5];
    int64_t heads = c->t[Q].shape[1], group = heads / c->t[K].shape[1];
    for (int64_t item = begin; item < end; item++) {
        const segment *s = segment_at(c, item / heads);
        int64_t head = item % heads;
        rows k = head_rows(&c->t[K], s->start, head / group), v = head_rows(&c->t[V], s->start, head / group);
        for (int64_t i = 0, token = s->start; i < s->length; i += QUERY_BLOCK, token += QUERY_BLOCK)
            attend(c, sight_of(c, i, s->length - i, s->length), head_rows(&c->t[Q], token, head), k, v,
                   head_rows(out, token, head), (rows){row(log_sum, token) + head, log_sum->strides[0]}, scratch);
    }
}

/* q, k, v, segments; out, log_sum. */
void attention(call *c) {
    if (segments_fit(c, &c->t[SEGMENTS], c->t[Q].shape[0]))
        parallel_for(c->pool, c->t[SEGMENTS].shape[0] * c->t[Q].shape[1], 1, attend_heads, c);
}

/* One block of queries: writes their gradient, and adds to those of the keys and values. */
static void attend_back(const call *c, sight s, int64_t start, int64_t head, float *scratch) {
    enum { OUT = 4, LOG_SUM, GRAD, GRAD_Q, GRAD_K, GRAD_V };
    const uz_tensor *t = c->t;
    int64_t width = t[Q].shape[2], padded = round_up(width, LANES), block = padded * QUERY_BLOCK;
    int64_t token = start + s.position, shared = head / (t[Q].shape[1] / t[K].shape[1]);
    rows q = head_rows(&t[Q], token, head), out = head_rows(&t[OUT], token, head);
    rows grad = head_rows(&t[GRAD], token, head), grad_q = head_rows(&t[GRAD_Q], token, head);
    rows k = head_rows(&t[K], start, shared), grad_k = head_rows(&t[GRAD_K], start, shared);
    rows v = head_rows(&t[V], start, shared), grad_v = head_rows(&t[GRAD_V], start, shared);

    float *weights = scratch, *slopes = weights + SCORES;
    float *queries = slopes + SCORES, *grads = queries + block, *query_grads = grads + block; /* [width, queries] */
    float *query_rows = query_grads + block, *grad_rows = query_rows + block;                 /* [queries, width] */
    float log_sum[QUERY_BLOCK] = {0}, expected[QUERY_BLOCK] = {0}, scale = c->op->reals[0];
    for (int64_t i = 0; i < s.count; i++) {
        log_sum[i] = row(&t[LOG_SUM], token + i)[head];
        expected[i] = dot(at(grad, i), at(out, i), width);
    }
    take_queries(c, s, q, width, queries);
    transpose(s.count, width, grad.data, grad.stride, grads, QUERY_BLOCK, true);
    copy_padded(s.count, width, q.data, q.stride, query_rows, padded);
    copy_padded(s.count, width, grad.data, grad.stride, grad_rows, padded);

    for (int64_t first = s.first_key; first < s.last_key; first += KEY_BLOCK) {
        int64_t keys = min64(KEY_BLOCK, s.last_key - first);
        score(s, k, first, keys, width, queries, weights);
        multiply(keys, s.lanes, width, plain(v, first), grads, QUERY_BLOCK, slopes, QUERY_BLOCK, false);
        for (int64_t i = 0; i < s.lanes; i += LANES)
            for (int64_t j = i; j < keys * QUERY_BLOCK; j += QUERY_BLOCK) {
                vec weight = vexp(load(weights + j) - load(log_sum + i));
                store(weights + j, weight);
                store(slopes + j, weight * scale * (load(slopes + j) - load(expected + i)));
            }
        multiply(keys, width, s.count, (left_matrix){weights, QUERY_BLOCK, 1}, grad_rows, padded, at(grad_v, first),
                 grad_v.stride, true);
        multiply(keys, width, s.count, (left_matrix){slopes, QUERY_BLOCK, 1}, query_rows, padded, at(grad_k, first),
                 grad_k.stride, true);
        multiply(width, s.lanes, keys, transposed(k, first), slopes, QUERY_BLOCK, query_grads, QUERY_BLOCK,
                 first > s.first_key);
    }
    transpose(width, s.count, query_grads, QUERY_BLOCK, grad_q.data, grad_q.stride, false);
}

/* An item is one key head of one segment, so no two items add to the same gradient. */
static void attend_heads_back(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    int64_t key_heads = c->t[K].shape[1], group = c->t[Q].shape[1] / key_heads;
    for (int64_t item = begin; item < end; item++) {
        const segment *s = segment_at(c, item / key_heads);
        int64_t shared = item % key_heads;
        for (const uz_tensor *grad = &c->t[8]; grad <= &c->t[9]; grad++)
            for (int64_t i = 0; i < s->length; i++)
                fill_floats(head_rows(grad, s->start + i, shared).data, 0, grad->shape[2]);
        for (int64_t head = shared * group; head < (shared + 1) * group; head++)
            for (int64_t i = 0; i < s->length; i += QUERY_BLOCK)
                attend_back(c, sight_of(c, i, s->length - i, s->length), s->start, head, scratch);
    }
}

/* q, k, v, segments, out, log_sum, the gradient of out; the gradients of q, k and v. */
void attention_grad(call *c) {
    if (segments_fit(c, &c->t[SEGMENTS], c->t[Q].shape[0]))
        parallel_for(c->pool, c->t[SEGMENTS].shape[0] * c->t[K].shape[1], 1, attend_heads_back, c);
}

static rows cache_rows(const uz_tensor *cache, int64_t slot, int64_t head) {
    return (rows){row(cache, slot) + head * cache->strides[2], cache->strides[1]};
}

/* A lone query would leave all lanes but one idle, so here they run along the width, and then along the keys. */
static void attend_alone(const call *c, sight s, const float *query, rows k, rows v, float *out, float *scores) {
    int64_t width = c->t[Q].shape[2], keys = s.last_key - s.first_key;
    vec peak = splat(-3e38f), total = splat(0);
    for (int64_t j = 0; j < keys; j++) {
        const float *key = at(k, s.first_key + j);
        for (int64_t i = 0; i < width; i += 16) { /* the weights have pushed the cache out to memory */
            fetch_ahead(key + i, KEYS_AHEAD * k.stride * 4);
            fetch_ahead(at(v, s.first_key + j) + i, 0);
        }
        scores[j] = dot(query, key, width) * (float)c->op->reals[0];
    }
    store(scores + keys, splat(-INFINITY));
    for (int64_t j = 0; j < keys; j += LANES) peak = vmax(load(scores + j), peak);
    float highest = lane_max(peak);
    for (int64_t j = 0; j < keys; j += LANES) {
        store(scores + j, vexp(load(scores + j) - highest));
        total += load(scores + j);
    }
    multiply(1, width, keys, (left_matrix){scores, 0, 1}, at(v, s.first_key), v.stride, out, width, false);
    float share = 1 / lane_sum(total);
    for (int64_t i = 0; i < width; i += LANES) store(out + i, load(out + i) * share);
}

static void attend_cached_heads(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    int64_t heads = c->t[Q].shape[1], group = heads / c->t[K].shape[1];
    for (int64_t item = begin; item < end; item++) {
        const segment *s = segment_at(c, item / heads);
        int64_t head = item % heads;
        rows k = cache_rows(&c->t[4], s->slot, head / group), v = cache_rows(&c->t[5], s->slot, head / group);
        if (s->length == 1 && c->t[Q].shape[2] % LANES == 0 && s->first_position < SCRATCH_FLOATS - LANES) {
            rows q = head_rows(&c->t[Q], s->start, head), out = head_rows(&c->t[6], s->start, head);
            attend_alone(c, sight_of(c, s->first_position, 1, s->first_position + 1), q.data, k, v, out.data, scratch);
            continue;
        }
        for (int64_t i = 0; i < s->length; i += QUERY_BLOCK)
            attend(c, sight_of(c, s->first_position + i, s->length - i, s->first_position + s->length),
                   head_rows(&c->t[Q], s->start + i, head), k, v, head_rows(&c->t[6], s->start + i, head), (rows){0},
                   scratch);
    }
}

/* q, k, v, segments, the caches of keys and of values [slots, positions, key heads, width]; out. */
void cached_attention(call *c) {
    if (!segments_fit(c, &c->t[SEGMENTS], c->t[Q].shape[0])) return;
    for (int64_t index = 0; index < c->t[SEGMENTS].shape[0]; index++) {
        const segment *s = segment_at(c, index);
        if (s->slot < 0 || s->slot >= c->t[4].shape[0] || (int64_t)s->first_position + s->length > c->t[4].shape[1]) {
            c->out_of_range = true;
            return;
        }
        for (int which = 0; which < 2; which++) {
            const uz_tensor *fresh = &c->t[K + which];
            rows cache = cache_rows(&c->t[4 + which], s->slot, 0);
            for (int64_t i = 0; i < s->length; i++)
                copy_floats(at(cache, s->first_position + i), row(fresh, s->start + i), fresh->shape[1] * fresh->shape[2]);
        }
    }
    parallel_for(c->pool, c->t[SEGMENTS].shape[0] * c->t[Q].shape[1], 1, attend_cached_heads, c);
}
