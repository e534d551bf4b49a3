"""A program's dealings with the graph that cost more than a step: growing it, and reading values from it."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from uzaleat.backends.reference import ReferenceBackend
from uzaleat.errors import UzaleatError
from uzaleat.graph import Evaluator, Tensor
from uzaleat.graph.loops.body import Slot
from uzaleat.graph.ops.leaves import Constant
from uzaleat.graph.shapes import fixed_size
from uzaleat.graph.tensor import Array, nodes_behind
from uzaleat.gutr import limits
from uzaleat.gutr.values import Value, describe
from uzaleat.gutr.weights import Weights
from uzaleat.system.signals import call_interruptibly

_ELEMENTS_SHOWN = 100  # of a larger tensor, only the corners


@dataclass
class Call:
    """The host's call of one of the five functions, in which every tensor has values."""

    function: str
    seed: Sequence[int]
    sequence: int = 0  # of this step's calls of `train_step`
    file: str | None = None  # the one that it may save or load
    tokens_left: int = 0  # `generate` has a new budget after each token that it draws, this many times


class Tensors:
    def __init__(self, budget: limits.Budget, weights: Weights) -> None:
        self._budget, self._weights = budget, weights
        self._evaluator = Evaluator(ReferenceBackend())
        self._paid_up_to = -1  # a node's serial number
        self.enter()

    def enter(self, call: Call | None = None, tracing: bool = False) -> None:
        """With neither, it is the top level that runs."""
        self.call, self._tracing = call, tracing
        self._chance: np.random.Generator | None = None

    def require_call(self, builtin: str) -> Call:
        if not self.call:
            raise UzaleatError(
                f"`{builtin}` works only in `init`, `train_step`, `generate`, `save` and `load`, "
                "not at the top level or in `forward`"
            )
        return self.call

    def chance(self) -> np.random.Generator:
        """It follows from the seed and the place in the run, so there is nothing of it to save."""
        if self._tracing:
            raise UzaleatError(
                "`forward` is traced once, so it would draw only once. Use `param`, `dropout` or `randn_like`"
            )
        if self._chance is None:
            call = self.call or Call("", [self._weights.workspace.seed])
            words = [zlib.crc32(call.function.encode()), call.sequence, *call.seed]
            self._chance = np.random.default_rng([word % 2**64 for word in words])
        return self._chance

    def constant(self, array: Array) -> Tensor:
        tensor = Constant(array)()
        self.pay_for(tensor)
        return tensor

    def pay_for(self, result: Value) -> None:
        """Charge for the new nodes behind an operation's result. One call can make thousands, or a vast constant."""
        pending = [part.node for part in (result if isinstance(result, list) else [result]) if isinstance(part, Tensor)]
        new = set()
        while pending:
            node = pending.pop()
            if node.serial > self._paid_up_to and node not in new:
                new.add(node)
                pending += [tensor.node for tensor in node.inputs]
        for node in new:
            self._paid_up_to = max(self._paid_up_to, node.serial)
            held = node.op.array.size if isinstance(node.op, Constant) else 0
            self._budget.spend(limits.STEPS_PER_NODE + held // limits.ELEMENTS_PER_STEP)

    def pay_to_walk(self, nodes: int) -> None:
        self._budget.spend(nodes)

    def truth(self, tensor: Tensor) -> bool:
        if self._tracing or fixed_size(tensor.shape) != 1 or not (tensor.is_known or self.call):
            raise UzaleatError(
                f"a program cannot branch on {describe(tensor)}. Choose between tensors with `where(condition, a, b)`, "
                "or test for a missing one with `== nil`"
            )
        return bool(self.read(tensor).item())

    def read(self, tensor: Tensor) -> Array:
        if not (tensor.is_known or self.call):
            raise UzaleatError(
                f"{describe(tensor)} here depends on the tokens or on weights, so it has values only in `train_step` "
                "and the other four functions"
            )
        if (values := self._values(tensor)) is None:
            raise UzaleatError("this tensor is too costly to compute while the program runs")
        return values

    def show(self, tensor: Tensor) -> str:
        """The values, if they can be had, or else the shape."""
        nodes = nodes_behind([tensor.node])
        self.pay_to_walk(len(nodes))
        if any(isinstance(node.op, Slot) for node in nodes) or (values := self._values(tensor)) is None:
            return f"tensor {list(tensor.shape)}"
        text = np.array2string(values, separator=", ", threshold=_ELEMENTS_SHOWN, formatter={"all": str})
        return f"tensor({' '.join(text.split())})"

    def _values(self, tensor: Tensor) -> Array | None:
        """None if they are not known yet, or are too many to compute."""
        tensor = self._weights.current(tensor)
        if isinstance(tensor.node.op, Constant):
            self._budget.spend(limits.STEPS_PER_NODE + tensor.node.op.array.size // limits.ELEMENTS_PER_STEP)
            return tensor.node.op.array
        nodes = nodes_behind([tensor.node])
        self.pay_to_walk(len(nodes))
        elements = sum(fixed_size(output.shape) for node in nodes for output in node.outputs)
        if not self.call and (elements > limits.READ_ELEMENTS or not tensor.is_known):
            return None
        per_step = limits.DEVICE_ELEMENTS_PER_STEP if self.call else limits.ELEMENTS_PER_STEP
        self._budget.spend(limits.STEPS_PER_READ + len(nodes) * limits.STEPS_PER_NODE + elements // per_step)
        if self.call:
            return self._weights.workspace.read(tensor)
        return call_interruptibly(lambda: self._evaluator.read(tensor))
