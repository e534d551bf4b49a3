/* The interpreter of fused elementwise programs. It takes a block of elements through every step while it is in L1. */
#pragma once

#include "kernel.h"

/* A block of values. A step of 0 repeats one vector, for an operand that is the same all along the block. */
typedef struct {
    const float *data;
    int64_t step;
} value;

/* One formula on `count` elements, rounded up to whole vectors. */
void apply(uz_formula formula, value x, value y, value z, float *out, int64_t count);

/* Elements `first` to `first + count` of the result, in row-major order; count is PROGRAM_BLOCK at most.
   The operands are the call's first tensors, all of the result's shape. The values may be put at `target`, which is
   NULL or has room for them; they are where the returned pointer says, until the next call. */
const float *evaluate(const call *c, int64_t first, int64_t count, float *target, float *scratch);
