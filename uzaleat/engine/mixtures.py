"""GGUF's named mixtures of formats, such as q4_k_m: which of a model's matrices is held in which.

They are chosen as llama-quantize chooses, but from the weights' own names, so they serve any model.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from uzaleat.engine.trace import Trace
from uzaleat.graph.formats import FORMATS, Form


class Mixture(NamedTuple):
    usual: Form
    favoured: Form  # for the value and down projections of about half the layers
    head: Form


MIXTURES = {
    "q8_0": Mixture("q8_0", "q8_0", "q8_0"),
    "q6_k": Mixture("q6_k", "q6_k", "q6_k"),
    "q5_k_m": Mixture("q5_k", "q6_k", "q6_k"),
    "q4_k_m": Mixture("q4_k", "q6_k", "q6_k"),
    "q4_0": Mixture("q4_0", "q4_0", "q6_k"),
}
QUANTIZATIONS = ("int8", *MIXTURES)  # what --quantize takes
# For rows that are no multiple of 256 long. Rows that are no multiple of 32 take f16.
FALLBACKS: dict[Form, Form] = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}

# The ends of names. A projection that gives queries and keys as well as values counts as one of values.
VALUES = r"v_proj|v_lin|wv|self\.value|\w*qkv\w*|c_attn|query_key_value"
DOWN = r"down|down_proj|mlp\.(c_proj|Wo|fc2)|feed_forward\.w2|ffn\.lin2|(?<!attention\.)output\.dense"
NEVER_IN_BLOCKS = r"att\.[wavg][12]|per_layer_model_projection"  # RWKV-7's bottlenecks, and Gemma's


def _ends_in(pattern: str, name: str) -> bool:
    return bool(re.search(rf"(^|\.)({pattern})(\.weight)?$", name))


def _favoured(names: list[str]) -> set[str]:
    """Of one projection in each layer: the first and last eighth, and every third between them."""
    names = sorted(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
    first, last = len(names) // 8, 7 * len(names) // 8
    return {name for i, name in enumerate(names) if not first <= i < last or (i - first) % 3 == 2}


def suited(form: Form, columns: int) -> Form:
    """That form, or else one at least as exact in which GGUF can hold rows of this length."""
    return next((one for one in (form, FALLBACKS.get(form, form)) if FORMATS[one].suits(columns)), "f16")


def mixture(name: str, trace: Trace, columns: Mapping[str, int] | None = None) -> dict[str, Form]:
    """The form of each of `trace.matrices`, by the weight's name; or of the weights whose `columns` are given."""
    chosen, matrices = MIXTURES[name], columns or {one: held.columns for one, held in trace.matrices.items()}
    forms = dict.fromkeys(matrices, chosen.usual)
    for projection in VALUES, DOWN:
        forms |= dict.fromkeys(_favoured([one for one in matrices if _ends_in(projection, one)]), chosen.favoured)
    forms |= {one: chosen.head for one in matrices if trace.roles.get(one) == "head"}
    forms |= {one: "f16" for one in matrices if _ends_in(NEVER_IN_BLOCKS, one)}
    return {one: suited(form, matrices[one]) for one, form in forms.items()}


def rounded_again(before: Mapping[str, Form], after: Mapping[str, Form]) -> str | None:
    """A warning, if matrices that are in blocks already are to take another form."""
    again = [form for name, form in before.items() if after.get(name, form) != form and not FORMATS[form].is_float]
    if not again:
        return None
    return (
        f"{len(again)} of its matrices are in {' and '.join(sorted(set(again)))} already, and are quantized again, "
        "which adds to their error; start from the unquantized model if you have it"
    )
