// k and v [tokens, width], with any stride between tokens; segments [count, 4]. keys and values [slots, positions, width].
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, k)
READS(1, float, v)
READS(2, int, segments)
WRITES(3, float, keys)
WRITES(4, float, values)
REPORTS(5)

ARGUMENTS {
    ivec4 token_length, segment_length;
    int slots, positions, width, k_stride, v_stride, instruction;
};
#include "cache.glsl"

void main() {
    int token = ELEMENT / width, channel = ELEMENT % width, tokens = live(token_length);
    if (token >= tokens) return;
    ivec2 place = place_of(token, tokens);
    if (place.x < 0) {
        report(instruction);
        return;
    }
    int at = (place.x * positions + place.y) * width + channel;
    set_keys(at, k(token * k_stride + channel));
    set_values(at, v(token * v_stride + channel));
}
