/* Matrix products in which each row chooses its matrix. ids and order are [rows]; the weights are [experts, K, N].

   In `order`, the rows of an expert are a run. A run is multiplied as in matmul.c, and its rows are gathered while they
   are packed. Every element sums in the same order, however the tasks are cut. */
#include "tile.h"

_Static_assert((COLUMN_BLOCK + ROW_BLOCK) * DEPTH_BLOCK + TILE_ROWS * COLUMN_BLOCK <= SCRATCH_FLOATS, "the blocks fit");

/* Experts count from 1 here, between the two kinds of id that name none. */
static int64_t bucket(int32_t id, int64_t experts) { return min64(max64(id, -1), experts) + 1; }

/* ids; order. ints: the number of experts. A counting sort. */
void order_by_expert(call *c) {
    const int32_t *ids = c->t[0].data;
    int32_t *order = c->t[1].data, *next = (int32_t *)pool_shared_scratch(c->pool);
    int64_t rows = c->t[0].shape[0], experts = c->op->ints[0];
    memset(next, 0, (experts + 3) * sizeof *next);
    for (int64_t i = 0; i < rows; i++) next[bucket(ids[i], experts) + 1]++;
    for (int64_t b = 0; b <= experts; b++) next[b + 1] += next[b];
    for (int64_t i = 0; i < rows; i++) order[next[bucket(ids[i], experts)]++] = i;
}

typedef struct {
    const uz_tensor *a, *b, *out; /* the first two inputs, and the output */
    const int32_t *ids, *order;
    int64_t rows, columns, row_parts, column_parts;
    bool transposed, accumulate;
} routed;

static int32_t expert_at(const routed *p, int64_t place) { return p->ids[p->order[place]]; }

static int64_t start_of_run(const routed *p, int64_t expert) {
    int64_t low = 0, high = p->rows;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (expert_at(p, middle) < expert) low = middle + 1;
        else high = middle;
    }
    return low;
}

/* Row d of panels of [depth, TILE_COLUMNS], which lie one after another. */
static void pack_row(const float *from, int64_t width, int64_t d, int64_t depth, float *panels) {
    for (int64_t x = 0; x < width; x += LANES)
        store(panels + (x / TILE_COLUMNS * depth + d) * TILE_COLUMNS + x % TILE_COLUMNS, load_upto(from + x, width - x));
}

static void pack_weights(const routed *p, int64_t expert, int64_t k, int64_t depth, int64_t j, int64_t width,
                         float *panels) {
    const float *w = row(p->b, expert);
    int64_t stride = p->b->shape[2];
    if (p->transposed)
        for (int64_t x = 0; x < width; x += TILE_COLUMNS)
            transpose(min64(TILE_COLUMNS, width - x), depth, w + (j + x) * stride + k, stride, panels + x * depth,
                      TILE_COLUMNS, true);
    else
        for (int64_t d = 0; d < depth; d++) pack_row(w + (k + d) * stride + j, width, d, depth, panels);
}

static void times_panels(int64_t rows, int64_t width, int64_t depth, left_matrix a, const float *panels, float *c,
                         int64_t c_stride, bool accumulate) {
    for (int64_t x = 0; x < width; x += TILE_COLUMNS)
        multiply(rows, min64(TILE_COLUMNS, width - x), depth, a, panels + x * depth, TILE_COLUMNS, c + x, c_stride,
                 accumulate);
}

/* Rows of a run lie anywhere, so the processor cannot foresee the next. */
static void prefetch_row(const routed *p, const uz_tensor *t, int64_t place, int64_t from, int64_t count) {
    for (int64_t i = 0; i < count && place < p->rows; i += 16) __builtin_prefetch(row(t, p->order[place]) + from + i);
}

/* The places from `first` to `last`, which have one expert, and a block of columns from j on. */
static void multiply_run(const routed *p, int64_t first, int64_t last, int64_t j, int64_t width, float *scratch) {
    float *panels = scratch, *strip = panels + COLUMN_BLOCK * DEPTH_BLOCK, *sums = strip + ROW_BLOCK * DEPTH_BLOCK;
    int64_t whole = p->a->shape[1], step = ceil_div(whole, ceil_div(whole, DEPTH_BLOCK));
    for (int64_t k = 0; k < whole; k += step) {
        int64_t depth = min64(step, whole - k);
        pack_weights(p, expert_at(p, first), k, depth, j, width, panels);
        for (int64_t i = first; i < last; i += TILE_ROWS) {
            int64_t rows = min64(TILE_ROWS, last - i);
            for (int64_t r = 0; r < rows; r++) {
                copy_floats(strip + r * DEPTH_BLOCK, row(p->a, p->order[i + r]) + k, depth);
                prefetch_row(p, p->a, i + r + TILE_ROWS, k, depth);
                prefetch_row(p, p->out, i + r, j, width);
            }
            times_panels(rows, width, depth, (left_matrix){strip, DEPTH_BLOCK, 1}, panels, sums, COLUMN_BLOCK, false);
            for (int64_t r = 0; r < rows; r++) {
                float *y = row(p->out, p->order[i + r]) + j;
                if (k == 0) copy_floats(y, sums + r * COLUMN_BLOCK, width);
                else add_floats(y, sums + r * COLUMN_BLOCK, width);
            }
        }
    }
}

