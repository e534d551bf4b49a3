/* Products of quantized weights with activations that are rounded to 8 bits too. graph/ops/quantized.py defines the rounding.

   A group's products are summed exactly, and then the groups in order, so a token's result is the same in any tile.
   A few tokens go at the speed of memory, in streamed tiles. More go at that of arithmetic, in wide ones. */
#include "dots.h"
#include "functions.h"
#include "packed.h"

typedef int8_t bytes __attribute__((vector_size(LANES)));

/* The low byte of each lane. On x86, gcc would move them one at a time. */
INLINE bytes low_bytes(ivec x) {
#if LANES == 16
    return (bytes)_mm512_cvtepi32_epi8((__m512i)x);
#elif LANES == 8
    __m256i halves = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    __m128i joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
    return (bytes)_mm_cvtsi128_si64(joined);
#else
    return __builtin_convertvector(x, bytes);
#endif
}

/* The vector at column k of a token, which zeros fill. */
INLINE vec load_filled(const float *x, int64_t k, int64_t width) {
    return k < width ? load_upto(x + k, width - k) : splat(0);
}

/* What a block's largest code must reach. `width` columns are left from its start. */
INLINE float reach_of(const float *block, int64_t width) {
    ivec reach = (ivec)splat(1e-30f); /* as integers, among which a NaN is the largest */
    UNROLL for (int k = 0; k < BLOCK; k += LANES) {
        vec x = load_filled(block, k, width);
        reach = imax(reach, imax((ivec)vabs(x), (ivec)vabs(x + SHUFFLE(x, x, ACROSS_1))));
    }
    if (LANES > 8) reach = imax(reach, SHUFFLE(reach, reach, ACROSS_8));
    if (LANES > 4) reach = imax(reach, SHUFFLE(reach, reach, ACROSS_4));
    reach = imax(reach, SHUFFLE(reach, reach, ACROSS_2));
    return ((vec)imax(reach, SHUFFLE(reach, reach, ACROSS_1)))[0];
}

INLINE int32_t sum_of_codes(const int8_t *codes) {
    _Static_assert(SUMMED == 16, "they make one small vector");
#if defined(__x86_64__)
    __m128i halves = _mm_sad_epu8(_mm_loadu_si128((const __m128i *)codes) ^ _mm_set1_epi8(-128), _mm_setzero_si128());
    return _mm_cvtsi128_si32(halves + _mm_unpackhi_epi64(halves, halves)) - 128 * SUMMED;
#else
    int32_t sum = 0;
    for (int i = 0; i < SUMMED; i++) sum += codes[i];
    return sum;
#endif
}

INLINE void round_block(const float *block, int64_t width, float reach, int8_t *codes) {
    UNROLL for (int k = 0; k < BLOCK; k += LANES) {
        bytes low = low_bytes((ivec)(load_filled(block, k, width) * (MOST_CODE / reach) + ROUNDER));
        memcpy(codes + k, &low, LANES);
    }
}

/* An item is a token. In three passes, each block's chain of steps is short enough to overlap with the next one's. */
static void quantize_rows(void *context, int64_t begin, int64_t end, float *scratch) {
    const uz_tensor *t = ((const call *)context)->t;
    const int64_t width = t[0].shape[1];
    for (int64_t token = begin; token < end; token++) {
        const float *x = row(&t[0], token);
        float *steps = row(&t[2], token);
        int8_t *codes = (int8_t *)row(&t[1], token);
        int32_t *sums = (int32_t *)row(&t[3], token);
        for (int64_t k = 0; k < width; k += BLOCK)
            steps[k / BLOCK] = k + BLOCK <= width ? reach_of(x + k, BLOCK) : reach_of(x + k, width - k);
        for (int64_t k = 0; k < width; k += BLOCK) {
            float reach = steps[k / BLOCK];
            if (k + BLOCK <= width) round_block(x + k, BLOCK, reach, codes + k);
            else round_block(x + k, width - k, reach, codes + k);
            steps[k / BLOCK] = reach / MOST_CODE;
        }
        for (int64_t k = 0; k < width; k += BLOCK)
            UNROLL for (int32_t i = 0, total = 0; i < BLOCK; i += SUMMED) *sums++ = total += sum_of_codes(codes + k + i);
    }
}

/* x [tokens, width]; codes, steps, sums. */
void quantize(call *c) { for_each(c, c->t[0].shape[0], c->t[0].shape[1], quantize_rows); }

