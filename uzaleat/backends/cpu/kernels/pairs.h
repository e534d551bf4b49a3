/* Two bf16 numbers in the place of one float. CPUs that can, multiply both pairs of a lane and add them in fp32. */
#pragma once

#include <stdbool.h>

#include "vector.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

/* bf16 is the high half of a float, so adding half of its last bit rounds to the nearest; a tie goes away from zero. */
INLINE vec pair(vec low, vec high) { return (vec)(((uvec)low + 0x8000) >> 16 | (((uvec)high + 0x8000) & 0xffff0000)); }

/* As an integer, since arithmetic on a float could change its bits. */
INLINE vec splat_pair(const float *p) {
    uint32_t bits;
    memcpy(&bits, p, sizeof bits);
    return (vec)((uvec){0} + bits);
}

/* Written as assembly, since an intrinsic would let the compiler use its extension anywhere. */
#if defined(__aarch64__) && defined(__linux__)
enum { PAIRS_BUILT = true, HAS_BF16 = 1 << 14 };
static inline bool can_pair(void) { return getauxval(AT_HWCAP2) & HAS_BF16; }
INLINE vec add_pairs(vec sums, vec a, vec b) {
    __asm__(".arch armv8.2-a+bf16\n\tbfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
}
#elif LANES > 4 && (__GNUC__ >= 11 || __clang_major__ >= 10)
enum { PAIRS_BUILT = true };
static inline bool can_pair(void) { return __builtin_cpu_supports("avx512bf16"); }
INLINE vec add_pairs(vec sums, vec a, vec b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}
#else
enum { PAIRS_BUILT = false };
static inline bool can_pair(void) { return false; }
INLINE vec add_pairs(vec sums, vec a, vec b) { __builtin_trap(); }
#endif
