// A plugin's shader, for tests. y = factor * x. Built with: glslang --target-env vulkan1.1 -g0 -o scale.spv scale.comp
#version 450
layout(local_size_x = 4) in;
layout(binding = 0) readonly buffer Source { float x[]; };
layout(binding = 1) writeonly buffer Target { float y[]; };
layout(push_constant) uniform Arguments { float factor; };

void main() { y[gl_GlobalInvocationID.x] = factor * x[gl_GlobalInvocationID.x]; }
