/* The ceiling of arithmetic, for profiles and for the choice of a precision. */
#include "kernel.h"
#include "pairs.h"

enum { CHAINS = 12 }; /* as many as two units have in flight, and fewer than the registers */

INLINE void spin(bool paired, int64_t rounds, float *scratch) {
    static volatile const float opaque = 0.5f; /* so that the compiler cannot work the sums out */
    vec factor = splat(opaque), sums[CHAINS];
    UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = splat(i);
    for (; rounds > 0; rounds--)
        UNROLL for (int i = 0; i < CHAINS; i++)
            sums[i] = paired ? add_pairs(sums[i], factor, factor) : sums[i] * factor + factor;
    UNROLL for (int i = 0; i < CHAINS; i++) store(scratch + i * LANES, sums[i]);
}

static void spin_floats(void *rounds, int64_t begin, int64_t end, float *scratch) {
    spin(false, (end - begin) * *(int64_t *)rounds, scratch);
}

static void spin_pairs(void *rounds, int64_t begin, int64_t end, float *scratch) {
    spin(true, (end - begin) * *(int64_t *)rounds, scratch);
}

double uz_peak_flops(uz_pool *pool, int64_t rounds, int half) {
    pool_enter(pool);
    double began = monotonic_seconds();
    parallel_for(pool, pool_threads(pool), 1, half ? spin_pairs : spin_floats, &rounds);
    double seconds = monotonic_seconds() - began;
    pool_leave(pool);
    return (half ? 4.0 : 2.0) * LANES * CHAINS * rounds * pool_threads(pool) / seconds;
}
