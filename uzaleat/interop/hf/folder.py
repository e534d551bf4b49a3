"""A model as a folder that transformers loads."""

import json
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from uzaleat.interop.exporting import Export, Exporter
from uzaleat.interop.family import InstalledFamily, working_families
from uzaleat.interop.hf.classifier import classifier_config, classifier_tensors, head_of, with_padding
from uzaleat.interop.hf.generation_config import generation_config_of
from uzaleat.interop.hf.pooling_files import write_pooling
from uzaleat.interop.hf.weight_files import WHOLE
from uzaleat.interop.options import Values
from uzaleat.interop.pretrained import end_ids, token_roles
from uzaleat.interop.tensors import HELD_AS, Tensor, narrowed_pieces, tensors_of
from uzaleat.modelfile.container import Content, header_of, write_container
from uzaleat.tokenizer.tokenizer import added_around
from uzaleat.tokenizer.tokenizer_json import parse_backend


class HuggingFaceExporter(Exporter):
    title, is_folder = "a Hugging Face folder", True
    holds_classifier = True

    def write(self, model: Export, path: Path) -> None:
        families = [one for one in working_families() if one.family.writes_config]
        _write(model, path, *model.as_family(families, self.title))


def _write(export: Export, folder: Path, installed: InstalledFamily, values: Values) -> None:
    model, family = export.pretrained, installed.family
    with installed.blamed():
        config, laid_out = family.config_of(values), _tensors(export, installed, values, folder)
    if model.classifier:
        config |= classifier_config(installed, model.classifier)
    elif not model.has_head:
        ending = "TextModel" if installed.model_type.endswith("_text") else "Model"
        config["architectures"] = [re.sub(r"For[A-Z]\w+|LMHeadModel", ending, family.architecture)]
        if not export.is_encoder:  # or its embedding would be taken for a head
            config["tie_word_embeddings"] = False
    if model.pooling and not model.classifier:
        write_pooling(folder, model.pooling, model.sizes.hidden, model.carried)
    tensors = {}
    for one in laid_out:
        dtype = "float32" if one.row and one.row.is_float32 else export.dtype
        tensors[one.name] = Content(HELD_AS[dtype], one.shape, narrowed_pieces(export, one, dtype))
    metadata = {"format": "pt"} | model.metadata(export.stamp)
    with (folder / WHOLE).open("wb") as file:
        write_container(file, header_of(metadata, tensors), tensors)
    ids = write_tokenizer(export, folder, config)
    _write_json(folder / "config.json", {"model_type": installed.model_type, "dtype": export.dtype} | ids | config)


def write_tokenizer(export: Export, folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """With its template and the generation config. Returns the ids of its special tokens, as a config has them."""
    model, tokenizer = export.pretrained, export.pretrained.tokenizer
    backend = parse_backend(export.tokenizer_json)
    if added_around(backend) != tokenizer.prompt_edges:
        backend.post_processor = _adding(backend, *tokenizer.prompt_edges)
    (folder / "tokenizer.json").write_text(backend.to_str(), "utf-8")

    roles, ends = token_roles(model, backend), end_ids(model, backend)
    roles = with_padding(export, roles) if model.classifier and not export.is_encoder else roles
    if model.pooling and not model.classifier:  # sentence-transformers pads, and masks whatever it pads with
        roles = {"pad_token": tokenizer.end_id} | roles
    ids: dict[str, Any] = {f"{role}_id": roles.get(role) for role in ("bos_token", "pad_token")}
    ids["eos_token_id"] = ends if len(ends) > 1 else next(iter(ends), None)
    padding = list(range(tokenizer.vocab_size, model.sizes.vocab))  # rows that are no token, which we never draw
    generation = ids | generation_config_of(model.sampling) | ({"suppress_tokens": padding} if padding else {})
    _write_json(folder / "generation_config.json", generation)
    has_types = config.get("type_vocab_size", 1) > 1  # which tell the texts of a pair apart
    options = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # which takes tokenizer.json as it is
        "model_input_names": ["input_ids", *["token_type_ids"] * has_types, "attention_mask"],
        "model_max_length": model.sizes.context,
        "clean_up_tokenization_spaces": False,
        **{role: backend.id_to_token(i) for role, i in roles.items()},
    }
    if tokenizer.chat_template and tokenizer.mask_id is None:
        options["chat_template"] = export.chat_template
    _write_json(folder / "tokenizer_config.json", options)
    return ids


def _tensors(export: Export, installed: InstalledFamily, values: Values, folder: Path) -> list[Tensor]:
    """A model with no head is written as transformers saves such a one, with no prefix."""
    model, family = export.pretrained, installed.family
    if model.classifier or not model.has_head:
        export.leave_out_head()
    tensors = tensors_of(export, family, values, folder)
    if model.classifier:
        return tensors + classifier_tensors(export, head_of(installed, model.classifier), values)
    if not values.get("tied"):
        tensors += [one._replace(name=family.twins[one.name]) for one in tensors if one.name in family.twins]
    tensors += [
        Tensor(name, x.shape, partial(iter, [x])) for name, x in model.carried.items() if name in family.carried
    ]
    return [one if model.has_head else one._replace(name=one.name.removeprefix(family.prefix)) for one in tensors]


def _adding(backend: Any, before: list[int], after: list[int]) -> Any:
    tokens = {backend.id_to_token(i): i for i in before + after}
    opening, closing = ([backend.id_to_token(i) for i in ids] for ids in (before, after))
    single = [*opening, "$A", *closing]
    return tokenizers.processors.TemplateProcessing(single, [*single, "$B", *closing], list(tokens.items()))


def _write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", "utf-8")
