// ids and order [count]. In `order`, the rows of an expert are a run. The matrices are those from `first_expert` on.
//
// As a product: a [count, inner] and b [experts, inner, columns], or each matrix TRANSPOSED; c [count, columns].
// With CONTRACTS: a [count, inner] and b [count, columns]; c [experts, inner, columns], summed over each run in order.
//
// A workgroup makes a tile of c, and a thread 4 x 4 of it. The depth passes through shared memory a slice at a time.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, a)
READS(1, float, b)
READS(2, int, ids)
READS(3, int, order)
WRITES(4, float, c)
REPORTS(5)

layout(constant_id = 1) const bool CONTRACTS = false;
layout(constant_id = 2) const bool TRANSPOSED = false;
layout(constant_id = 3) const int TILE_ROWS = 32;
layout(constant_id = 4) const int TILE_COLUMNS = 64;
layout(constant_id = 5) const int SLICE = 16;

ARGUMENTS {
    ivec4 id_length;
    int inner, columns, first_expert, experts, all_experts, accumulate, instruction;
};

const int LEFT_STRIDE = TILE_ROWS + 1, RIGHT_STRIDE = TILE_COLUMNS + 1; // odd, to spread over the memory's banks
shared float lefts[SLICE * LEFT_STRIDE], rights[SLICE * RIGHT_STRIDE];

// This workgroup's share. Places in the order are the rows of a product, and the depth of a contraction.
int count, expert, first_row, end_row, first_column, first_depth, end_depth;

int expert_at(int place) { return ids(order(place)); }

int start_of_run(int of_expert) {
    int low = 0, high = count;
    while (low < high) {
        int middle = (low + high) >> 1;
        if (expert_at(middle) < of_expert) low = middle + 1;
        else high = middle;
    }
    return low;
}

// The order is cut at the start of each run, and at every multiple of TILE_ROWS. There is a tile for each such cut.
bool find_product_tile(int tile) {
    bool at_run = tile < experts;
    first_row = at_run ? start_of_run(first_expert + tile) : (tile - experts) * TILE_ROWS;
    if (first_row >= count || (at_run && first_row % TILE_ROWS == 0)) return false;
    expert = expert_at(first_row) - first_expert;
    if (at_run ? expert != tile : uint(expert) >= experts) return false;
    end_row = min(start_of_run(first_expert + expert + 1), (first_row / TILE_ROWS + 1) * TILE_ROWS);
    first_depth = 0, end_depth = inner;
    return true;
}

bool find_contraction_tile(int tile) {
    int down = ceil_div(inner, TILE_ROWS);
    expert = tile / down;
    first_row = tile % down * TILE_ROWS, end_row = inner;
    first_depth = start_of_run(first_expert + expert), end_depth = start_of_run(first_expert + expert + 1);
    return first_depth < end_depth || accumulate == 0;
}

float left(int row, int depth) {
    if (row >= end_row || depth >= end_depth) return 0;
    return CONTRACTS ? a(order(depth) * inner + row) : a(order(row) * inner + depth);
}

float right(int column, int depth) {
    if (column >= columns || depth >= end_depth) return 0;
    if (CONTRACTS) return b(order(depth) * columns + column);
    return b(expert * inner * columns + (TRANSPOSED ? column * inner + depth : depth * columns + column));
}

// A line and a depth within a slice, such that neighbouring threads read neighbours in memory.
ivec2 in_slice(int item, int lines, bool along_depth) {
    return along_depth ? ivec2(item / SLICE, item % SLICE) : ivec2(item % lines, item / lines);
}

void share_slice(int depth) {
    [[unroll]] for (int i = 0; i < SLICE * TILE_ROWS; i += THREADS) {
        ivec2 at = in_slice(i + THREAD, TILE_ROWS, !CONTRACTS);
        lefts[at.y * LEFT_STRIDE + at.x] = left(first_row + at.x, depth + at.y);
    }
    [[unroll]] for (int i = 0; i < SLICE * TILE_COLUMNS; i += THREADS) {
        ivec2 at = in_slice(i + THREAD, TILE_COLUMNS, TRANSPOSED);
        rights[at.y * RIGHT_STRIDE + at.x] = right(first_column + at.x, depth + at.y);
    }
}

void main() {
    count = live(id_length);
    if (ELEMENT == 0 && count > 0 && (expert_at(0) < 0 || expert_at(count - 1) >= all_experts)) report(instruction);
    int tiles_across = ceil_div(columns, TILE_COLUMNS), tile = GROUP / tiles_across;
    first_column = GROUP % tiles_across * TILE_COLUMNS;
    if (!(CONTRACTS ? find_contraction_tile(tile) : find_product_tile(tile))) return;

    const int ACROSS = TILE_COLUMNS / 4;
    int down = THREAD / ACROSS * 4, across = THREAD % ACROSS;
    mat4 sums = mat4(0);
    for (int depth = first_depth; depth < end_depth; depth += SLICE) {
        share_slice(depth);
        barrier();
        [[unroll]] for (int k = 0; k < SLICE; k++) {
            vec4 of_rows, of_columns;
            [[unroll]] for (int i = 0; i < 4; i++) {
                of_rows[i] = lefts[k * LEFT_STRIDE + down + i];
                of_columns[i] = rights[k * RIGHT_STRIDE + across + i * ACROSS];
            }
            sums += outerProduct(of_columns, of_rows);
        }
        barrier();
    }

    [[unroll]] for (int i = 0; i < 16; i++) {
        int row = first_row + down + i / 4, column = first_column + across + i % 4 * ACROSS;
        if (row < end_row && column < columns) {
            int place = (CONTRACTS ? expert * inner + row : order(row)) * columns + column;
            set_c(place, sums[i / 4][i % 4] + (accumulate != 0 ? c(place) : 0));
        }
    }
}
