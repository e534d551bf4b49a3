// x and y, dense: the elements of a tensor from `first_element` on. y may be x. random: seed, step and first token.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, x)
READS(1, uint, random)
WRITES(2, float, y)

#include "random.glsl"

ARGUMENTS {
    ivec4 element_length;
    uint threshold, per_token, salt, first_element;
    float factor;
};

void main() {
    int i = ELEMENT;
    if (i >= live(element_length)) return;
    set_y(i, random_bits(salt, per_token, first_element + i) >= threshold ? x(i) * factor : 0);
}
