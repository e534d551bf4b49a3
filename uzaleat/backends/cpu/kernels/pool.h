#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct uz_pool uz_pool;

/* For each thread that runs kernels: where a handler can run when a pack's kernel has overflowed the rest. */
enum { CRASH_STACK_BYTES = 1 << 16 };

/* `scratch` is SCRATCH_FLOATS of aligned memory that belongs to the running thread. */
typedef void range_body(void *context, int64_t begin, int64_t end, float *scratch);

/* Covers [0, count) with ranges of at least `grain` items, and returns when all have run.
   Where the ranges are cut depends on the threads, so an item's result must not. */
void parallel_for(uz_pool *pool, int64_t count, int64_t grain, range_body *body, void *context);

int pool_threads(const uz_pool *pool);
int64_t pool_cache_bytes(const uz_pool *pool); /* of a core's L2; 0 or less where the system does not tell */
float *pool_shared_scratch(uz_pool *pool);

/* Bracket a run: one caller at a time, with subnormal numbers, which are very slow, flushed to zero. */
void pool_enter(uz_pool *pool, bool is_timed);
void pool_leave(uz_pool *pool);

double monotonic_seconds(void);
