// Attention and its gradient on cooperative matrices, with the tensors of attention.glsl, which must lie in quads.
//
//   ROLE         owns     meets      table     first_result  second_result
//   FORWARD      q        k, v       segments  the result    log_sums
//   FOR_QUERIES  q, grad  k, v       notes     q's gradient  each query's share in that of the slopes
//   FOR_KEYS     k, v     q, grad    notes     k's gradient  v's gradient
//
// Each subgroup keeps M own tokens in registers. The workgroup stages the tokens that they meet, OTHERS at a time.
// Which lane holds which score is the device's secret. So what belongs to a row or a column is loaded as a matrix
// too, with a stride of 0, and the softmax works element by element on matrices that lie alike.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "matrices.glsl"

READS_QUADS(0, q)
READS_QUADS(1, k)
READS_QUADS(2, v)
READS_QUADS(3, grad)
READS(4, float, slopes)
READS(5, int, table)
WRITES_QUADS(6, first_result)
WRITES_QUADS(7, second_result)
#define sinks grad

const int FORWARD = 0, FOR_QUERIES = 1, FOR_KEYS = 2;
layout(constant_id = 1) const int ROLE = 0;
layout(constant_id = 2) const int KEY_WIDTH = 64; // in whole matrices
layout(constant_id = 3) const int SUBGROUPS = 8;
layout(constant_id = 4) const int OTHERS = 64;
layout(constant_id = 5) const int STEP = 32; // others whose scores exist at once
// Lavapipe takes a subgroup's barrier for the workgroup's, so there all subgroups must take the same steps.
layout(constant_id = 9) const bool IN_LOCKSTEP = false;
layout(constant_id = 10) const int VALUE_WIDTH = 64;
layout(constant_id = 11) const bool CAPPED = false;
layout(constant_id = 12) const bool ALIBI = false;

ARGUMENTS {
    ivec4 token_length, segment_length;
    ivec4 strides, result_strides;
    int heads, key_heads, key_width, value_width, causal, window;
    float scale, cap;
};
#include "attention_scores.glsl"
#define segments table
#include "segments.glsl"

const bool OWNS_KEYS = ROLE == FOR_KEYS;
const int OWN = SUBGROUPS * M, LANES = THREADS / SUBGROUPS;
const float LOG2_E = 1.44269504; // scores are kept in bits, for exp2

// Each side has two tensors: q or k, and then grad or v. Both have room for the wider, of which the rest lies idle.
const int WIDTH = KEY_WIDTH > VALUE_WIDTH ? KEY_WIDTH : VALUE_WIDTH;
bool has_channel(int tensor, int channel) { return channel < (tensor == 0 ? KEY_WIDTH : VALUE_WIDTH); }

// Two tensors' tokens. Spare elements after each run spread the runs over the banks, here and in a subgroup's space.
const int QUADS = WIDTH / 4, RUN = QUADS + 2, SECOND = OTHERS * RUN;
const int FETCHES = (OTHERS * QUADS + THREADS - 1) / THREADS;
shared f16vec4 staged[2 * SECOND];

// A matrix of sums becomes a factor, or leaves for a buffer, through its subgroup's space.
const int FACTOR_RUN = STEP / 8 + 1, FACTOR = M * FACTOR_RUN, FACTORS = OWNS_KEYS ? 2 * FACTOR : FACTOR;
const int SUMS_RUN = N / 4 + 1, SPACE = FACTORS > M * SUMS_RUN ? FACTORS : M * SUMS_RUN;
shared vec4 spaces[SUBGROUPS * SPACE];

// Where each list of facts starts. The first two are each own token's range of others, counted from `first_own`.
const int QUERIES = OWNS_KEYS ? OTHERS : OWN;
const int FIRST_SEEN = 0, END_SEEN = OWN, LOG_SUM = 2 * OWN, EXPECTED = LOG_SUM + QUERIES, COUNTING = EXPECTED + QUERIES;
const int PEAK = LOG_SUM, TOTAL = EXPECTED; // going forward, and at the end
const int COUNTED = M > N ? M : N;
shared float facts[COUNTING + COUNTED];

