"""The row of a family's table for rotary positions and their scalings: the settings of `Rotary` in layers.gutr."""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop.config import Config
from uzaleat.interop.gguf.keys import GgufKeys
from uzaleat.interop.options import Keys, Row, Values, head_width, llama_cpp_refusal

FIRST_CONTEXT = "original_max_position_embeddings"
SHARE = "partial_rotary_factor"
GGUF_FIRST_CONTEXT = "rope.scaling.original_context_length"
LLAMA3_CONTEXT = 8192


def rope_section(config: Config) -> Config:
    """Old configs have rope_theta and rope_scaling, and new ones have both within rope_parameters."""
    return config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")


def rope_type(rope: Config, *implemented: str) -> str:
    kind: str = rope.expect("rope_type" if "rope_type" in rope.values else "type", "default", *implemented)
    return kind


def _scaling_of(values: Values) -> str:
    if values["rope_divisors"]:
        return "longrope"
    if values["rope_yarn"]:
        return "yarn"
    return "default" if values["rope_factor"] == 1 else "llama3" if values["rope_context"] else "linear"


def _yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _read_yarn(rope: Config, factor: float) -> Values:
    rope.expect("truncate", True)
    above, below = rope.get("mscale", 0.0), rope.get("mscale_all_dim", 0.0)
    gain = _yarn_gain(factor, above) / _yarn_gain(factor, below) if above and below else _yarn_gain(factor)
    values = {"rope_low": rope.get("beta_slow", 1.0), "rope_high": rope.get("beta_fast", 32.0)}
    return values | {"rope_yarn": True, "rope_gain": rope.get("attention_factor", gain)}


def _read_longrope(rope: Config, factor: float, first_context: int, pairs: int) -> Values:
    """Its divisors change at once for the whole text when that grows too long, so the model keeps to the short ones."""
    divisors: list[list[Any]] = [rope.get(key, []) for key in ("short_factor", "long_factor")]
    for key, listed in zip(("short_factor", "long_factor"), divisors, strict=True):
        if len(listed) != pairs or not all(type(x) in (int, float) and 0 < x < 1e9 for x in listed):
            rope.refuse(key, f"it must list {pairs} numbers above 0")
    gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(first_context, 2)))
    values = {"rope_divisors": json.dumps(divisors), "rope_gain": rope.get("attention_factor", gain)}
    return values | {"context": first_context}


def _turning(values: Values) -> int:
    return int(head_width(values) * values["rope_share"])


