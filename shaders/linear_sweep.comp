// Takes a state of linear attention, or its gradient, through a segment's chunks. The state's columns do not mix, so a
// workgroup has only a quad of them for each lane. A launch covers one `lap`, and the next goes on from `states`.
//
//     SWEEP       is given   writes            `states` gets
//     RESULTS     v, in x    y and u           the state after each lap; with KEEPS, in its slot
//     STATES      u                            the state between chunks
//     GRADIENTS   dy         du, in dx as dv   the state's gradient between chunks
//
// Few threads run at once, and a barrier waits for all their loads and stores. So a thread holds its share of a chunk's
// operands in registers, and has all its dealings with memory at one point of each chunk.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS_QUADS(0, x)
READS(1, int, segments)
READS_QUADS(2, prepared)
READS_QUADS(3, given)
WRITES_QUADS(4, states)
WRITES_QUADS(5, result)
WRITES_QUADS(6, notes)
REPORTS(7)
#include "linear_attention.glsl"

const int RESULTS = 0, STATES = 1, GRADIENTS = 2;
layout(constant_id = 4) const int SWEEP = RESULTS;
layout(constant_id = 5) const bool KEEPS = false;
layout(constant_id = 6) const int BLOCKS = 1; // of a key
layout(constant_id = 7) const bool HOLDS = true; // or else registers are short, and it reads each operand as it needs it

const int SHARE = BLOCK / LANES, STRIDE = BLOCK + 1;

shared vec4 state[4 * BLOCK * BLOCKS * LANES];
shared vec4 staged[2 * CHUNK * STRIDE]; // two blocks of each token
shared vec4 tiles[2 * THREADS];         // a quad of columns for each token and lane: dy; u or du

int column; // the thread's first
vec4 held[(1 + 3 * BLOCKS) * SHARE], fades[BLOCKS], values; // the last is of v, u or dy
float factor;

void go_to(int done, int chunks) {
    first = segment.start + CHUNK * (SWEEP == GRADIENTS ? chunks - 1 - done : done);
    count = min(CHUNK, segment.end - first);
}

vec4 operand(int i) { return prepared_quad(in_prepared(TOKEN, i / SHARE, i % SHARE * LANES + LANE)); }
vec4 fade_of(int n) { return prepared_quad(in_prepared(first, FADES + n, ROW % BLOCK)); }

// The compiler drops the loads that a sweep has no use for.
void fetch() {
    [[unroll]] for (int i = 0; i < (1 + 3 * BLOCKS) * SHARE; i++) held[i] = operand(i);
    [[unroll]] for (int n = 0; n < BLOCKS; n++) fades[n] = fade_of(n);
    int start = SWEEP == RESULTS ? in_x(V) : in_y(SWEEP == STATES ? heads * VALUE_WIDTH : dy_stride);
    values = FETCH(given, start, column, VALUE_WIDTH);
    factor = beta();
}

// Passes a block to shared memory, and with `both` the next too.
void stage(int block, bool both) {
    barrier();
    [[unroll]] for (int i = 0; i < 2 * SHARE; i++)
        if (both || i < SHARE) {
            int at = (i / SHARE * CHUNK + ROW) * STRIDE + i % SHARE * LANES + LANE;
            staged[at] = ROW >= count ? vec4(0) : HOLDS ? held[block * SHARE + i] : operand(block * SHARE + i);
        }
}

void share(int tile, vec4 quad) {
    tiles[tile * THREADS + OWN] = ROW < count ? quad : vec4(0);
    barrier();
}

int in_state(int quad, int i) { return (i * BLOCK * BLOCKS + quad) * LANES + LANE; }

// The threads of the first BLOCK rows each have a quad of the state's rows in every block. A negative place gives
// zeros.
void move_block(int n, int place, bool loads) {
    [[unroll]] for (int i = 0; i < 4; i++) {
        int quad = n * BLOCK + ROW, start = in_states(place) + (4 * quad + i) * VALUE_WIDTH;
        bool exists = place >= 0 && ROW < BLOCK && 4 * quad + i < KEY_WIDTH;
        if (loads && ROW < BLOCK)
            state[in_state(quad, i)] = exists ? FETCH(states, start, column, VALUE_WIDTH) : vec4(0);
        if (!loads && exists) STORE(states, start, column, VALUE_WIDTH, state[in_state(quad, i)])
    }
}

// The state's product with the token's vector of one kind, and with `both` with that of the next kind too.
mat2x4 read(int kind, bool both) {
    mat2x4 sums = mat2x4(0);
    [[unroll]] for (int n = 0; n < BLOCKS; n++) {
        stage(block_of(kind, n), both);
        barrier();
        [[unroll]] for (int quad = 0; quad < BLOCK; quad++) {
            vec4 one = staged[ROW * STRIDE + quad], other = staged[(CHUNK + ROW) * STRIDE + quad];
            [[unroll]] for (int i = 0; i < 4; i++) {
                vec4 row = state[in_state(n * BLOCK + quad, i)];
                sums[0] += one[i] * row;
                if (both) sums[1] += other[i] * row;
            }
        }
    }
    stage(PAIRS, false);
    return sums;
}

