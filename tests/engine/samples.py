"""Small engines with random weights, and batches for them."""

from importlib.resources import files

import numpy as np

from uzaleat.batch import UNSCORED, Batch
from uzaleat.engine import Continuation, Engine
from uzaleat.graph import ForwardResult
from uzaleat.gutr import parse
from uzaleat.optimizers.base import gradient_name

VOCAB, CONTEXT, HIDDEN, LAYERS, HEADS = 53, 41, 24, 2, 3


def engine_of(forward, backend, vocab=VOCAB, context=CONTEXT, masked=False):
    """`forward` gives logits or a whole result. No weight starts at 0 or 1, where it would hide a fault behind it."""

    def wrapped(tokens):
        result = forward(tokens)
        return result if isinstance(result, ForwardResult) else ForwardResult(result)

    engine = Engine(wrapped, vocab, context, backend, masked)
    rng = np.random.default_rng(0)
    for weight, buffer in zip(engine.trace.weights, engine.weights().values(), strict=True):
        buffer.write(rng.normal(weight.initial.fill or 0, 0.2, weight.shape))
    return engine


def module_of(name, vocab=VOCAB, context=CONTEXT, hidden=HIDDEN, layers=LAYERS, **settings):
    source = (files("uzaleat.models") / f"{name.replace('-', '_')}.gutr").read_text()
    sizes = {"V": vocab, "ctx_len": context, "H": hidden, "L": layers}
    return parse(source, f"{name}.gutr").run(sizes, {"heads": HEADS} | settings, print)


def built_in(name, backend, vocab=VOCAB, context=CONTEXT, **settings):
    module = module_of(name, vocab, context, **settings)
    return engine_of(module.forward, backend, vocab, context, "masked" in module.defaults)


def random_tokens(count, seed=0, vocab=VOCAB):
    return np.random.default_rng(seed).integers(vocab, size=count, dtype=np.int32)


def random_batch(lengths, seed=0, unscored=0.0, vocab=VOCAB):
    inputs, targets = random_tokens((2, sum(lengths)), seed, vocab)
    targets[np.random.default_rng(seed + 1).random(len(targets)) < unscored] = UNSCORED
    return Batch(inputs, targets, np.cumsum([0, *lengths], dtype=np.int32))


def values_of(buffers):
    return {name.removeprefix("weights."): buffer.read().copy() for name, buffer in buffers.items()}


def loss_and_gradients(engine, batch):
    """On an engine that has gathered no gradients yet."""
    loss = engine.accumulator.accumulate(batch, engine.seed, engine.step)
    grads = {w.name: engine.device.variable(gradient_name(w.name), w.shape) for w in engine.accumulator.weights}
    return {"loss": np.array(loss), **values_of(grads)}


def next_logits(engine, tokens, position=0):
    return engine.decoder.logits([Continuation(0, position, tokens)])[0]
