"""The tokenizer in a GGUF's metadata, as a tokenizer.json that gives llama.cpp's ids."""

import base64
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.interop.gguf import token_rules as rules
from uzaleat.interop.gguf.token_rules import CONTROL, NORMAL, PREFIX, SPACE, UNKNOWN, UNUSED, USER_DEFINED
from uzaleat.interop.hf.tokenizer_files import WORST_SCORE
from uzaleat.monitor import Monitor
from uzaleat.system.memory import trim_heap
from uzaleat.tokenizer import Dialogue, Message, Tokenizer, longest_match, world
from uzaleat.tokenizer.byte_level import byte_characters
from uzaleat.tokenizer.tokenizer import MAX_STOP_IDS
from uzaleat.tokenizer.tokenizer_json import (
    MAX_WORDPIECE_CHARS,
    RUNS_OF_SPACES,
    SPLIT_AT_SPACES,
    check_size,
    parse_backend,
)

Layout = dict[str, Any]  # of a tokenizer.json

MAX_MERGES, MAX_VOCABULARY_CHARS = 2**20, 2**24
MAX_PIECE_CHARS = 2**10  # of SentencePiece, where each way to split a token is tried
_PADDING = re.compile(r"\[PAD\d+\]|<dummy\d+>")  # as the converters name the rows that are no token
_LOOKS_LIKE_CONTROL = re.compile(r"<[|｜].+[|｜]>")


