// As matmul.comp, with the buffers of packed_product.glsl. With ROUNDED, a is the codes of quantize.comp.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "packed_product.glsl"

layout(binding = 1) readonly buffer code_quad_block { uvec4 code_quads[]; };
layout(binding = 4) readonly buffer scale_quad_block { uvec4 scale_quads[]; };

layout(constant_id = 11) const bool ROUNDED = false;

// A block of b is a quad of each of four rows, whose words lie side by side. A block of a takes the same registers.
struct Fetched {
    uvec4 words[2 + STEP_WORDS];
};

uvec4 of_four_rows(bool of_codes, int row, uint word) {
    int place = in_panels(row, word, of_codes ? CODE_STRIDE : SCALE_STRIDE);
    if (B_IN_QUADS) return of_codes ? code_quads[offsets[1] + place >> 2] : scale_quads[offsets[4] + place >> 2];
    uvec4 words;
    [[unroll]] for (int i = 0; i < 4; i++) words[i] = of_codes ? codes(place + i) : scales(place + i);
    return words;
}

Fetched fetch_block(bool of_a, ivec2 first) {
    Fetched block;
    [[unroll]] for (int i = 0; i < 2 + STEP_WORDS; i++) block.words[i] = uvec4(0);
    ivec2 at = in_matrix(first);
    if (of_a) {
        [[unroll]] for (int i = 0; i < 4; i++)
            if (ROUNDED) block.words[0][i] = code_word_at(first.x + i, first.y);
            else block.words[i] = floatBitsToUint(fetch(true, first.x + i, first.y));
    } else if (all(lessThan(at, MATRIX_ENDS))) {
        uvec2 words = quad_words(at.y, MATRIX_ENDS.y);
        block.words[0] = of_four_rows(true, at.x, words.x);
        if (HAS_SECOND_WORD) block.words[1] = of_four_rows(true, at.x, words.y);
        [[unroll]] for (int i = 0; i < STEP_WORDS; i++)
            if (has_step_word(i)) block.words[2 + i] = of_four_rows(false, at.x, step_word(i, at.y));
    }
    return block;
}

mat4 values_in(Fetched block, bool of_a, ivec2 first) {
    ivec2 at = in_matrix(first), ends = MATRIX_ENDS;
    mat4 values;
    [[unroll]] for (int i = 0; i < 4; i++) {
        if (of_a) {
            values[i] = ROUNDED ? signed_bytes(block.words[0][i]) : uintBitsToFloat(block.words[i]);
        } else {
            bool fills_panel = !B_ALONG_DEPTH && at.x + i >= ends.x; // and so may hold any bits
            uint step_words[STEP_WORDS];
            [[unroll]] for (int k = 0; k < STEP_WORDS; k++) step_words[k] = block.words[2 + k][i];
            vec2 steps = fills_panel ? vec2(0) : steps_in(step_words, at.y);
            values[i] = weights_in(uvec2(block.words[0][i], block.words[1][i]), steps, at.y, fills_panel ? 0 : ends.y);
        }
    }
    return values;
}

#include "tile.glsl"

void make_rounded_tile() {
    precise vec4 totals[BLOCKS_DOWN * 4][BLOCKS_ACROSS];
    EACH_SUM totals[i][j] = vec4(0);
    fetch_slice(0);
    for (int first = 0; first < end_depth; first += BLOCK) {
        EACH_SUM sums[i][j] = vec4(0);
        [[dont_unroll]] for (int depth = first; depth < first + BLOCK; depth += SLICE) add_slice(depth);
        EACH_SUM totals[i][j] += sums[i][j] * step_at(row_of(i), first);
    }
    EACH_SUM sums[i][j] = totals[i][j];
    put_tile();
}

void main() {
    if (!find_tile(TILE_ROWS, TILE_COLUMNS)) return;
    if (ROUNDED) make_rounded_tile();
    else make_tile();
}