#define OWN_ROW (SUBGROUP * M)
#define OWN_SPACE (SUBGROUP * SPACE)
#define EACH_ELEMENT [[unroll]] for (int e = 0; e < sums[0].length(); e++)
#define LOAD_BY_ROW(matrix, list) coopMatLoad(matrix, facts, list + OWN_ROW, 0, COLUMN_MAJOR)
#define LOAD_BY_COLUMN(matrix, place) coopMatLoad(matrix, facts, place, 0, ROW_MAJOR)

int tokens, first_own, own_head;
float slope, sink; // of the queries' head; the sink in bits
Left own[2 * WIDTH / K];
Sums sums[2 * WIDTH / N]; // of the first result, and then of the second

f16vec4 fetched[2 * FETCHES];
vec2 fetched_notes;

int note(int token, int head, int field) { return table((min(token, tokens - 1) * heads + head) * 4 + field); }
vec2 real_notes(int token, int head) { return intBitsToFloat(ivec2(note(token, head, 0), note(token, head, 1))); }

// OTHERS tokens of k and v, or else of q and grad. Zeros lie from `end` on, and past the last channel.
void fetch(bool of_keys, int first, int end, int head) {
    [[unroll]] for (int n = 0; n < FETCHES; n++) {
        uint quad = n * THREADS + THREAD;
        int token = first + int(quad / QUADS), channel = int(quad % QUADS) * 4;
        ivec4 at = token * strides + head * ivec2(key_width, value_width).xxyy + channel;
        fetched[n] = fetched[FETCHES + n] = f16vec4(0);
        if (token < end && channel < key_width) fetched[n] = of_keys ? k_rounded(at.y) : q_rounded(at.x);
        if (token < end && channel < value_width && (of_keys || ROLE != FORWARD))
            fetched[FETCHES + n] = of_keys ? v_rounded(at.z) : grad_rounded(at.w);
    }
}

void fetch_others(int first, int end, int head) {
    fetch(!OWNS_KEYS, first, end, head);
    if (OWNS_KEYS && THREAD < OTHERS && first < end) fetched_notes = real_notes(first + THREAD, head);
}

void stage() {
    [[unroll]] for (int n = 0; n < FETCHES; n++) {
        uint quad = n * THREADS + THREAD % THREADS, place = quad + quad / QUADS * 2;
        if (quad < OTHERS * QUADS) {
            staged[place] = fetched[n];
            staged[SECOND + place] = fetched[FETCHES + n];
        }
    }
}

void share_notes(vec2 notes) {
    facts[LOG_SUM + THREAD] = notes.x * LOG2_E;
    facts[EXPECTED + THREAD] = notes.y;
}

// A thread for each own token. Tokens past the end stand in for the last one.
void find_facts() {
    int token = min(first_own + THREAD, tokens - 1);
    Segment segment;
    if (ROLE == FORWARD) segment = segment_of(token, tokens);
    else segment = Segment(note(token, 0, 2), note(token, 0, 3), 0, 0);
    bool looks_back = causal == 0 || !OWNS_KEYS, looks_ahead = causal == 0 || OWNS_KEYS;
    facts[FIRST_SEEN + THREAD] = (looks_back ? max(segment.start, token - window + 1) : token) - first_own;
    facts[END_SEEN + THREAD] = (looks_ahead ? min(segment.end, token + window) : token + 1) - first_own;
    if (ROLE == FORWARD) facts[PEAK + THREAD] = sink;
    if (ROLE == FOR_QUERIES) share_notes(real_notes(token, own_head));
    if (THREAD < COUNTED) facts[COUNTING + THREAD] = THREAD;
}

int bound(int list, int row) { return first_own + int(facts[list + row]); }

// The dot products of the own tokens with N staged ones, in the first or the second tensor of each side.
Sums dot_products(int tensor, int other) {
    Sums products = Sums(0);
    [[unroll]] for (int i = 0; i < WIDTH / K; i++) if (has_channel(tensor, i * K)) {
        Right right;
        coopMatLoad(right, staged, tensor * SECOND + other * RUN + i * K / 4, RUN, COLUMN_MAJOR);
        products = coopMatMulAdd(own[tensor * WIDTH / K + i], right, products);
    }
    return products;
}

