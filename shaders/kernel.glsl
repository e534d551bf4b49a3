// What every kernel starts from: its place in the launch, its buffers, and the live length of a symbolic axis.
//
// A launch is a line of workgroups, which the host may cut anywhere. It covers the plan's capacity, so a kernel leaves
// alone what lies past the live rows. Specialization constant 0 is the size of a workgroup, and the rest are the kernel's.
// A loop that is to be unrolled must hold only such loops, or some drivers leave it, and its arrays, in memory.
#extension GL_EXT_control_flow_attributes : require
#ifdef HALVES
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif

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
#ifndef HALVES
#define READS_QUADS(slot, name) \
    READS(slot, float, name) \
    layout(binding = slot) readonly buffer name##_quad_block { vec4 name##_quads[]; }; \
    vec4 name##_quad(int i) { return name##_quads[(offsets[slot] + i) >> 2]; }
#define WRITES_QUADS(slot, name) \
    WRITES(slot, float, name) \
    layout(binding = slot) buffer name##_quad_block { vec4 name##_quads[]; }; \
    vec4 name##_quad(int i) { return name##_quads[(offsets[slot] + i) >> 2]; } \
    void set_##name##_quad(int i, vec4 value) { name##_quads[(offsets[slot] + i) >> 2] = value; }
#else
// Built with HALVES, any such buffer may be stored in fp16. `name_rounded` gives a quad in fp16 either way.
layout(constant_id = 255) const int HALF_SLOTS = 0;
#define IS_HALF(slot) ((HALF_SLOTS >> slot & 1) != 0)
#define REALS(slot, name, access) \
    layout(binding = slot) access buffer name##_block { float name##_data[]; }; \
    layout(binding = slot) access buffer name##_quad_block { vec4 name##_quads[]; }; \
    layout(binding = slot) access buffer name##_half_block { float16_t name##_halves[]; }; \
    layout(binding = slot) access buffer name##_half_quad_block { f16vec4 name##_half_quads[]; }; \
    float name(int i) { \
        if (IS_HALF(slot)) return float(name##_halves[offsets[slot] + i]); \
        else return name##_data[offsets[slot] + i]; \
    } \
    vec4 name##_quad(int i) { \
        if (IS_HALF(slot)) return vec4(name##_half_quads[(offsets[slot] + i) >> 2]); \
        else return name##_quads[(offsets[slot] + i) >> 2]; \
    }
#define READS_QUADS(slot, name) \
    REALS(slot, name, readonly) \
    f16vec4 name##_rounded(int i) { \
        if (IS_HALF(slot)) return name##_half_quads[(offsets[slot] + i) >> 2]; \
        else return f16vec4(name##_quad(i)); \
    }
#define WRITES_QUADS(slot, name) \
    REALS(slot, name, ) \
    void set_##name(int i, float value) { \
        if (IS_HALF(slot)) name##_halves[offsets[slot] + i] = float16_t(value); \
        else name##_data[offsets[slot] + i] = value; \
    } \
    void set_##name##_quad(int i, vec4 value) { \
        if (IS_HALF(slot)) name##_half_quads[(offsets[slot] + i) >> 2] = f16vec4(value); \
        else name##_quads[(offsets[slot] + i) >> 2] = value; \
    }
#endif

// The program's fault word keeps the first instruction that met an id outside its table.
#define REPORTS(slot) \
    layout(binding = slot) buffer fault_block { int fault[]; }; \
    void report(int instruction) { atomicMin(fault[offsets[slot]], instruction); }

// Stands in for minus infinity where only an exponential follows, since drivers need not keep infinities.
const float FAR_BELOW = -3e38;

// A decay below this wipes a state, and gets a gradient of zero in place of a running sum's rounding. See functions.h.
const float WIPING_DECAY = 2e-9;
