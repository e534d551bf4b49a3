// What attention and its gradient share. The scores exist only a tile at a time.
//
// A workgroup owns OWN tokens of one head, and up to OTHERS channels of their result. It meets the tokens that they
// see OTHERS at a time. A thread holds a 4 x 4 block of each tile, as a matrix whose columns run over its own tokens.
// Tiles ignore the segments' bounds: each token has its own range of others.
//
// q [tokens, heads, key_width], k [tokens, key_heads, key_width], v [tokens, key_heads, value_width] and
// grad [tokens, heads, value_width], all with any stride between tokens; slopes [heads].
// Going forward there is no grad, and sinks [heads] take its binding.
READS_QUADS(0, q)
READS_QUADS(1, k)
READS_QUADS(2, v)
READS_QUADS(3, grad)
READS(4, float, slopes)
#define sinks grad
const int Q = 0, K = 1, V = 2, GRAD = 3;

layout(constant_id = 1) const bool IN_QUADS = false;
layout(constant_id = 2) const int OWN = 32;
layout(constant_id = 3) const int OTHERS = 64;
layout(constant_id = 4) const int SLICE = 16; // of the axis that a product sums over
layout(constant_id = 5) const bool CAPPED = false;
layout(constant_id = 6) const bool ALIBI = false;

ARGUMENTS {
    ivec4 token_length, segment_length;
    ivec4 strides;        // of q, k, v and grad
    ivec4 result_strides; // of the including shader's results
    int heads, key_heads, key_width, value_width, causal, window;
    float scale, cap;
};
#include "attention_scores.glsl"

int width_of(int source) { return source == Q || source == K ? key_width : value_width; }

const int OWN_QUADS = OWN / 4, OTHER_QUADS = OTHERS / 4, LINE_QUADS = OWN_QUADS + OTHER_QUADS, SLICE_QUADS = SLICE / 4;
// Four threads in a row make a square, as in tile.glsl.
#define OWN_QUAD ((THREAD >> 2) % (OWN_QUADS / 2) * 2 + (THREAD & 1))
#define OTHER_QUAD (THREAD / (2 * OWN_QUADS) * 2 + (THREAD >> 1 & 1))

shared vec4 slice[SLICE * LINE_QUADS + 2 * SLICE_QUADS];
shared vec4 tile[OTHERS * OWN_QUADS];
shared ivec2 ranges[OWN];

int tokens, first_own, own_head, first_channel; // this workgroup's share
ivec2 reach;                                    // the others that any of its tokens sees

// Whether it has any, of results with so many heads and channels.
bool find_share(int own_heads, int width) {
    int slices = ceil_div(width, OTHERS);
    tokens = live(token_length);
    first_channel = GROUP % slices * OTHERS;
    own_head = GROUP / slices % own_heads;
    first_own = GROUP / slices / own_heads * OWN;
    return first_own < tokens;
}

// The first OWN threads each give a token's segment. Tokens past the end stand in for the last one.
int token_of_thread() { return min(first_own + THREAD, tokens - 1); }

void find_ranges(int start, int end, bool looks_back, bool looks_ahead) {
    int token = token_of_thread();
    if (THREAD < OWN)
        ranges[THREAD] = ivec2(
            looks_back ? max(start, token - window + 1) : token, looks_ahead ? min(end, token + window) : token + 1);
    barrier();
    reach = ivec2(ranges[0].x, ranges[OWN - 1].y);
}

// `values` for the own tokens that see the token `other`, and `hidden` for the rest.
vec4 where_seen(int other, vec4 values, float hidden) {
    ivec4 first_seen, end_seen; // read each time, since Intel has no registers to keep them in
    [[unroll]] for (int i = 0; i < 4; i++) {
        first_seen[i] = ranges[4 * OWN_QUAD + i].x;
        end_seen[i] = ranges[4 * OWN_QUAD + i].y;
    }
    return mix(vec4(hidden), values, lessThan(uvec4(other - first_seen), uvec4(end_seen - first_seen)));
}

// How far each own token is from the token `other`.
vec4 distances_to(int other) { return abs(vec4(first_own + 4 * OWN_QUAD - other + ivec4(0, 1, 2, 3))); }

// The sum or the maximum over the threads that have the same own tokens.
vec4 over_others(vec4 value, bool maximum) {
    barrier();
    slice[OTHER_QUAD * OWN_QUADS + OWN_QUAD] = value;
    barrier();
    value = slice[OWN_QUAD];
    [[unroll]] for (int i = 1; i < OTHER_QUADS; i++) {
        vec4 other = slice[i * OWN_QUADS + OWN_QUAD];
        value = maximum ? max(value, other) : value + other;
    }
    return value;
}

// Four channels, with zeros past the last token and the last channel.
vec4 fetch(int source, int token, int head, int channel) {
    vec4 values = vec4(0);
    int width = width_of(source);
    if (token < tokens && channel < width) {
        int at = token * strides[source] + head * width + channel, last = width - channel - 1;
        if (IN_QUADS) {
            values = source == Q ? q_quad(at) : source == K ? k_quad(at) : source == V ? v_quad(at) : grad_quad(at);
        } else {
            [[unroll]] for (int i = 0; i < 4; i++) {
                int inside = at + min(i, last);
                values[i] = source == Q ? q(inside) : source == K ? k(inside) : source == V ? v(inside) : grad(inside);
            }
            values = mix(values, vec4(0), greaterThan(ivec4(0, 1, 2, 3), ivec4(last)));
        }
    }
    return values;
}

