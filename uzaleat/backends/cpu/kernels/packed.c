/* A packed matrix in floating-point arithmetic. It is unpacked a block at a time, or for a few tokens, in registers. */
#include "packed.h"

#include "matmul.h"

const uz_format *uz_format_numbered(int number) { return number >= 0 && number < FORMS ? &FORMATS[number] : NULL; }

/* to[count, LANES]: a vector of rows for each column from `first` on, which starts a word. */
INLINE void unpack_floats(format f, const packed *m, int64_t row, int64_t first, int64_t count, float *to,
                          int64_t stride) {
    const uint32_t *from = codes_at(f, m, row, first / 2);
    for (int64_t k = 0; k < count; k += 2, from += PANEL)
        UNROLL for (int i = 0; i < 2; i++)
            if (k + i < count) store(to + (k + i) * stride, float_in(f, load_words(from), i));
}

/* BLOCK columns of a vector of rows. The product of a level and its step is exact, or has no minimum to be added, so
   fusing the two changes no bit. */
typedef struct {
    uvec quads[BLOCK / 4]; /* of signed levels */
    vec steps[BLOCK / MIN_GROUP], minima[BLOCK / MIN_GROUP];
} levels;

/* It prefetches the same place in the next panel, which both orders of filling come to soon. */
INLINE void unpack_levels(format f, const packed *m, size_t row, size_t column, levels *restrict to) {
    const uint32_t *codes = codes_at(f, m, row, column / f->block), *scales = scales_at(f, m, row, column / f->block);
    size_t within = column % f->block / BLOCK * BLOCK;
    UNROLL for (int k = 0; k < BLOCK; k += span_of(f))
        fetch_span(f, codes, scales, within + k, 4 * m->code_stride, 4 * m->scale_stride);
    UNROLL for (int q = 0; q < BLOCK / 4; q++) to->quads[q] = quad_of(f, codes, within / RUN, q, 0);
    UNROLL for (int i = 0; i < BLOCK / MIN_GROUP; i++) {
        unsigned group = within / f->group + i * MIN_GROUP / f->group;
        to->steps[i] = step_of(f, scales, group, false);
        to->minima[i] = f->has_minimum ? step_of(f, scales, group, true) : splat(-0.0f);
    }
}

APART void write_panel(const uz_tensor *y, int64_t token, int tokens, int64_t panel, const float *from, int64_t stride) {
    int64_t count = min64(PANEL, y->shape[1] - panel * PANEL);
    for (int t = 0; t < tokens; t++) copy_floats(row(y, token + t) + panel * PANEL, from + t * stride, count);
}

typedef struct {
    packed w;
    const uz_tensor *x, *y;
} stream;

/* One panel for `tokens`, a constant. Even and odd columns have sums of their own, so as not to wait for each other. */
INLINE void stream_panel(format f, int tokens, const stream *s, int64_t token, int64_t panel) {
    const packed *w = &s->w;
    const float *x = row(s->x, token);
    const int64_t x_stride = s->x->strides[0], columns = w->columns;
    const int at_once = is_float(f) ? 2 : 4, span = is_float(f) ? BLOCK : f->group;
    const int chains = tokens * PANEL_VECTORS > 4 ? 1 : 2;
    vec totals[UNPACKING_TOKENS][PANEL_VECTORS] = {0};
    for (size_t start = 0; start < (size_t)columns; start += span) {
        const uint32_t *codes = codes_at(f, w, panel * PANEL, start / f->block);
        unsigned quad = start % f->block / 4;
        vec sums[UNPACKING_TOKENS][PANEL_VECTORS][2] = {0}, steps[PANEL_VECTORS], minima[PANEL_VECTORS] = {0};
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            steps[v] = splat(1);
            if (is_float(f)) continue;
            const uint32_t *scales = scales_at(f, w, panel * PANEL, start / f->block) + v * LANES;
            steps[v] = step_of(f, scales, start % f->block / f->group, false);
            if (f->has_minimum) minima[v] = step_of(f, scales, start % f->block / f->group, true);
        }
#define ADD_COLUMNS(wanted)                                                                                            \
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {                                                                   \
        uvec words = is_float(f) ? load_words(codes + quad * PANEL + v * LANES)                                        \
                                 : quad_of(f, codes + v * LANES, 0, quad, 0);                                          \
        UNROLL for (int i = 0; i < at_once; i++) {                                                                     \
            vec column = is_float(f) ? float_in(f, words, i) : level_in(words, i);                                     \
            if (f->has_minimum) column = column * steps[v] + minima[v];                                                \
            UNROLL for (int t = 0; t < tokens; t++)                                                                    \
                if (wanted) sums[t][v][i % chains] += column * x[t * x_stride + k + i];                                \
        }                                                                                                              \
    }
        int64_t k = start, end = min64(k + span, columns);
        ROLLED for (; k + at_once <= end; k += at_once, quad++) {
            fetch_near(codes + quad * at_once * code_bits(f) / 32 * PANEL, CODES_AHEAD);
            ADD_COLUMNS(true)
        }
        if (k < end) ADD_COLUMNS(i + 1 < at_once && k + i < end)
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
            UNROLL for (int t = 0; t < tokens; t++)
                totals[t][v] += (sums[t][v][0] + sums[t][v][1]) * (f->has_minimum ? splat(1) : steps[v]);
    }
    float results[UNPACKING_TOKENS][PANEL];
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) store(results[t] + v * LANES, totals[t][v]);
    write_panel(s->y, token, tokens, panel, results[0], PANEL);
}

