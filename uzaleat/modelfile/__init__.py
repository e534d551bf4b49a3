"""The .uleat file: named tensors and a JSON header, in one safetensors file."""

from uzaleat.modelfile.container import Content as Content
from uzaleat.modelfile.reading import Checkpoint as Checkpoint
from uzaleat.modelfile.reading import is_ours as is_ours
from uzaleat.modelfile.writing import CheckpointWriter as CheckpointWriter
from uzaleat.modelfile.writing import drafts_of as drafts_of
