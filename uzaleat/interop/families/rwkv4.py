"""RWKV-4, as transformers stores it. Its `rescale_every` only keeps fp16 from overflowing."""

from typing import Any

from uzaleat.interop import Config, Family, Stored


def read_config(config: Config) -> dict[str, Any]:
    hidden = config.get("hidden_size", 4096)
    return {
        "hidden": hidden,
        "layers": config.get("num_hidden_layers", 32),
        "vocab": config.get("vocab_size", 50277),
        "context": config.get("max_position_embeddings", config.get("context_length", 1024)),
        "attention_width": config.get("attention_hidden_size", hidden),
        "intermediate": config.get("intermediate_size", 4 * hidden),
        "norm_eps": config.get("layer_norm_epsilon", 1e-5),
        "tied": config.get("tie_word_embeddings", False),
    }


def write_config(values: dict[str, Any]) -> dict[str, Any]:
    return {
        "architectures": ["RwkvForCausalLM"],
        "hidden_size": values["hidden"],
        "num_hidden_layers": values["layers"],
        "vocab_size": values["vocab"],
        "context_length": values["context"],
        "attention_hidden_size": values["attention_width"],
        "intermediate_size": values["intermediate"],
        "layer_norm_epsilon": values["norm_eps"],
        "tie_word_embeddings": values["tied"],
        "rescale_every": 0,
    }


FAMILY = Family(
    "rwkv4",
    read_config,
    write_config,
    stored=lambda name: Stored(name, unit_axes=2 if ".time_mix_" in name else 0),
    prefix="rwkv.",
    tie=("rwkv.embeddings.weight", "head.weight"),
)
