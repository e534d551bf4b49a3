"""Loads an untrusted tokenizer.json, within limits of size, time and memory.

The library sets no limits, and cannot be interrupted. So a vocabulary's sizes are checked before it sees them, and
rules that are not known to be cheap run on each text in the sandbox first.
"""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import tokenizers

from uzaleat.errors import UzaleatError
from uzaleat.system.memory import trim_heap
from uzaleat.system.sandbox import Sandbox
from uzaleat.tokenizer import sandbox_tasks
from uzaleat.tokenizer.longest_match import SHORT_WORDS, as_wordpiece, is_longest_match

MAX_JSON_VALUES = 5_000_000  # BPE takes four for each token
MAX_JSON_OBJECTS = 2**18  # the library takes a kilobyte for each
MAX_TOKEN_CHARS = 2**18
MAX_UNUSED_IDS = 2**17
MAX_ADDED_TOKENS, MAX_ADDED_CHARS = 2**16, 2**20
MAX_UNIGRAM_PREFIXES, MAX_UNIGRAM_TOKEN_BYTES = 1_500_000, 2**10  # its trie takes a hash table for each prefix
MAX_WORDPIECE_CHARS = 256  # its time for a word is cubic
MAX_AFFIX_CHARS = 256
MAX_STEP_CHARS = 2048  # of JSON, for a step to count as usual
SECONDS_PER_CALL, SECONDS_PER_CHAR = 0.002, 0.00002  # in the sandbox, which is ten times what real rules take

# Llama 3 and Qwen split text by this, and differ in DIGITS.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Tekken and o200k also end a word where its case changes.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+SUFFIX|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*SUFFIX"
    r"|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The published patterns, by llama.cpp's names. LFM2 has Llama 3's, and Phi-4-mini has GPT-4o's.
WORD_PATTERNS = {
    "llama-bpe": WORDS.replace("DIGITS", r"\p{N}{1,3}"),
    "qwen2": WORDS.replace("DIGITS", r"\p{N}"),
    "qwen35": (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
    "tekken": _CASED_WORDS.replace("SUFFIX", "").replace("DIGITS", r"\p{N}"),
    "gpt-4o": _CASED_WORDS.replace("SUFFIX", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?").replace("DIGITS", r"\p{N}{1,3}"),
}
_STAGES = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "post_processor": "processors"}
_STAGES |= {"decoder": "decoders"}  # each with the name that its Sequence has for the steps
_USUAL_TYPES = (
    "NFC NFD NFKC NFKD Lowercase Strip StripAccents Replace Prepend BertNormalizer "
    "ByteLevel Digits Metaspace Punctuation Split Whitespace WhitespaceSplit BertPreTokenizer "
    "BertProcessing RobertaProcessing TemplateProcessing ByteFallback Fuse WordPiece"
)
_SPACES = [" ", "▁"]
RUNS_OF_SPACES: dict[str, Any] = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
SPLIT_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "Removed", "invert": False}
NMT_NFKC = "ce10d747170c5e102c99b841d1cdea976d54405ebc44791f9c3636741a894d8f"  # SHA-256 of SentencePiece's usual table
_PATTERNS = [
    RUNS_OF_SPACES["pattern"],
    *({"Regex": one} for one in (*WORD_PATTERNS.values(), SHORT_WORDS)),
    *({"String": space} for space in _SPACES),
]
_USUAL_VALUES: dict[str, list[Any]] = {"content": _SPACES, "prepend": _SPACES, "pattern": _PATTERNS}

_STRING = r'\s*+"[^"\\]*+(?:\\.[^"\\]*+)*+"\s*+'
_MERGES = re.compile(rf'"merges": ?\[(?:\s*+\[{_STRING},{_STRING}\],|{_STRING},)*+', re.ASCII)  # all but the last
_PAIR = re.compile(rb'\["((?:[^"\\]|\\.)*+)","((?:[^"\\]|\\.)*+)"\]')
_BEFORE_SPACE = re.compile("(<0x..>|.)(?=▁)", re.DOTALL)

_sandbox = Sandbox(sandbox_tasks.__file__, "tokenizer")


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise UzaleatError(f"A tokenizer's limit for {what} is {limit:,}, and this one has {size:,}.")


