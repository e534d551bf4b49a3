// x [tokens, groups, width], with any stride between tokens. y: the same, dense, and it may be x. factors [tokens, groups].
// With one or two WEIGHTS, gain and bias [width], and scaled: as y.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS_QUADS(0, x)
READS_QUADS(1, gain)
READS_QUADS(2, bias)
WRITES_QUADS(3, y)
WRITES(4, float, factors)
WRITES_QUADS(5, scaled)

layout(constant_id = 2) const int WEIGHTS = 0;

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
        EACH_RUN(i, end) mean += run_sum(LOAD(x, first + i));
        mean = row_sum(mean) / width;
    }
    EACH_RUN(i, end) {
        vec4 centered = LOAD(x, first + i) - mean;
        squares += run_sum(centered * centered);
    }
    float factor = inversesqrt(row_sum(squares) / width + eps);
    EACH_RUN(i, end) {
        vec4 values = (LOAD(x, first + i) - mean) * factor;
        if (WEIGHTS > 0) {
            vec4 product = values * LOAD(gain, i);
            STORE(scaled, row * width + i, WEIGHTS > 1 ? product + LOAD(bias, i) : product);
        }
        STORE(y, row * width + i, values);
    }
    if (LANE == 0 && end > 0) set_factors(row, factor);
}
