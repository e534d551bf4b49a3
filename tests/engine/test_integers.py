"""Comparisons of tensors, and arithmetic on ids. Python's own integers are the oracle."""

import operator
import random
from pathlib import Path

import numpy as np
import pytest

import uzaleat
from tests.backends.roster import backend_fixture
from tests.native.building import library_of
from uzaleat import ops
from uzaleat.backends.reference import ReferenceBackend
from uzaleat.engine import Engine
from uzaleat.engine.decoder import Continuation
from uzaleat.engine.trace import Trace
from uzaleat.graph import Evaluator, ForwardResult, GraphError
from uzaleat.graph.intervals import rounding_allowed

backend = backend_fixture(slow=["vulkan at the floor"])

VOCAB = 151_936
IDS = [VOCAB - 1, 0, 7, 50_256, VOCAB - 2, 536, 131_071]


def ids_of(values):
    return ops.tensor(np.array(values, np.int32))


def exact(values):
    return np.array(values, object)


def shifted(values):
    return exact([0, *values[:-1]])


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge])
def test_comparisons_give_tensors(backend, compare):
    x, values = ids_of(IDS), np.array(IDS)
    results = [compare(x, 7), compare(7, x), compare(np.int64(7), x), compare(x, ops.shift(x))]
    expected = [compare(values, 7), compare(7, values), compare(7, values), compare(values, shifted(IDS))]
    np.testing.assert_array_equal(Evaluator(backend).run(results, [], None), expected)


@pytest.mark.parametrize(
    "ask",
    [
        lambda x: bool(x == 0),
        lambda x: not x,
        lambda x: 0 < x < 5,
        lambda x: x in (0, 1),
        lambda x: 0 in x,
        lambda x: [x] == [x + 0],
        lambda x: x == IDS,
        lambda x: x != np.array(IDS),
    ],
)
def test_a_tensor_is_never_plain_true_or_false(ask):
    with pytest.raises(GraphError):
        ask(ids_of(IDS))


HASHES = {
    "bigram": lambda x, shift: (x * 31337 + shift(x)) % 1_000_003,
    "trigram": lambda x, shift: ((x * 31337 + shift(x)) * 31337 + shift(shift(x))) % 65_536,
    "a factor of 64 bits": lambda x, shift: (x * 0x9E3779B97F4A7C15 - shift(x) * 3**50) % 2**24,
    "shifted late": lambda x, shift: (shift(x * 2654435761) - x**3) % (2**24 - 3),
    "twice": lambda x, shift: (x * 999_983 % 16_777_213 * -x + 5) % 8191,
    "xor of small numbers": lambda x, shift: (x ^ shift(x) - 9) ^ 5,
    "xor of products": lambda x, shift: (x * 36313 ^ shift(x) * 27191) % 4093,
    "digits": lambda x, shift: (x - 70_000) // 49 % 10,
}


@pytest.mark.parametrize("name", HASHES)
def test_hashes_are_exact(backend, name):
    got = Evaluator(backend).read(HASHES[name](ids_of(IDS), ops.shift))
    assert got.dtype == np.int32 and got.tolist() == HASHES[name](exact(IDS), shifted).tolist()


def test_xor_under_a_remainder_is_exact_for_random_expressions():
    chance, exact_ones = random.Random(0), 0

    def grow(depth):
        if not depth:
            return ids_of(IDS), exact(IDS)
        (x, values), kind = grow(depth - 1), chance.choice("+-**^^^sw")
        if kind == "s":
            return ops.shift(x), shifted(values)
        number = chance.choice([1, -1]) * chance.randint(1, 2 ** chance.randint(1, 63))
        y, others = grow(depth - 1) if kind == "w" or chance.random() < 0.5 else (number, number)
        if kind == "w":
            return ops.where(ids_of(IDS) > 999, x, y), np.where(np.array(IDS) > 999, values, others)
        apply = {"+": operator.add, "-": operator.sub, "*": operator.mul, "^": operator.xor}[kind]
        return apply(x, y), apply(values, others)

    for _ in range(60):
        (x, xs), (y, ys), n = grow(chance.randint(1, 3)), grow(chance.randint(0, 2)), chance.randint(1, 2**24)
        try:
            hashed = (x ^ y) % n
        except GraphError as error:
            assert "can have 128 bits" in str(error)
            continue
        exact_ones += 1
        assert Evaluator(ReferenceBackend()).read(hashed).tolist() == ((xs ^ ys) % n).tolist()
    assert exact_ones > 50


