/* Elementary functions of vectors, good to a few units in the last place. Subnormal numbers count as zero. */
#pragma once

#include "vector.h"

/* Adding this leaves a float's nearest whole number in its low bits. */
#define ROUNDER 12582912.0f
/* ln 2 in two parts; the first has so few bits that its multiples are exact. */
#define LN2_HIGH 0.693359375f
#define LN2_LOW -2.12194440e-4f

/* x = n ln 2 + r, so exp(x) = 2^n exp(r), with a series for the small r. That is doubled and 2^n halved, since
   2^128 is no float, though the result may be one. At the clamps the product is 0 or infinity. */
INLINE vec vexp(vec x) {
    x = vmin(splat(89), vmax(splat(-87.5f), x));
    vec rounded = x * 1.44269504f + ROUNDER, n = rounded - ROUNDER;
    vec r = x - n * LN2_HIGH - n * LN2_LOW;
    vec series = 2 + r * (2 + r * (1 + r * (2.0f / 6 + r * (2.0f / 24 + r * (2.0f / 120 + r * (2.0f / 720))))));
    return series * (vec)(((uvec)rounded + 126) << 23);
}

/* A decay below this wipes a state. Its gradient is then lost in the rounding of the running sum that gives it, and a
   model multiplies that by the decay's logarithm, which may be vast. So the sum starts again from zero. */
#define WIPING_DECAY 2e-9f

/* x = 2^n m with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)). */
INLINE vec vlog(vec x) {
    ivec exponent = (ivec)((uvec)x - 0x3f3504f3) >> 23; /* the bits of sqrt(1/2) */
    vec m = (vec)((uvec)x - ((uvec)exponent << 23)), n = to_real(exponent);
    vec s = (m - 1) / (m + 1), z = s * s;
    vec y = n * LN2_LOW + 2 * s * (1 + z * (1.0f / 3 + z * (0.2f + z * (1.0f / 7 + z * (1.0f / 9))))) + n * LN2_HIGH;
    y = pick(x < INFINITY, y, x);
    return pick(x < 0, splat(NAN), pick(x == 0, splat(-INFINITY), y));
}

/* sin(x + half_turns * pi), for half_turns of 0 or 1/2. Whole half turns are taken off first, with pi in three parts. */
INLINE vec vsine(vec x, float half_turns) {
    if (!(lane_max(vabs(x)) < 8192)) { /* further out, three parts are too few */
        for (int i = 0; i < LANES; i++) x[i] = half_turns ? cosf(x[i]) : sinf(x[i]);
        return x;
    }
    vec rounded = x * 0.318309886f + half_turns + ROUNDER, k = rounded - ROUNDER - half_turns;
    vec r = x - k * 3.140625f - k * 9.67502593994140625e-4f - k * 1.509957991e-7f, z = r * r;
    vec tail = 1.0f / 362880 + z * (-1.0f / 39916800 + z * (1.0f / 6227020800));
    vec series = r + r * z * (-1.0f / 6 + z * (1.0f / 120 + z * (-1.0f / 5040 + z * tail)));
    return (vec)((uvec)series ^ ((uvec)rounded << 31));
}

INLINE vec vsigmoid(vec x) { return 1 / (1 + vexp(-x)); }

/* Near zero the first form would cancel to nothing, so a series stands in. */
INLINE vec vtanh(vec x) {
    vec z = x * x, series = x + x * z * (-1.0f / 3 + z * (2.0f / 15 + z * (-17.0f / 315 + z * (62.0f / 2835))));
    return pick(z < 0.0625f, series, 1 - 2 / (vexp(x + x) + 1));
}

/* (1 + tanh(u)) / 2 is sigmoid(2u). */
#define GELU_LINEAR 1.59576912f
#define GELU_CUBIC (GELU_LINEAR * 0.044715f)

INLINE vec vgelu(vec x) { return x / (1 + vexp(x * (-GELU_LINEAR - GELU_CUBIC * x * x))); }

INLINE vec vgelu_slope(vec x) {
    vec z = vmin(x * x, splat(1e4f)); /* the gate is 0 or 1 long before, and 0 times infinity is no number */
    vec gate = vsigmoid(x * (GELU_LINEAR + GELU_CUBIC * z));
    return gate + x * gate * (1 - gate) * (GELU_LINEAR + 3 * GELU_CUBIC * z);
}

/* The tail beyond |x| is exp(-x^2 / 2) times a polynomial in t, which was fitted for the least largest error. */
INLINE vec vnormal_cdf(vec x) {
    vec t = 1 / (1 + 0.3f * vabs(x));
    vec fit = 0.0164799041f + t * (0.197115768f - t * 0.0730999923f);
    fit = 0.118355698f + t * (0.124924956f + t * (0.116223441f + t * fit));
    vec tail = vexp(-0.5f * x * x) * t * fit;
    return pick(x < 0, tail, 1 - tail);
}

/* From 2^23 on, every float is whole. */
INLINE vec vtrunc(vec x) {
    ivec small = vabs(x) < 8388608;
    return pick(small, to_real(__builtin_convertvector(pick(small, x, splat(0)), ivec)), x);
}

INLINE vec vfloor(vec x) {
    vec whole = vtrunc(x);
    return pick(whole > x, whole - 1, whole);
}
