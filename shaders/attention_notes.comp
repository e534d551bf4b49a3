// What attention's gradient needs to know of each query, in one buffer.
//
// result and grad [tokens, heads, width] and log_sums [tokens, heads], with any stride between tokens; segments [count, 4].
// notes [tokens, heads, 4]: the bits of the log sum and of dot(result, grad), and the segment's start and end.
// sinks [heads]; sink_grads [tokens, heads]: each query's share in their gradient.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS_QUADS(0, result)
READS_QUADS(1, grad)
READS(2, float, log_sums)
READS(3, int, segments)
READS(4, float, sinks)
WRITES(5, int, notes)
WRITES(6, float, sink_grads)

ARGUMENTS {
    ivec4 token_length, segment_length;
    int lanes, heads, width, result_stride, grad_stride, log_sum_stride;
};
#include "rows.glsl"
#include "segments.glsl"

void main() {
    int row = ROW, token = row / heads, head = row % heads, tokens = live(token_length), end = token < tokens ? width : 0;
    float sum = 0;
    ivec2 first = token * ivec2(result_stride, grad_stride) + head * width;
    EACH_RUN(i, end) sum += run_sum(LOAD(result, first.x + i) * LOAD(grad, first.y + i));
    sum = row_sum(sum);
    if (LANE > 0 || end == 0) return;
    Segment segment = segment_of(token, tokens);
    float log_sum = log_sums(token * log_sum_stride + head);
    set_sink_grads(row, -exp(max(sinks(head) - log_sum, -100)) * sum);
    set_notes(4 * row, floatBitsToInt(log_sum));
    set_notes(4 * row + 1, floatBitsToInt(sum));
    set_notes(4 * row + 2, segment.start);
    set_notes(4 * row + 3, segment.end);
}
