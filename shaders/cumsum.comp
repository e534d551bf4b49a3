// x and y [blocks, length, inner], dense. y may be x. A thread sums one line, and asks for AHEAD loads at once.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, x)
WRITES(1, float, y)

ARGUMENTS {
    ivec4 block_length;
    int length, inner, reverse;
};

const int AHEAD = 16;

void main() {
    int block = ELEMENT / inner, step = reverse != 0 ? -inner : inner;
    if (block >= live(block_length)) return;
    int first = (block * length + reverse * (length - 1)) * inner + ELEMENT % inner;
    float sum = 0, terms[AHEAD];
    for (int done = 0; done < length; done += AHEAD) {
        [[unroll]] for (int i = 0; i < AHEAD; i++) terms[i] = x(first + min(done + i, length - 1) * step);
        [[unroll]] for (int i = 0; i < AHEAD; i++)
            if (done + i < length) set_y(first + (done + i) * step, sum += terms[i]);
    }
}
