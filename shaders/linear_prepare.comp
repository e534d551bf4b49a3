// All that a chunk of linear attention can do without its state: the decayed readers and keys, the pairs of q and k,
// and the inverse that turns the delta rule's steps into one product. With BACKWARDS, the last two are stored
// transposed.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS_QUADS(0, x)
READS(1, int, segments)
WRITES_QUADS(2, prepared)
#include "linear_attention.glsl"

layout(constant_id = 4) const bool BACKWARDS = false;

const int STRIDE = CHUNK + 1;
shared vec4 keys[THREADS], decays[THREADS];
shared float of_q[CHUNK * STRIDE], of_e[CHUNK * STRIDE];

// A thread sums its token's pairs over every LANES-th quad of the channels.
void find_pairs() {
    float with_q[CHUNK], with_e[CHUNK];
    [[unroll]] for (int j = 0; j < CHUNK; j++) with_q[j] = with_e[j] = 0;
    float own_beta = beta();
    for (int quad = LANE; quad - LANE < BLOCK * KEY_BLOCKS; quad += LANES) {
        mat3x4 channels = channels_at(4 * quad);
        vec4 q = channels[0], k = channels[1], e = -own_beta * k, decay = exponential(channels[2]);
        barrier();
        keys[OWN] = k;
        decays[OWN] = decay;
        barrier();
        vec4 since = vec4(0), to_end = vec4(1);
        [[unroll]] for (int j = CHUNK - 1; j >= 0; j--) {
            decay = decays[j * LANES + LANE];
            since = j == ROW ? vec4(1) : since;
            vec4 faded = since * keys[j * LANES + LANE];
            with_q[j] += dot(q, faded);
            if (DELTA) with_e[j] += dot(e, faded);
            since *= decay;
            to_end *= j > ROW ? decay : vec4(1);
        }
        if (ROW < count) {
            int at = in_prepared(TOKEN, block_of(0, quad / BLOCK), quad % BLOCK);
            set_prepared_quad(at + 4 * BLOCK * Q_TIMES_P, q * since);
            if (DELTA) set_prepared_quad(at + 4 * BLOCK * E_TIMES_P, e * since);
            set_prepared_quad(at + 4 * BLOCK * K_TIMES_E, k * to_end);
            if (ROW == 0) set_prepared_quad(in_prepared(TOKEN, FADES, quad), since * to_end);
        }
    }
    for (int lane = 0; lane < LANES; lane++) {
        if (LANE == lane) {
            [[unroll]] for (int j = 0; j < CHUNK; j++) {
                int at = ROW * STRIDE + j;
                of_q[at] = (lane > 0 ? of_q[at] : 0) + with_q[j];
                if (DELTA) of_e[at] = (lane > 0 ? of_e[at] : 0) + with_e[j];
            }
        }
        barrier();
    }
}

// of_e becomes the inverse of (1 - its part below the diagonal). A thread finds one column, by substitution.
void invert() {
    float column[CHUNK];
    if (THREAD < CHUNK) {
        [[unroll]] for (int i = 0; i < CHUNK; i++) {
            column[i] = float(i == THREAD);
            [[unroll]] for (int j = 0; j < CHUNK; j++)
                if (j < i) column[i] += of_e[i * STRIDE + j] * column[j];
        }
    }
    barrier();
    if (THREAD < CHUNK) {
        [[unroll]] for (int i = 0; i < CHUNK; i++) of_e[i * STRIDE + THREAD] = column[i];
    }
    barrier();
}

void take() {
    find_pairs();
    if (DELTA) invert();
    for (int quad = LANE; quad < CHUNK / 4 && ROW < count; quad += LANES) {
        ivec4 others = 4 * quad + ivec4(0, 1, 2, 3), at = BACKWARDS ? others * STRIDE + ROW : ROW * STRIDE + others;
        set_prepared_quad(in_prepared(TOKEN, PAIRS, OF_Q + quad), vec4(of_q[at.x], of_q[at.y], of_q[at.z], of_q[at.w]));
        vec4 inverse = vec4(of_e[at.x], of_e[at.y], of_e[at.z], of_e[at.w]);
        if (DELTA) set_prepared_quad(in_prepared(TOKEN, PAIRS, INVERSE + quad), inverse);
    }
}

void main() { take_chunks(); }
