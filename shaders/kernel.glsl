// What every kernel starts from: its place in the launch, its buffers, and the live length of a symbolic axis.
//
// A launch is a line of workgroups, which the host may cut anywhere. It covers the plan's capacity, so a kernel leaves
// alone what lies past the live rows. Specialization constant 0 is the size of a workgroup, and the rest are the kernel's.
// A loop that is to be unrolled must hold only such loops, or some drivers leave it, and its arrays, in memory.
#extension GL_EXT_control_flow_attributes : require

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const int THREADS = 128;

layout(push_constant) uniform Piece {
    int first_group;
    int offsets[8]; // from where each binding starts, which must be aligned, to its tensor's first element
};

#define GROUP (first_group + int(gl_WorkGroupID.x))
#define THREAD int(gl_LocalInvocationID.x)
#define ELEMENT (GROUP * THREADS + THREAD)

// Shapes, strides and numbers. They are no constants, so that all sizes share a pipeline.
#define ARGUMENTS layout(binding = 8, std140) uniform Arguments

layout(binding = 9, std140) uniform Counts { ivec4 counts[2]; };

// A length is (axis, start, capacity, factor): the axis's live rows from `start` on, times `factor`. Axis -1 is fixed.
int live(ivec4 length) {
    int axis = max(length.x, 0);
    return length.w * (length.x < 0 ? length.z : clamp(counts[axis >> 2][axis & 3] - length.y, 0, length.z));
}

int ceil_div(int a, int b) { return (a + b - 1) / b; }

// These declare a buffer, with `name(i)` to read it and `set_name(i, value)` to write it.
#define READS(slot, type, name) \
    layout(binding = slot) readonly buffer name##_block { type name##_data[]; }; \
    type name(int i) { return name##_data[offsets[slot] + i]; }
#define WRITES(slot, type, name) \
    layout(binding = slot) buffer name##_block { type name##_data[]; }; \
    type name(int i) { return name##_data[offsets[slot] + i]; } \
    void set_##name(int i, type value) { name##_data[offsets[slot] + i] = value; }

// Likewise for reals, and also four at a time as `name_quad`, where the host has found that they are aligned.
#define READS_QUADS(slot, name) \
    READS(slot, float, name) \
    layout(binding = slot) readonly buffer name##_quad_block { vec4 name##_quads[]; }; \
    vec4 name##_quad(int i) { return name##_quads[(offsets[slot] + i) >> 2]; }
#define WRITES_QUADS(slot, name) \
    WRITES(slot, float, name) \
    layout(binding = slot) buffer name##_quad_block { vec4 name##_quads[]; }; \
    vec4 name##_quad(int i) { return name##_quads[(offsets[slot] + i) >> 2]; } \
    void set_##name##_quad(int i, vec4 value) { name##_quads[(offsets[slot] + i) >> 2] = value; }

// The program's fault word keeps the first instruction that met an id outside its table.
#define REPORTS(slot) \
    layout(binding = slot) buffer fault_block { int fault[]; }; \
    void report(int instruction) { atomicMin(fault[offsets[slot]], instruction); }

// Stands in for minus infinity where only an exponential follows, since drivers need not keep infinities.
const float FAR_BELOW = -3e38;
