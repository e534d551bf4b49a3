// The gradients of one chunk of linear attention, from the state before it and the state's gradient after it.
// dx has du in the place of dv, and gets all the rest. Four threads share a token.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS_QUADS(0, x)
READS(1, int, segments)
READS_QUADS(2, u)
READS_QUADS(3, dy)
READS_QUADS(4, states)
READS_QUADS(5, state_grads)
WRITES_QUADS(6, dx)
#include "linear_attention.glsl"

layout(constant_id = 5) const int BLOCKS = 4; // of 16 channels, that share a pass over the values
const int STRIDE = CHUNK + 1, OWN_PAIRS = CHUNK / 4, STAGED = 16 * BLOCKS * 4;

shared vec4 tiles[3 * THREADS];   // dy, du and u; or q, k and the decays
shared vec4 matrices[2 * STAGED]; // 16 columns of the state, and of its gradient
shared float of_q[CHUNK * STRIDE], of_e[CHUNK * STRIDE]; // the gradients of the pairs

vec4 tile(int which, int row, int quad) { return tiles[which * THREADS + 4 * row + quad]; }

void share(vec4 a, vec4 b, vec4 c) {
    barrier();
    tiles[OWN] = a;
    tiles[THREADS + OWN] = b;
    tiles[2 * THREADS + OWN] = c;
    barrier();
}

vec4 du_quad(int place) {
    int start = in_dx(V);
    return QUAD(dx, start, place, VALUE_WIDTH);
}

mat3x4 values_at(int column) {
    int place = column + 4 * LANE, in_dy = in_y(dy_stride), in_u = in_y(heads * VALUE_WIDTH);
    return mat3x4(QUAD(dy, in_dy, place, VALUE_WIDTH), du_quad(place), QUAD(u, in_u, place, VALUE_WIDTH));
}

bool is_first() { return first == segment.start; }
bool is_last() { return first + count == segment.end; }

// Four columns of a row of the state before the chunk, or of the gradient after it.
vec4 matrix_quad(bool of_grad, int channel, int column) {
    vec4 values = vec4(0);
    if (channel < KEY_WIDTH && !(of_grad ? is_last() : is_first())) {
        int start = in_states(first / CHUNK + int(of_grad)) + channel * VALUE_WIDTH;
        values = of_grad ? FETCH(state_grads, start, column, VALUE_WIDTH) : FETCH(states, start, column, VALUE_WIDTH);
    }
    return mix(vec4(0), values, lessThan(column + ivec4(0, 1, 2, 3), ivec4(VALUE_WIDTH)));
}

// For the thread's quad of each block: dy and du times the state, and u times its gradient.
mat3x4 products[BLOCKS];

// The gradients of the pairs need the same operands, so they are found too.
void find_products(int channels) {
    vec2 slopes[OWN_PAIRS];
    [[unroll]] for (int j = 0; j < OWN_PAIRS; j++) slopes[j] = vec2(0);
    [[unroll]] for (int block = 0; block < BLOCKS; block++) products[block] = mat3x4(0);
    for (int column = 0; column < VALUE_WIDTH; column += 16) {
        mat3x4 values = values_at(column);
        mat2x4 fetched[BLOCKS];
        [[unroll]] for (int i = 0; i < BLOCKS; i++) {
            int channel = channels + i * CHUNK + ROW, place = column + 4 * LANE;
            fetched[i] = mat2x4(matrix_quad(false, channel, place), matrix_quad(true, channel, place));
        }
        barrier();
        [[unroll]] for (int i = 0; i < BLOCKS; i++) {
            int channel = i * CHUNK + ROW, at = (channel / 16 * 16 + channel % 4 * 4 + LANE) * 4 + channel / 4 % 4;
            matrices[at] = fetched[i][0];
            matrices[STAGED + at] = fetched[i][1];
        }
        share(values[0], values[1], values[2]);
        [[unroll]] for (int quad = 0; quad < 4; quad++) {
            mat3x4 own = mat3x4(tile(0, ROW, quad), tile(1, ROW, quad), tile(2, ROW, quad));
            [[unroll]] for (int j = 0; j < OWN_PAIRS; j++) slopes[j] += tile(2, 4 * j + LANE, quad) * mat2x4(own);
            [[unroll]] for (int block = 0; block < BLOCKS; block++)
                [[unroll]] for (int i = 0; i < 4; i++) {
                    int at = (block * 16 + i * 4 + quad) * 4 + LANE;
                    products[block][0][i] += dot(own[0], matrices[at]);
                    if (DELTA) products[block][1][i] += dot(own[1], matrices[at]);
                    products[block][2][i] += dot(own[2], matrices[STAGED + at]);
                }
        }
    }
    [[unroll]] for (int j = 0; j < OWN_PAIRS; j++) {
        of_q[ROW * STRIDE + 4 * j + LANE] = slopes[j].x;
        of_e[ROW * STRIDE + 4 * j + LANE] = DELTA ? slopes[j].y : 0;
    }
}

