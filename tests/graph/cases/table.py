"""What a case is, and the operands and sizes that cases are made of."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files

import numpy as np

from tests.graph.jobs import new_job
from uzaleat.engine.head import PICKED
from uzaleat.graph import FUNCTIONS, Tensor
from uzaleat.graph.ops.leaves import Input, Variable
from uzaleat.graph.tensor import Node


class _Functions:
    def __getattr__(self, name):
        return lambda *args, **kwargs: FUNCTIONS[name](*args, **kwargs)


f = _Functions()  # the public functions, as a model calls them


@dataclass(frozen=True)
class Operand:
    shape: tuple
    draw: Callable
    kind: type = Input


def real(*shape, scale=1.0, kind=Input):
    return Operand(shape, lambda rng, size: scale * rng.standard_normal(size), kind)


def positive(*shape, kind=Input):
    return Operand(shape, lambda rng, size: rng.uniform(0.3, 3, size), kind)


def whole(*shape):
    """Real numbers with many ties and zeros."""
    return Operand(shape, lambda rng, size: rng.integers(-2, 3, size) * 1.0)


def ids(*shape, below):
    return Operand(shape, lambda rng, size: rng.integers(below, size=size))


def given(values):
    return Operand(np.shape(values), lambda rng, size: np.array(values, float))


def variable(*shape):
    return real(*shape, kind=Variable)


@dataclass(frozen=True)
class Case:
    function: Callable  # from the operands to a tensor, or to a list of tensors and effects
    operands: tuple
    segments: tuple = (5, 1, 7)
    firsts: tuple = ()  # the position at which each segment starts
    picked: int = 5
    backward: bool = True  # it has a gradient
    smooth: bool = True  # that gradient is the true slope, and no operand lies on a kink

    def forward(self):
        """A job of the results, and the real operands."""
        job = new_job(self.segments, counts={PICKED: self.picked}, firsts=self.firsts)
        leaves = [job.leaf(x.shape, np.asarray(x.draw(job.rng, job.live(x.shape))), x.kind) for x in self.operands]
        results = self.function(*leaves)
        results = results if isinstance(results, list) else [results]
        job.outputs = [result for result in results if isinstance(result, Tensor)]
        job.effects = [result for result in results if isinstance(result, Node)]
        return job, [x for x in leaves if x.dtype == "float32"]

    def job(self):
        """A job of the results and their gradients."""
        job, operands = self.forward()
        if self.backward:
            job.outputs += [grad for grad in job.differentiate(operands)[1] if grad is not None]
        return job


CASES = {}


def case(name, function, *operands, **options):
    assert name not in CASES
    CASES[name] = Case(function, operands, **options)


_TUNING = (files("uzaleat.backends.cpu") / "kernels" / "tuning.h").read_text()


def tuned(name):
    """The values that a size of the CPU kernels takes, over all instruction sets."""
    values = {
        int(number) << int(shift or 0) for number, shift in re.findall(rf"\b{name} =? ?(\d+)(?: << (\d+))?", _TUNING)
    }
    assert values, f"tuning.h has no {name}"
    return values


def around(*sizes):
    return sorted({size + step for values in sizes for size in values for step in (-1, 0, 1)})


WIDTHS = [1, 2, *around(tuned("LANES")), 37]
