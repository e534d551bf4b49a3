"""The ops that treat each token alone, loops and updates."""

from dataclasses import replace
from itertools import cycle

import numpy as np

from tests.graph.cases.table import WIDTHS, Operand, around, case, f, given, ids, positive, real, tuned, variable, whole
from uzaleat.engine.head import PICKED
from uzaleat.graph import TOKENS as T
from uzaleat.graph.formats import BLOCK
from uzaleat.graph.ops.elementwise import elementwise
from uzaleat.graph.ops.indexing import AddToColumns
from uzaleat.graph.ops.leaves import Constant, Variable
from uzaleat.graph.ops.quantized import QuantizedLayout, quantized_embedding, quantized_matmul
from uzaleat.graph.ops.quantized_adamw import QuantizedAdamW
from uzaleat.graph.ops.updates import AdamW, add_to, assign
from uzaleat.graph.quantization import padded

# Elementwise

for name in ["square", "exp", "sin", "cos", "tanh", "sigmoid", "gelu", "abs", "floor", "relu", "silu", "softplus"]:
    case(name, getattr(f, name), real(T, 37, scale=3))
for name in ["normal_cdf", "gelu_exact", "round", "sign"]:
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
case("round at ties", lambda x: [f.round(x / 2), f.round(x * 2.0**22 + 0.5), f.sign(x)], whole(T, 37), smooth=False)
case("xor", lambda i, j: f.xor(i - 2**22, j), ids(T, 19, below=2**23), ids(19, below=2**23), backward=False)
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

for axis in [0, 1, -1, None]:
    case(f"logsumexp along {axis}", lambda x, axis=axis: f.logsumexp(x, axis), real(T, 7, 19, scale=50))
case("argmax", lambda x: [f.argmax(x), f.argmax(x, 1, True)], whole(T, 7, 19), backward=False)
for shape, axis in [((T, 1), 1), ((T, 3, 37), 2), ((T, 37, 19), 1), ((2111,), 0), ((5, 3), 0)]:
    case(f"cumsum of {shape} along {axis}", lambda x, axis=axis: f.cumsum(x, axis), real(*shape))
case("cumsum of no rows", f.cumsum, real(PICKED, 7), picked=0)

# Views and constants

case("reshape", lambda x: [f.reshape(x, [-1, 3, -1]), f.reshape(x, [f.shape(x)[0], 5, 3])], real(T, 15))
case("reshape of a transpose", lambda x: f.reshape(f.transpose(x), [-1, 15]), real(T, 3, 5))
case("reshape of a slice", lambda x: f.reshape(x[:, 1:7], [-1, 2, 3]), real(T, 9))
case("broadcast_to", lambda x: [f.broadcast_to(x, [T, 3, 5]), f.broadcast_to(x, [2, 3, 1])], real(3, 1))
case("transpose", lambda x: f.transpose(x, 0, 2), real(3, 5, 7))
case("split", lambda x: [*f.split(x, 3), *f.split(x, [2, 3], axis=1)], real(T, 5, 9))
case("overlapping slices", lambda x: [x[:, 1:5], x[:, 3:], x[:, -1], x[:, 1:5, 2], x[:, :, :-1]], real(T, 7, 3))
case("slices with steps", lambda x: [x[..., ::2], x[:, 1::3, None, 1:6:4], x[..., 5::9]], real(T, 8, 7))
case("concat", lambda a, b: [f.concat([a, b, a]), f.concat([f.exp(a), f.sin(b)])], real(T, 3, 5), real(T, 3, 1))
case("concat of concats", lambda a, b: f.concat([f.concat([a * 2, b], 0), f.concat([b, a], 0)]), real(3, 5), real(2, 5))
case("concat of whole and real", lambda i, x: [f.concat([i, x]), f.concat([i, i])], ids(T, 2, below=9), real(T, 3))
case("add to columns", lambda x, a: AddToColumns((6, 0, 3))(f.exp(x), a), real(T, 7), real(T, 3))
case(
    "add to columns of what is used again",
    lambda x, a: [AddToColumns((1, 1))(y := f.sin(x), a), y * 2, f.concat([a, AddToColumns((4, 0))(x * 3, a)])],
    real(T, 3, 5),
    real(T, 3, 2),
)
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

for m, k, n in [(1, 1, 1), (4, 4, 48), (7, 19, 5), (2, max(tuned("DEPTH_BLOCK")) + 1, max(tuned("COLUMN_BLOCK")) + 3)]:
    case(f"products within tokens, {m}x{k}x{n}", f.matmul, real(T, 2, m, k), real(T, 2, k, n))
case("products within tokens, transposed", lambda a, b: [a.mT @ b, b @ a.mT, a.mT @ b.mT], real(T, 5, 5), real(T, 5, 5))
case("products within tokens, of slices", lambda x: x[:, :2] @ x[:, 2:].mT, real(T, 5, 8))
case("products within no tokens", f.matmul, real(PICKED, 3, 5), real(PICKED, 5, 2), picked=0)
case("products by each head's matrix", f.matmul, real(T, 3, 2, 19), real(3, 19, 7))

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
    (15, 67, 21),
    (23, 2 * max(tuned("DEPTH_BLOCK")) + 5, 41),
    (17, 23, 2 * max(tuned("DEPTH_BLOCK")) + 5),
    (2 * max(tuned("ROUNDED_SHARE")) + 7, 132, 260),
    (max(tuned("ROUNDED_BYTES")) // 4096 + 3, 4093, 70),
    (8 * max(tuned("ROUNDED_PART")) + 1, 5, 3),  # in one part, their totals would outgrow the scratch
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

# The loss and the updates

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


def mixing(x):
    def step(state, xt):
        state = f.tanh(f.cumsum(state @ xt, 1))
        return [state, state]

    return f.scan(step, f.ones(x.shape[1:]), x)


case("scan with products and sums within its state", mixing, real(7, 2, 3, 3, scale=0.3))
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
