/* An op from a pack. Its inputs and then its result, each dense, as [rows, width] or, if it is shared, as [1, all]. */
#include "kernel.h"

static void run_rows(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const uz_pack_op *op = c->op->pack_op;
    const float *inputs[UZ_MAX_OPERANDS];
    int count = c->op->tensor_count - 1;
    for (int i = 0; i < count; i++) inputs[i] = row(&c->t[i], op->shared[i] ? 0 : begin);
    op->kernel(end - begin, inputs, op->widths, op->numbers, row(&c->t[count], begin));
}

void pack_op(call *c) {
    const uz_pack_op *op = c->op->pack_op;
    int64_t rows = c->t[c->op->tensor_count - 1].shape[0], elements = 0;
    if (op->kernel) {
        for (int i = 0; i < c->op->tensor_count; i++) elements += op->widths[i];
        const char *before = *op->running;
        *op->running = op->blame;
        for_each(c, rows, elements, run_rows);
        *op->running = before;
    } else if (rows) {
        c->out_of_range = !op->in_python(rows);
    }
}