def parse_json(text: str) -> Any:
    """Parses it once its values are counted, since each takes much memory. Most merges are left out, for speed."""
    check_size("values in its JSON", sum(map(text.count, ",[{")), MAX_JSON_VALUES)
    check_size("objects in its JSON", text.count("{"), MAX_JSON_OBJECTS)
    return json.loads(_MERGES.sub('"merges":[', text), object_pairs_hook=_unrepeated)


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a repeated key: we would check only its last value, and the library reads them all."""
    if len(result := dict(pairs)) < len(pairs) and isinstance(result.get("model"), dict):
        raise ValueError("it repeats a key")
    return result


def _check_unigram(tokens: list[bytes]) -> None:
    check_size("bytes in a Unigram token", max(map(len, tokens)), MAX_UNIGRAM_TOKEN_BYTES)
    neighbours = itertools.pairwise([b"", *sorted(tokens)])
    prefixes = sum(len(pair[1]) - len(os.path.commonprefix(pair)) for pair in neighbours)  # noqa: RUF071
    check_size("prefixes of Unigram tokens", prefixes, MAX_UNIGRAM_PREFIXES)


def _check_model(model: dict[str, Any], text: str) -> int:
    """Checks the tokenizer's model against the limits, and returns its highest id."""
    if isinstance(vocab := model["vocab"], list):
        _check_unigram([token.encode() for token, _ in vocab])
        highest = len(vocab) - 1
    else:
        check_size("characters in a token", max(map(len, vocab), default=0), MAX_TOKEN_CHARS)
        highest = max(vocab.values(), default=0)
        check_size("unused ids", highest + 1 - len(vocab), MAX_UNUSED_IDS)
    check_size("max_input_chars_per_word", model.get("max_input_chars_per_word", 0), MAX_WORDPIECE_CHARS)
    for affix in "continuing_subword_prefix", "end_of_word_suffix", "unk_token":
        check_size(f"characters in {affix}", len(model.get(affix) or ""), MAX_AFFIX_CHARS)
    # The library cuts the prefix off each merge unchecked, and aborts the process if that splits a character.
    if prefix := model.get("continuing_subword_prefix"):
        merges = json.loads(text)["model"].get("merges", [])
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)
        if not all(pair[-1].startswith(prefix) for pair in pairs):
            raise ValueError("its merges lack its continuing_subword_prefix")
    return highest


def steps_of(layout: dict[str, Any], stage: str) -> list[dict[str, Any]]:
    rule = layout.get(stage)
    return [] if rule is None else rule[_STAGES[stage]] if rule.get("type") == "Sequence" else [rule]


def is_nmt_nfkc(step: dict[str, Any]) -> bool:
    table = str(step.get("precompiled_charsmap")).encode(errors="replace")
    return step.get("type") == "Precompiled" and hashlib.sha256(table).hexdigest() == NMT_NFKC


def _usual_steps(layout: dict[str, Any], stage: str) -> list[dict[str, Any]]:
    """The steps that need no sandbox: known to be linear, and to lengthen text little. Each type counts once."""
    usual: dict[str, dict[str, Any]] = {}
    for step in steps_of(layout, stage):
        if is_nmt_nfkc(step) or (
            step.get("type") in _USUAL_TYPES.split()
            and len(json.dumps(step)) <= MAX_STEP_CHARS
            and all(step[key] in values for key, values in _USUAL_VALUES.items() if key in step)
            and sum("Sequence" in piece for piece in step.get("single", [])) <= 1
        ):
            usual.setdefault(step["type"], step)
    return list(usual.values())


def _unusual(layout: dict[str, Any]) -> set[str]:
    return {stage for stage in _STAGES if _usual_steps(layout, stage) != steps_of(layout, stage)}


def with_usual_rules(text: str) -> str:
    """A tokenizer.json without the steps that need the sandbox, for a library that would run them outside it."""
    if is_longest_match(layout := parse_json(text)):
        return with_usual_rules(json.dumps(as_wordpiece(layout)))
    usual = {stage: {"type": "Sequence", _STAGES[stage]: _usual_steps(layout, stage)} for stage in _unusual(layout)}
    return json.dumps(json.loads(text) | usual) if usual else text


def before_spaces(tokens: Iterable[str]) -> set[str]:
    """What comes before a ▁ within any of the tokens: a character, or the token of a byte."""
    return {piece for token in tokens if "▁" in token[1:] for piece in _BEFORE_SPACE.findall(token)}


def check_added(tokens: list[str]) -> None:
    check_size("added tokens", len(tokens), MAX_ADDED_TOKENS)
    check_size("characters in its added tokens", sum(map(len, tokens)), MAX_ADDED_CHARS)
    check_size("characters in a token", max(map(len, tokens), default=0), MAX_TOKEN_CHARS)


