"""What the options and weights of model.gutr are called in checkpoints of one `model_type`, and in GGUF."""

from uzaleat.interop import Fixed, Option, Weight
from uzaleat.interop.families import llama

FAMILY = llama.variation(
    "{{ pack.entry }}",
    gguf="qwen3",  # the architecture in llama.cpp that computes the same; leave it out if there is none
    defaults={"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2},  # where a config.json has none
    options=[
        *llama.OPTIONS,
        Option("attention_bias", "attention_bias", False, gguf_runs_default=True),
        Fixed("use_sliding_window", False),  # refuse each option that the model does not implement
    ],
    weights=[
        *llama.WEIGHTS,
        Weight("*.self_attn.query_norm", "blk.*.attn_q_norm"),
        Weight("*.self_attn.key_norm", "blk.*.attn_k_norm"),
    ],
)
