"""Recurrences that start from a learned state, beside PyTorch's loops over the tokens."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import CONTEXT, VOCAB, loss_and_gradients, module_of, random_batch, values_of
from tests.graph.cases import f
from uzaleat.backends.cpu import CpuBackend
from uzaleat.engine import Adapter, Additions, Continuation, Engine
from uzaleat.errors import UzaleatError
from uzaleat.graph import ForwardResult

BATCH = random_batch([CONTEXT, 1, 19, 2], unscored=0.2)
K, D, HEADS = 5, 7, 4
# The heads and the width of each operand, in the order of the op's arguments.
LAYERS = {
    "wkv7": dict.fromkeys(["r", "log_w", "k", "v", "kappa", "a"], (HEADS, K)),
    "plain": {"q": (HEADS, K), "k": (HEADS, K), "v": (HEADS, D)},
    "mamba-2": {"q": (1, K), "k": (1, K), "v": (HEADS, D), "log_decay": (HEADS, 1)},
    "delta net": {"q": (2, K), "k": (2, K), "v": (HEADS, D), "beta": (HEADS, 1)},
    "gated delta net": {"q": (HEADS, K), "k": (1, K), "v": (2, D), "log_decay": (2, K), "beta": (HEADS, 1)},
}


def in_range(name, x, sigmoid):
    if name in ("log_w", "log_decay"):
        return -0.2 * sigmoid(x)
    return sigmoid(x) if name in ("a", "beta") else (sigmoid(x) - 0.5) * 0.8


def two_layers(kind):
    """The first layer's state gets its gradient through every operand of the second."""

    def forward(tokens):
        x = f.embedding(f.param("embed", [VOCAB, 12]), tokens)
        for layer in range(2):
            operands = {}
            for name, (heads, width) in LAYERS[kind].items():
                y = f.reshape(x @ f.param(f"{layer}.{name}", [12, heads * width]), [-1, heads, width])
                operands[name] = in_range(name, y, f.sigmoid)
            y = (f.wkv7 if kind == "wkv7" else f.linear_attention)(**operands)
            x = x + f.reshape(y, [-1, HEADS * y.shape[2]]) @ f.param(f"{layer}.out", [HEADS * y.shape[2], 12])
        return ForwardResult(x @ f.param("head", [12, VOCAB]))

    return forward


def wkv7_step(state, r, log_w, k, v, kappa, a):
    removed = (kappa * a).mT @ (kappa @ state)
    state = log_w.exp().mT * state - removed + k.mT @ v
    return state, r @ state


def linear_step(state, q, k, v, log_decay=None, beta=None):
    state = state if log_decay is None else log_decay.exp().mT * state
    state = state + k.mT @ (v if beta is None else beta * (v - k @ state))
    return state, q @ state


