/* Attention within segments. q is [tokens, heads, width] and k [tokens, key heads, width]; out and v are likewise, with
   a width of their own. slopes and sinks are [heads], and log_sum [tokens, heads].
   ints: causal, window, whether the slopes count, whether it skips copies. reals: scale, the soft cap or 0.

   Scores exist a block at a time, as [keys, queries]. With the queries along the vector lanes, the softmax needs no
   sums across lanes, and keys and values are read where they lie, in the activations or in the cache. */
#include "functions.h"
#include "tile.h"

enum { Q, K, V, SEGMENTS, SLOPES, SINKS };
enum { OUT = SINKS + 1, LOG_SUM, GRAD, GRAD_Q, GRAD_K, GRAD_V, GRAD_SLOPES, GRAD_SINKS };
enum { BOUNDS = SINKS + 1, KEY_CACHE, VALUE_CACHE, CACHED_OUT };
enum { MAX_WIDTH = 1024, QUERY_VECTORS = QUERY_BLOCK / LANES, SCORES = KEY_BLOCK * QUERY_BLOCK };
_Static_assert(3 * SCORES + 5 * MAX_WIDTH * QUERY_BLOCK <= SCRATCH_FLOATS, "the blocks of the widest head fit");

/* One head's rows. */
typedef struct {
    float *data;
    int64_t stride, width;
} rows;

/* One head's keys and values, and how it scores them. Position p lies in row p % places. */
typedef struct {
    rows k, v;
    int64_t places;
    float scale, cap, slope, sink;
    bool alibi;
} memory;

/* A block of queries, the keys that any of them sees, and the rule by which each does. */
typedef struct {
    int64_t position, count, lanes; /* of the first query; how many; that, in whole vectors */
    int64_t first_key, last_key;
    int64_t ahead, behind; /* a query sees keys up to this far after and before it */
} sight;

static rows head_rows(const uz_tensor *t, int64_t token, int64_t head) {
    return (rows){row(t, token) + head * t->shape[2], t->strides[0], t->shape[2]};
}
static float *at(rows r, int64_t index) { return r.data + index * r.stride; }
static left_matrix plain(rows r, int64_t first) { return (left_matrix){at(r, first), r.stride, 1}; }
static left_matrix transposed(rows r, int64_t first) { return (left_matrix){at(r, first), 1, r.stride}; }

static const segment *segment_at(const call *c, int64_t index) { return (const segment *)row(&c->t[SEGMENTS], index); }
static int64_t key_head_of(const call *c, int64_t head) { return head / (c->t[Q].shape[1] / c->t[K].shape[1]); }

static memory memory_of(const call *c, int64_t head, rows k, rows v, int64_t places) {
    float sink = *row(&c->t[SINKS], head);
    return (memory){k, v, places, c->op->reals[0], c->op->reals[1], *row(&c->t[SLOPES], head),
                    sink < -3e38f ? -3e38f : sink, c->op->ints[2]};
}

static memory segment_memory(const call *c, const segment *s, int64_t head) {
    int64_t shared = key_head_of(c, head);
    return memory_of(c, head, head_rows(&c->t[K], s->start, shared), head_rows(&c->t[V], s->start, shared), s->length);
}

static sight sight_of(const call *c, int64_t position, int64_t count, int64_t keys) {
    int64_t behind = c->op->ints[1] ? min64(c->op->ints[1] - 1, keys) : keys, ahead = c->op->ints[0] ? 0 : behind;
    count = min64(count, QUERY_BLOCK);
    return (sight){position, count, round_up(count, LANES), max64(0, position - behind),
                   min64(keys, position + count + ahead), ahead, behind};
}

/* Of the keys from `first` on, those that lie one after another. */
static int64_t run_of_keys(sight s, const memory *m, int64_t first) {
    return min64(s.last_key - first, m->places - first % m->places);
}

/* How far the queries from `lane` on stand after a key. */
INLINE ivec distance_of(sight s, int64_t lane, int64_t key) {
    return lane_index() + (int32_t)(s.position + lane - key);
}

/* scores[keys, QUERY_BLOCK] for the keys from `first` on; minus infinity where a query may not look.
   Under a cap, `cap_grads` is NULL or gets its derivatives. */
