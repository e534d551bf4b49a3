// q, k, v, sinks and slopes of attention.glsl; segments [count, 4].
// result [tokens, heads, value_width]; log_sums [tokens, heads]: the log of each query's summed weights.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "attention.glsl"
#include "functions.glsl"

READS(5, int, segments)
WRITES_QUADS(6, result)
WRITES(7, float, log_sums)
#include "segments.glsl"

void main() {
    if (!find_share(heads, value_width)) return;
    Segment segment = segment_of(token_of_thread(), tokens);
    find_ranges(segment.start, segment.end, true, causal == 0);
    int key_head = own_head / (heads / key_heads);

    // The softmax goes along with the keys: when a higher peak turns up, what has been summed shrinks to match.
    // The sink is its first score.
    vec4 peak = vec4(max(sinks(own_head), FAR_BELOW)), total = vec4(OTHER_QUAD == 0);
    mat4 sums = mat4(0), unused;
    float slope = slopes(own_head);
    for (int first = reach.x; first < reach.y; first += OTHERS) {
        mat4 scores = scores_of(Q, K, first, key_head, slope, unused);
        int key = first + 4 * OTHER_QUAD;
        vec4 highest = peak;
        [[unroll]] for (int i = 0; i < 4; i++) highest = max(highest, where_seen(key + i, scores[i], FAR_BELOW));
        highest = over_others(highest, true);
        vec4 shrink = exp(max(peak - highest, -100));
        peak = highest;
        total *= shrink;
        [[unroll]] for (int i = 0; i < 4; i++) {
            scores[i] = where_seen(key + i, exp(scores[i] - peak), 0);
            total += scores[i];
            sums[i] *= shrink;
        }
        add_weighted(sums, scores, V, first, key_head);
    }

    total = over_others(total, false);
    [[unroll]] for (int i = 0; i < 4; i++) sums[i] /= total;
    PUT(result, result_strides.x, value_width, sums)
    vec4 log_sum = peak + logarithm(total);
    PUT_BY_QUERY(log_sums, log_sum)
}
