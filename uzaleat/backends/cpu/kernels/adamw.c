/* weight, gradient, mean, variance, all dense; the schedule (rate, decay, two bias corrections); the gradients' norm.
   reals: beta1, beta2, clip, the factor on the rate, eps. ints: whether the weight decays.
   The gradient is cleared in the same pass, while its cache line is here. */
#include "kernel.h"

typedef struct {
    float *weights, *grads;
    int64_t count;
    bool moves; /* not if the norm is no finite number */
    float clip, gain1, gain2, eps, shrink, step, unbias;
} update;

INLINE update update_of(const call *c) {
    const float *schedule = c->t[4].data, norm = *(const float *)c->t[5].data;
    const double *reals = c->op->reals, rate = schedule[0] * reals[3];
    return (update){
        .weights = c->t[0].data,
        .grads = c->t[1].data,
        .count = element_count(&c->t[0]),
        .moves = isfinite(norm),
        .clip = fmin(1, reals[2] / (norm + 1e-6)),
        .gain1 = 1 - reals[0],
        .gain2 = 1 - reals[1],
        .eps = reals[4],
        .shrink = 1 - rate * schedule[1] * c->op->ints[0],
        .step = rate / schedule[2],
        .unbias = 1 / sqrt(schedule[3]),
    };
}

/* Moves the moments and the weights at i, and returns the variance's root. */
INLINE vec advance(const update *u, int64_t i, vec *mean, vec *variance) {
    int64_t left = u->count - i;
    vec grad = load_upto(u->grads + i, left) * u->clip;
    *mean += u->gain1 * (grad - *mean);
    *variance += u->gain2 * (grad * grad - *variance);
    vec root = vsqrt(*variance), change = u->step * *mean / (root * u->unbias + u->eps);
    store_upto(u->weights + i, left, load_upto(u->weights + i, left) * u->shrink - change);
    store_upto(u->grads + i, left, splat(0));
    return root;
}

static void update_vectors(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const update u = update_of(c);
    float *means = c->t[2].data, *variances = c->t[3].data;
    if (!u.moves) {
        fill_floats(u.grads + begin * LANES, 0, min64(u.count, end * LANES) - begin * LANES);
        return;
    }
    for (int64_t i = begin * LANES; i < end * LANES; i += LANES) {
        int64_t left = u.count - i;
        vec mean = load_upto(means + i, left), variance = load_upto(variances + i, left);
        advance(&u, i, &mean, &variance);
        store_upto(means + i, left, mean);
        store_upto(variances + i, left, variance);
    }
}

void adamw(call *c) { for_each(c, ceil_div(element_count(&c->t[0]), LANES), 2 * LANES, update_vectors); }

/* With codes [blocks, 128] and scales [blocks, 2] for the moments, as `pack` in packed_adamw.py lays them out. */
enum { BLOCK = 256, HALF = BLOCK / 2, MOST_ROOT = 255, MOST_DIRECTION = 127 };
static const float LEAST_SCALE = 1e-30f;

INLINE vec decoded(uvec codes, int most, float scale) {
    vec share = to_real((ivec)codes & most) * (1.0f / most);
    return scale * share * share;
}

INLINE uvec coded(vec size, int most, float scale, uvec turns) {
    vec dither = to_real((ivec)(turns >> 8)) * 0x1p-24f;
    return (uvec) __builtin_convertvector(vmin((float)most * vsqrt(size * (1 / scale)) + dither, splat(most)), ivec);
}

static void update_block(const update *u, int64_t first, float *words, float *scales, uint32_t step) {
    vec roots[BLOCK / LANES] = {0}, directions[BLOCK / LANES] = {0};
    vec most_root = splat(LEAST_SCALE), most_size = most_root;
    for (int j = 0; j < BLOCK && first + j < u->count; j += LANES) {
        uvec codes = (uvec)load(words + j % HALF) >> (j / HALF * 16);
        codes &= (uvec)(lane_index() < (int32_t)min64(u->count - first - j, LANES));
        vec root = decoded(codes, MOST_ROOT, scales[0]), variance = root * root;
        vec mean = (vec)((uvec)decoded(codes >> 8, MOST_DIRECTION, scales[1]) | codes >> 15 << 31) * (root + u->eps);
        roots[j / LANES] = root = advance(u, first + j, &mean, &variance);
        directions[j / LANES] = mean / (root + u->eps);
        most_root = vmax(root, most_root);
        most_size = vmax(vabs(directions[j / LANES]), most_size);
    }
    float root_scale = scales[0] = lane_max(most_root), size_scale = scales[1] = lane_max(most_size);
    for (int j = 0; j < HALF; j += LANES) {
        uvec word = {0};
        for (int half = 0; half < 2; half++) {
            int at = j + half * HALF;
            uvec place = (uvec)lane_index() + (uint32_t)(first + at);
            vec direction = directions[at / LANES];
            uvec root = coded(roots[at / LANES], MOST_ROOT, root_scale, place * 0x9E3779B1u + step * 0xC13FA9A9u);
            uvec size = coded(vabs(direction), MOST_DIRECTION, size_scale, place * 0x85EBCA6Bu + step * 0x91E10DA5u);
            word |= (root | size << 8 | ((uvec)(direction < 0) & 0x8000)) << (16 * half);
        }
        store(words + j, (vec)word);
    }
}

static void update_blocks(void *context, int64_t begin, int64_t end, float *scratch) {
    const call *c = context;
    const update u = update_of(c);
    float *words = c->t[2].data, *scales = c->t[3].data;
    if (!u.moves) {
        fill_floats(u.grads + begin * BLOCK, 0, min64(u.count, end * BLOCK) - begin * BLOCK);
        return;
    }
    uint32_t step = ((const float *)c->t[4].data)[4];
    for (int64_t block = begin; block < end; block++)
        update_block(&u, block * BLOCK, words + block * HALF, scales + 2 * block, step);
}

void packed_adamw(call *c) { for_each(c, ceil_div(element_count(&c->t[0]), BLOCK), 4 * BLOCK, update_blocks); }
