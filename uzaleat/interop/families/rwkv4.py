"""RWKV-4, as transformers stores it."""

from uzaleat.interop import Computed, Family, Option, Weight

FAMILY = Family(
    "rwkv4",
    architecture="RwkvForCausalLM",
    options=[
        Option("hidden", "hidden_size", 4096),
        Option("layers", "num_hidden_layers", 32),
        Option("vocab", "vocab_size", 50277),
        Option("context", ("max_position_embeddings", "context_length"), 1024),
        Option("attention_width", "attention_hidden_size", lambda values: values["hidden"]),
        Option("intermediate", "intermediate_size", lambda values: 4 * values["hidden"]),
        Option("norm_eps", "layer_norm_epsilon", 1e-5),
        Option("tied", "tie_word_embeddings", False),
        Computed(writer=lambda values: {"rescale_every": 0}),  # which only keeps fp16 from overflowing
    ],
    weights=[Weight(f"time_mix_{part}", dims=(1, 1, -1)) for part in ("key", "value", "receptance")],
    prefix="rwkv.",
    tie=("rwkv.embeddings.weight", "head.weight"),
)
