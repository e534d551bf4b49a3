// The buffers of product.glsl. c = a b, in fp32.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "product.glsl"
#define factors fetch
#include "tile.glsl"

void main() {
    if (find_tile(TILE_ROWS, TILE_COLUMNS)) make_tile();
}
