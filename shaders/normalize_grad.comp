// grad and y [tokens, groups, width] and factors [tokens, groups], with any stride between tokens.
// result: the gradient of x, dense. It may be grad or y. A gain [width] scales grad first, and an addend is as grad.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS_QUADS(0, grad)
READS_QUADS(1, y)
READS(2, float, factors)
READS_QUADS(3, gain)
READS_QUADS(4, addend)
WRITES_QUADS(5, result)

layout(constant_id = 2) const bool HAS_GAIN = false;
layout(constant_id = 3) const bool HAS_ADDEND = false;

ARGUMENTS {
    ivec4 row_length;
    int lanes, groups, width, grad_stride, y_stride, factor_stride, addend_stride, center;
};
#include "rows.glsl"

vec4 grads_at(int first, int i) { return HAS_GAIN ? LOAD(grad, first + i) * LOAD(gain, i) : LOAD(grad, first + i); }

void main() {
    int row = ROW, token = row / groups, group = row % groups, end = row < live(row_length) ? width : 0;
    ivec3 first = token * ivec3(grad_stride, y_stride, addend_stride) + group * width;
    float factor = end > 0 ? factors(token * factor_stride + group) : 0;
    vec2 sums = vec2(0);
    EACH_RUN(i, end) {
        vec4 grads = grads_at(first.x, i);
        sums += vec2(run_sum(grads * LOAD(y, first.y + i)), run_sum(grads));
    }
    vec2 means = over_row(sums, false) / width;
    EACH_RUN(i, end) {
        vec4 values = (grads_at(first.x, i) - LOAD(y, first.y + i) * means.x - (center != 0 ? means.y : 0)) * factor;
        STORE(result, row * width + i, HAS_ADDEND ? values + LOAD(addend, first.z + i) : values);
    }
}
