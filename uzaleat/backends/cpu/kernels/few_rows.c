/* Products with a few rows, as in decoding and recurrences, which read b where it lies. */
#include "matmul.h"

/* Whether b, which a recurrence uses again in every turn, can stay in L2. */
static bool is_cached(const product *p) { return p->k * p->n <= 2 * DEPTH_BLOCK * COLUMN_BLOCK; }

/* An item is two vectors of columns. Where b may have left the cache, all of it is asked for at once. */
static void cached_columns(void *context, int64_t begin, int64_t end, float *scratch) {
    const product *p = context;
    int64_t j = begin * 2 * LANES, width = min64(p->n, end * 2 * LANES) - j, whole = width / LANES * LANES;
    for (int64_t k = 0; p->cold && k < p->k; k++)
        for (int64_t x = 0; x < width; x += 16) fetch_ahead(p->b + k * p->b_depth_stride + j + x, 0);
    for (int64_t k = 0; k < p->k; k += DEPTH_BLOCK) {
        int64_t depth = min64(DEPTH_BLOCK, p->k - k);
        const float *b = p->b + k * p->b_depth_stride + j;
        bool accumulate = p->accumulate || k > 0;
        multiply(p->m, whole, depth, left_at(p, 0, k), b, p->b_depth_stride, p->c + j, p->c_stride, accumulate);
        if (whole == width) continue;
        copy_padded(depth, width - whole, b + whole, p->b_depth_stride, scratch, LANES);
        multiply(p->m, width - whole, depth, left_at(p, 0, k), scratch, LANES, p->c + j + whole, p->c_stride,
                 accumulate);
    }
}

/* A large b is read as a few long streams, side by side. `p` is a copy, which no store can change. */
static void stream_rows(const product p, int64_t first, int64_t last) {
    for (int64_t k = 0, apart = ceil_div(p.k, STREAMS); k < apart; k++) {
        const float *b[STREAMS];
        float a[STREAMED_ROWS][STREAMS];
        UNROLL for (int d = 0; d < STREAMS; d++) {
            b[d] = k + d * apart < p.k ? p.b + (k + d * apart) * p.b_depth_stride : NULL;
            for (int64_t i = 0; i < p.m; i++) a[i][d] = b[d] ? *left_at(&p, i, k + d * apart).data : 0;
        }
        for (int64_t j = first; j < last; j += LANES) {
            vec right[STREAMS];
            int64_t ahead = j + min64(STREAM_AHEAD / 4, last - first);
            if (ahead >= last) ahead += p.b_depth_stride - (last - first); /* into the next row's same columns */
            UNROLL for (int d = 0; d < STREAMS; d++) {
                right[d] = b[d] ? load_upto(b[d] + j, last - j) : splat(0);
                fetch_ahead(b[d], 4 * ahead);
            }
            for (int64_t i = 0; i < p.m; i++) {
                float *c = p.c + i * p.c_stride + j;
                vec sum = a[i][0] * right[0];
                UNROLL for (int d = 1; d < STREAMS; d++) sum += a[i][d] * right[d];
                store_upto(c, last - j, p.accumulate || k > 0 ? sum + load_upto(c, last - j) : sum);
            }
        }
    }
}

typedef struct {
    const product *p;
    int64_t slabs, column_parts;
    float *sums; /* [slabs - 1, m, n]; the first slab's go to c */
} slabs;

static void stream_slabs(void *context, int64_t begin, int64_t end, float *scratch) {
    const slabs *s = context;
    for (int64_t task = begin; task < end; task++) {
        product p = *s->p;
        int64_t slab = task / s->column_parts, part = task % s->column_parts, k = cut(p.k, STREAMS, slab, s->slabs);
        p.a = left_at(&p, 0, k), p.b += k * p.b_depth_stride, p.k = cut(p.k, STREAMS, slab + 1, s->slabs) - k;
        if (slab) p.c = s->sums + (slab - 1) * p.m * p.n, p.c_stride = p.n, p.accumulate = false;
        stream_rows(p, cut(p.n, TILE_COLUMNS, part, s->column_parts), cut(p.n, TILE_COLUMNS, part + 1, s->column_parts));
    }
}

