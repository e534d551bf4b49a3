"""Granite 3."""

from uzaleat.interop import Computed, GgufKeys, Ignored, Option
from uzaleat.interop.families import llama
from uzaleat.interop.options import Values, head_width


def _read_gguf(keys: GgufKeys, values: Values) -> Values:
    keys.expect("rope.scaling.finetuned", True)  # which here says whether there are rotary positions at all
    return {} if "attention.scale" in keys.values else {"attention_scale": max(head_width(values), 1) ** -0.5}


FAMILY = llama.variation(
    "granite",
    architecture="GraniteForCausalLM",
    gguf="granite",
    options=[
        *llama.OPTIONS,
        *llama.BIASES,
        Option("embedding_scale", "embedding_multiplier", 1.0, "embedding_scale", gguf_optional=True),
        Option("attention_scale", "attention_multiplier", 1.0, "attention.scale", gguf_optional=True),
        Option("residual_scale", "residual_multiplier", 1.0, "residual_scale", gguf_optional=True),
        Option("logit_divisor", "logits_scaling", 1.0, "logit_scale"),
        Computed(gguf_reader=_read_gguf),
        Ignored(r"ssm\..*"),  # in the dense models of Granite 4
    ],
    weights=llama.INTERLEAVED,
)
