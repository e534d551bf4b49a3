"""Reading a lazy tensor's values."""

from collections.abc import Callable, Sequence

import numpy as np

from uzaleat.graph.ops.leaves import Constant, Input, Number, Variable
from uzaleat.graph.origin import GraphError
from uzaleat.graph.plan import Backend, Buffer, Program
from uzaleat.graph.planner import make_plan
from uzaleat.graph.rewrite import rewrite
from uzaleat.graph.tensor import Array, Node, Tensor, nodes_behind

CACHED_PLANS = 64
MAX_BYTES = 2**31

Buffers = Callable[[Tensor], Buffer]  # a variable's memory


def _structure(outputs: Sequence[Tensor], nodes: Sequence[Node]) -> object:
    numbers = {x: number for number, x in enumerate(x for node in nodes for x in node.outputs)}
    return tuple((node.op, *(numbers[x] for x in node.inputs)) for node in nodes), tuple(numbers[x] for x in outputs)


class Evaluator:
    """Runs what tensors are waiting for. Graphs that differ only in their constants and numbers share a plan."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._programs: dict[object, Program] = {}

    def read(self, tensor: Tensor) -> Array:
        if not tensor.is_known:
            raise GraphError(f"{tensor} depends on the tokens or on weights, so it has no values yet")
        return self.run([tensor], [], None)[0]

    def run(self, outputs: Sequence[Tensor], effects: Sequence[Node], buffers: Buffers | None) -> list[Array]:
        feeds: dict[str, Array] = {}

        def feed_constants(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
            if not isinstance(op := node.op, Constant | Number):
                return None
            name = str(len(feeds))
            with np.errstate(over="ignore"):
                feeds[name] = op.array if isinstance(op, Constant) else np.array(op.number, np.float32)
            return [Input(name, node.outputs[0].shape, node.outputs[0].dtype)()]

        outputs, effects = rewrite(outputs, effects, feed_constants)
        nodes = nodes_behind([*(tensor.node for tensor in outputs), *effects])
        structure = _structure(outputs, nodes)
        program = self._programs.pop(structure, None)
        if program is None:
            variables = {n.op.name: buffers(n.outputs[0]) for n in nodes if buffers and isinstance(n.op, Variable)}
            plan = make_plan(outputs, effects, {}, self._backend.limits)
            if sum(plan.arenas) > MAX_BYTES:
                raise GraphError(f"reading this needs {sum(plan.arenas):,} bytes, and the limit is {MAX_BYTES:,}")
            program = self._backend.load(plan, variables)
        self._programs[structure] = program
        if len(self._programs) > CACHED_PLANS:
            del self._programs[next(iter(self._programs))]
        return [values.copy() for values in program.run(feeds, {})]
