"""How GGUF lays out the bits of each type of block, as a table that is read in both directions."""

from typing import NamedTuple

import numpy as np

from uzaleat.graph.formats import FORMATS, Blocks, Form
from uzaleat.graph.tensor import Array


class Bits(NamedTuple):
    """Some bits of each of `length` neighbouring numbers of a block.

    They fill the low bits of `run` bytes, then the next bits of the same bytes, and when those are full the next run.
    """

    field: str  # of `Blocks`
    byte: int  # where they begin in the block
    length: int
    bits: int
    run: int
    low: int = 0  # the lowest of those bits in the number
    first: int = 0  # the first of those numbers in the field
    shift: int = 0  # bits of each byte that others use

    @property
    def layers(self) -> int:
        return min(self.length // self.run, 8 // self.bits)

    @property
    def place(self) -> slice:
        return slice(self.byte, self.byte + self.length // self.layers)

    def within(self, numbers: Array) -> Array:
        """Its numbers among those of the field, as a view [blocks, runs, layers, run]."""
        return numbers[:, self.first : self.first + self.length].reshape(len(numbers), -1, self.layers, self.run)


class BlockType(NamedTuple):
    columns: int
    size: int  # in bytes
    halves: dict[str, int]  # the byte at which each fp16 number lies
    bits: tuple[Bits, ...]
    signed: str = ""  # the field that is in two's complement, where ours counts up from -128


_K_HALVES = {"scales": 0, "minima": 2}
_K_FACTORS = tuple(
    bits
    for field, byte, shift in (("factors", 4, 0), ("minimum_factors", 8, 4))
    for bits in (
        Bits(field, byte, 4, 6, 4),
        Bits(field, 12, 4, 4, 4, first=4, shift=shift),
        Bits(field, byte, 4, 2, 4, low=4, first=4, shift=6),
    )
)

BLOCK_TYPES: dict[Form, BlockType] = {
    "q8_0": BlockType(32, 34, {"scales": 0}, (Bits("codes", 2, 32, 8, 32),), signed="codes"),
    "q5_1": BlockType(32, 24, _K_HALVES, (Bits("codes", 8, 32, 4, 16), Bits("codes", 4, 32, 1, 1, low=4))),
    "q5_0": BlockType(32, 22, {"scales": 0}, (Bits("codes", 6, 32, 4, 16), Bits("codes", 2, 32, 1, 1, low=4))),
    "q4_1": BlockType(32, 20, _K_HALVES, (Bits("codes", 4, 32, 4, 16),)),
    "q4_0": BlockType(32, 18, {"scales": 0}, (Bits("codes", 2, 32, 4, 16),)),
    "iq4_nl": BlockType(32, 18, {"scales": 0}, (Bits("codes", 2, 32, 4, 16),)),
    "q6_k": BlockType(
        256, 210, {"scales": 208},
        (Bits("codes", 0, 256, 4, 64), Bits("codes", 128, 256, 2, 32, low=4), Bits("factors", 192, 16, 8, 16)),
        signed="factors",
    ),
    "q5_k": BlockType(
        256, 176, _K_HALVES, (Bits("codes", 48, 256, 4, 32), Bits("codes", 16, 256, 1, 32, low=4), *_K_FACTORS)
    ),
    "q4_k": BlockType(256, 144, _K_HALVES, (Bits("codes", 16, 256, 4, 32), *_K_FACTORS)),
    "q3_k": BlockType(
        256, 110, {"scales": 108},
        (
            Bits("codes", 32, 256, 2, 32), Bits("codes", 0, 256, 1, 32, low=2),
            Bits("factors", 96, 16, 4, 8), Bits("factors", 104, 16, 2, 4, low=4),
        ),
    ),
    "q2_k": BlockType(
        256, 84, {"scales": 80, "minima": 82},
        (Bits("codes", 16, 256, 2, 32), Bits("factors", 0, 16, 4, 16), Bits("minimum_factors", 0, 16, 4, 16, shift=4)),
    ),
    "iq4_xs": BlockType(
        256, 136, {"scales": 0},
        (Bits("codes", 8, 256, 4, 16), Bits("factors", 4, 8, 4, 1), Bits("factors", 2, 8, 2, 1, low=4)),
    ),
}  # fmt: skip


def _lengths(form: Form) -> dict[str, int]:
    """How many numbers each field has in one of GGUF's blocks."""
    kind = BLOCK_TYPES[form]
    return dict.fromkeys(kind.halves, 1) | {
        bits.field: kind.columns // (1 if bits.field == "codes" else FORMATS[form].group) for bits in kind.bits
    }


def _flipped(form: Form, fields: dict[str, Array]) -> dict[str, Array]:
    """From GGUF's signs to ours, or back. A K-quant subtracts its minimum."""
    if signed := BLOCK_TYPES[form].signed:
        fields[signed] = fields[signed] ^ 128
    if "minimum_factors" in fields:
        fields["minima"] = (fields["minima"].view(np.uint16) ^ 0x8000).view(np.float16)
    return fields


def blocks_of(form: Form, rows: Array) -> Blocks:
    """From a file's bytes, [rows, bytes of a row]."""
    kind, lengths = BLOCK_TYPES[form], _lengths(form)
    raw = rows.reshape(-1, kind.size)
    fields = {name: np.ascontiguousarray(raw[:, at : at + 2]).view(np.float16) for name, at in kind.halves.items()}
    for bits in kind.bits:
        if bits.field not in fields:
            fields[bits.field] = np.empty((len(raw), lengths[bits.field]), np.uint8)
        source, target = np.ascontiguousarray(raw[:, bits.place]), bits.within(fields[bits.field])
        if bits.bits == bits.run == 1:
            found = np.unpackbits(source.reshape(-1), bitorder="little").reshape(target.shape)
        else:
            found = np.empty(target.shape, np.uint8) if bits.low else target
            for layer in range(bits.layers):
                some = source >> bits.shift + layer * bits.bits & 2**bits.bits - 1
                found[:, :, layer] = some.reshape(len(raw), -1, bits.run)
        if bits.low:
            target |= found * np.uint8(2**bits.low)
    return Blocks(**{name: numbers.reshape(len(rows), -1) for name, numbers in _flipped(form, fields).items()})


def bytes_of(form: Form, blocks: Blocks, columns: int | None = None) -> Array:
    """The inverse of `blocks_of`. With `columns`, those beyond that many, which only fill a panel, are left out."""
    kind, rows = BLOCK_TYPES[form], len(blocks.codes)
    count = (columns or blocks.codes.shape[1]) // kind.columns
    fields = {
        name: np.ascontiguousarray(getattr(blocks, name)[:, : count * length]).reshape(-1, length)
        for name, length in _lengths(form).items()
    }
    fields, raw = _flipped(form, fields), np.zeros((rows * count, kind.size), np.uint8)
    for name, at in kind.halves.items():
        raw[:, at : at + 2] = fields[name].view(np.uint8)
    for bits in kind.bits:
        source = bits.within(fields[bits.field] >> bits.low & 2**bits.bits - 1)
        for layer in range(bits.layers):
            raw[:, bits.place] |= source[:, :, layer].reshape(len(raw), -1) << bits.shift + layer * bits.bits
    return raw.reshape(rows, -1)
