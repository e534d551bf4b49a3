/* c[m, n] = a[m, k] b[k, n]. Either operand may be transposed, through its strides.
   With ints[0], the first tensor is a[k, m]: the gradient of a weight, where k is the tokens.
   With ints[1], the operands are rounded to bf16, unless the rows are so few that memory sets the pace.

   A task is a range of rows and a block of columns. It packs its part of b into panels as wide as a tile, then streams
   the rows of a past them. Every element sums over k in the same order, however the tasks are cut. */
#include "matmul.h"

enum { STRIP = 8 }; /* TILE_ROWS, rounded up so that a strip's row moves as one piece */
_Static_assert(MOST_PACKED + ROW_BLOCK / TILE_ROWS * STRIP * DEPTH_BLOCK <= SCRATCH_FLOATS, "the packed blocks fit");

static void pack_right(const void *context, int64_t k, int64_t depth, int64_t j, int64_t width, float *to) {
    const product *p = context;
    const float *from = p->b + k * p->b_depth_stride + j * p->b_column_stride;
    if (p->b_column_stride == 1) {
        for (int64_t d = 0; d < depth; d++, from += p->b_depth_stride)
            for (int64_t x = 0; x < width; x += LANES) {
                __builtin_prefetch(from + ROWS_AHEAD * p->b_depth_stride + x);
                float *panel = to + x / TILE_COLUMNS * TILE_COLUMNS * depth;
                store(panel + d * TILE_COLUMNS + x % TILE_COLUMNS, load_upto(from + x, width - x));
            }
        return;
    }
    for (int64_t x = 0; x < width; x += TILE_COLUMNS)
        transpose(min64(TILE_COLUMNS, width - x), depth, from + x * p->b_column_stride, p->b_column_stride,
                  to + x * depth, TILE_COLUMNS, true);
}

/* Strips of [depth, STRIP]. Read in place, a transposed operand would take a new cache line for every k. */
static void pack_left(left_matrix a, int64_t rows, int64_t depth, float *to) {
    for (int64_t d = 0; d < depth; d++, a.data += a.depth_stride) {
        for (int64_t i = 0; i < rows; i += 16) __builtin_prefetch(a.data + 2 * ROWS_AHEAD * a.depth_stride + i);
        for (int64_t i = 0, strip = 0; i < rows; i += TILE_ROWS, strip++) {
            float *place = to + (strip * depth + d) * STRIP;
            if (i + STRIP <= rows) memcpy(place, a.data + i, STRIP * sizeof(float));
            else if (i + TILE_ROWS <= rows) memcpy(place, a.data + i, TILE_ROWS * sizeof(float));
            else copy_floats(place, a.data + i, rows - i);
        }
    }
}

static void packed_block(const product *p, int64_t first, int64_t last, int64_t j, int64_t width, float *scratch) {
    float *panels = scratch, *strips = scratch + MOST_PACKED;
    bool transposed = p->a.depth_stride != 1;
    int64_t step = depth_step(p);
    for (int64_t k = 0; k < p->k; k += step) {
        int64_t depth = min64(step, p->k - k);
        p->fill(p->filled_from, k, depth, j, width, panels);
        for (int64_t i = first; i < last; i += TILE_ROWS) {
            left_matrix a = left_at(p, i, k);
            if (transposed) {
                int64_t strip = (i - first) % ROW_BLOCK / TILE_ROWS;
                if (strip == 0) pack_left(a, min64(ROW_BLOCK, last - i), depth, strips);
                a = (left_matrix){strips + strip * depth * STRIP, 1, STRIP};
            }
            multiply_strip(false, min64(TILE_ROWS, last - i), width, depth, a, panels, p->c + i * p->c_stride + j,
                           p->c_stride, p->accumulate || k > 0);
        }
    }
}

static void packed_tasks(void *context, int64_t begin, int64_t end, float *scratch) {
    const product *p = context;
    for (int64_t task = begin; task < end; task++) {
        int64_t r = task / p->column_parts, c = task % p->column_parts;
        int64_t j = cut(p->n, TILE_COLUMNS, c, p->column_parts);
        int64_t first = cut(p->m, TILE_ROWS, r, p->row_parts), last = cut(p->m, TILE_ROWS, r + 1, p->row_parts);
        int64_t width = cut(p->n, TILE_COLUMNS, c + 1, p->column_parts) - j;
        (p->rounded ? int8_block : p->half ? half_block : packed_block)(p, first, last, j, width, scratch);
    }
}

