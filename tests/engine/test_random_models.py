"""Random forward passes through the engine, with its picked tokens and its chunks, against the bare graph."""

from functools import cache

import numpy as np
import pytest

from tests.engine.samples import loss_and_gradients
from tests.graph.cases import f
from tests.graph.jobs import largest_error
from tests.graph.random_graphs import Grower
from uzaleat.batch import UNSCORED, Batch
from uzaleat.engine import Engine, feeding
from uzaleat.engine.head import TOKEN_IDS
from uzaleat.engine.trace import Trace
from uzaleat.graph import TOKENS, ForwardResult, GraphError
from uzaleat.graph.autodiff import gradients
from uzaleat.graph.ops.loss import CrossEntropy

IDS = 5


class ModelGrower(Grower):
    """Its leaves are weights, which are looked up by token where they need that axis."""

    def leaf(self, shape):
        per_token, name = shape[:1] == (TOKENS,), f"weight{len(self.leaves)}"
        self.leaves.append(f.param(name, (IDS, *shape[1:]) if per_token else shape))
        self.job.values[name] = self.job.rng.standard_normal(self.leaves[-1].shape, np.float32)
        return f.embedding(self.leaves[-1], TOKEN_IDS) if per_token else self.leaves[-1]

    def ids(self, below):
        return f.to_int(f.minimum(TOKEN_IDS, below - 1))


def grown(seed):
    """A model that mixes tokens is refused, and another is grown."""
    grower = ModelGrower(seed)
    grower.grow(grower.random.randint(6, 24))
    logits = f.concat([f.reshape(x, [-1, -1]) for x in grower.pool if x.axis][-3:])
    try:
        Trace(lambda tokens: ForwardResult(logits), logits.shape[1])
    except GraphError:
        return grown(seed + 10**6)
    return grower.job, grower.leaves, logits


@cache
def solved(seed):
    job, weights, logits = grown(seed)
    count = job.counts[TOKENS]
    inputs, targets = (job.rng.integers(below, size=count, dtype=np.int32) for below in (IDS, logits.shape[1]))
    scored = np.arange(count) % 3 != 1
    job.values["tokens"] = inputs
    losses = CrossEntropy()(logits, job.leaf((TOKENS,), targets))
    loss = f.sum(losses * job.leaf((TOKENS,), scored / scored.sum()))
    grads = zip(weights, gradients({loss: f.ones([])}, weights), strict=True)
    wanted = {"loss": loss} | {weight.node.op.name: grad for weight, grad in grads if grad is not None}
    job.outputs = list(wanted.values())
    batch = Batch(inputs, np.where(scored, targets, UNSCORED), np.append(job.values["segments"][:, 0], count))
    return logits, job.values, batch, dict(zip(wanted, job.interpret(), strict=False))


@pytest.mark.parametrize("seed", range(60))
def test_random_model(backend, monkeypatch, seed):
    monkeypatch.setattr(feeding, "CHUNK_ROWS", 2)
    monkeypatch.setattr(feeding, "CHUNK_LOGITS", 0)
    logits, values, batch, expected = solved(seed)
    engine = Engine(lambda tokens: ForwardResult(logits), logits.shape[1], 5, backend)
    engine.micro_batch = 7
    for name, buffer in engine.weights().items():
        buffer.write(values[name.removeprefix("weights.")])
    results = loss_and_gradients(engine, batch)
    assert results.keys() == expected.keys()
    assert largest_error([results[name] for name in expected], list(expected.values())) < 1e-5
