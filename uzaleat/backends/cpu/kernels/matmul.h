/* The blocked product of matmul.c, for a right operand that does not lie in memory as floats. */
#pragma once

#include "tile.h"

/* Writes b[k:k + depth, j:j + width] as panels of [depth, TILE_COLUMNS], one after another, each row readable to a
   whole vector. `j` is a multiple of TILE_COLUMNS. */
typedef void panel_filler(const void *b, int64_t k, int64_t depth, int64_t j, int64_t width, float *to);

/* c = a b, for dense a and c with one row or more. The `k` that `fill` gets is a multiple of `depth_unit`. */
void multiply_filled(uz_pool *pool, const uz_tensor *a, panel_filler *fill, const void *b, int64_t depth_unit,
                     const uz_tensor *c);
