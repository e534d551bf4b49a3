// logits [rows, classes]; targets, log_sums and grad [rows]. result: the gradient of the logits, which it may overwrite.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, float, logits)
READS(1, int, targets)
READS(2, float, log_sums)
READS(3, float, grad)
WRITES(4, float, result)
REPORTS(5)

ARGUMENTS {
    ivec4 element_length;
    int classes, instruction;
};

void main() {
    int i = ELEMENT, row = i / classes, class_index = i % classes;
    if (i >= live(element_length)) return;
    int target = targets(row);
    if (class_index == 0 && uint(target) >= classes) report(instruction);
    set_result(i, (exp(logits(i) - log_sums(row)) - float(class_index == target)) * grad(row));
}
