/* Products of int8 weights with activations that are rounded to 8 bits too. graph/ops/quantized.py defines the rounding.

   A block's products are summed exactly, and then the blocks in order, so a token's result is the same in any tile. */
#include "functions.h"
#include "packed.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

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
            UNROLL for (int i = 0; i < BLOCK / LANES; i++) {
                vec rounded = x[i] * factor + ROUNDER;
                bytes codes = low_bytes((ivec)rounded);
                memcpy((int8_t *)row(&t[1], token) + block * BLOCK + i * LANES, &codes, LANES);
                total += rounded - ROUNDER;
            }
            row(&t[2], token)[block] = most / MOST_CODE;
            ((int32_t *)row(&t[3], token))[block] = most < INFINITY ? -ZERO_CODE * (int32_t)lane_sum(total) : 0;
        }
}

/* x [tokens, width]; codes, steps, offsets. */
void quantize(call *c) { for_each(c, c->t[0].shape[0], c->t[0].shape[1], quantize_rows); }

/* `add_dots` adds to each lane the four products of its word of weights with the token's word `x`.
   With `fused` it is one instruction, which only some CPUs have. That is written as assembly, since an intrinsic would
   let the compiler use its extension anywhere. */
#if defined(__aarch64__)
enum { UNSIGNED_WEIGHTS = false };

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
    int8x16_t a = (int8x16_t)(weights ^ 0x80808080), b = (int8x16_t)x;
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

typedef struct {
    packed w;
    const uint32_t *codes;  /* [tokens, words] */
    const float *steps;     /* [tokens, blocks] */
    const int32_t *offsets; /* [tokens, blocks] */
    float *y;               /* [tokens, rows] */
    int64_t tokens, token_parts;
    bool fused;
} product;

enum { TILE_PANELS = ROUNDED_VECTORS / PANEL_VECTORS };

/* The first four arguments are constants at each use. `ahead` is how far on in the weights to prefetch, if at all.
   The tile takes every `apart`th panel. */
INLINE void tile(bool fused, int tokens, int vectors, int ahead, const product *p, int64_t token, int64_t panel,
                 int64_t apart) {
    const packed *w = &p->w;
    int64_t words = w->words, blocks = w->blocks, first_row = panel * PANEL;
    const uint32_t *weights = words_at(w, first_row, 0), *codes = p->codes + token * words;
    const float *scales = scales_at(w, first_row, 0), *steps = p->steps + token * blocks;
    const int32_t *offsets = p->offsets + token * blocks;
    vec totals[ROUNDED_TOKENS][ROUNDED_VECTORS]; /* in memory, if the sums take all the registers */
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int v = 0; v < vectors; v++) totals[t][v] = splat(0);

    for (int64_t block = 0; block < blocks; block++, scales += PANEL) {
        ivec sums[ROUNDED_TOKENS][ROUNDED_VECTORS];
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int v = 0; v < vectors; v++)
                sums[t][v] = (ivec){0} + (UNSIGNED_WEIGHTS ? offsets[t * blocks + block] : 0);
        UNROLL for (int v = 0; ahead && v < vectors; v += PANEL_VECTORS)
            fetch_ahead(scales + vector_offset(v, blocks * apart), ahead / 4);
        for (int word = 0; word < BLOCK_WORDS; word++, weights += PANEL, codes++) {
            uvec right[ROUNDED_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) {
                if (ahead && v % PANEL_VECTORS == 0) fetch_ahead(weights + vector_offset(v, words * apart), ahead);
                right[v] = load_words(weights + vector_offset(v, words * apart));
            }
            UNROLL for (int t = 0; t < tokens; t++) {
                uvec left = (uvec){0} + codes[t * words];
                UNROLL for (int v = 0; v < vectors; v++) sums[t][v] = add_dots(fused, sums[t][v], right[v], left);
            }
        }
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int v = 0; v < vectors; v++) {
                vec worth = load(scales + vector_offset(v, blocks * apart)) * steps[t * blocks + block];
                totals[t][v] += to_real(sums[t][v]) * worth;
            }
    }

    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int v = 0; v < vectors; v++) {
            int64_t j = first_row + vector_offset(v, apart);
            if (j < w->rows) store_upto(p->y + (token + t) * w->rows + j, w->rows - j, totals[t][v]);
        }
}

/* For the tokens [first, last). Panels follow one another in memory, so each of the tile's is a stream of weights. */
INLINE void streaming_tiles(bool fused, int vectors, const product *p, int64_t first, int64_t last, int64_t panel,
                            int64_t apart) {
#define STREAM(count) tile(fused, count, vectors, STREAM_AHEAD, p, first, panel, apart), first += count
    while (last - first >= ROUNDED_TOKENS) STREAM(ROUNDED_TOKENS);
    if (ROUNDED_TOKENS > 4 && last - first >= 4) STREAM(4);
    if (ROUNDED_TOKENS > 2 && last - first >= 2) STREAM(2);
    if (last - first) STREAM(1);
}

static void narrow(const product *p, int64_t first, int64_t last, int64_t panel) {
    if (p->fused) streaming_tiles(true, PANEL_VECTORS, p, first, last, panel, 1);
    else streaming_tiles(false, PANEL_VECTORS, p, first, last, panel, 1);
}

/* A core draws more from memory in several long streams than in one. */
static void streamed_panels(void *context, int64_t begin, int64_t end, float *scratch) {
    const product *p = context;
    int64_t apart = TILE_PANELS > 1 ? (end - begin) / TILE_PANELS : 0;
    for (int64_t panel = begin; panel < begin + apart; panel++)
        if (p->fused) streaming_tiles(true, ROUNDED_VECTORS, p, 0, p->tokens, panel, apart);
        else streaming_tiles(false, ROUNDED_VECTORS, p, 0, p->tokens, panel, apart);
    for (int64_t panel = begin + apart * TILE_PANELS; panel < end; panel++) narrow(p, 0, p->tokens, panel);
}

/* An item is a tile's width of rows, for one part of the tokens. That part stays in L2 from one item to the next. */
static void wide_tiles(void *context, int64_t begin, int64_t end, float *scratch) {
    const product *p = context;
    int64_t across = ceil_div(p->w.panels, TILE_PANELS);
    for (int64_t item = begin; item < end; item++) {
        int64_t part = item / across, panel = item % across * TILE_PANELS;
        int64_t panels = min64(TILE_PANELS, p->w.panels - panel);
        int64_t token = cut(p->tokens, ROUNDED_TOKENS, part, p->token_parts);
        int64_t last = cut(p->tokens, ROUNDED_TOKENS, part + 1, p->token_parts);
        for (; panels == TILE_PANELS && token + ROUNDED_TOKENS <= last; token += ROUNDED_TOKENS) {
            if (p->fused) tile(true, ROUNDED_TOKENS, ROUNDED_VECTORS, 0, p, token, panel, 1);
            else tile(false, ROUNDED_TOKENS, ROUNDED_VECTORS, 0, p, token, panel, 1);
        }
        for (int64_t i = 0; i < panels; i++) narrow(p, token, last, panel + i);
    }
}

/* The three outputs of quantize, the two parts; y. */
void rounded_matmul(call *c) {
    const uz_tensor *t = c->t;
    product p = {packed_of(c, &t[3]), t[0].data, t[1].data, t[2].data, t[5].data, t[0].shape[0], 1, can_fuse()};
    int64_t depth = p.w.blocks * BLOCK, threads = pool_threads(c->pool);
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
