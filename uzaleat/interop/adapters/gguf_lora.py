"""Adapters as llama.cpp's --lora takes them, in both directions."""

import math
import re
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop.adapters.exporting import Lora
from uzaleat.interop.adapters.modules import AdapterFile, Changes, LowRank, Module, Modules, damaged, for_another_base
from uzaleat.interop.exporting import Export, Exporter
from uzaleat.interop.family import working_families
from uzaleat.interop.gguf.container import GgufFile
from uzaleat.interop.tensors import narrowed

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
ALPHA, TEMPLATE, BASE = "adapter.lora.alpha", "tokenizer.chat_template", "general.base_model.0.repo_url"
HUB = "https://huggingface.co/"
TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
KNOWN = "adapter.type", ALPHA, "adapter.lora.use_rslora", "adapter.lora.task_name", "adapter.lora.prompt_prefix"
# llama.cpp loads factors for these too, and then runs without them.
UNADAPTED = re.compile(r"(position_embd|per_layer_(token_embd|model_proj)|blk\.\d+\.time_mix_[wavg][12])\.weight")


def _gguf_name(module: Module) -> str | None:
    return module.row.gguf_name(module.parts[0]) if module.row and module.row.gguf else None


def _is_adapted(module: Module) -> bool:
    """By llama.cpp."""
    return bool((name := _gguf_name(module)) and not UNADAPTED.fullmatch(name) and module.orders(gguf=True))


def _targets(modules: Modules) -> str:
    """A value for --lora-targets that suits it."""
    linear = (one for one in modules.values() if one.takes_lora and not one.is_table and not one.is_of_tokens)
    names = (one.parts[0].removesuffix(".weight").rpartition(".")[2] for one in filter(_is_adapted, linear))
    return ",".join(dict.fromkeys(names))


