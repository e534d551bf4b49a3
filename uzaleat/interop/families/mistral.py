"""Mistral and Ministral 3."""

from uzaleat.interop import Computed, Config, GgufKeys, Rotary
from uzaleat.interop.families import llama
from uzaleat.interop.options import Keys, Values
from uzaleat.interop.rotary import FIRST_CONTEXT, GGUF_FIRST_CONTEXT, rope_section

DEFAULTS = {"intermediate_size": 14336, "num_key_value_heads": 8}
ROTARY = Rotary(gguf_scalings=("linear", "llama3", "yarn"))
OPTIONS = [*llama.SHAPE, llama.SILU, ROTARY, *llama.WINDOW]
SHARPENING = "llama_4_scaling_beta"


def _refuse_mixed_layers(config: Config, values: Values) -> Values:
    if "full_attention" in config.get("layer_types", []) and 0 < values["window"] < values["context"]:
        config.refuse("layer_types", "either all layers have the window, or none")
    return {}


MISTRAL = llama.variation(
    "mistral",
    architecture="MistralForCausalLM",
    classifier=llama.FAMILY.classifier,
    gguf="llama",
    defaults=DEFAULTS | {"max_position_embeddings": 131072, "sliding_window": 4096},
    options=[*OPTIONS, Computed(_refuse_mixed_layers)],
    weights=llama.INTERLEAVED,
)


def _read_sharpening(config: Config, values: Values) -> Values:
    if not (beta := (rope := rope_section(config)).get(SHARPENING, 0.0)):
        return {}
    return {"sharpening": beta, "rope_context": rope.get(FIRST_CONTEXT, values["context"])}


def _write_sharpening(values: Values) -> Keys:
    """transformers needs both numbers, even where they do nothing."""
    rope = {"rope_theta": values["rope_base"], **(ROTARY.scaling(values) or {"rope_type": "default"})}
    rope |= {SHARPENING: values["sharpening"], FIRST_CONTEXT: values["rope_context"] or values["context"]}
    return {"rope_parameters": rope, "rope_theta": ..., "rope_scaling": ...}


def _sharpening_keys(values: Values) -> Keys:
    keys = {"attention.temperature_scale": values["sharpening"]}
    return keys | {GGUF_FIRST_CONTEXT: values["rope_context"]} if values["sharpening"] else {}


def _sharpening_in(keys: GgufKeys, values: Values) -> Values:
    if not (beta := keys.get("attention.temperature_scale", 0.0)):
        return {}
    return {"sharpening": beta, "rope_context": keys.get(GGUF_FIRST_CONTEXT, values["context"])}


YARN = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, FIRST_CONTEXT: 16384, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL3 = llama.variation(
    "ministral3",
    architecture="Ministral3ForCausalLM",
    classifier=llama.FAMILY.classifier,
    gguf="mistral3",
    defaults=DEFAULTS
    | {"vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128, "max_position_embeddings": 262144}
    | {"rms_norm_eps": 1e-5, "rope_parameters": YARN | {SHARPENING: 0.1}},
    options=[*OPTIONS, Computed(_read_sharpening, _write_sharpening, _sharpening_keys, _sharpening_in)],
    weights=llama.INTERLEAVED,
)
