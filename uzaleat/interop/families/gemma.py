"""The text models of Gemma 3 and Gemma 4."""

from dataclasses import replace

import numpy as np

from uzaleat.interop import (
    Computed,
    Config,
    Fixed,
    GgufKeys,
    Ignored,
    LayerTypes,
    Limit,
    Linear,
    Option,
    PlusOne,
    Rotary,
    Weight,
)
from uzaleat.interop.families import llama
from uzaleat.interop.options import (
    Keys,
    Values,
    every,
    head_width,
    interval_of,
    layer_types,
    llama_cpp_refusal,
    pattern_of,
    shortest_pattern,
)
from uzaleat.interop.rotary import SHARE, rope_type

SLIDING, FULL = "sliding_attention", "full_attention"
GGUF_PATTERN = "attention.sliding_window_pattern"
DEFAULTS = {"hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4}
DEFAULTS |= {"head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": True}
OPTIONS = [
    *llama.SHAPE,
    llama.NO_GGUF_BIAS,
    Fixed("hidden_activation", "gelu_pytorch_tanh", "gelu_new"),
    LayerTypes({SLIDING: "s", FULL: "f"}, every("sliding_window_pattern", 6, "sf")),
    Limit("logit_cap", "final_logit_softcapping", 0.0, "final_logit_softcapping", gguf_optional=True),
    Computed(lambda config, values: {"fits_fp16": False}),
]
WEIGHTS = [*llama.WEIGHTS, *llama.POST_NORMS]


def _local_base(config: Config) -> float:
    rope = config.section("rope_parameters").section(SLIDING)
    rope_type(rope)
    return rope.get("rope_theta", config.get("rope_local_base_freq", 10000.0))


class TwoBases(Rotary):
    """The layers with a window have a base of their own, and no scaling."""

    def read(self, config: Config, values: Values) -> Values:
        rope = config.section("rope_scaling").over(config.section("rope_parameters").section(FULL).values)
        return self.read_from(rope, config, values) | {"local_rope_base": _local_base(config)}

    def write(self, values: Values) -> Keys:
        return super().write(values) | {"rope_local_base_freq": values["local_rope_base"]}

    def write_gguf(self, values: Values) -> Keys:
        return super().write_gguf(values) | {"rope.freq_base_swa": values["local_rope_base"]}

    def read_gguf(self, keys: GgufKeys, values: Values) -> Values:
        return super().read_gguf(keys, values) | {"local_rope_base": keys.get("rope.freq_base_swa", 10000.0)}


def _gguf_divisor(values: Values) -> int:
    """llama.cpp has no key for the scale of the scores, and knows the 27B model's by its layers."""
    return int(values["hidden"] // values["heads"] if values["layers"] == 62 else head_width(values))


def _gemma3_keys(values: Values) -> Keys:
    if (values["score_divisor"] or head_width(values)) != (usual := _gguf_divisor(values)):
        raise llama_cpp_refusal(f"a score_divisor other than {usual}")
    return {GGUF_PATTERN: interval_of(values, "sf")}


def _listed_types(keys: GgufKeys, values: Values) -> str:
    return "".join("s" if slides else "f" for slides in keys.by_layer(GGUF_PATTERN, values["layers"]))


def _gemma3_in(keys: GgufKeys, values: Values) -> Values:
    if type(keys.values.get(GGUF_PATTERN, 6)) is int:
        types = pattern_of(keys.get(GGUF_PATTERN, 6), "sf", values)
    else:
        types = shortest_pattern(_listed_types(keys, values))
    has_window = "attention.sliding_window" in keys.values
    return {"score_divisor": _gguf_divisor(values), "layer_types": types if has_window else "f"}


GEMMA3 = llama.variation(
    "gemma3_text",
    architecture="Gemma3ForCausalLM",
    classifier=llama.FAMILY.classifier,
    gguf="gemma3",
    defaults=DEFAULTS | {"vocab_size": 262208, "num_hidden_layers": 26, "rope_theta": 1e6},
    options=[
        *OPTIONS,
        llama.DIVIDING_HEADS,
        TwoBases(),
        Option("window", "sliding_window", 4096, "attention.sliding_window", gguf_optional=True),
        Fixed("use_bidirectional_attention", False),
        Fixed("attn_logit_softcapping", None),
        Computed(
            lambda config, _: {"score_divisor": config.get("query_pre_attn_scalar", 256)},
            lambda values: {"query_pre_attn_scalar": values["score_divisor"] or head_width(values)},
            _gemma3_keys,
            _gemma3_in,
        ),
    ],
    weights=[replace(row, to_gguf=[PlusOne()]) if "norm" in row.name else row for row in WEIGHTS],
)


def _gemma4_types(values: Values) -> str:
    return layer_types(values)[:-1] + "f"


def _read_full_layers(config: Config, values: Values) -> Values:
    """Their heads are given by two options, or in newer configs for each such layer."""
    width = config.get("global_head_dim", 512)
    keys = config.get("num_global_key_value_heads", 0) * values["keys_are_values"]
    if config.values["per_layer_config"] is not None:
        listed = config.section("per_layer_config")
        own = listed.section(next(iter(listed.values), ""))
        width, keys = own.get("head_dim", 0), own.get("num_key_value_heads", 0)
        expected = {str(layer): own.values for layer, kind in enumerate(_gemma4_types(values)) if kind == "f"}
        given = {layer.lstrip("0") or "0": options for layer, options in listed.values.items()}
        if (given and given != expected) or own.values.keys() - {"head_dim", "num_key_value_heads"}:
            config.refuse("per_layer_config", "only the heads of the layers with full attention may differ, all alike")
    rope = config.section("rope_parameters").section(FULL)
    is_partial = rope_type(rope, "proportional") == "proportional"
    rope.expect("factor", 1)
    found: Values = {"full_head_dim": width, "full_kv_heads": keys, "local_rope_base": _local_base(config)}
    return found | {"rope_base": rope.get("rope_theta", 1e6), "rope_share": rope.get(SHARE, 1.0) if is_partial else 1.0}


def _full_heads(values: Values) -> tuple[int, int]:
    return values["full_kv_heads"] or values["kv_heads"], values["full_head_dim"] or head_width(values)


def _write_full_layers(values: Values) -> Keys:
    (keys, width), types = _full_heads(values), _gemma4_types(values)
    full = {"rope_type": "proportional", "rope_theta": values["rope_base"], SHARE: values["rope_share"]}
    written: Keys = {
        "layer_types": [FULL if kind == "f" else SLIDING for kind in types],
        "rope_parameters": {FULL: full, SLIDING: {"rope_type": "default", "rope_theta": values["local_rope_base"]}},
        "global_head_dim": width,
        "num_global_key_value_heads": values["full_kv_heads"] or None,
        "vocab_size_per_layer_input": values["vocab"],
    }
    if keys != values["kv_heads"] and not values["keys_are_values"]:  # then transformers ignores the option above
        own = {"head_dim": width, "num_key_value_heads": keys}
        written["per_layer_config"] = {str(layer): own for layer, kind in enumerate(types) if kind == "f"}
    return written


def _gemma4_keys(values: Values) -> Keys:
    (keys, width), types = _full_heads(values), _gemma4_types(values)
    first_sharing, narrow = len(types) - values["shared_layers"], values["intermediate"]
    if values["shared_layers"] and not types[:first_sharing].endswith("sf"):
        raise llama_cpp_refusal("shared_layers that do not follow a sliding layer and a full one")
    widths = [narrow * (1 + (values["wide_shared_layers"] and i >= first_sharing)) for i in range(len(types))]
    is_turning = np.arange(width // 2) < int(values["rope_share"] * width / 2)
    return {
        "feed_forward_length": widths,
        "attention.head_count_kv": [keys if kind == "f" else values["kv_heads"] for kind in types],
        GGUF_PATTERN: [kind == "s" for kind in types],
        **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), width),
        **dict.fromkeys(
            ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), head_width(values)
        ),
        "rope.freq_base": values["rope_base"],
        "rope.freq_base_swa": values["local_rope_base"],
        "rope_freqs.weight": np.where(is_turning, 1, 1e30),
    }


