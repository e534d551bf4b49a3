/* Rows looked up by id, and the way back. The table is [count, width], ids are [n], and rows are [n, width]. */
#include "kernel.h"

bool ids_fit(call *c, const uz_tensor *ids, int64_t count) {
    const int32_t *id = ids->data;
    bool outside = false;
    for (int64_t i = 0; i < ids->shape[0]; i++) outside |= id[i] < 0 || id[i] >= count;
    c->out_of_range = outside;
    return !outside;
}

static void gather_rows(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const int32_t *ids = c->t[1].data;
    for (int64_t i = begin; i < end; i++) copy_floats(row(&c->t[2], i), row(&c->t[0], ids[i]), c->t[0].shape[1]);
}

/* table, ids; rows. */
void gather(call *c) {
    if (ids_fit(c, &c->t[1], c->t[0].shape[0])) for_each(c, c->t[1].shape[0], c->t[0].shape[1], gather_rows);
}

/* A task owns a range of the table and reads all the ids, so each row's sum keeps its order and needs no lock. */
static void scatter_rows(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const int32_t *ids = c->t[1].data;
    for (int64_t i = 0; i < c->t[1].shape[0]; i++)
        if (ids[i] >= begin && ids[i] < end) add_floats(row(&c->t[2], ids[i]), row(&c->t[0], i), c->t[0].shape[1]);
}

/* rows, ids; the table, to which they are added. */
void scatter_add(call *c) {
    int64_t count = c->t[2].shape[0], tasks = min64(pool_threads(c->pool), element_count(&c->t[0]) / TASK_ELEMENTS);
    if (ids_fit(c, &c->t[1], count)) parallel_for(c->pool, count, max64(1, count / max64(tasks, 1)), scatter_rows, c);
}
