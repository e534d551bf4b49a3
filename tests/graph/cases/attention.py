"""Attention, and its cache."""

from types import SimpleNamespace

from tests.graph.cases.table import (
    WIDTHS,
    around,
    case,
    f,
    real,
    tuned,
    variable,
)
from uzaleat.graph import TOKENS as T


def attention_case(name, segments, heads=2, key_heads=2, width=5, **options):
    operands = real(T, heads, width), real(T, key_heads, width), real(T, key_heads, width)
    case(f"attention {name}", lambda q, k, v: f.attention(q, k, v, **options), *operands, segments=segments)


for length in [1, 2, *around(tuned("LANES"), tuned("QUERY_BLOCK"), tuned("KEY_BLOCK")), 211]:
    attention_case(f"over {length}", (3, length, 1))
for width in [*WIDTHS, 65, 1024]:
    attention_case(f"of width {width}", (35, 2), width=width)
for window in [1, 2, 7, *around(tuned("QUERY_BLOCK"), tuned("KEY_BLOCK")), 1000]:
    attention_case(f"in a window of {window}", (149, 5), heads=1, key_heads=1, window=window)
for window in [0, 1, 7, 33, 97]:
    attention_case(f"both ways in a window of {window}", (149, 5), heads=1, key_heads=1, causal=False, window=window)
attention_case("both ways, long and short", (1, 401, 1, 1, 65), heads=1, key_heads=1, causal=False, window=65)
attention_case("in groups", (37, 1, 9), heads=6, key_heads=2)
attention_case("with one key head", (37, 1, 9), heads=3, key_heads=1)
attention_case("with sharp scores", (101,), scale=4.0)
case("attention of one projection", lambda x: f.attention(*f.split(x, [4, 2, 2], axis=1)), real(T, 8, 7))
case("attention of a tensor to itself", lambda x: f.attention(x, x, x), real(T, 2, 7))
case("attention of a fixed length", f.attention, *[real(9, 2, 7)] * 3)


def cached_attention(window):
    def attend(q, k, v, *caches):
        node, unused = f.attention(q, k, v, window=window).node, iter(caches)
        return node.op.for_inference(node.inputs, SimpleNamespace(cache=lambda shape: next(unused)))

    return attend


for window in [0, 1, 40]:
    case(
        f"cached attention in a window of {window}",
        cached_attention(window),
        *(real(T, 4, 19), real(T, 2, 19), real(T, 2, 19), variable(4, 131, 2, 19), variable(4, 131, 2, 19)),
        segments=(1, 35, 1, 7),
        firsts=(130, 70, 0, 95),
        backward=False,
    )
    case(
        f"cached attention of whole vectors in a window of {window}",
        cached_attention(window),
        *(real(T, 4, 80), real(T, 2, 80), real(T, 2, 80), variable(4, 131, 2, 80), variable(4, 131, 2, 80)),
        segments=(1, 1, 1, 2),
        firsts=(130, 15, 0, 95),
        backward=False,
    )
