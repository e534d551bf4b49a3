/* The blocked product of matmul.c, for the kernels that pack its operands in other ways. */
#pragma once

#include "tile.h"

/* Writes b[k:k + depth, j:j + width] as panels of [depth, TILE_COLUMNS], one after another, each row readable to a
   whole vector. `j` is a multiple of TILE_COLUMNS. */
typedef void panel_filler(const void *b, int64_t k, int64_t depth, int64_t j, int64_t width, float *to);

typedef struct {
    int64_t m, n, k;
    left_matrix a;
    const uz_tensor *rounded; /* or in its place, the three outputs of quantize */
    const float *b; /* NULL if only `fill` can read it */
    int64_t b_depth_stride, b_column_stride;
    float *c;
    int64_t c_stride;
    bool accumulate, half;
    bool cold; /* b may have left the cache: this is no loop, or its turn 0 */
    panel_filler *fill;
    const void *filled_from;
    int64_t depth_unit; /* the `k` that `fill` gets is a multiple of it */
    int64_t row_parts, column_parts;
} product;

/* c = a b, for one row or more. */
void multiply_blocked(uz_pool *pool, product *p);

static inline left_matrix left_at(const product *p, int64_t i, int64_t k) {
    return (left_matrix){p->a.data + i * p->a.row_stride + k * p->a.depth_stride, p->a.row_stride, p->a.depth_stride};
}

/* The depth is cut into near-equal blocks, each of which packs to DEPTH_BLOCK words at most. */
static inline int64_t depth_step(const product *p) {
    int64_t blocks = ceil_div(p->k, DEPTH_BLOCK << p->half);
    return round_up(ceil_div(p->k, blocks), p->depth_unit << p->half);
}

/* The rows [first, last) of `width` columns from j. */
typedef void block_routine(const product *p, int64_t first, int64_t last, int64_t j, int64_t width, float *scratch);
block_routine half_block, int8_block;

/* The whole product, if it has too few rows to repay packing. Returns whether it has. */
bool multiply_few(uz_pool *pool, product *p);