enum { TILE_PANELS = ROUNDED_VECTORS / PANEL_VECTORS, TILE_WIDTH = TILE_PANELS * PANEL };

typedef struct {
    packed w;
    const uz_tensor *codes, *steps, *sums, *y; /* a row of each for a token */
    int64_t tokens, token_parts;
} product;

/* Some columns of a wide tile's rows, unpacked once for many tokens. */
typedef struct {
    uvec quads[ROUNDED_DEPTH / 4][ROUNDED_VECTORS];
    vec steps[ROUNDED_DEPTH / SUMMED][ROUNDED_VECTORS], minima[ROUNDED_DEPTH / SUMMED][ROUNDED_VECTORS];
} unpacked;

/* A wide tile's weights are `ready`. A streamed tile's are a block of each panel, where it lies. */
typedef struct {
    const unpacked *ready;
    const uint32_t *codes[TILE_PANELS], *scales[TILE_PANELS];
} weights;

#define EACH_TOKEN UNROLL for (int t = 0; t < tokens; t++)
#define EACH_VECTOR UNROLL for (int v = 0; v < ROUNDED_VECTORS; v++)
#define VECTOR(part) (part[v / PANEL_VECTORS] + v % PANEL_VECTORS * LANES)

/* Adds a span of columns to the totals. It starts at `column` in the tokens, and `within` the weights.
   The first four arguments are constants at each use. */
INLINE void add_span(format f, bool fused, bool wide, int tokens, const product *p, int64_t token, size_t column,
                     const weights *w, size_t within, vec totals[restrict][ROUNDED_VECTORS]) {
    const int quads = f->group / 4, bias = bias_of(f);
    const bool in_halves = sums_in_halves(f, fused);
    UNROLL for (int g = 0; g < span_of(f) / f->group; g++, column += f->group) {
        size_t group = within / f->group + g;
        const uint32_t *x[ROUNDED_TOKENS];
        int32_t x_sum[ROUNDED_TOKENS];
        ivec sums[ROUNDED_TOKENS][ROUNDED_VECTORS];
        EACH_TOKEN {
            const int32_t *running = (const int32_t *)row(p->sums, token + t) + column / SUMMED;
            x_sum[t] = running[f->group / SUMMED - 1] - (f->group < BLOCK && column % BLOCK ? running[-1] : 0);
            x[t] = (const uint32_t *)row(p->codes, token + t) + column / 4;
            __asm__("" : "+r"(x[t])); /* or the compiler works out each word's address anew */
            EACH_VECTOR sums[t][v] = (ivec){0} - (in_halves ? 0 : bias * x_sum[t]);
        }
        UNROLL for (int q = 0; q < quads; q++) {
            uvec right[ROUNDED_VECTORS];
            EACH_VECTOR right[v] = wide ? w->ready->quads[within / 4 + g * quads + q][v]
                                        : quad_of(f, VECTOR(w->codes), within / RUN, g * quads + q, bias);
            EACH_TOKEN EACH_VECTOR sums[t][v] = in_halves ? add_half_dots(sums[t][v], right[v], x[t], q)
                                                          : add_dots(fused, sums[t][v], right[v], x[t], q);
        }
        EACH_TOKEN {
            float x_step = row(p->steps, token + t)[column / BLOCK];
            EACH_VECTOR {
                vec step = wide ? w->ready->steps[group][v] : step_of(f, VECTOR(w->scales), group, false);
                ivec sum = in_halves ? widened(sums[t][v]) - bias * x_sum[t] : sums[t][v];
                vec total = totals[t][v] + to_real(sum) * (step * x_step);
                if (f->has_minimum) {
                    vec minimum = wide ? w->ready->minima[group][v] : step_of(f, VECTOR(w->scales), group, true);
                    total += minimum * (x_sum[t] * x_step);
                }
                totals[t][v] = total;
            }
        }
    }
}

