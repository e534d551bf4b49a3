"""Attention, and its cache."""

from types import SimpleNamespace

import numpy as np

from tests.graph.cases.table import (
    WIDTHS,
    Case,
    Operand,
    around,
    case,
    f,
    given,
    real,
    tuned,
    variable,
)
from uzaleat.graph import TOKENS as T
from uzaleat.graph.ops.leaves import Constant

EVERY_OPTION = {"softcap": 1.5, "learned": ("slopes", "sinks")}


def attention_of(segments, heads=2, key_heads=2, width=5, value_width=None, learned=(), **options):
    """Its operands are q, k and v, and then those of the slopes and the sinks that are `learned`."""
    by_head = {"slopes": Operand((heads,), lambda rng, size: rng.uniform(0, 0.1, size)), "sinks": real(heads, scale=2)}

    def attend(q, k, v, *rest):
        return f.attention(q, k, v, **options, **dict(zip(learned, rest, strict=True)))

    qkv = real(T, heads, width), real(T, key_heads, width), real(T, key_heads, value_width or width)
    return Case(attend, (*qkv, *map(by_head.get, learned)), segments)


def attention_case(name, segments, **options):
    made = attention_of(segments, **options)
    case(f"attention {name}", made.function, *made.operands, segments=segments)


for length in [1, 2, *around(tuned("LANES"), tuned("QUERY_BLOCK"), tuned("KEY_BLOCK")), 211]:
    attention_case(f"over {length}", (3, length, 1))
for width in [*WIDTHS, 65, 1024]:
    attention_case(f"of width {width}", (35, 2), width=width)
for width, value_width in [(192, 128), (8, 132), (67, 3), (1, 19), (3, 1024)]:
    attention_case(f"of widths {width} and {value_width}", (35, 2), heads=4, width=width, value_width=value_width)
for window in [1, 2, 7, *around(tuned("QUERY_BLOCK"), tuned("KEY_BLOCK")), 1000]:
    attention_case(f"in a window of {window}", (149, 5), heads=1, key_heads=1, window=window)
for window in [0, 1, 7, 33, 97]:
    attention_case(f"both ways in a window of {window}", (149, 5), heads=1, key_heads=1, causal=False, window=window)
attention_case("both ways, long and short", (1, 401, 1, 1, 65), heads=1, key_heads=1, causal=False, window=65)
attention_case("in groups", (37, 1, 9), heads=6, key_heads=2)
attention_case("with one key head", (37, 1, 9), heads=3, key_heads=1)
attention_case("with sharp scores", (101,), scale=4.0)
for softcap in [0.01, 2, 50, 1e9]:
    attention_case(f"under a cap of {softcap:g}", (101, 3), scale=2.0, softcap=softcap)
for learned in ["slopes", "sinks"]:
    attention_case(f"with {learned}", (3, 131, 1), heads=6, learned=[learned])
for causal in [True, False]:
    for window in [0, 7]:
        attention_case(
            f"{'' if causal else 'both ways '}with every option in a window of {window}",
            (3, 131, 1),
            **EVERY_OPTION | {"heads": 4, "width": 7, "value_width": 70, "causal": causal, "window": window},
        )
case("attention of one projection", lambda x: f.attention(*f.split(x, [4, 2, 2], axis=1)), real(T, 8, 7))
case("attention of a tensor to itself", lambda x: f.attention(x, x, x), real(T, 2, 7))
case("attention of a fixed length", f.attention, *[real(9, 2, 7)] * 3)
case(
    "attention with slopes that start at zero, and sinks far from every score",
    lambda x, slopes, sinks: f.attention(x, x, x, slopes=slopes, sinks=sinks),
    *(real(T, 3, 7), given([0, 0, 0]), given([-200, 0, 200])),
)
case(
    "attention with slopes and sinks from one table",
    lambda x, table: f.attention(x, x, x, slopes=table[:, 0], sinks=table[:, 1]),
    *(real(T, 3, 7), real(3, 2, scale=0.1)),
)


def cached_case(name, segments, firsts, places, width, value_width=None, **options):
    whole = attention_of(segments, 4, 2, width, value_width, **options)

    def attend(*operands):
        node = whole.function(*operands[:-2]).node
        return node.op.for_inference(
            node.inputs, SimpleNamespace(cache=lambda *_: [Constant(bounds.copy())(), *operands[-2:]])
        )

    bounds = np.cumsum([2, places + 3, places, places, places], dtype=np.int32)
    caches = [variable(bounds[-1].item() + 1, 2, size) for size in (width, value_width or width)]
    case(f"cached attention {name}", attend, *whole.operands, *caches, segments=segments, firsts=firsts, backward=False)


for window in [0, 1, 40]:
    cached_case(f"in a window of {window}", (1, 35, 1, 7), (130, 70, 0, 95), 131, 19, window=window)
    cached_case(f"of whole vectors in a window of {window}", (1, 1, 1, 2), (130, 15, 0, 95), 131, 80, window=window)
for width in [256, 512]:
    attention_case(f"of width {width} in a window", (35, 2), heads=4, key_heads=1, width=width, window=20)
    cached_case(f"of width {width}", (1, 35, 1, 7), (130, 70, 0, 95), 131, width, window=40)
for width, value_width in [(7, 19), (24, 16)]:
    widths = {"width": width, "value_width": value_width}
    name = f"of widths {width} and {value_width}"
    cached_case(f"{name} with every option", (1, 35, 1, 7), (130, 70, 0, 95), 131, **widths | EVERY_OPTION)
    # The longest segment fills the ring. Others meet its end in their own tokens, or in those that they see.
    cached_case(f"{name} in a ring", (1, 35, 1, 7), (2**30, 170, 174, 345), 174, window=140, **widths | EVERY_OPTION)
