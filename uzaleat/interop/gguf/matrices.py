"""A GGUF tensor as a matrix in one of our formats, read some rows at a time and with the file's own values."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from uzaleat.graph.formats import FORMATS, Blocks, Form
from uzaleat.graph.quantization import PANEL, Parts, QuantizedLayout, StoredMatrix
from uzaleat.graph.tensor import Array
from uzaleat.interop.gguf.blocks import blocks_of
from uzaleat.interop.gguf.container import GgufTensor

KEPT: dict[str, Form] = {form.upper(): form for form in FORMATS if form != "int8"}  # by GGUF's names
EXPONENTS = {"f16": 0x7C00, "bf16": 0x7F80}  # bits that are all set in what is not finite
SKIPPED_ROWS = 8  # so many unwanted rows between two others are cheaper to read than to pass over
READ_BYTES = 2**22


class Unpacked(NamedTuple):
    """How a type that has no kernels is held. Its weights are whole multiples of a step, so the step is sought."""

    form: Form
    largest: tuple[int, ...] = ()  # the multiples that the largest weight of a group can be


# In the types that are not listed the step changes every 16 weights, so they are rounded, in 8 bits.
UNPACKED = {
    **dict.fromkeys(("TQ1_0", "TQ2_0", "Q1_0"), Unpacked("q4_0", (2,))),
    "MXFP4": Unpacked("q5_0", (12, 8)),
    "IQ1_S": Unpacked("q5_0", (9, 7)),
    "IQ3_S": Unpacked("q5_0", (15, 13, 11, 9, 7)),
    "IQ2_XXS": Unpacked("q8_0", (43, 25)),
    "IQ3_XXS": Unpacked("q8_0", (31, 26, 22, 18, 14, 10)),
}


def form_of(tensor: GgufTensor) -> Form | None:
    """None for fp32."""
    if tensor.type == "F32":
        return None
    return KEPT.get(tensor.type) or UNPACKED.get(tensor.type, Unpacked("q8_0")).form


@np.errstate(all="ignore")
def _as_blocks(values: Array, unpacked: Unpacked) -> Blocks:
    format = FORMATS[unpacked.form]
    groups = values.reshape(-1, format.group)
    peaks, steps, left = np.abs(groups).max(1), np.empty(len(groups), np.float32), np.arange(len(groups))
    for largest in unpacked.largest:
        steps[left] = peaks[left] / largest
        multiples = groups[left] / steps[left, None]
        left = left[np.abs(multiples - np.rint(multiples)).max(1) > 1e-3]
    steps[left] = peaks[left] / (format.zero - 1)
    scales = steps.astype(np.float16)
    levels = np.nan_to_num(np.rint(groups / scales[:, None])).clip(-format.zero, format.zero - 1)
    return Blocks((levels + format.zero).astype(np.uint8).reshape(values.shape), scales.reshape(len(values), -1))


@dataclass(frozen=True)
class GgufMatrix:
    tensor: GgufTensor
    form: Form
    order: Array | None  # for each of our rows, that in the file
    columns: range  # of the file's; whole blocks of it

    @staticmethod
    def block_of(tensor: GgufTensor) -> int:
        """Its columns can be parted at multiples of this."""
        import gguf

        return int(gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor.type]][0])

    @property
    def stored(self) -> StoredMatrix:
        layout = QuantizedLayout(self.form, self.tensor.rows, len(self.columns))
        return StoredMatrix(layout, lambda panels: self._parts(layout, panels))

    def _raw(self, first: int, stop: int) -> Array:
        """The bytes of a range of our rows. Those that lie near each other in the file are read together."""
        tensor, columns = self.tensor, self.columns
        if self.order is None and len(columns) == tensor.shape[-1]:
            return tensor.read(slice(first, stop))
        wanted = np.arange(first, stop) if self.order is None else self.order[first:stop]
        start, end = (column * tensor.row_bytes // tensor.shape[-1] for column in (columns.start, columns.stop))
        raw, places = np.empty((len(wanted), end - start), np.uint8), np.argsort(wanted)
        rows = wanted[places]
        is_cut = (np.diff(rows) > SKIPPED_ROWS) | (np.diff(rows * tensor.row_bytes // READ_BYTES) > 0)
        for some in np.split(places, np.flatnonzero(is_cut) + 1):
            low, high = int(wanted[some[0]]), int(wanted[some[-1]])
            raw[some] = tensor.read(slice(low, high + 1))[wanted[some] - low, start:end]
        return raw

    def _parts(self, layout: QuantizedLayout, panels: slice) -> Parts:
        first, stop, _ = panels.indices(layout.panels)
        raw = self._raw(first * PANEL, min(stop * PANEL, layout.rows))
        if layout.format.is_float:
            halves = raw.view(np.uint16)
            if (halves & EXPONENTS[self.form]).max() == EXPONENTS[self.form]:
                raise self.tensor.not_finite()
            halves = np.pad(halves, [(0, -len(halves) % PANEL), (0, halves.shape[1] % 2)])
            return {"codes": halves.view(np.int32).reshape(stop - first, PANEL, -1).swapaxes(1, 2)}
        if self.tensor.type in KEPT:
            blocks = blocks_of(self.form, raw)
        else:
            blocks = _as_blocks(self.tensor.values_of(raw), UNPACKED.get(self.tensor.type, Unpacked(self.form)))
        if not all(floats is None or np.isfinite(floats).all() for floats in (blocks.scales, blocks.minima)):
            raise self.tensor.not_finite()
        return layout.of_blocks(blocks)
