/* weight, gradient, mean, variance, all dense; the schedule (rate, decay, two bias corrections); the gradients' norm.
   reals: beta1, beta2, clip, the factor on the rate, eps. ints: whether the weight decays.
   The gradient is cleared in the same pass, while its cache line is here. */
#include "kernel.h"

static void update_vectors(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    float *weights = c->t[0].data, *grads = c->t[1].data, *means = c->t[2].data, *variances = c->t[3].data;
    const float *schedule = c->t[4].data, norm = *(const float *)c->t[5].data;
    const double *reals = c->op->reals, rate = schedule[0] * reals[3];
    int64_t count = element_count(&c->t[0]);
    if (!isfinite(norm)) {
        fill_floats(grads + begin * LANES, 0, min64(count, end * LANES) - begin * LANES);
        return;
    }
    float clip = fmin(1, reals[2] / (norm + 1e-6)), gain1 = 1 - reals[0], gain2 = 1 - reals[1], eps = reals[4];
    float shrink = 1 - rate * schedule[1] * c->op->ints[0], step = rate / schedule[2], unbias = 1 / sqrt(schedule[3]);
    for (int64_t i = begin * LANES; i < end * LANES; i += LANES) {
        int64_t left = count - i;
        vec grad = load_upto(grads + i, left) * clip;
        vec mean = load_upto(means + i, left), variance = load_upto(variances + i, left);
        mean += gain1 * (grad - mean);
        variance += gain2 * (grad * grad - variance);
        vec weight = load_upto(weights + i, left) * shrink - step * mean / (vsqrt(variance) * unbias + eps);
        store_upto(weights + i, left, weight);
        store_upto(means + i, left, mean);
        store_upto(variances + i, left, variance);
        store_upto(grads + i, left, splat(0));
    }
}

void adamw(call *c) { for_each(c, ceil_div(element_count(&c->t[0]), LANES), 2 * LANES, update_vectors); }
