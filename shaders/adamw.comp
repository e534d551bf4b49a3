// means and variances [count].
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "adamw.glsl"

WRITES(4, float, means)
WRITES(5, float, variances)

void main() {
    int i = ELEMENT;
    if (i >= count) return;
    if (moves()) {
        float mean = means(i), variance = variances(i);
        advance(i, mean, variance);
        set_means(i, mean);
        set_variances(i, variance);
    }
    set_grads(i, 0);
}
