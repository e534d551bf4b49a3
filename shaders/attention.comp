// q, k and v of attention.glsl; segments [count, 4].
// result [tokens, heads, width]; log_sums [tokens, heads]: the log of each query's summed weights.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "attention.glsl"
#include "functions.glsl"

READS(4, int, segments)
WRITES_QUADS(5, result)
WRITES(6, float, log_sums)
#include "segments.glsl"

// The sum or the maximum over the threads that have the same own tokens.
vec4 over_others(vec4 value, bool maximum) {
    barrier();
    slice[THREAD] = value;
    barrier();
    value = slice[OWN_QUAD];
    [[unroll]] for (int i = 1; i < OTHER_QUADS; i++) {
        vec4 other = slice[i * OWN_QUADS + OWN_QUAD];
        value = maximum ? max(value, other) : value + other;
    }
    return value;
}

void main() {
    if (!find_share(heads)) return;
    Segment segment = segment_of(token_of_thread(), tokens);
    find_ranges(segment.start, segment.end, true, causal == 0);
    int key_head = own_head / (heads / key_heads);

    // The softmax goes along with the keys: when a higher peak turns up, what has been summed shrinks to match.
    vec4 peak = vec4(FAR_BELOW), total = vec4(0);
    mat4 sums = mat4(0);
    for (int first = reach.x; first < reach.y; first += OTHERS) {
        mat4 scores = scale * dot_products(Q, K, first, key_head);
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
    PUT(result, result_strides.x, sums)
    if (OTHER_QUAD > 0 || first_channel > 0) return;
    vec4 log_sum = peak + logarithm(total);
    int token = first_own + 4 * OWN_QUAD;
    for (int i = 0; i < min(4, tokens - token); i++) set_log_sums((token + i) * heads + own_head, log_sum[i]);
}
