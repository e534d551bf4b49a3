/* Dot products of bytes, in each instruction set. */
#pragma once

#include "formats.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

/* `add_dots` adds to each lane the four products of its word of weights with the token's word x[q].
   With `fused` it is one instruction, which only some CPUs have. That is written as assembly, since an intrinsic would
   let the compiler use its extension anywhere. */
#if defined(__aarch64__)
enum { UNSIGNED_WEIGHTS = false, FUSED_BUILT = true };

static inline bool can_fuse(void) {
#if defined(__ARM_FEATURE_DOTPROD)
    return true;
#elif defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}

#if defined(__ARM_FEATURE_DOTPROD)
#define SDOT(lane) sums = vdotq_laneq_s32(sums, a, b, lane)
#else
#define SDOT(lane) __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.4b[" #lane "]" : "+w"(sums) : "w"(a), "w"(b))
#endif

/* Four words of the token share a load. */
INLINE ivec add_dots(bool fused, ivec sums, uvec weights, const uint32_t *x, int q) {
    int8x16_t a = (int8x16_t)weights, b = (int8x16_t)(fused ? load_words(x + q / 4 * 4) : (uvec){0} + x[q]);
    if (!fused) return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
    switch (q % 4) {
    case 0: SDOT(0); break;
    case 1: SDOT(1); break;
    case 2: SDOT(2); break;
    default: SDOT(3);
    }
    return sums;
}
#else
enum { UNSIGNED_WEIGHTS = true };

#if LANES == 16
#define VNNI "vpdpbusd"
static inline bool can_fuse(void) { return __builtin_cpu_supports("avx512vnni"); }
#elif LANES == 8 && __GNUC__ >= 11
#define VNNI "%{vex%} vpdpbusd"
static inline bool can_fuse(void) { return __builtin_cpu_supports("avxvnni"); }
#else
static inline bool can_fuse(void) { return false; }
#endif

#if defined(VNNI)
enum { FUSED_BUILT = true };
#else
enum { FUSED_BUILT = false };
#endif

INLINE ivec add_dots(bool fused, ivec sums, uvec weights, const uint32_t *words, int q) {
    uvec x = (uvec){0} + words[q];
#if defined(VNNI)
    if (fused) {
        __asm__(VNNI " %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
        return sums;
    }
#endif
#if defined(__x86_64__)
    x86_words a = (x86_words)weights, b = (x86_words)x;
#if LANES > 4
    sums += (ivec)X86(madd_epi16)(X86(maddubs_epi16)(a, b), X86(set1_epi16)(1));
#else
    sums += (ivec)_mm_madd_epi16((x86_words)(weights & 0x00ff00ff), _mm_srai_epi16(_mm_slli_epi16(b, 8), 8));
    sums += (ivec)_mm_madd_epi16(_mm_srli_epi16(a, 8), _mm_srai_epi16(b, 8));
#endif
    __asm__("" : "+v"(sums)); /* or the compiler regroups the additions, and runs out of registers */
#else
    UNROLL for (int i = 0; i < 4; i++) sums += (ivec)(weights >> 8 * i & 255) * ((ivec)(x << (24 - 8 * i)) >> 24);
#endif
    return sums;
}
#endif

/* What is added to each level, to make the bytes that `add_dots` takes at the least cost. */
INLINE int bias_of(format f) {
    if (f->table || code_bits(f) == 8) return UNSIGNED_WEIGHTS ? 128 : 0;
    return f->zero;
}

/* Without a fused instruction, x86 sums pairs of products in 16 bits. A pair is at most 128 times the largest byte, so
   a whole group of narrow codes can be summed there, and widened once. */
#if defined(__x86_64__) && LANES > 4
INLINE bool sums_in_halves(format f, bool fused) { return !fused && !f->table && f->group / 4 << code_bits(f) <= 256; }
INLINE ivec widened(ivec sums) { return (ivec)X86(madd_epi16)((x86_words)sums, X86(set1_epi16)(1)); }
INLINE ivec add_half_dots(ivec sums, uvec weights, const uint32_t *x, int q) {
    sums = (ivec)X86(add_epi16)((x86_words)sums, X86(maddubs_epi16)((x86_words)weights, X86(set1_epi32)(x[q])));
    __asm__("" : "+v"(sums));
    return sums;
}
#else
INLINE bool sums_in_halves(format f, bool fused) { return false; }
INLINE ivec widened(ivec sums) { __builtin_trap(); }
INLINE ivec add_half_dots(ivec sums, uvec weights, const uint32_t *x, int q) { __builtin_trap(); }
#endif
