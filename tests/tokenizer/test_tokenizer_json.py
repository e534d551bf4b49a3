"""A tokenizer may be a stranger's. It encodes as the library would have it, or is refused within the limits."""

import json

import pytest
import tokenizers

from uzaleat import UzaleatError
from uzaleat.tokenizer import Tokenizer, tokenizer_json
from uzaleat.tokenizer.tokenizer import MAX_WHOLE_CHARS
from uzaleat.tokenizer.tokenizer_json import WORDS, json_of, parse_backend, parse_json, with_usual_rules

LETTERS = ["?", *"abcdefghijklmnopqrstuvwxyz ▁", "▁a", "he", "▁t", "▁the"]
BPE = {"type": "BPE", "vocab": {token: i for i, token in enumerate(LETTERS)}, "unk_token": "?"}
BPE["merges"] = [["▁", "a"], ["h", "e"], ["▁", "t"], ["▁t", "he"]]
BYTES = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": False}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
SEQUENCE = {"Sequence": {"id": "A", "type_id": 0}}
TEXT = "the cat hello"


def replace(old, new, kind="String"):
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def split(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def repeating(times):
    return {"type": "TemplateProcessing", "single": [SEQUENCE] * times, "pair": [SEQUENCE], "special_tokens": {}}


def sequence(name, *steps):
    return {"type": "Sequence", name: steps}


def added(*contents):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "special"], False) | {"normalized": True}
    return [{"id": len(LETTERS) + at, "content": content, **flags} for at, content in enumerate(contents)]


def text_of(**parts):
    return json.dumps({"version": "1.0", "added_tokens": [], "model": BPE} | parts)


def load(text):
    return Tokenizer.from_dict({"tokenizer": text, "chat_template": "", "start_id": 0, "stop_ids": []})


DOUBLING = sequence("normalizers", *[replace("z", "zz")] * 40)
SLOW = "(?:.|.){1,17}(?<=0)"  # too few steps at each place for the library to give up
RULES = {
    "a long replacement": ({"normalizer": replace("hello", "x" * 1000)}, "make 1,008 characters of 13 bytes"),
    "a long opening": ({"normalizer": {"type": "Prepend", "prepend": "x" * 1000}}, "make 1,013 characters"),
    "no type": ({"normalizer": {"prepend": "x" * 1000}}, "make 1,013 characters"),
    "doubling": ({"normalizer": sequence("normalizers", *[replace("h", "hh")] * 40)}, "limit of (256 MiB|2 seconds)"),
    "doubling at loading": ({"normalizer": DOUBLING, "added_tokens": added("z")}, "limit of (256 MiB|2 seconds)"),
    "bytes of bytes": ({"pre_tokenizer": sequence("pretokenizers", *[BYTES] * 8)}, "its rules make"),
    "backtracking": ({"pre_tokenizer": split("(?:.|.|.|.|.|.){1,13}(?<=0)")}, "retry-limit|limit of 2 seconds"),
    "a repeated text": ({"post_processor": repeating(30)}, "make 390 characters"),
    "a decoder": ({"decoder": replace("h", "x" * 1000)}, "its rules make 2,0"),
    "a doubling decoder": ({"decoder": sequence("decoders", *[replace("h", "hh")] * 40)}, "limit of (256|2 seconds)"),
}
SIZES = {
    "values in its JSON": lambda: {"model": BPE | {"merges": [[]] * 2_500_000}},
    "characters in a token": lambda: {"model": BPE | {"vocab": {"a" * (2**18 + 1): 0}}},
    "unused ids": lambda: {"model": BPE | {"vocab": {"a": 2**32 - 1}}},
    "added tokens": lambda: {"added_tokens": added(*map(str, range(2**16 + 1)))},
    "characters in its added tokens": lambda: {"added_tokens": added(*(letter * 2**17 for letter in LETTERS))},
    "characters in end_of_word_suffix": lambda: {"model": BPE | {"end_of_word_suffix": "x" * 257}},
    "max_input_chars_per_word": lambda: {"model": BPE | {"type": "WordPiece", "max_input_chars_per_word": 10**9}},
    "bytes in a Unigram token": lambda: {"model": {"vocab": [["a" * 1025, 0]]}},
    "prefixes of Unigram tokens": lambda: {"model": {"vocab": [[str(i) + "я" * 500, 0] for i in range(1500)]}},
    "objects in its JSON": lambda: {"model": BPE | {"merges": [{}] * 2**18}},
}
USUAL = {
    "GPT-2": {"pre_tokenizer": BYTES, "post_processor": BYTES, "decoder": BYTES},
    "Qwen": {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": sequence("pretokenizers", split(WORDS.replace("DIGITS", r"\p{N}")), BYTES),
    },
    "Llama 2": {
        "normalizer": sequence("normalizers", {"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")),
        "post_processor": repeating(1),
        "decoder": sequence("decoders", replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}),
    },
    "Mistral": {"pre_tokenizer": METASPACE, "decoder": METASPACE},
}
UNUSUAL = {
    "normalizer": sequence("normalizers", {"type": "NFKC"}, replace(" {2,}", " ", "Regex"), replace("``", '"')),
    "pre_tokenizer": sequence("pretokenizers", split(r"\d{1,3}(?=(?:\d{3})*\b)"), METASPACE),
    "decoder": replace("▁+", " ", "Regex"),
}


