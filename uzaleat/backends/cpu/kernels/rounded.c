/* Products of quantized weights with activations that are rounded to 8 bits too. graph/ops/quantized.py defines the rounding.

   A group's products are summed exactly, and then the groups in order, so a token's result is the same in any tile. */
#include "functions.h"
#include "packed.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

enum { MOST_CODE = 127, SUMMED = 16, BLOCK_SUMS = BLOCK / SUMMED };

typedef int8_t bytes __attribute__((vector_size(LANES)));

/* The low byte of each lane. For AVX2, gcc would move them one at a time. */
INLINE bytes low_bytes(ivec x) {
#if LANES == 8
    __m256i halves = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    __m128i joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
    return (bytes)_mm_cvtsi128_si64(joined);
#else
    return __builtin_convertvector(x, bytes);
#endif
}

/* An item is a token. */
static void quantize_rows(void *context, int64_t begin, int64_t end, float *scratch) {
    const uz_tensor *t = ((const call *)context)->t;
    int64_t width = t[0].shape[1];
    for (int64_t token = begin; token < end; token++)
        for (int64_t block = 0; block * BLOCK < width; block++) {
            vec x[BLOCK / LANES], reach = splat(1e-30f), poison = splat(0), total = splat(0);
            UNROLL for (int i = 0; i < BLOCK / LANES; i++) {
                int64_t k = block * BLOCK + i * LANES;
                x[i] = k < width ? load_upto(row(&t[0], token) + k, width - k) : splat(0);
                reach = vmax(reach, vmax(vabs(x[i]), vabs(x[i] + SHUFFLE(x[i], x[i], ACROSS_1))));
                poison += x[i] * 0; /* vmax may lose a NaN */
            }
            float most = lane_max(reach + poison), factor = MOST_CODE / most;
            int32_t *sums = (int32_t *)row(&t[3], token) + block * BLOCK_SUMS;
            UNROLL for (int i = 0; i < BLOCK / LANES; i++) {
                vec rounded = x[i] * factor + ROUNDER;
                bytes codes = low_bytes((ivec)rounded);
                memcpy((int8_t *)row(&t[1], token) + block * BLOCK + i * LANES, &codes, LANES);
                total += rounded - ROUNDER;
                if ((i + 1) * LANES % SUMMED == 0) *sums++ = most < INFINITY ? (int32_t)lane_sum(total) : 0;
            }
            row(&t[2], token)[block] = most / MOST_CODE;
        }
}

/* x [tokens, width]; codes, steps, sums. */
void quantize(call *c) { for_each(c, c->t[0].shape[0], c->t[0].shape[1], quantize_rows); }

/* `add_dots` adds to each lane the four products of its word of weights with the token's word `x`.
   With `fused` it is one instruction, which only some CPUs have. That is written as assembly, since an intrinsic would
   let the compiler use its extension anywhere. */
#if defined(__aarch64__)
enum { UNSIGNED_WEIGHTS = false, FUSED_BUILT = true };

