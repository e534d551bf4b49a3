"""What the public functions make of their arguments, and what they say of bad ones."""

import math
import re

import numpy as np
import pytest

from tests.graph.cases import f
from uzaleat.graph import TOKENS, GraphError

x, heads, w = f.ones([TOKENS, 6]), f.ones([TOKENS, 4, 6]), f.ones([5, 3])
ids = f.to_int(x)

FAULTS = [
    (lambda: f.exp("one"), "exp: `x` must be a tensor or a number, not 'one'"),
    (lambda: f.sum(3), "sum: `x` must be a tensor, not 3"),
    (lambda: f.sum(x, axis=1.0), "`axis` must be a whole number, not 1.0"),
    (lambda: f.sum(x, axis=True), "`axis` must be a whole number, not True"),
    (lambda: f.sum(x, keepdims=1), "`keepdims` must be true or false"),
    (lambda: f.sum(x, 2), "shape [tokens, 6] has no axis 2"),
    (lambda: f.concat([x, None]), "each item is a tensor, not [tensor(float32 [tokens, 6]), nil]"),
    (lambda: x + w, "shapes [tokens, 6] and [5, 3] do not broadcast"),
    (lambda: x + f.ones([2, 1, 6]), "only the first axis can be the tokens"),
    (lambda: bool(x), "cannot branch on a tensor"),
    (lambda: f.log(0), "log(0) is not a finite number"),
    (lambda: f.top_k(x, 7), "k must be from 1 to the 6 of [tokens, 6], not 7"),
    (lambda: f.top_k(x, 0), "k must be from 1"),
    (lambda: f.expert_matmul(x, f.ones([3, 6, 5]), x), "whole-number ids"),
    (lambda: f.expert_matmul(x, f.ones([3, 5, 6]), ids), "got [tokens, 6], [3, 5, 6] and [tokens, 6]"),
    (lambda: f.expert_matmul(heads, f.ones([3, 6, 5]), ids), "for each row of x"),
    (lambda: f.wkv7(*[heads] * 5, x), "six tensors of one shape"),
    (lambda: f.wkv7(*[f.ones([TOKENS, 1, 129])] * 6), "a head can be 128 wide"),
    (lambda: f.linear_attention(x, x, x), "takes q and k [tokens, heads, K]"),
    (lambda: f.linear_attention(heads, heads[..., 1:], heads), "got q [tokens, 4, 6], k [tokens, 4, 5], v"),
    (lambda: f.linear_attention(heads, heads, heads, f.ones([5, 4])), "log_decay [5, 4]"),
    (lambda: f.linear_attention(heads, heads, heads, beta=heads), "beta [tokens, 4, 6]"),
    (lambda: f.linear_attention(heads, heads, heads[:, 1:]), "heads must divide the most"),
    (lambda: f.linear_attention(*[f.ones([TOKENS, 1, 257])] * 3), "K can be 256"),
    (lambda: f.causal_conv(x, w), "got [tokens, 6] and [5, 3]"),
    (lambda: f.causal_conv(x, x), "w [taps, channels]"),
    (lambda: f.causal_conv(x, f.ones([129, 6])), "there can be 128 taps"),
    (lambda: f.shift(x, -4097), "shift can move by 4,096"),
    (lambda: f.pow(-1, 0.5), "is not a finite number"),
    (lambda: f.zeros([2, 0]), "every axis needs a length of 1 or more"),
    (lambda: f.zeros([1] * 7), "a tensor can have 6 axes"),
    (lambda: f.zeros([2**16, 2**15]), "elements"),
    (lambda: f.zeros([np.int64(0)]), "every axis needs a length of 1 or more"),
    (lambda: f.arange(2**24 + 1), "arange can count to"),
    (lambda: f.tensor([[1], [2, 3]]), "nested lists of equal length"),
    (lambda: f.tensor(["a"]), "expected numbers"),
    (lambda: f.param("", [2]), "must be printable and not empty"),
    (lambda: f.param("w", [2], std=1, fill=0), "give only one of std, fill and init"),
    (lambda: f.param("w", [2], std=-1), "std cannot be -1"),
    (lambda: f.param("w", [2], fill=math.inf), "fill cannot be inf"),
    (lambda: f.param("w", [2], init=f.param("v", [2])), "init must follow from constants"),
    (lambda: f.param("w", [2], init=w), "do not broadcast"),
    (lambda: f.param("w", [TOKENS]), "each item is a whole number"),
    (lambda: f.reshape(x, [-1, 4]), "sizes differ"),
    (lambda: f.reshape(x, [6]), "the first axis must stay the tokens"),
    (lambda: f.broadcast_to(w, [1, 3]), "cannot broadcast [5, 3] to [1, 3]"),
    (lambda: f.transpose(x), "cannot transpose along the tokens"),
    (lambda: f.split(x, 4), "cannot split the 6"),
    (lambda: f.split(x, 0), "split makes 1 to"),
    (lambda: f.split(x, [7, -1]), "cannot split the 6"),
    (lambda: f.concat([]), "concat joins 1 to"),
    (lambda: f.concat([x, w]), "may differ only along axis 1"),
    (lambda: f.concat([x, x], 0), "cannot concat along the tokens"),
    (lambda: x[0], "cannot index along the tokens"),
    (lambda: x[:, 6], "index 6 is outside axis 1"),
    (lambda: x[:, ::-1], "slices that run forwards"),
    (lambda: x[..., ...], "one `...`"),
    (lambda: x[None], "the first axis must stay the tokens"),
    (lambda: x.squeeze(1), "whose length is not 1"),
    (lambda: heads @ heads, "got [tokens, 4, 6] and [tokens, 4, 6]"),
    (lambda: f.ones([TOKENS, 2, 3, 4]) @ f.ones([TOKENS, 5, 4, 3]), "got [tokens, 2, 3, 4] and [tokens, 5, 4, 3]"),
    (lambda: f.ones([TOKENS, 2**15 + 1]) @ f.ones([TOKENS, 2**15 + 1]), "a matrix's side can be 32,768"),
    (lambda: f.argmax(x, 0), "cannot take argmax along the tokens"),
    (lambda: f.xor(ids, x * 0.5), "xor takes whole numbers"),
    (lambda: f.rope(heads, width=8), "not 8 of [tokens, 4, 6]"),
    (lambda: x[:, 0, 0], "3 indices are too many"),
    (lambda: x @ w, "matmul takes [..., K] and [K, N], and got [tokens, 6] and [5, 3]"),
    (lambda: ids @ f.ones([6, 2]), "matmul needs real numbers"),
    (lambda: f.embedding(w, x), "whole-number ids"),
    (lambda: f.rms_norm(f.ones([TOKENS])), "cannot normalise along the tokens"),
    (lambda: f.layer_norm(x, eps=-1), "eps cannot be -1"),
    (lambda: f.group_norm(x, 4), "does not divide into 4 groups"),
    (lambda: f.positions(f.ones([])), "got a single number"),
    (lambda: f.rope(heads[:, :, 1:]), "an even number of channels, at most a head's; not 5"),
    (lambda: f.rope(heads, base=0), "base must be above zero"),
    (lambda: f.attention(x, x, x), "attention takes q [tokens, heads, D]"),
    (lambda: f.attention(heads, heads[:, 1:], heads[:, 1:]), "must be a multiple of those of k"),
    (lambda: f.attention(heads, heads, heads, window=-1), "window cannot be -1"),
    (lambda: f.attention(*[f.ones([TOKENS, 1, 1025])] * 3), "a head can be 1024 wide"),
    (lambda: f.dropout(x, 1), "the rate must be from 0 to below 1"),
]


@pytest.mark.parametrize(("call", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_fault(call, message):
    with pytest.raises(GraphError, match=re.escape(message)):
        call()


def test_plain_numbers_give_plain_numbers():
    results = [f.maximum(2, 3), f.floor(2.5), f.pow(2, 10), f.sqrt(4), f.divide(1, 2)]
    assert [(result, type(result)) for result in results] == [(3, int), (2, int), (1024, int), (2, float), (0.5, float)]


def test_numpy_numbers_serve_as_lengths():
    assert f.reshape(x, [-1, np.int64(2), -1]).shape == (TOKENS, 2, 3)
    assert [part.shape for part in f.split(x, np.int32(2))] == [(TOKENS, 3)] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: f.exp(), "missing a required argument: 'x'"),
        (lambda: f.exp(x, x), "too many positional arguments"),
        (lambda: f.exp(x, x=x), "multiple values for argument 'x'"),
        (lambda: f.exp(x, base=2), "unexpected keyword argument 'base'"),
    ],
)
def test_a_call_that_does_not_fit_is_refused_as_python_would(call, message):
    with pytest.raises(TypeError, match=message):
        call()
