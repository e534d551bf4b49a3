"""GPT-2. Its checkpoints hold their matrices as we do."""

from typing import Any

from uzaleat.interop import Config, Family, Stored

TANH_FORMS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")


def read_config(config: Config) -> dict[str, Any]:
    config.expect("is_causal", True)
    config.expect("add_cross_attention", False)
    activation = config.expect("activation_function", *TANH_FORMS, "gelu", "relu", "silu")
    hidden = config.get("hidden_size", config.get("n_embd", 768))
    return {
        "hidden": hidden,
        "layers": config.get("num_hidden_layers", config.get("n_layer", 12)),
        "vocab": config.get("vocab_size", 50257),
        "context": config.get("max_position_embeddings", config.get("n_positions", 1024)),
        "heads": config.get("num_attention_heads", config.get("n_head", 12)),
        "intermediate": config.get("n_inner", 4 * hidden),
        "activation": "gelu_new" if activation in TANH_FORMS else activation,
        "scaled": config.get("scale_attn_weights", True),
        "scaled_by_layer": config.get("scale_attn_by_inverse_layer_idx", False),
        "norm_eps": config.get("layer_norm_epsilon", 1e-5),
        "tied": config.get("tie_word_embeddings", True),
    }


def write_config(values: dict[str, Any]) -> dict[str, Any]:
    return {
        "architectures": ["GPT2LMHeadModel"],
        "n_embd": values["hidden"],
        "n_layer": values["layers"],
        "vocab_size": values["vocab"],
        "n_positions": values["context"],
        "n_ctx": values["context"],
        "n_head": values["heads"],
        "n_inner": values["intermediate"],
        "activation_function": values["activation"],
        "scale_attn_weights": values["scaled"],
        "scale_attn_by_inverse_layer_idx": values["scaled_by_layer"],
        "layer_norm_epsilon": values["norm_eps"],
        "tie_word_embeddings": values["tied"],
        "embd_pdrop": values["dropout"],
        "resid_pdrop": values["dropout"],
        "attn_pdrop": 0.0,
    }


FAMILY = Family(
    "gpt2",
    read_config,
    write_config,
    stored=lambda name: Stored(name if name == "lm_head.weight" else f"transformer.{name}"),
    prefix="transformer.",
    tie=("transformer.wte.weight", "lm_head.weight"),
    unused=r"\.attn\.(masked_)?bias",
)
