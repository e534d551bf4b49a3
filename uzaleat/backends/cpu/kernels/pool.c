/* A persistent thread pool.

   Each thread is dealt a run of neighbouring tasks, so that from one kernel to the next the same rows stay in the same
   core's cache; one that finishes early takes from the far end of another's run. A job ends when its tasks are done,
   not when every thread has reported, so a thread that has no core holds nobody up. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "kernel.h"

enum { CACHE_LINE = 128, SPINS_BEFORE_YIELD = 512 };
static const double SECONDS_BEFORE_SLEEP = 0.002; /* longer than Python takes between two steps */

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t tasks; /* the next in the low half, the end in the high half */
    uz_pool *pool;
    float *scratch;
    pthread_t thread;
    double seconds; /* in the tasks of timed runs */
} worker;

struct uz_pool {
    int threads, started;
    int64_t cache_bytes;
    worker *workers;
    float *scratch;
    pthread_mutex_t caller, sleep;
    pthread_cond_t wake;
    uint64_t caller_float_mode;
    double shared_seconds; /* that the jobs of timed runs have lasted */

    /* Workers read the job only while they hold one of its tasks, which keeps it from being replaced. */
    _Alignas(CACHE_LINE) struct {
        range_body *body;
        void *context;
        int64_t count, tasks;
        bool is_timed;
    } job;
    _Atomic uint64_t generation;
    atomic_int sleepers;
    atomic_bool stopping;
    _Alignas(CACHE_LINE) _Atomic int64_t done;
};

double monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

#if defined(__x86_64__)
enum { FLUSH_TO_ZERO = 0x8040 };
static uint64_t float_mode(void) { return _mm_getcsr(); }
static void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
static void relax(void) { _mm_pause(); }
#elif defined(__aarch64__)
enum { FLUSH_TO_ZERO = 1 << 24 };
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static void relax(void) { __asm__ volatile("yield"); }
#else
enum { FLUSH_TO_ZERO = 0 };
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode) { (void)mode; }
static void relax(void) {}
#endif

/* A task of `owner`, from the front or from the back, or -1. */
static int64_t claim(worker *owner, bool front) {
    uint64_t tasks = atomic_load_explicit(&owner->tasks, memory_order_relaxed);
    while ((uint32_t)tasks < tasks >> 32)
        if (atomic_compare_exchange_weak(&owner->tasks, &tasks, front ? tasks + 1 : tasks - (1ull << 32)))
            return front ? (uint32_t)tasks : (tasks >> 32) - 1;
    return -1;
}

static void work(worker *self) {
    uz_pool *pool = self->pool;
    int64_t done = 0;
    for (int i = 0; i < pool->threads; i++) {
        worker *owner = &pool->workers[(self - pool->workers + i) % pool->threads];
        for (int64_t task; (task = claim(owner, owner == self)) >= 0; done++) {
            int64_t count = pool->job.count, tasks = pool->job.tasks;
            double began = pool->job.is_timed ? monotonic_seconds() : 0;
            pool->job.body(pool->job.context, count * task / tasks, count * (task + 1) / tasks, self->scratch);
            if (began) self->seconds += monotonic_seconds() - began;
        }
    }
    if (done) pool->done += done;
}

static void await_job(uz_pool *pool, uint64_t seen) {
    for (int spin = 0; spin < SPINS_BEFORE_YIELD; spin++, relax())
        if (pool->generation != seen) return;
    for (double until = monotonic_seconds() + SECONDS_BEFORE_SLEEP; monotonic_seconds() < until; sched_yield())
        if (pool->generation != seen) return;
    pthread_mutex_lock(&pool->sleep);
    pool->sleepers++;
    while (pool->generation == seen) pthread_cond_wait(&pool->wake, &pool->sleep);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->sleep);
}

static void announce(uz_pool *pool) {
    pool->generation++;
    if (pool->sleepers) {
        pthread_mutex_lock(&pool->sleep);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->sleep);
    }
}

static void *serve(void *argument) {
    worker *self = argument;
    char crash_stack[CRASH_STACK_BYTES];
    stack_t before;
    sigaltstack(&(stack_t){.ss_sp = crash_stack, .ss_size = sizeof crash_stack}, &before);
    set_float_mode(float_mode() | FLUSH_TO_ZERO);
    for (;;) {
        uint64_t seen = self->pool->generation;
        if (self->pool->stopping) break;
        work(self);
        await_job(self->pool, seen);
    }
    sigaltstack(&before, NULL); /* the thread outlives this frame */
    return NULL;
}

