// A quantized matrix to its transpose [columns, rows], in which zeros fill the last panel. A thread takes a strip.
// It leaves the tiles of a product with many tokens nothing to unpack, and one pipeline for all formats.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, uint, codes)
READS(1, uint, scales)
WRITES_QUADS(2, weights)

ARGUMENTS {
    int rows, columns, CODE_STRIDE, SCALE_STRIDE;
};
#include "unpacking.glsl"

void main() {
    int stride = ceil_div(rows, PANEL) * PANEL, row = ELEMENT % stride, column = ELEMENT / stride * STRIP;
    vec4 quads[STRIP_QUADS];
    unpack(fetch_strip(row, column, ivec2(rows, columns)), column, columns, quads);
    [[unroll]] for (int i = 0; i < STRIP; i++)
        if (column + i < columns) set_weights((column + i) * stride + row, quads[i / 4][i % 4]);
}
