// The buffers of product.glsl. c = a b on cooperative matrices, with factors in fp16 and sums in fp32.
//
// A slice of the depth lies in shared memory as it did in the buffer, in octets of fp16. A factor that is stored as
// such is only copied there. Any other is rounded on its way. A slice is multiplied sooner than memory answers, so
// the next two are already on their way into registers, if they fit.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "matrices.glsl"
#include "product.glsl"

layout(binding = 0) readonly buffer a_octet_block { uvec4 a_octets[]; };
layout(binding = 1) readonly buffer b_octet_block { uvec4 b_octets[]; };

layout(constant_id = 9) const int SUBGROUPS_DOWN = 2;
layout(constant_id = 10) const int SUBGROUPS_ACROSS = 2;
layout(constant_id = 11) const int DOWN = 4; // matrices of c, for each subgroup
layout(constant_id = 12) const int ACROSS = 4;
layout(constant_id = 13) const int SLICE = 32;
layout(constant_id = 14) const int MOST_AHEAD = 2;

const bool A_IN_OCTETS = (IN_OCTETS & 1) != 0, B_IN_OCTETS = (IN_OCTETS & 2) != 0;
const int AHEAD = A_IN_OCTETS && B_IN_OCTETS ? MOST_AHEAD : 1;
const int TILE_ROWS = SUBGROUPS_DOWN * DOWN * M, TILE_COLUMNS = SUBGROUPS_ACROSS * ACROSS * N;
const int SUBGROUPS = SUBGROUPS_DOWN * SUBGROUPS_ACROSS, LANES = THREADS / SUBGROUPS;

// A slice is runs of octets. A spare one after each run spreads the runs over the banks.
const int A_RUN = (A_ALONG_DEPTH ? SLICE : TILE_ROWS) / 8, B_RUN = (B_ALONG_DEPTH ? SLICE : TILE_COLUMNS) / 8;
const int A_OCTETS = TILE_ROWS * SLICE / 8, B_OCTETS = TILE_COLUMNS * SLICE / 8;
const int A_FETCHES = (A_OCTETS + THREADS - 1) / THREADS;
const int FETCHES = A_FETCHES + (B_OCTETS + THREADS - 1) / THREADS;
const int B_START = A_OCTETS + A_OCTETS / A_RUN, B_END = B_START + B_OCTETS + B_OCTETS / B_RUN;
const int A_LAYOUT = A_ALONG_DEPTH ? ROW_MAJOR : COLUMN_MAJOR, B_LAYOUT = B_ALONG_DEPTH ? COLUMN_MAJOR : ROW_MAJOR;

// At the end, the same memory holds a band of c for each subgroup.
const int BAND_QUADS = ACROSS * N / 4, BAND_RUN = BAND_QUADS + 2, BAND = M * BAND_RUN;
const int PUTS = M * BAND_QUADS / LANES;
shared uvec4 slice[B_END > SUBGROUPS * BAND ? B_END : SUBGROUPS * BAND];

// Each is an octet, or the bits of two quads: rounding them at once would wait for the load.
uvec4 fetched[AHEAD * FETCHES], second_quads[FETCHES];
Sums sums[DOWN * ACROSS];

// A thread keeps its place in a run from fetch to fetch, so most of each address is the same for all threads.
#define EACH_FETCH [[unroll]] for (int n = 0; n < FETCHES; n++)
ivec2 own_place(int run) { return ivec2(uint(THREAD) % THREADS / run, uint(THREAD) % run); }
int runs_later(int n) { return n < A_FETCHES ? n * (THREADS / A_RUN) : (n - A_FETCHES) * (THREADS / B_RUN); }

uvec2 rounded(vec4 values) {
    f16vec4 quad = f16vec4(values);
    return uvec2(packFloat2x16(quad.xy), packFloat2x16(quad.zw));
}

// `set` picks the registers.
void fetch_slice(int set, int first) {
    EACH_FETCH {
        bool of_a = n < A_FETCHES, along_depth = of_a ? A_ALONG_DEPTH : B_ALONG_DEPTH;
        ivec2 own = own_place(of_a ? A_RUN : B_RUN), corner = ivec2(of_a ? first_row : first_column, first);
        ivec2 ends = ivec2(of_a ? rows : columns, end_depth), steps = of_a ? strides.xy : strides.zw;
        if (of_a ? A_IN_OCTETS : B_IN_OCTETS) {
            if (!along_depth) corner = corner.yx, ends = ends.yx, steps = steps.yx;
            int stride = steps.x >> 3, run = corner.x + runs_later(n);
            int place = (own.x * stride + own.y) + ((offsets[of_a ? 0 : 1] + corner.y >> 3) + run * stride);
            fetched[set * FETCHES + n] = uvec4(0);
            if (own.x < ends.x - run && 8 * own.y < ends.y - corner.y)
                fetched[set * FETCHES + n] = of_a ? a_octets[place] : b_octets[place];
        } else {
            ivec2 at = ivec2(own.x + runs_later(n), 8 * own.y), next = at + ivec2(0, 4);
            at = corner + (along_depth ? at : at.yx), next = corner + (along_depth ? next : next.yx);
            fetched[n] = floatBitsToUint(fetch(of_a, at.x, at.y));
            second_quads[n] = floatBitsToUint(fetch(of_a, next.x, next.y));
        }
    }
}

