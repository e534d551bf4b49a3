// The buffers of recipe.glsl, whose shape is [outer, reduced, inner]. result: the sum or maximum of the recipe's values,
// with a stride of 0 along the reduced axes. A long reduction is done in parts, whose results lie `part_stride` apart.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "recipe.glsl"

const bool TAKES_MAXIMUM = VARIANT == 1;
const int AHEAD = STEPS <= 3 ? 4 : 1; // a short recipe mostly waits for memory, so it asks for several values at once

shared vec4 partials[THREADS];

vec4 combine(vec4 a, vec4 b) { return TAKES_MAXIMUM ? maximum(a, b) : a + b; }

void main() {
    // `lanes` threads share a result. Threads side by side read memory side by side, along whichever axis is last.
    int columns = THREADS / lanes, spacing = inner > 1 ? columns : 1;
    int lane = inner > 1 ? THREAD / columns : THREAD % lanes;
    int column = (GROUP / parts * columns + (inner > 1 ? THREAD % columns : THREAD / lanes)) * WIDTH;
    int part = GROUP % parts, first = column / inner * reduced_length.z * reduced_length.w * inner + column % inner;
    bool wanted = column < live(outer_length) * inner;

    vec4 total = vec4(TAKES_MAXIMUM ? -INFINITY : 0);
    int end = wanted ? min(live(reduced_length), (part + 1) * part_length) : 0;
    for (int i = part * part_length + lane; i < end; i += AHEAD * lanes) {
        vec4 values[AHEAD];
        [[unroll]] for (int n = 0; n < AHEAD; n++) values[n] = evaluate(first + min(i + n * lanes, end - 1) * inner);
        [[unroll]] for (int n = 0; n < AHEAD; n++)
            total = mix(total, combine(total, values[n]), bvec4(i + n * lanes < end));
    }

    for (int half_lanes = lanes >> 1; half_lanes > 0; half_lanes >>= 1) {
        if (lane >= half_lanes && lane < 2 * half_lanes) partials[THREAD] = total;
        barrier();
        if (lane < half_lanes) total = combine(total, partials[THREAD + half_lanes * spacing]);
    }
    if (!wanted || lane > 0) return;
    int place = address(RESULT, first) + part * part_stride;
    store(place, accumulate != 0 ? combine(stored(place), total) : total);
}
