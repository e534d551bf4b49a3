"""Reading a lazy tensor's values."""

from collections.abc import Sequence

from uzaleat.graph.ops.leaves import Constant, Input
from uzaleat.graph.origin import GraphError
from uzaleat.graph.plan import Backend, Program
from uzaleat.graph.planner import make_plan
from uzaleat.graph.rewrite import rewrite
from uzaleat.graph.tensor import Array, Node, Tensor, nodes_behind

CACHED_PLANS = 64
MAX_BYTES = 2**31


class Evaluator:
    """Runs what a tensor is waiting for. Graphs that differ only in their constants' values share a plan."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._programs: dict[object, Program] = {}

    def read(self, tensor: Tensor) -> Array:
        if not tensor.is_known:
            raise GraphError(f"{tensor} depends on the tokens or on weights, so it has no values yet")
        feeds: dict[str, Array] = {}

        def feed_constants(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
            if not isinstance(node.op, Constant):
                return None
            name = str(len(feeds))
            feeds[name] = node.op.array
            return [Input(name, node.outputs[0].shape, node.outputs[0].dtype)()]

        outputs, _ = rewrite([tensor], [], feed_constants)
        nodes = nodes_behind([outputs[0].node])
        numbers = {x: number for number, x in enumerate(x for node in nodes for x in node.outputs)}
        structure = tuple((node.op, *(numbers[x] for x in node.inputs)) for node in nodes), numbers[outputs[0]]
        program = self._programs.pop(structure, None) or self._load(outputs)
        self._programs[structure] = program
        if len(self._programs) > CACHED_PLANS:
            del self._programs[next(iter(self._programs))]
        return program.run(feeds, {})[0].copy()

    def _load(self, outputs: Sequence[Tensor]) -> Program:
        plan = make_plan(outputs, [], {}, self._backend.limits)
        if sum(plan.arenas) > MAX_BYTES:
            raise GraphError(f"reading {outputs[0]} needs {sum(plan.arenas):,} bytes, and the limit is {MAX_BYTES:,}")
        return self._backend.load(plan, {})