static void score(sight s, const memory *m, int64_t first, int64_t keys, const float *queries, float *scores,
                  float *cap_grads) {
    float cap = m->cap, slope = m->slope;
    multiply(keys, s.lanes, m->k.width, plain(m->k, first % m->places), queries, QUERY_BLOCK, scores, QUERY_BLOCK, false);
    for (int64_t i = 0; cap && i < s.lanes; i += LANES)
        for (int64_t j = i; j < keys * QUERY_BLOCK; j += QUERY_BLOCK) {
            vec share = vtanh(load(scores + j) * (1 / cap));
            store(scores + j, cap * share);
            if (cap_grads) store(cap_grads + j, 1 - share * share);
        }
    for (int64_t j = 0; j < keys; j++) {
        int64_t own = first + j - s.position; /* the lane of the query at this key's position */
        if (!m->alibi && own - s.ahead <= 0 && own + s.behind >= s.count - 1) continue;
        for (int64_t i = 0; i < s.lanes; i += LANES) {
            ivec distance = distance_of(s, i, first + j);
            float *p = scores + j * QUERY_BLOCK + i;
            vec seen = m->alibi ? load(p) - slope * vabs(to_real(distance)) : load(p);
            store(p, pick((distance >= (int32_t)-s.ahead) & (distance <= (int32_t)s.behind), seen, splat(-INFINITY)));
        }
    }
}

static void scale_lanes(float *block, int64_t height, int64_t lane, vec factor) {
    for (float *p = block + lane; height--; p += QUERY_BLOCK) store(p, load(p) * factor);
}

/* queries[width, QUERY_BLOCK], times the scale. */
static void take_queries(sight s, rows q, float scale, float *queries) {
    transpose(s.count, q.width, q.data, q.stride, queries, QUERY_BLOCK, true);
    for (int64_t i = 0; i < s.lanes; i += LANES) scale_lanes(queries, q.width, i, splat(scale));
}

/* One block of queries. The softmax is kept relative to the largest score so far, and rescaled when that rises.
   The sink is its first score. */
static void attend(sight s, const memory *m, rows q, rows out, rows log_sum, float *scratch) {
    float *scores = scratch, *queries = scores + SCORES, *mixed = queries + q.width * QUERY_BLOCK;
    vec peak[QUERY_VECTORS], total[QUERY_VECTORS];
    for (int i = 0; i < QUERY_VECTORS; i++) peak[i] = splat(m->sink), total[i] = splat(1);
    take_queries(s, q, m->scale, queries);

    for (int64_t first = s.first_key, keys; first < s.last_key; first += keys) {
        keys = min64(KEY_BLOCK, run_of_keys(s, m, first));
        score(s, m, first, keys, queries, scores, NULL);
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
            if (first > s.first_key) scale_lanes(mixed, out.width, i * LANES, fade);
            peak[i] = highest, total[i] = total[i] * fade + sum;
        }
        multiply(out.width, s.lanes, keys, transposed(m->v, first % m->places), scores, QUERY_BLOCK, mixed, QUERY_BLOCK,
                 first > s.first_key);
    }

    for (int64_t i = 0; i < s.lanes / LANES; i++) {
        scale_lanes(mixed, out.width, i * LANES, 1 / total[i]);
        store(scores + i * LANES, peak[i] + vlog(total[i]));
    }
    transpose(out.width, s.count, mixed, QUERY_BLOCK, out.data, out.stride, false);
    for (int64_t i = 0; log_sum.data && i < s.count; i++) *at(log_sum, i) = scores[i];
}

/* The queries of a segment that need no result, and get zeros. */
static int64_t skipped(const call *c, const segment *s) { return c->op->ints[3] ? min64(max64(s->slot, 0), s->length) : 0; }

static void clear_head(const uz_tensor *t, int64_t first, int64_t count, int64_t head) {
    for (int64_t token = first, width = size_from(t, 2); token < first + count; token++)
        fill_floats(row(t, token) + head * width, 0, width);
}

/* Where segments and heads are too few for the threads, each is cut into so many parts. No bit depends on that. */
static int64_t parts_for(const call *c, int64_t heads) {
    int64_t threads = pool_threads(c->pool), segments = max64(c->t[SEGMENTS].shape[0], 1);
    int64_t wanted = threads > 1 ? ceil_div(2 * threads, segments * heads) : 1;
    return max64(1, min64(wanted, c->t[Q].shape[0] / segments / QUERY_BLOCK));
}

