"""One instruction, run by itself on random operands, beside its NumPy reference."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from uzaleat.backends.vulkan.folding import RoundingMatmul, folded_reference, operands_of
from uzaleat.backends.vulkan.launch import OCTET, Padded, ceil_div, is_half, with_padding
from uzaleat.backends.vulkan.windows import span
from uzaleat.graph import TOKENS
from uzaleat.graph.formats import BLOCK, Blocks
from uzaleat.graph.fusion import FusedProgram, Map, MapReduce
from uzaleat.graph.intervals import MAX_EXACT
from uzaleat.graph.loops.kernels import MapLoop, Put, Take
from uzaleat.graph.ops.attention import CachedAttention
from uzaleat.graph.ops.elementwise import compute
from uzaleat.graph.ops.experts import ExpertContract, ExpertMatmul, OrderByExpert
from uzaleat.graph.ops.indexing import Gather, ScatterAdd
from uzaleat.graph.ops.loss import CrossEntropy, CrossEntropyGrad
from uzaleat.graph.ops.matmul import Contract, Matmul
from uzaleat.graph.ops.norms import Normalize, NormalizeGrad
from uzaleat.graph.ops.quantized import MAX_CODE, Quantize, QuantizedGather, QuantizedMatmul
from uzaleat.graph.ops.quantized_adamw import QuantizedAdamW
from uzaleat.graph.ops.sequence import SEGMENTS
from uzaleat.graph.ops.updates import AdamW
from uzaleat.graph.origin import GraphError
from uzaleat.graph.plan import ITEM_BYTES, Buffer, Instruction, Plan, Program, View
from uzaleat.graph.quantization import QuantizedLayout
from uzaleat.graph.tensor import Array, Op, ShapedOp

MANY_ROWS, FEW_ROWS = 137, 3  # live ones: more than a tile holds, and so few that kernels stream them
SMALL_ELEMENTS = 2**16  # in each tensor of an instruction that is not worth shrinking
SHORTEST = 2 * MANY_ROWS  # an axis that is no longer stays whole
FAR_ON = 10_007  # the position from which a kept state goes on
NOISE = 1e-5  # a hundred times what rounding to fp32 does
MIN_SCALE = 0.25  # operands are of about this size, and a result in which they cancel still has their rounding
FLIPPED_CODES = 0.01  # the share of quantized numbers that may round the other way

_MIN_NORMAL = np.finfo(np.float32).tiny
_FUSED = (Map, MapReduce, MapLoop)
# The ops whose operands relate only in that some of their axes have the same length.
_ANY_LENGTHS = (
    *(*_FUSED, Matmul, Contract, Gather, ScatterAdd),
    *(Normalize, NormalizeGrad, CrossEntropy, CrossEntropyGrad),
)
_EXACT_ON_WHOLES = frozenset({"add", "subtract", "multiply", "square"})
_EXACT = frozenset(
    {"abs", "copy", "stop_gradient", "maximum", "minimum", "where", "less", "less_equal", "equal"}
    | {"floor", "trunc", "floor_divide", "product_remainder"}
)


def _half_of(length: int) -> int:
    """Its remainder by an octet stays, since that decides whether rows move in vectors."""
    return length - length // (2 * OCTET) * OCTET if length > SHORTEST else length


def _resized(view: View, shape: Sequence[int]) -> View:
    """Its axes keep their order in memory, and the gaps between them their alignment."""
    strides, old_extent, extent = list(view.strides), 1, 1
    for stride, length, axis in sorted(zip(view.strides, view.shape, itertools.count())):
        if stride:
            gap = stride - old_extent
            strides[axis] = extent + (gap and (gap - 1) % OCTET + 1)
            old_extent, extent = stride * length, strides[axis] * shape[axis]
    block = view.block
    if isinstance(block, Padded):
        block = replace(block, columns=shape[view.strides.index(1)])
    return replace(view, block=block, shape=tuple(shape), strides=tuple(strides))


def _halved(instruction: Instruction) -> Iterator[Instruction]:
    """The instruction with one length halved, in each way that its op allows."""
    op, views, count = instruction.op, instruction.views, len(instruction.inputs)

    def with_shapes(shapes: Sequence[Sequence[int]], op: Op = op) -> Instruction:
        new = tuple(map(_resized, views, shapes))
        return replace(instruction, op=op, inputs=new[:count], outputs=new[count:])

    shapes = [view.shape for view in views]
    if isinstance(op, _ANY_LENGTHS) or type(op) is AdamW:
        for length in sorted({n for shape in shapes for n in shape}, reverse=True):
            yield with_shapes([[_half_of(n) if n == length else n for n in shape] for shape in shapes])
        return
    yield with_shapes([(_half_of(x.shape[0]), *x.shape[1:]) if x.axis else x.shape for x in views])
    if isinstance(op, CachedAttention):
        caches = [(_half_of(places), *head) for places, *head in shapes[-3:-1]]
        yield with_shapes([*shapes[:-3], *caches, shapes[-1]])
    if isinstance(op, QuantizedMatmul | QuantizedGather):
        layout = replace(op.layout, rows=_half_of(op.layout.rows))
        parts: Sequence[int] = range(1, count)
        if isinstance(op, QuantizedMatmul):
            activations, parts, addends = operands_of(op, range(count))
            along_rows = activations if op.transposed else [*addends, count]
            widths = Quantize.widths(layout.rows) if op.rounds and op.transposed else [layout.rows] * len(along_rows)
            for place, width in zip(along_rows, widths, strict=True):
                shapes[place] = (*shapes[place][:-1], width)
        for place in parts:
            shapes[place] = (layout.panels, *shapes[place][1:])
        yield with_shapes(shapes, replace(op, layout=layout))


def shrunk(instruction: Instruction, will_do: Callable[[Instruction], object]) -> Instruction:
    """The same op on shorter axes, for as long as the result `will_do`."""

    def sizes(one: Instruction) -> list[int]:
        return [math.prod(view.shape) for view in one.views]

    while max(sizes(instruction)) > SMALL_ELEMENTS:
        smaller = (one for one in _halved(instruction) if sizes(one) != sizes(instruction) and will_do(one))
        if (found := next(smaller, None)) is None:
            break
        instruction = found
    return instruction


@dataclass(frozen=True)
class _NoisyRecipe(FusedProgram):
    """Monte Carlo arithmetic: it errs at each step, and so shows which results a device's rounding can move far."""

    seed: int
    noise: float

    def values(self, operands: Sequence[Array]) -> list[Array]:
        random = np.random.default_rng(self.seed)
        values = [*operands, *(np.array(number, np.float32) for number in self.numbers)]
        for formula, sources in self.steps:
            xs = [values[source] for source in sources]
            y = compute(formula, *xs)
            if formula in _EXACT_ON_WHOLES:
                is_exact = reduce(np.logical_and, (x == np.trunc(x) for x in xs), abs(y) <= MAX_EXACT)
                size = np.where(is_exact, 0, abs(y))
            else:
                size = np.zeros_like(y) if formula in _EXACT else abs(y) + 0.1
            y = y + self.noise * size * random.uniform(-1, 1, y.shape).astype(np.float32)
            # Devices differ in what follows from a NaN, and from a subnormal number.
            is_odd = reduce(np.logical_or, (np.isnan(x) | (abs(x) < _MIN_NORMAL) & (x != 0) for x in xs))
            values.append(np.where(is_odd, np.nan, y))
        return values


