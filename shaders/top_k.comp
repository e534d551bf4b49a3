// x [rows, width]. values and indices [rows, k]: each row's largest, in falling order. Ties go to the lower index.
//
// `lanes` threads share a row, and find one rank at a time: the best that comes after the last one found.
// A launch finds the ranks from `first_rank` to `end_rank`.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, int, x) // the bits of reals
WRITES(1, int, values)
WRITES(2, int, indices)

ARGUMENTS {
    ivec4 row_length;
    int lanes, width, k, first_rank, end_rank;
};

const int INFINITY = 0x7f800000;
const ivec2 BEFORE_ALL = ivec2(INFINITY + 2, 0), AFTER_ALL = ivec2(-INFINITY - 1, 0);

shared ivec2 bests[THREADS];

// A whole number that sorts as the value does, with every NaN above infinity; and the index.
ivec2 entry(int row, int index) {
    int bits = x(row * width + index), size = bits & 0x7fffffff;
    return ivec2(size > INFINITY ? INFINITY + 1 : bits < 0 ? -size : size, index);
}

bool outranks(ivec2 a, ivec2 b) { return a.x > b.x || (a.x == b.x && a.y < b.y); }

void main() {
    int row = ELEMENT / lanes, lane = THREAD % lanes, end = row < live(row_length) ? width : 0;
    ivec2 found = first_rank > 0 && end > 0 ? entry(row, indices(row * k + first_rank - 1)) : BEFORE_ALL;
    for (int rank = first_rank; rank < end_rank; rank++) {
        ivec2 best = AFTER_ALL;
        for (int i = lane; i < end; i += lanes) {
            ivec2 candidate = entry(row, i);
            if (outranks(found, candidate) && outranks(candidate, best)) best = candidate;
        }
        bests[THREAD] = best;
        for (int apart = lanes >> 1; apart > 0; apart >>= 1) {
            barrier();
            if (lane < apart && outranks(bests[THREAD + apart], best)) bests[THREAD] = best = bests[THREAD + apart];
        }
        barrier();
        found = bests[THREAD - lane];
        barrier();
        if (lane == 0 && end > 0) {
            set_values(row * k + rank, x(row * width + found.y));
            set_indices(row * k + rank, found.y);
        }
    }
}
