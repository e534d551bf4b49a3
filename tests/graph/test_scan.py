"""`scan` against the same step, unrolled in Python."""

import numpy as np
import pytest

from tests.graph.cases import f
from tests.graph.jobs import largest_error, new_job
from uzaleat.backends.cpu import CpuBackend
from uzaleat.graph import TOKENS, GraphError
from uzaleat.graph.loops.kernels import MapLoop, Repeat
from uzaleat.graph.ops.matmul import Contract, Matmul
from uzaleat.graph.plan import Limits

N = 6

# Each takes a state [N], an input [N] and a weight [N, N], and gives the next state and an output.
STEPS = {
    "a matmul": lambda h, x, w: [f.tanh(h @ w + x), h @ w],
    "only elementwise": lambda h, x, w: [h * f.sigmoid(x) + w[0], h * x],
    "work that needs no state": lambda h, x, w: [h * f.softmax(x @ w) + f.exp(x), f.rms_norm(h + 1) @ w],
    "a state that ignores itself": lambda h, x, w: [x * 2, h],
    "a state that never changes": lambda h, x, w: [h, h * x],
    "a constant state and output": lambda h, x, w: [w[1], w[2]],
    "views": lambda h, x, w: [f.tanh(f.concat([h[2:], x[:1], w[0, :1]])), f.transpose(f.reshape(h, [2, 3]))],
    "reductions": lambda h, x, w: [f.layer_norm(h + x) * f.max(x) + f.mean(h * w, 0), f.sum(h, None)],
    "a matrix made of the state": lambda h, x, w: [f.tanh(x @ (w * h)), f.broadcast_to(h, [2, N]) @ (w + x)],
    "a lookup by the state": lambda h, x, w: [f.embedding(w, f.to_int((h[0] > 0) * 5)) + x * h, h],
}


def unrolled(step, state, inputs):
    outputs = []
    for index in range(inputs.shape[0]):
        state, output = step(state, inputs[index])
        outputs.append(f.reshape(output, [1, *output.shape]))
    return f.concat(outputs, 0)


def differentiated(run, step, length, width=N, state=(N,)):
    job = new_job([1])
    first, inputs, weight = job.noise(state), job.noise((length, width)), job.noise((width, width))
    job.outputs = [run(lambda h, x: step(h, x, weight * 0.5), first, inputs)]
    _, grads = job.differentiate([first, inputs, weight])
    job.outputs += [
        f.zeros(x.shape) if grad is None else grad for x, grad in zip([first, inputs, weight], grads, strict=True)
    ]
    return job


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("name", STEPS)
def test_outputs_and_gradients(name, length):
    expected = differentiated(unrolled, STEPS[name], length).interpret()
    assert largest_error(differentiated(f.scan, STEPS[name], length).run(CpuBackend(2)), expected) < 1e-5


def remember(memory, x, w):
    memory = memory * f.sigmoid(w) + f.reshape(x, [-1, 1]) * x
    return [memory, f.tanh(x @ memory * 0.01)]


def test_a_large_state_is_computed_again_and_not_kept():
    expected = differentiated(unrolled, remember, 13, 48, (48, 48)).interpret()
    assert largest_error(differentiated(f.scan, remember, 13, 48, (48, 48)).run(CpuBackend(2)), expected) < 1e-5
    all_states = 4096 * 48 * 48 * 4
    assert sum(differentiated(f.scan, remember, 4096, 48, (48, 48)).plan(Limits()).arenas) < all_states / 2


def ops_in_and_around_loops(name):
    instructions = differentiated(f.scan, STEPS[name], 16).plan(Limits()).instructions
    inside = [inner.op for one in instructions if isinstance(one.op, Repeat) for inner in one.op.instructions]
    return [type(op) for op in inside], [type(one.op) for one in instructions]


def test_only_the_way_from_state_to_state_stays_in_the_loop():
    inside, around = ops_in_and_around_loops("a matmul")
    assert (inside.count(Matmul), Contract in inside, Contract in around) == (2, False, True)


@pytest.mark.parametrize("name", ["only elementwise", "work that needs no state"])
def test_an_elementwise_cycle_is_one_kernel_each_way(name):
    inside, around = ops_in_and_around_loops(name)
    assert (inside, around.count(MapLoop)) == ([], 2)


X = f.ones([TOKENS, N]) * 2


@pytest.mark.parametrize(
    ("step", "state", "inputs", "message"),
    [
        (lambda h, x: h, f.zeros([N]), X, "must return a list of two things"),
        (lambda h, x: [h[1:], h], f.zeros([N]), X, r"starts with shape \[6\], and the step returns one of shape \[5\]"),
        (lambda h, x: [[h, h], h], f.zeros([N]), X, r"returns one of shape \[6\] and \[6\]"),
        (lambda h, x: [h, "x"], f.zeros([N]), X, "the step's output must be a tensor"),
        (lambda h, x: [h, h + X], f.zeros([N]), X, "pass that among the inputs"),
        (lambda h, x: [h, h], X, X, "no axis of tokens"),
        (lambda h, x: [h, h], 0, [X, f.ones([3, N])], "must be the same tokens"),
        (lambda h, x: [h, h], 0, [], "not empty"),
        (lambda h, x: [h, f.shift(x)], 0, X, "cannot use shift"),
        (lambda h, x: [h, f.scan(lambda a, b: [a + b, a], 0, x)], 0, X, "cannot"),
        (3, 0, X, "`step` must be a function"),
    ],
)
def test_mistakes_are_named(step, state, inputs, message):
    with pytest.raises(GraphError, match=message):
        f.scan(step, state, inputs)


def test_whole_numbers_can_be_scanned():
    job = new_job([1])
    job.outputs = [f.scan(lambda total, x: [total + x, total + x], 0, job.leaf((4,), np.array([1, 2, 3, 4])))]
    assert job.run(CpuBackend(1))[0].tolist() == [1, 3, 6, 10]
