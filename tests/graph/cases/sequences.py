"""Positions, and the sequence ops whose state has one size."""

from functools import partial
from types import SimpleNamespace

from tests.graph.cases.table import (
    CASES,
    WIDTHS,
    Case,
    Operand,
    around,
    case,
    f,
    real,
    tuned,
    variable,
)
from uzaleat.graph import TOKENS as T

case("positions", lambda x: [f.positions(x), f.positions(x) * x], real(T), firsts=(0, 9, 2))
case("positions of a fixed length", f.positions, real(7, 3), backward=False)
for half in WIDTHS:
    case(f"rope of width {2 * half}", f.rope, real(T, 3, 2 * half), firsts=(0, 9, 2))
case("rope of some heads", lambda x: [f.rope(part, 100.0) for part in f.split(x, 2, axis=1)], real(T, 4, 10))
case("rope by frequencies", lambda x: f.rope(x, frequencies=f.tensor([1, 0.3, 0])), real(T, 2, 6), firsts=(0, 9, 2))
for width in [2, 16, 34]:
    case(f"rope of {width} channels in 37", lambda x, width=width: f.rope(x * 2, width=width), real(T, 3, 37))
case("rope of many", f.rope, real(T, 5, 34), segments=(17,) * 11)
case("rope of a fixed length", f.rope, real(7, 3, 6))


for width in [*WIDTHS, 2003]:
    case(f"shift of width {width}", f.shift, real(T, width))
case("shift of single numbers", f.shift, real(T))
case("shift of some heads, twice", lambda x: f.shift(f.shift(x[:, 1:3])), real(T, 5, 7))
case("shift of a broadcast", lambda x: f.shift(f.broadcast_to(x, [T, 19])), real(19))
case("shift of a fixed length", f.shift, real(7, 3))


def with_kept_state(function):
    """`function` as it decodes. The last operand is its state."""

    def decode(*operands):
        node = function(*operands[:-1]).node
        return node.op.for_inference(node.inputs, SimpleNamespace(kept=lambda shape: operands[-1]))

    return decode


GOING_ON = {"segments": (1, 35, 1, 7), "firsts": (130, 70, 0, 0), "backward": False}
case("kept shift", with_kept_state(f.shift), real(T, 3, 19), variable(5, 1, 3, 19), **GOING_ON)
for n in [0, 2, 6, 99, -1, -6]:
    case(f"shift by {n}", lambda x, n=n: f.shift(x, n) * 2, real(T, 19))
for n in [3, 40]:
    case(f"kept shift by {n}", with_kept_state(partial(f.shift, n=n)), real(T, 19), variable(5, n, 19), **GOING_ON)

for width in [*WIDTHS, *around(tuned("CONV_STRIP")), 2003]:
    case(f"causal_conv of width {width}", f.causal_conv, real(T, width), real(4, width))
for taps in [1, 2, 7, 128]:
    case(f"causal_conv of {taps} taps", f.causal_conv, real(T, 20), real(taps, 20), segments=(5, 1, 301, 2))
case("causal_conv of slices", lambda x, w: f.causal_conv(x[:, 3:], w.mT[1:]), real(T, 11), real(8, 4))
case("causal_conv of a fixed length", f.causal_conv, real(9, 5), real(3, 5))
for taps, width in [(2, 19), (4, 20), (10, 19)]:
    operands = real(T, width), real(taps, width), variable(5, taps - 1, width)
    case(f"kept causal_conv of {taps} taps", with_kept_state(f.causal_conv), *operands, **GOING_ON)


def between(low, high, *shape):
    return Operand(shape, lambda rng, size: rng.uniform(low, high, size))


