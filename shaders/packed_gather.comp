// As gather.comp, from the codes and scales of a quantized table's rows from `first_row` on.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, int, ids)
READS(1, uint, codes)
READS(2, uint, scales)
WRITES(3, float, rows)
REPORTS(4)

ARGUMENTS {
    ivec4 id_length;
    int whole_rows, width, first_row, table_rows, CODE_STRIDE, SCALE_STRIDE, instruction;
};
#include "unpacking.glsl"

float weight(int row, int column) {
    uint step_words[STEP_WORDS];
    [[unroll]] for (int i = 0; i < STEP_WORDS; i++)
        step_words[i] = has_step_word(i) ? scales(in_panels(row, step_word(i, column), SCALE_STRIDE)) : 0;
    uvec2 at = quad_words(column & ~3, width), words = uvec2(codes(in_panels(row, at.x, CODE_STRIDE)), 0);
    if (HAS_SECOND_WORD) words.y = codes(in_panels(row, at.y, CODE_STRIDE));
    return weights_in(words, steps_in(step_words, column), column & ~3, width)[column & 3];
}

void main() {
    int i = ELEMENT;
    if (i / width >= live(id_length)) return;
    int id = ids(i / width), row = id - first_row;
    if (uint(id) >= whole_rows) report(instruction);
    else if (uint(row) < table_rows) set_rows(i, weight(row, i % width));
}
