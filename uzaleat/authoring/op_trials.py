"""The trials of `uzaleat check` for an op from a pack. Its NumPy version is the standard for all else."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from uzaleat.authoring.trials import UntriedError
from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.reference import ReferenceBackend
from uzaleat.errors import UzaleatError
from uzaleat.graph.autodiff import gradients
from uzaleat.graph.evaluator import Evaluator
from uzaleat.graph.ops.leaves import Constant, Variable
from uzaleat.graph.packs.call import PackCall, PackRecurrence
from uzaleat.graph.packs.functions import function_of
from uzaleat.graph.packs.loading import load_op
from uzaleat.graph.plan import Backend
from uzaleat.graph.tensor import Array, Tensor
from uzaleat.packs import Entry, lookup
from uzaleat.plugins.gutr import is_callable

FEW_ROWS, MANY_ROWS = 5, 2003  # the many are shared out among threads and workgroups
TOLERANCE, SLOPE_TOLERANCE = 1e-4, 1e-2  # as shares of the largest value
NUDGES = (1e-6, 1e-3)  # the first steps over few kinks, and the second suits a version that computes in fp32
DIRECTIONS = 4


def _mismatch(got: Array, expected: Array) -> str | None:
    errors = np.nan_to_num(np.abs(got - expected), nan=np.inf)
    row, column = np.unravel_index(errors.argmax(), errors.shape)
    if errors[row, column] <= TOLERANCE * np.abs(expected).max():
        return None
    return f"in row {row}, at {column}: {got[row, column]:.6g} against {expected[row, column]:.6g}"


class _Example:
    """One call of the op, on the arguments that its `example` gives."""

    def __init__(self, entry: Entry, rows: int) -> None:
        kind = load_op(entry)
        function = function_of(entry, kind)
        with entry.blamed("on its `example`"):
            arguments: dict[str, Any] = kind.example(np.random.default_rng(0), rows)
            arrays = {name: np.asarray(arguments[name], np.float32) for name in kind.tensors()}
            self.tensors = {name: Constant(array)() for name, array in arrays.items()}
            self.result = function(**arguments | self.tensors)
        assert isinstance(self.result.node.op, PackCall)
        self.op = self.result.node.op
        is_as_given = all(x is y for x, y in zip(self.result.node.inputs, self.tensors.values(), strict=False))
        if not is_as_given or self.result.shape[:-1] != (rows,):
            raise entry.fault("in `example`", "must give each tensor that is not shared the shape [rows, width]")
        self.arrays = [array.astype(np.float64) for array in arrays.values()]
        self.expected = self.computed(self.arrays)

    def computed(self, arrays: Sequence[Array]) -> Array:
        """For a sequence op, the rows are one segment."""
        rows = len(arrays[self.op.shared.index(False)])
        return self.op.result(*arrays, *[np.array([[0, rows, 0, 0]])] * self.op.sequence)

    def part(self, rows: slice) -> list[Array]:
        return [x if shared else x[rows] for x, shared in zip(self.arrays, self.op.shared, strict=True)]

    def decoded(self, backend: Backend) -> Array | None:
        """The rows in three pieces, with the state kept between them. None for an op that decoding has no state for."""
        if not isinstance(self.op, PackRecurrence) or self.op.looks_ahead:
            return None
        kept, evaluator = Variable("kept", (2, *self.op.state))(), Evaluator(backend)
        (buffer := backend.allocate((2, *self.op.state), "float32")).write(np.ones((), np.float32))
        results = []
        for start, stop in itertools.pairwise(sorted({0, 1, len(self.expected) // 2 + 1, len(self.expected)})):
            tensors = (Constant(x.astype(np.float32))() for x in self.part(slice(start, stop)))
            table = Constant(np.array([[0, stop - start, start, 1]], np.int32))()
            results += evaluator.run([replace(self.op, role="decoding")(*tensors, table, kept)], [], lambda _: buffer)
        return np.concatenate(results)


class OpTrials:
    """Each gives what it saw, or raises UzaleatError."""

    NEEDED: ClassVar[tuple[str, ...]] = ("loading", "numpy")
    OTHERS: ClassVar[tuple[str, ...]] = ("kernel", "gradient", "shader")

    def __init__(self, entry: Entry, threads: int | None, open_gpu: Callable[[], Backend]) -> None:
        self._entry, self._threads, self._open_gpu = entry, threads, open_gpu

    def loading(self) -> str:
        entry = self._entry
        if not is_callable(entry):
            raise UzaleatError(f"no model can call {entry}: that name is built in, or is not one word; rename it")
        lookup("op", entry.name)  # no other pack may claim it
        self._kind = load_op(entry)
        return f"{entry} takes {', '.join(self._kind.tensors())}"

    def numpy(self) -> str:
        example = _Example(self._entry, FEW_ROWS)
        if not np.isfinite(example.expected).all():
            raise self._entry.fault("in `numpy`", "gave values that are not finite; give it an `example` that suits it")
        if example.op.looks_ahead:
            return f"{self._entry.name} gives finite results, and is not causal"
        if (decoded := example.decoded(ReferenceBackend())) is not None:
            if mismatch := _mismatch(decoded, example.expected):
                advice = "it must update `state` in place, and look at no later token unless `causal` is false"
                raise self._entry.fault(
                    "in `numpy`", f"gives another result in pieces than whole, {mismatch}; {advice}"
                )
            return f"{self._entry.name} gives the same in pieces, with its state kept, as whole"
        alone = [example.computed(example.part(slice(row, row + 1))) for row in range(FEW_ROWS)]
        if mismatch := _mismatch(np.concatenate(alone), example.expected):
            raise self._entry.fault("in `numpy`", f"gives a row another result alone than among others, {mismatch}")
        return f"{self._entry.name} gives each row a result of its own"

    def _compare(self, backend: Backend, what: str) -> str:
        for rows in (1, FEW_ROWS, MANY_ROWS):
            example = _Example(self._entry, rows)
            if mismatch := _mismatch(Evaluator(backend).read(example.result), example.expected):
                raise self._entry.fault(f"in its {what}", f"differs from `numpy` on {rows} rows, {mismatch}")
            if (decoded := example.decoded(backend)) is not None and (mismatch := _mismatch(decoded, example.expected)):
                raise self._entry.fault(
                    f"in its {what}", f"differs from `numpy` when it goes on from a state, {mismatch}"
                )
        return f"{self._entry.name} gives NumPy's results on {backend.name}"

    def kernel(self) -> str:
        if not self._kind.kernel:
            raise UntriedError(f"{self._entry.name} has no C kernel, so a plan pauses for its NumPy version")
        return self._compare(CpuBackend(self._threads), "C kernel")

    def shader(self) -> str:
        if not self._kind.shader:
            raise UntriedError(f"{self._entry.name} has no shader, so under --gpu it runs on the CPU")
        return self._compare(self._open_gpu(), "shader")

    def gradient(self) -> str:
        if not hasattr(self._kind, "gradient"):
            raise UntriedError(f"{self._entry.name} has no `gradient`, so nothing before it can learn")
        example, random = _Example(self._entry, FEW_ROWS), np.random.default_rng(1)
        upstream = random.normal(size=example.expected.shape).astype(np.float32)
        grads = gradients({example.result: Constant(upstream)()}, list(example.tensors.values()))

        def slope(index: int, direction: Array, nudge: float) -> float:
            before, x, after = example.arrays[:index], example.arrays[index], example.arrays[index + 1 :]
            above, below = (example.computed([*before, x + h * direction, *after]) for h in (nudge, -nudge))
            return float(((above - below) * upstream).sum() / (2 * nudge))

        def verify(index: int, name: str, grad: Tensor) -> None:
            values = Evaluator(CpuBackend(self._threads)).read(grad)
            directions = random.normal(size=(DIRECTIONS, *values.shape))
            claimed = np.array([(values * direction).sum() for direction in directions])
            slopes = [np.array([slope(index, direction, nudge) for direction in directions]) for nudge in NUDGES]
            if not any(np.abs(claimed - one).max() <= SLOPE_TOLERANCE * np.abs(one).max() for one in slopes):
                worst = np.abs(claimed - slopes[0]).argmax()
                found = f"gives `{name}` a slope of {claimed[worst]:.6g} where `numpy` has {slopes[0][worst]:.6g}"
                raise self._entry.fault("in `gradient`", found)

        reached = []
        for index, (name, grad) in enumerate(zip(example.tensors, grads, strict=True)):
            if grad is not None:
                verify(index, name, grad)
                reached.append(name)
        if not reached:
            raise UntriedError(f"{self._entry.name} passes no gradient to any tensor")
        return f"{self._entry.name} has the slopes of its NumPy version, for {', '.join(reached)}"
