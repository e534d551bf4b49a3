/* x [rows, width]; values and indices [rows, k]: each row's largest, in falling order. Ties go to the lower index. */
#include "kernel.h"

static bool outranks(float a, float b) { return a > b || (isnan(a) && !isnan(b)); }

/* An insertion sort that drops what falls off the end. Most values are turned away by one comparison. */
static void select_rows(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    int64_t width = c->t[0].shape[1], k = c->t[1].shape[1];
    for (int64_t r = begin; r < end; r++) {
        const float *x = row(&c->t[0], r);
        float *values = row(&c->t[1], r);
        int32_t *indices = (int32_t *)row(&c->t[2], r);
        for (int64_t i = 0; i < width; i++) {
            if (i >= k && !outranks(x[i], values[k - 1])) continue;
            int64_t place = min64(i, k - 1);
            for (; place > 0 && outranks(x[i], values[place - 1]); place--)
                values[place] = values[place - 1], indices[place] = indices[place - 1];
            values[place] = x[i], indices[place] = i;
        }
    }
}

void top_k(call *c) { for_each(c, c->t[0].shape[0], c->t[0].shape[1] * LANES, select_rows); }
