"""The stages from a graph to a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from uzaleat.graph.accumulation import accumulate_products
from uzaleat.graph.chunking import in_chunks
from uzaleat.graph.fusion import fuse
from uzaleat.graph.loops.planning import plan_loops
from uzaleat.graph.lowering import lower
from uzaleat.graph.memory import place_blocks
from uzaleat.graph.plan import Limits, Plan
from uzaleat.graph.recomputation import recompute
from uzaleat.graph.rewrite import merge_repeats, rewrite
from uzaleat.graph.shapes import Axis, Spec
from uzaleat.graph.tensor import Node, Op, Tensor


@dataclass(frozen=True)
class Aside(Op):
    """Marks a plan's last outputs as ones that only watch: no bit of the others, or of the effects, depends on them."""

    def infer(self, x: Tensor) -> list[Spec]:
        return [Spec(x.shape, x.dtype)]


def make_plan(
    outputs: Sequence[Tensor],
    effects: Sequence[Node],
    capacities: Mapping[Axis, int],
    limits: Limits,
    chunks: tuple[Axis, int] | None = None,
    recomputes: bool = False,
) -> Plan:
    """A plan that computes `outputs` and carries out `effects`. `chunks` is an axis to run so many rows at a time."""
    count = sum(not isinstance(y.node.op, Aside) for y in outputs)
    outputs = [*outputs[:count], *(y.node.inputs[0] for y in outputs[count:])]
    outputs, effects = rewrite(outputs, effects, merge_repeats())
    outputs, effects = plan_loops(outputs, effects, limits)
    if limits.adds_products:
        outputs, effects = accumulate_products(outputs[:count], effects, outputs[count:])
    outputs, effects = fuse(outputs[:count], effects, limits, outputs[count:])
    chunked = chunks[0] if chunks else None
    if recomputes:
        effects = recompute(outputs[:count], effects, capacities, chunked)
    plan = lower(outputs, effects, capacities, chunked)
    if chunks:
        axis, rows = chunks
        plan.instructions = in_chunks(plan.instructions, axis, capacities[axis], rows)
    if limits.last_stage:
        limits.last_stage(plan)
    place_blocks(plan, limits)
    return plan
