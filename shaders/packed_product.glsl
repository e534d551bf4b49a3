// What the products with a quantized matrix share. b is its codes, and strides.zw are those of its codes' and scales'
// panels. The depth runs along its columns with B_ALONG_DEPTH, and else along its rows.
//
// A rounded token's result does not depend on how many tokens there are, since the tiles and the stream add in one
// order: a chain along each block of weights times codes, and then the blocks in turn, each times its step.
#include "packed.glsl"
#define C_SLOT 6
#include "product.glsl"

READS(0, uint, a_codes)
READS(1, uint, codes)
READS(4, uint, scales)
READS(5, float, a_steps)

#define CODE_STRIDE strides.z
#define SCALE_STRIDE strides.w
#include "unpacking.glsl"

// The matrix's row and column, from a line and a depth.
ivec2 in_matrix(ivec2 at) { return B_ALONG_DEPTH ? at : at.yx; }
#define MATRIX_ENDS in_matrix(ivec2(columns, end_depth))

// Of activations that quantize.comp has rounded.
uint code_word_at(int token, int depth) {
    return token < rows && depth < end_depth ? a_codes(token * strides.x + (depth >> 2)) : 0;
}
vec4 signed_bytes(uint word) { return bytes_less(word ^ 0x80808080u, 128); }
float step_at(int token, int depth) { return a_steps(min(token, rows - 1) * (strides.x / BLOCK_WORDS) + depth / BLOCK); }
