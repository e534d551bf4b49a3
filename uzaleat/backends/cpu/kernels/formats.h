/* The table of graph/formats.py, and how a vector of rows is read in any of its formats.

   Each kernel is written once, for a `format`, and compiled for every row, so that all tests of the format fold away. */
#pragma once

#include "kernel.h"

/* In the order of FORMATS, with the fields of uz_format. A test holds the two tables together. */
#define EACH_FLOAT_FORMAT(X)                                                                                           \
    X(bf16, .low_bits = 16, .group = 2, .block = 2)                                                                    \
    X(f16, .low_bits = 16, .group = 2, .block = 2)
#define EACH_BLOCK_FORMAT(X)                                                                                           \
    X(int8, .low_bits = 8, .zero = 128, .group = 64, .block = 64, .scale_bits = 32)                                    \
    X(q8_0, .low_bits = 8, .zero = 128, PLAIN)                                                                         \
    X(q5_1, .low_bits = 4, .high_bits = 1, .has_minimum = true, PLAIN)                                                 \
    X(q5_0, .low_bits = 4, .high_bits = 1, .zero = 16, PLAIN)                                                          \
    X(q4_1, .low_bits = 4, .has_minimum = true, PLAIN)                                                                 \
    X(q4_0, .low_bits = 4, .zero = 8, PLAIN)                                                                           \
    X(iq4_nl, .low_bits = 4, .table = NON_LINEAR, PLAIN)                                                               \
    X(q6_k, .low_bits = 4, .high_bits = 2, .zero = 32, .factor_zero = 128, FACTORS(8, 16))                             \
    X(q5_k, .low_bits = 4, .high_bits = 1, .has_minimum = true, FACTORS(6, 32))                                        \
    X(q4_k, .low_bits = 4, .has_minimum = true, FACTORS(6, 32))                                                        \
    X(q3_k, .low_bits = 2, .high_bits = 1, .zero = 4, .factor_zero = 32, FACTORS(6, 16))                               \
    X(q2_k, .low_bits = 2, .has_minimum = true, FACTORS(4, 16))                                                        \
    X(iq4_xs, .low_bits = 4, .table = NON_LINEAR, .factor_zero = 32, FACTORS(6, 32))
#define EACH_FORMAT(X) EACH_FLOAT_FORMAT(X) EACH_BLOCK_FORMAT(X)

#define PLAIN .group = 32, .block = 64, .scale_bits = 16
#define FACTORS(bits, columns) .factor_bits = bits, .group = columns, .block = 256, .scale_bits = 16
static const int8_t NON_LINEAR[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

#define NUMBERED(form, ...) FORM_##form,
#define DESCRIBED(form, ...) {.name = #form, __VA_ARGS__},
enum { EACH_FORMAT(NUMBERED) FORMS };
static const uz_format FORMATS[FORMS] = {EACH_FORMAT(DESCRIBED)};
#define FORMAT(form) (&FORMATS[FORM_##form])
typedef const uz_format *format;

/* A quad is four neighbouring columns. A run of columns fills whole words in every plane. */
enum { PANEL = 16, PANEL_VECTORS = PANEL / LANES, RUN = 32, MIN_GROUP = 16, EACH_BYTE = 0x01010101 };

INLINE bool is_float(format f) { return !f->scale_bits; }
INLINE int code_bits(format f) { return f->low_bits + f->high_bits; }
INLINE int code_words(format f) { return f->block * code_bits(f) / 32; }
INLINE int groups_in(format f) { return f->block / f->group; }

/* A block's scales are a string of bits: its floats, and then its factors. In each, the minima's come second. */
INLINE int floats_in(format f) { return f->factor_bits ? 1 : groups_in(f); }
INLINE int float_bits(format f) { return (1 + f->has_minimum) * floats_in(f) * f->scale_bits; }
INLINE int scale_words(format f) {
    return (float_bits(f) + (1 + f->has_minimum) * groups_in(f) * f->factor_bits + 31) / 32;
}

typedef uint8_t byte_vec __attribute__((vector_size(4 * LANES)));

INLINE uvec load_words(const uint32_t *p) { return (uvec)load((const float *)p); }

/* The fp16 number in one half of each word. No path takes a subnormal for zero, although the pool flushes them. */
INLINE vec half_in(uvec words, unsigned which) {
    words >>= 16 * which;
#if LANES == 16
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)words));
#elif LANES == 8 && defined(__F16C__)
    __m256i halves = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi64x(0x0d0c090805040100));
    return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(halves, 8)));
