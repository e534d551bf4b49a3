// q [tokens, heads, key_width], with any stride between tokens; segments [count, 4]; slopes and sinks [heads].
// bounds [slots + 1]; keys [places, key_heads, key_width] and values [places, key_heads, value_width], which already
// hold these tokens. result [tokens, heads, value_width].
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
READS(4, float, slopes)
READS(5, float, sinks)
READS(6, int, bounds)
WRITES_QUADS(7, result)

ARGUMENTS {
    ivec4 token_length, segment_length;
    int slots, places, q_stride, heads, key_heads, key_width, value_width, causal, window;
    float scale, cap;
};
const int lanes = THREADS;
#include "cache.glsl"
#include "rows.glsl"

layout(constant_id = 2) const int COLUMNS = 16;
layout(constant_id = 3) const bool CAPPED = false;
layout(constant_id = 4) const bool ALIBI = false;
#include "attention_scores.glsl"
const int SHARES = THREADS / COLUMNS, AHEAD = 8;

shared float weights[THREADS];
shared vec4 shares[THREADS];

Place place;

// What lies so many steps on in the ring, for no more steps than it has.
int after(int at, int steps) { return at + steps - (at + steps < place.size ? 0 : place.size); }

void main() {
    int slices = ceil_div(value_width, COLUMNS * RUN), channel = (GROUP % slices * COLUMNS + THREAD % COLUMNS) * RUN;
    int head = GROUP / slices % heads, token = GROUP / slices / heads, tokens = live(token_length);
    int share = THREAD / COLUMNS;
    if (token >= tokens) return;
    // The sink is the softmax's first score.
    float slope = slopes(head), peak = max(sinks(head), FAR_BELOW), total = float(THREAD == 0);
    place = place_of(token, tokens);
    if (place.size == 0) return;
    int behind = min(place.position, window - 1), oldest = (place.position - behind) % place.size;
    int seen = behind + (causal != 0 ? 1 : min(window, segment_of(token, tokens).end - token));
    int query = token * q_stride + head * key_width, first_row = place.ring * key_heads + head / (heads / key_heads);

    vec4 sum = vec4(0);
    for (int first = 0; first < seen; first += THREADS) {
        int key = first + THREAD, count = min(THREADS, seen - first);
        int key_at = (first_row + after(oldest, key) * key_heads) * key_width;
        vec4 products = vec4(0);
        for (int from = 0; from < (key < seen ? key_width : 0); from += AHEAD * RUN)
            [[unroll]] for (int n = 0; n < AHEAD; n++) {
                int i = min(from + n * RUN, key_width - RUN);
                vec4 term = LOAD(q, query + i) * LOAD(keys, key_at + i);
                products += from + n * RUN < key_width ? term : vec4(0);
            }
        float score = key < seen ? score_of(run_sum(products) * scale, slope, behind - key).x : FAR_BELOW;
        float highest = max(peak, row_maximum(score)), shrink = exp(max(peak - highest, -100));
        float weight = key < seen ? exp(score - highest) : 0;
        weights[THREAD] = weight;
        barrier();
        peak = highest;
        total = total * shrink + weight;
        sum *= shrink;
        for (int from = share; from < (channel < value_width ? count : 0); from += AHEAD * SHARES)
            [[unroll]] for (int n = 0; n < AHEAD; n++) {
                int i = min(from + n * SHARES, count - 1), row = first_row + after(oldest, first + i) * key_heads;
                vec4 term = weights[i] * LOAD(values, row * value_width + channel);
                sum += from + n * SHARES < count ? term : vec4(0);
            }
    }
    shares[THREAD] = sum;
    total = row_sum(total);
    if (share > 0 || channel >= value_width) return;
    [[unroll]] for (int i = 1; i < SHARES; i++) sum += shares[i * COLUMNS + THREAD];
    STORE(result, (token * heads + head) * value_width + channel, sum / total);
}
