"""The table of op cases. Every backend runs each case, forward and backward; so do the finite differences."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import cycle
from types import SimpleNamespace

import numpy as np

from tests.graph.jobs import new_job
from uzaleat.engine.head import PICKED
from uzaleat.graph import FUNCTIONS, Tensor
from uzaleat.graph import TOKENS as T
from uzaleat.graph.ops.elementwise import elementwise
from uzaleat.graph.ops.leaves import Constant, Input, Variable
from uzaleat.graph.ops.quantized import QuantizedLayout, quantized_embedding, quantized_matmul
from uzaleat.graph.ops.quantized_adamw import QuantizedAdamW
from uzaleat.graph.ops.updates import AdamW, add_to, assign
from uzaleat.graph.quantization import BLOCK, padded
from uzaleat.graph.tensor import Node


class _Functions:
    def __getattr__(self, name):
        return lambda *args, **kwargs: FUNCTIONS[name](*args, **kwargs)


f = _Functions()  # the public functions, as a model calls them


@dataclass(frozen=True)
class Operand:
    shape: tuple
    draw: Callable
    kind: type = Input


def real(*shape, scale=1.0, kind=Input):
    return Operand(shape, lambda rng, size: scale * rng.standard_normal(size), kind)


def positive(*shape, kind=Input):
    return Operand(shape, lambda rng, size: rng.uniform(0.3, 3, size), kind)


def whole(*shape):
    """Real numbers with many ties and zeros."""
    return Operand(shape, lambda rng, size: rng.integers(-2, 3, size) * 1.0)


def ids(*shape, below):
    return Operand(shape, lambda rng, size: rng.integers(below, size=size))


def given(values):
    return Operand(np.shape(values), lambda rng, size: np.array(values, float))


def variable(*shape):
    return real(*shape, kind=Variable)


@dataclass(frozen=True)
class Case:
    function: Callable  # from the operands to a tensor, or to a list of tensors and effects
    operands: tuple
    segments: tuple = (5, 1, 7)
    firsts: tuple = ()  # the position at which each segment starts
    picked: int = 5
    backward: bool = True  # it has a gradient
    smooth: bool = True  # that gradient is the true slope, and no operand lies on a kink

    def forward(self):
        """A job of the results, and the real operands."""
        job = new_job(self.segments, counts={PICKED: self.picked}, firsts=self.firsts)
        leaves = [job.leaf(x.shape, np.asarray(x.draw(job.rng, job.live(x.shape))), x.kind) for x in self.operands]
        results = self.function(*leaves)
        results = results if isinstance(results, list) else [results]
        job.outputs = [result for result in results if isinstance(result, Tensor)]
        job.effects = [result for result in results if isinstance(result, Node)]
        return job, [x for x in leaves if x.dtype == "float32"]

    def job(self):
        """A job of the results and their gradients."""
        job, operands = self.forward()
        if self.backward:
            job.outputs += [grad for grad in job.differentiate(operands)[1] if grad is not None]
        return job


CASES = {}


def case(name, function, *operands, **options):
    assert name not in CASES
    CASES[name] = Case(function, operands, **options)


_TUNING = (files("uzaleat.backends.cpu") / "kernels" / "tuning.h").read_text()


def tuned(name):
    """The values that a size of the CPU kernels takes, over all instruction sets."""
    values = {
        int(number) << int(shift or 0) for number, shift in re.findall(rf"\b{name} =? ?(\d+)(?: << (\d+))?", _TUNING)
    }
    assert values, f"tuning.h has no {name}"
    return values


def around(*sizes):
    return sorted({size + step for values in sizes for size in values for step in (-1, 0, 1)})


WIDTHS = [1, 2, *around(tuned("LANES")), 37]

# Elementwise

for name in ["square", "exp", "sin", "cos", "tanh", "sigmoid", "gelu", "abs", "floor", "relu", "silu", "softplus"]:
    case(name, getattr(f, name), real(T, 37, scale=3))
for name in ["normal_cdf", "gelu_exact"]:
    case(name, getattr(f, name), real(T, 37, scale=3))
for name in ["sqrt", "rsqrt", "log"]:
    case(name, getattr(f, name), positive(T, 37))
for name in ["add", "subtract", "multiply", "divide", "maximum", "minimum", "less", "less_equal"]:
    case(name, getattr(f, name), real(T, 37), positive(T, 37))
for name in ["maximum", "minimum", "less", "less_equal", "equal", "not_equal"]:
    case(f"{name} with ties", getattr(f, name), whole(T, 37), whole(37), smooth=False)
for exponent in [-3, 0, 1, 2, 5, 0.5, -1.5]:
    case(f"pow {exponent}", lambda x, exponent=exponent: x**exponent, positive(T, 7))
case("pow of a negative number", lambda x: x**3, real(T, 7))
case("pow of tensors", f.pow, positive(T, 7), real(7))
case("pow of a number", lambda x: 2**x, real(T, 7))
case("numbers on either side", lambda x: [2 - x, 3 / x, -x + 1, x > 1, x >= 1, 0.5 * x / 4], positive(T, 7))
case("where", lambda c, a, b: f.where(c > 0, a, b), real(T, 1), real(T, 19), real(19))
case("clamp", f.clamp, real(T, 19, scale=2), real(19), positive(T, 1))
case("copy", lambda x: elementwise("copy", x), real(T, 3))
case("to_int", lambda x: [f.to_int(x), f.to_int(x) * x], real(T, 19, scale=9))
case("a hash of ids", lambda i: (i * 2654435761 + f.shift(i)) % 1000003, ids(T, 3, below=50257), backward=False)
case("whole division", lambda i: [(i - 40) // 7, (i - 40) % 7], ids(T, 19, below=99), backward=False)
case("stop_gradient", lambda x: x * f.stop_gradient(x), real(T, 19), smooth=False)
case("whole numbers in arithmetic", lambda i, x: i * x + i / 2, ids(T, 1, below=9), real(T, 19))
for size in [1, *around(tuned("LANES"), tuned("PROGRAM_BLOCK")), 3 * max(tuned("TASK_ELEMENTS")) + 5]:
    case(f"program of {size} elements", lambda a, b: f.tanh(a * b + 1) * a, real(size), real(size))
for a, b in [((), ()), ((T,), ()), ((T, 1), (300,)), ((T, 1, 5), (3, 1)), ((2, 1, 3, 1, 2, 1), (3, 1, 5, 1, 7))]:
    case(f"broadcast {a} with {b}", f.multiply, real(*a), real(*b))
case("strided operands", lambda x, y: f.transpose(x)[:, 1:4] * y[:, :, 2:19], real(T, 17, 5), real(T, 3, 23))
case("a result beside its own transpose", lambda x: (f.sin(x) - f.transpose(f.sin(x))) @ x, real(37, 37))
case("more operands than one program takes", lambda *xs: sum(f.sin(x) for x in xs), *[real(T, 5)] * 19)
case("more steps than one program takes", lambda x: sum(f.tanh(x * (n / 9)) for n in range(29)), real(T, 5))

# Reductions

for name in ["sum", "mean", "max", "min"]:
    reduce = getattr(f, name)
    for axis in [0, 1, -1, None]:
        case(f"{name} along {axis}", lambda x, r=reduce, axis=axis: [r(x, axis), r(x, axis, True)], real(T, 7, 19))
    case(f"{name} of one number", lambda x, r=reduce: r(x, None), real())
for name in ["sum", "max"]:
    reduce = getattr(f, name)
    for width in [*WIDTHS, *around(tuned("PROGRAM_BLOCK"))]:
        case(f"{name} of width {width}", lambda x, r=reduce: [r(x, 0), r(x, 1)], real(T, width))
    case(f"{name} in parts", lambda x, r=reduce: [r(x, 0), r(x, 1), r(x, None)], real(T, 131), segments=(2111,))
    case(f"{name} of strided values", lambda x, r=reduce: r(f.transpose(x)[:, 1:], 1), real(T, 5, 19))
    case(f"{name} of one token", lambda x, r=reduce: [r(x, 0), r(x, 1)], real(T, 20011), segments=(1,))
case("sum of rows wider than the scratch", lambda x: f.sum(x, 0), real(2, max(tuned("SCRATCH_FLOATS")) + 1))
case("sum of no rows", lambda x: [f.sum(x, 0), f.sum(x, 1), f.sum(x, None)], real(PICKED, 7), picked=0)
case("sum of a program", lambda a, b: f.sum(f.exp(a) * b, 0), real(T, 19), real(T, 1))
case("sum of whole numbers", f.sum, ids(T, 19, below=9), backward=False)
case("max with ties", f.max, whole(T, 19), smooth=False)
case("softmax", f.softmax, real(T, 3, 37, scale=5))
case("log_softmax", f.log_softmax, real(T, 37, scale=50))

# Views and constants

case("reshape", lambda x: [f.reshape(x, [-1, 3, -1]), f.reshape(x, [f.shape(x)[0], 5, 3])], real(T, 15))
case("reshape of a transpose", lambda x: f.reshape(f.transpose(x), [-1, 15]), real(T, 3, 5))
case("reshape of a slice", lambda x: f.reshape(x[:, 1:7], [-1, 2, 3]), real(T, 9))
case("broadcast_to", lambda x: [f.broadcast_to(x, [T, 3, 5]), f.broadcast_to(x, [2, 3, 1])], real(3, 1))
case("transpose", lambda x: f.transpose(x, 0, 2), real(3, 5, 7))
case("split", lambda x: [*f.split(x, 3), *f.split(x, [2, 3], axis=1)], real(T, 5, 9))
case("overlapping slices", lambda x: [x[:, 1:5], x[:, 3:], x[:, -1], x[:, 1:5, 2], x[:, :, :-1]], real(T, 7, 3))
case("concat", lambda a, b: [f.concat([a, b, a]), f.concat([f.exp(a), f.sin(b)])], real(T, 3, 5), real(T, 3, 1))
case("concat of concats", lambda a, b: f.concat([f.concat([a * 2, b], 0), f.concat([b, a], 0)]), real(3, 5), real(2, 5))
case("concat of whole and real", lambda i, x: [f.concat([i, x]), f.concat([i, i])], ids(T, 2, below=9), real(T, 3))
case("constants", lambda x: [x * f.arange(3) + f.tensor([[1, 2, 4]]), f.full([T, 2], 1.5)], real(T, 3))
case("zeros and ones", lambda x: f.concat([f.zeros([T, 2]), x, f.ones([T, 1])]), real(T, 3))
case("param", lambda w: f.param(w.node.op.name, [3, 5]) * 2, variable(3, 5), backward=False)

# Matrix products. The two gradients permute the sizes, and transpose one operand each.

_TILE_COLUMNS = {lanes * vectors for lanes in tuned("LANES") for vectors in range(1, max(tuned("TILE_VECTORS")) + 1)}
_ROWS = [1, 2, 3, 4, *around(tuned("TILE_ROWS"), {8 * rows for rows in tuned("TILE_ROWS")}), 11, 101]
_DEPTHS = [1, 2, *around(tuned("STREAMS"), tuned("DEPTH_BLOCK")), 47, 49, 773]
_COLUMNS = [1, *around(_TILE_COLUMNS, tuned("COLUMN_BLOCK")), 521]
_SIZES = [
    *zip(cycle(_ROWS), cycle(_DEPTHS), _COLUMNS),
    *((rows, 53, 67) for rows in _ROWS + around(tuned("DEPTH_BLOCK"), {2 * n for n in tuned("ROWS_WORTH_PACKING")})),
    *((13, depth, 67) for depth in _DEPTHS),
    (1, 401, 1031),
    (1031, 67, 263),
]
for m, k, n in dict.fromkeys(_SIZES):
    case(f"matmul {m}x{k}x{n}", f.matmul, real(T, k), real(k, n), segments=(m,))
for m in [1, 5, 53]:
    tokens = {"segments": (m,)}
    case(f"matmul of {m} by a transpose", lambda x, w: x @ f.transpose(w), real(T, 67), real(301, 67), **tokens)
    case(f"matmul of {m} sliced", lambda x, w: x[:, 3:22] @ w[1:20, 5:], real(T, 29), real(23, 41), **tokens)
    case(f"matmul of {m} transposed", lambda x, w: f.transpose(x) @ f.transpose(w), real(19, m), real(37, 19))
    for x, w in [((19,), (19, 1)), ((T, 1), (37,))]:
        case(
            f"matmul of {m} broadcast from {x} and {w}",
            lambda x, w: f.broadcast_to(x, [T, 19]) @ f.broadcast_to(w, [19, 37]),
            *(real(*x), real(*w)),
            **tokens,
        )
for m in [7, *around(tuned("STREAMED_ROWS"))]:  # its gradient reads the matrix, which is too large for L2, transposed
    case(f"matmul of {m} by a large matrix", f.matmul, real(T, 403), real(403, 523), segments=(m,))
case("matmul of a vector", f.matmul, real(19), real(19, 7))
case("matmul of heads", lambda x, w: [x @ w, x[:, 1:] @ w], real(T, 3, 19), real(19, 7))
case("matmul of columns", lambda x, w: x[:, 1:2] @ f.transpose(w[:, 2:3]), real(T, 3), real(19, 5))
case("matmul of no rows", f.matmul, real(PICKED, 19), real(19, 7), picked=0)

# Quantized matrices. Their parts are constants, since no gradient reaches them.


def packed(form, rows, columns):
    """A packing and its parts. Each block has a size of its own, so that a wrong scale shows."""
    rng, layout = np.random.default_rng(rows), QuantizedLayout(form, rows, columns)
    sizes = rng.uniform(0.3, 3, (rows, -(-columns // BLOCK))).repeat(BLOCK, 1)[:, :columns]
    return layout, [Constant(part)() for part in layout.pack(sizes * rng.standard_normal(sizes.shape)).values()]


def untied(*shape):
    """Activations of which none lies halfway between two codes, where the last bit of a division would decide."""

    def draw(rng, size):
        x = padded(rng.standard_normal(size), BLOCK)
        blocks = x.reshape(-1, BLOCK)
        while True:
            reach = abs(np.hstack([blocks, blocks[:, ::2] + blocks[:, 1::2]])).max(1, keepdims=True)
            tied = abs(127 * blocks / reach % 1 - 0.5) < 1e-3
            if not tied.any():
                return x[..., : size[-1]]
            blocks[tied] *= 0.99

    return Operand(shape, draw)


PACKED_PRODUCTS = {"bf16": ("bf16", False), "int8": ("int8", False), "rounded": ("int8", True)}


def packed_cases(name, shape, rows, prepare=lambda x: x, **options):
    for kind, (form, rounds) in PACKED_PRODUCTS.items():

        def product(x, form=form, rounds=rounds):
            x = prepare(x)
            return quantized_matmul(x, *packed(form, rows, x.shape[-1]), rounds)

        case(f"{kind} matmul {name}", product, untied(*shape), backward=not rounds, **options)


_PACKED_SIZES = [
    *(
        (1, 1, 1),
        (1, 577, 301),
        (2, 63, 15),
        (3, 64, 16),
        (4, 65, 17),
        (5, 130, 33),
        (7, 2, 63),
        (8, 3, 64),
        (9, 131, 65),
    ),
    *((tokens, 70, 149) for tokens in around(tuned("STREAMED_TOKENS"))),
    (23, 2 * max(tuned("DEPTH_BLOCK")) + 5, 41),
    (17, 23, 2 * max(tuned("DEPTH_BLOCK")) + 5),
    (2 * max(tuned("ROUNDED_SHARE")) + 7, 132, 260),
    (max(tuned("ROUNDED_BYTES")) // 4096 + 3, 4093, 70),
]
for m, k, n in _PACKED_SIZES:
    packed_cases(f"{m}x{k}x{n}", (T, k), n, segments=(m,))
packed_cases("of a vector", (67,), 19)
packed_cases("of some heads", (T, 5, 67), 19, lambda x: x[:, 1:4])
packed_cases("of no rows", (PICKED, 67), 19, picked=0)


def packed_recurrence(x, form):
    def step(h, xt):
        h = f.tanh(xt + quantized_matmul(h, *packed(form, 19, 19), False) * 0.1)
        return [h, h]

    return f.scan(step, f.zeros([19]), x)


for form in ["bf16", "int8"]:
    for rows, columns, shape in [(1, 1, ()), (37, 67, (T,)), (16, 128, (T, 3)), (301, 131, (PICKED,))]:
        case(
            f"{form} embedding {rows}x{columns}",
            lambda ids, matrix=(form, rows, columns): quantized_embedding(*packed(*matrix), ids),
            ids(*shape, below=rows),
            picked=101,
            backward=False,
        )
    case(f"scan with a matmul in {form}", lambda x, form=form: packed_recurrence(x, form), real(7, 19))

# Experts

for width, k in [(1, 1), (6, 2), (19, 19), (1031, 5)]:
    case(f"top {k} of {width}", lambda x, k=k: f.top_k(x, k), real(T, width))
case("top_k with ties", lambda x: f.top_k(x, 7), whole(T, 37), smooth=False)
case("top_k of some heads", lambda x: f.top_k(x[:, 1:3, 2:], 3), real(T, 5, 9))
case("top_k of a vector", lambda x: f.top_k(x, 3), real(19))
case("top_k of no rows", lambda x: f.top_k(x, 3), real(PICKED, 7), picked=0)


def expert_case(name, tokens, experts, k, n):
    operands = real(T, k), real(experts, k, n), ids(T, below=experts)
    case(f"expert_matmul {name}", f.expert_matmul, *operands, segments=(tokens,))


for k, n in [(1, 1), (19, 37), (49, 65), (max(tuned("DEPTH_BLOCK")) + 1, max(tuned("COLUMN_BLOCK")) + 1)]:
    expert_case(f"by {k}x{n}", 41, 3, k, n)
expert_case("of one token", 1, 3, 19, 7)
expert_case("with one expert", 64, 1, 19, 7)
expert_case("with idle experts", 37, 67, 5, 7)
expert_case("of long runs", 2 * max(tuned("DEPTH_BLOCK")) + 99, 2, 19, 7)
case("expert_matmul of a shared row", f.expert_matmul, real(T, 19), real(5, 19, 7), ids(T, 3, below=5))
case("expert_matmul of a row for each", f.expert_matmul, real(T, 3, 19), real(5, 19, 7), ids(T, 3, below=5))
case("expert_matmul of a vector", f.expert_matmul, real(19), real(5, 19, 7), ids(below=5))
case("expert_matmul of no rows", f.expert_matmul, real(PICKED, 19), real(5, 19, 7), ids(PICKED, below=5), picked=0)
case(
    "expert_matmul of strided operands",
    lambda x, w, scores: f.expert_matmul(x[:, 2:], f.transpose(w), f.top_k(scores, 2)[1][:, 1]),
    *(real(T, 21), real(5, 7, 19), real(T, 5)),
)

# Look-ups

for width in WIDTHS:
    case(f"embedding of width {width}", f.embedding, real(5, width), ids(T, below=5))
case("embedding of many", f.embedding, real(101, 67), ids(T, below=101), segments=(1009,))
case("embedding by a grid of ids", f.embedding, real(7, 3, 5), ids(T, 3, below=7))
case("embedding by one id", f.embedding, real(7), ids(below=7))
case("embedding of strided operands", lambda w, i: f.embedding(f.transpose(w), i[:, 1]), real(5, 7), ids(T, 3, below=7))
case("embedding by computed ids", lambda w, x: f.embedding(w, f.to_int(f.where(x > 0, 1.5, 2))), real(3, 5), real(T))
for picked in [0, 1, 5]:
    case(f"picking {picked} tokens", f.embedding, real(T, 19), ids(PICKED, below=13), picked=picked)

# Norms

for width in [*WIDTHS, 263]:
    case(f"rms_norm of width {width}", lambda x, w: f.rms_norm(x, w, eps=0.01), real(T, width), real(width))
    case(
        f"layer_norm of width {width}",
        lambda *xs: f.layer_norm(*xs, eps=0.01),
        real(T, width),
        real(width),
        real(width),
    )
case("layer_norm of a vector", f.layer_norm, real(19))
case("layer_norm of many", f.layer_norm, real(T, 131), segments=(257,))
case("layer_norm of no rows", f.layer_norm, real(PICKED, 19), real(19), picked=0)
case("rms_norm of some heads", lambda x: [f.rms_norm(x[:, 1:3]), f.rms_norm(x[:, :, 1:])], real(T, 5, 19))
case("rms_norm of a broadcast", lambda x: f.rms_norm(f.broadcast_to(x, [T, 19])), real(19))
case("group_norm", lambda x, w, b: f.group_norm(x, 3, w, b), real(T, 21), real(21), real(21))

# Sequence ops

case("positions", lambda x: [f.positions(x), f.positions(x) * x], real(T), firsts=(0, 9, 2))
case("positions of a fixed length", f.positions, real(7, 3), backward=False)
for half in WIDTHS:
    case(f"rope of width {2 * half}", f.rope, real(T, 3, 2 * half), firsts=(0, 9, 2))
case("rope of some heads", lambda x: [f.rope(part, 100.0) for part in f.split(x, 2, axis=1)], real(T, 4, 10))
case("rope by frequencies", lambda x: f.rope(x, frequencies=f.tensor([1, 0.3, 0])), real(T, 2, 6), firsts=(0, 9, 2))
case("rope of many", f.rope, real(T, 5, 34), segments=(17,) * 11)
case("rope of a fixed length", f.rope, real(7, 3, 6))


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

# Dropout, the loss and the updates

for width in [1, 19, 2003]:
    case(f"dropout of width {width}", lambda x: f.dropout(x, 0.3), real(T, width))
case("dropout of a weight", lambda x: f.dropout(f.transpose(x), 0.9), real(19, 7))
for classes in [*WIDTHS, *around({2 * lanes for lanes in tuned("LANES")})[-3:], 5003]:
    case(f"cross-entropy of {classes}", f.cross_entropy, real(T, classes, scale=3), ids(T, below=classes))
case("cross-entropy of no rows", f.cross_entropy, real(PICKED, 7), ids(PICKED, below=7), picked=0)
case(
    "adding to a variable",
    lambda total, x, w, i: add_to(total, x @ w + f.sum(f.embedding(w, i), 0) + f.exp(w)),
    *(variable(5, 7), real(5, 5), real(5, 7), ids(T, 5, below=5)),
    backward=False,
)
case(
    "assigning two variables from each other",
    lambda a, b, x: assign([a, b], [f.transpose(b), a * x]),
    *(variable(19, 19), variable(19, 19), real(19)),
    backward=False,
)


def gated(x, u, first):
    def step(h, xt):
        gate, new = f.split(xt + h @ u, 2)
        h = f.sigmoid(gate) * h + f.tanh(new)
        return [h, h * 2]

    return f.scan(step, first, x)


def decaying(x, y, rate):
    def step(state, pair):
        (total, weight), (xt, yt) = state, pair
        return [[total * rate + xt * yt, f.maximum(weight * rate, yt)], [total / (1 + weight * weight), weight]]

    return f.scan(step, [f.zeros(x.shape[1:]), f.ones(x.shape[1:])], [x, y])


def remembering(k, v, w):
    """Its state is a matrix, large enough to be kept only once in each stretch."""

    def step(memory, pair):
        memory = memory * f.sigmoid(w) + f.reshape(pair[0], [-1, 1]) * pair[1]
        return [memory, f.tanh(pair[0] @ memory * 0.1)]

    return f.scan(step, f.zeros([k.shape[1], v.shape[1]]), [k, v])


for length in [1, 7]:
    case(f"scan of {length} with a matmul", gated, real(length, 38), real(19, 38, scale=0.3), real(19))
    case(f"elementwise scan of {length}", decaying, real(length, 3, 47), real(length, 3, 47), real(47, scale=0.4))
case("elementwise scan of many turns", decaying, real(600, 2), real(600, 2), real(2, scale=0.2))
case("scan with a large state", remembering, real(11, 48), real(11, 47), real(47))


def adamw_case(name, shape, norm, decay=True):
    case(
        f"AdamW {name}",
        lambda *operands: AdamW(0.9, 0.95, clip=1.0, lr=2.0, decay=decay).node(*operands),
        *(variable(*shape), variable(*shape), variable(*shape), positive(*shape, kind=Variable)),
        *(given([0.1, 0.3, 0.19, 0.0975]), given(norm)),
        backward=False,
    )


for shape in [(), *((width,) for width in WIDTHS), (131, 127)]:
    adamw_case(f"of shape {shape}", shape, norm=3.0)
adamw_case("with no clipping or decay", (37,), norm=0.5, decay=False)
adamw_case("with an infinite norm", (37,), norm=np.inf)
adamw_case("with a norm that is no number", (37,), norm=np.nan)


# Its codes round, so they need not agree exactly; tests/backends/test_packed_adamw.py compares those that change.
case(
    "AdamW in 8 bits, with an infinite norm",
    lambda *operands: QuantizedAdamW(0.9, 0.95, clip=1.0, lr=2.0, decay=True).node(*operands),
    *(variable(300), variable(300), replace(ids(2, 128, below=2**16), kind=Variable), positive(2, 2, kind=Variable)),
    *(given([0.1, 0.3, 0.19, 0.0975, 2]), given(np.inf)),
    backward=False,
)