@pytest.mark.full
@pytest.mark.parametrize(("parts", "message"), RULES.values(), ids=RULES)
def test_rules_past_a_limit_are_refused_and_the_next_ones_work(parts, message):
    with pytest.raises(UzaleatError, match=f"tokenizer failed: .*({message})"):
        tokenizer = load(text_of(**parts))
        tokenizer.decode(tokenizer.encode(TEXT))
    tokenizer = load(text_of(**UNUSUAL))
    assert tokenizer.decode(tokenizer.encode("a  cat")) == " a cat"


def test_rules_that_only_some_text_sets_off_are_stopped_wherever_it_comes():
    tokenizer = load(text_of(normalizer=replace("z", "x" * 1000)))
    assert tokenizer.decode(tokenizer.encode("a")) == "a"
    backend = parse_backend(tokenizer.to_dict()["tokenizer"])
    for use in tokenizer.encode, lambda text: tokenizer.encode_many([text]), lambda text: backend.add_tokens([text]):
        with pytest.raises(UzaleatError, match="its rules make"):
            use("z")


def test_a_token_that_is_added_later_splits_the_text_in_the_sandbox_too():
    backend = parse_backend(text_of(normalizer=replace("^b", "x" * 1000, "Regex")))
    assert len(backend.encode("cab")) == 3
    backend.add_tokens([tokenizers.AddedToken("ca", normalized=False)])
    with pytest.raises(UzaleatError, match="its rules make"):
        backend.encode("cab")


@pytest.mark.full
def test_many_slow_calls_meet_the_limit_as_one_would():
    tokenizer = load(text_of(pre_tokenizer=split(SLOW)))
    with pytest.raises(UzaleatError, match="limit of 2 seconds"):
        for _ in range(10_000):
            tokenizer.encode("a" * 40)


@pytest.mark.parametrize("what", SIZES)
def test_a_size_past_its_limit_is_refused(what):
    with pytest.raises(UzaleatError, match=f"Cannot use big.json. A tokenizer's limit for {what} is "):
        Tokenizer.from_bytes(text_of(**SIZES[what]()).encode(), "big.json")


def test_a_repeated_key_hides_no_rule():
    with pytest.raises(UzaleatError, match="repeats a key"):
        load(text_of(normalizer=DOUBLING)[:-1] + ', "normalizer": null}')


@pytest.mark.parametrize("parts", USUAL.values(), ids=USUAL)
def test_the_usual_families_need_no_sandbox(parts, monkeypatch):
    monkeypatch.delattr(tokenizer_json, "_sandbox")
    assert load(text_of(**parts)).encode(TEXT) == tokenizers.Tokenizer.from_str(text_of(**parts)).encode(TEXT).ids


@pytest.mark.parametrize("parts", [*USUAL.values(), UNUSUAL], ids=[*USUAL, "unusual"])
def test_a_long_text_has_the_ids_that_the_library_gives_the_whole(parts, english):
    text, whole = "\ufdfa" * 99 + english[: 3 * MAX_WHOLE_CHARS], tokenizers.Tokenizer.from_str(text_of(**parts))
    tokenizer, ids = load(text_of(**parts)), whole.encode(text).ids
    assert tokenizer.encode(text) == ids
    assert tokenizer.decode(ids) == whole.decode(ids)


def test_another_library_gets_only_the_usual_rules():
    rules = sequence("normalizers", {"type": "Lowercase"}, replace("z", "x" * 1000))
    assert tokenizers.Tokenizer.from_str(with_usual_rules(text_of(normalizer=rules))).encode("Z").tokens == ["z"]


def test_the_size_of_a_vocabulary_counts_its_unused_ids():
    assert load(text_of(added_tokens=added("zz"))).vocab_size == len(LETTERS) + 1
    assert load(text_of(model=BPE | {"vocab": BPE["vocab"] | {"zz": 99}})).vocab_size == 100


@pytest.mark.parametrize("style", [{"separators": ",:"}, {"indent": 2}], ids=["compact", "published"])
@pytest.mark.parametrize("form", [list, " ".join], ids=["pairs", "strings"])
def test_leaving_out_the_merges_hides_nothing_else(style, form):
    awkward = [form(pair) for pair in (['"merges":[', "\\"], ['"],["', "}"], ["a", "b"])]
    text = json.dumps({"model": {"merges": awkward, "vocab": {'"merges":[': 0}}, "after": awkward}, **style)
    assert parse_json(text) == {"model": {"merges": awkward[-1:], "vocab": {'"merges":[': 0}}, "after": awkward}


@pytest.mark.parametrize("more", [[], [" "], ["#version"]])
def test_merges_are_stored_as_lines_where_those_read_back(more):
    parts = ['"', "\\", ",", "],[", '","', "]]}}", '"merges":[["', "é", "\n", *more]
    pairs = [(left, right) for left in parts for right in parts]
    vocab = {token: i for i, token in enumerate(dict.fromkeys([*parts, *map("".join, pairs)]))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, pairs))
    text = json_of(backend)
    assert isinstance(json.loads(text)["model"]["merges"][0], list if more else str)
    assert parse_backend(text).to_str() == backend.to_str()
