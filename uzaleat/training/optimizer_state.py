"""Takes a resumed run's optimiser state from its file."""

import numpy as np

from uzaleat.checkpoint import Checkpoint, load_tensors
from uzaleat.engine import Engine
from uzaleat.engine.optimizer import moments_of
from uzaleat.graph.ops.packed_adamw import pack
from uzaleat.graph.ops.updates import AdamW


def load_optimizer_state(file: Checkpoint, engine: Engine, stored_bits: int) -> None:
    """State that was stored in 32 bits is packed a piece at a time, if the engine now holds it in 8."""
    buffers = engine.optimizer_state()
    for weight in engine.trace.learning_weights:
        stored, held = moments_of(weight, stored_bits), moments_of(weight, engine.optimizer_bits)
        if stored == held:
            load_tensors(file, {moment.name: buffers[moment.name] for moment in held})
            continue
        block = 0
        for mean, variance in zip(*(file.pieces(m.name, m.dtype, m.shape) for m in stored), strict=True):
            if not (np.isfinite(mean) & np.isfinite(variance) & (variance >= 0)).all():
                raise file.damaged(f"the optimiser's state for {weight.name!r} is out of range")
            packed = pack(mean, variance, engine.step, AdamW.eps)
            for moment, values in zip(held, packed, strict=True):
                buffers[moment.name].write_part(block * values.shape[1], values.ravel())
            block += len(packed[0])
