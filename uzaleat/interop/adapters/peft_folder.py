"""Exports a LoRA as a folder that PEFT loads onto the base in transformers."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from uzaleat.graph.tensor import Array
from uzaleat.interop.adapters.exporting import Lora
from uzaleat.interop.adapters.modules import Changes, LowRank, TokenRows
from uzaleat.interop.exporting import Export, Exporter
from uzaleat.interop.family import working_families
from uzaleat.interop.hf.checkpoint_tensors import TEXT_MODEL
from uzaleat.interop.hf.folder import write_tokenizer
from uzaleat.interop.hf.model_config import ADAPTER_FILES
from uzaleat.interop.tensors import HELD_AS, narrowed
from uzaleat.modelfile.container import Content, header_of, write_container

CONFIG, WEIGHTS = ADAPTER_FILES[:2]
PREFIX = "base_model.model."  # of every tensor's name
ROWS = "token_adapter.trainable_tokens_delta"  # which are the rows themselves, despite that name
REFUSED_BY_PEFT = {"mamba2": ("out_proj", "in_proj")}  # a model type's module, and the target that leaves it out


def module_name(tensor: str) -> str:
    return tensor.rpartition(".")[0]


class PeftExporter(Exporter):
    title, is_folder, needs_lora = "a PEFT adapter", True, True

    def write(self, model: Export, path: Path) -> None:
        lora = Lora(model, [one for one in working_families() if one.family.writes_config], self.title, "hf")
        changes = _changes(lora)
        tensors = {
            f"{PREFIX}{name}{ending}": Content(HELD_AS[lora.dtype], x.shape, [narrowed(name, lora.dtype, x)])
            for own, ending, x in _tensors(lora, changes)
            for name in _names(lora, own)
        }
        with (path / WEIGHTS).open("wb") as file:
            write_container(file, header_of({"format": "pt"} | lora.metadata(), tensors), tensors)
        (path / CONFIG).write_text(json.dumps(_config(lora, changes), indent=2) + "\n", "utf-8")
        if lora.has_new_tokens or lora.has_new_template or not lora.base.is_imported:
            write_tokenizer(model, path, lora.modules.family.config_of(lora.modules.settings))
            model.monitor.note("Its tokenizer and chat template are in the folder; use them in place of the base's.")
        if lora.has_grown:
            model.monitor.note(
                f"It has more tokens than its base, so first call resize_token_embeddings({lora.model.sizes.vocab}) "
                "on that, or load both with AutoPeftModelForCausalLM."
            )
        if lora.modules.installed.model_type == "rwkv":
            model.monitor.note("Load its base with rescale_every=0, since transformers would not rescale the LoRA.")


def _changes(lora: Lora) -> Changes:
    modules, base, vocab = lora.modules, lora.base, lora.model.sizes.vocab
    changes = Changes(lora.adapter.rank, lora.alpha, lora.adapter.dropout)
    saved = _saved_whole(lora)
    ids = sorted({*lora.adapter.tokens, *range(base.vocab, vocab)})
    for name, module in modules.items():
        if name in saved:
            changes.whole[modules.family.twins.get(name, name)] = lora.values_of(module)
            continue
        change, has_grown = lora.low_rank(module), lora.has_grown and vocab in module.part_shape
        if has_grown and not module.is_of_tokens:
            raise lora.refusal(f"{module.parts[0]}, which has grown with the vocabulary")
        # PEFT ties trainable tokens wherever the base is tied, so an adapter that unties it needs factors for them.
        if (lora.has_token_rows(module) or (has_grown and not change)) and base.is_tied == bool(modules.tie):
            changes.tokens[name] = TokenRows(ids, lora.values_of(module)[ids])
            continue
        if change:
            refused, instead = REFUSED_BY_PEFT.get(modules.installed.model_type, ("", ""))
            if name.endswith(f".{refused}.weight"):
                raise lora.no_place_for(module, "PEFT refuses to adapt that", instead)
            changes.low_rank[name] = module.reordered(change, gguf=False)
        if has_grown:
            changes.frozen[name] = lora.values_of(module, merged=False)
    if modules.tie:
        embedding, head = modules.tie
        if head in saved:
            changes.whole[head] = lora.values_of(modules[embedding])
        elif embedding in changes.low_rank and lora.model.has_head:
            changes.low_rank[head] = changes.low_rank[embedding]
    return changes


def _saved_whole(lora: Lora) -> set[str]:
    """PEFT saves a module with all its tensors. A tied head is saved if the base has none, or its embedding is."""
    modules, twins = lora.modules, lora.modules.family.twins
    saved = {name for name, module in modules.items() if lora.is_whole(module)}
    if modules.tie and lora.model.has_head:
        embedding, head = modules.tie
        owners = {module_name(twins.get(name, name)) for name in saved}
        if embedding in saved or module_name(head) in owners or not lora.base.has_head:
            saved |= {head, embedding} if lora.low_rank(modules[embedding]) else {head}
    owners = {module_name(twins.get(name, name)) + "." for name in saved}
    return saved | {name for name in modules if twins.get(name, name).startswith(tuple(owners))}


def _tensors(lora: Lora, changes: Changes) -> Iterable[tuple[str, str, Array]]:
    """Each with its module, and the rest of its name."""
    for name, (up, down, _) in changes.low_rank.items():
        if name in lora.modules and lora.modules[name].is_table:
            yield module_name(name), ".lora_embedding_A", up.T
            yield module_name(name), ".lora_embedding_B", down.T
        else:
            yield module_name(name), ".lora_A.weight", down
            yield module_name(name), ".lora_B.weight", up
    yield from ((module_name(name), f".{ROWS}", one.rows) for name, one in changes.tokens.items())
    yield from ((name, "", values) for name, values in changes.whole.items())
    for name, values in changes.frozen.items():
        yield module_name(name), ".base_layer" * (name in changes.low_rank) + ".weight", values


def _may_be_wrapped(lora: Lora) -> bool:
    return lora.base.may_be_wrapped and lora.modules.installed.model_type.endswith("_text")


def _names(lora: Lora, name: str) -> list[str]:
    """In the base. Where transformers loads that either with or without its part for images, it has two."""
    prefix = lora.modules.family.prefix
    if not lora.model.has_head:
        return [name.removeprefix(prefix)]
    is_within = _may_be_wrapped(lora) and name.startswith(prefix)
    return [name, *[name.replace(prefix, prefix + TEXT_MODEL, 1)] * is_within]


def _ending(lora: Lora, name: str) -> str:
    """That all its names have."""
    return name.removeprefix(lora.modules.family.prefix)


def _targets(lora: Lora, changes: Changes) -> list[str]:
    """The usual short names, if they mean those modules and no others."""
    chosen = set(map(module_name, changes.low_rank))
    short = {name.rpartition(".")[2] for name in chosen}
    parents = {name.rsplit(".", cut)[0] for name in lora.modules for cut in range(1, name.count(".") + 1)}
    if not _may_be_wrapped(lora) and {name for name in parents if name.rpartition(".")[2] in short} <= chosen:
        return sorted(short)
    return sorted(one for name in chosen for one in _names(lora, name))


def _number(value: float) -> float:
    return round(value) if np.isclose(value, round(value), 1e-12, 0) else value


def _config(lora: Lora, changes: Changes) -> dict[str, Any]:
    """It has only the options that it needs, since an older PEFT refuses those that it does not know."""
    modules, usual = lora.modules, (changes.rank, lora.adapter.scale)
    unusual: dict[str, LowRank] = {
        _ending(lora, module_name(name)): one
        for name, one in changes.low_rank.items()
        if (len(one.down), one.scale) != usual
    }
    saved = {_ending(lora, module_name(name)) for name in changes.whole}
    task = "FEATURE_EXTRACTION" if not lora.model.has_head else None if modules.declared.is_encoder else "CAUSAL_LM"
    config = {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": lora.base.name,
        "inference_mode": True,
        "r": changes.rank,
        "lora_alpha": _number(changes.alpha),
        "lora_dropout": changes.dropout,
        "target_modules": _targets(lora, changes),
        "fan_in_fan_out": any(modules[name].is_conv1d for name in changes.low_rank),
        "bias": "none",
    }
    rare = {
        "rank_pattern": {name: len(one.down) for name, one in unusual.items()},
        "alpha_pattern": {name: _number(one.scale * len(one.down)) for name, one in unusual.items()},
        "modules_to_save": sorted(name for name in saved if not any(name.startswith(f"{one}.") for one in saved)),
        "trainable_token_indices": {_ending(lora, module_name(name)): one.ids for name, one in changes.tokens.items()},
    }
    return config | {name: value for name, value in rare.items() if value}
