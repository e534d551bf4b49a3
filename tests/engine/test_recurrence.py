"""Models with a `scan`, over packed segments and in decoding, against PyTorch on each segment alone."""

import numpy as np
import pytest
import torch

from tests.engine.agreement import assert_same_to_rounding
from tests.engine.samples import loss_and_gradients, random_batch, values_of
from tests.graph.cases import f
from uzaleat.backends.cpu import CpuBackend
from uzaleat.engine import Continuation, Engine
from uzaleat.engine.decoder import Decoder
from uzaleat.errors import UzaleatError
from uzaleat.graph import ForwardResult

VOCAB, WIDTH, CONTEXT = 13, 48, 14
LENGTHS = [5, 14, 1, 1, 9, 3, 13, 2, 6]

# From the state, the input and a weight, for our functions and for PyTorch's.
CELLS = {
    "matmul": ([WIDTH], lambda m, h, x, w: [m.tanh(h @ w + x)] * 2),
    "elementwise": ([WIDTH], lambda m, h, x, w: [h * m.sigmoid(w[0]) + x, h * x]),
    "large": ([WIDTH, WIDTH], lambda m, h, x, w: [h * m.sigmoid(w) + m.reshape(x, [-1, 1]) * x, m.tanh(x @ h)]),
}


def engine_of(cell, backend, context=CONTEXT, dropout=0.0):
    shape, step = CELLS[cell]

    def forward(tokens):
        x = f.embedding(f.param("embed", [VOCAB, WIDTH], std=0.4), tokens)
        w, first = f.param("w", [WIDTH, WIDTH], std=0.15), f.param("first", shape, std=0.3)
        y = f.scan(lambda h, item: step(f, f.dropout(h, dropout), item, w), first, x)
        return ForwardResult(y @ f.param("head", [WIDTH, VOCAB], std=0.3))

    engine = Engine(forward, VOCAB, context, backend)
    engine.micro_batch = 2 * context
    engine.initialize()
    return engine


def torch_logits(cell, weights, tokens):
    state, outputs = weights["first"], []
    for x in weights["embed"][torch.tensor(tokens)]:
        state, output = CELLS[cell][1](torch, state, x, weights["w"])
        outputs.append(output)
    return torch.stack(outputs) @ weights["head"]


def torch_weights(engine):
    values = values_of(engine.weights()).items()
    return {
        name.removeprefix("weights."): torch.tensor(w, dtype=torch.float64, requires_grad=True) for name, w in values
    }


@pytest.mark.parametrize("cell", CELLS)
def test_packed_segments_give_pytorchs_loss_and_gradients(backend, cell):
    engine, batch = engine_of(cell, backend), random_batch(LENGTHS, unscored=0.2, vocab=VOCAB)
    weights = torch_weights(engine)
    logits = torch.cat([torch_logits(cell, weights, alone.inputs) for alone in batch.split(1)])
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(batch.targets).long(), ignore_index=-1)
    loss.backward()
    assert engine.accumulator.accumulate(batch, 0, 0) == pytest.approx(loss.item(), rel=1e-5)
    for name, weight in weights.items():
        assert_same_to_rounding(engine.device.variable(f"gradient.{name}", weight.shape).read(), weight.grad.numpy())


@pytest.mark.parametrize("cell", CELLS)
def test_decoding_goes_on_past_the_context_in_several_slots(backend, cell):

    engine = engine_of(cell, backend)
    decoder = Decoder(engine.device, engine.trace, CONTEXT, slots=3)
    texts = np.random.default_rng(0).integers(VOCAB, size=(3, 45), dtype=np.int32)
    expected = [torch_logits(cell, torch_weights(engine), text).detach().numpy() for text in texts]
    for pieces in [
        {0: (0, 37), 2: (0, 2)},
        {1: (0, 1)},
        {2: (2, 3), 0: (37, 38)},
        {1: (1, 45)},
        {0: (0, 4), 2: (3, 4)},
    ]:
        asked = [Continuation(slot, start, texts[slot, start:end]) for slot, (start, end) in pieces.items()]
        assert_same_to_rounding(
            decoder.logits(asked), np.array([expected[s][end - 1] for s, (_, end) in pieces.items()])
        )
    with pytest.raises(UzaleatError, match="has read 4 tokens, and cannot go on from 2"):
        decoder.logits([Continuation(0, 2, texts[0, :1])])


def test_dropout_in_the_step_acts_only_in_training_and_follows_the_token():
    plain, whole, split = (engine_of("matmul", CpuBackend(1), dropout=rate) for rate in (0.0, 0.4, 0.4))
    whole.micro_batch, batch = 10 * CONTEXT, random_batch(LENGTHS, vocab=VOCAB)
    assert_same_to_rounding(whole.scorer.losses(batch), plain.scorer.losses(batch))
    dropped = loss_and_gradients(whole, batch)
    assert_same_to_rounding(loss_and_gradients(split, batch), dropped)
    assert plain.train_step(batch, 0) != pytest.approx(whole.train_step(batch, 0), rel=1e-3)


@pytest.mark.parametrize("cell", CELLS)
def test_the_plan_does_not_grow_with_the_context(cell):
    short, long = (engine_of(cell, CpuBackend(1), context).accumulator.program.plan for context in (64, 4096))
    assert len(short.instructions) == len(long.instructions)