class _Vocabulary:
    """The keys under tokenizer.ggml, checked. A ValueError says how they are damaged."""

    def __init__(self, keys: Mapping[str, Any]) -> None:
        self._own = {key.removeprefix(PREFIX): value for key, value in keys.items() if key.startswith(PREFIX)}
        self.architecture, self.name = (str(keys.get(f"general.{key}", "")) for key in ("architecture", "name"))
        self.template = keys.get(rules.TEMPLATE_KEY, "")
        if not isinstance(self.template, str):
            raise ValueError(f"{rules.TEMPLATE_KEY} is not text")
        plain = {key: value.item() if isinstance(value, np.generic) else value for key, value in self._own.items()}
        self.keys: dict[str, Any] = {key: value for key, value in plain.items() if type(value) in (bool, int, str)}
        self.keys.pop("token_type_count", None)  # which is the model's
        if self.keys.get("pre") == "gemma4" and "merges" in self._own:  # Ollama's converter calls its model llama
            self.keys["model"] = "gemma4"
        if (name := self.keys.get("model")) not in _MODELS:
            raise UzaleatError(
                f"It is of the kind {name!r:.60}, and uzaLEAT implements {', '.join(_MODELS)}."
                if name
                else f"It has no {PREFIX}model, and so no tokenizer."
            )
        self.model = _MODELS[name]
        self.listed = self.texts("tokens", rules.MAX_TOKENS)
        if not self.listed:
            raise ValueError(f"{PREFIX}tokens is empty")
        self.kinds = self.numbers("token_type", "iu", NORMAL)
        if len(wrong := np.flatnonzero((self.kinds < 0) | (self.kinds > rules.BYTE))):
            raise ValueError(f"token {wrong[0]:,} has the type {self.kinds[wrong[0]]}, and the types end at 6")
        self._check_ids()

        size, named = len(self.listed), {i for key, i in self.keys.items() if key.endswith("_token_id")}
        while size > 1 and size - 1 not in named and self._is_padding(size - 1):
            size -= 1
        self.added = {int(i) for i in np.flatnonzero(np.isin(self.kinds[:size], (UNKNOWN, CONTROL, USER_DEFINED)))}
        self.spelling = rules.SPELLINGS.get(name, rules.Spelling())
        self.tokens = [
            f"[EMPTY_{i}]" if not token else token if i in self.added else self.spelling.read(token)
            for i, token in enumerate(self.listed[:size])
        ]
        self.ids = {token: i for i, token in enumerate(self.tokens)}
        if len(self.ids) < size:
            i, token = next((i, token) for i, token in enumerate(self.tokens) if self.ids[token] != i)
            raise ValueError(f"tokens {i:,} and {self.ids[token]:,} are both {self.listed[i]!r:.60}")
        usual = {key: i for key, i in self.model.ids.items() if i < size}
        ids = usual | self.keys
        self.roles: dict[str, int] = {role: ids[key] for role, key in rules.ROLES.items() if key in ids}
        self.ends = [] if self.is_encoder else self._ends(usual)

    def _is_padding(self, i: int) -> bool:
        return bool(self.kinds[i] == UNUSED or (self.kinds[i] != NORMAL and _PADDING.fullmatch(self.listed[i])))

    def _check_ids(self) -> None:
        """llama.cpp passes over an id that is out of range, which some files have in place of none."""
        for key in self._own:
            value, is_id = self.keys.get(key), key.endswith("_token_id")
            if is_id and type(value) is not int:
                raise ValueError(f"{PREFIX}{key} is not a whole number")
            if type(value) is int and not 0 <= value < (len(self.listed) if is_id else 2**32):
                del self.keys[key]

    def _ends(self, usual: dict[str, int]) -> list[int]:
        more = np.asarray(self._own.get("eos_token_ids", []))  # Ollama's
        check_size("stop tokens", more.size, MAX_STOP_IDS // 2)
        if more.size and (more.ndim != 1 or more.dtype.kind not in "iu"):
            raise ValueError(f"{PREFIX}eos_token_ids is not an array of whole numbers")
        ends = rules.llama_cpp_ends(usual | self.keys, self.ids.get)
        ends += [i for i in more.tolist() if 0 <= i < len(self.tokens)]
        # For RWKV a file lists the blank line too, which ends a reply and no other text.
        return [i for i in dict.fromkeys(ends) if i in self.added or self.keys["model"] != "rwkv"]

    @property
    def is_encoder(self) -> bool:
        return self.keys["model"] == "bert" or "bert" in self.architecture

    @property
    def learned(self) -> dict[str, int]:
        """The ids by token, without the added tokens at the end, which then follow by themselves."""
        size = len(self.tokens)
        while size > 1 and size - 1 in self.added:
            size -= 1
        return self.ids if size == len(self.tokens) else dict(zip(self.tokens[:size], range(size), strict=True))

    def has(self, key: str) -> bool:
        return key in self._own

    def flag(self, key: str, default: bool) -> bool:
        if key in self._own and type(self.keys.get(key)) is not bool:
            raise ValueError(f"{PREFIX}{key} is neither true nor false")
        return bool(self.keys.get(key, default))

    def texts(self, key: str, most: int) -> list[str]:
        if (texts := self._own.get(key)) is None:
            raise ValueError(f"it lacks {PREFIX}{key}")
        if not isinstance(texts, list | np.ndarray) or not all(isinstance(text, str) for text in texts):
            raise ValueError(f"{PREFIX}{key} is not an array of UTF-8 texts")
        check_size(key, len(texts), most)
        check_size(f"characters in its {key}", sum(map(len, texts)), MAX_VOCABULARY_CHARS)
        return texts if isinstance(texts, list) else texts.tolist()

    def numbers(self, key: str, kinds: str, default: float) -> np.ndarray[Any, Any]:
        """One for each token."""
        numbers = np.asarray(self._own[key]) if key in self._own else np.full(len(self.listed), default)
        if numbers.ndim != 1 or numbers.dtype.kind not in kinds or np.isnan(numbers).any():
            raise ValueError(f"{PREFIX}{key} is not an array of {'numbers' if 'f' in kinds else 'whole numbers'}")
        if len(numbers) < len(self.listed):
            raise ValueError(f"{PREFIX}{key} has {len(numbers):,} values, for {len(self.listed):,} tokens")
        return numbers[: len(self.listed)]

    def table(self, key: str) -> bytes:
        values = np.asarray(self._own.get(key, np.zeros(0, np.uint8)))
        if values.size and values.dtype.kind not in "iu":
            raise ValueError(f"{PREFIX}{key} is not an array of bytes")
        return values.astype(np.uint8).tobytes()

    @property
    def scores(self) -> np.ndarray[Any, Any]:
        return self.numbers("scores", "iuf", 0.0).clip(-1e38, 1e38).astype("<f4")

    def merges(self) -> Layout:
        """The vocab and merges of BPE."""
        lines, vocab = self.texts("merges", MAX_MERGES), self.learned
        if lines == [rules.NO_MERGE]:
            lines = []
        for rank, line in enumerate(lines):
            left, right = _halves(line)
            if not (left in vocab and right in vocab and left + right in vocab):
                if not self.ids.keys() >= {left, right, left + right}:
                    raise ValueError(f"merge {rank:,}, {line!r:.60}, does not join two tokens into a third")
                vocab = self.ids
        return {"vocab": vocab, "merges": _unambiguous(lines)}


def _unambiguous(merges: list[str]) -> list[Any]:
    """As lines if the library reads them rightly, since pairs take more memory."""
    are_plain = all(line.count(" ") == 1 and not line.startswith("#version") for line in merges)
    return merges if are_plain else [*map(_halves, merges)]


def _halves(merge: str) -> tuple[str, str]:
    at = merge.find(" ", 1)
    return (merge[:at], merge[at + 1 :]) if at > 0 else ("", "")


_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
_STEPS = {
    "bytes": _BYTE_LEVEL,
    "words": _BYTE_LEVEL | {"use_regex": True},
    "digits": {"type": "Digits", "individual_digits": True},
}


def _byte_level(vocabulary: _Vocabulary) -> Layout:
    name = vocabulary.keys.get("pre", "default")
    if name == "default":
        name = rules.SPLITTER_OF_ARCHITECTURE.get(vocabulary.architecture, name)
    if (splitter := rules.SPLITTERS.get(name)) is None:
        raise UzaleatError(
            "It names no pre-tokenizer, so its ids cannot be known; use a file from a newer converter."
            if name == "default"
            else f"Its pre-tokenizer is {name!r:.60}, which uzaLEAT does not implement."
        )
    vocabulary.keys["pre"] = name
    vocabulary.keys.setdefault("add_bos_token", splitter.adds_bos)
    steps = [
        _STEPS.get(step) or {"type": "Split", "pattern": {"Regex": step}, "behavior": "Isolated", "invert": False}
        for step in splitter.steps
    ]
    model = {"type": "BPE", "ignore_merges": splitter.ignores_merges} | vocabulary.merges()
    splits = steps[0] if len(steps) == 1 else {"type": "Sequence", "pretokenizers": steps}
    return {"model": model, "pre_tokenizer": splits, "decoder": _STEPS["words"]}


def _with_spaces_marked(vocabulary: _Vocabulary, model: Layout, prepends: bool) -> Layout:
    unknown = vocabulary.tokens[vocabulary.roles["unk_token"]] if "unk_token" in vocabulary.roles else None
    model |= {"type": "BPE", "byte_fallback": True, "fuse_unk": True}
    model["unk_token"] = unknown if unknown in model["vocab"] else None
    decoders: list[Layout] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prepends
    both = {"type": "Sequence", "normalizers": [rules.PREPENDING_SPACE, rules.MARKING_SPACES]}
    normalizer = both if prepends else rules.MARKING_SPACES
    return {"model": model, "normalizer": normalizer, "decoder": {"type": "Sequence", "decoders": decoders}}


def _sentencepiece(vocabulary: _Vocabulary) -> Layout:
    """It joins the neighbours that make the token with the best score, so every split of a token is a merge.

    Among equal scores it takes the leftmost. Those are runs of white space, where the longest comes to the same.
    """
    pieces = {token for i, token in enumerate(vocabulary.tokens) if i not in vocabulary.added}
    check_size("characters in a token of SentencePiece", max(map(len, pieces), default=0), MAX_PIECE_CHARS)
    lengths = np.fromiter(map(len, vocabulary.tokens), np.int32)
    merges: list[Any] = []
    for token in map(vocabulary.tokens.__getitem__, np.lexsort((-lengths, -vocabulary.scores[: len(lengths)]))):
        if token in pieces and " " not in token:  # no text has a space, once they are marked
            splits = (at for at in range(len(token) - 1, 0, -1) if token[:at] in pieces and token[at:] in pieces)
            merges += [f"{token[:at]} {token[at:]}" for at in splits]
            check_size("merges", len(merges), MAX_MERGES)
    # Ollama's files of Gemma do not say so, and its engine puts no space there.
    prepends = vocabulary.flag("add_space_prefix", not vocabulary.architecture.startswith("gemma"))
    vocabulary.keys["add_space_prefix"] = prepends
    return _with_spaces_marked(vocabulary, {"vocab": vocabulary.learned, "merges": _unambiguous(merges)}, prepends)


def _gemma4(vocabulary: _Vocabulary) -> Layout:
    vocabulary.keys["add_bos_token"] = True  # llama.cpp does, whatever the file says
    return _with_spaces_marked(vocabulary, vocabulary.merges(), prepends=False)


def _wordpiece(vocabulary: _Vocabulary) -> Layout:
    if (unknown := vocabulary.roles.get("unk_token")) is None:
        raise ValueError(f"it lacks {PREFIX}unknown_token_id")
    model: Layout = {"type": "WordPiece", "vocab": vocabulary.ids, "unk_token": vocabulary.tokens[unknown]}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": MAX_WORDPIECE_CHARS}
    lowers = vocabulary.flag("normalizer.lowercase", True)
    normalizer = {"lowercase": lowers, "strip_accents": vocabulary.flag("normalizer.strip_accents", lowers)}
    return {
        "model": model,
        "normalizer": rules.UNCASED | normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _unigram(vocabulary: _Vocabulary) -> Layout:
    scores = vocabulary.scores[: len(vocabulary.tokens)]
    scores[np.isin(vocabulary.kinds[: len(scores)], (UNKNOWN, CONTROL, UNUSED))] = WORST_SCORE  # no text spells them
    pieces = list(zip(vocabulary.tokens, scores.tolist(), strict=True))
    model = {"type": "Unigram", "vocab": pieces, "unk_id": vocabulary.roles.get("unk_token"), "byte_fallback": False}
    scheme = "always" if vocabulary.flag("add_space_prefix", False) else "never"
    marker = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": True}
    table, trims = vocabulary.table("precompiled_charsmap"), vocabulary.flag("remove_extra_whitespaces", False)
    normalizers: list[Layout] = []
    if table:
        if int.from_bytes(table[:4], "little") + 4 >= len(table):
            raise ValueError(f"{PREFIX}precompiled_charsmap is cut off")
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()})
    splits = trims and scheme == "always"
    if trims and not splits:
        normalizers += [{"type": "Strip", "strip_left": True, "strip_right": True}, RUNS_OF_SPACES]
    return {
        "model": model,
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*[SPLIT_AT_SPACES] * splits, marker]},
        "decoder": marker,
    }