/* An item is a part of one head of one segment: every so many blocks of its queries. */
static void attend_heads(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const uz_tensor *t = c->t;
    for (int64_t item = begin, heads = t[Q].shape[1], parts = parts_for(c, heads); item < end; item++) {
        const segment *s = segment_at(c, item / parts / heads);
        int64_t head = item / parts % heads, part = item % parts, first = skipped(c, s);
        memory m = segment_memory(c, s, head);
        for (const uz_tensor *y = &t[OUT]; !part && y <= &t[LOG_SUM]; y++) clear_head(y, s->start, first, head);
        for (int64_t i = first + part * QUERY_BLOCK; i < s->length; i += parts * QUERY_BLOCK) {
            rows log_sum = {row(&t[LOG_SUM], s->start + i) + head, t[LOG_SUM].strides[0], 1};
            attend(sight_of(c, i, s->length - i, s->length), &m, head_rows(&t[Q], s->start + i, head),
                   head_rows(&t[OUT], s->start + i, head), log_sum, scratch);
        }
    }
}

/* q, k, v, segments, slopes, sinks; out, log_sum. */
void attention(call *c) {
    int64_t heads = c->t[Q].shape[1];
    if (segments_fit(c, &c->t[SEGMENTS], c->t[Q].shape[0]))
        parallel_for(c->pool, c->t[SEGMENTS].shape[0] * heads * parts_for(c, heads), 1, attend_heads, c);
}

enum { OF_QUERIES = 1, OF_KEYS = 2 };

/* One block of queries: writes their gradients, and adds to those of the keys and values, as far as `wanted`. */
static void attend_back(const call *c, sight s, const memory *m, int64_t start, int64_t head, int wanted, float *scratch) {
    const uz_tensor *t = c->t;
    int64_t token = start + s.position, shared = key_head_of(c, head);
    rows q = head_rows(&t[Q], token, head), out = head_rows(&t[OUT], token, head);
    rows grad = head_rows(&t[GRAD], token, head), grad_q = head_rows(&t[GRAD_Q], token, head);
    rows grad_k = head_rows(&t[GRAD_K], start, shared), grad_v = head_rows(&t[GRAD_V], start, shared);
    int64_t padded = round_up(max64(q.width, out.width), LANES), block = padded * QUERY_BLOCK;

    float *weights = scratch, *product_grads = weights + SCORES, *cap_grads = product_grads + SCORES;
    float *queries = cap_grads + SCORES, *grads = queries + block, *query_grads = grads + block; /* [width, queries] */
    float *query_rows = query_grads + block, *grad_rows = query_rows + block;                    /* [queries, width] */
    float log_sum[QUERY_BLOCK] = {0}, expected[QUERY_BLOCK] = {0}, grad_slope[QUERY_BLOCK] = {0};
    float grad_sink[QUERY_BLOCK], scale = m->scale;
    bool alibi = m->alibi, capped = m->cap;
    for (int64_t i = 0; i < s.count; i++) {
        log_sum[i] = row(&t[LOG_SUM], token + i)[head];
        expected[i] = dot(at(grad, i), at(out, i), out.width);
    }
    take_queries(s, q, scale, queries);
    transpose(s.count, grad.width, grad.data, grad.stride, grads, QUERY_BLOCK, true);
    copy_padded(s.count, q.width, q.data, q.stride, query_rows, padded);
    copy_padded(s.count, grad.width, grad.data, grad.stride, grad_rows, padded);

    for (int64_t first = s.first_key; first < s.last_key; first += KEY_BLOCK) {
        int64_t keys = min64(KEY_BLOCK, s.last_key - first);
        score(s, m, first, keys, queries, weights, cap_grads);
        multiply(keys, s.lanes, grad.width, plain(m->v, first), grads, QUERY_BLOCK, product_grads, QUERY_BLOCK, false);
        for (int64_t i = 0; i < s.lanes; i += LANES) {
            vec by_distance = splat(0);
            for (int64_t key = first, j = i; key < first + keys; key++, j += QUERY_BLOCK) {
                vec weight = vexp(load(weights + j) - load(log_sum + i));
                vec surprise = load(product_grads + j) - load(expected + i), product_grad = weight * scale * surprise;
                if (alibi) by_distance += weight * surprise * vabs(to_real(distance_of(s, i, key)));
                store(weights + j, weight);
                store(product_grads + j, capped ? product_grad * load(cap_grads + j) : product_grad);
            }
            store(grad_slope + i, load(grad_slope + i) - by_distance);
        }
        if (wanted & OF_KEYS) {
            multiply(keys, grad.width, s.count, (left_matrix){weights, QUERY_BLOCK, 1}, grad_rows, padded,
                     at(grad_v, first), grad_v.stride, true);
            multiply(keys, q.width, s.count, (left_matrix){product_grads, QUERY_BLOCK, 1}, query_rows, padded,
                     at(grad_k, first), grad_k.stride, true);
        }
        if (wanted & OF_QUERIES)
            multiply(q.width, s.lanes, keys, transposed(m->k, first), product_grads, QUERY_BLOCK, query_grads,
                     QUERY_BLOCK, first > s.first_key);
    }
    if (!(wanted & OF_QUERIES)) return;
    transpose(q.width, s.count, query_grads, QUERY_BLOCK, grad_q.data, grad_q.stride, false);
    for (int64_t i = 0; i < s.lanes; i += LANES)
        store(grad_sink + i, -vexp(m->sink - load(log_sum + i)) * load(expected + i));
    for (int64_t i = 0; i < s.count; i++) {
        row(&t[GRAD_SLOPES], token + i)[head] = grad_slope[i];
        row(&t[GRAD_SINKS], token + i)[head] = grad_sink[i];
    }
}

