/* The ceiling of arithmetic, for profiles and for the choice of a precision. */
#include "dots.h"
#include "pairs.h"

enum { CHAINS = 12 }; /* as many as two units have in flight, and fewer than the registers */

#if defined(__x86_64__)
#define KEEP(x) __asm__ volatile("" : "+v"(x))
#elif defined(__aarch64__)
#define KEEP(x) __asm__ volatile("" : "+w"(x))
#else
#define KEEP(x) __asm__ volatile("" : "+m"(x))
#endif

INLINE void spin(uz_precision precision, bool fused, int64_t rounds, float *scratch) {
    static volatile const float opaque = 0.5f; /* so that the compiler cannot work the sums out */
    const uint32_t words[4] = {opaque};
    vec factor = splat(opaque), sums[CHAINS];
    UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = splat(i);
    for (; rounds > 0; rounds--)
        UNROLL for (int i = 0; i < CHAINS; i++) {
            if (precision == UZ_INT8) {
                KEEP(factor); /* or its products are taken out of the loop */
                sums[i] = (vec)add_dots(fused, (ivec)sums[i], (uvec)factor, words, 0);
            } else {
                sums[i] = precision == UZ_HALF ? add_pairs(sums[i], factor, factor) : sums[i] * factor + factor;
            }
        }
    UNROLL for (int i = 0; i < CHAINS; i++) store(scratch + i * LANES, sums[i]);
}

typedef struct {
    uz_precision precision;
    int64_t rounds;
} trial;

static void spin_all(void *context, int64_t begin, int64_t end, float *scratch) {
    const trial *t = context;
    int64_t rounds = (end - begin) * t->rounds;
    if (t->precision == UZ_FP32) spin(UZ_FP32, false, rounds, scratch);
    else if (t->precision == UZ_HALF) spin(UZ_HALF, false, rounds, scratch);
    else if (FUSED_BUILT && can_fuse()) spin(UZ_INT8, true, rounds, scratch);
    else spin(UZ_INT8, false, rounds, scratch);
}

double uz_peak_flops(uz_pool *pool, int64_t rounds, uz_precision precision) {
    pool_enter(pool, false);
    double began = monotonic_seconds();
    parallel_for(pool, pool_threads(pool), 1, spin_all, &(trial){precision, rounds});
    double seconds = monotonic_seconds() - began;
    pool_leave(pool);
    return (2 << precision) * (double)LANES * CHAINS * rounds * pool_threads(pool) / seconds;
}
