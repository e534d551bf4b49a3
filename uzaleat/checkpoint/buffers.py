"""Between a model file and a backend's buffers, a piece at a time, so that neither way needs a second copy."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from uzaleat.checkpoint.container import PIECE_BYTES, Content
from uzaleat.checkpoint.reading import Checkpoint
from uzaleat.errors import UzaleatError
from uzaleat.graph.plan import ITEM_BYTES, Buffer
from uzaleat.graph.tensor import Array

_PIECE = PIECE_BYTES // ITEM_BYTES


def content_of(buffer: Buffer) -> Content:
    """It is read as it is written, and a number that is not finite ends the save."""

    def pieces() -> Iterator[Array]:
        size = math.prod(buffer.shape)
        for start in range(0, size, _PIECE):
            piece = buffer.read_part(start, min(_PIECE, size - start))
            if not np.isfinite(piece).all():
                raise UzaleatError("the weights are no longer finite numbers, so they were not saved; use a lower --lr")
            yield piece

    return Content(buffer.dtype, buffer.shape, pieces())


def require_finite(file: Checkpoint, name: str, values: Array) -> None:
    if values.dtype.kind == "f" and values.size and not np.isfinite([values.min(), values.max()]).all():
        raise file.damaged(f"{name!r} holds numbers that are not finite")


def load_tensors(file: Checkpoint, buffers: Mapping[str, Buffer]) -> None:
    for name, buffer in buffers.items():
        start = 0
        for piece in file.pieces(name, buffer.dtype, buffer.shape):
            require_finite(file, name, piece)
            buffer.write_part(start, piece)
            start += len(piece)
