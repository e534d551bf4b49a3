// x [tokens, groups, width], with any stride between tokens. y: the same, dense, and it may be x. factors [tokens, groups].
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, x)
WRITES(1, float, y)
WRITES(2, float, factors)

ARGUMENTS {
    ivec4 row_length;
    int lanes, groups, width, x_stride, center;
    float eps;
};
#include "rows.glsl"

void main() {
    int row = ROW, first = row / groups * x_stride + row % groups * width, end = row < live(row_length) ? width : 0;
    float mean = 0, squares = 0;
    if (center != 0) {
        for (int i = LANE; i < end; i += lanes) mean += x(first + i);
        mean = row_sum(mean) / width;
    }
    for (int i = LANE; i < end; i += lanes) squares += (x(first + i) - mean) * (x(first + i) - mean);
    float factor = inversesqrt(row_sum(squares) / width + eps);
    for (int i = LANE; i < end; i += lanes) set_y(row * width + i, (x(first + i) - mean) * factor);
    if (LANE == 0 && end > 0) set_factors(row, factor);
}
