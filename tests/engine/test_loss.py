"""The loss and its gradients, for every way that a forward pass can end, against PyTorch."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import VOCAB, built_in, engine_of, loss_and_gradients, random_batch, values_of
from tests.graph.cases import f
from uzaleat.backends.cpu import CpuBackend
from uzaleat.batch import UNSCORED, Batch
from uzaleat.engine import feeding
from uzaleat.graph import ForwardResult

WIDTH = 7


def hidden(f, tokens):
    return f.tanh(f.embedding(f.param("embed", [VOCAB, WIDTH]), tokens) * 3)


def plain(f, tokens):
    return hidden(f, tokens) @ f.param("head", [WIDTH, VOCAB])


def tied(f, tokens):
    return hidden(f, tokens) @ f.transpose(f.param("embed", [VOCAB, WIDTH]))


def capped(f, tokens):
    return f.tanh(plain(f, tokens) + f.param("bias", [VOCAB])) * f.exp(f.param("cap", []))


def gated(f, tokens):
    return f.log_softmax(plain(f, tokens)) * f.sigmoid(hidden(f, tokens)[:, :1]) + tied(f, tokens)


def joined(f, tokens):
    x, head = hidden(f, tokens), f.param("head", [WIDTH, VOCAB])
    return f.concat([x @ head[:, 20:], f.tanh(x) @ head[:, :20]], -1)


def halved(f, tokens):
    x, head = hidden(f, tokens), f.param("head", [WIDTH, VOCAB])
    return x[:, :3] @ head[:3] + f.tanh(x[:, 3:] @ head[3:])


def bigram(f, tokens):
    return f.embedding(f.param("table", [VOCAB, VOCAB]), tokens)


def unigram(f, tokens):
    return f.broadcast_to(f.param("bias", [VOCAB]), [tokens.shape[0], VOCAB])


def torch_functions(weights):
    return SimpleNamespace(
        **{name: getattr(torch, name) for name in ("tanh", "exp", "sigmoid", "concat", "broadcast_to")},
        param=lambda name, shape: weights[name],
        embedding=lambda table, ids: table[ids],
        transpose=torch.t,
        log_softmax=lambda x: x.log_softmax(-1),
    )


def by_torch(model, engine, batch, extra=lambda f, tokens: 0):
    """The loss of each scored target; and the mean loss, with the gradients of that plus `extra`."""
    weights = {name: torch.tensor(x).double().requires_grad_() for name, x in values_of(engine.weights()).items()}
    functions, inputs, targets = torch_functions(weights), torch.tensor(batch.inputs), torch.tensor(batch.targets)
    scored = targets != UNSCORED
    losses = functional.cross_entropy(model(functions, inputs)[scored], targets[scored].long(), reduction="none")
    (losses.mean() + extra(functions, inputs)).backward()
    grads = {name: weight.grad.numpy() for name, weight in weights.items()}
    return losses.detach().numpy(), {"loss": losses.mean().item(), **grads}


def small_chunks(monkeypatch, rows):
    monkeypatch.setattr(feeding, "CHUNK_ROWS", rows)
    monkeypatch.setattr(feeding, "CHUNK_LOGITS", 0)


@pytest.mark.parametrize("model", [plain, tied, capped, gated, joined, halved, bigram, unigram])
@pytest.mark.parametrize("rows", [7, 8, 512])
def test_losses_and_gradients_in_chunks(backend, monkeypatch, model, rows):
    small_chunks(monkeypatch, rows)
    engine, batch = engine_of(lambda tokens: model(f, tokens), backend), random_batch([41, 9, 20, 1], unscored=0.3)
    engine.micro_batch = 41
    losses, expected = by_torch(model, engine, batch)
    assert_same_to_rounding(engine.scorer.losses(batch), losses)
    assert_same_to_rounding(loss_and_gradients(engine, batch), expected)


@pytest.mark.parametrize("micro_batch", [41, 1024])
def test_extra_loss_adds_its_gradients(backend, monkeypatch, micro_batch):
    def penalties(f, tokens):
        return plain(f, tokens) ** 2 * f.param("only_here", [VOCAB])

    def forward(tokens):
        return ForwardResult(plain(f, tokens), extra_loss=f.mean(penalties(f, tokens), None))

    small_chunks(monkeypatch, 16)
    engine, batch = engine_of(forward, backend), random_batch([41, 9, 20], unscored=0.3)
    engine.micro_batch = micro_batch
    _, expected = by_torch(plain, engine, batch, lambda f, tokens: penalties(f, tokens).mean())
    assert_same_to_rounding(loss_and_gradients(engine, batch), expected)


@pytest.mark.parametrize("name", ["gpt", "gpt2"])
def test_chunks_do_not_change_a_transformers_gradients(backend, monkeypatch, name):
    batch = random_batch([41, 9, 20], unscored=0.2)
    whole = loss_and_gradients(built_in(name, backend), batch)
    small_chunks(monkeypatch, 33)
    assert_same_to_rounding(loss_and_gradients(built_in(name, backend), batch), whole)


def test_a_micro_batch_with_no_target_adds_nothing(backend):
    batch = random_batch([30, 30])
    batch.targets[30:] = UNSCORED
    engine, first = built_in("gpt2", backend), next(batch.split(30))
    engine.micro_batch = 41
    assert_same_to_rounding(loss_and_gradients(engine, batch), loss_and_gradients(built_in("gpt2", backend), first))


@pytest.mark.parametrize(
    "batch",
    [random_batch([5], unscored=1), Batch(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(1, np.int32))],
    ids=["no target", "no token"],
)
def test_nothing_to_score(backend, batch):
    engine = built_in("gpt", backend)
    assert engine.scorer.losses(batch).shape == (0,)
    assert not any(values.any() for values in loss_and_gradients(engine, batch).values())


@pytest.mark.parametrize("model", [plain, tied, capped, gated, joined])
def test_all_the_logits_never_exist_at_once(monkeypatch, model):
    small_chunks(monkeypatch, 32)
    engine = engine_of(lambda tokens: model(f, tokens), CpuBackend(1))
    blocks = {view.block for one in engine.accumulator.program.plan.instructions for view in one.views}
    assert max(block.size for block in blocks) == engine.micro_batch * WIDTH < engine.micro_batch * VOCAB


def test_a_real_vocabulary_is_cut_into_chunks():
    engine = built_in("gpt2", CpuBackend(1), vocab=50257, context=2048)
    assert sum(engine.accumulator.program.plan.arenas) < 2048 * 50257 * 4 / 3