// The thread's share of the decay's gradient at the chunk's first token, which is the state times its own gradient.
vec4 first_decay_grad(int place) {
    vec4 sum = vec4(0);
    for (int column = 4 * ROW; column < (is_first() ? 0 : VALUE_WIDTH); column += 4 * CHUNK)
        [[unroll]] for (int i = 0; i < 4; i++) {
            int start = in_states(first / CHUNK) + min(place + i, KEY_WIDTH - 1) * VALUE_WIDTH;
            vec4 terms = FETCH(states, start, column, VALUE_WIDTH) * FETCH(state_grads, start, column, VALUE_WIDTH);
            bvec4 exist = lessThan(column + ivec4(0, 1, 2, 3), ivec4(place + i < KEY_WIDTH ? VALUE_WIDTH : 0));
            sum[i] += dot(mix(vec4(0), terms, exist), vec4(1));
        }
    return sum;
}

// Adds what comes from within the chunk, by Horner's rule, and stores a quad of dq, dk and the decay's gradient.
// Gives the thread's terms of the gradients of beta and of a decay that all channels share.
vec2 finish_block(int place, mat3x4 channels, float own_beta, mat3x4 sums) {
    vec4 begun = parts[LOG_DECAY].z > 0 ? first_decay_grad(place) : vec4(0);
    vec4 q = channels[0], k = channels[1], decay = exponential(channels[2]);
    share(q, k, decay);
    float own = of_q[ROW * STRIDE + ROW];
    vec4 dq = sums[0], de = sums[1], dk = sums[2];
    for (int j = 0; j < min(ROW, count); j++) {
        vec4 key = tile(1, j, LANE), fade = tile(2, j, LANE);
        dq = dq * fade + of_q[ROW * STRIDE + j] * key;
        if (DELTA) de = de * fade + of_e[ROW * STRIDE + j] * key;
    }
    dq *= decay;
    de *= decay;
    share(q, -own_beta * k, decay);
    for (int i = count - 1; i > ROW; i--) {
        dk += of_q[i * STRIDE + ROW] * tile(0, i, LANE) + of_e[i * STRIDE + ROW] * tile(1, i, LANE);
        dk *= tile(2, i, LANE);
    }
    int to_q = in_dx(Q), to_k = in_dx(K), to_decay = in_dx(LOG_DECAY);
    SET_QUAD(dx, to_q, place, KEY_WIDTH, dq + own * k)
    SET_QUAD(dx, to_k, place, KEY_WIDTH, dk + own * q - own_beta * de)

    vec4 running = vec4(0);
    if (parts[LOG_DECAY].z > 0) {
        share(begun, k * (dk + own_beta * de) - q * dq, vec4(0));
        [[unroll]] for (int j = 0; j < CHUNK; j++) running += tile(0, j, LANE) + (j < ROW ? tile(1, j, LANE) : vec4(0));
        running = mix(running, vec4(0), lessThan(decay, vec4(WIPING_DECAY)));
        if (parts[LOG_DECAY].z > 1) SET_QUAD(dx, to_decay, place, KEY_WIDTH, running)
    }
    return vec2(-dot(k, de), dot(running, vec4(1)));
}

void take() {
    vec2 terms = vec2(0);
    float own_beta = beta();
    mat3x4 next = channels_at(4 * LANE);
    for (int place = 0; place < KEY_WIDTH; place += 16) {
        if (place % (16 * BLOCKS) == 0) find_products(place);
        mat3x4 channels = next;
        next = channels_at(place + 16 + 4 * LANE);
        terms += finish_block(place + 4 * LANE, channels, own_beta, products[0]);
        [[unroll]] for (int block = 1; block < BLOCKS; block++) products[block - 1] = products[block];
    }
    int to_v = in_dx(V);
    for (int from = 4 * LANE; DELTA && from < VALUE_WIDTH; from += 16 * BLOCKS) {
        mat2x4 both[BLOCKS];
        [[unroll]] for (int n = 0; n < BLOCKS; n++)
            both[n] = mat2x4(du_quad(from + 16 * n), part_quad(V, from + 16 * n));
        [[unroll]] for (int n = 0; n < BLOCKS; n++) {
            terms.x += dot(both[n][0], both[n][1]);
            SET_QUAD(dx, to_v, from + 16 * n, VALUE_WIDTH, own_beta * both[n][0])
        }
    }
    share(vec4(terms, 0, 0), vec4(0), vec4(0));
    vec4 totals = tile(0, ROW, 0) + tile(0, ROW, 1) + tile(0, ROW, 2) + tile(0, ROW, 3);
    if (LANE > 0 || ROW >= count) return;
    if (DELTA) set_dx(in_dx(BETA), totals.x);
    if (parts[LOG_DECAY].z == 1) set_dx(in_dx(LOG_DECAY), totals.y);
}

void main() { take_chunks(); }