static bool can_fuse(void) {
#if defined(__ARM_FEATURE_DOTPROD)
    return true;
#elif defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}

INLINE ivec add_dots(bool fused, ivec sums, uvec weights, uvec x) {
    int8x16_t a = (int8x16_t)weights, b = (int8x16_t)x;
    if (!fused) return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#if defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(sums, a, b);
#else
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
#endif
}
#else
enum { UNSIGNED_WEIGHTS = true };

#if LANES == 16
#define VNNI "vpdpbusd"
static bool can_fuse(void) { return __builtin_cpu_supports("avx512vnni"); }
typedef __m512i x86_words;
#elif LANES == 8 && __GNUC__ >= 11
#define VNNI "%{vex%} vpdpbusd"
static bool can_fuse(void) { return __builtin_cpu_supports("avxvnni"); }
typedef __m256i x86_words;
#else
static bool can_fuse(void) { return false; }
typedef long long x86_words __attribute__((vector_size(4 * LANES)));
#endif

#if defined(VNNI)
enum { FUSED_BUILT = true };
#else
enum { FUSED_BUILT = false };
#endif

INLINE ivec add_dots(bool fused, ivec sums, uvec weights, uvec x) {
#if defined(VNNI)
    if (fused) {
        __asm__(VNNI " %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
        return sums;
    }
#endif
#if defined(__x86_64__)
    x86_words a = (x86_words)weights, b = (x86_words)x;
#if LANES > 4
    sums += (ivec)X86(madd_epi16)(X86(maddubs_epi16)(a, b), X86(set1_epi16)(1));
#else
    sums += (ivec)_mm_madd_epi16((x86_words)(weights & 0x00ff00ff), _mm_srai_epi16(_mm_slli_epi16(b, 8), 8));
    sums += (ivec)_mm_madd_epi16(_mm_srli_epi16(a, 8), _mm_srai_epi16(b, 8));
#endif
    __asm__("" : "+v"(sums)); /* or the compiler regroups the additions, and runs out of registers */
#else
    UNROLL for (int i = 0; i < 4; i++) sums += (ivec)(weights >> 8 * i & 255) * ((ivec)(x << (24 - 8 * i)) >> 24);
#endif
    return sums;
}
#endif

/* What is added to each level, to make the bytes that `add_dots` takes at the least cost. */
INLINE int bias_of(format f) {
    if (f->table || code_bits(f) == 8) return UNSIGNED_WEIGHTS ? 128 : 0;
    return f->zero;
}

/* Without a fused instruction, x86 sums pairs of products in 16 bits. A pair is at most 128 times the largest byte, so
   a whole group of narrow codes can be summed there, and widened once. */
#if defined(__x86_64__) && LANES > 4
INLINE bool sums_in_halves(format f, bool fused) { return !fused && !f->table && f->group / 4 << code_bits(f) <= 256; }
INLINE ivec widened(ivec sums) { return (ivec)X86(madd_epi16)((x86_words)sums, X86(set1_epi16)(1)); }
INLINE ivec add_half_dots(ivec sums, uvec weights, uvec x) {
    sums = (ivec)X86(add_epi16)((x86_words)sums, X86(maddubs_epi16)((x86_words)weights, (x86_words)x));
    __asm__("" : "+v"(sums));
    return sums;
}
#else
INLINE bool sums_in_halves(format f, bool fused) { return false; }
INLINE ivec widened(ivec sums) { __builtin_trap(); }
INLINE ivec add_half_dots(ivec sums, uvec weights, uvec x) { __builtin_trap(); }
#endif

enum { TILE_PANELS = ROUNDED_VECTORS / PANEL_VECTORS };

typedef struct product product;
typedef void tiles(const product *p, int64_t first, int64_t last, const int64_t panels[TILE_PANELS]);

struct product {
    packed w;
    const uz_tensor *codes, *steps, *sums, *y; /* a row of each for a token */
    int64_t tokens, token_parts;
    tiles *run;
};

/* The first three arguments are constants at each use. */
INLINE void tile(format f, bool fused, int tokens, const product *p, int64_t token, const int64_t panels[TILE_PANELS]) {
#define EACH_TOKEN UNROLL for (int t = 0; t < tokens; t++)
#define EACH_VECTOR UNROLL for (int v = 0; v < ROUNDED_VECTORS; v++)
#define VECTOR(part) (part[v / PANEL_VECTORS] + v % PANEL_VECTORS * LANES)
    const int span = max64(f->group, RUN), quads = f->group / 4, bias = bias_of(f);
    const bool in_halves = sums_in_halves(f, fused);
    const int64_t columns = p->w.columns;
    const int64_t code_stride = p->codes->strides[0], step_stride = p->steps->strides[0], sum_stride = p->sums->strides[0];
    const uint32_t *x = (const uint32_t *)row(p->codes, token), *codes[TILE_PANELS], *scales[TILE_PANELS];
    const float *x_steps = row(p->steps, token);
    const int32_t *x_sums = (const int32_t *)row(p->sums, token);
    UNROLL for (int i = 0; i < TILE_PANELS; i++)
        codes[i] = codes_at(f, &p->w, panels[i] * PANEL, 0), scales[i] = scales_at(f, &p->w, panels[i] * PANEL, 0);
    vec totals[ROUNDED_TOKENS][ROUNDED_VECTORS]; /* in memory, if the sums take all the registers */
    EACH_TOKEN EACH_VECTOR totals[t][v] = splat(0);

    for (size_t start = 0; start < (size_t)columns; start += f->block) {
        UNROLL for (int i = 0; i < TILE_PANELS; i++)
            UNROLL for (int word = 0; word < scale_words(f); word++)
                fetch_ahead(scales[i] + word * PANEL, STREAM_AHEAD / 2);
        size_t length = f->block == span ? span : min64(f->block, columns - start);
        ROLLED for (size_t within = 0; within < length; within += span) {
            UNROLL for (int i = 0; i < TILE_PANELS; i++)
                UNROLL for (int word = 0; word < span / RUN * code_bits(f); word++)
                    fetch_ahead(codes[i] + (within / RUN * code_bits(f) + word) * PANEL, STREAM_AHEAD);
            UNROLL for (int g = 0; g < span / f->group; g++) {
                size_t column = start + within + g * f->group, group = within / f->group + g;
                int32_t x_sum[ROUNDED_TOKENS];
                ivec sums[ROUNDED_TOKENS][ROUNDED_VECTORS];
                EACH_TOKEN {
                    const int32_t *running = x_sums + t * sum_stride + column / SUMMED;
                    x_sum[t] = running[f->group / SUMMED - 1] - (f->group < BLOCK && column % BLOCK ? running[-1] : 0);
                    EACH_VECTOR sums[t][v] = (ivec){0} - (in_halves ? 0 : bias * x_sum[t]);
                }
#define ADD_QUAD(q)                                                                                                    \
    {                                                                                                                  \
        uvec right[ROUNDED_VECTORS];                                                                                   \
        EACH_VECTOR right[v] = quad_of(f, VECTOR(codes), within / RUN, g * quads + q, bias);                           \
        EACH_TOKEN {                                                                                                   \
            uvec left = (uvec){0} + x[t * code_stride + column / 4 + q];                                               \
            EACH_VECTOR sums[t][v] = in_halves ? add_half_dots(sums[t][v], right[v], left)                             \
                                               : add_dots(fused, sums[t][v], right[v], left);                          \
        }                                                                                                              \
    }
                UNROLL for (int q = 0; q < quads; q++) ADD_QUAD(q)
                EACH_VECTOR {
                    vec step = step_of(f, VECTOR(scales), group, false);
                    vec minimum = f->has_minimum ? step_of(f, VECTOR(scales), group, true) : splat(0);
                    EACH_TOKEN {
                        float x_step = x_steps[t * step_stride + column / BLOCK];
                        ivec sum = in_halves ? widened(sums[t][v]) - bias * x_sum[t] : sums[t][v];
                        totals[t][v] += to_real(sum) * (step * x_step);
                        if (f->has_minimum) totals[t][v] += minimum * (x_sum[t] * x_step);
                    }
                }
            }
        }
        UNROLL for (int i = 0; i < TILE_PANELS; i++)
            codes[i] += code_words(f) * PANEL, scales[i] += scale_words(f) * PANEL;
    }

    float results[ROUNDED_TOKENS][ROUNDED_VECTORS * LANES];
    EACH_TOKEN EACH_VECTOR store(results[t] + v * LANES, totals[t][v]);
    UNROLL for (int i = 0; i < TILE_PANELS; i++)
        write_panel(p->y, token, tokens, panels[i], results[0] + i * PANEL, TILE_PANELS * PANEL);
}

/* Some panels, for the tokens [first, last). */
INLINE void tiles_in(format f, bool fused, const product *p, int64_t first, int64_t last, const int64_t *panels) {
#define TILE(count) tile(f, fused, count, p, first, panels), first += count
    while (last - first >= ROUNDED_TOKENS) TILE(ROUNDED_TOKENS);
    if (ROUNDED_TOKENS > 2)
        while (last - first >= 2) TILE(2);
    if (last - first) TILE(1);
}

#define COMPILED(form, ...)                                                                                            \
    static void plain_##form(const product *p, int64_t first, int64_t last, const int64_t panels[TILE_PANELS]) {       \
        tiles_in(FORMAT(form), false, p, first, last, panels);                                                         \
    }                                                                                                                  \
    static void fused_##form(const product *p, int64_t first, int64_t last, const int64_t panels[TILE_PANELS]) {       \
        if (FUSED_BUILT) tiles_in(FORMAT(form), true, p, first, last, panels);                                         \
    }
