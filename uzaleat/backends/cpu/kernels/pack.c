/* An op from a pack. Its tensors and its result are dense, as [rows, width] or, if one is shared, as [1, all].
   Between them, a sequence op has the segments, and in decoding the kept states. ints: keeps, the size of a state. */
#include "kernel.h"

static const uz_tensor *result_of(const call *c) { return &c->t[c->op->tensor_count - 1]; }
static int table_of(const call *c) { return c->op->tensor_count - 2 - c->op->ints[0]; }

static void find_rows(const call *c, int count, int64_t first, const float **inputs) {
    for (int i = 0; i < count; i++) inputs[i] = row(&c->t[i], c->op->pack_op->shared[i] ? 0 : first);
}

static void run_rows(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const uz_pack_op *op = c->op->pack_op;
    const float *inputs[UZ_MAX_OPERANDS];
    find_rows(c, c->op->tensor_count - 1, begin, inputs);
    op->kernel(end - begin, inputs, op->widths, op->numbers, row(result_of(c), begin));
}

static void run_segments(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const uz_pack_op *op = c->op->pack_op;
    const uz_tensor *table = &c->t[table_of(c)];
    const float *inputs[UZ_MAX_OPERANDS];
    for (int64_t index = begin; index < end; index++) {
        const segment *s = (const segment *)row(table, index);
        float *state = c->op->ints[0] ? row(table + 1, s->slot) : scratch;
        if (!c->op->ints[0] || !s->first_position) fill_floats(state, 0, c->op->ints[1]);
        find_rows(c, table_of(c), s->start, inputs);
        op->sequence_kernel(s->length, inputs, op->widths, op->numbers, row(result_of(c), s->start), state);
    }
}

static void run_items(call *c, int64_t items, range_body *body) {
    const uz_pack_op *op = c->op->pack_op;
    int64_t rows = result_of(c)->shape[0], elements = 0;
    if (!rows || !items) return;
    if (op->in_python) {
        c->out_of_range = !op->in_python(rows, items);
        return;
    }
    for (int i = 0; i < UZ_MAX_OPERANDS; i++) elements += op->widths[i];
    const char *before = *op->running;
    *op->running = op->blame;
    for_each(c, items, elements * (rows / items), body);
    *op->running = before;
}

void pack_op(call *c) { run_items(c, result_of(c)->shape[0], run_rows); }

void pack_recurrence(call *c) {
    if (recurrence_fits(c, table_of(c))) run_items(c, c->t[table_of(c)].shape[0], run_segments);
}
