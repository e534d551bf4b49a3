"""A model's variables on a backend, and the plans that share them."""

from collections.abc import Mapping, Sequence

from uzaleat.graph import Axis, Tensor
from uzaleat.graph.plan import Backend, Buffer, Program
from uzaleat.graph.planner import make_plan
from uzaleat.graph.tensor import Node


class Device:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._variables: dict[str, Buffer] = {}

    def variable(self, name: str, shape: tuple[int, ...]) -> Buffer:
        """Zeros, the first time that it is asked for."""
        if name not in self._variables:
            self._variables[name] = self.backend.allocate(shape, "float32")
        return self._variables[name]

    def load(
        self,
        outputs: Sequence[Tensor],
        effects: Sequence[Node],
        capacities: Mapping[Axis, int],
        chunks: tuple[Axis, int] | None = None,
    ) -> Program:
        plan = make_plan(outputs, effects, capacities, self.backend.limits, chunks)
        return self.backend.load(plan, {name: self.variable(name, view.shape) for name, view in plan.variables.items()})
