"""Llama, and the many models that share its layout."""

from typing import Any

from uzaleat.errors import UzaleatError
from uzaleat.interop import Config, Family, Stored


def rope_type(rope: Config, *implemented: str) -> str:
    rope.expect("partial_rotary_factor", 1)
    kind: str = rope.expect("rope_type" if "rope_type" in rope.values else "type", "default", *implemented)
    return kind


def _rotary(config: Config, context: int) -> dict[str, Any]:
    """Old configs have rope_theta and rope_scaling, and new ones have both within rope_parameters."""
    config.expect("partial_rotary_factor", 1)
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    kind = rope_type(rope, "dynamic", "linear", "llama3")  # dynamic scaling begins only past the context
    values: dict[str, Any] = {"rope_base": rope.get("rope_theta", config.get("rope_theta", 10000.0))}
    if kind in ("linear", "llama3"):
        values["rope_factor"] = rope.get("factor", 1.0)
    if kind == "llama3":
        first = "original_max_position_embeddings"
        values["rope_context"] = config.get(first, rope.get(first, context))
        values |= {"rope_low": rope.get("low_freq_factor", 1.0), "rope_high": rope.get("high_freq_factor", 4.0)}
    return values


def read_config(config: Config) -> dict[str, Any]:
    config.expect("is_causal", True)
    config.expect("hidden_act", "silu", "swish")
    hidden, heads = config.get("hidden_size", 4096), config.get("num_attention_heads", 32)
    context, head_dim = config.get("max_position_embeddings", 2048), config.get("head_dim", 0)
    if config.get("sliding_window", context) < context:
        config.refuse("sliding_window")
    return _rotary(config, context) | {
        "hidden": hidden,
        "layers": config.get("num_hidden_layers", 32),
        "vocab": config.get("vocab_size", 32000),
        "context": context,
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads", heads),
        "head_dim": 0 if head_dim * heads == hidden else head_dim,
        "intermediate": config.get("intermediate_size", 11008),
        "attention_bias": config.get("attention_bias", False),
        "mlp_bias": config.get("mlp_bias", False),
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "tied": config.get("tie_word_embeddings", False),
    }


def _scaling(values: dict[str, Any]) -> dict[str, Any] | None:
    if values["rope_factor"] == 1:
        return None
    if not values["rope_context"]:
        return {"rope_type": "linear", "factor": values["rope_factor"]}
    return {
        "rope_type": "llama3",
        "factor": values["rope_factor"],
        "original_max_position_embeddings": values["rope_context"],
        "low_freq_factor": values["rope_low"],
        "high_freq_factor": values["rope_high"],
    }


def write_config(values: dict[str, Any]) -> dict[str, Any]:
    if values["hidden"] % values["heads"]:
        raise UzaleatError("transformers needs a llama's width to be a multiple of its heads; use --format gguf")
    return {
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": values["hidden"],
        "num_hidden_layers": values["layers"],
        "vocab_size": values["vocab"],
        "max_position_embeddings": values["context"],
        "num_attention_heads": values["heads"],
        "num_key_value_heads": values["kv_heads"],
        "head_dim": values["head_dim"] or values["hidden"] // values["heads"],
        "intermediate_size": values["intermediate"],
        "hidden_act": "silu",
        "rope_theta": values["rope_base"],  # in the old layout, which every version reads
        "rope_scaling": _scaling(values),
        "attention_bias": values["attention_bias"],
        "mlp_bias": values["mlp_bias"],
        "rms_norm_eps": values["norm_eps"],
        "tie_word_embeddings": values["tied"],
    }


FAMILY = Family(
    "llama",
    read_config,
    write_config,
    stored=lambda name: Stored(name, transposed=name.endswith(("_proj.weight", "lm_head.weight"))),
    prefix="model.",
    tie=("model.embed_tokens.weight", "lm_head.weight"),
    unused=r"\.inv_freq",
)
