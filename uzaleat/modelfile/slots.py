"""Checkpoints that leave a frozen base where it is: the file has two slots for the rest, which are written in turn.

A slot holds a model file without the base, and ends with a stamp that numbers it and has its checksum. One that a crash
has torn fails that check, and the other counts. A reader locks the file, and while it does, no slot is written.
"""

import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from uzaleat.graph.tensor import Array
from uzaleat.modelfile.container import ALIGNMENT, LENGTH_BYTES, PIECE_BYTES, Content, container_pieces, parse_header
from uzaleat.modelfile.reading import SLOTS, STAMP
from uzaleat.modelfile.writing import CheckpointWriter
from uzaleat.system.files import OpenFile


class Slots:
    """Those of the file that one run writes."""

    def __init__(self, writer: CheckpointWriter) -> None:
        self._writer, self._number, self._size = writer, 0, 0
        self._header = b""  # of the file that has them. It is like no other's

    def __bool__(self) -> bool:
        return bool(self._header)

    def _filled(self, header: bytes, tensors: Mapping[str, Content]) -> Iterator[Array]:
        self._number += 1
        length = checksum = 0
        for piece in container_pieces(header, tensors):
            length, checksum = length + len(piece), zlib.crc32(piece.data, checksum)
            yield piece
        yield from _zeros(self._size - length - STAMP.size)
        yield np.frombuffer(STAMP.pack(self._number, length, checksum), np.uint8)

    def draft(
        self,
        name: str,
        facts: Mapping[str, Any],
        tensors: Mapping[str, Content],
        base: Mapping[str, Content],
        room: int,
    ) -> None:
        """A new file among the drafts, whose slots have at least `room` bytes."""
        writer, header = self._writer, self._writer.header(facts, tensors)
        self._number, self._size = 0, -(-max(room, _size_of(header, tensors)) // ALIGNMENT) * ALIGNMENT
        slots = zip(SLOTS, (self._filled(header, tensors), _zeros(self._size)), strict=True)
        contents = {**base, **{slot: Content("uint8", (self._size,), pieces) for slot, pieces in slots}}
        writer.write_draft(name, own_facts := {"save": os.urandom(16).hex()}, contents)
        self._header = writer.header(own_facts, contents)

    def update(self, facts: Mapping[str, Any], tensors: Mapping[str, Content]) -> bool:
        """Writes the older slot of the model's file, unless that would change what someone else holds, or cannot be."""
        writer, header = self._writer, self._writer.header(facts, tensors)
        if _size_of(header, tensors) > self._size or not os.access(writer.path, os.W_OK):
            return False
        with writer.saving(), writer.path.open("r+b") as opened:
            file = OpenFile(opened)
            if file.read(LENGTH_BYTES, len(self._header)) != self._header or not file.lock_alone():
                return False
            start = LENGTH_BYTES + len(self._header)
            opened.seek(start + parse_header(self._header, file.size() - start)[1][SLOTS[self._number % 2]].start)
            opened.writelines(piece.data for piece in self._filled(header, tensors))
            opened.flush()
            file.sync()
        return True


def _size_of(header: bytes, tensors: Mapping[str, Content]) -> int:
    return LENGTH_BYTES + len(header) + sum(content.size for content in tensors.values()) + STAMP.size


def _zeros(count: int) -> Iterator[Array]:
    return (np.zeros(min(PIECE_BYTES, count - start), np.uint8) for start in range(0, count, PIECE_BYTES))