INLINE void stream_tokens(format f, const stream *s, int64_t panel) {
    int64_t token = 0, tokens = s->x->shape[0];
    for (; token + UNPACKING_TOKENS <= tokens; token += UNPACKING_TOKENS)
        stream_panel(f, UNPACKING_TOKENS, s, token, panel);
    if (UNPACKING_TOKENS > 4 && token + 4 <= tokens) stream_panel(f, 4, s, token, panel), token += 4;
    if (UNPACKING_TOKENS > 2 && token + 2 <= tokens) stream_panel(f, 2, s, token, panel), token += 2;
    if (token < tokens) stream_panel(f, 1, s, token, panel);
}

#define COMPILED(form, ...)                                                                                            \
    static void levels_##form(const packed *m, int64_t row, int64_t column, levels *to) {                              \
        if (!is_float(FORMAT(form))) unpack_levels(FORMAT(form), m, row, column, to);                                  \
    }                                                                                                                  \
    static void stream_##form(void *context, int64_t begin, int64_t end, float *scratch) {                             \
        for (int64_t panel = begin; panel < end; panel++) stream_tokens(FORMAT(form), context, panel);                 \
    }
#define LISTED(form, ...) {levels_##form, stream_##form},
EACH_FORMAT(COMPILED)
static const struct {
    void (*levels)(const packed *m, int64_t row, int64_t column, levels *to);
    range_body *stream;
} ROUTINES[FORMS] = {EACH_FORMAT(LISTED)};

/* As `unpack_floats`, in a format of blocks. `first` starts BLOCK columns. */
static void unpack_blocks(const packed *m, int64_t row, int64_t first, int64_t count, float *to, int64_t stride) {
    levels block;
    for (int64_t k = 0; k < count; k += MIN_GROUP) {
        if (k % BLOCK == 0) ROUTINES[m->form].levels(m, row, first + k, &block);
        const uvec *quads = block.quads + k % BLOCK / 4;
        vec step = block.steps[k % BLOCK / MIN_GROUP], minimum = block.minima[k % BLOCK / MIN_GROUP];
        UNROLL for (int i = 0; i < MIN_GROUP; i++, to += stride)
            if (k + MIN_GROUP <= count || k + i < count) store(to, level_in(quads[i / 4], i % 4) * step + minimum);
    }
}

static void unpack(const packed *m, int64_t row, int64_t first, int64_t count, float *to, int64_t stride) {
    if (m->form == FORM_bf16) unpack_floats(FORMAT(bf16), m, row, first, count, to, stride);
    else if (m->form == FORM_f16) unpack_floats(FORMAT(f16), m, row, first, count, to, stride);
    else unpack_blocks(m, row, first, count, to, stride);
}

/* The depth runs along the matrix's columns. */
static void fill_forward(const void *matrix, int64_t k, int64_t depth, int64_t j, int64_t width, float *to) {
    for (int64_t x = 0; x < width; x += LANES)
        unpack(matrix, j + x, k, depth, to + x / TILE_COLUMNS * TILE_COLUMNS * depth + x % TILE_COLUMNS, TILE_COLUMNS);
}

