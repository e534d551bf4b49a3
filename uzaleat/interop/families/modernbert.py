"""ModernBERT, with its head for masked tokens."""

from typing import Any

from uzaleat.interop import Config, Family, Stored
from uzaleat.interop.rotary import rope_type

GLOBAL, LOCAL = "full_attention", "sliding_attention"


def _global_every(config: Config, layers: int) -> int:
    kinds: list[str] = config.get("layer_types", [])
    if not kinds:
        return config.get("global_attn_every_n_layers", 3)
    every = [*kinds, GLOBAL].index(GLOBAL, 1)
    if len(kinds) != layers or kinds != [LOCAL if layer % every else GLOBAL for layer in range(layers)]:
        config.refuse("layer_types", "the layers with full attention must be evenly spaced, from the first")
    return every


def _rope_base(config: Config, kind: str, old_name: str, default: float) -> float:
    rope = config.section("rope_parameters").section(kind)
    rope_type(rope)
    return rope.get("rope_theta", config.get(old_name, default))


def read_config(config: Config) -> dict[str, Any]:
    config.expect("hidden_activation", "gelu")
    config.expect("classifier_activation", "gelu")
    rope_type(config.section("rope_scaling"))
    layers = config.get("num_hidden_layers", 22)
    return {
        "hidden": config.get("hidden_size", 768),
        "layers": layers,
        "vocab": config.get("vocab_size", 50368),
        "context": config.get("max_position_embeddings", 8192),
        "heads": config.get("num_attention_heads", 12),
        "intermediate": config.get("intermediate_size", 1152),
        "global_every": _global_every(config, layers),
        "window": config.get("sliding_window", config.get("local_attention", 128) // 2),
        "rope_base": _rope_base(config, GLOBAL, "global_rope_theta", 160000.0),
        "local_rope_base": _rope_base(config, LOCAL, "local_rope_theta", 10000.0),
        "attention_bias": config.get("attention_bias", False),
        "mlp_bias": config.get("mlp_bias", False),
        "norm_bias": config.get("norm_bias", False),
        "head_bias": config.get("classifier_bias", False),
        "decoder_bias": config.get("decoder_bias", True),
        "norm_eps": config.get("norm_eps", 1e-5),
        "tied": config.get("tie_word_embeddings", True),
    }


def write_config(values: dict[str, Any]) -> dict[str, Any]:
    return {
        "architectures": ["ModernBertForMaskedLM"],
        "hidden_size": values["hidden"],
        "num_hidden_layers": values["layers"],
        "vocab_size": values["vocab"],
        "max_position_embeddings": values["context"],
        "num_attention_heads": values["heads"],
        "intermediate_size": values["intermediate"],
        "global_attn_every_n_layers": values["global_every"],
        "local_attention": 2 * values["window"],
        "global_rope_theta": values["rope_base"],
        "local_rope_theta": values["local_rope_base"],
        "attention_bias": values["attention_bias"],
        "mlp_bias": values["mlp_bias"],
        "norm_bias": values["norm_bias"],
        "classifier_bias": values["head_bias"],
        "decoder_bias": values["decoder_bias"],
        "norm_eps": values["norm_eps"],
        "tie_word_embeddings": values["tied"],
        "cls_token_id": None,  # else the published model's, which a small vocabulary lacks
        "sep_token_id": None,
    }


FAMILY = Family(
    "modernbert",
    read_config,
    write_config,
    stored=lambda name: Stored(name, name.endswith((".Wqkv.weight", ".Wi.weight", ".Wo.weight", ".dense.weight"))),
    prefix="model.",
    tie=("model.embeddings.tok_embeddings.weight", "decoder.weight"),
)
