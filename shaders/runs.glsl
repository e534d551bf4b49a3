// A thread takes a run of elements at a time: a quad, where the host has found that they are aligned, or else one.
// One is held as a quad too, of which only the first counts.
layout(constant_id = 1) const int RUN = 1;

#define LOAD(name, i) (RUN == 4 ? name##_quad(i) : vec4(name(i)))
#define STORE(name, i, values) if (RUN == 4) set_##name##_quad(i, values); else set_##name(i, (values).x)

float run_sum(vec4 values) { return RUN == 4 ? values.x + values.y + values.z + values.w : values.x; }
