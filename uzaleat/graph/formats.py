"""The formats in which a matrix can be held in fewer bits, as descriptions that the kernels read.

All but the two floating-point ones cut a row into blocks, and a block into groups, in which

    weight = scale * (factor - factor_zero) * level(code) + minimum * minimum_factor

Without factors, each group has its own scale and minimum. With them, as in GGUF's K-quants, the block has one of each.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from uzaleat.graph.tensor import Array

Form = Literal[
    "bf16", "f16", "int8",
    "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl",
    "q6_k", "q5_k", "q4_k", "q3_k", "q2_k", "iq4_xs",
]  # fmt: skip

BLOCK = 64  # columns. Every block is a multiple of it, and activations are rounded in blocks of it
SUPER_BLOCK = 256
NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Field(NamedTuple):
    """Numbers of one kind among a block's scales."""

    first_bit: int
    length: int
    bits: int  # of each


@dataclass(frozen=True)
class Format:
    planes: tuple[int, ...]  # a code's low bits, and then any high bits, which are stored apart
    zero: int = 0  # level(code) is code - zero
    group: int = 32  # columns
    block: int = BLOCK
    has_minimum: bool = False
    factor_bits: int = 0
    factor_zero: int = 0
    scale_bits: int = 16  # of the floats `scale` and `minimum`; 0 if a code is itself a float
    table: tuple[int, ...] = ()  # if there is one, level(code) is table[code]

    @property
    def bits(self) -> int:
        """Of a code."""
        return sum(self.planes)

    @property
    def is_float(self) -> bool:
        return not self.scale_bits

    @property
    def fields(self) -> dict[str, Field]:
        """By their names in `Blocks`. They lie end to end in a little-endian string of bits."""
        groups, fields, bit = self.block // self.group, {}, 0
        floats = (1 if self.factor_bits else groups, self.scale_bits)
        for name, (length, bits), is_present in (
            ("scales", floats, True),
            ("minima", floats, self.has_minimum),
            ("factors", (groups, self.factor_bits), True),
            ("minimum_factors", (groups, self.factor_bits), self.has_minimum),
        ):
            if bits and is_present:
                fields[name], bit = Field(bit, length, bits), bit + length * bits
        return fields

    @property
    def code_words(self) -> int:
        """Of 32 bits, for one block of one row."""
        return self.block * self.bits // 32

    @property
    def scale_words(self) -> int:
        return -(-sum(field.length * field.bits for field in self.fields.values()) // 32)

    def suits(self, columns: int) -> bool:
        """Whether GGUF too can hold rows of that length in it."""
        return columns % (1 if self.is_float else self.block if self.factor_bits else self.group) == 0


FORMATS: dict[Form, Format] = {
    "bf16": Format((16,), group=2, block=2, scale_bits=0),
    "f16": Format((16,), group=2, block=2, scale_bits=0),
    "int8": Format((8,), zero=128, group=BLOCK, scale_bits=32),
    "q8_0": Format((8,), zero=128),
    "q5_1": Format((4, 1), has_minimum=True),
    "q5_0": Format((4, 1), zero=16),
    "q4_1": Format((4,), has_minimum=True),
    "q4_0": Format((4,), zero=8),
    "iq4_nl": Format((4,), table=NON_LINEAR),
    "q6_k": Format((4, 2), zero=32, group=16, block=SUPER_BLOCK, factor_bits=8, factor_zero=128),
    "q5_k": Format((4, 1), block=SUPER_BLOCK, has_minimum=True, factor_bits=6),
    "q4_k": Format((4,), block=SUPER_BLOCK, has_minimum=True, factor_bits=6),
    "q3_k": Format((2, 1), zero=4, group=16, block=SUPER_BLOCK, factor_bits=6, factor_zero=32),
    "q2_k": Format((2,), group=16, block=SUPER_BLOCK, has_minimum=True, factor_bits=4),
    "iq4_xs": Format((4,), block=SUPER_BLOCK, factor_bits=6, factor_zero=32, table=NON_LINEAR),
}


class Blocks(NamedTuple):
    """Some rows in a format of blocks, with each number apart. Any layout of their bits converts to and from this.

    Each array is [rows, n], and a field that the format lacks is None.
    """

    codes: Array  # uint8, one for each column
    scales: Array  # float16, or float32
    minima: Array | None = None
    factors: Array | None = None  # uint8, one for each group
    minimum_factors: Array | None = None

    @staticmethod
    def drawn(format: Format, rows: int, blocks: int, random: np.random.Generator) -> "Blocks":
        """Its weights are up to about 1. A tenth of its floats are subnormal in fp16, as many are in real files."""
        largest = max(map(abs, format.table or [2**format.bits]))
        fields: dict[str, Array] = {
            "codes": random.integers(2**format.bits, size=(rows, blocks * format.block), dtype=np.uint8)
        }
        for name, (_, length, bits) in format.fields.items():
            shape = rows, blocks * length
            if bits <= 8:
                fields[name] = random.integers(2**bits, size=shape, dtype=np.uint8)
            else:
                size = 2.0**-format.factor_bits / (largest if name == "scales" else 1)
                sizes = np.where(random.random(shape) < 0.1, 2.0**-16, size)
                fields[name] = (random.uniform(-1, 1, shape) * sizes).astype(f"f{bits // 8}")
        return Blocks(**fields)

    def rows(self, which: slice | Array) -> "Blocks":
        return Blocks(*(None if field is None else field[which] for field in self))  # type: ignore[arg-type]

    def steps(self, format: Format) -> tuple[Array, Array | None]:
        """For each group, in fp32: what multiplies its levels, and what is then added. Both are exact."""
        times = format.block // format.group if format.factor_bits else 1
        steps = self.scales.astype(np.float32).repeat(times, 1)
        offsets = None if self.minima is None else self.minima.astype(np.float32).repeat(times, 1)
        if self.factors is not None:
            steps *= self.factors - np.float32(format.factor_zero)
        if offsets is not None and self.minimum_factors is not None:
            offsets *= self.minimum_factors
        return steps, offsets

    @np.errstate(all="ignore")
    def values(self, format: Format) -> Array:
        levels = (
            np.array(format.table, np.float32)[self.codes] if format.table else self.codes - np.float32(format.zero)
        )
        levels, (steps, offsets) = levels.reshape(len(levels), -1, format.group), self.steps(format)
        levels *= steps[..., None]
        if offsets is not None:
            levels += offsets[..., None]
        return levels.reshape(self.codes.shape)
