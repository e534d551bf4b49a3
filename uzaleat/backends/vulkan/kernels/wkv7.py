"""The sweeps of RWKV-7. They look across tokens, so each tensor must fit one binding."""

from collections.abc import Iterator, Sequence

from uzaleat.backends.vulkan import tuning
from uzaleat.backends.vulkan.launch import FAULT, Arguments, Launch, Setting, ceil_div, length_of, scratch
from uzaleat.backends.vulkan.windows import require_whole
from uzaleat.graph.ops.wkv7 import Wkv7
from uzaleat.graph.plan import Instruction, View

_VECTORS_OF_SWEEPS_BACK = (7, 9, 9)  # that each stages for a token


def _between_laps(x: View) -> View:
    """Room for the matrices, and a running sum, of each segment that is longer than a lap."""
    tokens, _, heads, width = x.shape
    return scratch(ceil_div(tokens, tuning.WKV_LAP), heads, width + 1, width)


def _sweep(
    shader: str, reads: Sequence[View], writes: Sequence[View], vectors: int, variant: int, setting: Setting
) -> Iterator[Launch]:
    """A kernel of wkv7.glsl. It reads x and the segments first, and `held` is the third that it writes."""
    require_whole(setting, [*reads, *writes])
    (x, segments, *_), held = reads, writes[2]
    tokens, _, heads, width = x.shape
    threads, laps = 4 * ceil_div(width, 4), ceil_div(tokens, tuning.WKV_LAP)
    sizes = tuning.sizes_for(setting.device)
    chunk = min(sizes.wkv_chunk, sizes.wkv_shared_floats // (vectors * threads))
    for lap in range(laps):
        arguments: Arguments = [
            length_of(x),
            length_of(segments),
            [heads, width, x.strides[0], lap, tuning.WKV_LAP],
            [reads[-1].strides[0], held.shape[0], setting.number],
        ]
        groups, operations = segments.shape[0] * heads, 10 * tokens * heads * width**2 / laps
        yield Launch(shader, reads, writes, arguments, groups, [chunk, vectors, variant], threads, operations)


def wkv7(op: Wkv7, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    x, segments, *kept = instruction.inputs
    writes = [*instruction.outputs, kept[0] if op.keeps else _between_laps(x)]
    if op.role == "gradient":
        for sweep, vectors in enumerate(_VECTORS_OF_SWEEPS_BACK):
            yield from _sweep("wkv7_grad", instruction.inputs, writes, vectors, sweep, setting)
    else:
        yield from _sweep("wkv7", [x, segments], [*writes, FAULT], x.shape[1], op.keeps, setting)
