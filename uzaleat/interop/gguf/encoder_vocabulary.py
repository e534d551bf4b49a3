"""WordPiece and Unigram vocabularies in GGUF. llama.cpp has the rules of BERT's, and those of SentencePiece's."""

import base64
from typing import Any

from uzaleat.errors import UzaleatError
from uzaleat.monitor import Monitor
from uzaleat.tokenizer.tokenizer_json import RUNS_OF_SPACES, steps_of

Layout = dict[str, Any]  # of a tokenizer.json

SPACE = "▁"
UNCASED = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "lowercase": True}


def _refusal(what: str) -> UzaleatError:
    return UzaleatError(f"llama.cpp {what}, and this model's tokenizer does not; use --format hf")


def add_wordpiece(
    writer: Any, layout: Layout, tokens: list[Any], edges: tuple[list[int], list[int]], monitor: Monitor
) -> list[Any]:
    """Returns the tokens as llama.cpp spells them: it marks those that begin a word, and not those that go on."""
    if steps_of(layout, "normalizer") not in ([UNCASED | {"strip_accents": strips}] for strips in (None, True)):
        raise _refusal("lowercases all text for WordPiece and strips its accents")
    if steps_of(layout, "pre_tokenizer") != [{"type": "BertPreTokenizer"}] or [*map(len, edges)] != [1, 1]:
        raise _refusal("splits and frames all text for WordPiece as BERT does")
    monitor.note("llama.cpp strips accents in its own way, so it gets other ids for Korean and for combining marks.")
    writer.add_tokenizer_model("bert")
    writer.add_sep_token_id(edges[1][0])
    prefix, added = layout["model"]["continuing_subword_prefix"], {token["id"] for token in layout["added_tokens"]}
    return [token if token is None or i in added else _marked(token, prefix) for i, token in enumerate(tokens)]


def _marked(token: str, prefix: str) -> str:
    return token.removeprefix(prefix) if token.startswith(prefix) and token != prefix else SPACE + token


def add_unigram(writer: Any, layout: Layout, tokens: list[Any], monitor: Monitor) -> None:
    model, normalizers = layout["model"], steps_of(layout, "normalizer")
    *splitters, marker = steps_of(layout, "pre_tokenizer") or [{}]
    table = normalizers[0].get("precompiled_charsmap") if normalizers else None
    others = [step for step in normalizers[bool(table) :] if step["type"] != "Strip"]
    if others not in ([], [RUNS_OF_SPACES], [RUNS_OF_SPACES | {"content": SPACE}]):
        raise _refusal("changes text for Unigram only by SentencePiece's table")
    if (
        splitters not in ([], [{"type": "WhitespaceSplit"}])
        or (marker.get("type"), marker.get("replacement")) != ("Metaspace", SPACE)
        or model["byte_fallback"]
        or model["unk_id"] is None
    ):
        raise _refusal("splits text for Unigram as SentencePiece does, with a token for unknown characters")
    writer.add_tokenizer_model("t5")
    scores = [float(score) for _, score in model["vocab"]]
    writer.add_token_scores(scores + [0.0] * (len(tokens) - len(scores)))
    writer.add_add_space_prefix(marker["prepend_scheme"] != "never")
    writer.add_remove_extra_whitespaces(bool(splitters or others))
    if table:
        writer.add_precompiled_charsmap(base64.b64decode(table))
    elif splitters:
        monitor.warning("llama.cpp splits this model's text at spaces alone, so it gets other ids for tabs and lines")
