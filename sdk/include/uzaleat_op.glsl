// What the shader of an op from a pack starts from. Its tensors are bound in order from 0, and the result follows them.
// A launch has a thread for each element of the result at its capacity. The host may cut it between workgroups.

layout(local_size_x_id = 0) in;

layout(push_constant) uniform UzPiece {
    int uz_first_group;
    int uz_offsets[8]; // from the start of each binding to its tensor's first element
};

layout(binding = 8, std140) uniform UzArguments {
    ivec4 uz_rows; // which count, or -1 for none; the tokens before this launch; its capacity; rows per token
    ivec4 uz_widths[2];
    vec4 uz_numbers[2];
    ivec4 uz_segments; // as uz_rows
    int uz_slots;      // of kept states; 0 outside decoding
};

layout(binding = 9, std140) uniform UzCounts { ivec4 uz_counts[2]; };

// This thread's number in the launch.
int element() { return (uz_first_group + int(gl_WorkGroupID.x)) * int(gl_WorkGroupSize.x) + int(gl_LocalInvocationID.x); }

int uz_live(ivec4 axis) {
    int which = max(axis.x, 0), live = uz_counts[which >> 2][which & 3] - axis.y;
    return axis.w * (axis.x < 0 ? axis.z : clamp(live, 0, axis.z));
}

// The rows that are live in this run. Leave alone what lies past them.
int rows() { return uz_live(uz_rows); }

// The length of a row of the tensor at this binding, or all the elements of one that is shared.
int width(int binding) { return uz_widths[binding >> 2][binding & 3]; }

// The op's fixed numbers, in the order of its fields.
float number(int index) { return uz_numbers[index >> 2][index & 3]; }

// Declares a tensor, of which `name(i)` reads element i.
#define INPUT(slot, name) \
    layout(binding = slot) readonly buffer name##_block { float name##_data[]; }; \
    float name(int i) { return name##_data[uz_offsets[slot] + i]; }

// Declares the result, of which `set_name(i, value)` writes element i.
#define RESULT(slot, name) \
    layout(binding = slot) writeonly buffer name##_block { float name##_data[]; }; \
    void set_##name(int i, float value) { name##_data[uz_offsets[slot] + i] = value; }

// A sequence op binds its tensors, then SEGMENTS, RESULT and STATE. A launch has a thread for each column of the result
// in each segment that there is room for. `name_count()` segments are live, and segment s has `name_length(s)` rows
// from `name_start(s)` on.
#define SEGMENTS(slot, name) \
    layout(binding = slot) readonly buffer name##_block { int name##_data[]; }; \
    int uz_segment(int s, int column) { return name##_data[uz_offsets[slot] + 4 * s + column]; } \
    int name##_count() { return uz_live(uz_segments); } \
    int name##_start(int s) { return uz_segment(s, 0); } \
    int name##_length(int s) { return uz_segment(s, 1); }

// `name(s, i)` is element i of the state before segment s, and `set_name(s, i, value)` gives it for after. It is no
// working memory: a thread reads its elements once, holds them, and sets them once.
#define STATE(slot, name) \
    layout(binding = slot) buffer name##_block { float name##_data[]; }; \
    bool uz_is_kept(int s) { return uint(uz_segment(s, 3)) < uint(uz_slots); } \
    int uz_kept(int s, int i) { return uz_offsets[slot] + uz_segment(s, 3) * width(slot) + i; } \
    float name(int s, int i) { return uz_is_kept(s) && uz_segment(s, 2) != 0 ? name##_data[uz_kept(s, i)] : 0; } \
    void set_##name(int s, int i, float value) { if (uz_is_kept(s)) name##_data[uz_kept(s, i)] = value; }
