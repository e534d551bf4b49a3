#version 450
// One step of Adagrad, in place. The three buffers have `count` floats each.

layout(local_size_x = 128) in;  // the most that every device allows

layout(binding = 0) buffer Weights { float weights[]; };
layout(binding = 1) buffer Squares { float squares[]; };
layout(binding = 2) readonly buffer Slopes { float slopes[]; };
layout(push_constant) uniform Step { uint count; float rate; };

void main() {
    uint threads = gl_NumWorkGroups.x * gl_WorkGroupSize.x;
    for (uint i = gl_GlobalInvocationID.x; i < count; i += threads) {
        squares[i] += slopes[i] * slopes[i];
        weights[i] -= rate * slopes[i] * inversesqrt(squares[i] + 1);
    }
}