/* A task is a range of the order, so that a popular expert is shared out, and a block of columns. */
static void product_tasks(void *context, int64_t begin, int64_t end, float *scratch) {
    const routed *p = context;
    for (int64_t task = begin; task < end; task++) {
        int64_t part = task / p->column_parts, j = task % p->column_parts * COLUMN_BLOCK;
        int64_t stop = p->rows * (part + 1) / p->row_parts;
        for (int64_t first = p->rows * part / p->row_parts, last; first < stop; first = last) {
            last = min64(stop, start_of_run(p, expert_at(p, first) + 1));
            multiply_run(p, first, last, j, min64(COLUMN_BLOCK, p->columns - j), scratch);
        }
    }
}

/* A task is a part of one expert's K rows, and a block of columns. The depth of the product is the expert's run. */
static void contraction_task(const routed *p, int64_t task, float *scratch) {
    float *panels = scratch, *lefts = scratch + COLUMN_BLOCK * DEPTH_BLOCK;
    int64_t expert = task / p->column_parts / p->row_parts, part = task / p->column_parts % p->row_parts;
    int64_t top = p->a->shape[1] * part / p->row_parts, bottom = p->a->shape[1] * (part + 1) / p->row_parts;
    int64_t j = task % p->column_parts * COLUMN_BLOCK, width = min64(COLUMN_BLOCK, p->columns - j);
    int64_t first = start_of_run(p, expert), last = start_of_run(p, expert + 1);
    float *out = row(p->out, expert) + j;
    for (int64_t i = top; i < bottom && first == last && !p->accumulate; i++) fill_floats(out + i * p->columns, 0, width);
    for (int64_t place = first; place < last; place += DEPTH_BLOCK) {
        int64_t depth = min64(DEPTH_BLOCK, last - place);
        for (int64_t d = 0; d < depth; d++) {
            prefetch_row(p, p->b, place + d + ROWS_AHEAD, j, width);
            pack_row(row(p->b, p->order[place + d]) + j, width, d, depth, panels);
        }
        for (int64_t i = top; i < bottom; i += ROW_BLOCK) {
            int64_t rows = min64(ROW_BLOCK, bottom - i);
            for (int64_t d = 0; d < depth; d++) {
                prefetch_row(p, p->a, place + d + ROWS_AHEAD, i, rows);
                copy_floats(lefts + d * ROW_BLOCK, row(p->a, p->order[place + d]) + i, rows);
            }
            times_panels(rows, width, depth, (left_matrix){lefts, 1, ROW_BLOCK}, panels, out + i * p->columns,
                         p->columns, p->accumulate || place > first);
        }
    }
}

static void contraction_tasks(void *context, int64_t begin, int64_t end, float *scratch) {
    for (int64_t task = begin; task < end; task++) contraction_task(context, task, scratch);
}

/* If an id names no expert, the call is marked. */
static routed route(call *c, int64_t experts) {
    const uz_tensor *out = &c->t[4];
    routed p = {&c->t[0], &c->t[1], out, c->t[2].data, c->t[3].data, c->t[2].shape[0], out->shape[out->rank - 1],
                .transposed = c->op->ints[0], .accumulate = c->op->accumulate};
    p.column_parts = ceil_div(p.columns, COLUMN_BLOCK);
    c->out_of_range = p.rows && (expert_at(&p, 0) < 0 || expert_at(&p, p.rows - 1) >= experts);
    return p;
}

/* x [rows, K], the weights, ids, order; y [rows, N]. With ints[0], each matrix is transposed: K and N change places. */
void expert_matmul(call *c) {
    routed p = route(c, c->t[1].shape[0]);
    p.row_parts = min64(p.rows, pool_threads(c->pool));
    if (p.rows && !c->out_of_range) parallel_for(c->pool, p.row_parts * p.column_parts, 1, product_tasks, &p);
}

/* a [rows, K], b [rows, N], ids, order; the gradient of the weights. */
void expert_contract(call *c) {
    int64_t experts = c->t[4].shape[0];
    routed p = route(c, experts);
    int64_t wanted = ceil_div(TASKS_PER_THREAD * pool_threads(c->pool), experts * p.column_parts);
    p.row_parts = min64(wanted, ceil_div(p.a->shape[1], ROW_BLOCK));
    if (!c->out_of_range) parallel_for(c->pool, experts * p.row_parts * p.column_parts, 1, contraction_tasks, &p);
}