def test_a_divisor_for_each_head(backend):
    sizes = [3, 1_000_003, 2**24]
    got = Evaluator(backend).read((ops.reshape(ids_of(IDS), [-1, 1]) * 2654435761 + 1) % ops.tensor(sizes))
    assert got.tolist() == [[(x * 2654435761 + 1) % n for n in sizes] for x in IDS]


def test_a_rolling_hash(backend):
    got = ops.scan(lambda state, x: [(ops.to_int(state) * 31337 + x) % 1_000_003] * 2, 0, ids_of(IDS))
    expected = [0]
    for x in IDS:
        expected.append((expected[-1] * 31337 + x) % 1_000_003)
    assert Evaluator(backend).read(got).tolist() == expected[1:]


def test_a_quotient_that_is_rounded_down_does_not_depend_on_the_devices_division(backend):
    n = np.arange(1, 4001)
    a, n = ops.tensor(n * 4001), ops.tensor(n)
    results = Evaluator(backend).run([ops.floor(a / n), ops.to_int(a / n), ops.floor((a - 1) / n) + 1], [], None)
    np.testing.assert_array_equal(results, 4001)


def test_random_expressions_are_exact_or_refused():
    chance, exact_ones = random.Random(0), 0

    def grow(depth):
        if not depth:
            return ids_of(IDS), exact(IDS)
        (x, values), kind = grow(depth - 1), chance.choice("+-*+-*%/s")
        number = chance.randint(1, 2 ** chance.randint(1, 24))
        if kind == "s":
            return ops.shift(x), shifted(values)
        y, others = grow(depth - 1) if kind in "+-*" and chance.random() < 0.5 else (number, number)
        apply = {"+": operator.add, "-": operator.sub, "*": operator.mul, "%": operator.mod, "/": operator.floordiv}
        return apply[kind](x, y), apply[kind](values, others)

    for _ in range(150):
        try:
            x, expected = grow(chance.randint(1, 4))
            x = ops.to_int(x)
        except GraphError as error:
            assert "fp32 rounds" in str(error)
            continue
        exact_ones += 1
        assert Evaluator(ReferenceBackend()).read(x).tolist() == expected.tolist()
    assert exact_ones > 50


def trace(function, vocab=VOCAB, context=1024):
    def forward(tokens):
        return ForwardResult(ops.reshape(function(tokens) * 1.0, [-1, 1]) * ops.param("w", [vocab]))

    Trace(forward, vocab, context=context)


def spelled(x, n=1009):
    return x - ops.floor(x / n) * n


ROUNDED = {
    "a remainder spelled out": lambda x: ops.to_int(spelled(x * 31337.0 + ops.shift(x * 1.0))),
    "by a reciprocal": lambda x: ops.floor(x * 31337 * (1 / 1009)),
    "a key": lambda x: x * 300 + ops.shift(x) == 77,
    "a difference": lambda x: ops.to_int((x * 31337 + 1) - x * 31337),
    "an xor": lambda x: ops.to_int(x * 31337 ^ x),
    "a quotient": lambda x: x * 31337 // 7,
    "positions": lambda x: ops.to_int(ops.positions(x) * 31337),
    "within a scan": lambda x: ops.scan(lambda state, y: [state, ops.to_int(y * 31337)], 0, x),
}