/* A few tokens, for which each weight is unpacked in a register. */
INLINE void streamed_tile(format f, bool fused, int tokens, const product *p, int64_t token, const int64_t *panels) {
    const size_t columns = p->w.columns;
    vec totals[ROUNDED_TOKENS][ROUNDED_VECTORS];
    weights w;
    EACH_TOKEN EACH_VECTOR totals[t][v] = splat(0);
    UNROLL for (int i = 0; i < TILE_PANELS; i++)
        w.codes[i] = codes_at(f, &p->w, panels[i] * PANEL, 0), w.scales[i] = scales_at(f, &p->w, panels[i] * PANEL, 0);
    for (size_t start = 0; start < columns; start += f->block) {
        size_t length = f->block == span_of(f) ? (size_t)f->block : (size_t)min64(f->block, columns - start);
        ROLLED for (size_t within = 0; within < length; within += span_of(f)) {
            UNROLL for (int i = 0; i < TILE_PANELS; i++)
                fetch_span(f, w.codes[i], w.scales[i], within, CODES_AHEAD / TILE_PANELS, SCALES_AHEAD);
            add_span(f, fused, false, tokens, p, token, start + within, &w, within, totals);
        }
        UNROLL for (int i = 0; i < TILE_PANELS; i++)
            w.codes[i] += code_words(f) * PANEL, w.scales[i] += scale_words(f) * PANEL;
    }
    float results[ROUNDED_TOKENS * TILE_WIDTH];
    EACH_TOKEN EACH_VECTOR store(results + t * TILE_WIDTH + v * LANES, totals[t][v]);
    UNROLL for (int i = 0; i < TILE_PANELS; i++)
        write_panel(p->y, token, tokens, panels[i], results + i * PANEL, TILE_WIDTH);
}

/* An item is a panel. They follow one another in memory, and a core draws more from two long streams than from one.
   Where a tile's panels run out, it takes its first again. */
INLINE void streamed_panels(format f, bool fused, const product *p, int64_t begin, int64_t end) {
    for (int64_t apart = ceil_div(end - begin, TILE_PANELS), panel = begin; panel < begin + apart; panel++) {
        int64_t panels[TILE_PANELS], token = 0;
        for (int i = 0; i < TILE_PANELS; i++) panels[i] = panel + i * apart < end ? panel + i * apart : panel;
#define TILES(count)                                                                                                   \
    for (; token + count <= p->tokens; token += count) streamed_tile(f, fused, count, p, token, panels)
        if (ROUNDED_TOKENS >= 4) TILES(4);
        TILES(2);
        TILES(1);
#undef TILES
    }
}

/* The columns [start, start + depth) of a wide tile. Where the panels run out, it takes the last again. */
INLINE void unpack_bytes(format f, const packed *m, int64_t panel, size_t start, size_t depth, unpacked *to) {
    for (int v = 0; v < ROUNDED_VECTORS; v++) {
        size_t row = min64(panel + v / PANEL_VECTORS, m->panels - 1) * PANEL + v % PANEL_VECTORS * LANES;
        for (size_t k = 0; k < depth; k += span_of(f)) {
            size_t block = (start + k) / f->block, within = k % f->block;
            const uint32_t *codes = codes_at(f, m, row, block), *scales = scales_at(f, m, row, block);
            fetch_span(f, codes, scales, within, ROUNDED_DEPTH * code_bits(f) * PANEL / 8, SCALES_AHEAD);
            UNROLL for (int q = 0; q < span_of(f) / 4; q++)
                to->quads[k / 4 + q][v] = quad_of(f, codes, within / RUN, q, bias_of(f));
            UNROLL for (int g = 0; g < span_of(f) / f->group; g++) {
                to->steps[k / f->group + g][v] = step_of(f, scales, within / f->group + g, false);
                if (f->has_minimum) to->minima[k / f->group + g][v] = step_of(f, scales, within / f->group + g, true);
            }
        }
    }
}

/* Adds the columns that are `ready` to what some tokens have `kept` from those before. The last go on to the result. */
INLINE void wide_tile(format f, bool fused, int tokens, const product *p, int64_t token, int64_t panel, int64_t start,
                      const unpacked *ready, float *kept) {
    const size_t depth = min64(ROUNDED_DEPTH, p->w.columns - start);
    vec totals[ROUNDED_TOKENS][ROUNDED_VECTORS];
    EACH_TOKEN EACH_VECTOR totals[t][v] = start ? load(kept + t * TILE_WIDTH + v * LANES) : splat(0);
    ROLLED for (size_t k = 0; k < depth; k += span_of(f))
        add_span(f, fused, true, tokens, p, token, start + k, &(weights){.ready = ready}, k, totals);
    EACH_TOKEN EACH_VECTOR store(kept + t * TILE_WIDTH + v * LANES, totals[t][v]);
    if (start + ROUNDED_DEPTH < p->w.columns) return;
    for (int64_t i = 0; i < TILE_PANELS && panel + i < p->w.panels; i++)
        write_panel(p->y, token, tokens, panel + i, kept + i * PANEL, TILE_WIDTH);
}

