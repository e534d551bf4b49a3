"""What the last stage of planning folds or pads, and what it must leave alone."""

import pytest

from tests.engine.samples import VOCAB, built_in
from tests.graph.cases import Case, f, real, variable
from tests.graph.jobs import largest_error
from uzaleat.backends.vulkan.folding import FoldedNormalizeGrad
from uzaleat.backends.vulkan.kernels.matmul import factor
from uzaleat.graph import TOKENS
from uzaleat.graph.ops.loss import CrossEntropyGrad
from uzaleat.graph.ops.matmul import Matmul
from uzaleat.graph.ops.norms import Normalize, NormalizeGrad


def layer(function, width=12, depth=8, tokens=13):
    """A function of a product, a bias and a residual."""
    operands = real(TOKENS, depth), variable(depth, width), variable(width), real(TOKENS, width)
    return Case(lambda x, w, bias, rest: function(f.matmul(x, w), bias, rest), operands, (tokens,))


def norm(function, width=12):
    return Case(function, (real(TOKENS, width), variable(width), variable(width)))


def addends(instructions):
    return len(next(one for one in instructions if isinstance(one.op, Matmul)).inputs) - 2


def weights(instructions):
    return len(next(one for one in instructions if isinstance(one.op, Normalize)).inputs) - 1


def operands_in_gradient(instructions):
    return len(next(one for one in instructions if isinstance(one.op, NormalizeGrad)).inputs) - 3


def summed(y, bias, rest):
    return rest + (y + bias)


FOLDS = {
    "a bias": (layer(lambda y, bias, rest: y + bias), addends, 1),
    "a bias and a residual": (layer(summed), addends, 2),
    "of an odd width": (layer(summed, width=13), addends, 2),
    "of few rows": (layer(summed, tokens=2), addends, 2),
    "of a depth that is cut into parts": (layer(summed, depth=1024), addends, 2),
    "a product that is needed too": (layer(lambda y, bias, rest: [y, y + bias]), addends, 0),
    "a product that is added twice": (layer(lambda y, bias, rest: y + y), addends, 0),
    "a difference": (layer(lambda y, bias, rest: rest - y), addends, 0),
    "a gain": (norm(lambda x, gain, bias: f.rms_norm(x, gain)), weights, 1),
    "a gain and a bias": (norm(f.layer_norm), weights, 2),
    "those of an odd width": (norm(f.layer_norm, width=13), weights, 2),
    "a gain for each token": (norm(lambda x, gain, bias: f.rms_norm(x) * x), weights, 0),
    "a gain and a residual, backwards": (norm(lambda x, *rest: x + f.layer_norm(x, *rest)), operands_in_gradient, 2),
}


@pytest.mark.parametrize("name", FOLDS)
def test_what_is_folded(vulkan, name):
    case, count, expected = FOLDS[name]
    assert count(case.job().plan(vulkan.limits).instructions) == expected


@pytest.mark.full
@pytest.mark.parametrize("name", FOLDS)
def test_folding_changes_no_result(vulkan, name):
    job = FOLDS[name][0].job()
    assert largest_error(job.run(vulkan), job.interpret()) < 1e-5


@pytest.mark.full
def test_a_whole_model_has_its_norms_folded_and_its_odd_logits_padded(vulkan):
    instructions = built_in("gpt2", vulkan).accumulator.program.plan.instructions
    assert {type(one.op) for one in instructions if isinstance(one.op, NormalizeGrad)} == {FoldedNormalizeGrad}
    (grad,) = {one.outputs[0] for one in instructions if isinstance(one.op, CrossEntropyGrad)}
    assert VOCAB % 4 and factor(grad, False).in_quads
