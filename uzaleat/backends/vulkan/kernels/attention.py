"""Attention, its gradient, and its cache. These look across tokens, so each tensor must fit one binding."""

from collections.abc import Iterator, Sequence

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
    scratch,
)
from uzaleat.backends.vulkan.tuning import ATTENTION_TILE
from uzaleat.backends.vulkan.windows import windows
from uzaleat.graph.ops.attention import Attention, AttentionGrad, CachedAttention, Sight
from uzaleat.graph.plan import Instruction, View

_NO_WINDOW = 2**30
_USUAL_KEYS = 1024  # that a query sees, as a guess at the work until it is timed


def _whole(views: Sequence[View], setting: Setting) -> Sequence[View]:
    return next(windows(setting, views, [""] * len(views))).views


def _sight(sight: Sight) -> Arguments:
    return [sight.causal, min(sight.window or _NO_WINDOW, _NO_WINDOW), sight.scale]


def _operations(q: View) -> int:
    tokens, heads, width = q.shape
    return 8 * tokens * heads * width * min(tokens, _USUAL_KEYS)


def _tiled(
    shader: str,
    sight: Sight,
    sources: Sequence[View],
    segments: View,
    extra: View,
    results: Sequence[View],
    *constants: int,
) -> Launch:
    """A kernel of attention.glsl. Its workgroups own the tokens and heads of the first result."""
    (tokens, heads, width), (own, others, _) = results[0].shape, ATTENTION_TILE
    q, k = sources[:2]
    strides = [view.strides[0] for view in (*sources, *results)]
    return Launch(
        shader,
        [*sources, extra],
        results,
        [length_of(q), length_of(segments), [*strides, 0, 0], q.shape[1], k.shape[1], width, *_sight(sight)],
        ceil_div(tokens, own) * heads * ceil_div(width, others),
        [all(in_quads(view) for view in (*sources, *results) if len(view.shape) == 3), *ATTENTION_TILE, *constants],
        own * others // 16,
        _operations(q),
    )


def attention(op: Attention, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    q, k, v, segments, *results = _whole(instruction.views, setting)
    yield _tiled("attention", op.sight, [q, k, v, v], segments, segments, results)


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
    yield Launch("attention_notes", [*known, segments], [notes], arguments, groups_for(tokens * heads * lanes))
    yield _tiled("attention_grad", op.sight, [q, k, v, grad], segments, notes, [grad_q, grad_q], False)
    yield _tiled("attention_grad", op.sight, [q, k, v, grad], segments, notes, [grad_k, grad_v], True)


def cached_attention(op: CachedAttention, instruction: Instruction, setting: Setting) -> Iterator[Launch]:
    q, k, v, segments, keys, values, result = _whole(instruction.views, setting)
    (tokens, heads, width), (slots, positions, key_heads, _) = q.shape, keys.shape
    places: Arguments = [length_of(q), length_of(segments), slots, positions]
    arguments = [*places, key_heads * width, k.strides[0], v.strides[0], setting.number]
    yield Launch(
        "cache_write", [k, v, segments], [keys, values, FAULT], arguments, groups_for(tokens * key_heads * width)
    )
    arguments = [*places, heads, key_heads, width, q.strides[0], *_sight(op.sight)]
    groups = tokens * heads * groups_for(width)
    yield Launch(
        "cached_attention", [q, segments, keys, values], [result], arguments, groups, operations=_operations(q)
    )
