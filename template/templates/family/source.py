"""How the checkpoints of one `model_type` map to model.gutr, and back."""

from typing import Any

from uzaleat.interop import Config, Family, Stored

# For each of the model's sizes and settings: its name in config.json, and its value where that lacks it.
OPTIONS = {
    "hidden": ("hidden_size", 64),
    "layers": ("num_hidden_layers", 2),
    "vocab": ("vocab_size", 512),
    "context": ("max_position_embeddings", 128),
    "heads": ("num_attention_heads", 2),
}


def read_config(config: Config) -> dict[str, Any]:
    config.expect("hidden_act", "gelu_pytorch_tanh")  # refuse each option that the model does not implement
    return {ours: config.get(theirs, default) for ours, (theirs, default) in OPTIONS.items()}


def write_config(values: dict[str, Any]) -> dict[str, Any]:
    return {theirs: values[ours] for ours, (theirs, _) in OPTIONS.items()} | {"hidden_act": "gelu_pytorch_tanh"}


def stored(name: str) -> Stored:
    """Where a checkpoint has the weight that the model calls `name`. PyTorch holds a layer as [outputs, inputs]."""
    outside = {"embed": "model.embed_tokens", "head": "lm_head"}
    return Stored(outside.get(name, f"model.{name}") + ".weight", transposed=name != "embed")


FAMILY = Family(
    arch="{{ pack.entry }}",
    read_config=read_config,
    write_config=write_config,
    stored=stored,
    prefix="model.",
)