// For each channel, the own tokens and then the others. The skew spreads the writes over the memory's banks.
int in_slice(int channel, int quad) { return channel * LINE_QUADS + (channel >> 2) * 2 + quad; }

mat4 fetch_block(int source, int token, int head, int channel) {
    mat4 block;
    [[unroll]] for (int i = 0; i < 4; i++) block[i] = fetch(source, token + i, head, channel);
    return transpose(block);
}

// The dot product of each own token of one tensor with each other token of a second.
mat4 dot_products(int own_source, int other_source, int first_other, int other_head) {
    mat4 sums = mat4(0);
    for (int first = 0; first < width_of(own_source); first += SLICE) {
        barrier();
        [[unroll]] for (int round = 0; round < LINE_QUADS * SLICE_QUADS; round += THREADS) {
            int quad = (round + THREAD % THREADS) / SLICE_QUADS, channel = THREAD % SLICE_QUADS * 4;
            if (quad < LINE_QUADS) {
                mat4 block = quad < OWN_QUADS
                    ? fetch_block(own_source, first_own + 4 * quad, own_head, first + channel)
                    : fetch_block(other_source, first_other + 4 * (quad - OWN_QUADS), other_head, first + channel);
                [[unroll]] for (int i = 0; i < 4; i++) slice[in_slice(channel + i, quad)] = block[i];
            }
        }
        barrier();
        [[unroll]] for (int channel = 0; channel < SLICE; channel++) {
            vec4 own = slice[in_slice(channel, OWN_QUAD)], other = slice[in_slice(channel, OWN_QUADS + OTHER_QUAD)];
            [[unroll]] for (int i = 0; i < 4; i++) sums[i] = fma(own, vec4(other[i]), sums[i]);
        }
    }
    return sums;
}

// The scores of the own tokens with this thread's four others, and their derivatives by the scaled dot products.
mat4 scores_of(int own_source, int other_source, int first_other, int other_head, float slope, out mat4 cap_grads) {
    mat4 scores = scale * dot_products(own_source, other_source, first_other, other_head);
    [[unroll]] for (int i = 0; i < 4; i++) {
        vec4 distances = distances_to(first_other + 4 * OTHER_QUAD + i);
        [[unroll]] for (int j = 0; j < 4; j++) {
            vec2 both = score_of(scores[i][j], slope, distances[j]);
            scores[i][j] = both.x;
            cap_grads[i][j] = both.y;
        }
    }
    return scores;
}

// Adds the other tokens of `source`, by these weights, to this thread's four channels of its own tokens.
void add_weighted(inout mat4 sums, mat4 weights, int source, int first_other, int other_head) {
    barrier();
    [[unroll]] for (int i = 0; i < 4; i++) tile[(4 * OTHER_QUAD + i) * OWN_QUADS + OWN_QUAD] = weights[i];
    for (int first = 0; first < min(OTHERS, reach.y - first_other); first += SLICE) {
        if (first > 0) barrier();
        [[unroll]] for (int round = 0; round < SLICE * OTHER_QUADS; round += THREADS) {
            int i = round + THREAD;
            slice[i] = fetch(source, first_other + first + i / OTHER_QUADS, other_head, first_channel + i % OTHER_QUADS * 4);
        }
        barrier();
        if (first_channel + 4 * OTHER_QUAD < width_of(source)) {
            [[unroll]] for (int other = 0; other < SLICE; other++) {
                vec4 own = tile[(first + other) * OWN_QUADS + OWN_QUAD], channels = slice[other * OTHER_QUADS + OTHER_QUAD];
                [[unroll]] for (int i = 0; i < 4; i++) sums[i] = fma(own, vec4(channels[i]), sums[i]);
            }
        }
    }
}

// Writes a thread's block to the buffer `name`.
#define PUT(name, stride, width, block) { \
    mat4 by_token = transpose(block); \
    int channel = first_channel + 4 * OTHER_QUAD; \
    [[unroll]] for (int i = 0; i < 4; i++) { \
        int token = first_own + 4 * OWN_QUAD + i, at = token * stride + own_head * width + channel; \
        if (token >= tokens || channel >= width) continue; \
        if (IN_QUADS) set_##name##_quad(at, by_token[i]); \
        else [[unroll]] for (int j = 0; j < 4; j++) if (channel + j < width) set_##name(at + j, by_token[i][j]); \
    } \
}

// Writes a number for each own token, which all their threads hold, to the buffer `name` [tokens, heads].
#define PUT_BY_QUERY(name, values) \
    if (OTHER_QUAD == 0 && first_channel == 0) \
        for (int token = first_own + 4 * OWN_QUAD, i = 0; i < min(4, tokens - token); i++) \
            set_##name((token + i) * heads + own_head, values[i]);
