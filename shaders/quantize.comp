// x [tokens, width]; codes [tokens, blocks * 16]; steps and offsets [tokens, blocks]. A thread makes one word.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "functions.glsl"
#include "packed.glsl"

READS(0, float, x)
WRITES(1, uint, codes)
WRITES(2, float, steps)
WRITES(3, int, sums)

ARGUMENTS {
    ivec4 token_length;
    int width;
};
const int lanes = BLOCK_WORDS;
#include "rows.glsl"

void main() {
    int blocks = ceil_div(width, BLOCK), token = ROW / blocks, column = ROW % blocks * BLOCK + 4 * LANE;
    bool is_live = token < live(token_length);
    vec4 values;
    [[unroll]] for (int i = 0; i < 4; i++)
        values[i] = is_live && column + i < width ? x(token * width + column + i) : 0;
    vec2 pairs = max(max(abs(values.xz), abs(values.yw)), abs(values.xz + values.yw));
    vec2 found = over_row(vec2(max(pairs.x, pairs.y), !all(is_finite(values))), true);
    float reach = max(found.x, 1e-30);
    ivec4 rounded = ivec4(roundEven(values * (MOST_CODE / reach)));
    float sum = row_sum(rounded.x + rounded.y + rounded.z + rounded.w);
    if (!is_live) return;
    uvec4 bytes = uvec4(rounded & 255) << uvec4(0, 8, 16, 24);
    set_codes(ELEMENT, bytes.x | bytes.y | bytes.z | bytes.w);
    if (LANE != 0) return;
    set_steps(ROW, found.y > 0 ? NAN : reach / MOST_CODE);
    set_sums(ROW, -ZERO_CODE * int(sum));
}
