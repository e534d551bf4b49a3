"""WordPiece and Unigram vocabularies in GGUF. llama.cpp has the rules of BERT's, and those of SentencePiece's."""

import base64
from typing import Any

from uzaleat.errors import UzaleatError
from uzaleat.interop.gguf.token_rules import SPACE, UNCASED, marked
from uzaleat.monitor import Monitor
from uzaleat.tokenizer.tokenizer_json import RUNS_OF_SPACES, SPLIT_AT_SPACES, steps_of

Layout = dict[str, Any]  # of a tokenizer.json
Keys = dict[str, Any]  # of a GGUF


def _refusal(what: str) -> UzaleatError:
    return UzaleatError(f"llama.cpp {what}, and this model's tokenizer does not; use --format hf")


def wordpiece_tokens(
    layout: Layout, tokens: list[Any], edges: tuple[list[int], list[int]], monitor: Monitor
) -> list[Any]:
    """As llama.cpp spells them."""
    if steps_of(layout, "normalizer") not in ([UNCASED | {"strip_accents": strips}] for strips in (None, True)):
        raise _refusal("lowercases all text for WordPiece and strips its accents")
    if steps_of(layout, "pre_tokenizer") != [{"type": "BertPreTokenizer"}] or [*map(len, edges)] != [1, 1]:
        raise _refusal("splits and frames all text for WordPiece as BERT does")
    monitor.note("llama.cpp strips accents in its own way, so it gets other ids for Korean and for combining marks.")
    prefix, added = layout["model"]["continuing_subword_prefix"], {token["id"] for token in layout["added_tokens"]}
    return [token if token is None or i in added else marked(token, prefix) for i, token in enumerate(tokens)]


def unigram_keys(layout: Layout, size: int, monitor: Monitor) -> Keys:
    model, normalizers = layout["model"], steps_of(layout, "normalizer")
    *splitters, marker = steps_of(layout, "pre_tokenizer") or [{}]
    table = charsmap_keys(layout)
    others = [step for step in normalizers[bool(table) :] if step["type"] != "Strip"]
    if others not in ([], [RUNS_OF_SPACES], [RUNS_OF_SPACES | {"content": SPACE}]):
        raise _refusal("changes text for Unigram only by SentencePiece's table")
    if (
        splitters not in ([], [{"type": "WhitespaceSplit"}], [SPLIT_AT_SPACES])
        or (marker.get("type"), marker.get("replacement")) != ("Metaspace", SPACE)
        or model["byte_fallback"]
        or model["unk_id"] is None
    ):
        raise _refusal("splits text for Unigram as SentencePiece does, with a token for unknown characters")
    if splitters and not table:
        monitor.warning("llama.cpp splits this model's text at spaces alone, so it gets other ids for tabs and lines")
    scores = [float(score) for _, score in model["vocab"]]
    return table | {
        "model": "t5",
        "scores": scores + [0.0] * (size - len(scores)),
        "add_space_prefix": marker["prepend_scheme"] != "never",
        "remove_extra_whitespaces": bool(splitters or others),
    }


def charsmap_keys(layout: Layout) -> Keys:
    """SentencePiece's table for normalizing text, if it has one."""
    table = (steps_of(layout, "normalizer") or [{}])[0].get("precompiled_charsmap")
    return {"precompiled_charsmap": base64.b64decode(table)} if table else {}