class GgufLoraExporter(Exporter):
    title, needs_lora = "a GGUF adapter", True

    def write(self, model: Export, path: Path) -> None:
        import gguf

        lora = Lora(model, [one for one in working_families() if one.family.gguf], self.title, "gguf")
        tensors, writer = _tensors(lora, model), gguf.GGUFWriter(path, lora.modules.family.gguf)
        texts = lora.metadata() | {"general.type": "adapter", "adapter.type": "lora"}
        if lora.base.name:
            writer.add_uint32("general.base_model.count", 1)
            texts[BASE] = HUB + lora.base.name
        if lora.has_new_template:
            texts[TEMPLATE] = model.chat_template
            model.monitor.warning(
                "it learned with a chat template that its base lacks, and llama.cpp takes none from an adapter; "
                f"give it this file's {TEMPLATE} with --chat-template-file, or use --format gguf"
            )
        for key, text in texts.items():
            writer.add_string(key, text)
        writer.add_float32(ALPHA, lora.alpha)
        kind = gguf.GGMLQuantizationType[TYPES[lora.dtype]]
        for name, values in tensors.items():
            writer.add_tensor(name, narrowed(name, lora.dtype, values), raw_dtype=kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _tensors(lora: Lora, export: Export) -> dict[str, Array]:
    """llama.cpp scales each product by alpha over its own rank, so any other scale goes into a factor."""
    modules, tokenizer, tensors = lora.modules, lora.model.tokenizer, dict[str, Array]()
    if lora.has_new_tokens or lora.has_grown:
        new = tokenizer.spell(range(lora.base.tokens, tokenizer.vocab_size))
        raise lora.refusal(f"the tokens that this model has gained, {new:.100}")
    is_encoder = modules.declared.is_encoder
    unrun = {weight.name for weight in modules.declared.head if is_encoder}  # llama.cpp gives only its embeddings
    for module in (module for module in modules.values() if module.parts[0] not in unrun):
        if lora.is_whole(module):
            raise lora.refusal(f"{module.parts[0]}, which has learned in full")
        if not (change := lora.low_rank(module)):
            continue
        name = _gguf_name(module)
        if lora.has_token_rows(module) and name and UNADAPTED.fullmatch(name):
            raise lora.refusal(f"the rows of {name} that its special tokens learned, which llama.cpp would ignore")
        if not _is_adapted(module):
            raise lora.no_place_for(module, "llama.cpp applies none there", _targets(modules))
        if name in (EMBEDDING, HEAD) and lora.base.is_tied and not is_encoder:
            what = "the rows that its special tokens learned" if lora.has_token_rows(module) else f"the LoRA of {name}"
            raise lora.refusal(f"{what}, since llama.cpp cannot adapt an embedding that is also the head")
        if module.is_of_tokens and tokenizer.vocab_size < lora.model.sizes.vocab:
            export.monitor.note(
                f"Its {name} has {lora.model.sizes.vocab:,} rows, as llama.cpp's converter gives the base. "
                f"`export --format gguf` gives {tokenizer.vocab_size:,}; for such a base, train from that file."
            )
        up, down, scale = module.reordered(change, gguf=True)
        factor = np.float32(scale * len(down) / lora.alpha)
        first, second = (up, down.T) if name == EMBEDDING else (down, up)
        tensors |= {f"{name}.lora_a": first, f"{name}.lora_b": second * factor}
    if any(map(lora.low_rank, (module for module in modules.values() if module.parts[0] in unrun))):
        export.monitor.note("llama.cpp runs no head of an encoder, so the adapter changes only its embeddings.")
    return tensors


def read_gguf_lora(path: Path, title: str, modules: Modules) -> AdapterFile:
    keys = (file := GgufFile(path, title)).keys
    texts = {key: text for key, text in keys.items() if isinstance(text, str)}
    if texts.get("general.type") != "adapter":
        raise UzaleatError(f"{title} is a GGUF file, but no adapter; name a whole model with --model or --from")
    if (kind := texts.get("adapter.type")) != "lora":
        raise UzaleatError(f"{title} has adapter.type = {kind!r:.40}, and uzaLEAT implements only lora")
    if unknown := [key for key in keys if key.startswith("adapter.") and key not in KNOWN]:
        raise UzaleatError(f"{title} has {unknown[0]:.100}, which uzaLEAT does not implement")
    if (arch := texts.get("general.architecture")) != modules.family.gguf:
        raise for_another_base(
            title, f"its architecture is {arch!s:.40}, and this one's {modules.family.gguf or 'none'}"
        )
    if type(alpha := keys.get(ALPHA, 0)) not in (int, float) or not 0 <= alpha < math.inf:
        raise damaged(title, f"its {ALPHA} is {alpha!r:.40}")
    names = {name: module.name for module in modules.values() if (name := _gguf_name(module))}
    names |= {HEAD: modules.tie[1]} if modules.tie else {}
    power, low_rank = 0.5 if keys.get("adapter.lora.use_rslora") is True else 1, {}
    if stray := [name for name in file.tensors if not name.endswith((".lora_a", ".lora_b"))]:
        raise UzaleatError(f"{title} has the tensor {stray[0]:.100}, which is no factor of a LoRA")
    for name in dict.fromkeys(name.rpartition(".")[0] for name in file.tensors):
        if name not in names or not (module := modules[names[name]]).takes_lora or not module.orders(gguf=True):
            raise for_another_base(title, f"this one has no matrix {name:.100}")
        first, second = map(partial(_factor, file, name), "ab")
        up, down = (first, second.T) if name == EMBEDDING else (second, first)
        if up.shape[1] != len(down):
            raise damaged(title, f"the two factors of {name} differ in their rank")
        change = LowRank(up, down, alpha / len(down) ** power if alpha else 1.0)
        low_rank[names[name]] = module.reordered(change, gguf=True, back=True)
    usual = Counter((len(one.down), one.scale) for one in low_rank.values()).most_common(1)
    rank, scale = usual[0][0] if usual else (1, 1.0)
    changes = Changes(rank, scale * rank, low_rank=low_rank)
    return AdapterFile(changes, path, texts, texts.get(BASE, "").removeprefix(HUB), texts.get(TEMPLATE, ""))


def _factor(file: GgufFile, name: str, side: str) -> Array:
    if not (tensor := file.tensors.get(f"{name}.lora_{side}")) or len(tensor.shape) != 2 or not all(tensor.shape):
        raise damaged(file.title, f"it has no matrix {name}.lora_{side}")
    return tensor.values()
