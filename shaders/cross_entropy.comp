// logits [rows, classes] and targets [rows]. losses and log_sums [rows]: the log of each row's summed exponentials.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "functions.glsl"

READS(0, float, logits)
READS(1, int, targets)
WRITES(2, float, losses)
WRITES(3, float, log_sums)
REPORTS(4)

ARGUMENTS {
    ivec4 row_length;
    int lanes, classes, instruction;
};
#include "rows.glsl"

void main() {
    int row = ROW, first = row * classes, end = row < live(row_length) ? classes : 0;
    float peak = FAR_BELOW, total = 0;
    for (int i = LANE; i < end; i += lanes) peak = max(peak, logits(first + i));
    peak = row_maximum(peak);
    for (int i = LANE; i < end; i += lanes) total += exp(logits(first + i) - peak);
    total = row_sum(total);
    if (LANE > 0 || end == 0) return;

    float log_sum = peak + logarithm(vec4(total)).x;
    int target = targets(row);
    set_log_sums(row, log_sum);
    if (uint(target) < classes) set_losses(row, log_sum - logits(first + target));
    else report(instruction);
}
