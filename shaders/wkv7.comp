// The buffers of wkv7.glsl, and y and z [tokens, heads, width]. A thread holds a row of the state.
// With KEEPS, `held` has a state for each of the decoder's slots.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, x)
READS(1, int, segments)
WRITES(2, float, y)
WRITES(3, float, z)
WRITES(4, float, held)
REPORTS(5)
#include "wkv7.glsl"

layout(constant_id = 3) const bool KEEPS = false;

float fetch(int vector, int token, int channel) { return fetch_x(vector, token, channel); }

void take_token(int token) {
    float recalled = times(KAPPA), value = own(V);
    EACH_QUAD line[i] = line[i] * of(W) + recalled * of(B) + value * of(K);
    set_y(in_y(token, THREAD), times(R));
    set_z(in_y(token, THREAD), recalled);
}

void main() {
    if (!find_segment()) return;
    int slot = KEEPS ? of_segment(3) : slot_between_laps();
    if (uint(slot) >= slots) report(instruction);
    else sweep(false, slot, KEEPS && of_segment(2) != 0, KEEPS);
}
