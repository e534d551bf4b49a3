/* Vectors of LANES floats, in the compiler's vector extensions. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "tuning.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define APART __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef long long x86_words __attribute__((vector_size(4 * LANES))); /* what its intrinsics take */
typedef vec unaligned_vec __attribute__((aligned(4), may_alias));

#if LANES == 16
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#define X86(name) _mm512_##name
#elif LANES == 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#define X86(name) _mm256_##name
#else
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#define X86(name) _mm_##name
#endif

#if defined(__clang__)
#define SHUFFLE(a, b, f) __builtin_shufflevector(a, b, EACH_LANE(f))
#else
#define SHUFFLE(a, b, f) __builtin_shuffle(a, b, (ivec){EACH_LANE(f)})
#endif

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE ivec lane_index(void) { return (ivec){EACH_LANE()}; }
INLINE vec to_real(ivec x) { return __builtin_convertvector(x, vec); }
INLINE vec pick(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE vec vabs(vec x) { return (vec)((ivec)x & 0x7fffffff); }

INLINE vec load(const float *p) { return *(const unaligned_vec *)p; }
INLINE void store(float *p, vec x) { *(unaligned_vec *)p = x; }

/* Into L2, and into L1. The address may lie past its array, where a pointer must not go. */
INLINE void fetch_ahead(const void *p, int64_t bytes) { __builtin_prefetch((void *)((uintptr_t)p + bytes), 0, 2); }
INLINE void fetch_near(const void *p, int64_t bytes) { __builtin_prefetch((void *)((uintptr_t)p + bytes), 0, 3); }

/* These two touch only `left` floats if that is less than a vector. Missing lanes load as `fill`. */
INLINE vec load_or(const float *p, int64_t left, float fill) {
    if (__builtin_expect(left >= LANES, 1)) return load(p);
#if LANES == 16
    return _mm512_mask_loadu_ps(splat(fill), (1u << left) - 1, p);
#else
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < left ? p[i] : fill;
    return load(lanes);
#endif
}

INLINE void store_upto(float *p, int64_t left, vec x) {
    if (__builtin_expect(left >= LANES, 1)) {
        store(p, x);
        return;
    }
#if LANES == 16
    _mm512_mask_storeu_ps(p, (1u << left) - 1, x);
#else
    for (int i = 0; i < LANES; i++)
        if (i < left) p[i] = x[i];
#endif
}

INLINE vec load_upto(const float *p, int64_t left) { return load_or(p, left, 0); }

/* A NaN in `b` comes through. One in `a` may be lost. */
#if defined(__x86_64__)
INLINE vec vmax(vec a, vec b) { return X86(max_ps)(a, b); }
INLINE vec vmin(vec a, vec b) { return X86(min_ps)(a, b); }
INLINE vec vsqrt(vec x) { return X86(sqrt_ps)(x); }
#elif defined(__aarch64__)
INLINE vec vmax(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec vmin(vec a, vec b) { return vminq_f32(a, b); }
INLINE vec vsqrt(vec x) { return vsqrtq_f32(x); }
#else
INLINE vec vmax(vec a, vec b) { return pick(a > b, a, b); }
INLINE vec vmin(vec a, vec b) { return pick(a < b, a, b); }
INLINE vec vsqrt(vec x) { return (vec){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }
#endif

#if LANES > 4
INLINE ivec imax(ivec a, ivec b) { return (ivec)X86(max_epi32)((x86_words)a, (x86_words)b); }
#else
INLINE ivec imax(ivec a, ivec b) { return (ivec)pick(a > b, (vec)a, (vec)b); }
#endif

INLINE vec max_or_nan(vec a, vec b) { return pick(a != a, a, vmax(a, b)); }
INLINE vec min_or_nan(vec a, vec b) { return pick(a != a, a, vmin(a, b)); }

#define ACROSS_8(i) ((i) ^ (8 % LANES))
#define ACROSS_4(i) ((i) ^ (4 % LANES))
#define ACROSS_2(i) ((i) ^ 2)
#define ACROSS_1(i) ((i) ^ 1)

INLINE float lane_sum(vec x) {
    if (LANES > 8) x += SHUFFLE(x, x, ACROSS_8);
    if (LANES > 4) x += SHUFFLE(x, x, ACROSS_4);
    x += SHUFFLE(x, x, ACROSS_2);
    return (x + SHUFFLE(x, x, ACROSS_1))[0];
}

INLINE float lane_max(vec x) {
    if (LANES > 8) x = max_or_nan(x, SHUFFLE(x, x, ACROSS_8));
    if (LANES > 4) x = max_or_nan(x, SHUFFLE(x, x, ACROSS_4));
    x = max_or_nan(x, SHUFFLE(x, x, ACROSS_2));
    return max_or_nan(x, SHUFFLE(x, x, ACROSS_1))[0];
}

INLINE void copy_floats(float *to, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) store_upto(to + i, count - i, load_upto(from + i, count - i));
}

INLINE void fill_floats(float *to, float value, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) store_upto(to + i, count - i, splat(value));
}

INLINE void add_floats(float *to, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        store_upto(to + i, count - i, load_upto(to + i, count - i) + load_upto(from + i, count - i));
}

INLINE float dot(const float *a, const float *b, int64_t count) {
    vec sum = {0};
    for (int64_t i = 0; i < count; i += LANES) sum += load_upto(a + i, count - i) * load_upto(b + i, count - i);
    return lane_sum(sum);
}
