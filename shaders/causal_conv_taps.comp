// x and dy [tokens, width], with any stride between tokens; segments [count, 4].
// parts [count, taps, width]: the gradient of a convolution's weights, summed over each `part_length` tokens.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS_QUADS(0, x)
READS_QUADS(1, dy)
READS(2, int, segments)
WRITES_QUADS(3, parts)

ARGUMENTS {
    ivec4 token_length, segment_length;
    int width, taps, x_stride, dy_stride, part_length;
};
#include "runs.glsl"
#include "segments.glsl"

const int AHEAD = 8;

void main() {
    int runs = width / RUN, channel = ELEMENT % runs * RUN, tap = ELEMENT / runs % taps, part = ELEMENT / runs / taps;
    if (part * part_length >= token_length.z) return;
    int tokens = live(token_length), end = min(tokens, (part + 1) * part_length), distance = taps - 1 - tap;
    vec4 sum = vec4(0);
    for (int token = part * part_length; token < end;) {
        Segment segment = segment_of(token, tokens);
        int stop = min(end, segment.end);
        for (int from = max(token, segment.start + distance); from < stop; from += AHEAD)
            [[unroll]] for (int n = 0; n < AHEAD; n++) {
                int i = min(from + n, stop - 1);
                vec4 term = LOAD(dy, i * dy_stride + channel) * LOAD(x, (i - distance) * x_stride + channel);
                sum += from + n < stop ? term : vec4(0);
            }
        token = stop;
    }
    STORE(parts, (part * taps + tap) * width + channel, sum);
}
