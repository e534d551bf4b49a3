"""The type in which each tensor of an export is written, and its bytes in that type."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import prod

import numpy as np

from uzaleat.engine.mixtures import MIXTURES, mixture, rounded_again, suited
from uzaleat.graph.formats import FORMATS, Form
from uzaleat.graph.merging import bands
from uzaleat.graph.rounding import rounding_of
from uzaleat.graph.tensor import Array
from uzaleat.interop.exporting import Export
from uzaleat.interop.gguf.blocks import BLOCK_TYPES, bytes_of
from uzaleat.interop.tensors import Tensor, narrowed_pieces

FLOATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
BLOCKS = {form.upper(): form for form in BLOCK_TYPES}
ADDED_WHOLE = ("position_embd.weight", "token_types.weight")  # matrices that llama.cpp takes only in fp32


def _columns(tensor: Tensor) -> int:
    """Blocks cannot lie across its parts."""
    return tensor.shape[-1] // max(len(tensor.parts), 1)


def _own_forms(model: Export, columns: Mapping[str, int]) -> dict[str, Form]:
    """Floats count only if a GGUF had them. Others may have been narrowed just to save memory."""
    held = {name: stored.held.form for name, stored in model.pretrained.stored.items() if name in columns}
    kept = {*BLOCK_TYPES, *("f16", "bf16") * bool(model.pretrained.gguf_type)}
    return {name: suited(form, columns[name]) for name, form in held.items() if form in kept}


def _forms(model: Export, columns: Mapping[str, int]) -> tuple[dict[str, Form], str | None]:
    """By the model's names, of the matrices that are not written in its dtype; and the name of that mixture."""
    own, came_as = _own_forms(model, columns), model.pretrained.gguf_type or ""
    quantize = "q8_0" if model.quantize == "int8" else model.quantize
    if not quantize and model.is_dtype_chosen:
        return {}, None
    if not (quantize or own) and came_as not in ("", *FLOATS.values()):
        model.monitor.note(
            f"Its matrices left {came_as} to learn, and are written in F16, since rounding them back would undo small "
            f"changes; --quantize {came_as.lower() if came_as.lower() in MIXTURES else 'q4_k_m'} makes a smaller file."
        )
        return dict.fromkeys(columns, "f16"), None
    if not quantize or (own and quantize.upper() == came_as):
        return own, came_as if own and not came_as.startswith(("IQ1", "IQ2", "IQ3", "TQ", "MX", "Q1")) else None
    forms = mixture(quantize, model.trace, columns)
    if warning := rounded_again(own, forms):
        model.monitor.warning(warning)
    if wide := [length for length in columns.values() if not FORMATS["q8_0"].suits(length)]:
        model.monitor.warning(
            f"{len(wide)} of {len(columns)} matrices stay in {model.dtype}: blocks need rows that are a multiple of "
            f"32 long, and theirs are {' and '.join(map(str, sorted(set(wide))))}"
        )
    return {name: form for name, form in forms.items() if form in BLOCK_TYPES}, quantize.upper()


def types_of(model: Export, tensors: Sequence[Tensor]) -> tuple[dict[str, str], str]:
    """GGUF's name for the type of each tensor, and for that of the file. Only matrices are narrowed."""
    matrices = [t for t in tensors if t.is_matrix and t.name not in ADDED_WHOLE and not (t.row and t.row.is_float32)]
    forms, file_type = _forms(model, {one.weight: _columns(one) for one in matrices if one.parts})
    types = {one.name: "F32" for one in tensors}
    types |= {one.name: forms.get(one.weight, FLOATS[model.dtype]).upper() for one in matrices}
    sizes = Counter({FLOATS[model.dtype]: 0})
    for one in matrices:
        sizes[types[one.name]] += prod(one.shape)
    commonest = sizes.most_common(1)[0][0]
    return types, file_type or commonest + "_M" * (commonest in ("Q3_K", "Q4_K", "Q5_K"))


def _in_blocks(tensor: Tensor, form: Form) -> Iterator[Array]:
    left = tensor.shape[0]
    for parts in zip(*(bands(read(), form) for read in tensor.parts), strict=True):
        yield (rows := np.hstack([bytes_of(form, blocks, _columns(tensor)) for blocks in parts])[:left])
        left -= len(rows)


def bytes_in(model: Export, tensor: Tensor, kind: str) -> Iterator[Array]:
    """Some rows at a time. Rows in another order are first put together, in their few bits."""
    if not (form := BLOCKS.get(kind)):
        yield from narrowed_pieces(model, tensor, next(dtype for dtype, name in FLOATS.items() if name == kind))
        return
    with rounding_of(tensor.name):
        pieces = _in_blocks(tensor, form)
        yield from pieces if tensor.order is None else [np.vstack([*pieces])[tensor.order]]
