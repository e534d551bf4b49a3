"""Readies loops for lowering: drops the outputs that nothing reads, and fuses their bodies."""

from collections.abc import Sequence
from dataclasses import replace

from uzaleat.graph.fusion import FusedProgram, Step, fuse
from uzaleat.graph.loops.body import Body, nodes_between
from uzaleat.graph.loops.kernels import MAX_LOOP_VALUES, MapLoop
from uzaleat.graph.loops.loop import Loop
from uzaleat.graph.ops.elementwise import Elementwise
from uzaleat.graph.ops.leaves import Number
from uzaleat.graph.ops.views import Concat, broadcast_to, reshape
from uzaleat.graph.plan import Limits
from uzaleat.graph.rewrite import merge_repeats, rewrite
from uzaleat.graph.shapes import Shape, fixed_size
from uzaleat.graph.tensor import Node, Tensor, nodes_behind


def _recipe(operands: Sequence[Tensor], results: Sequence[Tensor]) -> FusedProgram | None:
    """If the results have one shape, and follow from the operands element by element."""
    nodes = nodes_between(operands, results)
    numbers = {node.outputs[0]: float(node.op.number) for node in nodes if isinstance(node.op, Number)}
    values, steps = {x: number for number, x in enumerate([*operands, *numbers])}, []
    for node in nodes:
        if isinstance(node.op, Elementwise):
            steps.append(Step(node.op.formula, tuple(values[x] for x in node.inputs)))
            values[node.outputs[0]] = len(values)
        elif not isinstance(node.op, Number):
            return None
    if {(y.shape, y.dtype) for y in results} != {(operands[0].shape, "float32")}:
        return None
    steps += [Step("copy", (values[y],)) for y in results]
    return (
        FusedProgram(tuple(numbers.values()), tuple(steps)) if len(values) + len(results) <= MAX_LOOP_VALUES else None
    )


def _stacked(tensors: Sequence[Tensor], shape: Shape, flat: Shape) -> Tensor:
    return Concat(0)(*(reshape(broadcast_to(x * 1.0 if x.dtype == "int32" else x, shape), (1, *flat)) for x in tensors))


def _as_one_kernel(
    op: Loop, inputs: Sequence[Tensor], slots: list[Tensor], results: list[Tensor]
) -> list[Tensor] | None:
    read = {*results, *(x for node in nodes_between(slots, results) for x in node.inputs)}
    states, sequences, constants = op.parts(list(zip(slots, inputs, strict=True)))
    sequences, constants = ([(slot, x) for slot, x in pairs if slot in read] for pairs in (sequences, constants))
    shape, size = slots[0].shape, fixed_size(slots[0].shape)
    fused = _recipe([slot for slot, _ in (*states, *constants, *sequences)], results)
    if not fused or not sequences or len(results) == op.states:
        return None
    by_turn = [reshape(x, (op.turns, *[1] * (len(shape) - len(slot.shape)), *slot.shape)) for slot, x in sequences]
    lasts, outputs = (
        MapLoop(fused, op.states, len(results) - op.states, op.reverse)
        .node(
            _stacked([x for _, x in (*states, *constants)], shape, (size,)),
            _stacked(by_turn, (op.turns, *shape), (op.turns, size)),
        )
        .outputs
    )
    return [reshape(lasts[i], shape) for i in range(op.states)] + [
        reshape(outputs[i], (-1, *shape[1:])) for i in range(len(results) - op.states)
    ]


def plan_loops(outputs: Sequence[Tensor], effects: Sequence[Node], limits: Limits) -> tuple[list[Tensor], list[Node]]:
    nodes = nodes_behind([*(tensor.node for tensor in outputs), *effects])
    if not any(isinstance(node.op, Loop) for node in nodes):
        return list(outputs), list(effects)
    read = {*outputs, *(x for node in nodes for x in node.inputs)}

    def rule(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if not isinstance(op := node.op, Loop):
            return None
        wanted = [index for index, y in enumerate(node.outputs) if index < op.states or y in read]
        slots, results = op.body.opened(inputs[0].shape[0])
        results = [results[index] for index in wanted]
        made = _as_one_kernel(op, inputs, slots, results)
        if made is None:
            inner = rewrite([*slots, *results], [], merge_repeats())
            fused, _ = fuse(*plan_loops(*inner, limits), limits)
            made = list(replace(op, body=Body.between(fused[: len(slots)], fused[len(slots) :])).node(*inputs).outputs)
        by_index = dict(zip(wanted, made, strict=True))
        return [by_index.get(index, made[0]) for index in range(len(node.outputs))]  # the rest are never read

    return rewrite(outputs, effects, rule)
