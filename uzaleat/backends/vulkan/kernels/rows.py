"""Ops that treat each row, or each element, on its own."""

from collections.abc import Iterator

from uzaleat.backends.vulkan.folding import FoldedNormalizeGrad
from uzaleat.backends.vulkan.launch import (
    FAULT,
    Arguments,
    Launch,
    Setting,
    groups_for,
    lanes_for,
    length_of,
    run_of,
    with_padding,
)
from uzaleat.backends.vulkan.windows import Window, windows
from uzaleat.graph.ops.dropout import Dropout, Noise
from uzaleat.graph.ops.loss import CrossEntropy, CrossEntropyGrad
from uzaleat.graph.ops.norms import Normalize, NormalizeGrad
from uzaleat.graph.plan import Instruction, View


def _by_rows(instruction: Instruction, setting: Setting) -> Iterator[Window]:
    has_rows = len(instruction.inputs[0].shape) > 1
    return windows(setting, instruction.views, ["r" if has_rows else ""] * len(instruction.views))


def _stride(view: View) -> int:
    return view.strides[0] if view.strides else 0


def normalize(op: Normalize, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    """What is absent, here and in the gradient, has another view bound in its place."""
    for views, _ in _by_rows(instruction, setting):
        (x, *weights), (y, factors, *scaled) = views[: len(instruction.inputs)], views[len(instruction.inputs) :]
        rows, width, lanes = length_of(x, -1), x.shape[-1], lanes_for(x.shape[-1])
        arguments: Arguments = [rows, lanes, rows.factor, width, _stride(x), op.center, float(op.eps)]
        reads, writes = [x, *weights, x, x][:3], [y, factors, *scaled, y][:3]
        constants = [run_of(*reads, y, *scaled), len(weights)]
        yield Launch("normalize", reads, writes, arguments, groups_for(rows.most * lanes), constants)


def normalize_grad(op: NormalizeGrad, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    has_gain = isinstance(op, FoldedNormalizeGrad) and op.has_gain
    for (grad, y, factors, *folded, result), _ in _by_rows(instruction, setting):
        has_addend = len(folded) > has_gain
        gain, addend = folded[0] if has_gain else y, folded[-1] if has_addend else y
        rows, width, lanes = length_of(result, -1), result.shape[-1], lanes_for(result.shape[-1])
        arguments: Arguments = [rows, lanes, rows.factor, width, *map(_stride, [grad, y, factors, addend]), op.center]
        reads = [grad, y, factors, gain, addend]
        constants = [run_of(grad, y, *folded, result), has_gain, has_addend]
        yield Launch("normalize_grad", reads, [result], arguments, groups_for(rows.most * lanes), constants)


def cross_entropy(op: CrossEntropy, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    for (logits, targets, *results), _ in _by_rows(instruction, setting):
        (rows, classes), lanes = logits.shape, lanes_for(logits.shape[1])
        logits = with_padding(logits)
        arguments: Arguments = [length_of(logits), lanes, classes, logits.shape[1], setting.number]
        yield Launch(
            "cross_entropy", [logits, targets], [*results, FAULT], arguments, groups_for(rows * lanes), [run_of(logits)]
        )


def cross_entropy_grad(op: CrossEntropyGrad, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    classes = instruction.inputs[0].shape[1]
    for views, _ in _by_rows(instruction, setting):
        *inputs, result = map(with_padding, views)
        count, run = length_of(result, None), run_of(inputs[0], result)
        arguments: Arguments = [count, classes, result.shape[1], setting.number]
        yield Launch("cross_entropy_grad", inputs, [result, FAULT], arguments, groups_for(count.most // run), [run])


def dropout(op: Dropout, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    for (x, random, y), starts in windows(setting, instruction.views, ["r", "", "r"]):
        count = length_of(x, None)
        arguments: Arguments = [
            count,
            op.threshold,
            op.per_token,
            op.salt,
            starts["r"] * count.factor,
            1 / (1 - op.rate),
        ]
        yield Launch("dropout", [x, random], [y], arguments, groups_for(count.most))


def noise(op: Noise, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    for (random, y), starts in windows(setting, instruction.views[1:], ["", "r"]):
        count = length_of(y, None)
        arguments: Arguments = [count, op.per_token, op.salt, starts["r"] * count.factor]
        yield Launch("noise", [random], [y], arguments, groups_for(count.most))
