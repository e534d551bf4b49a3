// As matmul.comp, for the few rows of decoding, where tiles would be nearly empty and reading b is all the work.
//
// A workgroup reads COLUMNS columns of b, once. A thread takes four of them, and every LANES-th four of the depth.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "product.glsl"

layout(constant_id = 6) const int ROWS = 1;
layout(constant_id = 7) const int COLUMNS = 16;
layout(constant_id = 8) const int AHEAD = 2; // blocks that a thread asks for before it waits for any
const int QUADS = COLUMNS / 4, LANES = THREADS / QUADS;
const int GATHERERS = 8 * QUADS; // the lanes' sums meet in two rounds, since one long one would be slow

shared vec4 partials[THREADS];

void main() {
    if (!find_tile(ROWS, COLUMNS)) return;
    // Neighbouring threads read neighbouring memory.
    int lane = B_ALONG_DEPTH ? THREAD % LANES : THREAD / QUADS, quad = B_ALONG_DEPTH ? THREAD / LANES : THREAD % QUADS;
    int column = first_column + 4 * quad;
    vec4 sums[ROWS];
    [[unroll]] for (int row = 0; row < ROWS; row++) sums[row] = vec4(0);
    for (int first = first_depth + 4 * lane; first < end_depth; first += 4 * LANES * AHEAD) {
        mat4 blocks[AHEAD];
        [[unroll]] for (int n = 0; n < AHEAD; n++)
            [[unroll]] for (int i = 0; i < 4; i++) {
                int depth = first + 4 * LANES * n;
                blocks[n][i] = B_ALONG_DEPTH ? fetch(false, column + i, depth) : fetch(false, column, depth + i);
            }
        [[unroll]] for (int n = 0; n < AHEAD; n++)
            [[unroll]] for (int row = 0; row < ROWS; row++) {
                vec4 x = fetch(true, row, first + 4 * LANES * n);
                sums[row] += B_ALONG_DEPTH ? x * blocks[n] : blocks[n] * x;
            }
    }
    [[unroll]] for (int row = 0; row < ROWS; row++) {
        vec4 added = THREAD < QUADS ? addends(row, first_column + 4 * THREAD) : vec4(0);
        barrier();
        partials[lane * QUADS + quad] = sums[row];
        barrier();
        vec4 total = vec4(0);
        if (THREAD < GATHERERS) {
            [[unroll]] for (int i = 0; i < THREADS; i += GATHERERS) total += partials[i + THREAD];
            partials[THREAD] = total;
        }
        barrier();
        if (THREAD < QUADS) {
            [[unroll]] for (int i = QUADS; i < GATHERERS; i += QUADS) total += partials[i + THREAD];
            put(row, first_column + 4 * THREAD, total + added);
        }
    }
}
