"""A program's dealings with the graph that cost more than a step: growing it, and reading values from it."""

import numpy as np

from uzaleat.backends.reference import ReferenceBackend
from uzaleat.errors import UzaleatError
from uzaleat.graph import Evaluator, Tensor
from uzaleat.graph.ops.leaves import Constant
from uzaleat.graph.shapes import fixed_size
from uzaleat.graph.tensor import nodes_behind
from uzaleat.gutr import limits
from uzaleat.gutr.values import Value, describe

_ELEMENTS_SHOWN = 100  # of a larger tensor, only the corners


class Tensors:
    def __init__(self, budget: limits.Budget) -> None:
        self._budget = budget
        self._evaluator = Evaluator(ReferenceBackend())
        self._paid_up_to = -1  # a node's serial number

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

    def truth(self, tensor: Tensor, tracing: bool) -> bool:
        if tracing or fixed_size(tensor.shape) != 1 or not tensor.is_known:
            raise UzaleatError(
                f"a program cannot branch on {describe(tensor)}. Choose between tensors with `where(condition, a, b)`, "
                "or test for a missing one with `== nil`"
            )
        if not self._pay_to_read(tensor):
            raise UzaleatError("this tensor is too costly to compute while the program runs")
        return bool(self._evaluator.read(tensor).item())

    def show(self, tensor: Tensor) -> str:
        """The values, if they can be had, or else the shape."""
        if not self._pay_to_read(tensor):
            return f"tensor {list(tensor.shape)}"
        values = self._evaluator.read(tensor)
        text = np.array2string(values, separator=", ", threshold=_ELEMENTS_SHOWN, formatter={"all": str})
        return f"tensor({' '.join(text.split())})"

    def _pay_to_read(self, tensor: Tensor) -> bool:
        """False if the values are not known yet, or are too many to compute."""
        nodes = nodes_behind([tensor.node])
        self._budget.spend(len(nodes))
        elements = sum(fixed_size(output.shape) for node in nodes for output in node.outputs)
        if elements > limits.READ_ELEMENTS or not tensor.is_known:
            return False
        planning = limits.STEPS_PER_READ + len(nodes) * limits.STEPS_PER_NODE
        self._budget.spend(planning + elements // limits.ELEMENTS_PER_STEP)
        return True
