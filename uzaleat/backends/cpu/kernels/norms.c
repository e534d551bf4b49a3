/* Normalisation. x, y and their gradients are [tokens, groups, n]; factor is [tokens, groups]. ints: center. */
#include "kernel.h"

INLINE float mean_of(const float *x, int64_t n) {
    vec sum = {0};
    for (int64_t i = 0; i < n; i += LANES) sum += load_upto(x + i, n - i);
    return lane_sum(sum) / n;
}

static void normalize_rows(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    int64_t groups = c->t[0].shape[1], n = c->t[0].shape[2];
    bool center = c->op->ints[0];
    float eps = c->op->reals[0];
    for (int64_t token = begin; token < end; token++)
        for (int64_t g = 0; g < groups; g++) {
            const float *x = row(&c->t[0], token) + g * n;
            float *y = row(&c->t[1], token) + g * n, mean = center ? mean_of(x, n) : 0;
            vec squares = {0};
            for (int64_t i = 0; i < n; i += LANES) {
                vec centred = load_or(x + i, n - i, mean) - mean;
                squares += centred * centred;
            }
            float factor = row(&c->t[2], token)[g] = 1 / sqrtf(lane_sum(squares) / n + eps);
            for (int64_t i = 0; i < n; i += LANES) store_upto(y + i, n - i, (load_upto(x + i, n - i) - mean) * factor);
        }
}

/* x; y, factor. reals: eps. */
void normalize(call *c) { for_each(c, c->t[0].shape[0], c->t[0].shape[1] * c->t[0].shape[2], normalize_rows); }

static void normalize_rows_back(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    int64_t groups = c->t[0].shape[1], n = c->t[0].shape[2];
    bool center = c->op->ints[0];
    for (int64_t token = begin; token < end; token++)
        for (int64_t g = 0; g < groups; g++) {
            const float *grad = row(&c->t[0], token) + g * n, *y = row(&c->t[1], token) + g * n;
            float *out = row(&c->t[3], token) + g * n, factor = row(&c->t[2], token)[g];
            float mean = center ? mean_of(grad, n) : 0, along = dot(grad, y, n) / n;
            for (int64_t i = 0; i < n; i += LANES)
                store_upto(out + i, n - i, (load_upto(grad + i, n - i) - mean - load_upto(y + i, n - i) * along) * factor);
        }
}

/* The gradient of y, y, factor; the gradient of x. */
void normalize_grad(call *c) {
    for_each(c, c->t[0].shape[0], c->t[0].shape[1] * c->t[0].shape[2], normalize_rows_back);
}
