/* The blocked product of matmul.c, for the kernels that pack its operands in other ways. */
#pragma once

#include "tile.h"

/* Writes b[k:k + depth, j:j + width] as panels of [depth, TILE_COLUMNS], one after another, each row readable to a
   whole vector. `j` is a multiple of TILE_COLUMNS. */
typedef void panel_filler(const void *b, int64_t k, int64_t depth, int64_t j, int64_t width, float *to);

/* c = a b, for dense a and c with one row or more. The `k` that `fill` gets is a multiple of `depth_unit`. */
void multiply_filled(uz_pool *pool, const uz_tensor *a, panel_filler *fill, const void *b, int64_t depth_unit,
                     const uz_tensor *c);

typedef struct {
    int64_t m, n, k;
    left_matrix a;
    const float *b;
    int64_t b_depth_stride, b_column_stride;
    float *c;
    int64_t c_stride;
    bool accumulate, half;
    panel_filler *fill;
    const void *filled_from;
    int64_t depth_unit, row_parts, column_parts;
} product;

enum { STRIP = 8 }; /* TILE_ROWS, rounded up so that a strip's row moves as one piece */
enum { PACKED_FLOATS = MOST_PACKED + ROW_BLOCK / TILE_ROWS * STRIP * DEPTH_BLOCK };
_Static_assert((int)PACKED_FLOATS <= SCRATCH_FLOATS, "the packed blocks fit");

static inline left_matrix left_at(const product *p, int64_t i, int64_t k) {
    return (left_matrix){p->a.data + i * p->a.row_stride + k * p->a.depth_stride, p->a.row_stride, p->a.depth_stride};
}

/* Strips of [depth, STRIP]. Read in place, a transposed operand would take a new cache line for every k. */
void pack_left(left_matrix a, int64_t rows, int64_t depth, float *to);

/* The rows [first, last) of `width` columns from j, in bf16. */
void half_block(const product *p, int64_t first, int64_t last, int64_t j, int64_t width, float *scratch);

/* The whole product, if it has too few rows to repay packing. Returns whether it has. */
bool multiply_few(uz_pool *pool, product *p);