def _gemma4_in(keys: GgufKeys, values: Values) -> Values:
    """The lists of widths need no check here, since the tensors' shapes are checked."""
    types = _listed_types(keys, values)
    if not types.endswith("f"):
        keys.refuse(GGUF_PATTERN, "the last layer must have full attention")
    heads, widths = (keys.by_layer(key, len(types)) for key in ("attention.head_count_kv", "feed_forward_length"))
    width, local_width = keys.need("attention.key_length", 1), keys.need("attention.key_length_swa", 1)
    local_heads, divisors = heads[max(types.find("s"), 0)], keys.numbers("rope_freqs.weight")
    turning = width // 2 if divisors is None else int((divisors == 1).sum())
    is_exact = int(2 * turning / width * width / 2) == turning
    return {
        "layer_types": shortest_pattern(types),
        "intermediate": widths[0],
        "wide_shared_layers": widths[-1] != widths[0],
        "head_dim": local_width,
        "kv_heads": local_heads,
        "full_head_dim": width,
        "full_kv_heads": 0 if heads[-1] == local_heads else heads[-1],
        "keys_are_values": not any(
            f"blk.{types.index('f')}.attn_{name}.weight" in keys.tensors for name in ("v", "qkv")
        ),
        "rope_base": keys.get("rope.freq_base", 10000.0),
        "local_rope_base": keys.get("rope.freq_base_swa", 10000.0),
        "rope_share": (2 * turning + (not is_exact)) / width,
    }


