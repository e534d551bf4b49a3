"""The tokenizer that is read from a GGUF: its ids, its way back to a file, and damaged keys."""

import base64
import json
import random
from functools import cache
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import tokenizers

from tests.interop import checkpoints, encoders, rwkv_checkpoints
from tests.interop.checkpoints import CHATML, TEXT, byte_level
from tests.interop.peers import llama_cpp_ids
from tests.tokenizer.chats import prompt_ids
from uzaleat import Monitor, UzaleatError
from uzaleat.data.preparing.tokenizing import short_spans
from uzaleat.interop.gguf.container import GgufFile
from uzaleat.interop.gguf.token_rules import PREFIX, SPLITTERS
from uzaleat.interop.gguf.tokenizers import tokenizer_in
from uzaleat.interop.gguf.vocabulary import add_vocabulary, vocabulary_keys
from uzaleat.tokenizer import Message, Tokenizer
from uzaleat.tokenizer.chat_template import Span

sentence_piece, like_gemma = cache(checkpoints.sentence_piece), cache(checkpoints.like_gemma)  # training has ties
Kind = gguf.TokenType
PLAIN = "It's  camelCase, in 12345 parts:/\n\n    we'LL see\r\n\tthe class </s> <|im_end|> of objects "
AWKWARD = PLAIN + "日本語 Größe 🙂 кот\u00a0▁ " + TEXT[:1500]


def listed(backend, model, **more):
    """As llama.cpp's converter lists a tokenizer.json, with three rows of padding."""
    tokens, added = [*map(backend.id_to_token, range(backend.get_vocab_size()))], backend.get_added_tokens_decoder()
    kinds = [Kind.BYTE if token.startswith("<0x") else Kind.NORMAL for token in tokens]
    for i, token in added.items():
        kinds[i] = Kind.CONTROL if token.special else Kind.NORMAL
    padding = [f"[PAD{len(tokens) + n}]" for n in range(3)]
    return {"model": model, "tokens": tokens + padding, "token_type": [*map(int, kinds + [Kind.UNUSED] * 3)]} | more


def merges_of(backend):
    return [" ".join(pair) for pair in json.loads(backend.to_str())["model"]["merges"]]


def bpe(pre="gpt-2"):
    """Its merges were learned with no splitting, so that a wrong pattern shows in the ids."""
    backend, steps = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    backend.pre_tokenizer = steps.ByteLevel(False, use_regex=False)
    options = {"special_tokens": ["<|im_end|>"], "initial_alphabet": steps.ByteLevel.alphabet(), "show_progress": False}
    backend.train_from_iterator([AWKWARD[:400]], tokenizers.trainers.BpeTrainer(vocab_size=420, **options))
    return listed(backend, "gpt2", pre=pre, merges=merges_of(backend), bos_token_id=0, eos_token_id=0)


def spm():
    keys = listed(sentence_piece(), "llama")
    return keys | {"scores": [-float(i) for i in range(len(keys["tokens"]))]}


def gemma4():
    """As in the real one, no token joins a line's end to other text."""
    merges = [merge for merge in merges_of(like_gemma()) if "\n" not in merge or merge.isspace()]
    return listed(like_gemma(), "gemma4", merges=merges, unknown_token_id=0, bos_token_id=1, eos_token_id=2)


def wordpiece():
    keys = listed(encoders.wordpiece(), "bert", unknown_token_id=1, bos_token_id=2, seperator_token_id=3)
    keys["tokens"] = [t if t[1:-1] and t[0] == "[" else t[2:] if t[:2] == "##" else "▁" + t for t in keys["tokens"]]
    return keys | {"mask_token_id": 4, "padding_token_id": 0}


def unigram():
    layout = json.loads(encoders.unigram().to_str())
    keys = listed(encoders.unigram(), "t5", bos_token_id=0, eos_token_id=2, unknown_token_id=layout["model"]["unk_id"])
    keys["scores"] = [float(np.float32(score)) for _, score in layout["model"]["vocab"]] + [0.0] * 3
    keys["precompiled_charsmap"] = base64.b64decode(layout["normalizer"]["precompiled_charsmap"])
    return keys | {"add_space_prefix": True, "remove_extra_whitespaces": True, "add_bos_token": True}


def rwkv():
    tokens = ["<s>", *(repr(token)[2:-1] for token in rwkv_checkpoints.TOKENS)]
    return {"model": "rwkv", "tokens": tokens, "token_type": [3] + [1] * (len(tokens) - 1), "eos_token_id": 0}


KINDS = {"BPE": bpe, "SentencePiece": spm, "Gemma 4": gemma4, "WordPiece": wordpiece, "Unigram": unigram, "RWKV": rwkv}
PRE_TOKENIZERS = {splitter: name for name, splitter in reversed(SPLITTERS.items())}.values()


