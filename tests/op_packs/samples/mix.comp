#version 450
#extension GL_GOOGLE_include_directive : require

#include "uzaleat_op.glsl"

INPUT(0, x)
INPUT(1, w)
INPUT(2, scale)
RESULT(3, y)

void main() {
    int row = element() / width(3), j = element() % width(3);
    if (row >= rows()) return;
    float sum = 0;
    for (int k = 0; k < width(1) / width(3); k++) sum += x(row * width(0) + k) * w(k * width(3) + j);
    set_y(element(), number(0) * tanh(sum) * scale(row) + number(1));
}