def oracle(kind, weights, tokens):
    x = weights["embed"][tokens]
    for layer in range(2):
        operands = {}
        for name, (heads, width) in LAYERS[kind].items():
            y = in_range(name, (x @ weights[f"{layer}.{name}"]).view(-1, heads, 1, width), torch.sigmoid)
            operands[name] = y.repeat_interleave(HEADS // heads, 1)
        state, ys = weights[f"state:{layer}"], []
        for token in range(len(x)):
            step = wkv7_step if kind == "wkv7" else linear_step
            state, y = step(state, **{name: one[token] for name, one in operands.items()})
            ys.append(y.flatten())
        x = x + torch.stack(ys) @ weights[f"{layer}.out"]
    return x @ weights["head"]


def randomised(forward, backend, **additions):
    engine, rng = Engine(forward, VOCAB, CONTEXT, backend, additions=Additions(**additions)), np.random.default_rng(0)
    for weight in engine.trace.weights:
        engine.set_weight(weight, rng.normal(0, 0.5, weight.shape))
    return engine


@pytest.mark.parametrize("first_state", ["learning", "learned"])
@pytest.mark.parametrize("kind", LAYERS)
def test_losses_gradients_and_decoding(backend, kind, first_state):
    engine = randomised(two_layers(kind), backend, first_state=first_state)
    weights = {name: torch.tensor(x).double().requires_grad_() for name, x in values_of(engine.weights()).items()}
    texts = np.split(BATCH.inputs, BATCH.bounds[1:-1])
    logits = torch.cat([oracle(kind, weights, text) for text in texts])
    losses = functional.cross_entropy(logits, torch.tensor(BATCH.targets).long(), ignore_index=-1, reduction="none")
    losses = losses[BATCH.targets >= 0]
    losses.mean().backward()

    found = loss_and_gradients(engine, BATCH)
    assert_same_to_rounding(found.pop("loss"), losses.mean().item())
    assert found.keys() == {name for name in weights if name.startswith("state:") == (first_state == "learning")}
    for name, gradient in found.items():
        np.testing.assert_allclose(gradient, weights[name].grad, rtol=0, atol=1e-4 * weights[name].grad.abs().max())
    if first_state == "learning":
        assert_same_to_rounding(engine.scorer.losses(BATCH), losses.detach().numpy())
        slots, expected = engine.decoder_with(2), logits.detach().numpy()
        first = slots.logits([Continuation(1, 0, texts[0][:20]), Continuation(0, 0, texts[2][:3])])
        then = slots.logits([Continuation(0, 0, texts[1]), Continuation(1, 20, texts[0][20:21])])
        assert_same_to_rounding([*first, *then], expected[[19, CONTEXT + 3, CONTEXT, 20]])


def test_a_state_starts_as_the_model_was_and_its_gradient_is_the_same_on_any_threads():
    forward = module_of("rwkv7").forward
    plain, tuned = randomised(forward, CpuBackend(1)), randomised(forward, CpuBackend(1), first_state="learning")
    found = loss_and_gradients(tuned, BATCH)
    np.testing.assert_equal(
        loss_and_gradients(randomised(forward, CpuBackend(3), first_state="learning"), BATCH), found
    )
    for weight in tuned.trace.learning_weights:
        tuned.set_weight(weight, weight.first_values(0, None))
    assert_same_to_rounding(tuned.scorer.losses(BATCH), plain.scorer.losses(BATCH))


def test_a_decay_of_minus_infinity_wipes_the_first_state(backend):
    def forward(tokens):
        x = f.reshape(f.embedding(f.param("embed", [VOCAB, VOCAB]), tokens), [-1, 1, VOCAB])
        log_decay = f.where(f.reshape(f.positions(tokens), [-1, 1]) == 2, -np.inf, -0.1)
        return ForwardResult(f.reshape(f.linear_attention(x, x, x, log_decay), [-1, VOCAB]))

    batch, engines = random_batch([9]), [randomised(forward, backend, first_state=x) for x in ("zero", "learning")]
    plain, tuned = (engine.scorer.losses(batch) for engine in engines)
    assert abs(plain - tuned)[:2].min() > 0.01
    assert_same_to_rounding(tuned[2:], plain[2:])


def test_lora_learns_beside_a_learned_state_and_never_adapts_it():
    engine = randomised(two_layers("wkv7"), CpuBackend(1), adapter=Adapter(2), first_state="learned")
    assert {weight.name.partition(":")[2] for weight in engine.trace.learning_weights} == {"left", "right"}
    assert [weight.name for weight in engine.trace.weights if "state" in weight.name] == ["state:0", "state:1"]


def test_a_model_with_no_such_layer_is_refused():
    def summing(tokens):
        return ForwardResult(f.cumsum(f.shift(f.embedding(f.param("embed", [VOCAB, VOCAB]), tokens)), 0))

    for forward in (summing, module_of("gpt").forward, module_of("lstm").forward):
        with pytest.raises(UzaleatError, match="this model has neither; use --lora"):
            randomised(forward, CpuBackend(1), first_state="learning")
