// The buffers of product.glsl. c = a b on cooperative matrices: a and b are rounded to fp16 on their way into shared
// memory, where they lie as they did in the buffer, and the sums are fp32.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#include "kernel.glsl"
#include "product.glsl"

layout(constant_id = 6) const int M = 16; // the device's matrices: [M, K] times [K, N]
layout(constant_id = 7) const int N = 16;
layout(constant_id = 8) const int K = 16;
layout(constant_id = 9) const int SUBGROUPS_DOWN = 4;
layout(constant_id = 10) const int SUBGROUPS_ACROSS = 2;
layout(constant_id = 11) const int DOWN = 2; // matrices of c, for each subgroup
layout(constant_id = 12) const int ACROSS = 4;
layout(constant_id = 13) const int SLICE = 32;

const int TILE_ROWS = SUBGROUPS_DOWN * DOWN * M, TILE_COLUMNS = SUBGROUPS_ACROSS * ACROSS * N;
const int SUBGROUPS = SUBGROUPS_DOWN * SUBGROUPS_ACROSS, LANES = THREADS / SUBGROUPS;

// A slice is runs of quads. Two spare quads after each run keep it aligned, and spread the runs over the banks.
const int A_RUN = (A_ALONG_DEPTH ? SLICE : TILE_ROWS) / 4, B_RUN = (B_ALONG_DEPTH ? SLICE : TILE_COLUMNS) / 4;
const int A_QUADS = TILE_ROWS * SLICE / 4, B_QUADS = TILE_COLUMNS * SLICE / 4;
const int A_FETCHES = A_QUADS / THREADS, B_FETCHES = B_QUADS / THREADS;
const int A_LAYOUT = A_ALONG_DEPTH ? gl_CooperativeMatrixLayoutRowMajor : gl_CooperativeMatrixLayoutColumnMajor;
const int B_LAYOUT = B_ALONG_DEPTH ? gl_CooperativeMatrixLayoutColumnMajor : gl_CooperativeMatrixLayoutRowMajor;

shared f16vec4 a_slice[A_QUADS / A_RUN * (A_RUN + 2)], b_slice[B_QUADS / B_RUN * (B_RUN + 2)];
shared vec4 finished[SUBGROUPS * M * N / 4];

vec4 a_fetched[A_FETCHES], b_fetched[B_FETCHES];

vec4 fetch_quad(bool of_a, int quad, int depth) {
    int run = of_a ? A_RUN : B_RUN;
    ivec2 at = ivec2(quad / run, quad % run * 4);
    if (!(of_a ? A_ALONG_DEPTH : B_ALONG_DEPTH)) at = at.yx;
    return fetch(of_a, (of_a ? first_row : first_column) + at.x, depth + at.y);
}

void fetch_slice(int depth) {
    [[unroll]] for (int i = 0; i < A_FETCHES; i++) a_fetched[i] = fetch_quad(true, i * THREADS + THREAD, depth);
    [[unroll]] for (int i = 0; i < B_FETCHES; i++) b_fetched[i] = fetch_quad(false, i * THREADS + THREAD, depth);
}

int padded(int quad, int run) { return quad + quad / run * 2; }

void share_slice() {
    [[unroll]] for (int i = 0; i < A_FETCHES; i++) a_slice[padded(i * THREADS + THREAD, A_RUN)] = f16vec4(a_fetched[i]);
    [[unroll]] for (int i = 0; i < B_FETCHES; i++) b_slice[padded(i * THREADS + THREAD, B_RUN)] = f16vec4(b_fetched[i]);
}

int in_slice(bool along_depth, int run, int line, int depth) {
    return along_depth ? line * (run + 2) + depth / 4 : depth * (run + 2) + line / 4;
}

void main() {
    if (!find_tile(TILE_ROWS, TILE_COLUMNS)) return;
    int subgroup = int(gl_SubgroupID);
    int row = subgroup / SUBGROUPS_ACROSS * DOWN * M, column = subgroup % SUBGROUPS_ACROSS * ACROSS * N;
    coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator> sums[DOWN * ACROSS];
    [[unroll]] for (int i = 0; i < DOWN * ACROSS; i++)
        sums[i] = coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>(0);

    fetch_slice(first_depth);
    for (int depth = first_depth; depth < end_depth; depth += SLICE) {
        share_slice();
        barrier();
        fetch_slice(depth + SLICE);
        [[unroll]] for (int k = 0; k < SLICE; k += K) {
            coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA> left[DOWN];
            coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB> right;
            [[unroll]] for (int i = 0; i < DOWN; i++)
                coopMatLoad(left[i], a_slice, in_slice(A_ALONG_DEPTH, A_RUN, row + i * M, k), A_RUN + 2, A_LAYOUT);
            [[unroll]] for (int j = 0; j < ACROSS; j++) {
                coopMatLoad(right, b_slice, in_slice(B_ALONG_DEPTH, B_RUN, column + j * N, k), B_RUN + 2, B_LAYOUT);
                [[unroll]] for (int i = 0; i < DOWN; i++)
                    sums[i * ACROSS + j] = coopMatMulAdd(left[i], right, sums[i * ACROSS + j]);
            }
        }
        barrier();
    }

    // Which lane holds which element is the device's secret, so each matrix leaves through shared memory.
    int own = subgroup * M * N / 4;
    [[unroll]] for (int i = 0; i < DOWN * ACROSS; i++) {
        coopMatStore(sums[i], finished, own, N / 4, gl_CooperativeMatrixLayoutRowMajor);
        subgroupBarrier();
        ivec2 first = ivec2(first_row + row + i / ACROSS * M, first_column + column + i % ACROSS * N);
        for (int quad = int(gl_SubgroupInvocationID); quad < M * N / 4; quad += LANES)
            put(first.x + quad * 4 / N, first.y + quad * 4 % N, finished[own + quad]);
        subgroupBarrier();
    }
}
