#version 450
#extension GL_GOOGLE_include_directive : require

#include "uzaleat_op.glsl"

INPUT(0, gain)
INPUT(1, x)
INPUT(2, keep)
SEGMENTS(3, segment)
RESULT(4, y)
STATE(5, state)

void main() {
    int s = element() / width(4), j = element() % width(4);
    if (s >= segment_count()) return;
    float held = state(s, j);
    for (int done = 0; done < segment_length(s); done++) {
        int at = (segment_start(s) + (number(0) != 0 ? segment_length(s) - 1 - done : done)) * width(4) + j;
        held = keep(at) * held + gain(j) * x(at);
        set_y(at, held);
    }
    set_state(s, j, held);
}