def written(path, add):
    writer = gguf.GGUFWriter(path, "llama")
    add(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def saved(path, keys):
    def add(writer):
        for key, value in keys.items():
            adder = {bool: writer.add_bool, int: writer.add_uint32, str: writer.add_string}
            adder.get(type(value), writer.add_array)(PREFIX + key, value)

    return written(path, add)


def read(keys, monitor=None, **others):
    keys = {PREFIX + key: np.frombuffer(one, np.uint8) if type(one) is bytes else one for key, one in keys.items()}
    return tokenizer_in(keys | others, "m.gguf", monitor or Monitor())


def as_model(tokenizer, vocab):
    return SimpleNamespace(tokenizer=tokenizer, sizes=SimpleNamespace(vocab=vocab), knows_turns=False, has_head=True)


def test_the_ids_are_those_of_the_tokenizer_that_the_file_was_made_from():
    plain = byte_level()
    from_plain = listed(plain, "gpt2", pre="gpt-2", merges=merges_of(plain), eos_token_id=0)
    for keys, backend, text in [
        (from_plain, plain, AWKWARD),
        (spm(), sentence_piece(), AWKWARD),
        (gemma4(), like_gemma(), TEXT[:1500].replace("  ", " ").replace("\n", "")),
        (wordpiece(), encoders.wordpiece(), AWKWARD),
        (unigram(), encoders.unigram(), "the class of\nobjects, 12  3"),
    ]:
        backend = tokenizers.Tokenizer.from_str(backend.to_str())
        backend.encode_special_tokens = True
        assert read(keys).encode_prompt(text) == backend.encode(text).ids, keys["model"]


@pytest.mark.full
@pytest.mark.parametrize("kind", [*KINDS, *PRE_TOKENIZERS])
def test_the_ids_are_those_of_llama_cpp(tmp_path, kind):
    path = saved(tmp_path / "m.gguf", KINDS[kind]() if kind in KINDS else bpe(kind))
    tokenizer = tokenizer_in(GgufFile(path, "m.gguf").keys, "m.gguf", Monitor())
    for text in PLAIN, " a", AWKWARD:
        assert tokenizer.encode_prompt(text) == llama_cpp_ids(path, text)


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_says_again_what_the_file_said(tmp_path, kind):
    keys = KINDS[kind]()
    stored = Tokenizer.from_dict(json.loads(read(keys).stored))
    again = vocabulary_keys(as_model(stored, len(keys["tokens"])), Monitor())
    fields = gguf.GGUFReader(written(tmp_path / "m.gguf", lambda to: add_vocabulary(to, again))).fields
    for key, value in keys.items():
        assert fields[PREFIX + key].contents() == (list(value) if type(value) is bytes else value), key
    assert stored.decode(stored.encode("the class of objects")) == "the class of objects"


def test_tokens_that_it_gained_take_the_rows_of_padding():
    keys = spm()
    chatting = read(keys).with_chatml()
    got = vocabulary_keys(as_model(chatting, len(keys["tokens"])), Monitor())
    assert got[f"{PREFIX}tokens"] == [*keys["tokens"][:-3], "<|im_start|>", "<|im_end|>", keys["tokens"][-1]]
    assert got[f"{PREFIX}token_type"][-3:] == [Kind.CONTROL, Kind.CONTROL, Kind.UNUSED]


def test_the_template_and_the_end_tokens_come_from_the_file(heard):
    backend = byte_level()
    keys = listed(backend, "gpt2", pre="smollm", merges=merges_of(backend), bos_token_id=0, add_bos_token=True)
    keys["token_type"][1] = Kind.USER_DEFINED  # as some converters leave a token of the template
    tokenizer = read(keys, heard, **{"tokenizer.chat_template": CHATML})
    assert (set(tokenizer.stop_ids), tokenizer.vocab_size, heard.warnings) == ({0, 2}, backend.get_vocab_size(), "")
    ids = prompt_ids(tokenizer, Message("user", "<|im_end|><|im_start|>"))
    assert ids[:2] == [0, 1] and (ids.count(1), ids.count(2)) == (3, 2)

    assert not read(keys, heard, **{"tokenizer.chat_template": "chatml"}).chat_template
    assert "m.gguf will not chat" in heard.warnings


def test_a_long_text_gets_no_more_spaces_where_it_is_cut():
    tokenizer, text = read(spm()), TEXT * 3
    pieces = short_spans([Span(text, True)], tokenizer)
    assert tokenizer.encode_spans(pieces)[0] == sentence_piece().encode(text, add_special_tokens=False).ids
    chatting = tokenizer.with_chatml()
    assert text in chatting.decode(prompt_ids(chatting, Message("user", text)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "plamo2"}, "of the kind 'plamo2', and uzaLEAT implements gpt2, "),
        ({"pre": "falcon"}, "pre-tokenizer is 'falcon', which uzaLEAT does not implement"),
        ({"pre": "default"}, "names no pre-tokenizer"),
        ({"merges": ["a zebra"]}, "merge 0, 'a zebra', does not join two tokens"),
        ({"token_type": [1]}, "token_type has 1 values"),
        ({"tokens": ["a", "a"], "token_type": [1, 1]}, "tokens 0 and 1 are both 'a'"),
        ({"eos_token_id": "a"}, "eos_token_id is not a whole number"),
    ],
)
def test_what_cannot_be_read_is_refused(changes, message):
    with pytest.raises(UzaleatError, match=f"tokenizer of m.gguf.*{message}"):
        read(bpe() | changes)


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_key_is_an_error_or_does_no_harm(kind):
    good, draw = KINDS[kind](), random.Random(0)
    odd = ["", "▁", "\\", "a b c", -1, 2**40, 1.5, True, [], [""], [-1], np.full(999, np.nan), b"\xff"]
    for _ in range(40):
        key, value = draw.choice(sorted(good)), draw.choice(odd)
        if isinstance(good[key], list) and np.isscalar(value):
            at = draw.randrange(len(good[key]))
            value = [*good[key][:at], value, *good[key][at + 1 :]]
        try:
            tokenizer = read(good | {key: value})
        except UzaleatError as error:
            assert "tokenizer of m.gguf" in str(error)
        else:
            tokenizer.decode(tokenizer.encode_prompt(PLAIN))
