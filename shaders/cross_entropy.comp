// logits [rows, classes], whose rows may be padded, and targets [rows].
// losses and log_sums [rows]: the log of each row's summed exponentials.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "functions.glsl"

READS_QUADS(0, logits)
READS(1, int, targets)
WRITES(2, float, losses)
WRITES(3, float, log_sums)
REPORTS(4)

ARGUMENTS {
    ivec4 row_length;
    int lanes, classes, stride, instruction;
};
#include "rows.glsl"

void main() {
    int row = ROW, first = row * stride, end = row < live(row_length) ? classes : 0;
    // One pass: when a higher peak turns up, what has been summed shrinks to match.
    float own_peak = FAR_BELOW, total = 0;
    EACH_RUN(i, end) {
        bvec4 inside = lessThan(i + ivec4(0, 1, 2, 3), ivec4(end));
        vec4 values = mix(vec4(FAR_BELOW), LOAD(logits, first + i), inside);
        float highest = max(max(max(values.x, values.y), max(values.z, values.w)), own_peak);
        total = total * exp(max(own_peak - highest, -100)) + run_sum(mix(vec4(0), exp(values - highest), inside));
        own_peak = highest;
    }
    float peak = row_maximum(own_peak);
    total = row_sum(total * exp(max(own_peak - peak, -100)));
    if (LANE > 0 || end == 0) return;

    float log_sum = peak + logarithm(vec4(total)).x;
    int target = targets(row);
    set_log_sums(row, log_sum);
    if (uint(target) < classes) set_losses(row, log_sum - logits(first + target));
    else report(instruction);
}
