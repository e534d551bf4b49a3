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
};

layout(binding = 9, std140) uniform UzCounts { ivec4 uz_counts[2]; };

// This thread's number in the launch.
int element() { return (uz_first_group + int(gl_WorkGroupID.x)) * int(gl_WorkGroupSize.x) + int(gl_LocalInvocationID.x); }

// The rows that are live in this run. Leave alone what lies past them.
int rows() {
    int which = max(uz_rows.x, 0), live = uz_counts[which >> 2][which & 3] - uz_rows.y;
    return uz_rows.w * (uz_rows.x < 0 ? uz_rows.z : clamp(live, 0, uz_rows.z));
}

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
