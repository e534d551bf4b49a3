// What the kernels of linear attention share; graph/ops/linear_attention.py has the maths and its letters.
// x is [tokens, all parts]; y, u and dy are [tokens, heads, D]. The including shader has `x` and `segments`.
//
// A segment is cut into chunks of CHUNK tokens from its start. A workgroup takes one head of a chunk, or of a segment,
// at a time. Its threads stand in a row for each token of the chunk.
#include "functions.glsl"

layout(constant_id = 1) const int CHUNK = 16;
layout(constant_id = 2) const bool DELTA = true; // there is a beta
layout(constant_id = 3) const bool IN_QUADS = false; // keys and values are aligned, and whole quads wide
const int LANES = THREADS / CHUNK;
// Each thread has a neighbour in its row and one in its lane. Shared memory serves two that read alike as one.
#define ROW (THREAD / (2 * LANES) * 2 + THREAD % 2)
#define LANE (THREAD / 2 % LANES)
#define OWN (ROW * LANES + LANE)

ARGUMENTS {
    ivec4 token_length, segment_length;
    ivec4 parts[5]; // where each starts in x, the heads that share one of its own, its width, and where it starts in dx
    int heads, first_head, head_count, span, x_stride, dx_stride, dy_stride;
    int lap, lap_length, spacing, state_stride, slots, instruction;
};
#include "segments.glsl"

const int Q = 0, K = 1, V = 2, LOG_DECAY = 3, BETA = 4;
#define KEY_WIDTH parts[K].z
#define VALUE_WIDTH parts[V].z

int head;        // among those of this launch
Segment segment;
int first, count; // the chunk's tokens

// The thread's token. Past the chunk's end it is the last, so that there is something to read.
#define TOKEN (first + min(ROW, count - 1))

// Four elements of a row from `start + place` on. Past the row's width, FETCH repeats others. There, and past the
// chunk's end, QUAD gives zeros and SET_QUAD does nothing.
#define FETCH(name, start, place, width) (IN_QUADS ? name##_quad(start + min(place, width - 4)) : \
    vec4(name(start + min(place, width - 1)), name(start + min(place + 1, width - 1)), \
         name(start + min(place + 2, width - 1)), name(start + min(place + 3, width - 1))))
#define QUAD(name, start, place, width) \
    mix(vec4(0), FETCH(name, start, place, width), lessThan(place + ivec4(0, 1, 2, 3), ivec4(ROW < count ? width : 0)))
#define STORE(name, start, place, width, values) { \
    vec4 quad_ = values; \
    if (IN_QUADS && place < width) set_##name##_quad(start + place, quad_); \
    [[unroll]] for (int i_ = 0; i_ < 4; i_++) \
        if (!IN_QUADS && place + i_ < width) set_##name(start + place + i_, quad_[i_]); \
}
#define SET_QUAD(name, start, place, width, values) STORE(name, start, place, (ROW < count ? width : 0), values)

int in_x(int part) { return TOKEN * x_stride + parts[part].x + (first_head + head) / parts[part].y * parts[part].z; }
int in_dx(int part) { return TOKEN * dx_stride + parts[part].w + (first_head + head) * parts[part].z; }
int in_y(int stride) { return TOKEN * stride + (first_head + head) * VALUE_WIDTH; }

vec4 part_quad(int part, int place) {
    int start = in_x(part);
    return QUAD(x, start, place, parts[part].z);
}

float beta() { return DELTA ? x(in_x(BETA)) : 0; }

// q, k and the log of the decay.
mat3x4 channels_at(int place) {
    vec4 log_decay = vec4(0);
    if (parts[LOG_DECAY].z > 1) log_decay = part_quad(LOG_DECAY, place);
    else if (parts[LOG_DECAY].z == 1 && ROW < count) log_decay = vec4(x(in_x(LOG_DECAY)));
    return mat3x4(part_quad(Q, place), part_quad(K, place), log_decay);
}

// `prepared` is [heads, tokens, blocks, BLOCK, 4]. A token's first block has its rows of two matrices of pairs. Then,
// for each BLOCK quads of a key, come three kinds of vector. P[last] ends the record of a chunk's first token.
const int BLOCK = CHUNK / 2, PAIRS = 0, OF_Q = 0, INVERSE = CHUNK / 4, Q_TIMES_P = 0, E_TIMES_P = 1, K_TIMES_E = 2;
#define KEY_BLOCKS ceil_div(KEY_WIDTH, 4 * BLOCK)
#define FADES (1 + 3 * KEY_BLOCKS)
int block_of(int kind, int key_block) { return 1 + 3 * key_block + kind; }
int in_prepared(int token, int block, int quad) {
    return 4 * (((head * token_length.z + token) * (1 + 4 * KEY_BLOCKS) + block) * BLOCK + quad);
}

// A stored state [K, D] is known by the token that comes after it. Those of one segment are `spacing` tokens apart, and
// none is before a segment's first token, so no two share a place.
int in_states(int place) { return place * state_stride + head * KEY_WIDTH * VALUE_WIDTH; }

void take();

// Calls `take` for each chunk that begins in this workgroup's window of `span` tokens.
void take_chunks() {
    int tokens = live(token_length), window = GROUP / head_count, end = min(tokens, (window + 1) * span);
    head = GROUP % head_count;
    for (int token = window * span; token < end;) {
        segment = segment_of(token, tokens);
        first = segment.start + ceil_div(token - segment.start, CHUNK) * CHUNK;
        count = min(CHUNK, segment.end - first);
        token = first + count;
        if (count > 0 && first < end) take();
    }
}
