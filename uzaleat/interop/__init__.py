"""Models from Hugging Face's checkpoints, and to them and GGUF. Family packs take their tables' rows from here."""

from uzaleat.interop.config import Config
from uzaleat.interop.exporting import export
from uzaleat.interop.family import ClassifierHead, Family
from uzaleat.interop.gguf.keys import GgufKeys
from uzaleat.interop.hf.checkpoint import open_pretrained
from uzaleat.interop.options import Computed, Fixed, HeadWidth, Ignored, LayerTypes, Limit, Option
from uzaleat.interop.pretrained import Pretrained
from uzaleat.interop.rotary import Rotary
from uzaleat.interop.weights import (
    Interleaved,
    Linear,
    NegatedExp,
    PlusOne,
    Reordered,
    Reshaped,
    Stored,
    Transform,
    Transposed,
    Weight,
)

__all__ = [
    "ClassifierHead",
    "Computed",
    "Config",
    "Family",
    "Fixed",
    "GgufKeys",
    "HeadWidth",
    "Ignored",
    "Interleaved",
    "LayerTypes",
    "Limit",
    "Linear",
    "NegatedExp",
    "Option",
    "PlusOne",
    "Pretrained",
    "Reordered",
    "Reshaped",
    "Rotary",
    "Stored",
    "Transform",
    "Transposed",
    "Weight",
    "export",
    "open_pretrained",
]
