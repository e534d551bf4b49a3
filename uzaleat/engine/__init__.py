"""Turns a forward pass into training, scoring and cached decoding."""

from uzaleat.engine.decoder import Continuation
from uzaleat.engine.device import Device
from uzaleat.engine.engine import Engine, MemoryConfig
from uzaleat.engine.lora import Adapter
from uzaleat.engine.scoring import Loss, Whole
from uzaleat.engine.trace import Additions
from uzaleat.engine.updating import OptimizerSettings
from uzaleat.engine.workspace import Workspace

__all__ = [
    "Adapter",
    "Additions",
    "Continuation",
    "Device",
    "Engine",
    "Loss",
    "MemoryConfig",
    "OptimizerSettings",
    "Whole",
    "Workspace",
]
