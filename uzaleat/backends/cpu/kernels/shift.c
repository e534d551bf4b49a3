/* x [tokens, width], segments; y [tokens, width]: each row of x, moved by one token within its segment. */
#include "kernel.h"

/* Takes no notice of segments, whose edges are mended afterwards. */
static void move_rows(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const uz_tensor *x = &c->t[0], *y = &c->t[c->op->tensor_count - 1];
    for (int64_t token = begin; token < end; token++) {
        int64_t source = token - c->op->ints[0];
        if (source >= 0 && source < x->shape[0]) copy_floats(row(y, token), row(x, source), x->shape[1]);
    }
}

/* ints: the step, 1 or -1. */
void shift(call *c) {
    const uz_tensor *segments = &c->t[1], *y = &c->t[2];
    if (!segments_fit(c, segments, y->shape[0])) return;
    for_each(c, y->shape[0], y->shape[1], move_rows);
    for (int64_t i = 0; i < segments->shape[0]; i++) {
        const segment *s = (const segment *)row(segments, i);
        if (s->length) fill_floats(row(y, c->op->ints[0] > 0 ? s->start : s->start + s->length - 1), 0, y->shape[1]);
    }
}

/* Before y comes kept [slots, width]: the last row that each slot has seen. ints: 1. */
void kept_shift(call *c) {
    const uz_tensor *x = &c->t[0], *segments = &c->t[1], *kept = &c->t[2], *y = &c->t[3];
    int64_t width = y->shape[1];
    if (!segments_fit(c, segments, y->shape[0]) || !slots_fit(c, segments, kept->shape[0])) return;
    for_each(c, y->shape[0], width, move_rows);
    for (int64_t i = 0; i < segments->shape[0]; i++) {
        const segment *s = (const segment *)row(segments, i);
        if (!s->length) continue;
        if (s->first_position) copy_floats(row(y, s->start), row(kept, s->slot), width);
        else fill_floats(row(y, s->start), 0, width);
        copy_floats(row(kept, s->slot), row(x, s->start + s->length - 1), width);
    }
}