GEMMA4 = llama.variation(
    "gemma4_text",
    architecture="Gemma4ForCausalLM",
    gguf="gemma4",
    defaults=DEFAULTS
    | {"vocab_size": 262144, "num_hidden_layers": 30, "hidden_size_per_layer_input": 256, "per_layer_config": None}
    | {"rope_parameters": {FULL: {"rope_type": "proportional", SHARE: 0.25}}},
    options=[
        *OPTIONS,
        Option("window", "sliding_window", 512, "attention.sliding_window"),
        Option("keys_are_values", "attention_k_eq_v", False),
        Option("shared_layers", "num_kv_shared_layers", 0, "attention.shared_kv_layers", gguf_optional=True),
        Option("wide_shared_layers", "use_double_wide_mlp", False),
        Option(
            "layer_embedding", "hidden_size_per_layer_input", 0, "embedding_length_per_layer_input", gguf_optional=True
        ),
        Fixed("use_bidirectional_attention", None, "vision"),
        Fixed("enable_moe_block", False),
        Computed(_read_full_layers, _write_full_layers, _gemma4_keys, _gemma4_in),
        Ignored(tensors=r"blk\.\d+\.attn_[kv](_norm)?\.weight"),  # of the layers that share
    ],
    weights=[
        *WEIGHTS,
        Weight("*.embed_tokens", "per_layer_token_embd", hf="model.embed_tokens_per_layer"),
        Linear("per_layer_model_projection", "per_layer_model_proj"),
        Weight("per_layer_projection_norm", "per_layer_proj_norm"),
        Linear("*.per_layer_input_gate", "blk.*.inp_gate"),
        Linear("*.per_layer_projection", "blk.*.proj"),
        Weight("*.post_per_layer_input_norm", "blk.*.post_norm"),
        Weight("*.layer_scalar", "blk.*.layer_output_scale.weight"),
    ],
    unused=r"\.self_attn\.[kv]_(proj|norm)\.weight",  # of the layers that share, in the first published files
)

# The 12B model's. It is exported as the other, which computes the same.
GEMMA4_UNIFIED = replace(
    GEMMA4,
    defaults={**GEMMA4.defaults, "hidden_size_per_layer_input": 0, "max_position_embeddings": 262144}
    | {"sliding_window": 1024},
)
