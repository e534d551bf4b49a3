"""How weights follow their gradients. An optimiser is written in tensor functions, and the engine plans it."""

from uzaleat.optimizers.adamw import AdamW
from uzaleat.optimizers.base import Optimizer, Parameter, Update

__all__ = ["AdamW", "Optimizer", "Parameter", "Update"]
