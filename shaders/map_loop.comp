// A whole loop whose body is elementwise. A thread takes one element through all the turns, its states in registers.
// starts [STATES + constants, n], sequences [count, turns, n]. lasts [STATES, n], outputs [OUTPUTS, turns, n].
//
// The program's values are the FIXED rows of `starts`, the sequences, numbers and then formulas, of which the last copy
// out the next states and the outputs. A long loop takes several launches, each going on from the one before.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#define LONG_PROGRAM
#include "steps.glsl"

READS(0, float, starts)
READS(1, float, sequences)
WRITES(2, float, lasts)
WRITES(3, float, outputs)

layout(constant_id = 1) const int STATES = 1;
layout(constant_id = 2) const int FIXED = 1;
layout(constant_id = 4) const int OUTPUTS = 1;

ARGUMENTS {
    vec4 numbers[24];
    int n, turns, reverse, first, end;
};

void main() {
    if (ELEMENT >= n) return;
    vec4 values[STEPS];
    [[unroll]] for (int i = 0; i < FIXED; i++)
        values[i] = vec4(i < STATES && first > 0 ? lasts(i * n + ELEMENT) : starts(i * n + ELEMENT));

    for (int done = first; done < end; done++) {
        int at = (reverse != 0 ? turns - 1 - done : done) * n + ELEMENT;
        [[unroll]] for (int i = FIXED; i < STEPS; i++) {
            int step = step_at(i), opcode = step & 255, a = step >> 8 & 255, b = step >> 16 & 255, c = step >> 24;
            if (opcode == LOAD) values[i] = vec4(sequences(a * turns * n + at));
            else if (opcode == NUMBER) values[i] = vec4(numbers[a >> 2][a & 3]);
            else values[i] = formula(opcode, values[a], values[b], values[c]);
        }
        [[unroll]] for (int i = 0; i < OUTPUTS; i++) set_outputs(i * turns * n + at, values[STEPS - OUTPUTS + i].x);
        [[unroll]] for (int i = 0; i < STATES; i++) values[i] = values[STEPS - OUTPUTS - STATES + i];
    }
    [[unroll]] for (int i = 0; i < STATES; i++) set_lasts(i * n + ELEMENT, values[i].x);
}
