/* Cross-entropy. logits and their gradient are [rows, classes]; all else is [rows]. */
#include "functions.h"
#include "kernel.h"

static bool target_fits(call *c, int64_t index) {
    int32_t target = ((const int32_t *)c->t[1].data)[index];
    if (target >= 0 && target < c->t[0].shape[1]) return true;
    c->out_of_range = true;
    return false;
}

/* Two running maxima, so that one need not wait for the other. */
static float peak_of(const float *x, int64_t n) {
    vec even = splat(-INFINITY), odd = even;
    for (int64_t i = 0; i < n; i += 2 * LANES) {
        even = vmax(load_or(x + i, n - i, -INFINITY), even);
        if (i + LANES < n) odd = vmax(load_or(x + i + LANES, n - i - LANES, -INFINITY), odd);
    }
    return lane_max(vmax(even, odd));
}

static void loss_rows(void *context, int64_t begin, int64_t end, float *scratch) {
    call *c = context;
    const int32_t *targets = c->t[1].data;
    int64_t n = c->t[0].shape[1];
    for (int64_t r = begin; r < end && target_fits(c, r); r++) {
        const float *logits = row(&c->t[0], r), peak = peak_of(logits, n);
        vec sum = {0};
        for (int64_t i = 0; i < n; i += LANES) sum += vexp(load_or(logits + i, n - i, -INFINITY) - peak);
        float log_sum = *row(&c->t[3], r) = peak + logf(lane_sum(sum));
        *row(&c->t[2], r) = log_sum - logits[targets[r]];
    }
}

/* logits, targets; loss, log_sum. */
void cross_entropy(call *c) { for_each(c, c->t[0].shape[0], c->t[0].shape[1], loss_rows); }

static void loss_rows_back(void *context, int64_t begin, int64_t end, float *scratch) {
    call *c = context;
    const int32_t *targets = c->t[1].data;
    int64_t n = c->t[0].shape[1];
    for (int64_t r = begin; r < end && target_fits(c, r); r++) {
        const float *logits = row(&c->t[0], r), log_sum = *row(&c->t[2], r), grad = *row(&c->t[3], r);
        float *out = row(&c->t[4], r);
        for (int64_t i = 0; i < n; i += LANES)
            store_upto(out + i, n - i, vexp(load_upto(logits + i, n - i) - log_sum) * grad);
        out[targets[r]] -= grad;
    }
}

/* logits, targets, log_sum, the gradient of the loss; the gradient of the logits, which may take their place. */
void cross_entropy_grad(call *c) { for_each(c, c->t[0].shape[0], c->t[0].shape[1], loss_rows_back); }
