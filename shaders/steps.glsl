// A fused elementwise program, which arrives as specialization constants. The driver unrolls the loop over its steps and
// folds each `switch`, which leaves the code that one would have written by hand.
#include "functions.glsl"

layout(constant_id = 3) const int STEPS = 1;

// A step is four bytes: what it does, and the three earlier steps whose values it takes.
#define STEP(n) layout(constant_id = 5 + n) const int STEP_##n = 0;
STEP(0) STEP(1) STEP(2) STEP(3) STEP(4) STEP(5) STEP(6) STEP(7)
STEP(8) STEP(9) STEP(10) STEP(11) STEP(12) STEP(13) STEP(14) STEP(15)
STEP(16) STEP(17) STEP(18) STEP(19) STEP(20) STEP(21) STEP(22) STEP(23)
STEP(24) STEP(25) STEP(26) STEP(27) STEP(28) STEP(29) STEP(30) STEP(31)
#ifdef LONG_PROGRAM
STEP(32) STEP(33) STEP(34) STEP(35) STEP(36) STEP(37) STEP(38) STEP(39)
STEP(40) STEP(41) STEP(42) STEP(43) STEP(44) STEP(45) STEP(46) STEP(47)
STEP(48) STEP(49) STEP(50) STEP(51) STEP(52) STEP(53) STEP(54) STEP(55)
STEP(56) STEP(57) STEP(58) STEP(59) STEP(60) STEP(61) STEP(62) STEP(63)
STEP(64) STEP(65) STEP(66) STEP(67) STEP(68) STEP(69) STEP(70) STEP(71)
STEP(72) STEP(73) STEP(74) STEP(75) STEP(76) STEP(77) STEP(78) STEP(79)
STEP(80) STEP(81) STEP(82) STEP(83) STEP(84) STEP(85) STEP(86) STEP(87)
STEP(88) STEP(89) STEP(90) STEP(91) STEP(92) STEP(93) STEP(94) STEP(95)
#endif

#define PICK(n) i == n ? STEP_##n :
int step_at(int i) {
    return
        PICK(0) PICK(1) PICK(2) PICK(3) PICK(4) PICK(5) PICK(6) PICK(7)
        PICK(8) PICK(9) PICK(10) PICK(11) PICK(12) PICK(13) PICK(14) PICK(15)
        PICK(16) PICK(17) PICK(18) PICK(19) PICK(20) PICK(21) PICK(22) PICK(23)
        PICK(24) PICK(25) PICK(26) PICK(27) PICK(28) PICK(29) PICK(30) PICK(31)
#ifdef LONG_PROGRAM
        PICK(32) PICK(33) PICK(34) PICK(35) PICK(36) PICK(37) PICK(38) PICK(39)
        PICK(40) PICK(41) PICK(42) PICK(43) PICK(44) PICK(45) PICK(46) PICK(47)
        PICK(48) PICK(49) PICK(50) PICK(51) PICK(52) PICK(53) PICK(54) PICK(55)
        PICK(56) PICK(57) PICK(58) PICK(59) PICK(60) PICK(61) PICK(62) PICK(63)
        PICK(64) PICK(65) PICK(66) PICK(67) PICK(68) PICK(69) PICK(70) PICK(71)
        PICK(72) PICK(73) PICK(74) PICK(75) PICK(76) PICK(77) PICK(78) PICK(79)
        PICK(80) PICK(81) PICK(82) PICK(83) PICK(84) PICK(85) PICK(86) PICK(87)
        PICK(88) PICK(89) PICK(90) PICK(91) PICK(92) PICK(93) PICK(94) PICK(95)
#endif
        0;
}

// Division of whole numbers, in integers. It gives NaN where fp32 may have rounded an operand, or n is below 1.
const uint ONE = 0x3f800000u, MAX_EXACT = 0x4b800000u; // the bits of 1 and 2^24

uvec4 whole_size(vec4 x) { return uvec4(uintBitsToFloat(min(magnitude(x), MAX_EXACT))); }
uvec4 is_negative(vec4 x) { return floatBitsToUint(x) >> 31; }

vec4 if_exact(vec4 result, vec4 a, vec4 b, vec4 n) {
    result = mix(result, vec4(NAN), greaterThan(max(magnitude(a), magnitude(b)), uvec4(MAX_EXACT)));
    return mix(result, vec4(NAN), greaterThan(floatBitsToUint(n) - ONE, uvec4(MAX_EXACT - ONE)));
}

vec4 floor_divide(vec4 a, vec4 n) {
    uvec4 divisor = max(whole_size(n), 1u);
    vec4 size = vec4((whole_size(a) + is_negative(a) * (divisor - 1)) / divisor);
    return if_exact(mix(size, -size, bvec4(is_negative(a))), a, a, n);
}

// (a * b) % n. It takes b a byte at a time, so that nothing passes 32 bits.
vec4 product_remainder(vec4 a, vec4 b, vec4 n) {
    uvec4 divisor = max(whole_size(n), 1u), x = whole_size(a) % divisor, y = whole_size(b) % divisor, rest = uvec4(0);
    [[unroll]] for (int shift = 16; shift >= 0; shift -= 8)
        rest = ((rest << 8) % divisor + x * (y >> shift & 255u)) % divisor;
    return if_exact(mix(vec4(rest), vec4((divisor - rest) % divisor), bvec4(is_negative(a) ^ is_negative(b))), a, b, n);
}

vec4 exclusive_or(vec4 a, vec4 b) {
    return mix(vec4(NAN), vec4(ivec4(a) ^ ivec4(b)), lessThan(max(magnitude(a), magnitude(b)), uvec4(MAX_EXACT)));
}

// In the order of OPCODES in kernels/fused_programs.py. The first four name an operand or a number, and take no step's
// value.
const int LOAD = 0, LOAD_QUAD = 1, LOAD_WHOLE = 2, NUMBER = 3, COPY = 4, ADD = 5, SUBTRACT = 6, MULTIPLY = 7, DIVIDE = 8,
    MAXIMUM = 9, MINIMUM = 10, LESS = 11, LESS_EQUAL = 12, EQUAL = 13, WHERE = 14, SQUARE = 15, SQRT = 16, EXP = 17,
    LOG = 18, SIN = 19, COS = 20, TANH = 21, SIGMOID = 22, GELU = 23, GELU_SLOPE = 24, NORMAL_CDF = 25, ABS = 26,
    FLOOR = 27, TRUNC = 28, STOP_GRADIENT = 29, FLOOR_DIVIDE = 30, PRODUCT_REMAINDER = 31, ROUND = 32, XOR = 33;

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
    case NORMAL_CDF: y = normal_cdf(a); break;
    case ABS: y = abs(a); break;
    case FLOOR: y = floor(a); break;
    case TRUNC: y = trunc(a); break;
    case FLOOR_DIVIDE: y = floor_divide(a, b); break;
    case PRODUCT_REMAINDER: y = product_remainder(a, b, c); break;
    case ROUND: y = roundEven(a); break;
    case XOR: y = exclusive_or(a, b); break;
    }
    return y;
}
