"""A graph with all that a run needs, and two ways to run it: planned on a backend, or node by node in float64."""

from dataclasses import dataclass, field

import numpy as np

from uzaleat.graph import TOKENS, Axis
from uzaleat.graph.autodiff import gradients
from uzaleat.graph.ops.leaves import Constant, Input, Number, Variable
from uzaleat.graph.ops.sequence import SEGMENTS
from uzaleat.graph.planner import make_plan
from uzaleat.graph.tensor import ShapedOp, nodes_behind

SPARE_ROWS = 3  # plans are built for this many more rows than are live


@dataclass
class Job:
    counts: dict
    rng: np.random.Generator
    values: dict = field(default_factory=dict)  # of the inputs and variables, by name
    outputs: list = field(default_factory=list)
    effects: list = field(default_factory=list)

    def live(self, shape):
        return tuple(self.counts[dim] if isinstance(dim, Axis) else dim for dim in shape)

    def leaf(self, shape, values, kind=Input):
        name, dtype = f"leaf{len(self.values)}", "int32" if values.dtype.kind == "i" else "float32"
        self.values[name] = values.astype(dtype)
        return kind(name, shape, dtype)()

    def noise(self, shape):
        return self.leaf(shape, self.rng.standard_normal(self.live(shape)))

    def differentiate(self, wrt):
        """Gives each real output a random upstream gradient. Returns those, and the gradients that follow."""
        seeds = {y: self.noise(y.shape) for y in self.outputs if y.dtype == "float32"}
        return seeds, gradients(seeds, wrt)

    def nodes(self):
        return nodes_behind([*(y.node for y in self.outputs), *self.effects])

    def variables(self):
        return sorted({node.op.name for node in self.nodes() if isinstance(node.op, Variable)})

    def interpret(self, changes=None):
        """The outputs, then the variables: with no fusion and no plan, from each op's own reference."""
        leaves = {name: _widened(values) for name, values in (self.values | (changes or {})).items()}
        known = {}
        for node in self.nodes():
            match node.op:
                case Input(name=name) | Variable(name=name):
                    result = leaves[name]
                case Number(number=number):
                    result = np.float64(number)
                case Constant(array=array):
                    result = array
                case op:
                    op = op.with_shape(self.live(op.shape)) if isinstance(op, ShapedOp) else op
                    with np.errstate(all="ignore"):
                        result = op.reference(*(known[x] for x in node.inputs))
            for y, array in zip(node.outputs, result if isinstance(result, tuple) else [result], strict=True):
                assert array.shape == self.live(y.shape), f"the shape rule of {node.op} is wrong"
                known[y] = array if isinstance(node.op, Variable) else _widened(array)
        return [*(known[y] for y in self.outputs), *(leaves[name] for name in self.variables())]

    def plan(self, limits, chunks=None):
        capacities = {axis: count + SPARE_ROWS for axis, count in self.counts.items()}
        return make_plan(self.outputs, self.effects, capacities, limits, chunks)

    def run(self, backend, chunks=None):
        """As `interpret`. A run on NaNs, at full capacity, comes first, so that any read of a stale value shows."""
        plan = self.plan(backend.limits, chunks)
        buffers = {name: backend.allocate(view.shape, view.dtype) for name, view in plan.variables.items()}
        program = backend.load(plan, buffers)
        poison = {name: self._poison(name, view) for name, view in plan.inputs.items()}
        program.run(
            poison, {axis: count + (1 if axis == SEGMENTS else SPARE_ROWS) for axis, count in self.counts.items()}
        )
        for name, buffer in buffers.items():
            buffer.write(self.values[name])
        results = program.run(self.values, self.counts)
        return [array.copy() for array in (*results, *(buffers[name].read() for name in self.variables()))]

    def _poison(self, name, view):
        if name == "segments":
            return np.array([*self.values[name], (self.counts[TOKENS], SPARE_ROWS, 0, 0)])
        return np.full(view.shape, np.nan if view.dtype == "float32" else 0)


def new_job(lengths, seed=0, counts=None, firsts=None):
    """A job over segments of these lengths. Each has its own slot, the last first."""
    job = Job({TOKENS: sum(lengths), SEGMENTS: len(lengths)} | (counts or {}), np.random.default_rng(seed))
    columns = np.cumsum(lengths) - lengths, lengths, firsts or [0] * len(lengths), range(len(lengths))[::-1]
    job.values["segments"] = np.array(columns, np.int32).T
    job.values["random"] = np.array([11, 5, 1000], np.int32)
    return job


def _widened(array):
    return np.array(array, np.float64 if array.dtype.kind == "f" else array.dtype)


def largest_error(results, expected):
    """The largest difference, as a share of its tensor's largest value, or of 1 if that is more. NaN if any is."""
    assert [x.shape for x in results] == [x.shape for x in expected]
    errors = [abs(x - y).max(initial=0) / abs(y).max(initial=1) for x, y in zip(results, expected, strict=True)]
    return np.max(errors)
