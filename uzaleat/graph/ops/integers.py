"""Exact division and xor of whole numbers, such as hashed ids.

Kernels compute in fp32, which rounds past 2^24. So a remainder is moved into the sums and products before it, as in
(a * b + c) % n = ((a * b) % n + c % n) % n, and no larger value is ever computed. It cannot be moved into an xor, whose
operands are worked out in digits instead, as on paper.
"""

import functools
from collections.abc import Callable, Sequence

from uzaleat.graph.intervals import MAX_EXACT, refuses_rounding
from uzaleat.graph.ops.convolution import Shift
from uzaleat.graph.ops.elementwise import Elementwise, elementwise, is_divisor, require_exact, to_int, where
from uzaleat.graph.ops.leaves import Constant, Number, Operand, as_tensor
from uzaleat.graph.ops.reductions import Reduce
from uzaleat.graph.ops.views import Concat, is_view
from uzaleat.graph.origin import GraphError
from uzaleat.graph.public import public
from uzaleat.graph.tensor import Tensor, interval_of

BASE = 2**10
MAX_DIGITS = 15  # so many products of two digits, and a carry, stay exact in fp32
MAX_XOR_BITS = 128

Digits = list[Tensor]  # the lowest first, each from 0 to below BASE; but the last has the sign


def _whole(name: str, a: Operand) -> Tensor:
    if not (interval := interval_of(a := as_tensor(a))) or not interval.whole:
        raise GraphError(f"{name} takes whole numbers, and {a} may hold fractions; round it first with to_int or floor")
    return a


def _operands(name: str, a: Operand, n: Operand) -> tuple[Tensor, Tensor]:
    a, n = _whole(name, a), as_tensor(n)
    if not is_divisor(n):
        given = n.node.op.number if isinstance(n.node.op, Number) else f"{n}, which may hold others"
        raise GraphError(f"{name}: the divisor must be a whole number from 1 to {MAX_EXACT:,}, not {given}")
    return a, n


def _held_exactly(name: str, x: Tensor) -> Tensor:
    interval = interval_of(x)
    if isinstance(x.node.op, Constant) and interval and not interval.is_exact:
        raise GraphError(
            f"{name}: fp32 rounds what `tensor` holds past {MAX_EXACT:,}; use plain numbers, one at a time"
        )
    require_exact(name, interval and interval.computed())
    return x


def _as_written(number: float) -> int:
    if isinstance(number, float) and abs(number) > 2**53 and refuses_rounding.get():
        raise GraphError(f"the float {number:g} has lost its last digits; write a whole number, with no point")
    return int(number)


def _moves_values(x: Tensor) -> bool:
    """Whether `x` only holds values of its inputs, or zeros, in other places."""
    return isinstance(x.node.op, Shift | Concat) or is_view(x.node)


def _moved(x: Tensor, values: Sequence[Tensor]) -> Tensor:
    """As `x`, from these in place of its first inputs."""
    return x.node.op(*values, *x.node.inputs[len(values) :])


def _values_in(x: Tensor) -> Sequence[Tensor]:
    return x.node.inputs[:1] if x.node.op.sequence else x.node.inputs


def _carried(columns: Sequence[Tensor], count: int) -> Digits:
    """The sum of each column times its power of BASE, which must fit so many digits."""
    digits = list(columns)
    for place in range(count - 1):
        carry = elementwise("floor_divide", digits[place], BASE)
        digits[place] -= carry * BASE
        digits[place + 1 : place + 2] = [digits[place + 1] + carry if place + 1 < len(digits) else carry]
    while len(digits) > count:
        digits[-2:] = [digits[-2] + digits[-1] * BASE]
    return digits


def _digit_count(x: Tensor, most: int) -> int:
    interval = interval_of(x)
    reach = max(-interval.low, interval.high) if interval else float("inf")
    count = next((count for count in range(1, most) if reach < BASE**count), most)
    if count > MAX_DIGITS or 2**MAX_XOR_BITS <= reach < float("inf"):
        raise GraphError(f"xor: its operands can have {MAX_XOR_BITS} bits; take a remainder of them first")
    return count


