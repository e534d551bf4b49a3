// The buffers of wkv7.glsl; z, dy and dz [tokens, heads, width], where d marks a gradient; dx, shaped as x.
// Three sweeps run in turn, and each needs what those before it wrote.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, x)
READS(1, int, segments)
READS(2, float, z)
READS(3, float, dy)
WRITES(4, float, dx)
WRITES(5, float, dz)
WRITES(6, float, held)
#include "wkv7.glsl"

const int GRADIENT_ROWS = 0, GRADIENT_COLUMNS = 1, STATE_COLUMNS = 2; // what the threads hold
layout(constant_id = 3) const int SWEEP = GRADIENT_ROWS;

const int DY = 6, Z = 7, DZ = 8;

float fetch(int vector, int token, int channel) {
    if (vector == DY) return dy(token * grad_stride + in_x(0, channel));
    if (vector == Z) return z(in_y(token, channel));
    if (vector == DZ) return dz(in_y(token, channel));
    return fetch_x(vector, token, channel);
}

int in_dx(int vector, int token) { return token * 6 * heads * width + in_x(vector, THREAD); }

// Gives the gradient, times what it is the gradient of.
float put(int vector, int token, float gradient) {
    set_dx(in_dx(vector, token), gradient);
    return own(vector) * gradient;
}

// The decay's gradient is a running sum. Until the last sweep, its place holds each token's terms from k and b.
float running;

void take_token(int token) {
    vec4 first = vec4(0), second = vec4(0);
    if (SWEEP == GRADIENT_ROWS) {
        float read = own(DY);
        EACH_QUAD {
            vec4 row = line[i] + read * of(R);
            first += row * of(K);
            second += row * of(B);
        }
        float recalled = total(second);
        put(V, token, total(first));
        set_dz(in_y(token, THREAD), recalled);
        current += lap >> 31; // adds 0, but a compiler then makes the rows again, and does not keep them from above
        EACH_QUAD line[i] = (line[i] + read * of(R)) * of(W) + recalled * of(KAPPA);
    } else if (SWEEP == GRADIENT_COLUMNS) {
        float r = own(R), decay = own(W), kappa = own(KAPPA);
        EACH_QUAD {
            vec4 column = line[i] + r * of(DY);
            first += column * of(V);
            second += column * of(Z);
            line[i] = column * decay + kappa * of(DZ);
        }
        put(W, token, put(K, token, total(first)) + put(B, token, total(second)));
    } else {
        float gained = dx(in_dx(W, token)), decay = own(W), b = own(B), k = own(K);
        running -= put(KAPPA, token, times(DZ));
        if (decay < WIPING_DECAY) running = 0;
        put(W, token, running);
        EACH_QUAD line[i] = line[i] * decay + b * of(Z) + k * of(V);
        running += gained - put(R, token, times(DY));
    }
}

void main() {
    if (!find_segment()) return;
    int slot = slot_between_laps();
    int after_matrices = slots * heads * width * width + in_y(slot, THREAD); // `running` waits there between laps
    running = lap > 0 && THREAD < width ? held(after_matrices) : 0;
    sweep(SWEEP != STATE_COLUMNS, slot, false, false);
    if (count > lap_length && THREAD < width) set_held(after_matrices, running);
}