def _longest_match(vocabulary: _Vocabulary) -> Layout:
    learned = vocabulary.learned
    check_size("bytes in a token of RWKV", max(map(len, learned)), longest_match.MAX_TOKEN_BYTES)
    check_size("bytes in all tokens of RWKV", sum(map(len, learned)), longest_match.MAX_VOCABULARY_BYTES)
    if not learned.keys() >= set(byte_characters()):
        raise ValueError("it lacks a token for some of the 256 bytes")
    # The published templates keep blank lines within a turn, and some leave half a tag open for an answer to learn.
    if "'User: '" in vocabulary.template or "rwkv-world" in vocabulary.template or not vocabulary.template:
        vocabulary.template = world.TEMPLATE.replace(world.END_OF_TEXT, vocabulary.tokens[0] * (0 in vocabulary.added))
    return longest_match.layout_of(learned)


class _Model(NamedTuple):
    layout: Callable[[_Vocabulary], Layout]
    ids: Mapping[str, int] = {}  # llama.cpp's, where the file does not say
    adds_bos: bool = False
    adds_eos: bool = False


_MODELS = {  # by tokenizer.ggml.model
    "gpt2": _Model(_byte_level),
    "llama": _Model(_sentencepiece, {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}, adds_bos=True),
    "gemma4": _Model(_gemma4),
    "bert": _Model(_wordpiece, {"unknown_token_id": 100, "bos_token_id": 101, "seperator_token_id": 102}),
    "t5": _Model(_unigram, {"eos_token_id": 1, "unknown_token_id": 2}, adds_eos=True),
    "rwkv": _Model(_longest_match, {"bos_token_id": 0, "eos_token_id": 0}),
}


