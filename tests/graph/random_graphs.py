"""Random graphs, whose values stay of ordinary size, so that one tolerance serves them all."""

import contextlib
import random

from tests.graph.cases import f
from tests.graph.jobs import new_job
from uzaleat.graph import TOKENS, GraphError
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.updates import add_to
from uzaleat.graph.shapes import fixed_size

LENGTHS = [1, 2, 3, 4, 6]


class Grower:
    """Each move makes a tensor from `x` and from others of the pool, or is refused for its shapes."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.job = new_job([self.random.randint(1, 5) for _ in range(self.random.randint(1, 3))], seed)
        self.leaves, self.pool = [], []
        self.pool += [self.leaf((TOKENS, *self.lengths(2))), self.leaf((TOKENS, *self.lengths(1)))]
        self.pool.append(self.leaf(self.lengths(2)))

    def lengths(self, count):
        return tuple(self.random.choices(LENGTHS, k=count))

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
        shape = [self.random.choice(LENGTHS) if dim == 1 else dim for dim in x.shape]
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
                if fixed_size(y.shape) <= 200 and len(y.shape) <= 4:
                    self.pool.append(y)


def random_job(seed):
    """Some tensors of a random graph, and their gradients: as outputs, or added to variables as in training."""
    grower = Grower(seed)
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
