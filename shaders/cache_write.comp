// k [tokens, key_width] and v [tokens, value_width], with any stride between tokens; segments [count, 4].
// bounds [slots + 1]; keys [places, key_width] and values [places, value_width].
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, k)
READS(1, float, v)
READS(2, int, segments)
READS(3, int, bounds)
WRITES(4, float, keys)
WRITES(5, float, values)
REPORTS(6)

ARGUMENTS {
    ivec4 token_length, segment_length;
    int slots, places, window, key_width, value_width, k_stride, v_stride, instruction;
};
#include "cache.glsl"

void main() {
    int width = max(key_width, value_width), token = ELEMENT / width, channel = ELEMENT % width, tokens = live(token_length);
    if (token >= tokens) return;
    Place place = place_of(token, tokens);
    if (place.size == 0) {
        report(instruction);
        return;
    }
    int at = place.ring + place.position % place.size;
    if (channel < key_width) set_keys(at * key_width + channel, k(token * k_stride + channel));
    if (channel < value_width) set_values(at * value_width + channel, v(token * v_stride + channel));
}
