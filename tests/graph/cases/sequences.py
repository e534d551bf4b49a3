"""Positions, and the sequence ops whose state has one size."""

from types import SimpleNamespace

from tests.graph.cases.table import (
    WIDTHS,
    Operand,
    case,
    f,
    real,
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
case("kept shift", with_kept_state(f.shift), real(T, 3, 19), variable(5, 3, 19), **GOING_ON)


def wkv7_operands(*shape, decay=0.3):
    """In the ranges where the recurrence is stable: no kappa is longer than 1, and `a` is a share."""

    def between(low, high):
        return Operand(shape, lambda rng, size: rng.uniform(low, high, size))

    reach = shape[-1] ** -0.5
    return real(*shape), between(-decay, 0), real(*shape), real(*shape), between(-reach, reach), between(0, 1)


for width in [*WIDTHS, 64, 113, 128]:
    case(f"wkv7 of width {width}", f.wkv7, *wkv7_operands(T, 2, width), segments=(11, 1, 2))
case("wkv7 that hardly forgets", f.wkv7, *wkv7_operands(T, 3, 17, decay=0.001), segments=(3, 211, 1))
case("wkv7 that forgets at once", f.wkv7, *wkv7_operands(T, 3, 17, decay=200), segments=(37,))
case("wkv7 of a fixed length", f.wkv7, *wkv7_operands(9, 2, 5))
case("wkv7 within a concat", lambda *xs: f.concat([xs[0], f.wkv7(*xs)], axis=1), *wkv7_operands(T, 2, 5))
for width in [19, 64]:
    operands = *wkv7_operands(T, 2, width), variable(5, 2, width, width)
    case(f"kept wkv7 of width {width}", with_kept_state(f.wkv7), *operands, **GOING_ON)
