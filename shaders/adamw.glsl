// schedule: the rate, the decay and the two bias corrections. norm: that of all gradients.
// weights and grads [count]. The gradients are cleared in the same pass.
#include "functions.glsl"

READS(0, float, schedule)
READS(1, float, norm)
WRITES(2, float, weights)
WRITES(3, float, grads)

ARGUMENTS {
    int count, first; // `first` elements of the tensor lie before these
    float gain1, gain2, clip, rate_factor, decays, eps; // a gain is 1 - beta
};

bool moves() { return is_finite(vec4(norm(0))).x; }

void advance(int i, inout float mean, inout float variance) {
    float grad = grads(i) * min(1, clip / (norm(0) + 1e-6)), rate = schedule(0) * rate_factor;
    mean += gain1 * (grad - mean);
    variance += gain2 * (grad * grad - variance);
    float step = rate / schedule(2) * mean / (sqrt(variance / schedule(3)) + eps);
    set_weights(i, weights(i) * (1 - rate * schedule(1) * decays) - step);
}