def linear_case(decay="head", delta=True, heads=(2,) * 5, widths=(5, 7), strength=0.3, tokens=T, kept=False, **options):
    """`heads` are those of q, k, v, log_decay and beta. No key is longer than 1, so the delta rule is stable."""
    reach = widths[0] ** -0.5
    operands = {
        "q": real(tokens, heads[0], widths[0]),
        "k": between(-reach, reach, tokens, heads[1], widths[0]),
        "v": real(tokens, heads[2], widths[1]),
        "log_decay": decay and between(-strength, 0, tokens, heads[3], *widths[:1] * (decay == "channel")),
        "beta": delta and between(0, 2, tokens, heads[4]),
    }
    given = {name: x for name, x in operands.items() if x}

    def attend(*tensors):
        return f.linear_attention(**dict(zip(given, tensors, strict=True)))

    if kept:
        return Case(with_kept_state(attend), (*given.values(), variable(5, max(heads), *widths)), **GOING_ON | options)
    return Case(attend, tuple(given.values()), **{"segments": (37, 1, 2, 65)} | options)


LINEAR_KINDS = [(decay, delta) for decay in (None, "head", "channel") for delta in (False, True)]
for decay, delta in LINEAR_KINDS:
    kind = f"linear_attention with a decay by {decay}{' and beta' * delta}"
    CASES[kind] = linear_case(decay, delta)
    CASES[f"{kind}, in groups"] = linear_case(decay, delta, heads=(1, 2, 6, 3, 2))
    CASES[f"kept {kind}"] = linear_case(decay, delta, heads=(4, 2, 2, 4, 1), kept=True)
for widths in [(1, 1), (2, 37), (17, 15), (16, 16), (64, 64), (65, 130), (256, 256), (128, 512)]:
    CASES[f"linear_attention of widths {widths}"] = linear_case("channel", heads=(1,) * 5, widths=widths)
for kept in (False, True):
    CASES["kept " * kept + "linear_attention as in Qwen3.5"] = linear_case(
        heads=(1, 1, 2, 2, 2), widths=(128, 128), kept=kept
    )
    CASES["kept " * kept + "linear_attention as in Mamba-2"] = linear_case(
        delta=False, heads=(1, 1, 3, 3, 1), widths=(128, 64), kept=kept
    )
CASES["linear_attention in quads"] = linear_case(widths=(20, 24))
for widths in [(19, 16), (20, 24), (256, 3)]:
    CASES[f"kept linear_attention of widths {widths}"] = linear_case(widths=widths, kept=True)
for length in around(tuned("LINEAR_CHUNK"), {32, 64}):
    CASES[f"linear_attention over {length}"] = linear_case(segments=(3, length, length, 1))
CASES["linear_attention that hardly forgets"] = linear_case(strength=0.001, segments=(3, 211, 1))
CASES["linear_attention that forgets at once"] = linear_case("channel", strength=200)
CASES["linear_attention of a fixed length"] = linear_case(tokens=41)
case("linear_attention of a tensor to itself", lambda x: f.concat([x, f.linear_attention(x, x, x)], 1), real(T, 2, 7))
for shape in [(T,), (T, 3, 7), (T, 1031)]:
    case(f"cumsum along the tokens of {shape}", lambda x: f.cumsum(x, 0), real(*shape), segments=(37, 1, 2))


def wkv7_operands(*shape, decay=0.3):
    """In the ranges where the recurrence is stable: no kappa is longer than 1, and `a` is a share."""
    reach = shape[-1] ** -0.5
    ranges = between(-decay, 0, *shape), between(-reach, reach, *shape), between(0, 1, *shape)
    return real(*shape), ranges[0], real(*shape), real(*shape), *ranges[1:]


for width in [*WIDTHS, 64, 113, 128]:
    case(f"wkv7 of width {width}", f.wkv7, *wkv7_operands(T, 2, width), segments=(11, 1, 2))
case("wkv7 that hardly forgets", f.wkv7, *wkv7_operands(T, 3, 17, decay=0.001), segments=(3, 211, 1))
case("wkv7 that forgets at once", f.wkv7, *wkv7_operands(T, 3, 17, decay=200), segments=(37,))
case("wkv7 of a fixed length", f.wkv7, *wkv7_operands(9, 2, 5))
case("wkv7 within a concat", lambda *xs: f.concat([xs[0], f.wkv7(*xs)], axis=1), *wkv7_operands(T, 2, 5))
for width in [19, 64]:
    operands = *wkv7_operands(T, 2, width), variable(5, 2, width, width)
    case(f"kept wkv7 of width {width}", with_kept_state(f.wkv7), *operands, **GOING_ON)
