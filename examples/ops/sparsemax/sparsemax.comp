#version 450
#extension GL_GOOGLE_include_directive : require
// As sparsemax.c, with a thread for each row. The launch has one for each element, so most have nothing to do.

#include "uzaleat_op.glsl"

INPUT(0, x)
RESULT(1, y)

void main() {
    if (element() >= rows()) return;
    int first = element() * width(0), end = first + width(0);
    float scale = 1 / number(0), peak = x(first), threshold = -1;
    for (int i = first + 1; i < end; i++) peak = max(peak, x(i));

    for (int before = width(0) + 1;;) {
        int kept = 0;
        float total = 0;
        for (int i = first; i < end; i++) {
            float z = (x(i) - peak) * scale;
            if (z > threshold) kept++, total += z;
        }
        if (kept >= before) break;
        threshold = (total - 1) / kept, before = kept;
    }
    for (int i = first; i < end; i++) {
        float z = (x(i) - peak) * scale;
        set_y(i, z <= threshold ? 0 : z - threshold);
    }
}
