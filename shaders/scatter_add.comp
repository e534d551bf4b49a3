// rows [count, width] and ids [count]. table [table_rows, width]: the part of the whole table from `first_row` on, to
// which each row is added at its id.
//
// There are no float atomics, and sums must repeat to the bit. So a workgroup owns some columns of every `owners`-th row
// of the table. It marks its own among the ids, a round of them at a time, and adds their rows in order.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "runs.glsl"

READS_QUADS(0, rows)
READS(1, int, ids)
WRITES_QUADS(2, table)
REPORTS(3)

ARGUMENTS {
    ivec4 id_length, whole_table_length;
    int width, first_row, table_rows, instruction, owners; // the last is a power of two
};

const int WORDS = 32, ROUND = 32 * WORDS;
const int AHEAD = 4; // rows that a thread asks for before it waits for any
shared uint marks[WORDS + 1]; // and last, a mark for each word that has any

uint words_left, marks_left;
int word;

// The next marked place in the round, or -1.
int next_marked() {
    if (marks_left == 0 && words_left != 0) {
        word = findLSB(words_left);
        words_left &= words_left - 1;
        marks_left = marks[word];
    }
    int place = marks_left == 0 ? -1 : 32 * word + findLSB(marks_left);
    marks_left &= marks_left - 1;
    return place;
}

void main() {
    int owner = GROUP % owners, column = (GROUP / owners * THREADS + THREAD) * RUN;
    int count = live(id_length), whole = live(whole_table_length);
    int held = -1; // the table's row that `sum` belongs to: a run of one id costs one write
    vec4 sum = vec4(0);
    for (int first = 0; first < count; first += ROUND) {
        if (THREAD <= WORDS) marks[THREAD] = 0;
        int own_ids[ROUND / THREADS];
        [[unroll]] for (int n = 0; n < ROUND / THREADS; n++)
            own_ids[n] = ids(min(first + n * THREADS + THREAD, count - 1));
        barrier();
        [[unroll]] for (int n = 0; n < ROUND / THREADS; n++) {
            int i = n * THREADS + THREAD, row = own_ids[n] - first_row;
            if (uint(own_ids[n]) >= whole) {
                report(instruction);
            } else if (first + i < count && uint(row) < table_rows && (row & (owners - 1)) == owner) {
                atomicOr(marks[i >> 5], 1u << (i & 31));
                atomicOr(marks[WORDS], 1u << (i >> 5));
            }
        }
        barrier();
        words_left = column < width ? marks[WORDS] : 0;
        for (marks_left = 0; (words_left | marks_left) != 0;) {
            int places[AHEAD], targets[AHEAD];
            vec4 values[AHEAD];
            [[unroll]] for (int n = 0; n < AHEAD; n++) {
                places[n] = next_marked();
                int i = first + max(places[n], places[0]);
                targets[n] = ids(i) - first_row;
                values[n] = LOAD(rows, i * width + column);
            }
            [[unroll]] for (int n = 0; n < AHEAD; n++) {
                if (targets[n] != held && places[n] >= 0) {
                    if (held >= 0) { STORE(table, held * width + column, sum); }
                    held = targets[n];
                    sum = LOAD(table, held * width + column);
                }
                if (places[n] >= 0) sum += values[n];
            }
        }
        barrier();
    }
    if (held >= 0) { STORE(table, held * width + column, sum); }
}
