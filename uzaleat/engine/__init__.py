"""Turns a forward pass into training, scoring and cached decoding."""

from uzaleat.engine.decoder import Continuation
from uzaleat.engine.engine import Engine
from uzaleat.engine.optimizer import OptimizerSettings

__all__ = ["Continuation", "Engine", "OptimizerSettings"]