// The product of the token's row of a matrix of pairs with a tile.
vec4 mix_tokens(int matrix, int tile) {
    vec4 sum = vec4(0);
    [[unroll]] for (int quad = 0; quad < CHUNK / 4; quad++) {
        vec4 pairs = staged[ROW * STRIDE + matrix + quad];
        [[unroll]] for (int i = 0; i < 4; i++) sum += pairs[i] * tiles[tile * THREADS + (4 * quad + i) * LANES + LANE];
    }
    return sum;
}

// Gives u or du, which it leaves in the second tile.
vec4 solve(vec4 quad) {
    share(1, quad);
    if (!DELTA) return quad;
    quad = mix_tokens(INVERSE, 1);
    barrier();
    share(1, quad);
    return quad;
}

void take_chunk(int done, int chunks, bool is_stored) {
    vec4 y, solved;
    if (SWEEP == RESULTS) {
        mat2x4 reads = read(Q_TIMES_P, DELTA);
        solved = solve(DELTA ? factor * values + reads[1] : values);
        y = reads[0] + mix_tokens(OF_Q, 1);
    } else if (SWEEP == GRADIENTS) {
        vec4 reads = read(K_TIMES_E, false)[0];
        share(0, values);
        solved = solve(reads + mix_tokens(OF_Q, 0));
    }

    // The state fades, and gains k E times u; its gradient gains q P times dy, and e P times du.
    const bool BOTH = SWEEP == GRADIENTS && DELTA;
    [[unroll]] for (int n = 0; n < BLOCKS; n++) {
        stage(block_of(SWEEP == GRADIENTS ? Q_TIMES_P : K_TIMES_E, n), BOTH);
        if (SWEEP == STATES) share(1, values);
        else barrier();
        vec4 fade = HOLDS ? fades[n] : fade_of(n);
        if (is_stored) move_block(n, (SWEEP == GRADIENTS ? first + count : first) / spacing, false);
        if (n == BLOCKS - 1) {
            int dense = in_y(heads * VALUE_WIDTH), in_dv = in_dx(V);
            if (SWEEP == RESULTS) SET_QUAD(result, dense, column, VALUE_WIDTH, y)
            if (SWEEP == RESULTS) SET_QUAD(notes, dense, column, VALUE_WIDTH, solved)
            if (SWEEP == GRADIENTS) SET_QUAD(result, in_dv, column, VALUE_WIDTH, solved)
            go_to(min(done + 1, chunks - 1), chunks);
            fetch();
        }
        if (ROW < BLOCK) {
            mat4 rows;
            int tile = SWEEP == GRADIENTS ? 0 : THREADS;
            [[unroll]] for (int i = 0; i < 4; i++) rows[i] = state[in_state(n * BLOCK + ROW, i)] * fade[i];
#define GAIN(j) rows += outerProduct(tiles[tile + j * LANES + LANE], staged[j * STRIDE + ROW])
            if (HOLDS) [[unroll]] for (int j = 0; j < (BOTH ? 2 * CHUNK : CHUNK); j++) GAIN(j);
            else [[dont_unroll]] for (int j = 0; j < (BOTH ? 2 * CHUNK : CHUNK); j++) GAIN(j);
            [[unroll]] for (int i = 0; i < 4; i++) state[in_state(n * BLOCK + ROW, i)] = rows[i];
        }
    }
}

void move_state(bool exists, bool loads) {
    int place = KEEPS ? segment.slot : (SWEEP == GRADIENTS ? first + count : first) / spacing;
    for (int n = 0; n < BLOCKS; n++) move_block(n, exists ? place : -1, loads);
}

void take() {
    int chunks = ceil_div(count, CHUNK), begin = lap * lap_length / CHUNK;
    int end = min(chunks, begin + lap_length / CHUNK);
    if (KEEPS && uint(segment.slot) >= slots) report(instruction);
    if (begin >= end || (KEEPS && uint(segment.slot) >= slots)) return;
    go_to(begin, chunks);
    fetch();
    move_state(begin > 0 || (KEEPS && segment.first_position != 0), true);
    for (int done = begin; done < end; done++) take_chunk(done, chunks, SWEEP != RESULTS && done > begin);
    move_state(KEEPS || end < chunks, false);
}

// The first workgroups have the first segments, so those with work are spread evenly over the device.
void main() {
    int slices = ceil_div(VALUE_WIDTH, 4 * LANES), step = ceil_div(token_length.z, span);
    column = 4 * (GROUP % slices * LANES + LANE);
    head = GROUP / slices % head_count;
    for (int index = GROUP / slices / head_count; index < live(segment_length); index += step) {
        int start = clamp(segments(4 * index), 0, live(token_length));
        count = min(segments(4 * index + 1), live(token_length) - start);
        segment = Segment(start, start + count, segments(4 * index + 2), segments(4 * index + 3));
        take();
    }
}
