#include "recipe.h"

#include "functions.h"

/* Walks a strided tensor in row-major order, a run of its last axis at a time. */
typedef struct {
    const uz_tensor *t;
    int64_t index[UZ_MAX_RANK], offset;
} cursor;

INLINE void seek(cursor *at, const uz_tensor *t, int64_t first) {
    at->t = t, at->offset = 0;
    for (int axis = t->rank - 1; axis > 0; axis--) {
        at->index[axis] = first % t->shape[axis];
        at->offset += at->index[axis] * t->strides[axis];
        first /= t->shape[axis];
    }
    at->index[0] = first;
    at->offset += first * t->strides[0];
}

INLINE int64_t run_length(const cursor *at) { return at->t->shape[at->t->rank - 1] - at->index[at->t->rank - 1]; }

INLINE void next_run(cursor *at) {
    const uz_tensor *t = at->t;
    for (int axis = t->rank - 1; axis > 0; axis--) {
        at->offset += t->strides[axis - 1] - at->index[axis] * t->strides[axis];
        at->index[axis] = 0;
        if (++at->index[axis - 1] < t->shape[axis - 1]) return;
    }
}

/* The operand where it lies, if that will do; else a copy in `block`, padded to whole vectors. */
static value fetch(const uz_tensor *t, int64_t first, int64_t count, float *block) {
    cursor at;
    seek(&at, t, first);
    int64_t stride = t->strides[t->rank - 1];
    const float *reals = t->data;
    const int32_t *ints = t->data;
    if (run_length(&at) >= count && !t->is_int) {
        if (stride == 1 && count % LANES == 0) return (value){reals + at.offset, LANES};
        if (stride == 0) return store(block, splat(reals[at.offset])), (value){block, 0};
    }
    store(block + (count - 1) / LANES * LANES, splat(0));
    for (int64_t done = 0, run; done < count; done += run, next_run(&at)) {
        run = min64(run_length(&at), count - done);
        if (t->is_int && stride == 0) fill_floats(block + done, ints[at.offset], run);
        else if (t->is_int) for (int64_t i = 0; i < run; i++) block[done + i] = ints[at.offset + i * stride];
        else if (stride == 1) copy_floats(block + done, reals + at.offset, run);
        else if (stride == 0) fill_floats(block + done, reals[at.offset], run);
        else for (int64_t i = 0; i < run; i++) block[done + i] = reals[at.offset + i * stride];
    }
    return (value){block, LANES};
}

INLINE vec truth(ivec mask) { return (vec)(mask & (ivec)splat(1)); }

/* From 2^23 on floats have no fraction, so a sum that lands there is rounded, and at a tie to the even. */
INLINE vec nearest(vec x) {
    vec large = pick(x < 0, splat(-0x1p23f), splat(0x1p23f));
    return pick(vabs(x) < 0x1p23f, x + large - large, x);
}

/* NaN where fp32 may have rounded an operand. */
INLINE vec exclusive_or(vec a, vec b) {
    ivec exact = (vabs(a) < 0x1p24f) & (vabs(b) < 0x1p24f);
    ivec bits = __builtin_convertvector(pick(exact, a, splat(0)), ivec);
    return pick(exact, to_real(bits ^ __builtin_convertvector(pick(exact, b, splat(0)), ivec)), splat(NAN));
}

/* The remainder of a * b by n, or the quotient rounded down, on whole numbers. Doubles hold the product exactly.
   NaN where fp32 may have rounded an operand, or n is below 1. */
static void divide_wholes(bool remainder, value x, value y, value z, float *out, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES, x.data += x.step, y.data += y.step, z.data += z.step) {
        vec as = vtrunc(load(x.data)), bs = remainder ? vtrunc(load(y.data)) : splat(1);
        vec ns = vtrunc(load(remainder ? z.data : y.data));
        for (int lane = 0; lane < LANES; lane++) {
            double a = as[lane], b = bs[lane], n = ns[lane], quotient = floor(a * b / n);
            bool exact = fabs(a) <= 0x1p24 && fabs(b) <= 0x1p24 && n >= 1 && n <= 0x1p24;
            out[i + lane] = !exact ? NAN : remainder ? a * b - quotient * n : quotient;
        }
    }
}

