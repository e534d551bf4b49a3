#include "tile.h"

#include "pairs.h"

/* The first three arguments are constants at each use, so the loops unroll and the sums stay in registers. */
INLINE void tile(bool paired, int rows, int vectors, int64_t columns, int64_t depth, left_matrix a, const float *b,
                 int64_t b_stride, float *c, int64_t c_stride, bool accumulate) {
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) {
            sums[r][v] = splat(0);
            if (v * LANES % 16 == 0) __builtin_prefetch(c + r * c_stride + v * LANES, 1); /* here by the loop's end */
        }
    for (int64_t k = 0; k < depth; k++, a.data += a.depth_stride, b += b_stride) {
        vec right[TILE_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) right[v] = load(b + v * LANES);
        UNROLL for (int r = 0; r < rows; r++) {
            vec left = paired ? splat_pair(a.data + r * a.row_stride) : splat(a.data[r * a.row_stride]);
            UNROLL for (int v = 0; v < vectors; v++)
                sums[r][v] = paired ? add_pairs(sums[r][v], left, right[v]) : sums[r][v] + left * right[v];
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) {
            float *to = c + r * c_stride + v * LANES;
            int64_t left = v + 1 < vectors ? LANES : columns - v * LANES;
            store_upto(to, left, accumulate ? sums[r][v] + load_upto(to, left) : sums[r][v]);
        }
}

/* All the tiles of one column panel. */
INLINE void panel(bool paired, int vectors, int64_t rows, int64_t columns, int64_t depth, left_matrix a, const float *b,
                  int64_t b_stride, float *c, int64_t c_stride, bool accumulate) {
#define TILE(height) tile(paired, height, vectors, columns, depth, a, b, b_stride, c, c_stride, accumulate)
    for (; rows >= TILE_ROWS; rows -= TILE_ROWS, a.data += TILE_ROWS * a.row_stride, c += TILE_ROWS * c_stride)
        TILE(TILE_ROWS);
    _Static_assert(TILE_ROWS == 6, "a case for each smaller height");
    switch (rows) {
    case 5: TILE(5); break;
    case 4: TILE(4); break;
    case 3: TILE(3); break;
    case 2: TILE(2); break;
    case 1: TILE(1); break;
    }
}

INLINE void panels(bool paired, int64_t rows, int64_t columns, int64_t depth, left_matrix a, const float *b,
                   int64_t b_stride, float *c, int64_t c_stride, bool accumulate) {
#define PANEL(vectors) panel(paired, vectors, rows, width, depth, a, b + j, b_stride, c + j, c_stride, accumulate)
    for (int64_t j = 0; j < columns; j += TILE_COLUMNS) {
        int64_t width = min64(TILE_COLUMNS, columns - j);
        if (TILE_VECTORS > 3 && width > 3 * LANES) PANEL(4);
        else if (TILE_VECTORS > 2 && width > 2 * LANES) PANEL(3);
        else if (width > LANES) PANEL(2);
        else PANEL(1);
    }
}

APART void multiply(int64_t rows, int64_t columns, int64_t depth, left_matrix a, const float *b, int64_t b_stride,
                    float *c, int64_t c_stride, bool accumulate) {
    panels(false, rows, columns, depth, a, b, b_stride, c, c_stride, accumulate);
}

APART static void multiply_pairs(int64_t rows, int64_t columns, int64_t depth, left_matrix a, const float *b,
                                 int64_t b_stride, float *c, int64_t c_stride, bool accumulate) {
    panels(true, rows, columns, depth, a, b, b_stride, c, c_stride, accumulate);
}