/* Memory is fastest in one long run, so threads take slabs of whole rows of b, and split columns only if they must.
   The slabs depend on b's shape alone, which keeps a row's bits the same among any others, on any threads. */
static void stream(uz_pool *pool, const product *p) {
    slabs s = {p, STREAM_SLABS, 1, pool_shared_scratch(pool)};
    while ((s.slabs - 1) * STREAMED_ROWS * p->n > SCRATCH_FLOATS || s.slabs > ceil_div(p->k, STREAMS)) s.slabs /= 2;
    while (s.slabs * s.column_parts % pool_threads(pool)) s.column_parts++;
    parallel_for(pool, s.slabs * s.column_parts, 1, stream_slabs, &s);
    for (int64_t slab = 0; slab + 1 < s.slabs; slab++)
        for (int64_t i = 0; i < p->m; i++) add_floats(p->c + i * p->c_stride, s.sums + (slab * p->m + i) * p->n, p->n);
}

/* Dot products of `rows` of a, a constant, with TILE_VECTORS columns of b, which lie `apart` so that each starts a
   stream. Past `end`, the last column is repeated. */
INLINE void dot_tile(int rows, const product *p, int64_t i, int64_t j, int64_t apart, int64_t end) {
    const float *a = left_at(p, i, 0).data, *b[TILE_VECTORS];
    vec sums[DOT_ROWS][TILE_VECTORS] = {0};
    int64_t ahead[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        b[v] = p->b + min64(j + v * apart, end - 1) * p->b_column_stride;
        /* The tiles of these columns share out the prefetching of the next, so that memory is never idle. */
        bool fetches = v * ceil_div(p->m, DOT_ROWS) / TILE_VECTORS == i / DOT_ROWS;
        ahead[v] = fetches * (p->m > DOT_ROWS ? p->b_column_stride * 4 : STREAM_AHEAD);
    }
#define ADD_PRODUCTS(left)                                                         \
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {                                \
        vec right = load_upto(b[v] + k, left);                                     \
        fetch_ahead(b[v] + k, ahead[v]);                                           \
        UNROLL for (int r = 0; r < rows; r++)                                      \
            sums[r][v] += load_upto(a + r * p->a.row_stride + k, left) * right;    \
    }
    int64_t k = 0;
    for (; k + LANES <= p->k; k += LANES) ADD_PRODUCTS(LANES)
    if (k < p->k) ADD_PRODUCTS(p->k - k)
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            if (j + v * apart >= end) break;
            float *c = p->c + (i + r) * p->c_stride + j + v * apart;
            *c = (p->accumulate ? *c : 0) + lane_sum(sums[r][v]);
        }
}

/* Few rows by a transposed b. */
static void dot_columns(void *context, int64_t begin, int64_t end, float *scratch) {
    const product *p = context;
    _Static_assert(DOT_ROWS == 4, "a case for each smaller height");
    for (int64_t j = begin, apart = ceil_div(end - begin, TILE_VECTORS); j < begin + apart; j++) {
        int64_t i = 0;
        for (; i + DOT_ROWS <= p->m; i += DOT_ROWS) dot_tile(DOT_ROWS, p, i, j, apart, end);
        if (i + 2 <= p->m) dot_tile(2, p, i, j, apart, end), i += 2;
        if (i < p->m) dot_tile(1, p, i, j, apart, end);
    }
}

bool multiply_few(uz_pool *pool, product *p) {
    if (p->m <= UNPACKED_ROWS && p->b_column_stride == 1 && is_cached(p)) {
        int64_t items = ceil_div(p->n, 2 * LANES); /* one range for each thread keeps its reads long */
        int64_t grain = max64(items / pool_threads(pool), ceil_div(TASK_ELEMENTS, p->k * 2 * LANES));
        parallel_for(pool, items, grain, cached_columns, p);
    } else if (p->m <= STREAMED_ROWS && p->b_column_stride == 1) {
        stream(pool, p);
    } else if (p->m <= (is_cached(p) && !p->cold ? TILE_ROWS : STREAMED_ROWS) && p->a.depth_stride == 1) {
        parallel_for(pool, p->n, ceil_div(TASK_ELEMENTS, p->k), dot_columns, p);
    } else {
        return false;
    }
    return true;
}
