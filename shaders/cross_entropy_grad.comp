// logits [rows, classes]; targets, log_sums and grad [rows]. result: the gradient of the logits, which it may overwrite.
// The rows of both may be padded, and the result's padding gets zeros.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "runs.glsl"

READS_QUADS(0, logits)
READS(1, int, targets)
READS(2, float, log_sums)
READS(3, float, grad)
WRITES_QUADS(4, result)
REPORTS(5)

ARGUMENTS {
    ivec4 element_length;
    int classes, stride, instruction;
};

void main() {
    int i = ELEMENT * RUN, row = i / stride;
    ivec4 class_index = i % stride + ivec4(0, 1, 2, 3);
    if (i >= live(element_length)) return;
    int target = targets(row);
    if (class_index.x == 0 && uint(target) >= classes) report(instruction);
    vec4 slopes = (exp(LOAD(logits, i) - log_sums(row)) - vec4(equal(class_index, ivec4(target)))) * grad(row);
    STORE(result, i, mix(vec4(0), slopes, lessThan(class_index, ivec4(classes))));
}
