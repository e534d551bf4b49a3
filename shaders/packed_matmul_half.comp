// As matmul_half.comp, with the buffers of packed_product.glsl.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "matrices.glsl"
#include "packed_product.glsl"
#define PACKED
#include "half_tile.glsl"
