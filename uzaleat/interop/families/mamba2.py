"""Mamba-2."""

import math

from uzaleat.interop import Computed, Family, Fixed, GgufKeys, Ignored, Linear, NegatedExp, Option, Reshaped, Weight
from uzaleat.interop.families import llama
from uzaleat.interop.options import Keys, Values, llama_cpp_refusal

NO_LIMITS = [0, math.inf], [0, {"__float__": "Infinity"}]  # as old and new versions write it


def _gguf_keys(values: Values) -> Keys:
    if (inner := values["expand"] * values["hidden"]) % values["state_width"]:
        raise llama_cpp_refusal(f"a state_width that does not divide {inner}")
    keys = {"ssm.inner_size": inner, "feed_forward_length": 0}
    keys["attention.head_count"] = values["heads"]  # some versions take the heads from here
    return keys | {"context_length": max(values["context"], 2**20)}  # it has no limit


def _read_gguf(keys: GgufKeys, values: Values) -> Values:
    """A file that states no limit gets the context of a checkpoint that states none."""
    return {"context": 2048} if values["context"] >= 2**20 else {}


FAMILY = Family(
    "mamba2",
    architecture="Mamba2ForCausalLM",
    gguf="mamba2",
    defaults={"vocab_size": 32768, "num_hidden_layers": 64},
    options=[
        *llama.SIZES,
        llama.TIED,
        llama.SILU,
        Option("norm_eps", "layer_norm_epsilon", 1e-5, "attention.layer_norm_rms_epsilon"),
        Option("expand", "expand", 2, gguf_runs_default=True),
        Option("heads", "num_heads", 128, "ssm.time_step_rank"),
        Option("groups", "n_groups", 8, "ssm.group_count"),
        Option("state_width", "state_size", 128, "ssm.state_size"),
        Option("taps", "conv_kernel", 4, "ssm.conv_kernel"),
        Option("bias", "use_bias", False, gguf_runs_default=True),
        Option("conv_bias", "use_conv_bias", True, gguf_runs_default=True),
        Fixed("time_step_limit", *NO_LIMITS, written=False),
        Fixed("rms_norm", True, written=False),
        Computed(writer=lambda values: {"head_dim": values["expand"] * values["hidden"] // values["heads"]}),
        Computed(gguf=_gguf_keys, gguf_reader=_read_gguf),
        Ignored(r"attention\.head_count"),
    ],
    weights=[
        Weight("embeddings", "token_embd"),
        Weight("*.norm", "blk.*.attn_norm"),
        Linear("*.mixer.in_proj", "blk.*.ssm_in"),
        Weight("*.mixer.conv1d.weight", "blk.*.ssm_conv1d.weight", [Reshaped(-1, "taps")], dims=(-1, 1, "taps")),
        Weight("*.mixer.conv1d.bias", "blk.*.ssm_conv1d.bias"),
        Weight("*.mixer.dt_bias", "blk.*.ssm_dt.bias"),
        Weight("*.mixer.A_log", "blk.*.ssm_a", [NegatedExp(), Reshaped(-1, 1)], is_float32=True),
        Weight("*.mixer.D", "blk.*.ssm_d", [Reshaped(-1, 1)], is_float32=True),
        Weight("*.mixer.norm", "blk.*.ssm_norm", [Reshaped("groups", -1)]),
        Linear("*.mixer.out_proj", "blk.*.ssm_out"),
        Weight("norm_f", "output_norm"),
        Linear("lm_head", "output"),
    ],
    prefix="backbone.",
    tie=("backbone.embeddings.weight", "lm_head.weight"),
)
