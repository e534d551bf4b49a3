// q [tokens, heads, width], with any stride between tokens; segments [count, 4].
// keys and values [slots, positions, key_heads, width], which already hold these tokens. result: as q, dense.
//
// A workgroup has one query, and THREADS channels of its result. Its threads score a key each, then sum a channel each.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, q)
READS(1, int, segments)
READS(2, float, keys)
READS(3, float, values)
WRITES(4, float, result)

ARGUMENTS {
    ivec4 token_length, segment_length;
    int slots, positions, heads, key_heads, width, q_stride, causal, window;
    float scale;
};
const int lanes = THREADS;
#include "cache.glsl"
#include "rows.glsl"

const int AHEAD = 16; // loads that a thread asks for at once: one after another, it would wait for each

shared float weights[THREADS];

void main() {
    int slices = ceil_div(width, THREADS), channel = GROUP % slices * THREADS + THREAD;
    int head = GROUP / slices % heads, token = GROUP / slices / heads, tokens = live(token_length);
    if (token >= tokens) return;
    ivec2 place = place_of(token, tokens);
    if (place.x < 0) return;
    int end = place.y + (causal != 0 ? 1 : min(window, segment_of(token, tokens).end - token));
    int query = token * q_stride + head * width, stride = key_heads * width;
    int cached = place.x * positions * stride + head / (heads / key_heads) * width;

    float peak = FAR_BELOW, total = 0, sum = 0;
    for (int first = max(0, place.y - window + 1); first < end; first += THREADS) {
        int key = first + THREAD;
        float score = 0;
        for (int from = 0; from < (key < end ? width : 0); from += AHEAD)
            [[unroll]] for (int n = 0; n < AHEAD; n++) {
                int i = min(from + n, width - 1);
                float term = q(query + i) * keys(cached + key * stride + i);
                score += from + n < width ? term : 0;
            }
        score = key < end ? score * scale : FAR_BELOW;
        float highest = max(peak, row_maximum(score)), shrink = exp(max(peak - highest, -100));
        float weight = key < end ? exp(score - highest) : 0;
        weights[THREAD] = weight;
        peak = highest;
        total = total * shrink + row_sum(weight);
        sum *= shrink;
        for (int from = 0; from < (channel < width ? min(THREADS, end - first) : 0); from += AHEAD)
            [[unroll]] for (int i = 0; i < AHEAD; i++) // past the end, the weights are zero
                sum += weights[from + i] * values(cached + min(first + from + i, end - 1) * stride + channel);
    }
    if (channel < width) set_result((token * heads + head) * width + channel, sum / total);
}
