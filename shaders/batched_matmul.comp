// a [count, rows, depth] and b [count, depth, columns], either perhaps transposed; c [count, rows, columns].
// The matrices are small, so the cache serves as their tile. A thread makes a run of columns in ROWS rows.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, a)
READS_QUADS(1, b)
WRITES_QUADS(2, c)

ARGUMENTS {
    ivec4 count_length; // its factor is the matrices in each row of the first axis
    ivec4 strides;      // of a's rows and depth, and of b's depth and columns
    int a_stride, b_stride, rows, depth, columns;
};
#include "runs.glsl"

const int ROWS = 4;

void main() {
    int runs = columns / RUN, strips = ceil_div(rows, ROWS);
    int column = ELEMENT % runs * RUN, first = ELEMENT / runs % strips * ROWS, matrix = ELEMENT / runs / strips;
    if (matrix >= live(count_length)) return;
    int outer = matrix / count_length.w, inner = matrix % count_length.w;
    int left = outer * a_stride + inner * rows * depth, right = outer * b_stride + inner * depth * columns;

    vec4 sums[ROWS];
    [[unroll]] for (int i = 0; i < ROWS; i++) sums[i] = vec4(0);
    for (int k = 0; k < depth; k++) {
        vec4 factors = LOAD(b, right + k * strides.z + column * strides.w);
        [[unroll]] for (int i = 0; i < ROWS; i++)
            sums[i] += a(left + min(first + i, rows - 1) * strides.x + k * strides.y) * factors;
    }
    [[unroll]] for (int i = 0; i < ROWS; i++)
        if (first + i < rows) { STORE(c, (matrix * rows + first + i) * columns + column, sums[i]); }
}