// How far each own token is from the N tokens from `other` on.
Sums distances_to(int other) {
    Sums row, column;
    coopMatLoad(row, facts, COUNTING, 0, COLUMN_MAJOR);
    LOAD_BY_COLUMN(column, COUNTING);
    EACH_ELEMENT row[e] = abs(row[e] - column[e] + float(first_own + OWN_ROW - other));
    return row;
}

// The scores, in bits, of the own tokens with N staged ones, and their derivatives by the scaled dot products.
Sums scores_of(int first, int other, out Sums cap_grads) {
    Sums scores = dot_products(0, other), distances = Sums(0);
    cap_grads = Sums(1);
    if (!CAPPED && !ALIBI) return scores * (scale * LOG2_E);
    if (ALIBI) distances = distances_to(first + other);
    EACH_ELEMENT {
        vec2 both = score_of(scores[e] * scale, slope, distances[e]);
        scores[e] = both.x * LOG2_E;
        cap_grads[e] = both.y;
    }
    return scores;
}

// `scores` are those of the N tokens from `other` on.
Sums hide_unseen(Sums scores, int other) {
    Sums first, end, counting;
    LOAD_BY_ROW(first, FIRST_SEEN);
    LOAD_BY_ROW(end, END_SEEN);
    LOAD_BY_COLUMN(counting, COUNTING);
    EACH_ELEMENT {
        float place = counting[e] + float(other - first_own);
        scores[e] = place >= first[e] && place < end[e] ? scores[e] : FAR_BELOW;
    }
    return scores;
}

void put_factor(int factor, int column, Sums values) {
    coopMatStore(RoundedSums(values), spaces, OWN_SPACE + factor * FACTOR + column / 8, FACTOR_RUN, ROW_MAJOR);
}

// Adds STEP staged tokens of a tensor to a result's sums, by the weights in that result's factor.
void add_weighted(int result, int tensor, int other) {
    [[unroll]] for (int i = 0; i < STEP; i += K) {
        Left left;
        coopMatLoad(left, spaces, OWN_SPACE + result * FACTOR + i / 8, FACTOR_RUN, ROW_MAJOR);
        [[unroll]] for (int j = 0; j < WIDTH / N; j++) if (has_channel(tensor, j * N)) {
            Right right;
            coopMatLoad(right, staged, tensor * SECOND + (other + i) * RUN + j * N / 4, RUN, ROW_MAJOR);
            sums[result * WIDTH / N + j] = coopMatMulAdd(left, right, sums[result * WIDTH / N + j]);
        }
    }
}

// Raises each row's PEAK to its maximum, or sets its TOTAL to its sum. Gives that fact back in every column.
Sums over_rows(Sums values, int list) {
    coopMatStore(values, spaces, OWN_SPACE, SUMS_RUN, ROW_MAJOR);
    subgroupBarrier();
    if (SUBGROUP_LANE < M) {
        int fact = list + OWN_ROW + SUBGROUP_LANE;
        vec4 quad = vec4(list == PEAK ? facts[fact] : 0);
        [[unroll]] for (int i = 0; i < N / 4; i++) {
            vec4 next = spaces[OWN_SPACE + SUBGROUP_LANE * SUMS_RUN + i];
            quad = list == PEAK ? max(quad, next) : quad + next;
        }
        facts[fact] = list == PEAK ? max(max(quad.x, quad.y), max(quad.z, quad.w)) : quad.x + quad.y + quad.z + quad.w;
    }
    subgroupBarrier();
    LOAD_BY_ROW(values, list);
    return values;
}

Sums peak, totals; // a row's total, of weights or of a slope's gradient, is spread over its columns until the end

