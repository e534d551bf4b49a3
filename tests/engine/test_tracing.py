"""What the engine finds in a forward pass, and what it refuses, with the place."""

import re

import numpy as np
import pytest

from tests.engine.samples import values_of
from uzaleat.backends.reference import ReferenceBackend
from uzaleat.engine import Engine
from uzaleat.errors import UzaleatError
from uzaleat.graph import FUNCTIONS, ForwardResult, GraphError
from uzaleat.gutr import parse

MODEL = """fn forward(tokens) {{
    x = embedding(param("embed", [V, 4]), tokens);
    {line}
    return matmul(x, param("head", [4, V]));
}}"""


def traced(line):
    module = parse(MODEL.format(line=line), "model.gutr").run({"V": 500}, {}, print)
    return Engine(module.forward, 500, 8, ReferenceBackend())


def initial_weights(line="", seed=0):
    engine = traced(line)
    engine.seed = seed
    engine.initialize()
    return values_of(engine.weights())


@pytest.mark.parametrize(
    ("line", "culprit", "message"),
    [
        ("x = x - mean(x, 0);", "mean", "mixes the tokens"),
        ("x = x / max(x, nil);", "max", "mixes the tokens"),
        ("x = embedding(x, tokens);", "embedding", "mixes the tokens"),
        ("h = reshape(x, [-1, 1, 4]); x = attention(h, h, h, causal = false)[:, 0];", "attention", "looks ahead"),
        ('x = x * param("embed", [4]);', "param", "'embed' has shape [4] here, and [500, 4] before"),
    ],
)
def test_refused_with_its_place(line, culprit, message):
    with pytest.raises(UzaleatError, match=re.escape(message)) as error:
        traced(line)
    assert f"model.gutr:3:{5 + line.index(culprit)}" in str(error.value)


@pytest.mark.parametrize(
    ("width", "extra", "message"),
    [(4, [], r"logits must be real numbers of shape \[tokens, 5\]"), (5, [2], "extra_loss must be one number")],
)
def test_a_result_of_the_wrong_shape_is_refused(width, extra, message):
    def forward(tokens):
        return ForwardResult(FUNCTIONS["ones"]([tokens.axis, width]), extra_loss=FUNCTIONS["ones"](extra))

    with pytest.raises(GraphError, match=message):
        Engine(forward, 5, 8, ReferenceBackend())


def test_a_weight_counts_once_and_only_if_it_is_used():
    assert traced('unused = param("unused", [9]); x += embedding(param("embed", [V, 4]), tokens);').parameters == 4000


def test_weights_start_as_declared():
    weights = initial_weights(
        'x += param("a", [4], fill = 3) + param("b", [4], init = arange(4) * 2) + param("c", [4], std = 0);'
        'x += embedding(param("d", [V, 4]) + param("d", [V, 4], std = 2), tokens);'
    )
    assert [weights[name].tolist() for name in "abc"] == [[3] * 4, [0, 2, 4, 6], [0] * 4]
    assert [weights[name].std() for name in ("embed", "d")] == pytest.approx([0.02, 2], rel=0.05)


def test_a_weights_noise_follows_from_the_seed_and_its_name():
    first = initial_weights()
    assert np.array_equal(initial_weights('x += param("new", [4]);')["head"], first["head"])
    assert not np.array_equal(first["embed"].ravel(), first["head"].ravel())
    assert not np.array_equal(initial_weights(seed=-1)["head"], first["head"])
