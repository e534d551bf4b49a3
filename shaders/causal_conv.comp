// x [tokens, width] and w [taps, width], with any stride between rows; segments [count, 4]; y [tokens, width].
// With a `direction` of -1 it looks ahead, which gives the gradient. With KEEPS, ring [slots, taps - 1, width] has the
// last rows, by position. A segment's first thread then takes all the tokens that read the ring, and writes it after.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS_QUADS(0, x)
READS_QUADS(1, w)
READS(2, int, segments)
WRITES_QUADS(3, y)
WRITES_QUADS(4, ring)
REPORTS(5)

ARGUMENTS {
    ivec4 token_length, segment_length;
    int width, taps, x_stride, w_stride, direction, slots, instruction;
};
#include "runs.glsl"
#include "segments.glsl"

layout(constant_id = 2) const bool KEEPS = false;

Segment segment;
int channel;

int in_ring(int token) {
    int place = int(uint(segment.first_position + token - segment.start) % (taps - 1));
    return (segment.slot * (taps - 1) + place) * width + channel;
}

vec4 tap(int distance) { return LOAD(w, (taps - 1 - distance) * w_stride + channel); }

void convolve(int token) {
    vec4 sum = vec4(0);
    int room = direction > 0 ? token - segment.start : segment.end - 1 - token; // the tokens that x has that way
    for (int distance = 0; distance <= min(room, taps - 1); distance++)
        sum += LOAD(x, (token - direction * distance) * x_stride + channel) * tap(distance);
    for (int distance = room + 1; KEEPS && distance < taps && distance - room <= segment.first_position; distance++)
        sum += LOAD(ring, in_ring(token - distance)) * tap(distance);
    STORE(y, token * width + channel, sum);
}

void main() {
    int token = ELEMENT / (width / RUN), tokens = live(token_length);
    if (token >= tokens) return;
    segment = segment_of(token, tokens);
    channel = ELEMENT % (width / RUN) * RUN;
    if (KEEPS && uint(segment.slot) >= slots) {
        report(instruction);
    } else if (!KEEPS || token >= segment.start + taps - 1) {
        convolve(token);
    } else if (token == segment.start) {
        for (int i = token; i < min(token + taps - 1, segment.end); i++) convolve(i);
        for (int i = max(token, segment.end - (taps - 1)); i < segment.end; i++) {
            STORE(ring, in_ring(i), LOAD(x, i * x_stride + channel));
        }
        for (int i = segment.end; segment.first_position == 0 && i < token + taps - 1; i++) {
            STORE(ring, in_ring(i), vec4(0));
        }
    }
}
