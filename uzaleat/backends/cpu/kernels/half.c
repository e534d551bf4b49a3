/* A block of a matmul whose operands are rounded to bf16 as they are packed.

   Any two steps of the depth can share a word, so long as both operands agree. Here step d of a block pairs with step
   d + depth / 2, which takes no shuffle in any layout. The words then pack and multiply as floats of half the depth. */
#include "matmul.h"
#include "pairs.h"

enum { ROW_STRIDE = DEPTH_BLOCK + 16 }; /* a line more, so that rows do not contend for one set of the cache */
_Static_assert(MOST_PACKED + ROW_BLOCK * ROW_STRIDE <= SCRATCH_FLOATS && ROW_BLOCK % LANES == 0, "the pairs fit");
_Static_assert(MOST_PACKED + 2 * DEPTH_BLOCK * TILE_COLUMNS <= SCRATCH_FLOATS, "so does an unpaired panel");

/* from[count, depth] to [count, pairs], in rows of ROW_STRIDE. */
static void pair_along(const float *from, int64_t stride, int64_t count, int64_t depth, float *to) {
    int64_t pairs = ceil_div(depth, 2);
    for (int64_t i = 0; i < count; i++, from += stride, to += ROW_STRIDE)
        for (int64_t d = 0; d < pairs; d += LANES) {
            fetch_ahead(from + d, 4 * count * stride); /* the rows of the next call */
            fetch_ahead(from + d, 4 * (count * stride + pairs));
            store(to + d, pair(load_upto(from + d, pairs - d), load_upto(from + pairs + d, depth - pairs - d)));
        }
}

/* from[depth, count] to panels of [pairs, width], one after another. */
INLINE void pair_across(const float *from, int64_t stride, int64_t count, int64_t depth, int width, float *to) {
    int64_t pairs = ceil_div(depth, 2);
    for (int64_t d = 0; d < pairs; d++, from += stride)
        for (int64_t i = 0; i < count; i += LANES) {
            fetch_ahead(from + i, 4 * ROWS_AHEAD * stride);
            fetch_ahead(from + i, 4 * (ROWS_AHEAD + pairs) * stride);
            vec high = d + pairs < depth ? load_upto(from + pairs * stride + i, count - i) : splat(0);
            store(to + (i / width * pairs + d) * width + i % width, pair(load_upto(from + i, count - i), high));
        }
}

static void pair_right(const product *p, int64_t k, int64_t depth, int64_t j, int64_t width, float *to, float *rows) {
    if (!p->b) {
        for (int64_t x = 0; x < width; x += TILE_COLUMNS, to += TILE_COLUMNS * ceil_div(depth, 2)) {
            p->fill(p->filled_from, k, depth, j + x, min64(TILE_COLUMNS, width - x), rows);
            pair_across(rows, TILE_COLUMNS, min64(TILE_COLUMNS, width - x), depth, TILE_COLUMNS, to);
        }
        return;
    }
    const float *from = p->b + k * p->b_depth_stride + j * p->b_column_stride;
    if (p->b_column_stride == 1) {
        pair_across(from, p->b_depth_stride, width, depth, TILE_COLUMNS, to);
        return;
    }
    for (int64_t x = 0, pairs = ceil_div(depth, 2); x < width; x += LANES) {
        int64_t count = min64(LANES, width - x), within = x % TILE_COLUMNS;
        pair_along(from + x * p->b_column_stride, p->b_column_stride, count, depth, rows);
        transpose(count, pairs, rows, ROW_STRIDE, to + (x - within) * pairs + within, TILE_COLUMNS, true);
    }
}

void half_block(const product *p, int64_t first, int64_t last, int64_t j, int64_t width, float *scratch) {
    float *panels = scratch, *rows = scratch + MOST_PACKED;
    int64_t step = depth_step(p);
    for (int64_t k = 0; k < p->k; k += step) {
        int64_t depth = min64(step, p->k - k), pairs = ceil_div(depth, 2);
        pair_right(p, k, depth, j, width, panels, rows);
        for (int64_t i = first; i < last; i += TILE_ROWS) {
            int64_t height = min64(TILE_ROWS, last - i), within = (i - first) % ROW_BLOCK;
            left_matrix a = left_at(p, i, k);
            if (a.depth_stride == 1) {
                pair_along(a.data, a.row_stride, height, depth, rows);
                a = (left_matrix){rows, ROW_STRIDE, 1};
            } else {
                if (!within) pair_across(a.data, a.depth_stride, min64(ROW_BLOCK, last - i), depth, ROW_BLOCK, rows);
                a = (left_matrix){rows + within, 1, ROW_BLOCK};
            }
            multiply_strip(true, height, width, pairs, a, panels, p->c + i * p->c_stride + j, p->c_stride,
                           p->accumulate || k > 0);
        }
    }
}

int uz_has_bf16(void) { return can_pair(); }
