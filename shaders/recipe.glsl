// One element's value under a fused program.
// in0 to in6: the operands, of one shape and any strides, as reals or as the bits of whole numbers. result: likewise.
#include "steps.glsl"

READS_QUADS(0, in0)
READS_QUADS(1, in1)
READS_QUADS(2, in2)
READS_QUADS(3, in3)
READS_QUADS(4, in4)
READS_QUADS(5, in5)
READS_QUADS(6, in6)
WRITES_QUADS(7, result)
const int RESULT = 7;

layout(constant_id = 1) const int RANK = 1;
layout(constant_id = 2) const int WIDTH = 1; // 4 where a thread can take a quad; else only a value's first lane counts
layout(constant_id = 4) const int VARIANT = 0; // the including shader's

ARGUMENTS {
    ivec4 shape[2];
    ivec4 strides[16]; // two for each buffer
    vec4 numbers[8];
    ivec4 outer_length, reduced_length; // a map has only the first, which counts its elements
    int inner, lanes, part_length, part_stride, parts, accumulate; // of a reduction
};

// Where the element at `index`, in the order of the shape, lies in a buffer.
int address(int slot, int index) {
    uint rest = index;
    int place = 0;
    [[unroll]] for (int axis = RANK - 1; axis > 0; axis--) {
        uint size = shape[axis >> 2][axis & 3], above = rest / size;
        place += int(rest - above * size) * strides[2 * slot + (axis >> 2)][axis & 3];
        rest = above;
    }
    return place + int(rest) * strides[2 * slot].x;
}

vec4 operand(int slot, bool quad, int index) {
    int place = address(slot, index);
    switch (slot) {
    case 0: return quad ? in0_quad(place) : vec4(in0(place));
    case 1: return quad ? in1_quad(place) : vec4(in1(place));
    case 2: return quad ? in2_quad(place) : vec4(in2(place));
    case 3: return quad ? in3_quad(place) : vec4(in3(place));
    case 4: return quad ? in4_quad(place) : vec4(in4(place));
    case 5: return quad ? in5_quad(place) : vec4(in5(place));
    default: return quad ? in6_quad(place) : vec4(in6(place));
    }
}

vec4 evaluate(int index) {
    vec4 values[STEPS];
    [[unroll]] for (int i = 0; i < STEPS; i++) {
        int step = step_at(i), opcode = step & 255, a = step >> 8 & 255, b = step >> 16 & 255, c = step >> 24;
        if (opcode < NUMBER) {
            vec4 loaded = operand(a, opcode == LOAD_QUAD, index);
            values[i] = opcode == LOAD_WHOLE ? vec4(floatBitsToInt(loaded)) : loaded;
        } else if (opcode == NUMBER) {
            values[i] = vec4(numbers[a >> 2][a & 3]);
        } else {
            values[i] = formula(opcode, values[a], values[b], values[c]);
        }
    }
    return values[STEPS - 1];
}

vec4 stored(int place) { return WIDTH == 4 ? result_quad(place) : vec4(result(place)); }

void store(int place, vec4 value) {
    if (WIDTH == 4) set_result_quad(place, value);
    else set_result(place, value.x);
}