void share_slice(int set) {
    EACH_FETCH {
        bool of_a = n < A_FETCHES;
        int run = of_a ? A_RUN : B_RUN;
        ivec2 at = own_place(run) + ivec2(runs_later(n), 0);
        uvec4 octet = fetched[set * FETCHES + n];
        if (!(of_a ? A_IN_OCTETS : B_IN_OCTETS))
            octet = uvec4(rounded(uintBitsToFloat(octet)), rounded(uintBitsToFloat(second_quads[n])));
        if (at.x < (of_a ? A_OCTETS : B_OCTETS) / run) slice[(of_a ? 0 : B_START) + at.x * (run + 1) + at.y] = octet;
    }
}

int in_slice(bool along_depth, int run, int line, int depth) {
    return along_depth ? line * (run + 1) + (depth >> 3) : depth * (run + 1) + (line >> 3);
}

void add_slice(int row, int column) {
    [[unroll]] for (int k = 0; k < SLICE; k += K) {
        Left left[DOWN];
        Right right;
        [[unroll]] for (int i = 0; i < DOWN; i++)
            coopMatLoad(left[i], slice, in_slice(A_ALONG_DEPTH, A_RUN, row + i * M, k), A_RUN + 1, A_LAYOUT);
        [[unroll]] for (int j = 0; j < ACROSS; j++) {
            coopMatLoad(right, slice, B_START + in_slice(B_ALONG_DEPTH, B_RUN, column + j * N, k), B_RUN + 1, B_LAYOUT);
            [[unroll]] for (int i = 0; i < DOWN; i++)
                sums[i * ACROSS + j] = coopMatMulAdd(left[i], right, sums[i * ACROSS + j]);
        }
    }
}

// The row and the quad that this lane puts.
ivec2 in_band(int n) {
    uint quad = n * LANES + uint(SUBGROUP_LANE) % LANES;
    return ivec2(quad / BAND_QUADS, quad % BAND_QUADS);
}

// Which lane holds which element is the device's secret, so the sums leave through shared memory.
void put_band(int i, ivec2 corner) {
    int band = SUBGROUP * BAND;
    vec4 quads[PUTS];
    [[unroll]] for (int n = 0; n < PUTS; n++) quads[n] = addends(corner.x + in_band(n).x, corner.y + 4 * in_band(n).y);
    [[unroll]] for (int j = 0; j < ACROSS; j++)
        coopMatStore(sums[i * ACROSS + j], slice, band + j * N / 4, BAND_RUN, ROW_MAJOR);
    subgroupBarrier();
    [[unroll]] for (int n = 0; n < PUTS; n++) {
        vec4 quad = uintBitsToFloat(slice[band + in_band(n).x * BAND_RUN + in_band(n).y]);
        quads[n] = ADDENDS > 0 ? quads[n] + quad : quad;
    }
    [[unroll]] for (int n = 0; n < PUTS; n++) put(corner.x + in_band(n).x, corner.y + 4 * in_band(n).y, quads[n]);
    subgroupBarrier();
}

void main() {
    if (!find_tile(TILE_ROWS, TILE_COLUMNS)) return;
    int row = SUBGROUP / SUBGROUPS_ACROSS * DOWN * M, column = SUBGROUP % SUBGROUPS_ACROSS * ACROSS * N;
    [[unroll]] for (int i = 0; i < DOWN * ACROSS; i++) sums[i] = Sums(0);
    [[unroll]] for (int set = 0; set < AHEAD; set++) fetch_slice(set, first_depth + set * SLICE);
    for (int depth = first_depth; depth < end_depth; depth += AHEAD * SLICE)
        [[unroll]] for (int set = 0; set < AHEAD; set++) {
            share_slice(set);
            barrier();
            fetch_slice(set, depth + (AHEAD + set) * SLICE);
            add_slice(row, column);
            barrier();
        }
    [[unroll]] for (int i = 0; i < DOWN; i++) put_band(i, ivec2(first_row + row + i * M, first_column + column));
}
