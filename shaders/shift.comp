// x [tokens, width], with any stride between tokens; segments [count, 4]. y [tokens, width]: each row of x, moved by
// `step` tokens within its segment. With KEEPS, kept [slots, width] is the last row that each slot has seen.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, x)
READS(1, int, segments)
WRITES(2, float, y)
WRITES(3, float, kept)
REPORTS(4)

layout(constant_id = 1) const bool KEEPS = false;

ARGUMENTS {
    ivec4 token_length, segment_length;
    int lanes, width, x_stride, step, slots, instruction; // `lanes` threads share a token
};
#include "segments.glsl"

void main() {
    int token = ELEMENT / lanes, tokens = live(token_length);
    if (token >= tokens) return;
    Segment segment = segment_of(token, tokens);
    if (KEEPS && uint(segment.slot) >= slots) {
        report(instruction);
        return;
    }
    int source = token - step;
    for (int i = ELEMENT % lanes; i < width; i += lanes) {
        float value = 0;
        if (source >= segment.start && source < segment.end) {
            value = x(source * x_stride + i);
        } else if (KEEPS) { // the thread that reads the old row writes the new one, so nothing races
            if (segment.first_position != 0) value = kept(segment.slot * width + i);
            set_kept(segment.slot * width + i, x((segment.end - 1) * x_stride + i));
        }
        set_y(token * width + i, value);
    }
}
