// table [table_rows, width]: the part of the whole table from `first_row` on. ids [count]. rows [count, width].
// A row whose id lies in another part is left to that part's launch.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, int, table)
READS(1, int, ids)
WRITES(2, int, rows)
REPORTS(3)

ARGUMENTS {
    ivec4 id_length, whole_table_length;
    int width, first_row, table_rows, instruction;
};

void main() {
    int i = ELEMENT, row = i / width;
    if (row >= live(id_length)) return;
    int id = ids(row);
    if (uint(id) >= live(whole_table_length)) report(instruction);
    else if (uint(id - first_row) < table_rows) set_rows(i, table((id - first_row) * width + i % width));
}