/* The gradients that are `wanted`, for one key head of one segment: of one of so many parts of its queries, or of its
   keys. Every key meets its heads and queries in the same order, however they are parted. */
static void attend_group_back(const call *c, int64_t group, int wanted, int64_t part, int64_t parts, float *scratch) {
    const uz_tensor *t = c->t;
    const segment *s = segment_at(c, group / t[K].shape[1]);
    int64_t shared = group % t[K].shape[1], heads = t[Q].shape[1] / t[K].shape[1], first = skipped(c, s);
    int64_t first_key = 0, last_key = s->length, own = 0, apart = 1;
    if (wanted & OF_KEYS) {
        first_key = cut(s->length, TILE_ROWS, part, parts), last_key = cut(s->length, TILE_ROWS, part + 1, parts);
        clear_head(&t[GRAD_K], s->start + first_key, last_key - first_key, shared);
        clear_head(&t[GRAD_V], s->start + first_key, last_key - first_key, shared);
    } else {
        own = part, apart = parts;
    }
    for (int64_t head = shared * heads; head < (shared + 1) * heads; head++) {
        memory m = segment_memory(c, s, head);
        static const int BY_QUERY[] = {GRAD_Q, GRAD_SLOPES, GRAD_SINKS};
        for (int n = 0; wanted & OF_QUERIES && !part && n < 3; n++) clear_head(&t[BY_QUERY[n]], s->start, first, head);
        for (int64_t i = first + own * QUERY_BLOCK; i < s->length; i += apart * QUERY_BLOCK) {
            sight block = sight_of(c, i, s->length - i, s->length);
            block.first_key = max64(block.first_key, first_key), block.last_key = min64(block.last_key, last_key);
            if (block.first_key < block.last_key) attend_back(c, block, &m, s->start, head, wanted, scratch);
        }
    }
}

/* No two items add to the same gradient. */
static void attend_groups_back(void *context, int64_t begin, int64_t end, float *scratch) {
    for (int64_t item = begin; item < end; item++) attend_group_back(context, item, OF_QUERIES | OF_KEYS, 0, 1, scratch);
}

/* Nor here, where the scores are made twice for that. */
static void attend_parts_back(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    for (int64_t item = begin, parts = parts_for(c, c->t[K].shape[1]); item < end; item++)
        attend_group_back(c, item / 2 / parts, item % 2 ? OF_KEYS : OF_QUERIES, item / 2 % parts, parts, scratch);
}

/* q, k, v, segments, slopes, sinks, out, log_sum, the gradient of out; the gradients of q, k and v, and each query's
   share [tokens, heads] in those of the slopes and the sinks. */
void attention_grad(call *c) {
    int64_t groups = c->t[SEGMENTS].shape[0] * c->t[K].shape[1], parts = parts_for(c, c->t[K].shape[1]);
    if (!segments_fit(c, &c->t[SEGMENTS], c->t[Q].shape[0])) return;
    if (2 * groups > pool_threads(c->pool) || parts == 1) parallel_for(c->pool, groups, 1, attend_groups_back, c);
    else parallel_for(c->pool, 2 * groups * parts, 1, attend_parts_back, c);
}

static int64_t bound(const call *c, int64_t slot) { return *(const int32_t *)row(&c->t[BOUNDS], slot); }

