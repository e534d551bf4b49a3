// What the matmul kernels share: their buffers, and reading and writing four elements at the edges of a matrix.
//
// a [rows, depth] and b [depth, columns], with any strides; c [rows, columns], with dense rows.
// c = a b + the addends, which are as c with any stride between rows. One of them may be c itself.
// A "line" is a row of a or a column of b. A long depth is done in parts, whose results lie `part_stride` apart.
READS_QUADS(0, a)
READS_QUADS(1, b)
READS_QUADS(2, first_addend)
READS_QUADS(3, second_addend)
#ifndef C_SLOT
#define C_SLOT 4
#endif
WRITES_QUADS(C_SLOT, c)

layout(constant_id = 1) const bool A_ALONG_DEPTH = true; // which way its neighbours in memory lie
layout(constant_id = 2) const bool B_ALONG_DEPTH = false;
layout(constant_id = 3) const int IN_QUADS = 0;  // a bit each for a, for b, and for c with the addends
layout(constant_id = 4) const int IN_OCTETS = 0; // of fp16
layout(constant_id = 5) const int ADDENDS = 0;
const bool A_IN_QUADS = (IN_QUADS & 1) != 0, B_IN_QUADS = (IN_QUADS & 2) != 0, C_IN_QUADS = (IN_QUADS & 4) != 0;

ARGUMENTS {
    ivec4 row_length, depth_length;
    ivec4 strides; // of a's lines and depth, and of b's
    ivec2 addend_strides;
    int columns, c_stride, part_length, part_stride, parts;
};

// This workgroup's share.
int rows, first_row, first_column, part, first_depth, end_depth;

// Whether it has any. Workgroups walk the shorter side first, so the larger factor passes through the cache only once.
bool find_tile(int tile_rows, int tile_columns) {
    int down = ceil_div(row_length.z * row_length.w, tile_rows), across = ceil_div(columns, tile_columns);
    int tile = GROUP / parts;
    ivec2 at = down < across ? ivec2(tile % down, tile / down) : ivec2(tile / across, tile % across);
    rows = live(row_length);
    first_row = at.x * tile_rows;
    first_column = at.y * tile_columns;
    part = GROUP % parts;
    first_depth = part * part_length;
    end_depth = min(live(depth_length), first_depth + part_length);
    return first_row < rows && first_column < columns;
}

// Four elements of a or b from (line, depth) on, in the way of its memory. Zeros lie past the edges.
vec4 fetch(bool of_a, int line, int depth) {
    ivec2 steps = of_a ? strides.xy : strides.zw;
    int lines = of_a ? rows : columns, place = line * steps.x + depth * steps.y;
    vec4 values = vec4(0);
    if (line < lines && depth < end_depth) {
        if (of_a ? A_IN_QUADS : B_IN_QUADS) {
            values = of_a ? a_quad(place) : b_quad(place);
        } else {
            bool along_depth = of_a ? A_ALONG_DEPTH : B_ALONG_DEPTH;
            int last = along_depth ? end_depth - depth - 1 : lines - line - 1, step = along_depth ? steps.y : steps.x;
            [[unroll]] for (int i = 0; i < 4; i++) {
                int inside = place + min(i, last) * step;
                values[i] = of_a ? a(inside) : b(inside);
            }
            values = mix(values, vec4(0), greaterThan(ivec4(0, 1, 2, 3), ivec4(last)));
        }
    }
    return values;
}

// Their sum at four columns, which is the first part's to add. It has no branch, so a thread that asks for several
// before it puts any waits only once.
vec4 addends(int row, int column) {
    ivec2 first = min(row, rows - 1) * addend_strides;
    vec4 sum = vec4(0);
    if (C_IN_QUADS) {
        ivec2 at = first + min(column, (columns - 1) & ~3);
        if (ADDENDS > 0) sum = first_addend_quad(at.x);
        if (ADDENDS > 1) sum += second_addend_quad(at.y);
    } else {
        [[unroll]] for (int i = 0; i < 4; i++) {
            ivec2 at = first + min(column + i, columns - 1);
            if (ADDENDS > 0) sum[i] = first_addend(at.x);
            if (ADDENDS > 1) sum[i] += second_addend(at.y);
        }
    }
    return mix(vec4(0), sum, bvec4(part == 0));
}

void put(int row, int column, vec4 values) {
    if (row >= rows || column >= columns) return;
    int place = part * part_stride + row * c_stride + column;
    if (C_IN_QUADS) {
        set_c_quad(place, values);
    } else {
        [[unroll]] for (int i = 0; i < 4; i++)
            if (column + i < columns) set_c(place + i, values[i]);
    }
}
