// Kernels in which `lanes` threads, a power of two, share a row. The including shader has `lanes` in its arguments.
#include "runs.glsl"

#define ROW (ELEMENT >> findLSB(lanes))
#define LANE (THREAD & (lanes - 1))
#define EACH_RUN(i, end) for (int i = LANE * RUN; i < end; i += lanes * RUN)

shared vec2 partials[THREADS];

// The sum or the maximum over the row's threads, for each of them. The whole workgroup must call it.
// Up to eight values become one between two barriers.
vec2 over_row(vec2 value, bool maximum) {
    barrier();
    partials[THREAD] = value;
    for (int count = lanes; count > 1; count >>= 3) {
        int left = max(count >> 3, 1);
        barrier();
        if (LANE < left) {
            [[unroll]] for (int i = 1; i < 8; i++) {
                vec2 other = partials[THREAD + min(i * left, count - left)];
                value = maximum ? max(value, other) : i < count ? value + other : value;
            }
            partials[THREAD] = value;
        }
    }
    barrier();
    return partials[THREAD - LANE];
}

float row_sum(float value) { return over_row(vec2(value), false).x; }
float row_maximum(float value) { return over_row(vec2(value), true).x; }
