/* Runs a plan. */
#include <signal.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "kernel.h"

#define NAMED(name) {#name, name},
static const struct {
    const char *name;
    kernel *run;
} KERNELS[] = {EACH_KERNEL(NAMED)};

int32_t uz_kernel_number(const char *name) {
    for (size_t i = 0; i < sizeof KERNELS / sizeof *KERNELS; i++)
        if (!strcmp(KERNELS[i].name, name)) return i;
    return -1;
}

int64_t run_all(uz_pool *pool, const uz_instruction *instructions, int64_t count, int64_t turn, double *seconds,
                const int *cancelled) {
    for (int64_t i = 0; i < count; i++) {
        if (__atomic_load_n(cancelled, __ATOMIC_RELAXED)) return i;
        call c = {.op = &instructions[i], .t = instructions[i].tensors, .pool = pool, .turn = turn, .cancelled = cancelled};
        double began = seconds ? monotonic_seconds() : 0;
        KERNELS[c.op->kernel].run(&c);
        if (seconds) seconds[i] += monotonic_seconds() - began;
        if (c.out_of_range) return i;
    }
    return -1;
}

int64_t uz_run(uz_pool *pool, uz_instruction *instructions, int64_t count, const int64_t *counts, double *seconds,
               const int *cancelled) {
    char crash_stack[CRASH_STACK_BYTES];
    stack_t before;
    sigaltstack(&(stack_t){.ss_sp = crash_stack, .ss_size = sizeof crash_stack}, &before);
    pool_enter(pool, seconds);
    for (uz_instruction *op = instructions; op < instructions + count; op++)
        for (uz_tensor *t = op->tensors; t < op->tensors + op->tensor_count; t++)
            if (t->axis >= 0) t->shape[0] = min64(max64(counts[t->axis] - t->start, 0), t->capacity) * t->factor;
    int64_t failed = run_all(pool, instructions, count, 0, seconds, cancelled);
    pool_leave(pool);
    sigaltstack(&before, NULL);
    return failed;
}

/* Ask only the baseline library: the others may not run here at all. */
int uz_cpu_features(void) {
#if defined(__x86_64__)
    unsigned a, b, c, d;
    bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C; /* older compilers have no name for it */
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
    return avx2 * UZ_HAS_AVX2 | avx512 * UZ_HAS_AVX512;
#else
    return 0;
#endif
}
