"""Random graphs, whose values stay of ordinary size, so that one tolerance serves them all."""

import contextlib
import random

from tests.graph.cases import f
from tests.graph.jobs import new_job
from uzaleat.graph import TOKENS, GraphError
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.updates import add_to, assign
from uzaleat.graph.shapes import fixed_length, fixed_size


class Grower:
    """Each move makes a tensor from `x` and from others of the pool, or is refused for its shapes."""

    LENGTHS = (1, 2, 3, 4, 6)
    LONGEST_SEGMENT, MAX_ELEMENTS = 5, 200

    def __init__(self, seed):
        self.random = random.Random(seed)
        segments = [self.random.randint(1, self.LONGEST_SEGMENT) for _ in range(self.random.randint(1, 3))]
        self.job = new_job(segments, seed)
        self.leaves, self.pool = [], []
        self.pool += [self.leaf((TOKENS, *self.lengths(2))), self.leaf((TOKENS, *self.lengths(1)))]
        self.pool.append(self.leaf(self.lengths(2)))

    def lengths(self, count):
        return tuple(self.random.choices(self.LENGTHS, k=count))

    def leaf(self, shape):
        self.leaves.append(self.job.noise(shape))
        return self.leaves[-1]

    def ids(self, below):
        return self.job.leaf((TOKENS,), self.job.rng.integers(below, size=self.job.counts[TOKENS]))

    def axis(self, x):
        return self.random.randrange(max(len(x.shape), 1))

    def like(self, x):
        return self.random.choice([y for y in self.pool if y.shape == x.shape])

    def unary(self, x):
        return self.random.choice([f.tanh, f.sin, f.sigmoid, f.abs, f.silu, lambda x: 0.5 - x])(x)

    def binary(self, x):
        thinner = tuple(self.random.choice([1, dim]) for dim in x.shape[self.axis(x) :])
        y = self.random.choice([self.like(x), self.random.choice(self.pool), self.leaf(thinner)])
        return self.random.choice([f.add, f.subtract, lambda x, y: f.tanh(x) * y])(x, y)

    def where(self, x):
        return f.where(self.leaf(x.shape[-1:]) > 0, x, self.like(x))

    def reduce(self, x):
        axis = self.random.choice([None, self.axis(x), self.axis(x)])
        return self.random.choice([f.mean, f.max])(x, axis, self.random.random() < 0.5)

    def transpose(self, x):
        return f.transpose(x, self.axis(x), self.axis(x))

    def reshape(self, x):
        return f.reshape(x, [*x.shape[: bool(x.axis)], *self.lengths(self.random.randint(0, 2)), -1])

    def slice(self, x):
        key = self.random.choice([0, -1, slice(1, None), slice(None, -1), slice(1, 3)])
        return x[(*[slice(None)] * self.axis(x), key)]

    def concat(self, x):
        return f.concat([self.like(x), x, self.unary(x)][self.random.randint(0, 1) :], self.axis(x))

    def broadcast(self, x):
        shape = [self.random.choice(self.LENGTHS) if dim == 1 else dim for dim in x.shape]
        return f.broadcast_to(x, [TOKENS, *shape] if self.random.random() < 0.3 else shape)

    def matmul(self, x):
        shape = (*x.shape[-1:], *self.lengths(1))
        fitting = [y for y in self.pool if len(y.shape) == 2 and y.shape[0] == shape[0]]
        return f.tanh(x) @ self.random.choice([*fitting, self.leaf(shape), f.transpose(self.leaf(shape[::-1]))])

    def normalize(self, x):
        return self.random.choice([f.rms_norm, f.layer_norm])(x, eps=0.5)

    def attend(self, x):
        return f.attention(f.rope(x) if fixed_size(x.shape[-1:]) % 2 == 0 else x, f.tanh(self.like(x)), self.like(x))

    def look_up(self, x):
        return f.embedding(x, self.ids(fixed_size(x.shape[:1])))

    MOVES = (
        *(unary, binary, binary, binary, where, reduce),
        *(transpose, reshape, slice, concat, broadcast),
        *(matmul, normalize, attend, look_up),
    )

    def grow(self, size):
        while len(self.pool) < size:
            x = self.random.choice(self.pool[self.random.choice([0, -2]) :])
            with contextlib.suppress(GraphError):
                y = self.random.choice(self.MOVES)(self, x)
                if fixed_size(y.shape) <= self.MAX_ELEMENTS and len(y.shape) <= 4:
                    self.pool.append(y)


