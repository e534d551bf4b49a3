// x and y, dense: the elements of a tensor from `first_element` on. y may be x. random: seed, step and first token.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, x)
READS(1, uint, random)
WRITES(2, float, y)

ARGUMENTS {
    ivec4 element_length;
    uint threshold, per_token, salt, first_element;
    float factor;
};

uint scramble(uint bits) {
    bits = (bits ^ bits >> 16) * 0x7feb352du;
    bits = (bits ^ bits >> 15) * 0x846ca68bu;
    return bits ^ bits >> 16;
}

void main() {
    int i = ELEMENT;
    if (i >= live(element_length)) return;
    uint key = scramble(scramble(scramble(random(0)) + random(1)) + salt);
    uint place = random(2) * per_token + first_element + i;
    set_y(i, scramble(place * 0x9e3779b1u ^ key) >= threshold ? x(i) * factor : 0);
}
