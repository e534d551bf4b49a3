"""Models from Hugging Face's checkpoints, and to them and GGUF. `Family`, `Config` and `Stored` are for packs."""

from uzaleat.interop.exporting import export
from uzaleat.interop.family import Config, Family, Stored
from uzaleat.interop.hf.checkpoint import open_pretrained
from uzaleat.interop.pretrained import Pretrained

__all__ = ["Config", "Family", "Pretrained", "Stored", "export", "open_pretrained"]
