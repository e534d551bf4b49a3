// The buffers of product.glsl. c = a b on cooperative matrices.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "matrices.glsl"
#include "product.glsl"
#include "half_tile.glsl"
