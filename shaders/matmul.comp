// The buffers of product.glsl. c = a b, in fp32.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "matmul.glsl"
