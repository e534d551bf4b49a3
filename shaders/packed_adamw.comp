// codes [blocks, 128] and scales [blocks, 2], as `pack` in packed_adamw.py lays them out. schedule(4) is the step.
// A workgroup takes a block, and each of its 128 threads one word.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "adamw.glsl"

WRITES(4, uint, codes)
WRITES(5, float, scales)

const int HALF = 128;
const vec2 MOST = vec2(255, 127); // each pair is a root and the size of a direction
shared vec2 largest[HALF];

void main() {
    uint word = codes(ELEMENT), packed = 0;
    vec2 scale = vec2(scales(2 * GROUP), scales(2 * GROUP + 1)), state[2] = {vec2(0), vec2(0)};
    for (int side = 0; side < 2; side++, word >>= 16) {
        int i = (2 * GROUP + side) * HALF + THREAD;
        if (i >= count) break;
        vec2 share = vec2(word & 255, word >> 8 & 127) / MOST, old = scale * share * share;
        float mean = ((word & 0x8000) != 0 ? -old.y : old.y) * (old.x + eps), variance = old.x * old.x;
        if (moves()) advance(i, mean, variance);
        set_grads(i, 0);
        state[side] = vec2(sqrt(variance), mean / (sqrt(variance) + eps));
    }
    largest[THREAD] = max(max(abs(state[0]), abs(state[1])), 1e-30);
    for (int apart = HALF / 2; apart > 0; apart /= 2) {
        barrier();
        if (THREAD < apart) largest[THREAD] = max(largest[THREAD], largest[THREAD + apart]);
    }
    memoryBarrierBuffer(); // all have read the old scales
    barrier();
    if (!moves()) return;
    scale = largest[0];
    for (int side = 0; side < 2; side++) {
        uint place = first + (2 * GROUP + side) * HALF + THREAD;
        uvec2 turns = place * uvec2(0x9E3779B1u, 0x85EBCA6Bu) + uint(schedule(4)) * uvec2(0xC13FA9A9u, 0x91E10DA5u);
        uvec2 code = uvec2(min(MOST * sqrt(abs(state[side]) / scale) + vec2(turns >> 8) / 16777216, MOST));
        packed |= (code.x | code.y << 8 | (state[side].y < 0 ? 0x8000 : 0)) << 16 * side;
    }
    set_codes(ELEMENT, packed);
    if (THREAD < 2) set_scales(2 * GROUP + THREAD, scale[THREAD]);
}
