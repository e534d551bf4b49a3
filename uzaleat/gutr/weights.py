"""A program's weights: which there are, and what they hold in the course of a call.

Tensors are lazy, and yet an assignment must change only what is computed after it. So it is only noted, later uses of
the weight stand for the assigned value, and the call ends with one plan that gives its result and stores them all.
"""

import bisect
import dataclasses
import operator
from collections.abc import Callable, Sequence

from uzaleat.engine import Workspace
from uzaleat.errors import UzaleatError
from uzaleat.graph import ForwardResult, Tensor
from uzaleat.graph.ops.leaves import Constant, Initial, Number, Parameter
from uzaleat.graph.ops.training import logged_metrics
from uzaleat.graph.rewrite import rewrite
from uzaleat.graph.tensor import Array, Node, nodes_behind
from uzaleat.gutr.diagnostics import quoted


def now() -> int:
    """Later nodes have a higher serial number than this."""
    return Number(0)().node.serial


def name_of(tensor: Tensor) -> str | None:
    """None for a tensor that is no weight."""
    return tensor.node.op.name if isinstance(tensor.node.op, Parameter) else None


def _with_weights(
    result: ForwardResult, change: Callable[[Node], Sequence[Tensor] | None], logged: int = 0
) -> dict[str, Tensor]:
    """The metrics that came with the result, which are those after the first so many `logged`, change with it."""
    parts, metrics = {name: part for name, part in vars(result).items() if part is not None}, logged_metrics.get() or []
    new, _ = rewrite([*parts.values(), *(one.value for one in metrics[logged:])], [], lambda node, _: change(node))
    metrics[logged:] = [one._replace(value=y) for one, y in zip(metrics[logged:], new[len(parts) :], strict=True)]
    return dict(zip(parts, new, strict=False))


class Weights:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.declared: dict[str, Parameter] = {}
        self._stored: set[str] = set()  # by a call that has ended
        self._assigned: dict[str, list[tuple[int, Tensor]]] = {}  # when, and what
        self._resolved: dict[Tensor, Tensor] = {}  # in terms of the weights as they were when the call began

    def declare(self, weight: Tensor, prefix: str) -> Tensor:
        """The weight under its full name. One that does not say how it starts takes that from an earlier use."""
        assert isinstance(weight.node.op, Parameter)
        op = dataclasses.replace(weight.node.op, name=prefix + weight.node.op.name)
        first = self.declared.setdefault(op.name, op)
        if first.shape != op.shape:
            raise UzaleatError(f"{op.name!r} has shape {list(op.shape)} here, and {list(first.shape)} before")
        if first.initial is None:
            self.declared[op.name] = op
        return self.declared[op.name]()

    def adopt(self, tokens: Tensor, forward: Callable[[Tensor], ForwardResult], prefix: str) -> dict[str, Tensor]:
        """The parts of a Python or C++ model's result, with its weights declared here."""
        ours, logged = set(nodes_behind([tokens.node])), len(logged_metrics.get() or [])

        def renamed(node: Node) -> Sequence[Tensor] | None:
            if node in ours:
                return node.outputs
            return [self.declare(node.outputs[0], prefix)] if isinstance(node.op, Parameter) else None

        return _with_weights(forward(tokens), renamed, logged)

    def starting_as_assigned(self, result: ForwardResult) -> ForwardResult:
        """The engine draws its weights after `init`, and must not undo what that assigned."""

        def restarted(node: Node) -> Sequence[Tensor] | None:
            if not isinstance(op := node.op, Parameter) or op.name not in self._stored:
                return None
            lr, decay = (op.initial.lr, op.initial.decay) if op.initial else (1.0, len(op.shape) > 1)
            values = Constant(self.workspace.read(op()))()
            return [dataclasses.replace(op, initial=Initial(None, None, values, lr, decay))()]

        return ForwardResult(**_with_weights(result, restarted)) if self._stored else result

    def assign(self, weights: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        resolved, when = self._resolve(values), now()
        for weight, value in zip(weights, resolved, strict=True):
            self._assigned.setdefault(str(name_of(weight)), []).append((when, value))

    def gradients(self, loss: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        for node in nodes_behind([loss.node]) if self._assigned else []:
            for name in filter(None, map(name_of, node.inputs)):
                if name in self._assigned and self._assigned[name][-1][0] > node.serial:
                    raise UzaleatError(
                        f"{quoted(name)} has been assigned since this loss was computed. Take all the gradients first"
                    )
        return self.workspace.gradients(loss, tensors)

    def current(self, tensor: Tensor) -> Tensor:
        """With this call's assignments worked in, so that the workspace can read it."""
        return self._resolve([tensor])[0]

    def finish(self, results: Sequence[Tensor]) -> list[Array]:
        """End a call: compute its results, and store what it assigned."""
        weights = [self.declared[name]() for name in self._assigned]
        values = [history[-1][1] for history in self._assigned.values()]
        self._stored.update(self._assigned)
        return self.workspace.run(self._resolve(results), weights, values) if results or weights else []

    def forget(self) -> None:
        self._assigned, self._resolved = {}, {}

    def _resolve(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        for node in nodes_behind(tensor.node for tensor in tensors) if self._assigned else []:
            inputs = tuple(self._as_of(tensor, node.serial) for tensor in node.inputs)
            if any(map(operator.is_not, inputs, node.inputs)) and node.outputs[0] not in self._resolved:
                self._resolved.update(zip(node.outputs, node.again(inputs).outputs, strict=True))
        when = now()
        return [self._as_of(tensor, when) for tensor in tensors]

    def _as_of(self, tensor: Tensor, when: int) -> Tensor:
        history = self._assigned.get(name_of(tensor) or "", [])
        earlier = bisect.bisect_left(history, when, key=lambda assignment: assignment[0])
        return history[earlier - 1][1] if earlier else self._resolved.get(tensor, tensor)
