"""The .uleat file: named tensors and a JSON header, in one safetensors file."""

from uzaleat.checkpoint.reading import Checkpoint, is_ours
from uzaleat.checkpoint.writing import CheckpointWriter

__all__ = ["Checkpoint", "CheckpointWriter", "is_ours"]