#define LISTED(form, ...) [FORM_##form] = {plain_##form, fused_##form},
EACH_BLOCK_FORMAT(COMPILED)
static tiles *const TILES[FORMS][2] = {EACH_BLOCK_FORMAT(LISTED)};

/* A tile takes every `apart`th panel. Where those before `end` run out, it takes its first again. */
static void run_tiles(const product *p, int64_t first, int64_t last, int64_t panel, int64_t apart, int64_t end) {
    int64_t panels[TILE_PANELS];
    for (int i = 0; i < TILE_PANELS; i++) panels[i] = panel + i * apart < end ? panel + i * apart : panel;
    p->run(p, first, last, panels);
}

/* Panels follow one another in memory, and a core draws more from several long streams than from one. */
static void streamed_panels(void *context, int64_t begin, int64_t end, float *scratch) {
    const product *p = context;
    int64_t apart = ceil_div(end - begin, TILE_PANELS);
    for (int64_t panel = begin; panel < begin + apart; panel++) run_tiles(p, 0, p->tokens, panel, apart, end);
}

/* An item is a tile's width of rows, for one part of the tokens. That part stays in L2 from one item to the next. */
static void wide_tiles(void *context, int64_t begin, int64_t end, float *scratch) {
    const product *p = context;
    int64_t across = ceil_div(p->w.panels, TILE_PANELS);
    for (int64_t item = begin; item < end; item++) {
        int64_t first = cut(p->tokens, ROUNDED_TOKENS, item / across, p->token_parts);
        int64_t last = cut(p->tokens, ROUNDED_TOKENS, item / across + 1, p->token_parts);
        run_tiles(p, first, last, item % across * TILE_PANELS, 1, p->w.panels);
    }
}

/* The three outputs of quantize, the two parts; y. */
void rounded_matmul(call *c) {
    const uz_tensor *t = c->t;
    product p = {packed_of(c, &t[3]), &t[0], &t[1], &t[2], &t[5], t[0].shape[0], 1, TILES[c->op->ints[0]][can_fuse()]};
    int64_t depth = round_up(p.w.columns, BLOCK), threads = pool_threads(c->pool);
    if (p.tokens == 0) return;
    if (p.tokens <= STREAMED_TOKENS) {
        parallel_for(c->pool, p.w.panels, stream_grain(c, &p.w), streamed_panels, &p);
        return;
    }
    /* Where there are tokens enough, threads split them, as the kernels before and after do. */
    p.token_parts = ceil_div(p.tokens * depth, ROUNDED_BYTES);
    if (p.tokens >= threads * ROUNDED_SHARE) p.token_parts = round_up(p.token_parts, threads);
    int64_t work = ceil_div(p.tokens, p.token_parts) * depth * TILE_PANELS * PANEL;
    int64_t items = p.token_parts * ceil_div(p.w.panels, TILE_PANELS);
    parallel_for(c->pool, items, ceil_div(TASK_MULTIPLIES, work), wide_tiles, &p);
}
