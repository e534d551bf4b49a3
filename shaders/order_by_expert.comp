// ids [count]. order [count]: their places, in a stable sort. Ids of no expert go to the two ends.
//
// A workgroup places the ids of one expert, or of one end. Each thread counts a stretch of the ids, and then knows
// where its own go.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, int, ids)
WRITES(1, int, order)

ARGUMENTS {
    ivec4 id_length;
    int experts;
};

shared ivec2 counted[THREADS]; // the ids below this workgroup's, and its own

void main() {
    int own = GROUP - 1, count = live(id_length), stretch = ceil_div(count, THREADS);
    int first = THREAD * stretch, end = min(first + stretch, count);
    ivec2 found = ivec2(0);
    for (int i = first; i < end; i++) {
        int id = clamp(ids(i), -1, experts);
        found += ivec2(id < own, id == own);
    }
    counted[THREAD] = found;
    barrier();
    int place = 0;
    for (int other = 0; other < THREADS; other++) place += counted[other].x + (other < THREAD ? counted[other].y : 0);
    for (int i = first; i < end; i++)
        if (clamp(ids(i), -1, experts) == own) set_order(place++, i);
}
