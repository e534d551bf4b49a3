"""Phi-3 and Phi-4."""

from uzaleat.interop import Computed, Linear, Rotary
from uzaleat.interop.families import llama

FAMILY = llama.variation(
    "phi3",
    architecture="Phi3ForCausalLM",
    classifier=llama.FAMILY.classifier,
    gguf="phi3",
    code=r"modeling_phi3\.Phi3For\w+$",
    defaults={"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5}
    | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
    options=[
        *llama.SHAPE,
        llama.SILU,
        Rotary(("longrope", "su", "yarn"), is_partial=True, gguf_scalings=("longrope",)),  # three names for LongRoPE
        *llama.WINDOW,
        Computed(gguf=lambda values: {"attention.sliding_window": 0}),
    ],
    weights=[
        *llama.WEIGHTS,
        Linear("*.self_attn.qkv_proj", "blk.*.attn_qkv"),
        Linear("*.mlp.gate_up_proj", "blk.*.ffn_up"),
    ],
)