/* Whole tiles have a loop of their own: at a small depth, what `panels` works out for each would cost a twentieth. */
INLINE void strip(bool paired, int64_t rows, int64_t columns, int64_t depth, left_matrix a, const float *b, float *c,
                  int64_t c_stride, bool accumulate) {
    for (; columns > 0; columns -= TILE_COLUMNS, b += TILE_COLUMNS * depth, c += TILE_COLUMNS)
        if (rows == TILE_ROWS && columns >= TILE_COLUMNS)
            tile(paired, TILE_ROWS, TILE_VECTORS, TILE_COLUMNS, depth, a, b, TILE_COLUMNS, c, c_stride, accumulate);
        else
            (paired ? multiply_pairs : multiply)(rows, min64(columns, TILE_COLUMNS), depth, a, b, TILE_COLUMNS, c,
                                                 c_stride, accumulate);
}

void multiply_strip(bool paired, int64_t rows, int64_t columns, int64_t depth, left_matrix a, const float *b, float *c,
                    int64_t c_stride, bool accumulate) {
    if (PAIRS_BUILT && paired) strip(true, rows, columns, depth, a, b, c, c_stride, accumulate);
    else strip(false, rows, columns, depth, a, b, c, c_stride, accumulate);
}

#define ZIP_LOW(i) ((i) / 2 + (i) % 2 * LANES)
#define ZIP_HIGH(i) (ZIP_LOW(i) + LANES / 2)

/* Zipping the upper half of the rows with the lower half, log2(LANES) times, transposes a square. */
INLINE void transpose_square(vec square[LANES]) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        vec next[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], ZIP_LOW);
            next[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], ZIP_HIGH);
        }
        UNROLL for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}

#if LANES == 8
#define UNPACK_LOW(i) ((i) / 4 * 4 + (i) % 4 / 2 + (i) % 2 * LANES)
#define UNPACK_HIGH(i) (UNPACK_LOW(i) + 2)

/* AVX2 is slow to shuffle across the halves of a vector, so the loads do that, and each half is transposed alone. */
INLINE void load_transposed(const float *from, int64_t stride, vec square[LANES]) {
    UNROLL for (int half = 0; half < LANES; half += 4) {
        vec four[4], zipped[4];
        UNROLL for (int i = 0; i < 4; i++)
            four[i] = _mm256_loadu2_m128(from + (i + 4) * stride + half, from + i * stride + half);
        UNROLL for (int i = 0; i < 4; i++)
            zipped[i] = i % 2 ? SHUFFLE(four[i / 2], four[i / 2 + 2], UNPACK_HIGH)
                              : SHUFFLE(four[i / 2], four[i / 2 + 2], UNPACK_LOW);
        UNROLL for (int i = 0; i < 4; i++)
            square[half + i] = i % 2 ? SHUFFLE(zipped[i / 2], zipped[i / 2 + 2], UNPACK_HIGH)
                                     : SHUFFLE(zipped[i / 2], zipped[i / 2 + 2], UNPACK_LOW);
    }
}
#else
INLINE void load_transposed(const float *from, int64_t stride, vec square[LANES]) {
    UNROLL for (int i = 0; i < LANES; i++) square[i] = load(from + i * stride);
    transpose_square(square);
}
#endif

void transpose(int64_t rows, int64_t columns, const float *from, int64_t from_stride, float *to, int64_t to_stride,
               bool pad) {
    for (int64_t r = 0; r < rows; r += LANES)
        for (int64_t j = 0; j < columns; j += LANES) {
            const float *source = from + r * from_stride + j;
            float *target = to + j * to_stride + r;
            vec square[LANES];
            if (r + LANES <= rows && j + LANES <= columns) {
                load_transposed(source, from_stride, square);
                UNROLL for (int i = 0; i < LANES; i++) store(target + i * to_stride, square[i]);
                continue;
            }
            UNROLL for (int i = 0; i < LANES; i++)
                square[i] = r + i < rows ? load_upto(source + i * from_stride, columns - j) : splat(0);
            transpose_square(square);
            UNROLL for (int i = 0; i < LANES; i++)
                if (j + i < columns) store_upto(target + i * to_stride, pad ? LANES : rows - r, square[i]);
        }
}