// The softmax goes along with the keys: when a higher peak turns up, what has been summed shrinks to match.
void step_forward(int first, int other, bool all_seen) {
    Sums scores[STEP / N], highest = peak, unused;
    [[unroll]] for (int j = 0; j < STEP / N; j++) scores[j] = scores_of(first, other + j * N, unused);
    if (!all_seen)
        [[unroll]] for (int j = 0; j < STEP / N; j++) scores[j] = hide_unseen(scores[j], first + other + j * N);
    [[unroll]] for (int j = 0; j < STEP / N; j++) EACH_ELEMENT highest[e] = max(highest[e], scores[j][e]);
    highest = over_rows(highest, PEAK);
    EACH_ELEMENT {
        float shrink = exp2(peak[e] - highest[e]);
        totals[e] *= shrink;
        [[unroll]] for (int j = 0; j < WIDTH / N; j++) if (has_channel(1, j * N)) sums[j][e] *= shrink;
    }
    peak = highest;
    [[unroll]] for (int j = 0; j < STEP / N; j++) {
        EACH_ELEMENT scores[j][e] = exp2(scores[j][e] - peak[e]);
        totals += scores[j];
        put_factor(0, j * N, scores[j]);
    }
    subgroupBarrier();
    add_weighted(0, 1, other);
    subgroupBarrier();
}

// The weights come again from the scores and the log sums. The products' gradients lack `scale` until the end.
void step_backward(int first, int other, bool all_seen) {
    Sums scores[STEP / N], cap_grads[STEP / N], grads[STEP / N], log_sum, expected;
    [[unroll]] for (int j = 0; j < STEP / N; j++) {
        scores[j] = scores_of(first, other + j * N, cap_grads[j]);
        grads[j] = dot_products(1, other + j * N);
    }
    if (!all_seen)
        [[unroll]] for (int j = 0; j < STEP / N; j++) scores[j] = hide_unseen(scores[j], first + other + j * N);
    if (!OWNS_KEYS) {
        LOAD_BY_ROW(log_sum, LOG_SUM);
        LOAD_BY_ROW(expected, EXPECTED);
    }
    [[unroll]] for (int j = 0; j < STEP / N; j++) {
        if (OWNS_KEYS) {
            LOAD_BY_COLUMN(log_sum, LOG_SUM + other + j * N);
            LOAD_BY_COLUMN(expected, EXPECTED + other + j * N);
        }
        EACH_ELEMENT {
            scores[j][e] = exp2(scores[j][e] - log_sum[e]);
            grads[j][e] = scores[j][e] * (grads[j][e] - expected[e]);
        }
        if (ALIBI && !OWNS_KEYS) {
            Sums distances = distances_to(first + other + j * N);
            EACH_ELEMENT totals[e] -= grads[j][e] * distances[e];
        }
        if (CAPPED) EACH_ELEMENT grads[j][e] *= cap_grads[j][e];
        put_factor(0, j * N, grads[j]);
        if (OWNS_KEYS) put_factor(1, j * N, scores[j]);
    }
    subgroupBarrier();
    add_weighted(0, 0, other);
    if (OWNS_KEYS) add_weighted(1, 1, other);
    subgroupBarrier();
}

// To a result that is as wide as `tensor`.
void put(int result, int tensor, int first_channel, Sums values) {
    if (!has_channel(tensor, first_channel)) return;
    int width = tensor == 0 ? key_width : value_width;
    coopMatStore(values, spaces, OWN_SPACE, SUMS_RUN, ROW_MAJOR);
    subgroupBarrier();
    [[unroll]] for (int first = 0; first < M * N / 4; first += LANES) {
        uint quad = first + SUBGROUP_LANE;
        ivec2 at = ivec2(quad / (N / 4), quad % (N / 4));
        int token = first_own + OWN_ROW + at.x, channel = first_channel + 4 * at.y;
        if (at.x < M && token < tokens && channel < width) {
            int place = token * result_strides[result] + own_head * width + channel;
            if (result == 0) set_first_result_quad(place, spaces[OWN_SPACE + at.x * SUMS_RUN + at.y]);
            else set_second_result_quad(place, spaces[OWN_SPACE + at.x * SUMS_RUN + at.y]);
        }
    }
    subgroupBarrier();
}

