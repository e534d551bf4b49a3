// A product of plain matrices, in the tile of tile.glsl.
#include "kernel.glsl"
#include "product.glsl"

#define Fetched mat4
#define values_in(block, of_a, first) block

mat4 fetch_block(bool of_a, ivec2 first) {
    ivec2 step = (of_a ? A_ALONG_DEPTH : B_ALONG_DEPTH) ? ivec2(1, 0) : ivec2(0, 1);
    mat4 values;
    [[unroll]] for (int i = 0; i < 4; i++) values[i] = fetch(of_a, first.x + i * step.x, first.y + i * step.y);
    return values;
}

#include "tile.glsl"

void main() {
    if (find_tile(TILE_ROWS, TILE_COLUMNS)) make_tile();
}
