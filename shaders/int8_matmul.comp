// The buffers of product.glsl, in 8-bit integers: a is the codes of quantize.comp, and b the words of packed_round.comp.
// In `strides`, the second is that of a_steps' rows, and the last is b's lines. Each block of the depth is summed exactly.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_integer_dot_product : require
#define C_SLOT 6
#include "kernel.glsl"
#include "product.glsl"
#include "packed.glsl"

layout(binding = 0) readonly buffer a_word_block { ivec4 a_words[]; };
layout(binding = 1) readonly buffer b_word_block { ivec4 b_words[]; };
READS(4, float, a_steps)
READS(5, float, b_steps)

layout(constant_id = 6) const int TILE_ROWS = 64;
layout(constant_id = 7) const int TILE_COLUMNS = 64;
layout(constant_id = 8) const int DOWN = 4; // rows of c for each thread, which has four columns

const int LINES = TILE_ROWS + TILE_COLUMNS, PIECES = BLOCK_WORDS / 4, FETCHES = LINES * PIECES / THREADS;
const int THREADS_ACROSS = TILE_COLUMNS / 4, RUN = LINES + 2;

// For each 16 of a block's depth, a's lines and then b's. Those lie so that threads side by side read side by side.
shared ivec4 block[PIECES * RUN];
shared float line_steps[LINES];
int place_of(int line) {
    int column = line - TILE_ROWS;
    return column < 0 ? line : TILE_ROWS + column % 4 * THREADS_ACROSS + column / 4;
}

ivec4 fetched[FETCHES];
float fetched_step;

// Past the edges it takes the last line again, whose results are not kept.
int a_line(int line) { return min(first_row + line, rows - 1); }
int b_line(int line, int number) { return number * strides.w + min(first_column + line - TILE_ROWS, columns - 1); }

void fetch_block(int number) {
    [[unroll]] for (int i = 0; i < FETCHES; i++) {
        int line = (i * THREADS + THREAD % THREADS) / PIECES, piece = THREAD % PIECES;
        if (line < TILE_ROWS) fetched[i] = a_words[(offsets[0] + a_line(line) * strides.x >> 2) + number * PIECES + piece];
        else fetched[i] = b_words[(offsets[1] >> 2) + b_line(line, number) * PIECES + piece];
    }
    if (THREAD < TILE_ROWS) fetched_step = a_steps(a_line(THREAD) * strides.y + number);
    else if (THREAD < LINES) fetched_step = b_steps(b_line(THREAD, number));
}

void main() {
    if (!find_tile(TILE_ROWS, TILE_COLUMNS)) return;
    int row = THREAD / THREADS_ACROSS * DOWN, across = THREAD % THREADS_ACROSS, end = ceil_div(end_depth, BLOCK);
    vec4 totals[DOWN];
    [[unroll]] for (int i = 0; i < DOWN; i++) totals[i] = vec4(0);
    if (first_depth < end_depth) fetch_block(first_depth / BLOCK);
    for (int number = first_depth / BLOCK; number < end; number++) {
        [[unroll]] for (int i = 0; i < FETCHES; i++)
            block[THREAD % PIECES * RUN + place_of((i * THREADS + THREAD % THREADS) / PIECES)] = fetched[i];
        if (THREAD < LINES) line_steps[THREAD] = fetched_step;
        barrier();
        fetch_block(min(number + 1, end - 1));
        ivec4 sums[DOWN];
        [[unroll]] for (int i = 0; i < DOWN; i++) sums[i] = ivec4(0);
        [[dont_unroll]] for (int piece = 0; piece < PIECES; piece++) {
            ivec4 right[4];
            [[unroll]] for (int j = 0; j < 4; j++) right[j] = block[piece * RUN + TILE_ROWS + j * THREADS_ACROSS + across];
            [[unroll]] for (int i = 0; i < DOWN; i++) {
                ivec4 left = block[piece * RUN + row + i];
                [[unroll]] for (int j = 0; j < 4; j++)
                    [[unroll]] for (int k = 0; k < 4; k++) sums[i][j] += dotPacked4x8EXT(left[k], right[j][k]);
            }
        }
        vec4 steps;
        [[unroll]] for (int j = 0; j < 4; j++) steps[j] = line_steps[TILE_ROWS + 4 * across + j];
        [[unroll]] for (int i = 0; i < DOWN; i++) totals[i] = fma(vec4(sums[i]), steps * line_steps[row + i], totals[i]);
        barrier();
    }
    ivec2 corner = ivec2(first_row + row, first_column + 4 * across);
    if (ADDENDS > 0) [[unroll]] for (int i = 0; i < DOWN; i++) totals[i] += addends(corner.x + i, corner.y);
    [[unroll]] for (int i = 0; i < DOWN; i++) put(corner.x + i, corner.y, totals[i]);
}
