"""Attention's options against a plain loop in PyTorch, and what it refuses."""

import math
import re

import pytest
import torch

from tests.graph.cases import f
from tests.graph.cases.attention import EVERY_OPTION, attention_of
from tests.graph.test_definitions import POSITION, SEGMENTS, assert_defined_by
from uzaleat.graph import TOKENS, GraphError

OPTIONS = {
    "a cap": {"softcap": 0.8},
    "a cap of 0": {"softcap": 0},
    "slopes": {"learned": ["slopes"]},
    "sinks": {"learned": ["sinks"]},
    "wide values": {"value_width": 9},
    "all": EVERY_OPTION | {"value_width": 3},
}


def looped(q, k, v, causal, window, softcap, slopes=None, sinks=None):
    tokens, heads, width = q.shape
    out = torch.zeros(tokens, heads, v.shape[2], dtype=q.dtype)
    for i in range(tokens):
        segment = [j for j in range(tokens) if j - POSITION[j] == i - POSITION[i]]
        seen = [j for j in segment if (j <= i or not causal) and abs(i - j) < (window or math.inf)]
        for head in range(heads):
            shared, scores = head * k.shape[1] // heads, []
            for j in seen:
                score = q[i, head] @ k[j, shared] / math.sqrt(width)
                if softcap:
                    score = softcap * torch.tanh(score / softcap)
                scores.append(score if slopes is None else score - slopes[head] * abs(i - j))
            weights = torch.stack(scores if sinks is None else [*scores, sinks[head]]).softmax(0)
            out[i, head] = weights[: len(seen)] @ v[seen, shared]
    return out


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("causal", "window"), [(True, 0), (True, 3), (False, 0), (False, 3)])
def test_it_is_the_plain_loop(name, causal, window):
    options = OPTIONS[name]

    def definition(q, k, v, *rest):
        by_head = dict(zip(options.get("learned", ()), rest, strict=True))
        return looped(q, k, v, causal, window, options.get("softcap"), **by_head)

    assert_defined_by(definition, attention_of(SEGMENTS, heads=4, causal=causal, window=window, **options))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": f.ones([TOKENS, 2, 5])}, "got q [tokens, 4, 6], k [tokens, 2, 5] and v [tokens, 2, 3]"),
        ({"v": f.ones([TOKENS, 4, 3])}, "v [tokens, key heads, any]"),
        ({"v": f.ones([TOKENS, 2])}, "v [tokens, key heads, any]"),
        ({"v": f.ones([TOKENS, 2, 1025])}, "a head can be 1024 wide"),
        *(({"softcap": cap}, f"or 0 for none; got {cap}") for cap in (-1, 1e-40, math.inf, math.nan)),
        ({"softcap": f.ones([])}, "`softcap` must be a number"),
        ({"slopes": 0.5}, "`slopes` must be a tensor"),
        ({"slopes": f.ones([2])}, "slopes must be [4], one for each head of q; got [2]"),
        ({"sinks": f.ones([TOKENS, 4])}, "sinks must be [4], one for each head of q; got [tokens, 4]"),
        ({"sinks": f.to_int(f.ones([4]))}, "attention needs real numbers"),
    ],
)
def test_what_it_refuses(changes, message):
    qkv = {"q": f.ones([TOKENS, 4, 6]), "k": f.ones([TOKENS, 2, 6]), "v": f.ones([TOKENS, 2, 3])}
    with pytest.raises(GraphError, match=re.escape(message)):
        f.attention(**qkv | changes)
