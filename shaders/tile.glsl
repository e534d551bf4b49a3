// The fp32 tile of a product. The including shader has product.glsl, and says how a block of a or b is read:
// `fetch_block` asks memory for a `Fetched`, and `values_in` later makes that four quads, each as `fetch` would give it.
//
// A workgroup makes a tile of c. It takes a slice of the depth at a time through shared memory, and fetches the next
// slice into registers while it multiplies this one. Everything moves in blocks of 4 x 4, which transpose for free.
layout(constant_id = 6) const int TILE_ROWS = 64;
layout(constant_id = 7) const int TILE_COLUMNS = 64;
layout(constant_id = 8) const int SLICE = 16;
layout(constant_id = 9) const int BLOCKS_DOWN = 2; // of c, for each thread
layout(constant_id = 10) const int BLOCKS_ACROSS = 1;

const int A_QUADS = TILE_ROWS / 4, B_QUADS = TILE_COLUMNS / 4, DEPTH_QUADS = SLICE / 4;
const int A_BLOCKS = A_QUADS * DEPTH_QUADS, BLOCKS = A_BLOCKS + B_QUADS * DEPTH_QUADS;
const int FETCHES = (BLOCKS + THREADS - 1) / THREADS;
const int THREADS_DOWN = A_QUADS / BLOCKS_DOWN, THREADS_ACROSS = B_QUADS / BLOCKS_ACROSS;

#ifdef PAIRED
#define Quad f16vec4
#define Stored uvec2 // which needs no 16-bit storage
Stored stored(vec4 x) { return uvec2(packFloat2x16(f16vec2(x.xy)), packFloat2x16(f16vec2(x.zw))); }
Quad loaded(Stored x) { return Quad(unpackFloat2x16(x.x), unpackFloat2x16(x.y)); }
#else
#define Quad vec4
#define Stored vec4
#define stored(x) x
#define loaded(x) x
#endif

// For each depth, a's lines and then b's. The skew spreads a transposed block's writes over the memory's banks.
shared Stored slice[SLICE * (A_QUADS + B_QUADS) + 2 * DEPTH_QUADS];
int in_slice(int depth, int quad) { return depth * (A_QUADS + B_QUADS) + (depth >> 2) * 2 + quad; }

Fetched fetched[FETCHES];

// The quad of lines and the quad of depths that a block of a's or b's slice covers.
ivec2 corner(bool of_a, int block) {
    int quads = of_a ? A_QUADS : B_QUADS;
    bool along_depth = of_a ? A_ALONG_DEPTH : B_ALONG_DEPTH;
    return along_depth ? ivec2(block / DEPTH_QUADS, block % DEPTH_QUADS) : ivec2(block % quads, block / quads);
}

// Its first line and depth.
ivec2 first_of(bool of_a, int block, int depth) {
    return 4 * corner(of_a, block) + ivec2(of_a ? first_row : first_column, depth);
}

void share_block(bool of_a, int block, int depth, Fetched words) {
    mat4 values = values_in(words, of_a, first_of(of_a, block, depth));
    ivec2 at = corner(of_a, block);
    if (of_a ? A_ALONG_DEPTH : B_ALONG_DEPTH) values = transpose(values);
    [[unroll]] for (int i = 0; i < 4; i++) slice[in_slice(4 * at.y + i, at.x + (of_a ? 0 : A_QUADS))] = stored(values[i]);
}

void fetch_slice(int depth) {
    [[unroll]] for (int i = 0; i < FETCHES; i++) {
        int block = i * THREADS + THREAD % THREADS;
        if (block < A_BLOCKS) fetched[i] = fetch_block(true, first_of(true, block, depth));
        else if (block < BLOCKS) fetched[i] = fetch_block(false, first_of(false, block - A_BLOCKS, depth));
    }
}

void share_slice(int depth) {
    [[unroll]] for (int i = 0; i < FETCHES; i++) {
        int block = i * THREADS + THREAD % THREADS;
        if (block < A_BLOCKS) share_block(true, block, depth, fetched[i]);
        else if (block < BLOCKS) share_block(false, block - A_BLOCKS, depth, fetched[i]);
    }
}

// This thread's share of the tile: four columns for each i and j.
vec4 sums[BLOCKS_DOWN * 4][BLOCKS_ACROSS];
// Four threads in a row make a square, so each read of the slice serves two neighbours, which some GPUs then join.
#define DOWN (THREAD / (2 * THREADS_ACROSS) * 2 + (THREAD >> 1 & 1))
#define ACROSS ((THREAD >> 2) % (THREADS_ACROSS / 2) * 2 + (THREAD & 1))
#define EACH_SUM [[unroll]] for (int i = 0; i < BLOCKS_DOWN * 4; i++) [[unroll]] for (int j = 0; j < BLOCKS_ACROSS; j++)

int row_of(int i) { return first_row + 4 * (i / 4 * THREADS_DOWN + DOWN) + i % 4; }
int column_of(int j) { return first_column + 4 * (j * THREADS_ACROSS + ACROSS); }

// The slice from `depth` on has been fetched.
void add_slice(int depth) {
    share_slice(depth);
    barrier();
    fetch_slice(depth + SLICE);
#ifdef PAIRED
    Quad running[BLOCKS_DOWN * 4][BLOCKS_ACROSS];
    EACH_SUM running[i][j] = Quad(0);
#else
#define running sums
#endif
    [[unroll]] for (int k = 0; k < SLICE; k++) {
        Quad right[BLOCKS_ACROSS];
        [[unroll]] for (int j = 0; j < BLOCKS_ACROSS; j++)
            right[j] = loaded(slice[in_slice(k, A_QUADS + j * THREADS_ACROSS + ACROSS)]);
        [[unroll]] for (int i = 0; i < BLOCKS_DOWN; i++) {
            Quad left = loaded(slice[in_slice(k, i * THREADS_DOWN + DOWN)]);
            [[unroll]] for (int row = 0; row < 4; row++)
                [[unroll]] for (int j = 0; j < BLOCKS_ACROSS; j++)
                    running[4 * i + row][j] = fma(Quad(left[row]), right[j], running[4 * i + row][j]);
        }
    }
#ifdef PAIRED
    EACH_SUM sums[i][j] += vec4(running[i][j]);
#endif
    barrier();
}

void put_tile() {
    if (ADDENDS > 0) EACH_SUM sums[i][j] += addends(row_of(i), column_of(j));
    EACH_SUM put(row_of(i), column_of(j), sums[i][j]);
}

void make_tile() {
    EACH_SUM sums[i][j] = vec4(0);
    fetch_slice(first_depth);
    for (int depth = first_depth; depth < end_depth; depth += SLICE) add_slice(depth);
    put_tile();
}
