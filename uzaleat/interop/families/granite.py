"""Granite 3."""

from uzaleat.interop import Option
from uzaleat.interop.families import llama

FAMILY = llama.variation(
    "granite",
    architecture="GraniteForCausalLM",
    gguf="granite",
    options=[
        *llama.OPTIONS,
        *llama.BIASES,
        Option("embedding_scale", "embedding_multiplier", 1.0, "embedding_scale"),
        Option("attention_scale", "attention_multiplier", 1.0, "attention.scale"),
        Option("residual_scale", "residual_multiplier", 1.0, "residual_scale"),
        Option("logit_divisor", "logits_scaling", 1.0, "logit_scale"),
    ],
    weights=llama.INTERLEAVED,
)
