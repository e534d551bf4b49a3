// grad and y [tokens, groups, width] and factors [tokens, groups], with any stride between tokens.
// result: the gradient of x, dense. It may be grad or y.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, grad)
READS(1, float, y)
READS(2, float, factors)
WRITES(3, float, result)

ARGUMENTS {
    ivec4 row_length;
    int lanes, groups, width, grad_stride, y_stride, factor_stride, center;
};
#include "rows.glsl"

void main() {
    int row = ROW, token = row / groups, group = row % groups, end = row < live(row_length) ? width : 0;
    int in_grad = token * grad_stride + group * width, in_y = token * y_stride + group * width;
    vec2 sums = vec2(0);
    for (int i = LANE; i < end; i += lanes) sums += grad(in_grad + i) * vec2(y(in_y + i), 1);
    vec2 means = over_row(sums, false) / width;
    if (end == 0) return;
    float factor = factors(token * factor_stride + group), shift = center != 0 ? means.y : 0;
    for (int i = LANE; i < end; i += lanes)
        set_result(row * width + i, (grad(in_grad + i) - y(in_y + i) * means.x - shift) * factor);
}