#elif defined(__aarch64__)
    return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(words)));
#else
    ivec size = (ivec)words & 0x7fff, normal = ((size << 13) + (112 << 23)) | ((size >= 0x7c00) & 0x7f800000);
    return (vec)((uvec)pick(size < 0x400, to_real(size) * 0x1p-24f, (vec)normal) | (words & 0x8000) << 16);
#endif
}

/* Column 0 or 1 of each word of a format of floats. */
INLINE vec float_in(format f, uvec words, int which) {
    if (f == FORMAT(f16)) return half_in(words, which);
    return (vec)(which ? words & 0xffff0000 : words << 16);
}

/* Of a block whose scales start there: what multiplies a group's levels, or with `minimum`, what is then added. */
INLINE vec step_of(format f, const uint32_t *scales, unsigned group, bool minimum) {
    unsigned index = minimum * floats_in(f) + (f->factor_bits ? 0 : group), bits = f->factor_bits;
    if (f->scale_bits == 32) return (vec)load_words(scales + index * PANEL);
    vec step = half_in(load_words(scales + index / 2 * PANEL), index % 2);
    if (!bits) return step;
    unsigned first = float_bits(f) + (minimum * groups_in(f) + group) * bits, last = first + bits - 1;
    uvec factors = load_words(scales + first / 32 * PANEL) >> first % 32;
    if (32 % bits) factors |= load_words(scales + last / 32 * PANEL) << -first % 32; /* it may run on */
    return step * to_real((ivec)(factors & ((1 << bits) - 1)) - (minimum ? 0 : f->factor_zero));
}

/* A quad of a plane, as bytes that are moved `up` by so many bits. */
INLINE uvec plane_quad(const uint32_t *plane, unsigned bits, int up, unsigned run, unsigned quad) {
    uvec words = load_words(plane + (size_t)run * bits * PANEL + quad * bits / 8 * PANEL);
    int down = (int)(quad * bits % 8) - up;
    return (down < 0 ? words << -down : words >> down) & (((1u << bits) - 1) << up) * EACH_BYTE;
}

/* Each byte, which is under 16, looked up in the table with `bias` added. */
INLINE uvec looked_up(const int8_t *table, int bias, uvec codes) {
    byte_vec entries;
    _Pragma("GCC unroll 64") for (int i = 0; i < 4 * LANES; i++) entries[i] = table[i % 16] + bias;
#if LANES > 4
    return (uvec)X86(shuffle_epi8)((x86_words)entries, (x86_words)codes);
#elif defined(__aarch64__)
    return (uvec)vqtbl1q_u8(entries, (uint8x16_t)codes);
#else
    byte_vec bytes = (byte_vec)codes;
    ROLLED for (int i = 0; i < 4 * LANES; i++) bytes[i] = entries[bytes[i]];
    return (uvec)bytes;
#endif
}

/* A quad of a run of the block whose codes start there, as bytes: each a level with `bias` added. */
INLINE uvec quad_of(format f, const uint32_t *codes, unsigned run, unsigned quad, int bias) {
    uvec bytes = plane_quad(codes, f->low_bits, 0, run, quad);
    const uint32_t *high = codes + f->block * f->low_bits / 32 * PANEL;
    if (f->high_bits) bytes |= plane_quad(high, f->high_bits, f->low_bits, run, quad);
    if (f->table) return looked_up(f->table, bias, bytes);
    return (uvec)((byte_vec)bytes + (uint8_t)(bias - f->zero));
}

/* One column of a quad of signed levels. */
INLINE vec level_in(uvec quad, int which) { return to_real((ivec)(quad << (24 - 8 * which)) >> 24); }

/* A vector of signed levels that lie side by side. */
INLINE vec load_levels(const int8_t *p) {
#if LANES == 16
    return to_real((ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)p)));
#elif LANES == 8
    return to_real((ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)p)));
#else
    uint32_t word;
    memcpy(&word, p, sizeof word);
    return to_real((ivec)(((uvec){0} + word) * (uvec){1 << 24, 1 << 16, 1 << 8, 1}) >> 24);
#endif
}
