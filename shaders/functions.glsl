// Elementary functions, good to a few units in the last place over all floats. The built-in ones are promised only
// near zero, and drivers may assume that no value is NaN, so NaN and the infinities are told by their bits.

#define INFINITY uintBitsToFloat(0x7f800000u)
#define NAN uintBitsToFloat(0x7fc00000u)

uvec4 magnitude(vec4 x) { return floatBitsToUint(x) & 0x7fffffffu; }
bvec4 is_nan(vec4 x) { return greaterThan(magnitude(x), uvec4(0x7f800000u)); }
bvec4 is_finite(vec4 x) { return lessThan(magnitude(x), uvec4(0x7f800000u)); }
bvec4 either_nan(vec4 a, vec4 b) { return greaterThan(max(magnitude(a), magnitude(b)), uvec4(0x7f800000u)); }

vec4 maximum(vec4 a, vec4 b) { return mix(max(a, b), vec4(NAN), either_nan(a, b)); }
vec4 minimum(vec4 a, vec4 b) { return mix(min(a, b), vec4(NAN), either_nan(a, b)); }
vec4 truth(bvec4 holds, vec4 a, vec4 b) { return mix(vec4(holds), vec4(0), either_nan(a, b)); }

// Hardware multiplies by a reciprocal, which for the largest divisors is too small to be a float.
vec4 quotient(vec4 a, vec4 b) {
    vec4 scale = mix(vec4(1), vec4(0.25), greaterThan(abs(b), vec4(8e37)));
    precise vec4 result = (a * scale) / (b * scale);
    return result;
}

// ln 2 in two parts; the first has so few bits that its multiples are exact.
const float LN2_HIGH = 0.693359375, LN2_LOW = -2.12194440e-4;

vec4 power_of_two(ivec4 n) { return intBitsToFloat((n + 127) << 23); }

// x = n ln 2 + r, so exp(x) = 2^n exp(r). 2^n comes in halves, since it may be no float though the result is one.
vec4 exponential(vec4 x) {
    vec4 held = clamp(x, -104.0, 89.0), n = roundEven(held * 1.44269504);
    precise vec4 r = held - n * LN2_HIGH - n * LN2_LOW;
    ivec4 first = ivec4(n) >> 1;
    precise vec4 result = exp(r) * power_of_two(first) * power_of_two(ivec4(n) - first);
    return mix(result, x, is_nan(x));
}

// x = 2^n m with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)).
vec4 logarithm(vec4 x) {
    ivec4 exponent = (floatBitsToInt(x) - 0x3f3504f3) >> 23; // the bits of sqrt(1/2)
    vec4 m = intBitsToFloat(floatBitsToInt(x) - (exponent << 23)), n = vec4(exponent);
    vec4 s = (m - 1) / (m + 1), z = s * s;
    vec4 y = 2 * s * (1 + z * (1.0 / 3 + z * (0.2 + z * (1.0 / 7 + z / 9)))) + n * 0.693147181;
    y = mix(mix(x, y, is_finite(x)), vec4(NAN), lessThan(floatBitsToInt(x), ivec4(0)));
    return mix(y, vec4(-INFINITY), equal(magnitude(x), uvec4(0)));
}

// 32 binary digits of 1 / (2 pi), from the `first` on. A word of zeros comes before the point.
uvec4 turn_digits(uvec4 first) {
    const uint WORDS[7] = {0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u};
    uvec4 high = uvec4(0), low = uvec4(0), shift = first & 31u;
    [[unroll]] for (int word = 0; word < 6; word++) {
        uvec4 here = -uvec4(equal(first >> 5, uvec4(word)));
        high |= WORDS[word] & here;
        low |= WORDS[word + 1] & here;
    }
    return high << shift | low >> 1 >> (31 - shift);
}

// sin(x + quarters * pi / 2). The angle becomes a 32-bit fraction of a turn, in whole numbers, which is exact for any
// x: the digits of 1 / (2 pi) that would only count whole turns are never read.
vec4 sine(vec4 x, uint quarters) {
    uvec4 exponent = magnitude(x) >> 23, mantissa = magnitude(x) & 0x7fffffu | 0x800000u, high, low;
    umulExtended(mantissa, turn_digits(exponent - 86), high, low);
    uvec4 turn = (mantissa * turn_digits(exponent - 118) + high) * uvec4(floatBitsToInt(x) >> 31 | 1);
    bvec4 small = lessThan(exponent, uvec4(126));
    uvec4 nearest = (turn + 0x20000000u) >> 30, quarter = quarters + nearest * uvec4(not(small));
    vec4 r = mix(vec4(ivec4(turn - (nearest << 30))) * 1.46291808e-9, x, small), z = r * r;
    vec4 odd = r + r * z * (-1.0 / 6 + z * (1.0 / 120 + z * (-1.0 / 5040 + z / 362880)));
    vec4 even = 1 + z * (-0.5 + z * (1.0 / 24 + z * (-1.0 / 720 + z / 40320)));
    vec4 y = mix(odd, even, bvec4(quarter & 1u));
    return mix(vec4(NAN), mix(y, -y, bvec4(quarter & 2u)), is_finite(x));
}

vec4 sigmoid(vec4 x) { return 1 / (1 + exponential(-x)); }

// Near zero the first form would cancel to nothing, so a series stands in.
vec4 hyperbolic_tangent(vec4 x) {
    vec4 z = x * x, series = x + x * z * (-1.0 / 3 + z * (2.0 / 15 + z * (-17.0 / 315 + z * (62.0 / 2835))));
    return mix(1 - 2 / (exponential(x + x) + 1), series, lessThan(z, vec4(0.0625)));
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
const float GELU_LINEAR = 1.59576912, GELU_CUBIC = GELU_LINEAR * 0.044715;

vec4 gelu_gate(vec4 x, vec4 squared) { return 1 / (1 + exp(clamp(-x * (GELU_LINEAR + GELU_CUBIC * squared), -100, 100))); }

vec4 gelu(vec4 x) { return x * gelu_gate(x, x * x); }

vec4 gelu_slope(vec4 x) {
    vec4 z = min(x * x, 1e4), gate = gelu_gate(x, z); // the gate is 0 or 1 long before, and 0 times infinity is NaN
    precise vec4 slope = gate + x * gate * (1 - gate) * (GELU_LINEAR + 3 * GELU_CUBIC * z);
    return slope;
}

// The tail beyond |x| is exp(-x^2 / 2) times a polynomial in t, which was fitted for the least largest error.
vec4 normal_cdf(vec4 x) {
    vec4 size = min(abs(x), 20), t = 1 / (1 + 0.3 * size);
    vec4 fit = 0.0164799041 + t * (0.197115768 - t * 0.0730999923);
    fit = 0.118355698 + t * (0.124924956 + t * (0.116223441 + t * fit));
    vec4 tail = exponential(-0.5 * size * size) * t * fit;
    return mix(mix(1 - tail, tail, lessThan(x, vec4(0))), x, is_nan(x));
}
