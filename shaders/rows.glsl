// Kernels in which `lanes` threads, a power of two, share a row. The including shader has `lanes` in its arguments.
#define ROW (ELEMENT / lanes)
#define LANE (THREAD % lanes)

shared vec2 partials[THREADS];

// The sum or the maximum over the row's threads, for each of them. The whole workgroup must call it.
vec2 over_row(vec2 value, bool maximum) {
    barrier();
    partials[THREAD] = value;
    for (int half_lanes = lanes >> 1; half_lanes > 0; half_lanes >>= 1) {
        barrier();
        if (LANE < half_lanes) {
            vec2 other = partials[THREAD + half_lanes];
            partials[THREAD] = value = maximum ? max(value, other) : value + other;
        }
    }
    barrier();
    return partials[THREAD - LANE];
}

float row_sum(float value) { return over_row(vec2(value), false).x; }
float row_maximum(float value) { return over_row(vec2(value), true).x; }
