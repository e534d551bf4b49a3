// x and y [tokens, heads, 2 * pairs], cosines and sines [tokens, pairs], all with any stride between tokens. y may be x.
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
    int heads, pairs;
    float direction;
};

void main() {
    int pair = ELEMENT % pairs, head = ELEMENT / pairs % heads, token = ELEMENT / pairs / heads;
    if (token >= live(token_length)) return;
    ivec4 at = token * strides + pair + ivec4(1, 0, 0, 1) * 2 * head * pairs;
    float low = x(at.x), high = x(at.x + pairs), cosine = cosines(at.y), sine = sines(at.z) * direction;
    set_y(at.w, low * cosine - high * sine);
    set_y(at.w + pairs, high * cosine + low * sine);
}
