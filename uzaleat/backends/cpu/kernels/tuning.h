/* Every tile and block size. None depends on the number of threads where it decides the order of a sum. */
#pragma once

/* LANES floats make a vector. The matmul tile keeps TILE_ROWS x TILE_VECTORS sums in registers.
   A packed block of DEPTH_BLOCK x COLUMN_BLOCK floats stays in L2 while the rows stream past it. Where half of L2
   holds more, or the depth is less, a matmul takes more columns, up to MOST_PACKED floats.
   The tile for rounded tokens keeps ROUNDED_TOKENS x ROUNDED_VECTORS sums, and that of int8.c is INT8_VECTORS wide.
   A stream of quantized weights is unpacked to floats once for UNPACKING_TOKENS. */
#if defined(__AVX512F__)
#define LANES 16
enum { TILE_VECTORS = 4, DEPTH_BLOCK = 384, COLUMN_BLOCK = 256 };
enum { ROUNDED_TOKENS = 6, ROUNDED_VECTORS = 2, UNPACKING_TOKENS = 8, INT8_VECTORS = 2 };
#elif defined(__AVX2__)
#define LANES 8
enum { TILE_VECTORS = 2, DEPTH_BLOCK = 256, COLUMN_BLOCK = 128 };
enum { ROUNDED_TOKENS = 4, ROUNDED_VECTORS = 2, UNPACKING_TOKENS = 4, INT8_VECTORS = 2 };
#elif defined(__aarch64__)
#define LANES 4
enum { TILE_VECTORS = 4, DEPTH_BLOCK = 256, COLUMN_BLOCK = 128 };
enum { ROUNDED_TOKENS = 4, ROUNDED_VECTORS = 4, UNPACKING_TOKENS = 4, INT8_VECTORS = 4 };
#else
#define LANES 4
enum { TILE_VECTORS = 2, DEPTH_BLOCK = 256, COLUMN_BLOCK = 128 };
enum { ROUNDED_TOKENS = 2, ROUNDED_VECTORS = 4, UNPACKING_TOKENS = 2, INT8_VECTORS = 2 };
#endif

enum {
    TILE_ROWS = 6,
    TILE_COLUMNS = TILE_VECTORS * LANES,
    MOST_PACKED = 384 * 256,
    ROW_BLOCK = 8 * TILE_ROWS,     /* rows of a transposed left operand that are packed together */
    ROWS_WORTH_PACKING = 256,      /* a thread packs its own copy of the right operand for this many rows */
    PACKING_ROWS = 36,             /* packing it takes about as long as multiplying this many by it */
    ROWS_AHEAD = 8,                /* between the row that is packed and the one that is prefetched */
    STREAMS = 8,                   /* in which an unpacked right operand is read side by side */
    STREAM_SLABS = 4,              /* parts of its depth that threads share out */
    STREAMED_ROWS = 12,            /* a right operand is not packed for so few rows */
    UNPACKED_ROWS = 3 * TILE_ROWS, /* nor for these, if it fits in L2 */
    DOT_ROWS = 4,                  /* rows that share a read of an unpacked, transposed right operand */
    UNEQUAL_THREADS = 4,           /* so many cores are often of two speeds */
    NARROWEST_PART = 128,          /* columns, to which their tasks are cut down */
    TASK_MULTIPLIES = 1 << 17,     /* the least matmul work that is worth another thread */

    STREAM_AHEAD = 1024,           /* bytes between the weights that a few tokens read and those that are prefetched */
    CODES_AHEAD = 6144,            /* likewise for a quantized matrix, in all the streams of a tile together */
    SCALES_AHEAD = 1024,           /* and in each stream of its scales */
    STREAMED_TOKENS = 16,          /* so few rounded tokens read the weights as streams */
    ROUNDED_DEPTH = 512,           /* for more, so many columns of a tile are unpacked to bytes, and stay in L1 */
    ROUNDED_PART = 1024,           /* the most tokens that share them */
    ROUNDED_BYTES = 1 << 19,       /* of rounded tokens stay in cache while the weights stream past them */
    ROUNDED_SHARE = 96,            /* rounded tokens repay a thread for reading all the weights */

    QUERY_BLOCK = 32,              /* attention holds KEY_BLOCK x QUERY_BLOCK scores at a time */
    KEY_BLOCK = 96,
    KEYS_AHEAD = 8,                /* between the cached key that a lone query reads and the one that it prefetches */

    LINEAR_CHUNK = 16,             /* tokens that linear attention takes at a time */
    CONV_STRIP = 64,               /* the fewest channels of a convolution's weights for a thread */
    WKV_AHEAD = 2,                 /* tokens between the step of wkv7 and what it prefetches */

    PROGRAM_BLOCK = 256,           /* floats that a fused program takes through all its steps at once */
    LOOP_BLOCK = 128,              /* likewise for a fused loop, which has more values */
    TASK_ELEMENTS = 8192,          /* the least elementwise work that is worth another thread */
    SUM_PARTS = 32,                /* a long sum is cut into this many parts at most */

    TASKS_PER_THREAD = 4,          /* so that a thread that is held up can be helped */
    SCRATCH_FLOATS = 1 << 18,      /* for each thread, and once more for all together */
};
