/* A packed matrix in floating-point arithmetic. It is unpacked a block at a time, or for a few tokens, in registers. */
#include "matmul.h"
#include "packed.h"

/* to[count, LANES]: a vector of rows for each column from `first` on, which starts a word. */
INLINE void unpack_as(bool int8, const packed *m, int64_t row, int64_t first, int64_t count, float *to,
                      int64_t stride) {
    int per_word = int8 ? 4 : 2;
    const uint32_t *from = words_at(m, row, first / per_word);
    const float *scales = int8 ? scales_at(m, row, 0) : NULL;
    for (int64_t k = 0; k < count; k += per_word, from += PANEL) {
        uvec words = load_words(from);
        vec scale = int8 ? load(scales + (first + k) / BLOCK * PANEL) : splat(1);
        UNROLL for (int i = 0; i < per_word; i++)
            if (k + i < count) store(to + (k + i) * stride, column_of(int8, words, i) * scale);
    }
}

static void unpack(const packed *m, int64_t row, int64_t first, int64_t count, float *to, int64_t stride) {
    if (m->scales) unpack_as(true, m, row, first, count, to, stride);
    else unpack_as(false, m, row, first, count, to, stride);
}

/* The depth runs along the matrix's columns. */
static void fill_forward(const void *matrix, int64_t k, int64_t depth, int64_t j, int64_t width, float *to) {
    for (int64_t x = 0; x < width; x += LANES)
        unpack(matrix, j + x, k, depth, to + x / TILE_COLUMNS * TILE_COLUMNS * depth + x % TILE_COLUMNS, TILE_COLUMNS);
}

/* The depth runs along its rows. */
static void fill_transposed(const void *matrix, int64_t k, int64_t depth, int64_t j, int64_t width, float *to) {
    float strip[TILE_COLUMNS * LANES];
    for (int64_t d = 0; d < depth; d += LANES)
        for (int64_t x = 0; x < width; x += TILE_COLUMNS) {
            int64_t columns = min64(TILE_COLUMNS, width - x);
            unpack(matrix, k + d, j + x, columns, strip, LANES);
            transpose(columns, min64(LANES, depth - d), strip, LANES, to + x * depth + d * TILE_COLUMNS, TILE_COLUMNS,
                      true);
        }
}

typedef struct {
    packed w;
    const uz_tensor *x, *y;
} stream;

/* One panel for `tokens`, a constant. Even and odd columns have sums of their own, so as not to wait for each other. */
INLINE void stream_panel(bool int8, int tokens, const stream *s, int64_t token, int64_t panel) {
    const packed *w = &s->w;
    const uint32_t *from = words_at(w, panel * PANEL, 0);
    const float *x = row(s->x, token);
    int per_word = int8 ? 4 : 2, chains = tokens * PANEL_VECTORS > 4 ? 1 : 2;
    vec totals[UNPACKING_TOKENS][PANEL_VECTORS] = {0};
    for (int64_t k = 0, block = 0; block < w->blocks; block++) {
        vec sums[UNPACKING_TOKENS][PANEL_VECTORS][2] = {0};
#define ADD_WORD(wanted)                                                                     \
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++)                                           \
        UNROLL for (int i = 0; i < per_word; i++) {                                          \
            vec column = column_of(int8, load_words(from + v * LANES), i);                   \
            UNROLL for (int t = 0; t < tokens; t++)                                          \
                if (wanted) sums[t][v][i % chains] += column * x[t * w->columns + k + i];    \
        }
        int64_t end = min64(k + BLOCK, w->columns);
        for (; k + per_word <= end; k += per_word, from += PANEL) {
            fetch_ahead(from, STREAM_AHEAD);
            ADD_WORD(true)
        }
        if (k < end) ADD_WORD(k + i < end)
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            vec scale = int8 ? load(scales_at(w, panel * PANEL, block) + v * LANES) : splat(1);
            UNROLL for (int t = 0; t < tokens; t++) totals[t][v] += (sums[t][v][0] + sums[t][v][1]) * scale;
        }
    }
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            int64_t j = panel * PANEL + v * LANES;
            if (j < w->rows) store_upto(row(s->y, token + t) + j, w->rows - j, totals[t][v]);
        }
}

INLINE void stream_tokens(bool int8, const stream *s, int64_t panel) {
    int64_t token = 0, tokens = s->x->shape[0];
    for (; token + UNPACKING_TOKENS <= tokens; token += UNPACKING_TOKENS)
        stream_panel(int8, UNPACKING_TOKENS, s, token, panel);
    if (UNPACKING_TOKENS > 4 && token + 4 <= tokens) stream_panel(int8, 4, s, token, panel), token += 4;
    if (UNPACKING_TOKENS > 2 && token + 2 <= tokens) stream_panel(int8, 2, s, token, panel), token += 2;
    if (token < tokens) stream_panel(int8, 1, s, token, panel);
}

static void streamed_panels(void *context, int64_t begin, int64_t end, float *scratch) {
    const stream *s = context;
    for (int64_t panel = begin; panel < end; panel++) {
        if (s->w.scales) stream_tokens(true, s, panel);
        else stream_tokens(false, s, panel);
    }
}

/* x, the parts; y. With ints[3], x runs along the matrix's rows. ints[4] is the ints[1] of matmul. */
void packed_matmul(call *c) {
    stream s = {packed_of(c, &c->t[1]), &c->t[0], &c->t[c->op->tensor_count - 1]};
    bool transposed = c->op->ints[3];
    if (s.x->shape[0] == 0) return;
    if (s.x->shape[0] <= max64(2 * UNPACKING_TOKENS, STREAMED_ROWS) && !transposed)
        parallel_for(c->pool, s.w.panels, stream_grain(c, &s.w), streamed_panels, &s);
    else
        multiply_filled(c->pool, s.x, transposed ? fill_transposed : fill_forward, &s.w, PANEL, c->op->ints[4], s.y);
}

static void gather_rows(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const int32_t *ids = c->t[0].data;
    packed m = packed_of(c, &c->t[1]);
    for (int64_t i = begin; i < end; i++) {
        const uint32_t *words = words_at(&m, ids[i], 0);
        float *to = row(&c->t[c->op->tensor_count - 1], i);
        for (int64_t k = 0; k < m.columns; k++) {
            if (m.scales) {
                int code = words[k / 4 * PANEL] >> k % 4 * 8 & 255;
                to[k] = (code - ZERO_CODE) * *scales_at(&m, ids[i], k / BLOCK);
            } else {
                uint32_t bits = words[k / 2 * PANEL] >> k % 2 * 16 << 16;
                memcpy(to + k, &bits, sizeof bits);
            }
        }
    }
}

/* ids, the parts; rows. */
void packed_gather(call *c) {
    if (ids_fit(c, &c->t[0], c->op->ints[1])) for_each(c, c->t[0].shape[0], 4 * c->op->ints[2], gather_rows);
}
