// matmul.comp in fp16, for a GPU that multiplies two such numbers at once and has no cooperative matrices.
// The buffers are in fp32. A slice's products are summed in fp16, and the slices in fp32.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define PAIRED
#include "matmul.glsl"