/* An item is a tile's width of rows, for one part of the tokens. That part stays in cache from one item to the next. */
INLINE void wide_tiles(format f, bool fused, const product *p, int64_t begin, int64_t end, float *scratch) {
    _Static_assert(sizeof(unpacked) / 4 + (ROUNDED_PART + 2 * ROUNDED_TOKENS) * TILE_WIDTH <= SCRATCH_FLOATS, "they fit");
    unpacked *ready = (unpacked *)scratch;
    float *kept = (float *)(ready + 1);
    for (int64_t across = ceil_div(p->w.panels, TILE_PANELS), item = begin; item < end; item++) {
        int64_t first = cut(p->tokens, ROUNDED_TOKENS, item / across, p->token_parts), panel = item % across * TILE_PANELS;
        int64_t last = cut(p->tokens, ROUNDED_TOKENS, item / across + 1, p->token_parts);
        for (int64_t start = 0; start < p->w.columns; start += ROUNDED_DEPTH) {
            int64_t token = first;
            unpack_bytes(f, &p->w, panel, start, min64(ROUNDED_DEPTH, p->w.columns - start), ready);
#define TILES(count)                                                                                                   \
    for (; token + count <= last; token += count)                                                                      \
        wide_tile(f, fused, count, p, token, panel, start, ready, kept + (token - first) * TILE_WIDTH)
            TILES(ROUNDED_TOKENS);
            if (ROUNDED_TOKENS > 2) TILES(2);
            TILES(1);
        }
    }
}

#define COMPILED_AS(form, name, fused)                                                                                 \
    static void streamed_##name##_##form(void *context, int64_t begin, int64_t end, float *scratch) {                  \
        const product p = *(product *)context;                                                                         \
        if (FUSED_BUILT >= fused) streamed_panels(FORMAT(form), fused, &p, begin, end);                                \
    }                                                                                                                  \
    static void wide_##name##_##form(void *context, int64_t begin, int64_t end, float *scratch) {                      \
        const product p = *(product *)context;                                                                         \
        if (FUSED_BUILT >= fused) wide_tiles(FORMAT(form), fused, &p, begin, end, scratch);                            \
    }
#define COMPILED(form, ...) COMPILED_AS(form, plain, false) COMPILED_AS(form, fused, true)
#define LISTED(form, ...)                                                                                              \
    [FORM_##form] = {{streamed_plain_##form, streamed_fused_##form}, {wide_plain_##form, wide_fused_##form}},
EACH_BLOCK_FORMAT(COMPILED)
static const struct {
    range_body *streamed[2], *wide[2]; /* by whether the CPU can fuse */
} ROUTINES[FORMS] = {EACH_BLOCK_FORMAT(LISTED)};

/* The three outputs of quantize, the two parts; y. */
void rounded_matmul(call *c) {
    const uz_tensor *t = c->t;
    product p = {packed_of(c, &t[3]), &t[0], &t[1], &t[2], &t[5], t[0].shape[0], 1};
    int64_t depth = round_up(p.w.columns, BLOCK), threads = pool_threads(c->pool);
    if (p.tokens == 0) return;
    if (p.tokens <= STREAMED_TOKENS) {
        parallel_for(c->pool, p.w.panels, stream_grain(c, &p.w), ROUTINES[p.w.form].streamed[can_fuse()], &p);
        return;
    }
    /* Where there are tokens enough, threads split them, as the kernels before and after do. */
    p.token_parts = max64(ceil_div(p.tokens * depth, ROUNDED_BYTES), ceil_div(p.tokens, ROUNDED_PART));
    if (p.tokens >= threads * ROUNDED_SHARE) p.token_parts = round_up(p.token_parts, threads);
    int64_t work = ceil_div(p.tokens, p.token_parts) * depth * TILE_WIDTH;
    int64_t items = p.token_parts * ceil_div(p.w.panels, TILE_PANELS);
    parallel_for(c->pool, items, ceil_div(TASK_MULTIPLIES, work), ROUTINES[p.w.form].wide[can_fuse()], &p);
}
