// As packed_matmul.comp, for the few tokens of decoding, where reading and unpacking b is all the work.
//
// A workgroup reads one panel for TOKENS tokens, in rounds of LANES blocks. In a round, a thread stages a quad of each
// token's activations, and multiplies one block of one row. Then a thread for each row and token adds up the blocks.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "packed_product.glsl"

layout(constant_id = 6) const int TOKENS = 1;
layout(constant_id = 7) const bool ROUNDED = false; // a is the codes of quantize.comp
layout(constant_id = 8) const bool ROUNDS = false;  // a is rounded here, in the same way

const int LANES = THREADS / PANEL, STRIPS = BLOCK / STRIP;
shared vec4 staged[TOKENS * THREADS];
shared float reaches[TOKENS * THREADS], terms[TOKENS * THREADS];

#define EACH_TOKEN [[unroll]] for (int t = 0; t < TOKENS; t++)
#define LANE int(uint(THREAD) / PANEL)
#define OWN_ROW int(uint(THREAD) % PANEL)

float steps[TOKENS]; // of this thread's block

void stage(int depth) {
    vec4 quads[TOKENS];
    EACH_TOKEN {
        quads[t] = ROUNDED ? signed_bytes(code_word_at(first_row + t, depth)) : fetch(true, first_row + t, depth);
        steps[t] = ROUNDED ? step_at(first_row + t, min(depth, end_depth - 1)) : 1;
    }
    if (ROUNDS) {
        EACH_TOKEN reaches[t * THREADS + THREAD] = reach_of(quads[t]);
        barrier();
        EACH_TOKEN {
            float reach = MIN_REACH;
            [[unroll]] for (int i = 0; i < BLOCK_WORDS; i++) reach = wider(reach, reaches[t * THREADS + LANE * PANEL + i]);
            quads[t] = codes_for(quads[t], reach);
            steps[t] = step_for(reach);
        }
    }
    EACH_TOKEN staged[t * THREADS + THREAD] = quads[t];
    barrier();
}

void multiply(Strip strips[STRIPS], int depth) {
    float sums[TOKENS];
    EACH_TOKEN sums[t] = 0;
    [[unroll]] for (int s = 0; s < STRIPS; s++) {
        vec4 weights[STRIP_QUADS];
        unpack(strips[s], depth + s * STRIP, end_depth, weights);
        [[unroll]] for (int i = 0; i < STRIP_QUADS; i++)
            EACH_TOKEN {
                vec4 x = staged[t * THREADS + LANE * PANEL + s * STRIP_QUADS + i];
                [[unroll]] for (int k = 0; k < 4; k++) sums[t] = fma(x[k], weights[i][k], sums[t]);
            }
    }
    EACH_TOKEN {
        precise float term = sums[t] * steps[t];
        terms[t * THREADS + THREAD] = term;
    }
}

void main() {
    if (!find_tile(TOKENS, PANEL)) return;
    int row = first_column + OWN_ROW, token = first_row + LANE;
    bool adds_up = LANE < TOKENS && token < rows && row < columns;
    precise float total = 0, added = 0;
    if (adds_up && ADDENDS > 0) added = first_addend(token * addend_strides.x + row);
    if (adds_up && ADDENDS > 1) added += second_addend(token * addend_strides.y + row);
    for (int first = 0; first < end_depth; first += LANES * BLOCK) {
        int depth = first + LANE * BLOCK;
        Strip strips[STRIPS];
        [[unroll]] for (int s = 0; s < STRIPS; s++) strips[s] = fetch_strip(row, depth + s * STRIP, MATRIX_ENDS);
        stage(depth + 4 * OWN_ROW);
        if (depth < end_depth) multiply(strips, depth);
        else EACH_TOKEN terms[t * THREADS + THREAD] = 0;
        barrier();
        if (adds_up) [[unroll]] for (int i = 0; i < LANES; i++) total += terms[LANE * THREADS + i * PANEL + OWN_ROW];
    }
    if (adds_up) set_c(token * c_stride + row, ADDENDS > 0 ? total + added : total);
}