def _in_digits() -> Callable[[Tensor], Digits]:
    @functools.cache
    def digits(x: Tensor) -> Digits:
        op, inputs, interval = x.node.op, x.node.inputs, interval_of(x)

        def by_place(join: Callable[..., Tensor], parts: Sequence[Tensor]) -> Digits:
            count = max(len(digits(part)) for part in parts)
            padded = [each if len(each) == count else _carried(each, count) for each in map(digits, parts)]
            return [join(*place) for place in zip(*padded, strict=True)]

        match op:
            case Number(number):
                *lows, top = (_as_written(number) // BASE**place for place in range(_digit_count(x, MAX_DIGITS + 1)))
                return [*(as_tensor(low % BASE) for low in lows), as_tensor(top)]
            case _ if interval and interval.is_exact:
                pass
            case Elementwise("xor"):
                return by_place(functools.partial(elementwise, "xor"), inputs)
            case Elementwise("where"):
                return by_place(functools.partial(where, inputs[0]), inputs[1:])
            case Elementwise("add" | "subtract" as formula):
                columns = by_place(functools.partial(elementwise, formula), inputs)
                return _carried(columns, _digit_count(x, len(columns) + 1))
            case Elementwise("multiply" | "square"):
                a, b = digits(inputs[0]), digits(inputs[-1])
                terms = [[y * b[k - i] for i, y in enumerate(a) if 0 <= k - i < len(b)] for k in range(len(a + b) - 1)]
                return _carried([sum(rest, first) for first, *rest in terms], _digit_count(x, len(a + b)))
            case _ if _moves_values(x):
                return by_place(lambda *parts: _moved(x, parts), _values_in(x))
        return _carried([_held_exactly("xor", x) * 1], _digit_count(x, 3))

    return digits


def _modulo(a: Tensor, n: Tensor) -> Tensor:
    def product(x: Operand, y: Operand = 1) -> Tensor:
        return elementwise("product_remainder", x, y, n)

    def total(x: Tensor, y: Tensor) -> Tensor:
        return product(x + (y - n))  # x + y could pass 2^24

    def of_number(number: int) -> Tensor:
        high, low = divmod(number, MAX_EXACT)
        return product(number) if abs(number) <= MAX_EXACT else total(product(of_number(high), MAX_EXACT), product(low))

    digits = _in_digits()

    @functools.cache
    def reduced(x: Tensor) -> Tensor:
        op, inputs, interval = x.node.op, x.node.inputs, interval_of(x)
        match op:
            case Number():
                return of_number(_as_written(op.number))
            case _ if interval and interval.is_exact:
                return product(x)
            case Elementwise("add"):
                return total(*map(reduced, inputs))
            case Elementwise("subtract"):
                return product(reduced(inputs[0]) - reduced(inputs[1]))
            case Elementwise("multiply" | "square"):
                return product(reduced(inputs[0]), reduced(inputs[-1]))
            case Elementwise("where"):
                return where(inputs[0], *map(reduced, inputs[1:]))
            case Elementwise("xor"):
                highest_first = map(product, reversed(digits(x)))
                return functools.reduce(lambda high, low: total(product(high, BASE), low), highest_first)
            case _ if n.shape:  # divisors that differ by place would not move with the values
                pass
            case Reduce("sum"):
                return product(_held_exactly("remainder", op(reduced(inputs[0]))))
            case _ if _moves_values(x):
                return _moved(x, [*map(reduced, _values_in(x))])
        return product(_held_exactly("remainder", x))

    return reduced(a)


@public
def remainder(a: Operand, n: Operand) -> Tensor:
    """`a % n` of whole numbers, from 0 to `n` - 1. `n` can be 16,777,216.

    It is exact however large the sums, products and xors in `a` are: none wraps round, as one of int64 would.
    """
    return to_int(_modulo(*_operands("remainder", a, n)))


@public
def floor_divide(a: Operand, n: Operand) -> Tensor:
    """`a / n` of whole numbers, rounded down."""
    a, n = _operands("floor_divide", a, n)
    return to_int(elementwise("floor_divide", _held_exactly("floor_divide", a), n))


@public
def xor(a: Operand, b: Operand) -> Tensor:
    """The bitwise exclusive or of whole numbers. Under a `%` it is exact for operands of up to 128 bits.

    Python also has it as `a ^ b`. In C++, where `xor` is that operator's other name, it is `a xor b`.
    """
    a, b = _whole("xor", a), _whole("xor", b)
    if isinstance(a.node.op, Number) and isinstance(b.node.op, Number):
        return as_tensor(int(a.node.op.number) ^ int(b.node.op.number))
    interval = interval_of(result := elementwise("xor", a, b))
    return to_int(result) if interval and interval.is_exact else result
