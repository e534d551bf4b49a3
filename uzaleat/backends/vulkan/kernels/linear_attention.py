"""Linear attention in chunks. Only the sweeps go through a segment in order; the rest takes all chunks at once."""

from collections.abc import Iterator, Sequence

from uzaleat.backends.vulkan import tuning
from uzaleat.backends.vulkan.launch import FAULT, Arguments, Launch, Setting, ceil_div, length_of, scratch
from uzaleat.backends.vulkan.tuning import LINEAR_CHUNK as CHUNK
from uzaleat.backends.vulkan.windows import require_whole
from uzaleat.graph.ops.linear_attention import BETA, LOG_DECAY, K, LinearAttention, V
from uzaleat.graph.plan import ITEM_BYTES, Instruction, View

_RESULTS, _STATES, _GRADIENTS = range(3)  # as linear_sweep.comp has them


class _Heads:
    """The launches for some of the heads."""

    def __init__(self, op: LinearAttention, instruction: Instruction, heads: range, setting: Setting) -> None:
        self._op, self._instruction, self._heads, self._setting = op, instruction, heads, setting
        self._x, self._segments = instruction.inputs[:2]
        self._tokens, self._sizes = self._x.shape[0], tuning.sizes_for(setting.device)
        self._blocks = ceil_div(op.widths[K], 2 * CHUNK)
        self._prepared = scratch(len(heads), self._tokens, 1 + 4 * self._blocks, 2 * CHUNK)
        reals = [x for x in instruction.views if x.dtype == "float32"]
        places = [*op.widths[:LOG_DECAY], *(x.offset for x in reals), *(x.strides[0] for x in reals)]
        self._constants = [CHUNK, op.widths[BETA], all(n % 4 == 0 for n in places)]
        self._is_one_each = op.keeps and self._tokens == self._segments.shape[0]  # a decoder's step
        self._products = 2 * self._tokens * len(heads) * (op.widths[K] + CHUNK) * op.widths[V]

    def _states(self, spacing: int) -> View:
        return scratch(ceil_div(self._tokens, spacing), len(self._heads), self._op.widths[K], self._op.widths[V])

    def _groups(self, span: int) -> int:
        return ceil_div(self._tokens, span) * len(self._heads)

    def _arguments(self, states: View, span: int, spacing: int = 1, lap: int = 0) -> Arguments:
        op, views = self._op, self._instruction.views
        groups = [op.all_heads // count for count in op.heads]
        return [
            length_of(self._x),
            length_of(self._segments),
            *zip(op.starts(), groups, op.widths, op.starts(ungrouped=True), strict=True),
            [op.all_heads, self._heads.start, len(self._heads), span],
            [self._x.strides[0], views[-1].strides[0], views[-2].strides[0]],
            [lap, tuning.LINEAR_LAP, spacing, states.strides[0], states.shape[0], self._setting.number],
        ]

    def _on_chunks(self, shader: str, reads: Sequence[View], result: View, states: View, products: int) -> Launch:
        constants = [*self._constants, self._op.role == "gradient", self._sizes.linear_blocks]
        span = 1 if self._is_one_each else CHUNK
        return Launch(
            shader,
            [self._x, self._segments, *reads],
            [result],
            self._arguments(states, span),
            self._groups(span),
            constants,
            4 * CHUNK,
            products * self._products,
        )

    def _sweep(self, sweep: int, given: View, states: View, spacing: int, results: Sequence[View]) -> Iterator[Launch]:
        op, laps = self._op, ceil_div(self._tokens, tuning.LINEAR_LAP)
        lanes, span = (
            tuning.sweep_lanes(self._setting.device, self._blocks),
            1 if self._is_one_each else tuning.SWEEP_SPAN,
        )
        for lap in range(laps):
            yield Launch(
                "linear_sweep",
                [self._x, self._segments, self._prepared, given],
                [*[states, *results, states, states][:3], FAULT if op.keeps else states],
                self._arguments(states, span, spacing, lap),
                self._groups(span) * ceil_div(op.widths[V], 4 * lanes),
                [*self._constants, sweep, op.keeps, self._blocks, self._sizes.holds_operands],
                lanes * CHUNK,
                3 * self._products / laps,
            )

    def launches(self) -> Iterator[Launch]:
        others, outputs = self._instruction.inputs[2:], self._instruction.outputs
        lap = tuning.LINEAR_LAP
        yield self._on_chunks("linear_prepare", [], self._prepared, self._prepared, 2)
        if self._op.role != "gradient":
            states = others[0].sliced(1, self._heads.start, self._heads.stop) if others else self._states(lap)
            yield from self._sweep(_RESULTS, self._x, states, lap, outputs)
            return
        (u, dy), states, state_grads = others, self._states(CHUNK), self._states(CHUNK)
        yield from self._sweep(_GRADIENTS, dy, state_grads, CHUNK, outputs)
        yield from self._sweep(_STATES, u, states, CHUNK, [])
        yield self._on_chunks("linear_grad", [u, dy, states, state_grads], outputs[0], states, 5)


def linear_attention(op: LinearAttention, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    """As many heads at a time as there is room for the scratch of."""
    require_whole(setting, instruction.views)
    device = setting.device
    of_token = max(4 * op.widths[K] + 10 * CHUNK, ceil_div(op.widths[K] * op.widths[V], CHUNK))
    room = min(device.binding_bytes // 2, int(device.memory_bytes * tuning.LINEAR_SHARE))
    step = max(1, room // ((instruction.inputs[0].shape[0] + CHUNK) * of_token * ITEM_BYTES))
    for first in range(0, op.all_heads, step):
        yield from _Heads(op, instruction, range(op.all_heads)[first : first + step], setting).launches()
