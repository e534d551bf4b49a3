// x [tokens, width], with any stride between tokens; codes [tokens, blocks * 16]; steps [tokens, blocks]; sums [tokens, blocks * 4].
// A thread makes one word.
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
    int width, stride;
};
const int lanes = BLOCK_WORDS;
#include "rows.glsl"

void main() {
    int blocks = ceil_div(width, BLOCK), token = ROW / blocks, column = ROW % blocks * BLOCK + 4 * LANE;
    bool is_live = token < live(token_length);
    vec4 values;
    [[unroll]] for (int i = 0; i < 4; i++)
        values[i] = is_live && column + i < width ? x(token * stride + column + i) : 0;
    float own = reach_of(values);
    vec2 found = over_row(vec2(own, !is_finite(vec4(own)).x), true);
    float reach = found.y > 0 ? NAN : max(found.x, MIN_REACH);
    ivec4 rounded = ivec4(codes_for(values, reach));
    vec4 shares = (rounded.x + rounded.y + rounded.z + rounded.w) * step(vec4(LANE / 4), vec4(0, 1, 2, 3));
    vec2 early = over_row(shares.xy, false), late = over_row(shares.zw, false);
    if (!is_live) return;
    uvec4 bytes = uvec4(rounded & 255) << uvec4(0, 8, 16, 24);
    set_codes(ELEMENT, bytes.x | bytes.y | bytes.z | bytes.w);
    if (LANE < 4) set_sums(4 * ROW + LANE, int(vec4(early, late)[LANE]));
    if (LANE == 0) set_steps(ROW, step_for(reach));
}
