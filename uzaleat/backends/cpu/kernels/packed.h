/* A matrix [rows, columns] in fewer bits, as graph/quantization.py lays it out. Any bits are valid. */
#pragma once

#include "formats.h"

/* Activations are rounded in blocks of so many columns, and their codes are summed so many at a time. */
enum { BLOCK = 64, SUMMED = MIN_GROUP, MOST_CODE = 127 };

typedef struct {
    int form;
    const uint32_t *codes;  /* [panels, words, PANEL] */
    const uint32_t *scales; /* likewise; NULL in a format of floats */
    int64_t rows, columns, panels, code_stride, scale_stride;
} packed;

/* From its parts, which start at `codes`. ints: the number of its format, rows, columns. */
static inline packed packed_of(const call *c, const uz_tensor *codes) {
    const int64_t *ints = c->op->ints;
    packed m = {ints[0], codes->data, NULL, ints[1], ints[2], codes->shape[0], codes->strides[0], 0};
    if (!is_float(&FORMATS[m.form])) m.scales = codes[1].data, m.scale_stride = codes[1].strides[0];
    return m;
}

/* The first words of a block of that row, and of the rows after it. */
INLINE const uint32_t *codes_at(format f, const packed *m, size_t row, int64_t block) {
    return m->codes + row / PANEL * m->code_stride + block * code_words(f) * PANEL + row % PANEL;
}

INLINE const uint32_t *scales_at(format f, const packed *m, size_t row, int64_t block) {
    return m->scales + row / PANEL * m->scale_stride + block * scale_words(f) * PANEL + row % PANEL;
}

/* The columns that are unpacked together: whole words, and whole groups. */
INLINE int span_of(format f) { return max64(f->group, RUN); }

/* Asks for a span's words, or rather for those that lie so many bytes after. It starts `within` its block. */
INLINE void fetch_span(format f, const uint32_t *codes, const uint32_t *scales, size_t within, int64_t codes_ahead,
                       int64_t scales_ahead) {
    UNROLL for (int word = 0; word < span_of(f) / RUN * code_bits(f); word++)
        fetch_near(codes + (within / RUN * code_bits(f) + word) * PANEL, codes_ahead);
    fetch_near(scales + within * scale_words(f) / f->block * PANEL, scales_ahead);
}

/* For reading all the panels once: a range for each thread keeps its reads long. */
static inline int64_t stream_grain(const call *c, const packed *m) {
    return max64(m->panels / pool_threads(c->pool), ceil_div(TASK_ELEMENTS, max64(m->code_stride, 1)));
}

/* A panel's results, from[tokens, PANEL], into the rows of y from `token` on. */
void write_panel(const uz_tensor *y, int64_t token, int tokens, int64_t panel, const float *from, int64_t stride);
