"""Attention, its gradient, and its cache. These look across tokens, so each tensor must fit one binding."""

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
from uzaleat.backends.vulkan.windows import windows
from uzaleat.graph.ops.attention import Attention, AttentionGrad, AttentionSpec, CachedAttention
from uzaleat.graph.plan import Instruction, View

_FORWARD, _FOR_QUERIES, _FOR_KEYS = range(3)  # as attention_half.comp has them
_LARGEST_MATRIX = 16
_NO_WINDOW = 2**30
_USUAL_KEYS = 1024  # that a query sees, as a guess at the work until it is timed


def _whole(views: Sequence[View], setting: Setting) -> Sequence[View]:
    return next(windows(setting, views, [""] * len(views))).views


def _sight(spec: AttentionSpec) -> Arguments:
    return [spec.causal, min(spec.window or _NO_WINDOW, _NO_WINDOW), spec.scale]


def _operations(q: View) -> int:
    tokens, heads, width = q.shape
    return 8 * tokens * heads * width * min(tokens, _USUAL_KEYS)


def _half_width(width: int) -> int:
    return ceil_div(width, _LARGEST_MATRIX) * _LARGEST_MATRIX


def half_tiles(views: Sequence[View], device: DeviceInfo) -> list[tuning.AttentionTile]:
    """One for each role of attention_half.comp; or none, if attention on these views must be in fp32."""
    width = _half_width(views[0].shape[2])
    if not (device.cooperative_matrix and device.rounds_sums) or width > tuning.HALF_ATTENTION_WIDTH:
        return []
    fitting = [
        [tile for tile in tiles if tile.fits(device, width, results=2 if role == _FOR_KEYS else 1)]
        for role, tiles in enumerate(tuning.HALF_ATTENTION_TILES)
    ]
    aligned = all(in_quads(view) for view in views if len(view.shape) == 3)
    return [tiles[0] for tiles in fitting] if aligned and all(fitting) else []


def _tiled(
    role: int,
    spec: AttentionSpec,
    sources: Sequence[View],
    segments: View,
    table: View,
    results: Sequence[View],
    setting: Setting,
) -> Launch:
    """Its workgroups own the tokens and heads of the first result."""
    (tokens, heads, width), (q, k, *_), device = results[0].shape, sources, setting.device
    strides = [view.strides[0] for view in (*sources, *results)]
    arguments: Arguments = [
        length_of(q),
        length_of(segments),
        [*strides, 0, 0],
        q.shape[1],
        k.shape[1],
        width,
        *_sight(spec),
    ]
    launch = partial(Launch, reads=[*sources, table], writes=results, arguments=arguments, operations=_operations(q))
    if setting.half and (tiles := half_tiles([*sources, *results], device)):
        assert device.cooperative_matrix
        tile = tiles[role]
        return launch(
            "attention_half",
            groups=ceil_div(tokens, tile.subgroups * device.cooperative_matrix[0]) * heads,
            constants=[role, _half_width(width), *tile, *device.cooperative_matrix, device.kind == "software"],
            threads=tile.subgroups * device.subgroup_size,
            on_matrices=True,
        )
    own, others, depth = tuning.ATTENTION_TILE
    aligned = all(in_quads(view) for view in (*sources, *results) if len(view.shape) == 3)
    return launch(
        "attention" if role == _FORWARD else "attention_grad",
        groups=ceil_div(tokens, own) * heads * ceil_div(width, others),
        constants=[aligned, own, others, depth, role == _FOR_KEYS],
        threads=own * others // 16,
    )


def attention(op: Attention, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    q, k, v, segments, *results = _whole(instruction.views, setting)
    yield _tiled(_FORWARD, op.spec, [q, k, v, v], segments, segments, results, setting)


def attention_grad(op: AttentionGrad, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    tokens, heads, width = instruction.inputs[0].shape
    views = _whole([*instruction.views, scratch(tokens, heads, 4)], setting)
    q, k, v, segments, result, log_sums, grad, grad_q, grad_k, grad_v, notes = views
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
        [*known, segments],
        [notes],
        arguments,
        groups_for(tokens * heads * lanes),
        [run_of(result, grad)],
    )
    yield _tiled(_FOR_QUERIES, op.spec, [q, k, v, grad], segments, notes, [grad_q, grad_q], setting)
    yield _tiled(_FOR_KEYS, op.spec, [q, k, v, grad], segments, notes, [grad_k, grad_v], setting)


def cached_attention(op: CachedAttention, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    q, k, v, segments, keys, values, result = _whole(instruction.views, setting)
    (tokens, heads, width), (slots, positions, key_heads, _) = q.shape, keys.shape
    places: Arguments = [length_of(q), length_of(segments), slots, positions]
    arguments = [*places, key_heads * width, k.strides[0], v.strides[0], setting.number]
    yield Launch(
        "cache_write", [k, v, segments], [keys, values, FAULT], arguments, groups_for(tokens * key_heads * width)
    )
    arguments = [*places, heads, key_heads, width, q.strides[0], *_sight(op.spec)]
    run = run_of(q, keys, result)
    columns = min(power_of_two(width // run), tuning.CACHED_COLUMNS)
    groups = tokens * heads * ceil_div(width, run * columns)
    threads = tuning.decoding_threads(setting.device) if tokens <= tuning.FEW_ROWS else tuning.THREADS
    reads = [q, segments, keys, values]
    yield Launch("cached_attention", reads, [result], arguments, groups, [run, columns], threads, _operations(q))
