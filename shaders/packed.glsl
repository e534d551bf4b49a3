// The layout of graph/quantization.py, and the rounding of graph/ops/quantized.py.
const int PANEL = 16, BLOCK = 64, BLOCK_WORDS = BLOCK / 4, ZERO_CODE = 128, MOST_CODE = 127;

// Where entry `i` of a row lies in the codes or the scales, whose panels are `stride` apart.
int in_panels(int row, int i, int stride) { return (row >> 4) * stride + i * PANEL + (row & 15); }

vec4 signed_bytes(uint word) { return vec4(ivec4(word) << ivec4(24, 16, 8, 0) >> 24); }
vec4 int8_weights(uint word) { return signed_bytes(word ^ 0x80808080u); }
vec2 bf16_weights(uint word) { return uintBitsToFloat(uvec2(word << 16, word & 0xffff0000u)); }