@dataclass(frozen=True)
class Rotary(Row):
    scalings: tuple[str, ...] = ("dynamic", "linear", "llama3", "yarn")  # dynamic scaling begins only past the context
    is_partial: bool = False  # whether transformers lets the family turn a part of each head
    gguf_scalings: tuple[str, ...] = ("linear", "yarn")  # those that llama.cpp runs for the family

    def read(self, config: Config, values: Values) -> Values:
        return self.read_from(rope_section(config), config, values)

    def read_from(self, rope: Config, config: Config, values: Values) -> Values:
        kind, context = rope_type(rope, *self.scalings), values["context"]
        for options in () if self.is_partial else (config, rope):
            options.expect(SHARE, 1)
        found: Values = {"rope_base": rope.get("rope_theta", config.get("rope_theta", 10000.0))}
        found["rope_share"] = rope.get(SHARE, config.get(SHARE, 1.0))
        if kind in ("default", "dynamic"):
            return found
        if kind == "linear":
            return found | {"rope_factor": rope.get("factor", 1.0)}
        first = config.get(FIRST_CONTEXT, rope.get(FIRST_CONTEXT, context))
        factor = rope.get("factor", context / first)
        found |= {"rope_context": first, "rope_factor": factor}
        if kind == "llama3":
            return found | {
                "rope_low": rope.get("low_freq_factor", 1.0),
                "rope_high": rope.get("high_freq_factor", 4.0),
            }
        if "longrope" in self.scalings:  # under whichever name
            return found | _read_longrope(rope, factor, first, _turning(values | found) // 2)
        return found | _read_yarn(rope, factor)

    def scaling(self, values: Values) -> Keys | None:
        kind, low, high = _scaling_of(values), values["rope_low"], values["rope_high"]
        if values["rope_share"] != 1 and not self.is_partial:
            raise UzaleatError("transformers cannot run this model with a rope_share other than 1")
        if kind == "default":
            return None
        if kind not in self.scalings or (kind == "yarn" and "longrope" in self.scalings):
            raise UzaleatError(f"transformers cannot run this model with rotary positions of the type {kind}")
        first, gain = {FIRST_CONTEXT: values["rope_context"]}, {"attention_factor": values["rope_gain"]}
        short, long = _divisors(values)
        others = {
            "linear": {},
            "llama3": first | {"low_freq_factor": low, "high_freq_factor": high},
            "yarn": first | gain | {"beta_slow": low, "beta_fast": high},
            "longrope": first | gain | {"short_factor": short, "long_factor": long},
        }
        return {"rope_type": kind, "factor": values["rope_factor"], **others[kind]}

    def write(self, values: Values) -> Keys:
        """In the old layout, which every version reads."""
        keys: Keys = {"rope_theta": values["rope_base"], "rope_scaling": self.scaling(values)}
        if values["rope_divisors"]:
            keys |= {FIRST_CONTEXT: values["rope_context"], "max_position_embeddings": _longest(values)}
        return keys | ({SHARE: values["rope_share"]} if self.is_partial else {})

    def write_gguf(self, values: Values) -> Keys:
        kind, factor, first = _scaling_of(values), values["rope_factor"], values["rope_context"]
        keys: Keys = {"rope.dimension_count": _turning(values), "rope.freq_base": values["rope_base"]}
        if values["rope_share"] != 1 and not self.is_partial:
            raise llama_cpp_refusal("a rope_share other than 1")
        if kind == "default":
            return keys
        if kind not in self.gguf_scalings:
            raise llama_cpp_refusal(f"rotary positions of the type {kind}")
        if kind == "llama3":
            return keys | {"rope_freqs.weight": _llama3_divisors(values)}
        if kind == "linear":
            return keys | {"rope.scaling.type": kind, "rope.scaling.factor": factor}
        keys[GGUF_FIRST_CONTEXT] = first
        if kind == "longrope":
            short, long = map(np.array, _divisors(values))
            keys |= {"rope_factors_short.weight": short, "rope_factors_long.weight": long}
            return keys | {"rope.scaling.attn_factor": values["rope_gain"]}
        if (values["rope_low"], values["rope_high"]) != (1, 32):
            raise llama_cpp_refusal("YaRN and a rope_low or rope_high other than 1 and 32")
        gain = values["rope_gain"] / _yarn_gain(factor)  # it applies the usual gain by itself
        return keys | {"rope.scaling.type": kind, "rope.scaling.factor": factor, "rope.scaling.attn_factor": gain}

    def read_gguf(self, keys: GgufKeys, values: Values) -> Values:
        found: Values = {"rope_base": keys.get("rope.freq_base", 10000.0), "rope_share": 1.0}
        if self.is_partial and (width := head_width(values)):
            turning = keys.get("rope.dimension_count", width)
            is_exact = int(width * (turning / width)) == turning
            found["rope_share"] = (turning if is_exact else turning + 0.5) / width
        kind = keys.expect("rope.scaling.type", "linear", "none", *{"yarn", "longrope"} & {*self.gguf_scalings})
        factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1.0))
        first = keys.get(GGUF_FIRST_CONTEXT, 0) or values["context"]
        short, long = (keys.numbers(f"rope_factors_{length}.weight") for length in ("short", "long"))
        if "longrope" in self.gguf_scalings and short is not None and long is not None:
            listed = [[float(str(np.float32(x))) for x in divisors] for divisors in (short, long)]
            rope = keys.blank.over(dict(zip(("short_factor", "long_factor"), listed, strict=True)))
            found |= _read_longrope(rope, 1, first, _turning(values | found) // 2)
            found |= {"rope_context": first, "rope_factor": values["context"] / first}
            return found | {"rope_gain": keys.get("rope.scaling.attn_factor", 1.0)}
        if kind == "yarn":
            keys.ignore(r"rope\.scaling\.yarn_(attn|ext)_factor")
            gain = _yarn_gain(factor) / _yarn_gain(factor, keys.get("rope.scaling.yarn_log_multiplier", 0.0))
            found |= {"rope_yarn": True, "rope_context": first, "rope_factor": factor, "rope_low": 1.0}
            return found | {"rope_high": 32.0, "rope_gain": gain * keys.get("rope.scaling.attn_factor", 1.0)}
        if kind != "none" and factor != 1:
            return found | {"rope_factor": factor}
        if "llama3" in self.gguf_scalings and (divisors := keys.numbers("rope_freqs.weight")) is not None:
            if (divisors == 1).all():
                keys.ignore(tensors=r"rope_freqs\.weight")
            return found | _llama3_scaling(divisors, values | found)
        return found


@np.errstate(all="ignore")
def _llama3_scaling(divisors: Array, values: Values) -> Values:
    """GGUF has only the result. The share that a channel keeps is a ramp in its turns, so its steepest step is on it.

    Whether these settings give the same divisors again is checked with the other keys.
    """
    width, factor = _turning(values), float(divisors.max())
    if len(divisors) != width // 2 or len(divisors) < 2 or factor <= 1:
        return {}
    turns = values["rope_base"] ** (-np.arange(0, width, 2) / width) * LLAMA3_CONTEXT / (2 * np.pi)
    kept = (factor / divisors - 1) / (factor - 1)
    steepest = np.argmax(slopes := np.diff(kept) / np.diff(turns))
    low = turns[steepest] - kept[steepest] / slopes[steepest]
    found = {"rope_factor": factor, "rope_low": low, "rope_high": low + 1 / slopes[steepest]}
    if not np.isfinite([*found.values()]).all():
        return {}
    exact = {name: float(number) for name, number in found.items()} | {"rope_context": LLAMA3_CONTEXT}
    neat = exact | {name: float(f"{number:.4g}") for name, number in found.items()}
    is_neat = neat["rope_low"] < neat["rope_high"] and np.allclose(_llama3_divisors(values | neat), divisors, 1e-5, 0)
    return neat if is_neat else exact


def _divisors(values: Values) -> tuple[list[float], list[float]]:
    """LongRoPE's, for short and long texts. A model with a long context has learned to use the long ones for both."""
    short, long = json.loads(values["rope_divisors"] or "[[], []]")
    return long if values["context"] > values["rope_context"] else short, long


def _longest(values: Values) -> int:
    return int(max(values["context"], round(values["rope_context"] * values["rope_factor"])))


def _llama3_divisors(values: Values) -> Any:
    width = _turning(values)
    turns = values["rope_base"] ** (-np.arange(0, width, 2) / width) * values["rope_context"] / (2 * np.pi)
    kept = np.clip((turns - values["rope_low"]) / (values["rope_high"] - values["rope_low"]), 0, 1)
    return 1 / (kept + (1 - kept) / values["rope_factor"])
