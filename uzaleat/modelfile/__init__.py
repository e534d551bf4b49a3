"""The .uleat file: named tensors and a JSON header, in one safetensors file."""

from uzaleat.modelfile.container import Content
from uzaleat.modelfile.reading import Checkpoint, is_ours
from uzaleat.modelfile.writing import CheckpointWriter, drafts_of

__all__ = [
    "Checkpoint",
    "CheckpointWriter",
    "Content",
    "drafts_of",
    "is_ours",
]
