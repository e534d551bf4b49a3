/* The blocked product of matmul.c, for the kernels that pack its operands in other ways. */
#pragma once

#include "tile.h"

/* Writes b[k:k + depth, j:j + width] as panels of [depth, TILE_COLUMNS], one after another, each row readable to a
   whole vector. `j` is a multiple of TILE_COLUMNS. */
typedef void panel_filler(const void *b, int64_t k, int64_t depth, int64_t j, int64_t width, float *to);

/* c = a b, for a and c with dense rows, one or more. The `k` that `fill` gets is a multiple of `depth_unit`. */
void multiply_filled(uz_pool *pool, const uz_tensor *a, panel_filler *fill, const void *b, int64_t depth_unit,
                     bool half, const uz_tensor *c);

typedef struct {
    int64_t m, n, k;
    left_matrix a;
    const float *b; /* NULL if only `fill` can read it */
    int64_t b_depth_stride, b_column_stride;
    float *c;
    int64_t c_stride;
    bool accumulate, half;
    bool cold; /* b may have left the cache: this is no loop, or its turn 0 */
    panel_filler *fill;
    const void *filled_from;
    int64_t depth_unit, row_parts, column_parts;
} product;

static inline left_matrix left_at(const product *p, int64_t i, int64_t k) {
    return (left_matrix){p->a.data + i * p->a.row_stride + k * p->a.depth_stride, p->a.row_stride, p->a.depth_stride};
}

/* The depth is cut into near-equal blocks, each of which packs to DEPTH_BLOCK words at most. */
static inline int64_t depth_step(const product *p) {
    int64_t blocks = ceil_div(p->k, DEPTH_BLOCK << p->half);
    return round_up(ceil_div(p->k, blocks), p->depth_unit << p->half);
}

/* The rows [first, last) of `width` columns from j, in bf16. */
void half_block(const product *p, int64_t first, int64_t last, int64_t j, int64_t width, float *scratch);

/* The whole product, if it has too few rows to repay packing. Returns whether it has. */
bool multiply_few(uz_pool *pool, product *p);
