// y, dense: the elements of a tensor from `first_element` on. random: seed, step and first token.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, uint, random)
WRITES(1, float, y)

#include "random.glsl"

ARGUMENTS {
    ivec4 element_length;
    uint per_token, salt, first_element;
};

void main() {
    int i = ELEMENT;
    if (i >= live(element_length)) return;
    set_y(i, float(random_bits(salt, per_token, first_element + i) >> 8 | 1) * (1.0 / 16777216));
}
