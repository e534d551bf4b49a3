// x [tokens, width], with any stride between tokens; segments [count, 4]. y [tokens, width]: each row of x, moved by
// `step` tokens within its segment. With KEEPS, ring [slots, step, width] has the last rows, by position.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, x)
READS(1, int, segments)
WRITES(2, float, y)
WRITES(3, float, ring)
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
    int source = token - step, count = segment.end - segment.start;
    for (int i = ELEMENT % lanes; i < width; i += lanes) {
        float value = 0;
        if (source >= segment.start && source < segment.end) {
            value = x(source * x_stride + i);
        } else if (KEEPS) { // the thread that reads a place of the ring writes it, so nothing races
            int first = segment.slot * step * width + i;
            int at = first + int(uint(segment.first_position + token - segment.start) % step) * width;
            if (segment.first_position + source - segment.start >= 0) value = ring(at);
            set_ring(at, x((token + (segment.end - 1 - token) / step * step) * x_stride + i));
            if (segment.first_position == 0 && token == segment.start)
                for (int place = count; place < step; place++) set_ring(first + place * width, 0);
        }
        set_y(token * width + i, value);
    }
}