def _added_tokens(vocabulary: _Vocabulary) -> list[Layout]:
    """One that ends a text or frames a turn is a control token, whatever its type."""
    tokens, is_phi3 = vocabulary.tokens, rules.PHI3_NAME.search(vocabulary.name)
    controls = {i for i in vocabulary.ends if i in vocabulary.added or tokens[i][0] + tokens[i][-1] in ("<>", "[]")}
    controls |= {
        i
        for i in vocabulary.added
        if vocabulary.kinds[i] != USER_DEFINED
        or (_LOOKS_LIKE_CONTROL.fullmatch(tokens[i]) and tokens[i] in vocabulary.template)
    }
    takes_space = vocabulary.roles.get("mask_token") if vocabulary.architecture == "modern-bert" else None
    return [
        {"id": i, "content": tokens[i], "special": i in controls, "normalized": False, "single_word": False}
        | {"lstrip": i == takes_space, "rstrip": bool(is_phi3) and tokens[i] not in rules.PHI3_UNSTRIPPED}
        for i in sorted(vocabulary.added | controls)
    ]


def _edges(vocabulary: _Vocabulary) -> tuple[list[int], list[int]]:
    """The ids that llama.cpp puts before a prompt, and after it."""
    roles, model = vocabulary.roles, vocabulary.model
    if vocabulary.keys["model"] == "bert":
        edges = [roles.get("cls_token", roles.get("bos_token"))], [roles.get("sep_token")]
    else:
        before, after = (
            vocabulary.flag("add_bos_token", model.adds_bos),
            vocabulary.flag("add_eos_token", model.adds_eos),
        )
        edges = [roles.get("bos_token")] * before, [roles.get("eos_token")] * after
    if None in edges[0] + edges[1]:
        raise ValueError("it lacks the id of a token that it puts around each prompt")
    return [i for i in edges[0] if i is not None], [i for i in edges[1] if i is not None]


