"""The families on `scan`, beside PyTorch's and transformers' own layers with the same weights."""

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.recurrent import Gated, planning
from tests.engine.samples import (
    CONTEXT,
    HIDDEN,
    LAYERS,
    VOCAB,
    built_in,
    engine_of,
    loss_and_gradients,
    next_logits,
    random_batch,
    values_of,
)
from tests.models.roster import started
from tests.models.torch_gpt import norm
from uzaleat.backends.cpu import CpuBackend
from uzaleat.graph.loops.kernels import MapLoop, Repeat
from uzaleat.plugins.sizes import Sizes

ROWS = 3


class Residual(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, HIDDEN)
        self.layers = nn.ModuleList(layer(HIDDEN, HIDDEN, batch_first=True) for _ in range(LAYERS))
        self.head = nn.Linear(HIDDEN, VOCAB, bias=False)
        for each in self.layers:
            nn.init.zeros_(each.bias_hh_l0)

    def forward(self, tokens):
        x = norm(self.embed(tokens))
        for layer in self.layers:
            x = x + layer(norm(x))[0]
        return self.head(norm(x))

    def as_ours(self, pick):
        """`pick` of each weight, under our name and in our layout."""
        views = {"embed": pick(self.embed.weight), "head": pick(self.head.weight).T}
        for index, layer in enumerate(self.layers):
            views[f"layers.{index}.weight_ih"] = pick(layer.weight_ih_l0).T
            views[f"layers.{index}.weight_hh"] = pick(layer.weight_hh_l0).T
            views[f"layers.{index}.bias"] = pick(layer.bias_ih_l0)
        return views


class Rwkv(nn.Module):
    def __init__(self):
        from transformers import RwkvConfig, RwkvForCausalLM  # slow to import

        super().__init__()
        sizes = {"vocab_size": VOCAB, "context_length": CONTEXT, "hidden_size": HIDDEN, "num_hidden_layers": LAYERS}
        self.model = RwkvForCausalLM(RwkvConfig(**sizes, rescale_every=0, use_cache=False))

    def forward(self, tokens):
        return self.model(tokens).logits

    def as_ours(self, pick):
        return {name: pick(weight).squeeze() for name, weight in self.model.named_parameters()}


ORACLES = {"rnn": lambda: Residual(nn.RNN), "lstm": lambda: Residual(nn.LSTM), "rwkv4": Rwkv}


def oracle_of(name, engine):
    oracle, ours = ORACLES[name](), values_of(engine.weights())
    theirs = oracle.as_ours(torch.Tensor.detach)
    assert theirs.keys() == ours.keys()
    for key, weight in theirs.items():
        weight.copy_(torch.tensor(ours[key]))
    return oracle


def assert_logits_match(name, engine):
    tokens = random_batch([CONTEXT]).inputs
    decoded = [next_logits(engine, tokens[i : i + 1], i) for i in range(CONTEXT)]
    expected = oracle_of(name, engine)(torch.tensor(tokens).long()[None])[0].detach()
    np.testing.assert_allclose(decoded, expected, rtol=0, atol=1e-4, equal_nan=False)


def assert_gradients_match(name, engine):
    oracle, batch = oracle_of(name, engine), random_batch([CONTEXT] * ROWS, unscored=0.3)
    logits = oracle(torch.tensor(batch.inputs).long().view(ROWS, CONTEXT)).flatten(0, 1)
    loss = nn.functional.cross_entropy(logits, torch.tensor(batch.targets).long(), ignore_index=-1)
    loss.backward()
    ours = loss_and_gradients(engine, batch)
    for key, expected in {"loss": loss.detach(), **oracle.as_ours(lambda weight: weight.grad)}.items():
        bound = 1e-4 * expected.abs().max().item()
        np.testing.assert_allclose(ours[key], expected, rtol=0, atol=bound, equal_nan=False, err_msg=key)


@pytest.mark.parametrize("name", ORACLES)
def test_logits(backend, name):
    assert_logits_match(name, built_in(name, backend))


@pytest.mark.parametrize("name", ORACLES)
def test_gradients(backend, name):
    assert_gradients_match(name, built_in(name, backend))


@pytest.mark.full
def test_rwkv4_takes_keys_whose_exponentials_overflow(backend):
    engine = built_in("rwkv4", backend)
    keys = engine.weights()["weights.rwkv.blocks.1.attention.key.weight"]
    keys.write(100 * keys.read())  # keys of up to 300, where fp32 ends at exp(88)
    assert_logits_match("rwkv4", engine)
    assert_gradients_match("rwkv4", engine)


def test_rwkv4_runs_each_loop_as_one_kernel_forward_and_one_backward():
    ops = [instruction.op for instruction in built_in("rwkv4", CpuBackend(1)).accumulator.program.plan.instructions]
    assert [op.reverse for op in ops if isinstance(op, MapLoop)] == [False] * LAYERS + [True] * LAYERS
    assert not any(isinstance(op, Repeat) for op in ops)


def test_the_benchmarks_peer_computes_what_the_gated_example_does():
    model = started("gutr/gated.gutr", Sizes(HIDDEN, LAYERS, VOCAB, CONTEXT))
    engine, peer = engine_of(model.plugin.forward, CpuBackend(1)), Gated(VOCAB, HIDDEN, LAYERS)
    peer.load_state_dict({name: torch.tensor(values) for name, values in values_of(engine.weights()).items()})
    tokens = random_batch([CONTEXT]).inputs
    expected = peer(torch.tensor(tokens).long()[None])[0, -1].detach()
    np.testing.assert_allclose(next_logits(engine, tokens), expected, rtol=0, atol=1e-4, equal_nan=False)


def test_the_graph_does_not_grow_with_the_context():
    assert planning(VOCAB, 64).nodes == planning(VOCAB, 4096).nodes
