"""Fused elementwise programs, alone or under a reduction."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from uzaleat.backends.vulkan import tuning
from uzaleat.backends.vulkan.launch import (
    Arguments,
    Launch,
    Length,
    Setting,
    ceil_div,
    groups_for,
    in_quads,
    length_of,
    power_of_two,
    scratch,
    zero_filled,
)
from uzaleat.backends.vulkan.windows import windows
from uzaleat.graph.fusion import COPY, FusedProgram, Map, MapReduce
from uzaleat.graph.ops.elementwise import FORMULAS
from uzaleat.graph.ops.reductions import Reduce
from uzaleat.graph.plan import Instruction, View

# As recipe.glsl and steps.glsl have them.
OPERANDS = 8
VALUES = 32
OPCODES = ("load", "load_quad", "load_whole", "number", *FORMULAS)
_AXES = "abcdef"


def _merged(views: Sequence[View]) -> list[View]:
    """Views of one shape, on the fewest axes that walk them in the same order."""
    axes: list[tuple[int, list[int]]] = []
    for axis, length in enumerate(views[0].shape):
        strides = [view.strides[axis] for view in views]
        if length > 1:
            joins = axes and axes[-1][1] == [length * stride for stride in strides]
            axes.append((length * axes.pop()[0] if joins else length, strides))
    axes = axes or [(1, [0] * len(views))]
    shape = tuple(length for length, _ in axes)
    return [View(v.block, shape, tuple(s[i] for _, s in axes), v.dtype, None, v.offset) for i, v in enumerate(views)]


def encoded(loads: Sequence[tuple[str, Sequence[int]]], fused: FusedProgram) -> list[int]:
    """The operands' loads and the recipe, as steps.glsl takes them."""
    steps = [*loads, *(("number", [index]) for index in range(len(fused.numbers))), *fused.steps]
    return [int.from_bytes([OPCODES.index(name), *sources], "little") for name, sources in steps]


class _Program:
    """A recipe on its views, the result last, as recipe.glsl takes it. `run` elements in a row are live together."""

    def __init__(self, fused: FusedProgram, views: Sequence[View], run: int) -> None:
        self._recipe = fused
        *self._inputs, self._result = _merged(views)
        loads_quads = all(in_quads(view) or view.strides[-1] == 0 for view in self._inputs)
        reals = all(view.dtype == "float32" or view.strides[-1] == 0 for view in self._inputs)
        self.width = 4 if run % 4 == 0 and in_quads(self._result) and loads_quads and reals else 1

    def _steps(self) -> list[int]:
        def load(view: View) -> str:
            return (
                "load_whole"
                if view.dtype == "int32"
                else "load_quad"
                if self.width == 4 and view.strides[-1]
                else "load"
            )

        return encoded([(load(view), [slot]) for slot, view in enumerate(self._inputs)], self._recipe)

    def launch(self, shader: str, variant: bool, arguments: Arguments, groups: int) -> Launch:
        # Every binding needs a buffer, though the driver drops the loads from the spare ones.
        reads = [*self._inputs, *[[*self._inputs, self._result][0]] * (OPERANDS - 1 - len(self._inputs))]
        shape, steps = self._result.shape, self._steps()
        layout = [zero_filled(shape, 8), *(zero_filled(view.strides, 8) for view in (*reads, self._result))]
        arguments = [*layout, zero_filled(self._recipe.numbers, VALUES), *arguments]
        return Launch(
            shader, reads, [self._result], arguments, groups, [len(shape), self.width, len(steps), variant, *steps]
        )


def map_(op: Map, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    for views, _ in windows(setting, instruction.views, [_AXES] * len(instruction.views)):
        count = length_of(views[-1], None)
        program = _Program(op.fused, views, count.factor if count.axis else count.most)
        arguments: Arguments = [count, [0] * 10]  # the rest are a reduction's
        yield program.launch("map", op.dtype == "int32", arguments, groups_for(count.most // program.width))


def map_reduce(op: MapReduce, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    inputs, (result,), (first, last) = instruction.inputs, instruction.outputs, (op.reduce.first, op.reduce.last)
    views = [*inputs, _spread(result, inputs[0], op.reduce)]
    for window, starts in windows(setting, views, [_AXES] * len(views)):
        accumulate = instruction.accumulate or any(starts[letter] for letter in _AXES[first:last])
        yield from _reduction(op.fused, op.reduce, window, accumulate, setting)


def add_parts(
    parts: View, result: View, accumulate: bool, setting: Setting, like: Reduce | None = None
) -> Iterator[Launch]:
    """Sums, or reduces as `like` does, the first axis of `parts`. Only the live rows of `result` are touched."""
    # The result's first axis goes first, where a symbolic one must be.
    axis = 1 if result.axis else 0
    reduce = Reduce(like.kind if like else "sum", axis, axis + 1)
    source = replace(parts.transposed(0, axis), axis=result.axis, start=result.start)
    return _reduction(COPY, reduce, [source, _spread(result, source, reduce)], accumulate, setting)


def _spread(result: View, source: View, reduce: Reduce) -> View:
    """A reduction's result in the shape of its source."""
    strides = (*result.strides[: reduce.first], *[0] * (reduce.last - reduce.first), *result.strides[reduce.first :])
    return replace(result, shape=source.shape, strides=strides, axis=source.axis, start=source.start)


def _reduction(
    fused: FusedProgram, reduce: Reduce, views: Sequence[View], accumulate: bool, setting: Setting
) -> Iterator[Launch]:
    *inputs, result = views
    first, last, shape = reduce.first, reduce.last, result.shape
    outer, inner = length_of(result, first), math.prod(shape[last:])
    reduced = Length(None, 0, 1, math.prod(shape[first:last])) if first else length_of(result, last)
    program = _Program(fused, views, inner)
    columns = outer.most * inner // program.width

    widest = tuning.THREADS // min(tuning.REDUCE_COLUMNS, power_of_two(inner // program.width))
    lanes = min(widest, power_of_two(ceil_div(reduced.most, 4)))
    groups, steps = groups_for(columns * lanes), ceil_div(reduced.most, lanes)
    parts = min(steps // tuning.REDUCE_STEPS, 4 * tuning.busy_groups(setting.device) // groups)
    parts = min(parts, setting.device.binding_bytes // (32 * columns))
    parts = max(parts, ceil_div(steps, tuning.LONGEST_REDUCE))

    def launch(program: _Program, part_stride: int, accumulate: bool) -> Launch:
        arguments: Arguments = [
            outer,
            reduced,
            inner,
            lanes,
            ceil_div(steps, parts) * lanes,
            part_stride,
            parts,
            accumulate,
        ]
        return program.launch("reduce", reduce.kind == "max", arguments, groups * parts)

    if parts == 1:
        yield launch(program, 0, accumulate)
        return
    kept = replace(result, shape=shape[:first] + shape[last:], strides=result.strides[:first] + result.strides[last:])
    kept = kept if first else replace(kept, axis=None, start=0)
    partial = scratch(parts, *kept.shape)
    one_part = replace(partial, shape=kept.shape, strides=partial.strides[1:])
    program = _Program(fused, [*inputs, _spread(one_part, result, reduce)], program.width)
    yield replace(launch(program, partial.strides[0], False), writes=[partial])
    yield from add_parts(partial, kept, accumulate, setting, reduce)
