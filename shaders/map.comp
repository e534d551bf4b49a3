// The buffers of recipe.glsl. result = the recipe's value, element by element.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "recipe.glsl"

const bool WHOLE_RESULT = VARIANT == 1;

void main() {
    int index = ELEMENT * WIDTH;
    if (index >= live(outer_length)) return;
    vec4 value = evaluate(index);
    store(address(RESULT, index), WHOLE_RESULT ? intBitsToFloat(ivec4(value)) : value);
}
