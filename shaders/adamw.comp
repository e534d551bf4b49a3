// schedule: the rate, the decay and the two bias corrections. norm: that of all gradients.
// weights, grads, means and variances [count]. The gradients are cleared in the same pass.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"
#include "functions.glsl"

READS(0, float, schedule)
READS(1, float, norm)
WRITES(2, float, weights)
WRITES(3, float, grads)
WRITES(4, float, means)
WRITES(5, float, variances)

ARGUMENTS {
    int count;
    float gain1, gain2, clip, rate_factor, decays, eps; // a gain is 1 - beta
};

void main() {
    int i = ELEMENT;
    if (i >= count) return;
    if (is_finite(vec4(norm(0))).x) {
        float grad = grads(i) * min(1, clip / (norm(0) + 1e-6)), rate = schedule(0) * rate_factor;
        float mean = means(i) + gain1 * (grad - means(i));
        float variance = variances(i) + gain2 * (grad * grad - variances(i));
        float step = rate / schedule(2) * mean / (sqrt(variance / schedule(3)) + eps);
        set_weights(i, weights(i) * (1 - rate * schedule(1) * decays) - step);
        set_means(i, mean);
        set_variances(i, variance);
    }
    set_grads(i, 0);
}
