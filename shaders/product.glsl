// What the matmul kernels share: their buffers, and reading and writing four elements at the edges of a matrix.
//
// a [rows, depth] and b [depth, columns], with any strides; c [rows, columns], with dense rows.
// A "line" is a row of a or a column of b. A long depth is done in parts, whose results lie `part_stride` apart.
READS_QUADS(0, a)
READS_QUADS(1, b)
#ifndef C_SLOT
#define C_SLOT 2
#endif
WRITES_QUADS(C_SLOT, c)

layout(constant_id = 1) const bool A_ALONG_DEPTH = true; // which way its neighbours in memory lie
layout(constant_id = 2) const bool B_ALONG_DEPTH = false;
layout(constant_id = 3) const bool A_IN_QUADS = false;
layout(constant_id = 4) const bool B_IN_QUADS = false;
layout(constant_id = 5) const bool C_IN_QUADS = false;

ARGUMENTS {
    ivec4 row_length, depth_length;
    ivec4 strides; // of a's lines and depth, and of b's
    int columns, c_stride, part_length, part_stride, parts, accumulate;
};

// This workgroup's share.
int rows, first_row, first_column, first_depth, end_depth;

// Whether it has any.
bool find_tile(int tile_rows, int tile_columns) {
    int across = ceil_div(columns, tile_columns), tile = GROUP / parts;
    rows = live(row_length);
    first_row = tile / across * tile_rows;
    first_column = tile % across * tile_columns;
    first_depth = GROUP % parts * part_length;
    end_depth = min(live(depth_length), first_depth + part_length);
    return first_row < rows;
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

void put(int row, int column, vec4 values) {
    if (row >= rows || column >= columns) return;
    int place = GROUP % parts * part_stride + row * c_stride + column;
    if (C_IN_QUADS) {
        set_c_quad(place, accumulate != 0 ? c_quad(place) + values : values);
    } else {
        [[unroll]] for (int i = 0; i < 4; i++)
            if (column + i < columns) set_c(place + i, accumulate != 0 ? c(place + i) + values[i] : values[i]);
    }
}
