/* The small matrix routines under matmul and attention. All strides count floats. */
#pragma once

#include "kernel.h"

/* A left operand: element (row, k) is at data[row * row_stride + k * depth_stride]. */
typedef struct {
    const float *data;
    int64_t row_stride, depth_stride;
} left_matrix;

/* c[rows, columns] = a[rows, depth] b[depth, columns], or += with `accumulate`. The operands should be in cache.
   Each row of b must be readable up to a whole number of vectors. */
void multiply(int64_t rows, int64_t columns, int64_t depth, left_matrix a, const float *b, int64_t b_stride, float *c,
              int64_t c_stride, bool accumulate);

/* The same for TILE_ROWS rows at most, and b as panels of [depth, TILE_COLUMNS], one after another. With `paired`,
   which is only for a CPU that `can_pair`, each element of a and b is a pair of bf16 numbers. */
void multiply_strip(bool paired, int64_t rows, int64_t columns, int64_t depth, left_matrix a, const float *b, float *c,
                    int64_t c_stride, bool accumulate);

/* to[columns, rows] = from[rows, columns]. With `pad`, each row of `to` is filled with zeros to a whole vector. */
void transpose(int64_t rows, int64_t columns, const float *from, int64_t from_stride, float *to, int64_t to_stride,
               bool pad);

/* to[rows, columns] = from[rows, columns], with each row filled with zeros to a whole vector. */
static inline void copy_padded(int64_t rows, int64_t columns, const float *from, int64_t from_stride, float *to,
                               int64_t to_stride) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t j = 0; j < columns; j += LANES)
            store(to + r * to_stride + j, load_upto(from + r * from_stride + j, columns - j));
}
