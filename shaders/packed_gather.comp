// As gather.comp, from the codes and scales of a packed table's rows from `first_row` on.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "packed.glsl"

READS(0, int, ids)
READS(1, uint, codes)
READS(2, float, scales)
WRITES(3, float, rows)
REPORTS(4)

ARGUMENTS {
    ivec4 id_length;
    int int8, whole_rows, width, first_row, table_rows, code_stride, scale_stride, instruction;
};

void main() {
    int i = ELEMENT, column = i % width;
    if (i / width >= live(id_length)) return;
    int id = ids(i / width), row = id - first_row;
    if (uint(id) >= whole_rows) {
        report(instruction);
    } else if (uint(row) < table_rows) {
        uint word = codes(in_panels(row, column >> (int8 + 1), code_stride));
        if (int8 == 0) set_rows(i, bf16_weights(word)[column & 1]);
        else set_rows(i, int8_weights(word)[column & 3] * scales(in_panels(row, column / BLOCK, scale_stride)));
    }
}
