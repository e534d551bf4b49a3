/* A matrix [rows, columns] in bf16 or int8, as graph/quantization.py lays it out. Any bits are valid. */
#pragma once

#include "kernel.h"

enum { PANEL = 16, BLOCK = 64, BLOCK_WORDS = BLOCK / 4, ZERO_CODE = 128, MOST_CODE = 127 };
enum { PANEL_VECTORS = PANEL / LANES };

typedef struct {
    const uint32_t *codes; /* [panels, words, PANEL] */
    const float *scales;   /* [panels, blocks, PANEL]; NULL in bf16 */
    int64_t rows, columns, panels, words, blocks;
} packed;

/* From its parts, which start at `codes`. ints: whether it is in int8, rows, columns. */
static inline packed packed_of(const call *c, const uz_tensor *codes) {
    const int64_t *ints = c->op->ints;
    return (packed){codes->data,     ints[0] ? codes[1].data : NULL, ints[1], ints[2], codes->shape[0],
                    codes->shape[1], ceil_div(ints[2], BLOCK)};
}

INLINE const uint32_t *words_at(const packed *m, int64_t row, int64_t word) {
    return m->codes + (row / PANEL * m->words + word) * PANEL + row % PANEL;
}

INLINE const float *scales_at(const packed *m, int64_t row, int64_t block) {
    return m->scales + (row / PANEL * m->blocks + block) * PANEL + row % PANEL;
}

/* Where the `v`th vector of rows lies from a panel's first, in a part that has `length` entries for a row. */
INLINE int64_t vector_offset(int v, int64_t length) {
    return v / PANEL_VECTORS * length * PANEL + v % PANEL_VECTORS * LANES;
}

INLINE uvec load_words(const uint32_t *p) { return (uvec)load((const float *)p); }

/* Column `i` of each word, before any scale. */
INLINE vec column_of(bool int8, uvec words, int i) {
    if (int8) return to_real((ivec)((words ^ 0x80808080) << (24 - 8 * i)) >> 24);
    return (vec)(i ? words & 0xffff0000 : words << 16);
}

/* For reading all the panels once: a range for each thread keeps its reads long. */
static inline int64_t stream_grain(const call *c, const packed *m) {
    return max64(m->panels / pool_threads(c->pool), ceil_div(TASK_ELEMENTS, m->words * PANEL));
}