def _post_processor(tokens: list[str], before: list[int], after: list[int]) -> Layout | None:
    def framed(text: str, kind: int, opening: list[int]) -> list[Layout]:
        first, last = ([{"SpecialToken": {"id": tokens[i], "type_id": kind}} for i in ids] for ids in (opening, after))
        return [*first, {"Sequence": {"id": text, "type_id": kind}}, *last]

    named = {tokens[i]: {"id": tokens[i], "ids": [i], "tokens": [tokens[i]]} for i in before + after}
    single = framed("A", 0, before)
    pair = single + framed("B", 1, [] if after else before)
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": named} if named else None


def _origin(vocabulary: _Vocabulary, added: set[int]) -> dict[str, Any]:
    tokens, written = vocabulary.tokens, vocabulary.spelling.written
    respelled = {
        i: token
        for i, token in enumerate(vocabulary.listed)
        if token != (rules.padding_token(i) if i >= len(tokens) else tokens[i] if i in added else written(tokens[i]))
    }
    scores = rules.packed(vocabulary.scores) if vocabulary.has("scores") else ""
    name = vocabulary.name if rules.PHI3_NAME.search(vocabulary.name) else ""
    kinds = rules.packed(vocabulary.kinds.astype(np.uint8))
    origin = rules.Origin(vocabulary.keys, len(tokens), kinds, scores, respelled, name)
    return dict(msgspec.to_builtins(origin, str_keys=True))


def _tokenizer(keys: Mapping[str, Any]) -> Tokenizer:
    vocabulary = _Vocabulary(keys)
    layout = vocabulary.model.layout(vocabulary)
    added, (before, after) = _added_tokens(vocabulary), _edges(vocabulary)
    layout |= {"added_tokens": added, "post_processor": _post_processor(vocabulary.tokens, before, after)}
    origin = _origin(vocabulary, {token["id"] for token in added})
    roles, ends = vocabulary.roles, list(dict.fromkeys([*after, *vocabulary.ends]))
    special = {role: vocabulary.tokens[i] for role, i in roles.items()}
    template, mask = ("", roles.get("mask_token")) if vocabulary.is_encoder else (vocabulary.template, None)
    text = msgspec.json.encode(layout).decode()
    del vocabulary, layout  # before the library makes its own
    start = [*before, *([roles["bos_token"]] if "bos_token" in roles else []), *ends, 0][0]
    return Tokenizer(parse_backend(text), template, start, ends, False, [*ends, start][0], mask, special, origin=origin)


def with_framed_template(tokenizer: Tokenizer, template: str) -> Tokenizer:
    """With that chat template, after the BOS token if llama.cpp would add it. A template that fails is an error."""
    tokenizer = tokenizer.with_template(template, {})
    before = tokenizer.prompt_edges[0]
    if tokenizer.chat_prompt(Dialogue((Message("user", "a"),))).ids[: len(before)] == before:
        return tokenizer
    return tokenizer.with_template("{{ bos_token }}" + template, {})


def tokenizer_in(keys: Mapping[str, Any], title: str, monitor: Monitor) -> Tokenizer:
    """From all of a GGUF's metadata. Its vocab_size leaves out the padding at the end of the file's tokens."""
    try:
        tokenizer = _tokenizer(keys)
    except UzaleatError as error:
        raise UzaleatError(f"cannot use the tokenizer of {title}. {error}") from error
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # the library raises plain Exception, and a panic in it is not even that
        raise UzaleatError(f"the tokenizer of {title} is damaged: {error!s:.200}") from error
    finally:
        trim_heap()
    if not (tokenizer.stop_ids or tokenizer.mask_id is not None):
        monitor.warning(f"{title} declares no end token, so the model will not stop by itself")
    if not (template := tokenizer.chat_template):
        return tokenizer
    try:
        if re.fullmatch(r"[\w.-]+", template):
            raise UzaleatError(f"It only names one of llama.cpp's chat formats, {template:.60}; give --template.")
        return with_framed_template(tokenizer, template)
    except UzaleatError as error:
        monitor.warning(f"{title} will not chat. {error}")
    return tokenizer if "{" in template else tokenizer.without_template()