class WideGrower(Grower):
    """Every other kind of op too, at lengths that fill several vectors and tiles, on operands that lie awkwardly."""

    LENGTHS = (1, 1, 2, 3, 8, 17, 36)
    LONGEST_SEGMENT, MAX_ELEMENTS = 40, 700

    def awkward(self, shape):
        """A new tensor, as a view: a slice of a larger one, a transpose, or a broadcast."""
        axis, way = self.axis(f.zeros(shape)), self.random.randrange(4)
        if way == 0 and shape and shape[axis] != TOKENS:
            larger = self.leaf((*shape[:axis], shape[axis] + 3, *shape[axis + 1 :]))
            return larger[(*[slice(None)] * axis, slice(1, -2))]
        if way == 1 and len(shape) > 1 and TOKENS not in shape[-2:]:
            return f.transpose(self.leaf((*shape[:-2], shape[-1], shape[-2])))
        if way == 2:
            return f.broadcast_to(self.leaf(tuple(self.random.choice([1, dim]) for dim in shape)), shape)
        return self.leaf(shape)

    def like(self, x):
        return self.random.choice([super().like(x), self.awkward(x.shape)])

    def width(self, x):
        return fixed_length(x.shape, -1, "grow")

    def computed_ids(self, shape, below):
        """From a leaf, since rounding could tip a value that has been through other ops."""
        wanted = f.abs(self.awkward(shape)) * 2
        return f.to_int(f.where(wanted < below, wanted, 0))

    def matmul(self, x):
        width = self.width(x)
        return f.tanh(x) @ self.awkward((width, *self.lengths(1))) / width**0.5

    def look_up(self, x):
        shape = self.random.choice([(TOKENS,), (TOKENS, 2), self.lengths(1), ()])
        return f.embedding(x, self.computed_ids(shape, fixed_size(x.shape[:1])))

    def multiply_within(self, x):
        width = self.width(x)
        return f.tanh(x) @ self.awkward((*x.shape[:-2], width, *self.lengths(1))) / width**0.5

    def accumulate(self, x):
        return f.cumsum(f.tanh(x), self.axis(x))

    def route(self, x):
        (experts, columns), width = self.lengths(2), self.width(x)
        ids = self.computed_ids((*x.shape[:-1], *self.random.choice([(), (2,)])), experts)
        return f.expert_matmul(f.tanh(x), self.awkward((experts, width, columns)), ids) / width**0.5

    def rank(self, x):
        values, indices = f.top_k(self.awkward(x.shape), self.random.randint(1, self.width(x)))
        return x[(*[slice(None)] * (len(x.shape) - 1), slice(1))] * values + indices / self.width(x)

    def attend(self, x):
        shape = (*x.shape[:1], self.random.choice([1, *x.shape[1:2]]), *x.shape[2:])
        causal, window = self.random.random() < 0.7, self.random.choice([0, 1, 3, 33, 2**31 - 1])
        return f.attention(f.tanh(x), self.awkward(shape), self.awkward(shape), causal, window)

    def rotate(self, x):
        return f.rope(f.concat([x, self.like(x)]), base=1e6) if x.axis else f.softmax(x)

    def sequence(self, x):
        return self.random.choice([f.shift, lambda x: f.dropout(x, 0.25), lambda x: x * f.rand_like(x)])(x)

    def remember(self, x):
        r, k, v, kappa, a = (f.tanh(self.like(x)) / self.width(x) ** 0.5 for _ in range(5))
        return f.wkv7(r, -f.sigmoid(x), k, v, kappa, a)

    def convolve(self, x):
        return f.causal_conv(x, self.awkward((self.random.randint(1, 5), self.width(x))))

    def attend_linearly(self, x):
        q, k = (f.tanh(self.like(x)) / self.width(x) ** 0.5 for _ in range(2))
        log_decay = self.random.choice([None, -f.sigmoid(x), -f.sigmoid(f.sum(x))])
        return f.linear_attention(q, k, f.tanh(x), log_decay, self.random.choice([None, f.sigmoid(f.max(x))]))

    def score(self, x):
        return f.cross_entropy(x, self.computed_ids(x.shape[:1], self.width(x)))

    def recur(self, x):
        """Along a fixed axis: a scan along the tokens needs the engine's lanes."""
        fixed_length(x.shape, 0, "grow")
        first, weight = self.awkward(x.shape[1:]), self.awkward((self.width(x),) * 2) / self.width(x)
        mix = self.random.choice([f.sin, lambda h: h @ weight, lambda h: f.rms_norm(h, eps=4)])
        return f.scan(lambda h, item: [f.tanh(0.5 * mix(h) + item), h * f.sigmoid(item)], first, x)

    def swap_parts(self, x):
        axis = self.axis(x)
        return f.concat(f.split(x, [1, fixed_length(x.shape, axis, "grow") - 1], axis)[::-1], axis)

    MOVES = (
        *(Grower.unary, Grower.binary, Grower.where, Grower.reduce, Grower.normalize, Grower.concat),
        *(Grower.transpose, Grower.reshape, Grower.reshape, Grower.slice, Grower.broadcast, swap_parts),
        *(matmul, matmul, look_up, route, rank, attend, attend, rotate, sequence, remember, score, recur, recur),
        *(multiply_within, accumulate, convolve, attend_linearly),
    )


def random_job(seed, kind=Grower):
    """Some tensors of a random graph, and their gradients: as outputs, or added to variables as in training."""
    grower = kind(seed)
    grower.grow(grower.random.randint(6, 30))
    job = grower.job
    job.outputs = [*grower.pool[-2:], *grower.random.sample(grower.pool, 2)]
    for grad in job.differentiate(grower.leaves)[1]:
        if grad is None:
            continue
        if grad.axis or grower.random.random() < 0.5:
            job.outputs.append(grad)
        else:
            job.effects += add_to(job.leaf(grad.shape, job.rng.standard_normal(grad.shape), Variable), grad)
    return job


class VariableGrower(Grower):
    def leaf(self, shape):
        if TOKENS in shape:
            return super().leaf(shape)
        self.leaves.append(self.job.leaf(shape, self.job.rng.standard_normal(shape), Variable))
        return self.leaves[-1]


def random_assignment(seed):
    """As a learning rule makes: variables get values that are computed from them, or are views of one another."""
    grower = VariableGrower(seed)
    grower.grow(grower.random.randint(10, 30))
    variables = [x for x in grower.leaves if not x.axis]
    grower.pool += [*variables, *(f.transpose(x) for x in variables if len(x.shape) > 1)]
    grower.job.outputs = [y * 1.5 for y in grower.random.sample(grower.pool, 3)]
    grower.job.effects = assign(variables, [grower.like(x) for x in variables])
    return grower.job
