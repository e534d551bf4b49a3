"""Some GPU drivers compute wrong numbers with no error, so before training a backend is compared with a trusted one."""

import numpy as np

from uzaleat.batch import Batch
from uzaleat.engine.decoder import Continuation
from uzaleat.engine.engine import Engine
from uzaleat.engine.optimizer import OptimizerSettings
from uzaleat.errors import UzaleatError
from uzaleat.graph import ForwardResult, Tensor
from uzaleat.graph.ops.attention import attention
from uzaleat.graph.ops.creation import param
from uzaleat.graph.ops.dropout import dropout
from uzaleat.graph.ops.elementwise import gelu, tanh
from uzaleat.graph.ops.indexing import embedding
from uzaleat.graph.ops.norms import layer_norm
from uzaleat.graph.ops.sequence import rope
from uzaleat.graph.ops.views import reshape, split
from uzaleat.graph.plan import Backend
from uzaleat.graph.tensor import Array

VOCAB, HIDDEN, HEADS = 60, 40, 2
BOUNDS = (0, 7, 150, 151, 290)  # of the segments: several tiles long, and ending in the midst of one
TOLERANCE = {"fp32": 1e-3, "half": 3e-2}  # as a share of a tensor's largest value


def _forward(tokens: Tensor) -> ForwardResult:
    """Uses every kernel."""
    x = dropout(embedding(param("embed", [VOCAB, HIDDEN], std=1.0), tokens), 0.1)
    projected = layer_norm(x) @ param("qkv", [HIDDEN, 3 * HIDDEN], std=0.2) + param("bias", [3 * HIDDEN], std=0.2)
    q, k, v = split(reshape(projected, [-1, 3 * HEADS, HIDDEN // HEADS]), 3, axis=1)
    x = gelu(x) + tanh(reshape(attention(rope(q), k, v), [-1, HIDDEN]))
    return ForwardResult(x @ param("head", [HIDDEN, VOCAB], std=0.2))


def _results(backend: Backend) -> dict[str, Array]:
    engine = Engine(_forward, VOCAB, BOUNDS[-1], backend)
    engine.micro_batch, engine.loss_scale = BOUNDS[-1], 2.0**8
    engine.optimizer_settings = OptimizerSettings(beta1=0)  # so that the mean is the gradient
    engine.initialize()
    inputs, targets = np.random.default_rng(0).integers(VOCAB, size=(2, BOUNDS[-1]), dtype=np.int32)
    results = {"the logits": engine.decoder.logits([Continuation(0, 0, inputs)])}
    results["the loss"] = np.array(engine.train_step(Batch(inputs, targets, np.array(BOUNDS, np.int32)), 1e-5))
    return results | {name: buffer.read() for name, buffer in (engine.optimizer_state() | engine.weights()).items()}


def check_against(backend: Backend, trusted_backend: Backend) -> None:
    """Decodes and trains a small model of its own, on both backends."""
    results = _results(backend)
    for name, expected in _results(trusted_backend).items():
        error = np.abs(results[name] - expected).max() / np.abs(expected).max()
        if not error <= TOLERANCE[backend.precision]:
            raise UzaleatError(
                f"the driver of {backend.name} computes wrong numbers: in a small test, {name} differed from the "
                f"CPU's by {error:.1%}. Update the driver, {'try --precision fp32, ' * (backend.precision == 'half')}"
                "choose another --device, or leave out --gpu"
            )
