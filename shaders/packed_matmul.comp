// As matmul.comp, where b is a packed matrix's codes. strides.zw are those of its codes' and scales' panels. The depth
// runs along its columns with B_ALONG_DEPTH, and else along its rows. With ROUNDED, a is the codes of quantize.comp.
//
// Floats hold a block's sum of codes exactly, so no integer arithmetic is needed. Blocks are then added in order, by
// the tiles and by the stream alike, so a rounded token's result does not depend on how many tokens there are.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "packed.glsl"
#define C_SLOT 6
#include "product.glsl"

layout(binding = 0) readonly buffer a_word_block { uint a_words[]; };
layout(binding = 1) readonly buffer b_word_block { uint b_words[]; };
READS(4, float, scales)
READS(5, float, steps)

layout(constant_id = 11) const bool INT8 = true;
layout(constant_id = 12) const bool ROUNDED = false;
layout(constant_id = 13) const int FEW = 4; // tokens that share one reading of a panel
layout(constant_id = 14) const int STREAMED = 8; // so few tokens take the stream

uint word_at(int row, int word) { return b_words[offsets[1] + in_panels(row, word, strides.z)]; }
float scale_at(int row, int column) { return INT8 ? scales(in_panels(row, column / BLOCK, strides.w)) : 1; }
float step_at(int token, int column) { return ROUNDED ? steps(token * (strides.x / BLOCK_WORDS) + column / BLOCK) : 1; }

// Four columns of a row, before their scale. In bf16, zeros lie from `end` on. In int8 the block goes on.
vec4 weights(int row, int column, int end) {
    if (INT8) return int8_weights(word_at(row, column >> 2));
    ivec2 words = min(ivec2(column, column + 2), end - 1) >> 1;
    vec4 values = vec4(bf16_weights(word_at(row, words.x)), bf16_weights(word_at(row, words.y)));
    return mix(vec4(0), values, lessThan(column + ivec4(0, 1, 2, 3), ivec4(end)));
}

vec4 activations(int token, int depth) {
    if (!ROUNDED) return fetch(true, token, depth);
    if (token >= rows || depth >= end_depth) return vec4(0);
    return signed_bytes(a_words[offsets[0] + token * strides.x + (depth >> 2)]);
}

vec4 factors(bool of_a, int line, int depth) {
    if (of_a) return activations(line, depth);
    if (line >= columns || depth >= end_depth) return vec4(0);
    ivec3 at = B_ALONG_DEPTH ? ivec3(line, depth, end_depth) : ivec3(depth, line, columns);
    return weights(at.x, at.y, at.z) * (ROUNDED ? 1 : scale_at(at.x, at.y));
}

#include "tile.glsl"

void make_rounded_tile() {
    precise vec4 totals[BLOCKS_DOWN * 4][BLOCKS_ACROSS];
    EACH_SUM totals[i][j] = vec4(0);
    fetch_slice(0);
    for (int first = 0; first < end_depth; first += BLOCK) {
        EACH_SUM sums[i][j] = vec4(0);
        [[dont_unroll]] for (int depth = first; depth < first + BLOCK; depth += SLICE) add_slice(depth);
        EACH_SUM {
            int row = min(column_of(j), (columns - 1) & ~3); // a panel is whole, so all four are there
            vec4 scale;
            [[unroll]] for (int k = 0; k < 4; k++) scale[k] = scale_at(row + k, first);
            precise vec4 term = sums[i][j] * (scale * step_at(min(row_of(i), rows - 1), first));
            totals[i][j] += term;
        }
    }
    EACH_SUM sums[i][j] = totals[i][j];
    put_tile();
}

// A workgroup reads one panel for FEW tokens. A thread takes a block of a row, and then adds up a row for one token.
const int LANES = THREADS / PANEL;
shared float terms[FEW * THREADS];

void stream_panel(int first_token) {
    int row = GROUP * PANEL + THREAD % PANEL, lane = THREAD / PANEL, tokens = min(FEW, rows - first_token);
    precise float total = 0;
    for (int first = 0; first < end_depth; first += LANES * BLOCK) {
        int own = first + lane * BLOCK;
        if (own < end_depth) {
            vec4 quads[BLOCK_WORDS];
            [[unroll]] for (int i = 0; i < BLOCK_WORDS; i++) quads[i] = weights(row, own + 4 * i, end_depth);
            float scale = scale_at(row, own);
            for (int token = first_token; token < first_token + tokens; token++) {
                vec4 sum = vec4(0);
                [[unroll]] for (int i = 0; i < BLOCK_WORDS; i++)
                    sum = fma(quads[i], activations(token, own + 4 * i), sum);
                precise float term = (sum.x + sum.y + sum.z + sum.w) * (scale * step_at(token, own));
                terms[(token - first_token) * THREADS + THREAD] = term;
            }
        }
        barrier();
        [[unroll]] for (int i = 0; i < LANES; i++)
            if (lane < tokens && first + i * BLOCK < end_depth)
                total += terms[lane * THREADS + i * PANEL + THREAD % PANEL];
        barrier();
    }
    int token = first_token + lane;
    if (lane < tokens && row < columns)
        set_c(token * c_stride + row, ADDENDS > 0 ? first_addend(token * addend_strides.x + row) + total : total);
}

void main() {
    bool has_tile = find_tile(TILE_ROWS, TILE_COLUMNS);
    if (B_ALONG_DEPTH && rows <= STREAMED) {
        for (int token = 0; token < rows && GROUP * PANEL < columns; token += FEW) stream_panel(token);
    } else if (has_tile) {
        if (ROUNDED) make_rounded_tile();
        else make_tile();
    }
}
