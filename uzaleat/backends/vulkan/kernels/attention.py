"""Attention, its gradient, and its cache. These look across tokens, so each tensor must fit one binding."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from uzaleat.backends.vulkan import tuning
from uzaleat.backends.vulkan.devices import DeviceInfo
from uzaleat.backends.vulkan.launch import (
    FAULT,
    Arguments,
    Launch,
    Setting,
    ceil_div,
    groups_for,
    in_quads,
    lanes_for,
    length_of,
    power_of_two,
    run_of,
    scratch,
)
from uzaleat.backends.vulkan.windows import require_whole
from uzaleat.graph.ops.attention import Attention, AttentionGrad, AttentionSpec, CachedAttention
from uzaleat.graph.plan import Instruction, View

_FORWARD, _FOR_QUERIES, _FOR_KEYS = range(3)  # as attention_half.comp has them
_LARGEST_MATRIX = 16
_NO_WINDOW = 2**30
_USUAL_KEYS = 1024  # that a query sees, as a guess at the work until it is timed


def _window(spec: AttentionSpec) -> int:
    return min(spec.window or _NO_WINDOW, _NO_WINDOW)


def _scoring(spec: AttentionSpec, q: View, v: View) -> Arguments:
    """The arguments with which every shader of attention ends."""
    return [q.shape[1], v.shape[1], q.shape[2], v.shape[2], spec.causal, _window(spec), spec.scale, spec.softcap]


def _score_constants(spec: AttentionSpec) -> list[int]:
    """What attention_scores.glsl needs."""
    return [bool(spec.softcap), spec.alibi]


def _operations(q: View, v: View) -> int:
    tokens, heads, width = q.shape
    return 4 * tokens * heads * (width + v.shape[2]) * min(tokens, _USUAL_KEYS)


def _half_widths(views: Sequence[View]) -> list[int]:
    """Of the keys and of the values, in whole matrices."""
    return [ceil_div(view.shape[2], _LARGEST_MATRIX) * _LARGEST_MATRIX for view in views[1:3]]


def half_tiles(views: Sequence[View], device: DeviceInfo) -> list[tuning.AttentionTile]:
    """One for each role of attention_half.comp; or none, if attention on these views must be in fp32."""
    (key_width, value_width), sizes = _half_widths(views), tuning.sizes_for(device)
    is_too_wide = key_width > sizes.half_widths[0] or value_width > sizes.half_widths[1]
    if not (tuning.has_matrices(device) and device.rounds_sums) or is_too_wide:
        return []
    fitting = [
        [tile for tile in tiles if tile.fits(device, max(key_width, value_width), 2 if role == _FOR_KEYS else 1)]
        for role, tiles in enumerate(sizes.half_attention)
    ]
    aligned = all(in_quads(view) for view in views if len(view.shape) == 3)
    return [tiles[0] for tiles in fitting] if aligned and all(fitting) else []


def _tiled(
    role: int, spec: AttentionSpec, reads: Sequence[View], segments: View, results: Sequence[View], setting: Setting
) -> Launch:
    """Its workgroups own the tokens and heads of the first result."""
    (tokens, heads, _), (q, _, v, *_), device = results[0].shape, reads, setting.device
    strides = [view.strides[0] for view in (*reads[:4], *results)]
    arguments: Arguments = [length_of(q), length_of(segments), [*strides, 0, 0], *_scoring(spec, q, v)]
    launch = partial(Launch, reads=reads, writes=results, arguments=arguments, operations=_operations(q, v))
    if setting.half and (tiles := half_tiles([*reads, *results], device)):
        assert device.cooperative_matrix
        tile, (key_width, value_width) = tiles[role], _half_widths(reads)
        of_device = *device.cooperative_matrix, device.kind == "software"
        return launch(
            "attention_half",
            groups=ceil_div(tokens, tile.subgroups * device.cooperative_matrix[0]) * heads,
            constants=[role, key_width, *tile, *of_device, value_width, *_score_constants(spec)],
            threads=tile.subgroups * device.subgroup_size,
            on_matrices=True,
        )
    own, others, depth = tuning.ATTENTION_TILE
    aligned = all(in_quads(view) for view in (*reads, *results) if len(view.shape) == 3)
    width = max(view.shape[2] for view in results if len(view.shape) == 3)
    return launch(
        "attention" if role == _FORWARD else "attention_grad",
        groups=ceil_div(tokens, own) * heads * ceil_div(width, others),
        constants=[aligned, own, others, depth, *_score_constants(spec), role == _FOR_KEYS],
        threads=own * others // 16,
    )


def attention(op: Attention, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    require_whole(setting, instruction.views)
    q, k, v, segments, slopes, sinks, *results = instruction.views
    yield _tiled(_FORWARD, op.spec, [q, k, v, sinks, slopes, segments], segments, results, setting)


def attention_grad(op: AttentionGrad, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    tokens, heads, width = instruction.inputs[-1].shape
    notes = scratch(tokens, heads, 4)
    require_whole(setting, [*instruction.views, notes])
    q, k, v, segments, slopes, sinks, result, log_sums, grad = instruction.inputs
    grad_q, grad_k, grad_v, grad_slopes, grad_sinks = instruction.outputs
    lanes, known = lanes_for(width), [result, grad, log_sums]
    arguments: Arguments = [
        length_of(q),
        length_of(segments),
        lanes,
        heads,
        width,
        *(view.strides[0] for view in known),
    ]
    yield Launch(
        "attention_notes",
        [*known, segments, sinks],
        [notes, grad_sinks],
        arguments,
        groups_for(tokens * heads * lanes),
        [run_of(result, grad)],
    )
    reads = [q, k, v, grad, slopes, notes]
    yield _tiled(_FOR_QUERIES, op.spec, reads, segments, [grad_q, grad_slopes], setting)
    yield _tiled(_FOR_KEYS, op.spec, reads, segments, [grad_k, grad_v], setting)


def cached_attention(op: CachedAttention, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    require_whole(setting, instruction.views)
    q, k, v, segments, slopes, sinks, bounds, keys, values, result = instruction.views
    (tokens, heads, width), row_widths = result.shape, [math.prod(view.shape[1:]) for view in (k, v)]
    ring: Arguments = [length_of(q), length_of(segments), bounds.shape[0] - 1, keys.shape[0]]
    arguments = [*ring, _window(op.spec), *row_widths, k.strides[0], v.strides[0], setting.number]
    yield Launch(
        "cache_write", [k, v, segments, bounds], [keys, values, FAULT], arguments, groups_for(tokens * max(row_widths))
    )
    run = run_of(q, keys, values, result)
    columns = min(power_of_two(width // run), tuning.CACHED_COLUMNS)
    yield Launch(
        "cached_attention",
        [q, segments, keys, values, slopes, sinks, bounds],
        [result],
        [*ring, q.strides[0], *_scoring(op.spec, q, v)],
        groups=tokens * heads * ceil_div(width, run * columns),
        constants=[run, columns, *_score_constants(op.spec)],
        threads=tuning.decoding_threads(setting.device) if tokens <= tuning.FEW_ROWS else tuning.THREADS,
        operations=_operations(q, v),
    )
