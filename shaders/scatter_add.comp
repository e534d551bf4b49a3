// rows [count, width] and ids [count]. table [table_rows, width]: the part of the whole table from `first_row` on, to
// which each row is added at its id.
//
// There are no float atomics, and sums must repeat to the bit. So a workgroup owns some columns of every `owners`-th row
// of the table. It marks its own among the ids, a round of them at a time, and adds their rows in order.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, rows)
READS(1, int, ids)
WRITES(2, float, table)
REPORTS(3)

ARGUMENTS {
    ivec4 id_length, whole_table_length;
    int width, first_row, table_rows, instruction, owners; // the last is a power of two
};

const int WORDS = 32, ROUND = 32 * WORDS;
shared uint marks[WORDS];
shared int round_rows[ROUND];

void main() {
    int owner = GROUP % owners, column = GROUP / owners * THREADS + THREAD;
    int count = live(id_length), whole = live(whole_table_length);
    int held = -1; // the table's row that `sum` belongs to: a run of one id costs one write
    float sum = 0;
    for (int first = 0; first < count; first += ROUND) {
        if (THREAD < WORDS) marks[THREAD] = 0;
        barrier();
        for (int i = THREAD; i < min(ROUND, count - first); i += THREADS) {
            int id = ids(first + i), row = id - first_row;
            round_rows[i] = row;
            if (uint(id) >= whole) report(instruction);
            else if (uint(row) < table_rows && (row & (owners - 1)) == owner) atomicOr(marks[i >> 5], 1u << (i & 31));
        }
        barrier();
        for (int word = 0; word < WORDS && column < width; word++) {
            for (uint left = marks[word]; left != 0; left &= left - 1) {
                int i = 32 * word + findLSB(left), row = round_rows[i];
                float value = rows((first + i) * width + column);
                if (row != held) {
                    if (held >= 0) set_table(held * width + column, sum);
                    held = row;
                    sum = table(row * width + column);
                }
                sum += value;
            }
        }
        barrier();
    }
    if (held >= 0) set_table(held * width + column, sum);
}
