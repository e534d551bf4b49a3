"""Text is cut and its words remembered only where the library would give the whole text the same ids."""

import json
import random
import re

import numpy as np
import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from uzaleat.data.preparing.tokenizing import SpanEncoder
from uzaleat.tokenizer import Tokenizer, tokenizer_json
from uzaleat.tokenizer.chat_template import Joiner, Span
from uzaleat.tokenizer.tokenizer import PIECE_CHARS
from uzaleat.tokenizer.tokenizer_json import WORD_PATTERNS, parse_backend

BITS = [*" \n\t\r.,'/<>▁aB7é字\u0301\x1c\x85\xa0", " ", " ", "\n", "'s", "'LL", "123", "the", "<think>", "> </", ".\n/"]
BITS += [*'"_，。🙂\0\ufffd', "  ", "\n\n", "\r\n", "1234", " the", "e\u0301"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def random_texts(count=600):
    rng = random.Random(0)
    return ["".join(rng.choices(BITS, k=rng.randint(2, 24))) for _ in range(count)]


def byte_level(first, use_regex=False):
    """Every word becomes one token, so a wrong cut shows."""
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.normalizer = normalizers.NFC()
    library.pre_tokenizer = pre_tokenizers.Sequence([first, pre_tokenizers.ByteLevel(False, use_regex=use_regex)])
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    library.train_from_iterator(random_texts(), trainer)
    return library


def splitting(name, behavior="isolated"):
    return byte_level(pre_tokenizers.Split(tokenizers.Regex(WORD_PATTERNS[name]), behavior, behavior == "removed"))


def sentencepiece(scheme=None, merges=()):
    """Gemma's, or with a scheme Llama 2's. The text's `é` and `字` fall back to bytes."""
    merges = [*merges, (">", "▁"), ("<", "/"), (">▁", "</"), ("▁", "▁"), ("▁", "a"), ("t", "h"), ("▁", "th")]
    tokens = dict.fromkeys([*BYTES, *"▁\n\t.,'/<>aB7thes", *map("".join, merges)])
    model = tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, merges, byte_fallback=True)
    library = tokenizers.Tokenizer(model)
    if scheme:
        library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        library.normalizer = normalizers.Replace(" ", "▁")
        library.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    library.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in ("\n\n", "▁▁", ". ")])
    return library


LIBRARIES = {name: lambda name=name: splitting(name) for name in WORD_PATTERNS} | {
    "inverted, as Phi-4's": lambda: splitting("gpt-4o", "removed"),
    "digits": lambda: byte_level(pre_tokenizers.Digits(individual_digits=True), use_regex=True),
    "gemma": sentencepiece,
    "llama 2": lambda: sentencepiece("first"),
    "llama 2, legacy": lambda: sentencepiece("always"),
}


@pytest.mark.parametrize("make", LIBRARIES.values(), ids=LIBRARIES)
def test_words_and_spans_have_the_ids_of_the_whole_with_no_sandbox(make, monkeypatch):
    monkeypatch.delattr(tokenizer_json, "_sandbox")
    library, rng = make(), random.Random(1)
    library.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    library.add_special_tokens(["<turn>", tokenizers.AddedToken("<bare>", lstrip=True, rstrip=True, normalized=False)])
    backend = parse_backend(library.to_str())
    tokenizer = Tokenizer(backend, "", 0, [])
    assert tokenizer.word_end

    encoder, join = SpanEncoder(tokenizer, 1000), Joiner(backend).join
    for text in random_texts():
        at = rng.choice([1, *(found.end() for found in re.finditer("\n", text))])
        strips_alike = not re.search("\x1c|\n\n|[.] ", text)  # the library strips no \x1c, nor an added token
        controls = "<turn>", *["<bare>"] * strips_alike
        before, after = rng.choices(controls, k=2)
        first, last = (Span([library.token_to_id(control)], False) for control in (before, after))
        cases = {before + text + after: join([first, Span(text[:at], False), Span(text[at:], True), last])}
        cases[text] = [Span(text, True)]
        for whole, spans in cases.items():
            ids = np.frombuffer(b"".join(encoder.encode(spans)), np.int32).tolist()
            assert ids == library.encode(whole).ids, (whole, at)


def test_a_long_text_is_not_cut_within_a_token_that_has_a_space():
    library, text = sentencepiece(), "a" * PIECE_CHARS + "> </a the"
    pieces = list(Tokenizer(parse_backend(library.to_str()), "", 0, []).cut(text))
    assert len(pieces) == 2
    assert [i for piece in pieces for i in library.encode(piece).ids] == library.encode(text).ids


@pytest.mark.parametrize(
    "change", [{"byte_fallback": False}, {"ignore_merges": True}, {"end_of_word_suffix": "</w>"}], ids=str
)
def test_other_models_have_no_sure_words(change):
    layout = json.loads(sentencepiece().to_str())
    layout["model"] |= change
    assert Tokenizer(parse_backend(json.dumps(layout)), "", 0, []).word_end is None


def test_nor_has_one_that_joins_a_byte_to_a_space():
    assert Tokenizer(sentencepiece(merges=[("<0xA9>", "▁")]), "", 0, []).word_end is None


def test_the_patterns_are_those_that_transformers_has():
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    assert WORD_PATTERNS.items() <= GGUF_PRE_TOKENIZER_SPLITS.items()
