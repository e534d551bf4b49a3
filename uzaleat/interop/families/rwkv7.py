"""RWKV-7, as the library flash-linear-attention (fla) stores it, and as the single files of RWKV's own programs do."""

from dataclasses import replace

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.interop.config import Config
from uzaleat.interop.family import Family
from uzaleat.interop.gguf.keys import GgufKeys
from uzaleat.interop.options import Computed, Fixed, Ignored, Keys, Option, Values, head_width, llama_cpp_refusal
from uzaleat.interop.weights import Linear, Reshaped, Stacked, Weight

HEAD_WIDTH, NORM_EPS = 64, 1e-5
HEAD_EPS = 64e-5  # of the norm of each head. In fla it grows with the head's width, and elsewhere it is always this
BLENDS = "rwkvag"  # in the order in which they are stacked
RANKS = {"w": "decay_low_rank_dim", "a": "a_low_rank_dim", "v": "v_low_rank_dim", "g": "gate_low_rank_dim"}
PROJECTIONS = {"receptance": "r_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj"}
VECTOR = 1, 1, -1


def _head_eps(width: int) -> float:
    return float(f"{width}e-5")


def _read_widths(config: Config, values: Values) -> Values:
    """Where a config has both, fla goes by the width of a head, and some published counts of heads are wrong."""
    hidden = values["hidden"]
    is_counted = config.values.get("head_dim", HEAD_WIDTH) is None
    width = hidden // config.get("num_heads", 1) if is_counted else config.get("head_dim", HEAD_WIDTH)
    if not width or hidden % width:
        config.refuse("num_heads" if is_counted else "head_dim", f"the heads must add up to the width of {hidden}")
    config.expect("value_dim", hidden, [hidden] * min(values["layers"], 2**16))
    usual = -(-int(hidden * min(config.get("hidden_ratio", 4.0), 2**31)) // 32) * 32
    intermediate = config.get("intermediate_size", usual)
    return {"heads": hidden // width, "intermediate": intermediate, "head_eps": _head_eps(width)}


def _write_widths(values: Values) -> Keys:
    if values["head_eps"] != _head_eps(width := head_width(values)):
        raise UzaleatError(
            f"fla normalises heads of {width} with an epsilon of {_head_eps(width):g}, and this model has "
            f"{values['head_eps']:g}; use --format pth, or train with heads of {HEAD_WIDTH}"
        )
    return {"head_dim": width, "num_heads": values["heads"], "intermediate_size": values["intermediate"]}


def idle_weights(values: Values) -> dict[str, tuple[int, ...]]:
    """The first layer has no values of an earlier one to mix in, but other programs want weights for that."""
    hidden, rank = values["hidden"], values["value_rank"]
    return {"v0": (1, 1, hidden), "v1": (hidden, rank), "v2": (rank, hidden)}


def _gguf_keys(values: Values) -> Keys:
    if head_width(values) % HEAD_WIDTH or values["head_eps"] != HEAD_EPS:  # its kernel takes whole vectors
        raise llama_cpp_refusal(f"heads of {head_width(values)} and head_eps = {values['head_eps']:g}")
    idle = idle_weights(values | {"value_rank": values["rate_rank"]})
    shapes = {part: shape[-1:] if part == "v0" else shape[::-1] for part, shape in idle.items()}
    return {
        "context_length": max(values["context"], 2**20),  # it has no limit
        "feed_forward_length": values["intermediate"],
        "attention.head_count": 0,
        "attention.layer_norm_epsilon": NORM_EPS,
        "wkv.head_size": head_width(values),
        **{f"blk.0.time_mix_{part}.weight": np.zeros(shape, np.float32) for part, shape in shapes.items()},
    }


def _widths_in(keys: GgufKeys, values: Values) -> Values:
    keys.expect("attention.layer_norm_epsilon", NORM_EPS)
    keys.expect("token_shift_count", 2)
    heads = max(values["hidden"] // keys.need("wkv.head_size", 1), 1)
    return {"heads": heads, "intermediate": keys.need("feed_forward_length", 1), "head_eps": HEAD_EPS}


def _time_mix(kind: type[Weight], name: str, gguf: str, hf: str = "") -> Weight:
    return kind(f"*.att.{name}", f"blk.*.time_mix_{gguf}", hf=f"model.layers.*.attn.{hf or name}")


FAMILY = Family(
    "rwkv7",
    architecture="RWKV7ForCausalLM",
    gguf="rwkv7",
    code=r"\.RWKV7(Model|ForCausalLM)$",
    options=[
        Option("hidden", "hidden_size", 2048, "embedding_length"),
        Option("layers", "num_hidden_layers", 24, "block_count"),
        Option("vocab", "vocab_size", 32000),
        Option("context", "max_position_embeddings", 2048),
        Option("decay_rank", RANKS["w"], 64, "attention.decay_lora_rank"),
        Option("rate_rank", RANKS["a"], 64, "attention.iclr_lora_rank"),
        Option("value_rank", RANKS["v"], 16, "attention.value_residual_mix_lora_rank"),
        Option("gate_rank", RANKS["g"], 128, "attention.gate_lora_rank"),
        Computed(_read_widths, _write_widths, _gguf_keys, _widths_in),
        Ignored(r"attention\.head_count", r"blk\.0\.time_mix_v[012]\.weight"),
        Fixed("hidden_act", "sqrelu"),
        Fixed("norm_eps", NORM_EPS),
        Fixed("norm_first", True),
        Fixed("norm_bias", True),
        Fixed("tie_word_embeddings", False),
        Fixed("attn", None),
    ],
    weights=[
        Weight("emb", "token_embd", hf="model.embeddings"),
        Weight("*.ln0", "token_embd_norm", hf="model.layers.*.pre_norm"),
        Weight("*.ln1", "blk.*.attn_norm", hf="model.layers.*.attn_norm"),
        *(replace(_time_mix(Stacked, f"x_{part}", "lerp_fused.weight"), dims=VECTOR) for part in BLENDS),
        *(_time_mix(Linear, name, name, hf) for name, hf in PROJECTIONS.items()),
        *(_time_mix(Weight, f"{part}0", f"{part}0.weight", f"{part}_lora.lora.2.bias") for part in "wav"),
        *(_time_mix(Linear, f"{part}1", f"{part}1.weight", f"{part}_lora.lora.0.weight") for part in RANKS),
        *(_time_mix(Linear, f"{part}2", f"{part}2.weight", f"{part}_lora.lora.2.weight") for part in RANKS),
        *(_time_mix(Weight, name, f"{name}.weight") for name in ("k_k", "k_a")),
        replace(_time_mix(Weight, "r_k", "r_k.weight"), to_gguf=[Reshaped(-1)]),
        _time_mix(Weight, "ln_x", "ln", "g_norm"),
        Weight("*.ln2", "blk.*.attn_norm_2", hf="model.layers.*.ffn_norm"),
        Weight("*.ffn.x_k", "blk.*.channel_mix_lerp_k.weight", hf="model.layers.*.ffn.x_k"),
        Linear("*.ffn.key", "blk.*.channel_mix_key", hf="model.layers.*.ffn.key"),
        Linear("*.ffn.value", "blk.*.channel_mix_value", hf="model.layers.*.ffn.value"),
        Weight("ln_out", "output_norm", hf="model.norm"),
        Linear("head", "output", hf="lm_head"),
    ],
    prefix="model.",
)

# The single files have the model's own names. ai00's .st turns the low-rank matrices round.
_VECTORS = [*(f"x_{part}" for part in BLENDS), "w0", "a0", "v0", "k_k", "k_a"]
PTH = replace(
    FAMILY,
    options=[*FAMILY.options, Computed(lambda config, values: {"head_eps": HEAD_EPS})],
    weights=[*(Weight(name, dims=VECTOR) for name in _VECTORS), *map(Linear, [*PROJECTIONS, "head"])],
    unused=r"^blocks\.0\.att\.v[012]",
)
AI00 = replace(PTH, weights=[*PTH.weights, *(Linear(f"{part}{side}") for part in RANKS for side in "12")])
