/* a [..., rows, depth], b [..., depth, columns]; c [..., rows, columns]: many small products, each on one thread.
   The first axis has any stride, and the rest is dense. ints: whether a is given transposed, and whether b is. */
#include "tile.h"

_Static_assert(DEPTH_BLOCK * COLUMN_BLOCK <= SCRATCH_FLOATS, "a block of b fits");

static int64_t matrix_size(const uz_tensor *t) { return t->shape[t->rank - 2] * t->shape[t->rank - 1]; }

static float *matrix_at(const uz_tensor *t, int64_t index) {
    int64_t in_row = 1;
    for (int axis = 1; axis < t->rank - 2; axis++) in_row *= t->shape[axis];
    return row(t, index / in_row) + index % in_row * matrix_size(t);
}

static void multiply_each(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const uz_tensor *t = c->t;
    int64_t rows = t[2].shape[t[2].rank - 2], columns = t[2].shape[t[2].rank - 1], depth = matrix_size(t) / rows;
    int64_t row_stride = c->op->ints[0] ? 1 : depth, depth_stride = c->op->ints[0] ? rows : 1;
    for (int64_t index = begin; index < end; index++) {
        const float *a = matrix_at(&t[0], index), *b = matrix_at(&t[1], index);
        for (int64_t j = 0; j < columns; j += COLUMN_BLOCK)
            for (int64_t k = 0; k < depth; k += DEPTH_BLOCK) {
                int64_t width = min64(COLUMN_BLOCK, columns - j), height = min64(DEPTH_BLOCK, depth - k);
                int64_t stride = round_up(width, LANES);
                const float *right = scratch;
                if (c->op->ints[1]) transpose(width, height, b + j * depth + k, depth, scratch, stride, true);
                else if (width < stride) copy_padded(height, width, b + k * columns + j, columns, scratch, stride);
                else right = b + k * columns + j, stride = columns;
                multiply(rows, width, height, (left_matrix){a + k * depth_stride, row_stride, depth_stride}, right,
                         stride, matrix_at(&t[2], index) + j, columns, k > 0);
            }
    }
}

void batched_matmul(call *c) {
    const uz_tensor *t = c->t;
    for_each(c, element_count(&t[2]) / matrix_size(&t[2]), matrix_size(&t[0]) + matrix_size(&t[1]), multiply_each);
}