/* The depth runs along its rows, in a format of floats. */
static void fill_transposed_floats(const void *matrix, int64_t k, int64_t depth, int64_t j, int64_t width, float *to) {
    float strip[TILE_COLUMNS * LANES] __attribute__((aligned(64)));
    for (int64_t d = 0; d < depth; d += LANES)
        for (int64_t x = 0; x < width; x += TILE_COLUMNS) {
            int64_t count = min64(TILE_COLUMNS, width - x);
            unpack(matrix, k + d, j + x, count, strip, LANES);
            transpose(count, min64(LANES, depth - d), strip, LANES, to + x * depth + d * TILE_COLUMNS, TILE_COLUMNS, true);
        }
}

/* Likewise in a format of blocks, whose levels are transposed while four of them still share a word. */
static void fill_transposed_blocks(const void *matrix, int64_t k, int64_t depth, int64_t j, int64_t width, float *to) {
    _Static_assert(BLOCK % TILE_COLUMNS == 0 && MIN_GROUP % LANES == 0, "a tile has one block, and a vector one step");
    const packed *m = matrix;
    levels block;
    float rows[LANES][BLOCK / 4] __attribute__((aligned(64)));
    for (int64_t d = 0; d < depth; d += LANES)
        for (int64_t x = 0; x < width; x += TILE_COLUMNS) {
            size_t within = (j + x) % BLOCK;
            if (x == 0 || within == 0) {
                ROUTINES[m->form].levels(m, k + d, j + x, &block);
                transpose(BLOCK / 4, LANES, (float *)block.quads, LANES, rows[0], BLOCK / 4, false);
            }
            for (int64_t r = 0; r < min64(LANES, depth - d); r++)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                    size_t column = within + v * LANES, group = column / MIN_GROUP;
                    vec values = load_levels((int8_t *)rows[r] + column) * block.steps[group][r] + block.minima[group][r];
                    store(to + x * depth + (d + r) * TILE_COLUMNS + v * LANES, values);
                }
        }
}

/* All of y = x w but x. With ints[3], x runs along the matrix's rows, and only then may it accumulate. */
static product product_with(const call *c, const packed *w) {
    const uz_tensor *y = &c->t[c->op->tensor_count - 1];
    bool transposed = c->op->ints[3];
    return (product){
        .m = y->shape[0],
        .n = y->shape[1],
        .k = transposed ? w->rows : w->columns,
        .c = y->data,
        .c_stride = y->strides[0],
        .accumulate = c->op->accumulate,
        .fill = !transposed ? fill_forward : w->scales ? fill_transposed_blocks : fill_transposed_floats,
        .filled_from = w,
        .depth_unit = w->scales && !transposed ? BLOCK : PANEL,
    };
}

/* x, the parts; y. ints[4] is the ints[1] of matmul. */
void packed_matmul(call *c) {
    stream s = {packed_of(c, &c->t[1]), &c->t[0], &c->t[c->op->tensor_count - 1]};
    product p = product_with(c, &s.w);
    p.a = (left_matrix){s.x->data, s.x->strides[0], 1}, p.half = c->op->ints[4];
    if (p.m == 0) return;
    if (c->op->ints[3] || p.m > max64(2 * UNPACKING_TOKENS, STREAMED_ROWS)) multiply_blocked(c->pool, &p);
    else parallel_for(c->pool, s.w.panels, stream_grain(c, &s.w), ROUTINES[s.w.form].stream, &s);
}

/* The three outputs of quantize, the parts; y. */
void int8_matmul(call *c) {
    packed w = packed_of(c, &c->t[3]);
    product p = product_with(c, &w);
    p.rounded = c->t;
    if (p.m) multiply_blocked(c->pool, &p);
}

static void gather_rows(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const int32_t *ids = c->t[0].data;
    packed m = packed_of(c, &c->t[1]);
    for (int64_t i = begin; i < end; i++) {
        float *to = row(&c->t[c->op->tensor_count - 1], i);
        for (int64_t first = 0, lane = ids[i] % LANES; first < m.columns; first += DEPTH_BLOCK) {
            int64_t count = min64(DEPTH_BLOCK, m.columns - first);
            unpack(&m, ids[i] - lane, first, count, scratch, LANES);
            for (int64_t k = 0; k < count; k++) to[first + k] = scratch[k * LANES + lane];
        }
    }
}

/* ids, the parts; rows. */
void packed_gather(call *c) {
    if (ids_fit(c, &c->t[0], c->op->ints[1])) for_each(c, c->t[0].shape[0], 4 * c->op->ints[2], gather_rows);
}