void parallel_for(uz_pool *pool, int64_t count, int64_t grain, range_body *body, void *context) {
    int64_t tasks = min64(count / grain, pool->threads * TASKS_PER_THREAD);
    if (tasks <= 1 || pool->threads == 1) {
        if (count) body(context, 0, count, pool->workers[0].scratch);
        return;
    }
    double began = pool->job.is_timed ? monotonic_seconds() : 0;
    if (tasks > pool->threads && tasks < count) tasks -= tasks % pool->threads;
    pool->job.body = body, pool->job.context = context, pool->job.count = count, pool->job.tasks = tasks;
    atomic_store_explicit(&pool->done, 0, memory_order_relaxed);
    for (int i = 0; i < pool->threads; i++) {
        uint64_t begin = ceil_div(tasks * i, pool->threads), end = ceil_div(tasks * (i + 1), pool->threads);
        atomic_store_explicit(&pool->workers[i].tasks, end << 32 | begin, memory_order_release);
    }
    announce(pool);
    work(&pool->workers[0]);
    for (int64_t spin = 0; pool->done < tasks; spin++) {
        if (spin < SPINS_BEFORE_YIELD) relax();
        else sched_yield();
    }
    if (began) pool->shared_seconds += monotonic_seconds() - began;
}

uz_pool_times uz_pool_times_of(const uz_pool *pool) {
    uz_pool_times times = {.shared = pool->shared_seconds};
    for (int i = 0; i < pool->threads; i++) times.busy += pool->workers[i].seconds / pool->threads;
    return times;
}

int pool_threads(const uz_pool *pool) { return pool->threads; }
int64_t pool_cache_bytes(const uz_pool *pool) { return pool->cache_bytes; }
float *pool_shared_scratch(uz_pool *pool) { return pool->scratch + (int64_t)pool->threads * SCRATCH_FLOATS; }

void pool_enter(uz_pool *pool, bool is_timed) {
    pthread_mutex_lock(&pool->caller);
    pool->job.is_timed = is_timed;
    pool->caller_float_mode = float_mode();
    set_float_mode(pool->caller_float_mode | FLUSH_TO_ZERO);
}

void pool_leave(uz_pool *pool) {
    set_float_mode(pool->caller_float_mode);
    pthread_mutex_unlock(&pool->caller);
}

static void start_workers(uz_pool *pool) {
    sigset_t all, before; /* signals belong to the caller's threads, but for a crash, which no other can report */
    sigfillset(&all);
    sigdelset(&all, SIGSEGV), sigdelset(&all, SIGBUS), sigdelset(&all, SIGFPE), sigdelset(&all, SIGILL);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; pool->started < pool->threads; pool->started++) {
        worker *next = &pool->workers[pool->started];
        if (pthread_create(&next->thread, NULL, serve, next)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

uz_pool *uz_pool_create(int threads) {
    uz_pool *pool = aligned_alloc(CACHE_LINE, sizeof *pool);
    if (!pool) return NULL;
    *pool = (uz_pool){
        .threads = threads,
        .started = 1,
#if defined(_SC_LEVEL2_CACHE_SIZE)
        .cache_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE),
#endif
        .workers = aligned_alloc(CACHE_LINE, threads * sizeof(worker)),
        .scratch = aligned_alloc(CACHE_LINE, (threads + 1) * sizeof(float) * SCRATCH_FLOATS),
        .caller = PTHREAD_MUTEX_INITIALIZER,
        .sleep = PTHREAD_MUTEX_INITIALIZER,
        .wake = PTHREAD_COND_INITIALIZER,
    };
    if (pool->workers && pool->scratch) {
        for (int64_t i = 0; i < threads; i++)
            pool->workers[i] = (worker){.pool = pool, .scratch = pool->scratch + i * SCRATCH_FLOATS};
        start_workers(pool);
        if (pool->started == threads) return pool;
    }
    uz_pool_destroy(pool);
    return NULL;
}

void uz_pool_destroy(uz_pool *pool) {
    pool->stopping = true;
    announce(pool);
    for (int i = 1; i < pool->started; i++) pthread_join(pool->workers[i].thread, NULL);
    free(pool->workers);
    free(pool->scratch);
    free(pool);
}
