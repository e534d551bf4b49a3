// x and y [tokens, heads, width], cosines and sines [tokens, pairs], all with any stride between tokens. y may be x.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, x)
READS(1, float, cosines)
READS(2, float, sines)
WRITES_QUADS(3, y)

ARGUMENTS {
    ivec4 token_length;
    ivec4 strides; // of the four buffers
    int heads, width, pairs;
    float direction;
};

// A thread takes a pair, or one of the channels after the pairs.
void main() {
    int lanes = width - pairs, pair = ELEMENT % lanes, head = ELEMENT / lanes % heads, token = ELEMENT / lanes / heads;
    if (token >= live(token_length)) return;
    ivec4 at = token * strides + pair + ivec4(1, 0, 0, 1) * head * width;
    if (pair >= pairs) {
        set_y(at.w + pairs, x(at.x + pairs));
        return;
    }
    float low = x(at.x), high = x(at.x + pairs), cosine = cosines(at.y), sine = sines(at.z) * direction;
    set_y(at.w, low * cosine - high * sine);
    set_y(at.w + pairs, high * cosine + low * sine);
}