/* The wider a block, the fewer times a is read. */
static int64_t block_columns(const product *p, const uz_pool *pool) {
    int64_t floats = min64(max64(pool_cache_bytes(pool) / 2 / 4, DEPTH_BLOCK * COLUMN_BLOCK), MOST_PACKED);
    return floats / (p->rounded ? ROUNDED_DEPTH / 4 : depth_step(p) >> p->half) / TILE_COLUMNS * TILE_COLUMNS;
}

/* In 8 bits, packing costs more and a row less. */
static int64_t packing_cost(const product *p) { return p->rounded ? 4 : 1; }

/* The work of the busiest thread, in rows of one panel. */
static int64_t longest_share(const product *p, int64_t threads, int64_t row_parts) {
    int64_t rows = ceil_div(ceil_div(p->m, TILE_ROWS), row_parts) * TILE_ROWS + PACKING_ROWS * packing_cost(p);
    return rows * ceil_div(ceil_div(p->n, TILE_COLUMNS), threads / row_parts);
}

/* For columns that do not share out evenly, as in a narrow model on many cores. Each thread takes rows of its own,
   unless packing all of b in each costs a tenth more than uneven parts do. */
static void choose_uneven_parts(product *p, int64_t threads, int64_t blocks) {
    p->row_parts = min64(ceil_div(p->m, TILE_ROWS), threads);
    int64_t least = longest_share(p, threads, p->row_parts) * 9 / 10;
    for (int64_t rows = p->row_parts - 1; rows > 0; rows--) {
        int64_t share = longest_share(p, threads, rows);
        if (share < least) least = share, p->row_parts = rows;
    }
    p->column_parts = min64(ceil_div(p->n, TILE_COLUMNS), round_up(blocks, threads / p->row_parts));
}

/* Rows are split first, since the kernels before and after split them too. Each part packs b again, so it needs enough
   rows to pay for that; failing those, the columns are split further. */
static void choose_parts(product *p, const uz_pool *pool) {
    int64_t threads = pool_threads(pool), blocks = ceil_div(p->n, block_columns(p, pool));
    int64_t panels = ceil_div(p->n, TILE_COLUMNS), strips = ceil_div(p->m, TILE_ROWS);
    threads = min64(threads, max64(1, p->m * p->n * p->k / TASK_MULTIPLIES));
    p->row_parts = min64(threads, max64(1, p->m / ROWS_WORTH_PACKING / packing_cost(p)));
    while (threads % p->row_parts) p->row_parts--;
    int64_t across = threads / p->row_parts;
    p->column_parts = round_up(blocks, across);
    if (p->column_parts > panels || (panels % across && panels < TASKS_PER_THREAD * across && strips >= panels))
        choose_uneven_parts(p, threads, blocks);
    else if (threads >= UNEQUAL_THREADS) /* a fast core can then take over from a slow one */
        p->column_parts = max64(p->column_parts, min64(TASKS_PER_THREAD, p->n / NARROWEST_PART / across) * across);
}

void multiply_blocked(uz_pool *pool, product *p) {
    choose_parts(p, pool);
    parallel_for(pool, p->row_parts * p->column_parts, 1, packed_tasks, p);
}

void matmul(call *c) {
    const uz_tensor *a = &c->t[0], *b = &c->t[1], *out = &c->t[2];
    int rows = c->op->ints[0] ? 1 : 0, depth = 1 - rows;
    product p = {
        .m = a->shape[rows],
        .n = b->shape[1],
        .k = a->shape[depth],
        .a = {a->data, a->strides[rows], a->strides[depth]},
        .b = b->data,
        .b_depth_stride = b->strides[0],
        .b_column_stride = b->strides[1],
        .c = out->data,
        .c_stride = out->strides[0],
        .accumulate = c->op->accumulate,
        .half = c->op->ints[1],
        .cold = c->turn == 0,
        .fill = pack_right,
        .filled_from = &p,
        .depth_unit = 1,
    };
    if (p.m == 0 || p.k == 0) {
        if (!p.accumulate) fill_floats(p.c, 0, p.m * p.n);
    } else if (!multiply_few(c->pool, &p)) {
        multiply_blocked(c->pool, &p);
    }
}
