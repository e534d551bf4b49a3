"""Turns a forward pass into training, scoring and cached decoding."""

from uzaleat.engine.decoder import Continuation
from uzaleat.engine.device import Device
from uzaleat.engine.engine import Engine, MemoryConfig
from uzaleat.engine.lora import Adapter
from uzaleat.engine.optimizer import OptimizerSettings
from uzaleat.engine.scoring import Whole
from uzaleat.engine.trace import Additions
from uzaleat.engine.workspace import Workspace

__all__ = [
    "Adapter",
    "Additions",
    "Continuation",
    "Device",
    "Engine",
    "MemoryConfig",
    "OptimizerSettings",
    "Whole",
    "Workspace",
]
