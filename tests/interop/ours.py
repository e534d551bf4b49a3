"""What uzaLEAT makes of a checkpoint."""

import numpy as np

from uzaleat.backends.cpu import CpuBackend
from uzaleat.engine import Continuation
from uzaleat.engine.trace import PICKED
from uzaleat.graph import TOKENS
from uzaleat.graph.ops.sequence import SEGMENTS
from uzaleat.plugins.live import LiveModel


def logits_of(model, ids, backend=None):
    live = LiveModel(model.source, backend or CpuBackend(1), print)
    live.start(model.sizes, model.settings, seed=0)
    engine, ids = live.engine, np.array(ids, np.int32)
    for name, buffer in engine.weights().items():
        buffer.write(model.read(name.removeprefix("weights.")))
    if engine.trace.has_scan:
        return np.array([engine.decoder.logits([Continuation(0, at, ids[at : at + 1])])[0] for at in range(len(ids))])
    counts = {TOKENS: len(ids), PICKED: len(ids), SEGMENTS: 1}
    feeds = {"tokens": ids, "picks": np.arange(len(ids)), "segments": np.array([[0, len(ids), 0, 0]])}
    return engine.device.load([engine.trace.for_inference()], [], counts).run(feeds, counts)[0].copy()