/* A lone query would leave all lanes but one idle, so here they run along the width, and then along the keys. */
static void attend_alone(sight s, const memory *m, const float *query, float *out, float *scores) {
    rows k = m->k, v = m->v;
    int64_t keys = s.last_key - s.first_key;
    for (int64_t j = 0, place = s.first_key % m->places; j < keys; j++, place = place + 1 < m->places ? place + 1 : 0) {
        /* The weights have pushed the cache out to memory. */
        for (int64_t i = 0; i < k.width; i += 16) fetch_ahead(at(k, place) + i, KEYS_AHEAD * k.stride * 4);
        for (int64_t i = 0; i < v.width; i += 16) fetch_ahead(at(v, place) + i, 0);
        scores[j] = dot(query, at(k, place), k.width) * m->scale;
    }
    for (int64_t j = 0; (m->cap || m->alibi) && j < keys; j += LANES) {
        vec some = load_upto(scores + j, keys - j);
        if (m->cap) some = m->cap * vtanh(some * (1 / m->cap));
        store(scores + j, m->alibi ? some - m->slope * to_real((int32_t)(keys - 1 - j) - lane_index()) : some);
    }
    store(scores + keys, splat(-INFINITY));
    vec peak = splat(m->sink), total = splat(0);
    for (int64_t j = 0; j < keys; j += LANES) peak = vmax(load(scores + j), peak);
    float highest = lane_max(peak);
    for (int64_t j = 0; j < keys; j += LANES) {
        store(scores + j, vexp(load(scores + j) - highest));
        total += load(scores + j);
    }
    for (int64_t j = 0, run; j < keys; j += run) {
        run = run_of_keys(s, m, s.first_key + j);
        multiply(1, v.width, run, (left_matrix){scores + j, 0, 1}, at(v, (s.first_key + j) % m->places), v.stride, out,
                 v.width, j > 0);
    }
    float share = 1 / (lane_sum(total) + vexp(splat(m->sink - highest))[0]);
    for (int64_t i = 0; i < v.width; i += LANES) store(out + i, load(out + i) * share);
}

static void attend_cached_heads(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const uz_tensor *t = c->t;
    for (int64_t item = begin, heads = t[Q].shape[1]; item < end; item++) {
        const segment *s = segment_at(c, item / heads);
        int64_t head = item % heads, shared = key_head_of(c, head), first = s->first_position;
        int64_t ring = bound(c, s->slot);
        memory m = memory_of(c, head, head_rows(&t[KEY_CACHE], ring, shared), head_rows(&t[VALUE_CACHE], ring, shared),
                             bound(c, s->slot + 1) - ring);
        for (int64_t i = 0; i < s->length; i += QUERY_BLOCK) {
            sight block = sight_of(c, first + i, s->length - i, first + s->length);
            rows q = head_rows(&t[Q], s->start + i, head), out = head_rows(&t[CACHED_OUT], s->start + i, head);
            if (s->length == 1 && out.width % LANES == 0 && first - block.first_key < SCRATCH_FLOATS - LANES)
                attend_alone(block, &m, q.data, out.data, scratch);
            else
                attend(block, &m, q, out, (rows){0}, scratch);
        }
    }
}

/* q, k, v, segments, slopes, sinks, bounds [slots + 1], the caches of keys and of values [places, key heads, width]; out.
   A slot's places lie between its bounds. They are a ring, which must have room for a segment and for all that this sees. */
void cached_attention(call *c) {
    const uz_tensor *t = c->t;
    if (!segments_fit(c, &t[SEGMENTS], t[Q].shape[0]) || !slots_fit(c, &t[SEGMENTS], t[BOUNDS].shape[0] - 1)) return;
    for (int64_t index = 0; index < t[SEGMENTS].shape[0]; index++) {
        const segment *s = segment_at(c, index);
        int64_t first = s->first_position, end = first + s->length;
        int64_t ring = bound(c, s->slot), places = bound(c, s->slot + 1) - ring;
        bool is_within = ring >= 0 && places > 0 && ring + places <= t[KEY_CACHE].shape[0];
        if (!is_within || end - sight_of(c, first, s->length, end).first_key > places) {
            c->out_of_range = true;
            return;
        }
        for (int which = 0; which < 2; which++) {
            const uz_tensor *fresh = &t[K + which];
            rows cache = head_rows(&t[KEY_CACHE + which], ring, 0);
            for (int64_t i = 0; i < s->length; i++)
                copy_floats(at(cache, (first + i) % places), row(fresh, s->start + i), fresh->shape[1] * fresh->shape[2]);
        }
    }
    parallel_for(c->pool, t[SEGMENTS].shape[0] * t[Q].shape[1], 1, attend_cached_heads, c);
}
