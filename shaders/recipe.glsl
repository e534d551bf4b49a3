// A fused elementwise program, which arrives as specialization constants. The driver unrolls the loop over its steps and
// folds each `switch`, which leaves the code that one would have written by hand.
//
// in0 to in6: the operands, of one shape and any strides, as reals or as the bits of whole numbers. result: likewise.
#include "functions.glsl"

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
layout(constant_id = 3) const int STEPS = 1;
layout(constant_id = 4) const int VARIANT = 0; // the including shader's

// A step is four bytes: what it does, and the three earlier steps whose values it takes.
#define STEP(n) layout(constant_id = 5 + n) const int STEP_##n = 0;
STEP(0) STEP(1) STEP(2) STEP(3) STEP(4) STEP(5) STEP(6) STEP(7)
STEP(8) STEP(9) STEP(10) STEP(11) STEP(12) STEP(13) STEP(14) STEP(15)
STEP(16) STEP(17) STEP(18) STEP(19) STEP(20) STEP(21) STEP(22) STEP(23)
STEP(24) STEP(25) STEP(26) STEP(27) STEP(28) STEP(29) STEP(30) STEP(31)

#define PICK(n) i == n ? STEP_##n :
int step_at(int i) {
    return
        PICK(0) PICK(1) PICK(2) PICK(3) PICK(4) PICK(5) PICK(6) PICK(7)
        PICK(8) PICK(9) PICK(10) PICK(11) PICK(12) PICK(13) PICK(14) PICK(15)
        PICK(16) PICK(17) PICK(18) PICK(19) PICK(20) PICK(21) PICK(22) PICK(23)
        PICK(24) PICK(25) PICK(26) PICK(27) PICK(28) PICK(29) PICK(30) PICK(31)
        0;
}

// In the order of OPCODES in kernels/recipes.py. The first four name an operand or a number, and take no step's value.
const int LOAD = 0, LOAD_QUAD = 1, LOAD_WHOLE = 2, NUMBER = 3, COPY = 4, ADD = 5, SUBTRACT = 6, MULTIPLY = 7, DIVIDE = 8,
    MAXIMUM = 9, MINIMUM = 10, LESS = 11, LESS_EQUAL = 12, EQUAL = 13, WHERE = 14, SQUARE = 15, SQRT = 16, EXP = 17,
    LOG = 18, SIN = 19, COS = 20, TANH = 21, SIGMOID = 22, GELU = 23, GELU_SLOPE = 24, ABS = 25, FLOOR = 26, TRUNC = 27,
    STOP_GRADIENT = 28;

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

vec4 formula(int opcode, vec4 a, vec4 b, vec4 c) {
    vec4 y = a;
    switch (opcode) {
    case ADD: y = a + b; break;
    case SUBTRACT: y = a - b; break;
    case MULTIPLY: y = a * b; break;
    case DIVIDE: y = quotient(a, b); break;
    case MAXIMUM: y = maximum(a, b); break;
    case MINIMUM: y = minimum(a, b); break;
    case LESS: y = truth(lessThan(a, b), a, b); break;
    case LESS_EQUAL: y = truth(lessThanEqual(a, b), a, b); break;
    case EQUAL: y = truth(equal(a, b), a, b); break;
    case WHERE: y = mix(b, c, equal(magnitude(a), uvec4(0))); break;
    case SQUARE: y = a * a; break;
    case SQRT: y = sqrt(a); break;
    case EXP: y = exponential(a); break;
    case LOG: y = logarithm(a); break;
    case SIN: case COS: y = sine(a, uint(opcode == COS)); break;
    case TANH: y = hyperbolic_tangent(a); break;
    case SIGMOID: y = sigmoid(a); break;
    case GELU: y = gelu(a); break;
    case GELU_SLOPE: y = gelu_slope(a); break;
    case ABS: y = abs(a); break;
    case FLOOR: y = floor(a); break;
    case TRUNC: y = trunc(a); break;
    }
    return y;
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
