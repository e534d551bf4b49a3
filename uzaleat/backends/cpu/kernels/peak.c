/* The ceiling of arithmetic, for profiles. */
#include "kernel.h"

enum { CHAINS = 12 }; /* more than two units have in flight, and fewer than the registers */

static void multiply_and_add(void *context, int64_t begin, int64_t end, float *scratch) {
    static volatile const float opaque = 0.5f; /* so that the compiler cannot work the sums out */
    vec factor = splat(opaque), sums[CHAINS];
    UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = splat(i);
    for (int64_t round = (end - begin) * *(int64_t *)context; round > 0; round--)
        UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + factor;
    UNROLL for (int i = 0; i < CHAINS; i++) store(scratch + i * LANES, sums[i]);
}

double uz_peak_flops(uz_pool *pool, int64_t rounds) {
    pool_enter(pool);
    double began = monotonic_seconds();
    parallel_for(pool, pool_threads(pool), 1, multiply_and_add, &rounds);
    double seconds = monotonic_seconds() - began;
    pool_leave(pool);
    return 2.0 * LANES * CHAINS * rounds * pool_threads(pool) / seconds;
}
