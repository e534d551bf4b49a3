// q, k, v, grad and slopes of attention.glsl; notes from attention_notes.comp.
//
// It runs twice, so that no two workgroups add to one sum. Owning queries, it writes q's gradient to `first_result`,
// and to `second_result` [tokens, heads] their shares in that of the slopes. Owning keys, it writes k's and v's.
// The gradients of q, k and v have any stride between tokens.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "attention.glsl"

READS(5, int, notes)
WRITES_QUADS(6, first_result)
WRITES_QUADS(7, second_result)

layout(constant_id = 7) const bool OWNS_KEYS = false;

int note(int token, int head, int field) { return notes((min(token, tokens - 1) * heads + head) * 4 + field); }

// A real field of four queries in a row.
vec4 real_notes(int token, int head, int field) {
    ivec4 bits;
    [[unroll]] for (int i = 0; i < 4; i++) bits[i] = note(token + i, head, field);
    return intBitsToFloat(bits);
}

void main() {
    if (!find_share(OWNS_KEYS ? key_heads : heads, OWNS_KEYS ? max(key_width, value_width) : key_width)) return;
    bool both_ways = causal == 0;
    find_ranges(note(token_of_thread(), 0, 2), note(token_of_thread(), 0, 3), both_ways || !OWNS_KEYS, both_ways || OWNS_KEYS);
    int group = heads / key_heads, first_head = OWNS_KEYS ? own_head * group : own_head / group;

    mat4 first_sums = mat4(0), second_sums = mat4(0), cap_grads;
    vec4 slope_grads = vec4(0);
    for (int head = first_head; head < first_head + (OWNS_KEYS ? group : 1); head++) {
        for (int first = reach.x; first < reach.y; first += OTHERS) {
            int other = first + 4 * OTHER_QUAD;
            int query = OWNS_KEYS ? other : first_own + 4 * OWN_QUAD, query_head = OWNS_KEYS ? head : own_head;
            mat4 weights = scores_of(OWNS_KEYS ? K : Q, OWNS_KEYS ? Q : K, first, head, slopes(query_head), cap_grads);
            vec4 log_sum = real_notes(query, query_head, 0); // each as late as it can be, since registers are short
            [[unroll]] for (int i = 0; i < 4; i++)
                weights[i] = where_seen(other + i, exp(weights[i] - (OWNS_KEYS ? vec4(log_sum[i]) : log_sum)), 0);
            if (OWNS_KEYS && first_channel < value_width) add_weighted(second_sums, weights, GRAD, first, head);
            if (first_channel >= key_width) continue;
            if (CAPPED && OWNS_KEYS) weights = matrixCompMult(weights, cap_grads); // which frees their registers

            mat4 grads = dot_products(OWNS_KEYS ? V : GRAD, OWNS_KEYS ? GRAD : V, first, head);
            vec4 expected = real_notes(query, query_head, 1);
            [[unroll]] for (int i = 0; i < 4; i++) {
                vec4 surprise = grads[i] - (OWNS_KEYS ? vec4(expected[i]) : expected);
                if (ALIBI) slope_grads -= weights[i] * surprise * distances_to(other + i);
                grads[i] = scale * weights[i] * surprise;
                if (CAPPED && !OWNS_KEYS) grads[i] *= cap_grads[i];
            }
            add_weighted(first_sums, grads, OWNS_KEYS ? Q : K, first, head);
        }
    }
    PUT(first_result, result_strides.x, key_width, first_sums)
    if (OWNS_KEYS) {
        PUT(second_result, result_strides.y, value_width, second_sums)
    } else {
        if (ALIBI) slope_grads = over_others(slope_grads, false);
        PUT_BY_QUERY(second_result, slope_grads)
    }
}
