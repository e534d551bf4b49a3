"""The built-in models beside independent ones in PyTorch, from the same weights."""

from functools import partial

import pytest
import torch

from benchmarks.torch_gpt2 import GPT2, train_step
from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import CONTEXT, HEADS, HIDDEN, VOCAB, built_in, next_logits, random_batch, values_of
from tests.models.torch_gpt import GPT
from uzaleat.engine import OptimizerSettings
from uzaleat.optimizers import AdamW

RATE, ROWS = 0.006, 3
PEERS = {"gpt2": partial(GPT2, VOCAB, CONTEXT, HIDDEN), "gpt": partial(GPT, VOCAB, HIDDEN)}
MODELS = [("gpt2", 2), ("gpt", 2), ("gpt", 3)]
OWN_OPTIONS = {  # of `gpt`, by the last part of a weight's name
    "embed": {"lr": 0.2, "weight_decay": 0},
    "values": {"lr": 0.1},
    "blend": {"lr": 0.012},
    "key_blend": {"lr": 0.012},
    "head": {"lr": 0.01},
}


def peer_of(name, layers, engine):
    peer, state = PEERS[name](layers, HEADS), {}
    for key, values in values_of(engine.weights()).items():
        key = key if name == "gpt2" else f"{key}.weight"
        is_linear = isinstance(peer.get_submodule(key.rpartition(".")[0]), torch.nn.Linear)
        state[key] = torch.tensor(values.T if is_linear else values)
    peer.load_state_dict(state)
    return peer


def rows(ids):
    return torch.tensor(ids).long().view(-1, CONTEXT)


@pytest.mark.parametrize(("name", "layers"), MODELS)
def test_ten_training_steps(backend, name, layers):
    engine = built_in(name, backend, layers=layers)
    engine.optimizer_settings = OptimizerSettings(AdamW(beta1=0.8, beta2=0.95), weight_decay=0.5, clip=1.0)
    peer = peer_of(name, layers, engine)
    groups = [
        {"params": [weight], "weight_decay": 0.5 * (weight.ndim > 1)} | OWN_OPTIONS.get(key.split(".")[-2], {})
        for key, weight in peer.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, lr=RATE, betas=(0.8, 0.95))

    batches = [random_batch([CONTEXT] * ROWS, seed=step % 3, unscored=0.3 * (step % 3)) for step in range(10)]
    ours = [engine.train_step(batch, RATE) for batch in batches]
    theirs = [train_step(peer, optimizer, rows(batch.inputs), rows(batch.targets)) for batch in batches]
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert ours[-1] < ours[0] - 0.3


@pytest.mark.parametrize(("name", "layers"), MODELS)
def test_decoded_logits(backend, name, layers):
    engine, tokens = built_in(name, backend, layers=layers), random_batch([CONTEXT]).inputs
    decoded = [next_logits(engine, tokens[i : i + 1], i) for i in range(CONTEXT)]
    assert_same_to_rounding(decoded, peer_of(name, layers, engine)(rows(tokens))[0].detach().numpy())