def _segments(tokens: int, count: int) -> Array:
    """Each in a slot of its own."""
    ends = np.array([tokens // 7 + 1, tokens // 7 + 2, tokens][-count:])
    lengths = np.diff(ends, prepend=0)
    return np.stack([ends - lengths, lengths, np.zeros_like(ends), np.arange(count)], axis=1)


def _draw_matrix(layout: QuantizedLayout, parts: Sequence[Array], random: np.random.Generator) -> None:
    if layout.format.is_float:
        drawn = layout.pack(random.random((layout.rows, layout.columns), np.float32) - 0.5)
    else:
        drawn = layout.of_blocks(Blocks.drawn(layout.format, layout.rows, layout.blocks, random))
    for part, name in zip(parts, layout.panel_parts, strict=True):
        part[...] = drawn[name]


def _make_valid(op: Op, x: Sequence[Array], inputs: int, random: np.random.Generator) -> None:
    """Replaces those of the random operands and results `x` that the op could never meet."""

    def below(limit: int, ids: Array) -> None:
        ids[...] = random.integers(limit, size=ids.shape)

    if op.sequence:
        table = next(one for one in x if one.dtype.kind == "i")
        table[...] = _segments(next(len(one) for one in x if one is not table), len(table))
        table[:, 2] = op.keeps * FAR_ON
    op.make_valid(*x[:inputs])
    match op:
        case Gather():
            below(len(x[0]), x[1])
        case ScatterAdd():
            below(len(x[2]), x[1])
        case CrossEntropy() | CrossEntropyGrad():
            below(x[0].shape[1], x[1])
        case OrderByExpert():
            below(op.experts, x[0])
        case ExpertMatmul() | ExpertContract():
            below(experts := len(x[1 if isinstance(op, ExpertMatmul) else -1]), x[2])
            x[3][...] = OrderByExpert(experts).reference(x[2])
        case CachedAttention():  # each segment goes on from a filled cache, and goes round it if a window lets it
            places = len(x[inputs - 1]) // len(x[3])
            x[6][...] = places * np.minimum(np.arange(len(x[6])), len(x[3]))
            room = places - x[3][:, 1]
            goes_round = (room >= op.spec.window - 1) & (op.spec.window > 0)
            x[3][:, 2] = np.where(goes_round, places - 1, np.minimum(room, MANY_ROWS))
        case AdamW():
            for positive in x[3:]:
                positive[...] = abs(positive) + 0.1
            if isinstance(op, QuantizedAdamW):
                below(2**31, x[2])
        case QuantizedGather():
            below(op.layout.rows, x[0])
            _draw_matrix(op.layout, x[1:inputs], random)
        case QuantizedMatmul():
            _draw_matrix(op.layout, operands_of(op, x)[1], random)
            if op.rounds:
                activations = random.standard_normal((*x[0].shape[:-1], op.depth))
                x[0][...], x[1][...], x[2][...] = Quantize().reference(activations)
            elif isinstance(op, RoundingMatmul):  # near codes, since halfway between two the last bit would decide
                codes = random.integers(-(MAX_CODE // 2), MAX_CODE // 2, x[0].shape) + 0.2 * x[0]
                codes[..., ::BLOCK], codes[..., 1::BLOCK] = MAX_CODE, 0
                x[0][...] = codes / BLOCK


def _widened(x: Array) -> Array:
    return x.astype(np.float32 if x.dtype.kind == "f" else x.dtype)


def _expected(instruction: Instruction, op: Op, operands: Sequence[Array]) -> list[Array]:
    """What each of its views should hold after the run."""
    arrays = list(map(_widened, operands))
    inputs, outputs = arrays[: len(instruction.inputs)], arrays[len(instruction.inputs) :]
    if isinstance(op, Take | Put):  # of the first turn
        count = min(inputs[0].size, outputs[0].size)
        outputs[0].flat[:count] = inputs[0].flat[:count]
        return arrays
    results = folded_reference(op.with_shape(outputs[0].shape) if isinstance(op, ShapedOp) else op, inputs)
    results = results if isinstance(results, tuple) else (results,)
    for index, (output, result) in enumerate(zip(outputs, results, strict=True), len(inputs)):
        arrays[index] = np.broadcast_to(output + result if instruction.accumulate else result, output.shape)
    return arrays


class Trial:
    """Each view of the instruction becomes a variable of its own, of so many `words`."""

    def __init__(self, instruction: Instruction) -> None:
        views = []
        for number, view in enumerate(instruction.views):
            offset = view.offset % OCTET
            size = offset + span(with_padding(view)) // view.block.item_bytes
            block = replace(view.block, size=size, variable=str(number))
            views.append(replace(view, block=block, offset=offset, start=0))
        count = len(instruction.inputs)
        self._instruction = replace(instruction, inputs=tuple(views[:count]), outputs=tuple(views[count:]))
        variables = {str(number): view for number, view in enumerate(views)}
        self.words = {name: ceil_div(x.block.size * x.block.item_bytes, ITEM_BYTES) for name, x in variables.items()}
        axes = list(dict.fromkeys(view.axis for view in views if view.axis))
        self.plan = Plan([self._instruction], {}, [], [], variables, axes)

    def passes(self, program: Program, buffers: Mapping[str, Buffer], few: bool, seed: int, tolerance: float) -> bool:
        """With `few`, few rows are live, and a fused program takes small whole numbers, so that its equalities hold."""
        instruction, op, random = self._instruction, self._instruction.op, np.random.default_rng(seed)
        counts = self._counts(FEW_ROWS if few else MANY_ROWS)
        has_recipe = isinstance(op, _FUSED)

        def live(memory: Array, view: View) -> Array:
            dtype = np.dtype(np.float16 if is_half(view) else view.dtype)
            strides = [stride * dtype.itemsize for stride in view.strides]
            return np.ndarray(view.live_shape(counts), dtype, memory, view.offset * dtype.itemsize, strides)

        memories = [np.zeros(words, np.int32) for words in self.words.values()]
        operands = list(map(live, memories, instruction.views))
        for x in operands:
            draw = random.random(x.shape, np.float32)
            x[...] = np.floor(4 * draw + 1) if x.dtype.kind == "i" or (few and has_recipe) else 2 * draw - 1
        with np.errstate(all="ignore"):
            _make_valid(op, operands, len(instruction.inputs), random)
            for buffer, memory in zip(buffers.values(), memories, strict=True):
                buffer.write(memory)
            try:
                program.run({}, counts)
            except GraphError:  # it reports an id outside its table, and there is none
                return False
            results = [
                live(buffer.read(), view) for buffer, view in zip(buffers.values(), instruction.views, strict=True)
            ]
            expected = _expected(instruction, op, operands)
            spreads: list[Any] = [0] * len(expected)
            for noise_seed, noise in itertools.product(range(2 * has_recipe), (NOISE, -NOISE)):
                assert isinstance(op, _FUSED)
                fused = _NoisyRecipe(op.fused.numbers, op.fused.steps, noise_seed, noise)
                noisy = _expected(instruction, replace(op, fused=fused), operands)
                spreads = [
                    np.maximum(spread, abs(a - b)) for spread, a, b in zip(spreads, noisy, expected, strict=True)
                ]
            return all(_agrees(*one, tolerance, op) for one in zip(results, expected, spreads, strict=True))

    def _counts(self, most: int) -> dict[Any, int]:
        op, views = self._instruction.op, self._instruction.views
        slots = self._instruction.inputs[-1].shape[0] if op.keeps else FEW_ROWS
        if isinstance(op, CachedAttention):
            bounds, _, values = self._instruction.inputs[-3:]
            slots = min(bounds.shape[0] - 1, FEW_ROWS)
            most = min(most, values.shape[0] // slots)
        counts = {axis: min(most, *(x.shape[0] for x in views if x.axis == axis)) for axis in self.plan.axes}
        if SEGMENTS in counts:
            counts[SEGMENTS] = min(counts[SEGMENTS], ceil_div(counts[TOKENS], 2), slots, FEW_ROWS)
        return counts


def _agrees(result: Array, expected: Array, spread: Array | float, tolerance: float, op: Op) -> bool:
    """Where the expected value is a number that the result's type can hold."""
    is_whole = result.dtype.kind == "i"
    held = np.iinfo(np.int32).max if is_whole else np.finfo(result.dtype).max
    expected = expected.astype(np.float64)
    is_judged = abs(expected) + spread <= held
    scale = abs(expected).max(initial=0 if isinstance(op, _FUSED) else MIN_SCALE, where=is_judged)
    allowed = 4 * spread + (0 if is_whole else tolerance * scale + np.finfo(result.dtype).tiny)
    is_wrong = is_judged & ~(abs(result - expected) <= allowed)
    return bool(is_wrong.mean() <= (FLIPPED_CODES if is_whole and isinstance(op, Quantize | QuantizedAdamW) else 0))
