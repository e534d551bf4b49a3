"""Other ways to write the same model: the names and gaps of Ollama's own converter, and llama.cpp's fused tensors."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from uzaleat.interop.gguf.container import GgufFile, GgufTensor

OTHER_PARTS = re.compile(r"(v|a|mm|model\.vision_tower)\..*", re.DOTALL)  # tensors for images and sound
KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
UNSET = {"rope.scaling.type": ("", "default"), "rope.scaling.mscale": (1,)}  # values that stand for no key
UNSET |= dict.fromkeys(("rope.scaling.beta_fast", "rope.scaling.beta_slow"), (0,))
TENSOR_ENDINGS = {".ssm_dt": ".bias"}
GEMMA3_1B, GEMMA3_LARGER = 26, (34, 48, 62)  # their layers
FUSED = {  # a tensor that may stand for others, whose rows it has in turn
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def _mend_gemma3(keys: dict[str, Any]) -> None:
    """Its published files rely on what its runner knows of each size."""
    keys.setdefault("gemma3.attention.layer_norm_rms_epsilon", 1e-6)
    keys.setdefault("gemma3.rope.freq_base", 1e6)
    if (layers := str(keys.get("gemma3.block_count"))) == str(GEMMA3_1B):
        keys.pop("gemma3.final_logit_softcapping", None)
    elif layers in map(str, GEMMA3_LARGER):
        keys.setdefault("gemma3.rope.scaling.factor", 8.0)


def as_llama_cpp(file: GgufFile, arch: str) -> bool:
    """Gives the file's keys and tensors llama.cpp's names. Returns whether it had parts that are not for text."""
    keys, others = file.keys, [name for name in file.tensors if OTHER_PARTS.fullmatch(name)]
    signs = "gemma3.rope.local.freq_base", "gemma3.mm.tokens_per_image", "tokenizer.ggml.add_padding_token"
    is_its_gemma3 = arch == "gemma3" and (others or any(sign in keys for sign in signs))
    for key, unset in UNSET.items():
        if isinstance(found := keys.get(f"{arch}.{key}"), str | int | float) and found in unset:
            del keys[f"{arch}.{key}"]
    for theirs, usual in KEYS.items():
        if f"{arch}.{theirs}" in keys:
            keys.setdefault(f"{arch}.{usual}", keys.pop(f"{arch}.{theirs}"))
    if is_its_gemma3:
        _mend_gemma3(keys)
    for name in others:
        del file.tensors[name]
    for name in [*file.tensors]:
        if ending := TENSOR_ENDINGS.get(name[name.rfind(".") :]):
            file.tensors.setdefault(name + ending, replace(file.tensors.pop(name), name=name + ending))
    if embedding := file.tensors.get("token_embd.weight"):  # it may list tokens for images, which have no rows
        for key in (f"tokenizer.ggml.{part}" for part in ("tokens", "scores", "token_type")):
            if hasattr(keys.get(key), "__len__") and len(keys[key]) > embedding.rows:
                keys[key] = keys[key][: embedding.rows]
    return bool(others)


def split_fused(tensors: dict[str, GgufTensor], needed: Mapping[str, tuple[int, ...]]) -> None:
    """Puts its parts in the place of each fused tensor, if the model has those parts, and their shapes add up."""
    for name, fused in [*tensors.items()]:
        stem, _, ending = name.rpartition(".")
        layer, _, kind = stem.rpartition(".")
        parts = [f"{layer}.{part}.{ending}" for part in FUSED.get(kind, ())]
        if not parts or not all(part in needed and part not in tensors for part in parts):
            continue
        total, start = sum(needed[part][0] for part in parts), fused.start
        if total == fused.shape[0] and (len(fused.shape) > 1 or fused.type == "F32"):
            del tensors[name]
            for part in parts:
                length = needed[part][0]
                row_bytes = fused.row_bytes if len(fused.shape) > 1 else 4 * length
                tensors[part] = replace(
                    fused, name=part, shape=(length, *fused.shape[1:]), start=start, row_bytes=row_bytes
                )
                start += tensors[part].nbytes
