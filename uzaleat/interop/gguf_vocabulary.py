"""A tokenizer in GGUF's terms. llama.cpp reads no tokenizer.json, but has the known ways to split text built in."""

import json
import re
from typing import Any

from uzaleat.data.tokenizer import parse_backend
from uzaleat.errors import UzaleatError
from uzaleat.interop.pretrained import Pretrained
from uzaleat.interop.roles import end_ids, token_roles
from uzaleat.monitor import Monitor

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLITTERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"): "llama-bpe",
    (_WORDS.replace("DIGITS", r"\p{N}"), "bytes"): "qwen2",
}


def _step_name(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step["use_regex"] else "bytes"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return str(step["pattern"].get("Regex"))
    return str(step["type"])


def add_vocabulary(writer: Any, model: Pretrained, monitor: Monitor) -> None:
    tokenizer = model.tokenizer
    text = tokenizer.to_dict()["tokenizer"]
    backend, layout = parse_backend(text), json.loads(text)
    splitter = layout["pre_tokenizer"] or {"type": "none"}
    steps = tuple(map(_step_name, splitter.get("pretokenizers", [splitter])))
    bpe = layout["model"]
    is_bpe = bpe["type"] == "BPE" and not (bpe["continuing_subword_prefix"] or bpe["end_of_word_suffix"])
    tokens = [backend.id_to_token(i) for i in range(tokenizer.vocab_size)]
    kinds = [UNUSED if token is None else NORMAL for token in tokens]

    if is_bpe and steps in SPLITTERS:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(SPLITTERS[steps])
        # llama.cpp needs a merge, even if it joins what no text is spelled with.
        writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]] or ["\u2400 \u2400"])
    elif is_bpe and bpe["byte_fallback"] and steps == ("Metaspace",) and not splitter["split"]:
        writer.add_tokenizer_model("llama")
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(bpe["merges"])))}
        writer.add_token_scores([-float(ranks.get(token, len(bpe["merges"]))) for token in tokens])
        writer.add_add_space_prefix(splitter["prepend_scheme"] != "never")
        kinds = [BYTE if re.fullmatch("<0x[0-9A-F]{2}>", t or "") else k for t, k in zip(tokens, kinds, strict=True)]
        if splitter["prepend_scheme"] == "first" and tokenizer.chat_template:
            monitor.warning("llama.cpp puts a space after each control token in a chat, and this tokenizer does not")
    else:
        raise UzaleatError(
            "llama.cpp cannot split text as this model's tokenizer does; use --format hf, or train with no --tokenizer"
        )
    if layout["normalizer"]:
        monitor.warning("llama.cpp lacks this tokenizer's normalizer, so it gets other ids for text which that changes")

    roles, ends = token_roles(model, backend), end_ids(model, backend)
    for token in layout["added_tokens"]:
        kinds[token["id"]] = CONTROL if token["special"] else USER_DEFINED
    if (unknown := bpe["unk_token"]) in tokens and unknown:
        kinds[tokens.index(unknown)] = UNKNOWN
        writer.add_unk_token_id(tokens.index(unknown))
    writer.add_token_list([f"[PAD{i}]" if token is None else token for i, token in enumerate(tokens)])
    writer.add_token_types(kinds)

    before, after = tokenizer.prompt_edges
    writer.add_bos_token_id(before[0] if before else roles.get("bos_token", tokenizer.start_id))
    writer.add_add_bos_token(bool(before))
    writer.add_add_eos_token(bool(after))
    if "pad_token" in roles:
        writer.add_pad_token_id(roles["pad_token"])
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, end in zip(adders, ends or [tokenizer.end_id], strict=False):
        add(end)
    if left := [tokens[i] for i in ends[len(adders) :]]:
        monitor.warning(f"GGUF holds {len(adders)} end tokens, so llama.cpp may not stop at {', '.join(left)}")
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