void apply(uz_formula formula, value x, value y, value z, float *out, int64_t count) {
#define FORMULA(name, expression)                                                                                      \
    case name:                                                                                                         \
        _Pragma("GCC unroll 2") for (int64_t i = 0; i < count;                                                         \
                                     i += LANES, x.data += x.step, y.data += y.step, z.data += z.step) {               \
            __attribute__((unused)) vec a = load(x.data), b = load(y.data), c = load(z.data);                          \
            store(out + i, expression);                                                                                \
        }                                                                                                              \
        break;
    switch (formula) {
    case UZ_STOP_GRADIENT:
        FORMULA(UZ_COPY, a)
        FORMULA(UZ_ADD, a + b)
        FORMULA(UZ_SUBTRACT, a - b)
        FORMULA(UZ_MULTIPLY, a * b)
        FORMULA(UZ_DIVIDE, a / b)
        FORMULA(UZ_MAXIMUM, max_or_nan(a, b))
        FORMULA(UZ_MINIMUM, min_or_nan(a, b))
        FORMULA(UZ_LESS, truth(a < b))
        FORMULA(UZ_LESS_EQUAL, truth(a <= b))
        FORMULA(UZ_EQUAL, truth(a == b))
        FORMULA(UZ_WHERE, pick(a != 0, b, c))
        FORMULA(UZ_SQUARE, a * a)
        FORMULA(UZ_SQRT, vsqrt(a))
        FORMULA(UZ_EXP, vexp(a))
        FORMULA(UZ_LOG, vlog(a))
        FORMULA(UZ_SIN, vsine(a, 0))
        FORMULA(UZ_COS, vsine(a, 0.5f))
        FORMULA(UZ_TANH, vtanh(a))
        FORMULA(UZ_SIGMOID, vsigmoid(a))
        FORMULA(UZ_GELU, vgelu(a))
        FORMULA(UZ_GELU_SLOPE, vgelu_slope(a))
        FORMULA(UZ_NORMAL_CDF, vnormal_cdf(a))
        FORMULA(UZ_ABS, vabs(a))
        FORMULA(UZ_FLOOR, vfloor(a))
        FORMULA(UZ_TRUNC, vtrunc(a))
        FORMULA(UZ_ROUND, nearest(a))
        FORMULA(UZ_XOR, exclusive_or(a, b))
    case UZ_FLOOR_DIVIDE:
    case UZ_PRODUCT_REMAINDER: divide_wholes(formula == UZ_PRODUCT_REMAINDER, x, y, z, out, count);
    }
}

const float *evaluate(const call *c, int64_t first, int64_t count, float *target, float *scratch) {
    const uz_recipe *recipe = c->op->recipe;
    value values[UZ_MAX_VALUES];
    int n = 0;
    for (; n < recipe->operand_count; n++, scratch += PROGRAM_BLOCK) values[n] = fetch(&c->t[n], first, count, scratch);
    for (int i = 0; i < recipe->number_count; i++, scratch += LANES) {
        store(scratch, splat(recipe->numbers[i]));
        values[n++] = (value){scratch, 0};
    }
    /* A program of no steps is a copy of its one value. */
    static const uz_step COPY = {UZ_COPY, {0, 0, 0}};
    const uz_step *steps = recipe->step_count ? recipe->steps : &COPY;
    for (int i = 0, last = max64(recipe->step_count, 1) - 1; i <= last; i++, scratch += PROGRAM_BLOCK) {
        const uint8_t *sources = steps[i].sources;
        float *out = i == last && target && count % LANES == 0 ? target : scratch;
        apply(steps[i].formula, values[sources[0]], values[sources[1]], values[sources[2]], out, count);
        values[n++] = (value){out, LANES};
    }
    return values[n - 1].data;
}

/* Converting a float that is out of range is undefined, so it becomes an id that no table has. */
static int32_t to_int(float x) { return fabsf(x) < 2147483648.0f ? (int32_t)x : INT32_MIN; }

static void map_blocks(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const uz_tensor *out = &c->t[c->op->tensor_count - 1];
    int64_t total = element_count(out), stride = out->strides[out->rank - 1];
    float *reals = out->data;
    int32_t *ints = out->data;
    for (int64_t first = begin * PROGRAM_BLOCK; first < min64(total, end * PROGRAM_BLOCK); first += PROGRAM_BLOCK) {
        int64_t count = min64(PROGRAM_BLOCK, total - first);
        cursor at;
        seek(&at, out, first);
        float *target = stride == 1 && !out->is_int && run_length(&at) >= count ? reals + at.offset : NULL;
        const float *result = evaluate(c, first, count, target, scratch);
        if (result == target) continue;
        for (int64_t done = 0, run; done < count; done += run, next_run(&at)) {
            run = min64(run_length(&at), count - done);
            if (out->is_int) for (int64_t i = 0; i < run; i++) ints[at.offset + i * stride] = to_int(result[done + i]);
            else if (stride == 1) copy_floats(reals + at.offset, result + done, run);
            else for (int64_t i = 0; i < run; i++) reals[at.offset + i * stride] = result[done + i];
        }
    }
}

/* The operands, then the output, all of one shape. Each has its own strides, with neighbouring axes merged. */
void map(call *c) {
    for_each(c, ceil_div(element_count(&c->t[c->op->tensor_count - 1]), PROGRAM_BLOCK), PROGRAM_BLOCK, map_blocks);
}
