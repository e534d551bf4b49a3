/* A block of a matmul in 8-bit integers, for a frozen matrix in any format and in either direction.

   a has been through `quantize`. b is unpacked to floats and rounded again, with a step for each of its columns in each
   ROUNDED_DEPTH of the depth. Its own steps would not do: going backward they change along the depth, so no sum could
   stay in integers. Each BLOCK of the depth is summed exactly. */
#include "dots.h"
#include "functions.h"
#include "matmul.h"
#include "packed.h"

enum { BIAS = UNSIGNED_WEIGHTS ? 128 : 0, WIDTH = INT8_VECTORS * LANES };

typedef struct {
    vec steps[INT8_VECTORS];
    uvec quads[ROUNDED_DEPTH / 4][INT8_VECTORS];
} byte_panel;

enum { MOST_PANELS = MOST_PACKED / (ROUNDED_DEPTH / 4 * WIDTH) };
_Static_assert(MOST_PANELS * sizeof(byte_panel) / 4 + ROUNDED_DEPTH * TILE_COLUMNS <= SCRATCH_FLOATS, "they fit");

#define EACH_ROW UNROLL for (int r = 0; r < rows; r++)
#define EACH_VECTOR UNROLL for (int v = 0; v < INT8_VECTORS; v++)

/* WIDTH columns of from[depth, TILE_COLUMNS], which has whole quads of rows. */
static void round_panel(const float *from, int64_t depth, byte_panel *to) {
    ivec reach[INT8_VECTORS]; /* as integers, among which a NaN is the largest */
    vec factors[INT8_VECTORS];
    EACH_VECTOR reach[v] = (ivec)splat(1e-30f);
    for (int64_t d = 0; d < depth; d++)
        EACH_VECTOR reach[v] = imax(reach[v], (ivec)vabs(load(from + d * TILE_COLUMNS + v * LANES)));
    EACH_VECTOR to->steps[v] = (vec)reach[v] / (float)MOST_CODE, factors[v] = (float)MOST_CODE / (vec)reach[v];
    for (int64_t q = 0; q < depth / 4; q++, from += 4 * TILE_COLUMNS)
        EACH_VECTOR {
            uvec word = (uvec){0} - (uvec)splat(ROUNDER) * EACH_BYTE;
            UNROLL for (int i = 0; i < 4; i++)
                word += (uvec)(load(from + i * TILE_COLUMNS + v * LANES) * factors[v] + (ROUNDER + 128)) << 8 * i;
            to->quads[q][v] = word ^ (128u - BIAS) * EACH_BYTE;
        }
}

/* A BLOCK of the depth of a strip of a's rows. */
typedef struct {
    _Alignas(64) uint32_t quads[TILE_ROWS][BLOCK / 4];
    int32_t first_sums[TILE_ROWS]; /* which take the BIAS off */
    float steps[TILE_ROWS];
} strip_block;

/* What lies as many rows further down is prefetched. */
INLINE void copy_strip(int rows, const uz_tensor *a, int64_t i, int64_t first, int64_t blocks, strip_block *to) {
    EACH_ROW {
        const int8_t *codes = (const int8_t *)row(&a[0], i + r) + first * BLOCK;
        const float *steps = row(&a[1], i + r) + first;
        const int32_t *sums = (const int32_t *)row(&a[2], i + r) + (first + 1) * (BLOCK / SUMMED) - 1;
        for (int64_t n = 0; n < blocks; n++, codes += BLOCK, steps++, sums += BLOCK / SUMMED) {
            memcpy(to[n].quads[r], codes, BLOCK);
            to[n].steps[r] = *steps, to[n].first_sums[r] = -BIAS * *sums;
            fetch_ahead(codes, 4 * rows * a[0].strides[0]);
            fetch_ahead(steps, 4 * rows * a[1].strides[0]);
            fetch_ahead(sums, 4 * rows * a[2].strides[0]);
        }
    }
}

/* c[rows, columns], of which a tile's width at most is made. The first two arguments are constants at each use. */
INLINE void tile(bool fused, int rows, int64_t columns, int64_t blocks, const strip_block *a, const byte_panel *b,
                 float *c, int64_t c_stride, bool accumulate) {
    vec memory[TILE_ROWS][INT8_VECTORS], (*totals)[INT8_VECTORS] = memory;
    EACH_ROW EACH_VECTOR {
        totals[r][v] = splat(0);
        if (v * LANES % 16 == 0) __builtin_prefetch(c + r * c_stride + v * LANES, 1);
    }
    ROLLED for (const uvec *quads = b->quads[0]; blocks > 0; blocks--, a++) {
        ivec sums[TILE_ROWS][INT8_VECTORS];
        if (LANES < 16) __asm__("" : "+r"(totals)); /* which keeps them in memory, where registers are short */
        EACH_ROW EACH_VECTOR sums[r][v] = (ivec){0} + a->first_sums[r];
        UNROLL for (int q = 0; q < BLOCK / 4; q++, quads += INT8_VECTORS)
            EACH_ROW EACH_VECTOR sums[r][v] = add_dots(fused, sums[r][v], quads[v], a->quads[r], q);
        EACH_ROW EACH_VECTOR totals[r][v] += to_real(sums[r][v]) * a->steps[r];
    }
    EACH_ROW EACH_VECTOR {
        float *to = c + r * c_stride + v * LANES;
        int64_t left = columns - v * LANES;
        if (left > 0) store_upto(to, left, totals[r][v] * b->steps[v] + (accumulate ? load_upto(to, left) : splat(0)));
    }
}

INLINE void strips(bool fused, const product *p, int64_t i, int64_t last, int64_t j, int64_t width, int64_t k,
                   int64_t blocks, const byte_panel *panels) {
    strip_block strip[ROUNDED_DEPTH / BLOCK];
#define STRIPS(rows)                                                                                                   \
    for (; i + rows <= last; i += rows) {                                                                              \
        copy_strip(rows, p->rounded, i, k / BLOCK, blocks, strip);                                                     \
        for (int64_t x = 0; x < width; x += WIDTH)                                                                     \
            tile(fused, rows, width - x, blocks, strip, &panels[x / WIDTH], p->c + i * p->c_stride + j + x,            \
                 p->c_stride, p->accumulate || k > 0);                                                                 \
    }
    const int most = fused && UNSIGNED_WEIGHTS ? TILE_ROWS : ROUNDED_TOKENS; /* the others need more registers */
    STRIPS(most)
    if (most > 2) STRIPS(2)
    STRIPS(1)
}

void int8_block(const product *p, int64_t first, int64_t last, int64_t j, int64_t width, float *scratch) {
    byte_panel *panels = (byte_panel *)scratch;
    float *floats = (float *)(panels + MOST_PANELS);
    for (int64_t k = 0; k < p->k; k += ROUNDED_DEPTH) {
        int64_t depth = min64(ROUNDED_DEPTH, p->k - k), blocks = ceil_div(depth, BLOCK);
        for (int64_t x = 0; x < width; x += TILE_COLUMNS) {
            p->fill(p->filled_from, k, depth, j + x, min64(TILE_COLUMNS, width - x), floats);
            fill_floats(floats + depth * TILE_COLUMNS, 0, (blocks * BLOCK - depth) * TILE_COLUMNS);
            for (int n = 0; n < TILE_COLUMNS; n += WIDTH) round_panel(floats + n, blocks * BLOCK, &panels[(x + n) / WIDTH]);
        }
        if (FUSED_BUILT && can_fuse()) strips(true, p, first, last, j, width, k, blocks, panels);
        else strips(false, p, first, last, j, width, k, blocks, panels);
    }
}