def parse_backend(text: str) -> Any:
    """A `tokenizers.Tokenizer`, or a guard around one that is used in the same way."""
    layout = parse_json(text)
    highest = _check_model(layout["model"], text)
    joined = before_spaces(layout["model"]["vocab"]) if isinstance(layout["model"]["vocab"], dict) else set()
    longest = is_longest_match(layout)
    del layout["model"]
    check_added([token["content"] for token in layout.get("added_tokens", [])])
    unusual = _unusual(layout) - ({"pre_tokenizer"} if longest else set())
    backend: Any = _GuardedBackend(text, layout, unusual) if unusual else tokenizers.Tokenizer.from_str(text)
    backend.highest_learned_id, backend.before_spaces = highest, joined  # to list its vocabulary again would be slow
    backend.matches_longest = longest
    trim_heap()  # the library takes three times as much to parse a vocabulary as to keep it
    return backend


def json_of(backend: Any) -> str:
    """Its tokenizer.json, with each merge as one text where that is plain: pairs take twice the memory to parse."""
    text = backend.to_str().encode()
    at = text.rfind(b'"merges":[["')  # they come last
    if at < 0 or text.find(b" ", at) > 0 or text.find(b'["#version', at) > 0:  # the library would skip that line
        return str(text.decode())
    lines = bytearray(text[:at] + b'"merges":[')
    for pair in _PAIR.finditer(text, len(lines)):
        lines += b'"%b %b",' % pair.groups()
    lines[-1:] = b"]}}"
    return lines.decode()


def matches_longest(backend: Any) -> bool:
    """Whether its tokens are the longest matches over bytes, with none picked out before."""
    return getattr(backend, "matches_longest", False) and all(
        token.special for token in backend.get_added_tokens_decoder().values()
    )


def vocab_size(backend: Any) -> int:
    highest = getattr(backend, "highest_learned_id", None) or max(backend.get_vocab().values())
    return int(max([highest, *backend.get_added_tokens_decoder()])) + 1


class _GuardedBackend:
    """Passes a text or some ids to the library only after its rules have dealt with them in the sandbox."""

    _inner: Any
    _rules: dict[str, Any]
    _unusual: set[str]

    def __init__(self, text: str, layout: dict[str, Any], unusual: set[str]) -> None:
        rules = {key: layout.get(key) for key in _STAGES} | {"added_tokens": layout.get("added_tokens", [])}
        _sandbox.call("encode", 1, json.dumps(rules), [], False)  # loading compiles patterns, and normalizes tokens
        vars(self).update(_inner=tokenizers.Tokenizer.from_str(text), _rules=rules, _unusual=unusual)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._inner, name, value)

    def _try_encoding(self, texts: list[str]) -> None:
        if self._unusual != {"decoder"}:
            rules = json.dumps(self._rules)
            seconds = SECONDS_PER_CALL + SECONDS_PER_CHAR * (len(texts) + sum(map(len, texts)) + len(rules) / 100)
            _sandbox.call("encode", seconds, rules, texts, self._inner.encode_special_tokens)

    def encode(self, text: str, **options: bool) -> Any:
        self._try_encoding([text])
        return self._inner.encode(text, **options)

    def encode_batch_fast(self, texts: list[str], **options: bool) -> Any:
        self._try_encoding(texts)
        return self._inner.encode_batch_fast(texts, **options)

    def decode(self, ids: list[int], skip_special_tokens: bool) -> Any:
        if "decoder" in self._unusual:
            added = self._inner.get_added_tokens_decoder() if skip_special_tokens else {}
            spelled = (self._inner.id_to_token(i) for i in ids if not (i in added and added[i].special))
            tokens = [token for token in spelled if token is not None]
            seconds = SECONDS_PER_CALL + SECONDS_PER_CHAR * sum(map(len, tokens))
            _sandbox.call("decode", seconds, json.dumps({"decoder": self._rules["decoder"]}), tokens)
        return self._inner.decode(ids, skip_special_tokens=skip_special_tokens)

    def add_tokens(self, tokens: list[Any]) -> None:
        self._add(self._inner.add_tokens, tokens)

    def add_special_tokens(self, tokens: list[Any]) -> None:
        self._add(self._inner.add_special_tokens, tokens)

    def _add(self, add: Callable[[list[Any]], int], tokens: list[Any]) -> None:
        """Adds tokens in the sandbox too, since they may be normalized, and split a text before the other rules."""
        self._try_encoding(list(map(str, tokens)))
        if add(tokens):
            added = sorted(self._inner.get_added_tokens_decoder().items())
            self._rules["added_tokens"] = [{"id": i, **token.__getstate__()} for i, token in added]
