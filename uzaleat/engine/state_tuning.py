"""State tuning: a model's weights stay as they are, and each recurrent layer learns the state that a text starts from.

The recurrences are linear in their state. So the state is the first state F, faded by the product P of the decays so
far, plus one that starts at zero. F is read with a matmul, and the ops as they are keep the rest.
"""

from collections.abc import Callable, Sequence
from typing import Any

from uzaleat.errors import UzaleatError
from uzaleat.graph import Tensor
from uzaleat.graph.ops.convolution import shift
from uzaleat.graph.ops.creation import param
from uzaleat.graph.ops.cumsum import cumsum
from uzaleat.graph.ops.elementwise import exp, maximum
from uzaleat.graph.ops.linear_attention import BETA, LOG_DECAY, K, LinearAttention, Q, V, linear_attention
from uzaleat.graph.ops.views import broadcast_to, concat, reshape, split
from uzaleat.graph.ops.wkv7 import Wkv7
from uzaleat.graph.rewrite import rewrite
from uzaleat.graph.shapes import fixed_dims
from uzaleat.graph.tensor import Node, nodes_behind

WIPING_LOG_DECAY = -100.0  # leaves nothing, as minus infinity would, which a running sum cannot take


def state_name(layer: int) -> str:
    """Of the weight [heads, key channels, value channels] of a recurrence. They count in the order of the source."""
    return f"state:{layer}"


def is_state(name: str) -> bool:
    return name.startswith("state:")


def _summed(log_decay: Tensor) -> Tensor:
    """The logarithm of P."""
    return cumsum(maximum(log_decay, WIPING_LOG_DECAY), 0)


def _read(first: Tensor, keys: Tensor) -> Tensor:
    """[tokens, heads, D], from keys [tokens, heads, K]."""
    return reshape(reshape(keys, (*keys.shape[:2], 1, -1)) @ first, (*keys.shape[:2], -1))


def _wkv7(op: Wkv7, x: Tensor, first: Tensor) -> Tensor:
    """What kappa recalls of F is written back along b. That is a second pair of key and value, with its own state."""
    r, log_w, _, _, kappa, b = (x[:, part] for part in range(6))
    log_faded = _summed(log_w)
    recalled = _read(first, kappa * exp(shift(log_faded)))
    echo = op.of(reshape(concat([r, log_w, b, recalled, kappa, b], axis=1), x.shape))
    return op.of(x) + echo + _read(first, r * exp(log_faded))


def _linear_attention(op: LinearAttention, x: Tensor, first: Tensor) -> Tensor:
    """Under the delta rule, what a key finds in F comes off its value."""
    tokens, given = x.shape[0], [part for part, size in enumerate(op.sizes()) if size]
    pieces = split(x, [op.sizes()[part] for part in given])
    parts = {part: reshape(piece, (tokens, op.heads[part], -1)) for part, piece in zip(given, pieces, strict=True)}

    def for_each_head(grouped: Tensor) -> Tensor:
        _, heads, width = grouped.shape
        group = op.all_heads // fixed_dims((heads,))[0]
        each = broadcast_to(reshape(grouped, (tokens, heads, 1, width)), (tokens, heads, group, width))
        return reshape(each, (tokens, op.all_heads, width))

    faded = for_each_head(exp(_summed(parts[LOG_DECAY]))) if LOG_DECAY in parts else 1.0
    from_first = _read(first, for_each_head(parts[Q]) * faded)
    if BETA not in parts:
        return op.of(x) + from_first
    v = for_each_head(parts[V]) - _read(first, for_each_head(parts[K]) * faded)
    return linear_attention(parts[Q], parts[K], v, parts.get(LOG_DECAY), parts[BETA]) + from_first


_STARTED: dict[type, Callable[[Any, Tensor, Tensor], Tensor]] = {Wkv7: _wkv7, LinearAttention: _linear_attention}


def _is_layer(node: Node) -> bool:
    """`cumsum` along the tokens is linear attention too, with keys of one channel."""
    is_sum = isinstance(op := node.op, LinearAttention) and op.widths[K] == 1 and not op.widths[LOG_DECAY]
    return type(op) in _STARTED and bool(node.outputs[0].axis) and not is_sum


def with_first_states(results: Sequence[Tensor], main: Sequence[Tensor]) -> list[Tensor]:
    """The results, with a first state of zeros for each recurrence that the `main` ones use: no metric has its own."""
    layers = [n for n in nodes_behind(x.node for x in main) if _is_layer(n)]
    if not layers:
        raise UzaleatError(
            "--state-tuning learns the first state of `wkv7` or `linear_attention`, as in RWKV-7, Mamba-2 and "
            "Qwen3.5, and this model has neither; use --lora"
        )
    numbers = {node: number for number, node in enumerate(layers)}

    def rule(node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if node not in numbers:
            return None
        op: Any = node.op
        first = param(state_name(numbers[node]), fixed_dims(op.state_shape(inputs[0].shape)), fill=0)
        return [_STARTED[type(op)](op, inputs[0], first)]

    return rewrite(results, [], rule)[0]