void main() {
    int own_heads = OWNS_KEYS ? key_heads : heads, group = heads / key_heads;
    tokens = live(token_length);
    own_head = GROUP % own_heads;
    first_own = GROUP / own_heads * OWN;
    if (first_own >= tokens) return;
    int head = OWNS_KEYS ? own_head * group : own_head / group, end_head = head + (OWNS_KEYS ? group : 1);

    // The sink is the softmax's first score. It stays above a hidden score, whose weight is then 0.
    if (ROLE == FORWARD) sink = max(sinks(own_head), FAR_BELOW / 4) * LOG2_E;

    // The own tokens reach their registers by way of the stage. Each fetch is under way while the last is used.
    ivec2 reach;
    fetch(OWNS_KEYS, first_own, tokens, own_head);
    if (THREAD < OWN) find_facts();
    [[unroll]] for (int first = 0; first < OWN; first += OTHERS) {
        stage();
        barrier();
        reach = ivec2(bound(FIRST_SEEN, 0), min(bound(END_SEEN, OWN - 1), tokens));
        if (first + OTHERS < OWN) fetch(OWNS_KEYS, first_own + first + OTHERS, tokens, own_head);
        else fetch_others(reach.x, reach.y, head);
        if (OWN_ROW / OTHERS == first / OTHERS)
            [[unroll]] for (int i = 0; i < (ROLE == FORWARD ? 1 : 2) * WIDTH / K; i++) {
                int place = i / (WIDTH / K) * SECOND + (OWN_ROW - first) * RUN + i % (WIDTH / K) * K / 4;
                if (has_channel(i / (WIDTH / K), i % (WIDTH / K) * K)) coopMatLoad(own[i], staged, place, RUN, ROW_MAJOR);
            }
        barrier();
    }
    // A step that no own token sees is skipped, and one that all of them see needs no mask.
    ivec2 seen_by_any = IN_LOCKSTEP ? reach : ivec2(bound(FIRST_SEEN, OWN_ROW), bound(END_SEEN, OWN_ROW + M - 1));
    ivec2 seen_by_all = ivec2(bound(FIRST_SEEN, OWN_ROW + M - 1), bound(END_SEEN, OWN_ROW));

    [[unroll]] for (int j = 0; j < 2 * WIDTH / N; j++) sums[j] = Sums(0);
    if (ROLE == FORWARD) peak = Sums(sink);
    totals = Sums(ROLE == FORWARD ? 1.0 / N : 0.0);
    for (int first = reach.x; head < end_head;) {
        if (ALIBI) slope = slopes(OWNS_KEYS ? head : own_head);
        stage();
        if (OWNS_KEYS && THREAD < OTHERS) share_notes(fetched_notes);
        barrier();
        int next = first + OTHERS;
        if (next >= reach.y && ++head < end_head) next = reach.x;
        fetch_others(next, reach.y, head);
        [[unroll]] for (int other = 0; other < OTHERS; other += STEP) {
            ivec2 met = first + other + ivec2(0, STEP);
            bool all_seen = met.x >= seen_by_all.x && met.y <= seen_by_all.y;
            if (met.x < seen_by_any.y && met.y > seen_by_any.x) {
                if (ROLE == FORWARD) step_forward(first, other, all_seen);
                else step_backward(first, other, all_seen);
            }
        }
        barrier();
        first = next;
    }

    if (ROLE == FORWARD || (ALIBI && !OWNS_KEYS)) totals = over_rows(totals, TOTAL);
    int row = OWN_ROW + SUBGROUP_LANE, token = first_own + row;
    if (!OWNS_KEYS && SUBGROUP_LANE < M && token < tokens) {
        float total = ROLE == FORWARD || ALIBI ? facts[TOTAL + row] : 0;
        set_second_result(token * heads + own_head, ROLE == FORWARD ? (facts[PEAK + row] + log2(total)) / LOG2_E : total);
    }
    [[unroll]] for (int j = 0; j < WIDTH / N; j++) {
        put(0, int(ROLE == FORWARD), j * N, ROLE == FORWARD ? sums[j] / totals : sums[j] * scale);
        if (OWNS_KEYS) put(1, 1, j * N, sums[WIDTH / N + j]);
    }
}
