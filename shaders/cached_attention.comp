// q [tokens, heads, width], with any stride between tokens; segments [count, 4].
// keys and values [slots, positions, key_heads, width], which already hold these tokens. result: as q, dense.
//
// A workgroup has one query, and COLUMNS runs of its result's channels. Its threads score a key each. Then each sums
// one run over a share of those keys. Waiting for memory is the cost, so a thread asks for AHEAD loads at once.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS_QUADS(0, q)
READS(1, int, segments)
READS_QUADS(2, keys)
READS_QUADS(3, values)
WRITES_QUADS(4, result)

ARGUMENTS {
    ivec4 token_length, segment_length;
    int slots, positions, heads, key_heads, width, q_stride, causal, window;
    float scale;
};
const int lanes = THREADS;
#include "cache.glsl"
#include "rows.glsl"

layout(constant_id = 2) const int COLUMNS = 16;
const int SHARES = THREADS / COLUMNS, AHEAD = 8;

shared float weights[THREADS];
shared vec4 shares[THREADS];

void main() {
    int slices = ceil_div(width, COLUMNS * RUN), channel = (GROUP % slices * COLUMNS + THREAD % COLUMNS) * RUN;
    int head = GROUP / slices % heads, token = GROUP / slices / heads, tokens = live(token_length);
    int share = THREAD / COLUMNS;
    if (token >= tokens) return;
    ivec2 place = place_of(token, tokens);
    if (place.x < 0) return;
    int end = place.y + (causal != 0 ? 1 : min(window, segment_of(token, tokens).end - token));
    int query = token * q_stride + head * width, stride = key_heads * width;
    int cached = place.x * positions * stride + head / (heads / key_heads) * width;

    float peak = FAR_BELOW, total = 0;
    vec4 sum = vec4(0);
    for (int first = max(0, place.y - window + 1); first < end; first += THREADS) {
        int key = first + THREAD, count = min(THREADS, end - first);
        vec4 products = vec4(0);
        for (int from = 0; from < (key < end ? width : 0); from += AHEAD * RUN)
            [[unroll]] for (int n = 0; n < AHEAD; n++) {
                int i = min(from + n * RUN, width - RUN);
                vec4 term = LOAD(q, query + i) * LOAD(keys, cached + key * stride + i);
                products += from + n * RUN < width ? term : vec4(0);
            }
        float score = key < end ? run_sum(products) * scale : FAR_BELOW;
        float highest = max(peak, row_maximum(score)), shrink = exp(max(peak - highest, -100));
        float weight = key < end ? exp(score - highest) : 0;
        weights[THREAD] = weight;
        barrier();
        peak = highest;
        total = total * shrink + weight;
        sum *= shrink;
        for (int from = share; from < (channel < width ? count : 0); from += AHEAD * SHARES)
            [[unroll]] for (int n = 0; n < AHEAD; n++) {
                int i = min(from + n * SHARES, count - 1);
                vec4 term = weights[i] * LOAD(values, cached + (first + i) * stride + channel);
                sum += from + n * SHARES < count ? term : vec4(0);
            }
    }
    shares[THREAD] = sum;
    total = row_sum(total);
    if (share > 0 || channel >= width) return;
    [[unroll]] for (int i = 1; i < SHARES; i++) sum += shares[i * COLUMNS + THREAD];
    STORE(result, (token * heads + head) * width + channel, sum / total);
}
