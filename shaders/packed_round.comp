// A matrix in any format to the right factor of int8_matmul.comp: words [blocks, lines, 16] of four signed bytes, and
// steps [blocks, lines]. A line is a row of the matrix, or if TRANSPOSED a column, and a block is 64 weights along it.
// A workgroup takes a square of the matrix through shared memory.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "packed.glsl"

READS(0, uint, codes)
READS(1, uint, scales)
WRITES(2, uint, words)
WRITES(3, float, steps)

layout(constant_id = 1) const bool TRANSPOSED = false;

ARGUMENTS {
    int rows, columns, CODE_STRIDE, SCALE_STRIDE;
};
#include "unpacking.glsl"

const int RUN = BLOCK + 1; // the spare one spreads a square's lines over the banks
shared float square[BLOCK * RUN], reaches[2 * BLOCK];

vec4 quad_at(int line, int word) {
    int at = line * RUN + 4 * word;
    return vec4(square[at], square[at + 1], square[at + 2], square[at + 3]);
}

void main() {
    int across = ceil_div(columns, BLOCK), own = THREAD % BLOCK, side = THREAD / BLOCK;
    ivec2 corner = ivec2(GROUP / across, GROUP % across) * BLOCK;
    int column = corner.y + side * STRIP;
    vec4 quads[STRIP_QUADS];
    unpack(fetch_strip(corner.x + own, column, ivec2(rows, columns)), column, columns, quads);
    [[unroll]] for (int i = 0; i < STRIP; i++) {
        int place = TRANSPOSED ? (side * STRIP + i) * RUN + own : own * RUN + side * STRIP + i;
        square[place] = column + i < columns ? quads[i / 4][i % 4] : 0;
    }
    barrier();

    float reach = MIN_REACH;
    [[unroll]] for (int i = 0; i < STRIP; i++) reach = wider(reach, abs(square[own * RUN + side * STRIP + i]));
    reaches[THREAD] = reach;
    barrier();

    int lines = TRANSPOSED ? columns : rows;
    if (TRANSPOSED) corner = corner.yx;
    for (int n = THREAD; n < BLOCK * BLOCK_WORDS; n += THREADS) {
        int line = n / BLOCK_WORDS, word = n % BLOCK_WORDS, place = corner.y / BLOCK * lines + corner.x + line;
        if (corner.x + line >= lines) break;
        reach = wider(reaches[line], reaches[BLOCK + line]);
        uvec4 bytes = uvec4(ivec4(codes_for(quad_at(line, word), reach)) & 255) << uvec4(0, 8, 16, 24);
        set_words(place * BLOCK_WORDS + word, bytes.x | bytes.y | bytes.z | bytes.w);
        if (word == 0) set_steps(place, step_for(reach));
    }
}