@pytest.mark.parametrize("name", ROUNDED)
def test_what_would_round_is_refused_when_traced(name):
    with pytest.raises(GraphError, match=r"can reach [\d,]+, and fp32 rounds those past 16,777,216"):
        trace(ROUNDED[name])
    trace(ROUNDED[name], vocab=256, context=256)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.relu(ops.embedding(ops.param("e", [VOCAB]), x) + (x == 0) * -1e9) > 0,
        lambda x: ops.positions(x) < 2**31 - 1,
        lambda x: ops.sin(x * 31337),
        lambda x: ops.to_int(spelled(spelled(x * 100) * 1000 + x)),
    ],
)
def test_large_numbers_whose_last_digits_do_not_count_are_taken(function):
    trace(function)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * 0.5 % 2, "takes whole numbers"),
        (lambda x: x % 0, "from 1 to 16,777,216, not 0"),
        (lambda x: x % (2**24 + 1), "from 1 to 16,777,216"),
        (lambda x: 5 // x, "from 1 to 16,777,216"),
        (lambda x: x * 1.1400714819323198e19 % 7, "lost its last digits"),
        (lambda x: x * ops.tensor([2654435761]) % 7, "fp32 rounds"),
    ],
)
def test_operands_that_division_refuses(function, cause):
    with pytest.raises(GraphError, match=cause):
        trace(function)


def test_a_number_whose_size_was_not_known_gives_no_rounded_id(backend):
    vast = ops.to_int(ops.exp(ops.tensor([20.0])))
    with pytest.raises(GraphError, match="outside its table"):
        Evaluator(backend).read(ops.embedding(ops.arange(7), vast % 7))


def test_decoding_hashes_with_the_token_before(backend):
    def forward(tokens):
        hashed = ops.reshape(HASHES["trigram"](tokens, ops.shift), [-1, 1])
        return ForwardResult(hashed + ops.param("zeros", [VOCAB], fill=0))

    decoder = Engine(forward, VOCAB, 8, backend).decoder
    got = [decoder.logits([Continuation(0, place, np.array([x], np.int32))])[0, 0] for place, x in enumerate(IDS)]
    assert got == HASHES["trigram"](exact(IDS), shifted).tolist()


PYTHON = """
from uzaleat import ops

def model_init(vocab_size):
    global V
    V = vocab_size

def model_forward(tokens):
    hashed = (tokens * 6364136223846793005 ^ ops.shift(tokens) * 31337) % V
    bias = ops.param("bias", [V], fill=0, lr=1e-30)
    return (ops.reshape(hashed, [-1, 1]) == ops.arange(V)) + ops.reshape(tokens == 7, [-1, 1]) + bias
"""
GUTR = """
fn forward(tokens) {
    hashed = xor(tokens * 6364136223846793005, shift(tokens) * 31337) % V;
    bias = param("bias", [V], fill = 0, lr = 1e-30);
    return (reshape(hashed, [-1, 1]) == arange(V)) + reshape(tokens == 7, [-1, 1]) + bias;
}
"""


@pytest.mark.parametrize("language", ["py", "gutr", pytest.param("cpp", marks=pytest.mark.full)])
def test_each_language_gives_the_same_hash(train, language):
    source = {"model_so": library_of("hashed.cpp")} if language == "cpp" else {"plugin": Path(f"hashed.{language}")}
    Path("hashed.py").write_text(PYTHON)
    Path("hashed.gutr").write_text(GUTR)
    train(steps=1, **source)
    ids = [299, 7, 0, 123]
    with uzaleat.load(**{} if language == "gutr" else source) as model:
        logits = model.logits(ids)
    hashes = (exact(ids) * 6364136223846793005 ^ shifted(ids) * 31337) % logits.shape[1]
    expected = np.eye(logits.shape[1])[hashes.astype(int)] + np.equal(ids, 7)[:, None]
    np.testing.assert_allclose(logits, expected, atol=1e-6)


def test_a_stored_model_whose_ids_round_still_opens(train):
    Path("rounded.gutr").write_text("""
        fn forward(tokens) {
            key = tokens * 1000003.0;
            return embedding(param("table", [8, V]), to_int(key - floor(key / 8) * 8));
        }
    """)
    with pytest.raises(uzaleat.UzaleatError, match="fp32 rounds"):
        train(plugin="rounded.gutr")
    with rounding_allowed():
        train(plugin="rounded.gutr")
    with uzaleat.load() as model:
        assert model.logits([299]).any()
