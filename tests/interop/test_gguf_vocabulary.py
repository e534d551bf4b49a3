"""llama.cpp reads and writes text with an export's vocabulary as we do."""

import re
from dataclasses import replace
from functools import partial

import gguf
import pytest
import tokenizers

from tests.interop.checkpoints import (
    CHATML,
    VOCAB,
    adding,
    byte_level,
    like_gemma,
    save_tokenizer,
    sentence_piece,
)
from tests.interop.checkpoints import TEXT as PROSE
from tests.interop.peers import llama_cpp
from tests.tokenizer.chats import prompt_ids
from uzaleat import UzaleatError
from uzaleat.interop import export, open_pretrained
from uzaleat.tokenizer import Message
from uzaleat.tokenizer.tokenizer_json import WORD_PATTERNS

START, END = "<|endoftext|>", "<|im_end|>"
ODD_START = "<｜начало｜>"
ADDED = ["café", "Größe", "кот", "naïve word", "<｜думай｜>", "🙂"]
IN_BYTES = {"Ġzebra": " zebra", "ĠÃ©lan": " élan"}
TEXT = f"The class of {', '.join(ADDED)}: 高 é ü"
PLAIN_TURNS = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}\n{% endfor %}[assistant]"
LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}


def framed(layout):
    backend = byte_level()
    backend.add_special_tokens([ODD_START])
    backend.add_tokens([*ADDED, *IN_BYTES])
    return adding(backend, layout)


def like_phi3():
    backend = sentence_piece()
    stripping = [tokenizers.AddedToken(f"<|{name}|>", rstrip=True) for name in ("user", "assistant", "end")]
    backend.add_special_tokens([START, *stripping])
    return adding(backend, "$A")


PHI3_TURNS = "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}{% endfor %}<|assistant|>\n"

# The tokenizer, its options, and then what the file must say: add_bos_token and add_eos_token.
CASES = {
    "text": (lambda: framed("$A"), {}, (False, False)),
    "text, between two tokens": (lambda: framed(f"{ODD_START} $A {END}"), {}, (True, True)),
    "a chat with the start token": (
        lambda: framed(f"{START} $A {START}"),
        {"chat_template": "{{ bos_token }}" + CHATML},
        (True, False),
    ),
    "a chat without the start token": (lambda: framed(f"{ODD_START} $A"), {"chat_template": CHATML}, (False, False)),
    "only a chat has it": (lambda: framed("$A"), {"chat_template": "{{ bos_token }}" + CHATML}, (False, False)),
    "a base, tuned": (lambda: framed(f"{ODD_START} {START} $A"), {"chat_template": None}, (True, False)),
    "Gemma's": (
        like_gemma,
        {"bos_token": "<s>", "eos_token": "</s>", "chat_template": "{{ bos_token }}" + PLAIN_TURNS},
        (True, False),
    ),
    "Phi-3's": (like_phi3, LLAMA | {"chat_template": PHI3_TURNS, "legacy": False}, (False, False)),
    "SentencePiece, a base, tuned": (sentence_piece, LLAMA | {"chat_template": None}, (True, False)),
    "SentencePiece, a chat that opens with text": (
        sentence_piece,
        LLAMA | {"chat_template": PLAIN_TURNS},
        (False, False),
    ),
    "SentencePiece, with a space after each control token": (
        sentence_piece,
        LLAMA | {"chat_template": "{{ bos_token }}" + PLAIN_TURNS, "legacy": True},
        (True, False),
    ),
}


@pytest.fixture
def exported(llama, tmp_path, heard):
    def exported(backend, options):
        save_tokenizer(llama, backend, **{"bos_token": START, "eos_token": START} | options)
        model = open_pretrained(llama, heard)
        if "chat_template" in options:
            model = replace(model, tokenizer=model.tokenizer.with_chat(), knows_turns=True)
        export(model, "gguf", tmp_path / "m.gguf", None, heard)
        return model, tmp_path / "m.gguf"

    return exported


@pytest.mark.parametrize(("backend", "options", "flags"), CASES.values(), ids=CASES)
def test_the_flags_add_our_tokens(exported, backend, options, flags):
    model, path = exported(backend(), options)
    facts = {name.rpartition(".")[2]: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}
    assert (facts["add_bos_token"], facts["add_eos_token"]) == flags
    ids = model.tokenizer.encode_prompt("a")
    for role, is_added, ours in zip(("bos", "eos"), flags, (ids[0], ids[-1]), strict=True):
        assert not is_added or facts[f"{role}_token_id"] == ours
    assert "\\u" not in facts.get("chat_template", "")


@pytest.mark.full
@pytest.mark.parametrize(("backend", "options"), [case[:2] for case in CASES.values()], ids=CASES)
def test_llama_cpp_gets_our_ids(exported, backend, options, heard):
    model, path = exported(backend(), options)
    advised = re.search("Give it a raw one as '(.*)'", heard.notes)
    assert model.knows_turns or not advised
    turns = [Message("user", TEXT), Message("assistant", "Yes"), Message("user", "Why?")]
    with llama_cpp(path) as peer:
        assert peer.ids(advised[1].replace("PROMPT", TEXT) if advised else TEXT) == model.tokenizer.encode_prompt(TEXT)
        if model.knows_turns:
            prompt = peer.ask("/apply-template", messages=[{"role": m.role, "content": m.content} for m in turns])
            assert peer.ids(prompt["prompt"]) == prompt_ids(model.tokenizer, *turns)


def splitting_by(pattern, behavior="isolated", invert=False):
    """It learns its merges with no splitting, so that a wrong pattern shows in the ids."""
    backend, steps = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    backend.pre_tokenizer, backend.decoder = steps.ByteLevel(False, use_regex=False), tokenizers.decoders.ByteLevel()
    options = {"special_tokens": [START], "initial_alphabet": steps.ByteLevel.alphabet(), "show_progress": False}
    backend.train_from_iterator([AWKWARD], tokenizers.trainers.BpeTrainer(vocab_size=VOCAB, **options))
    backend.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(pattern), behavior, invert), backend.pre_tokenizer]
    )
    return backend


AWKWARD = "It's camelCase, in 12345 parts:/\n\n    हिन्दी  we'LL\r\n"
SPLITTING = {name: partial(splitting_by, pattern) for name, pattern in WORD_PATTERNS.items()}
SPLITTING["Phi-4's"] = partial(splitting_by, WORD_PATTERNS["llama-bpe"], "removed", True)


@pytest.mark.full
@pytest.mark.parametrize("backend", [*SPLITTING.values(), like_gemma], ids=[*SPLITTING, "Gemma's"])
def test_llama_cpp_splits_and_spells_text_as_the_published_tokenizers_do(exported, backend, heard):
    backend, text = backend(), AWKWARD + PROSE[:2000]
    if "Lu}" in backend.to_str():  # llama.cpp's form of the patterns that know case takes no mark for a letter
        text = text.replace("हिन्दी", "")
    _, path = exported(backend, dict.fromkeys(("bos_token", "eos_token"), backend.id_to_token(0)))
    with llama_cpp(path) as peer:
        assert peer.ids(text) == backend.encode(text).ids
        assert peer.ask("/detokenize", tokens=backend.encode(text, add_special_tokens=False).ids)["content"] == text
    assert heard.warnings == ""


@pytest.mark.parametrize("reader", ["ours", pytest.param("llama.cpp", marks=pytest.mark.full)])
def test_an_added_token_is_not_garbled(exported, reader):
    model, path = exported(backend := framed("$A"), {})
    ids = [*model.tokenizer.encode(TEXT), *map(backend.token_to_id, IN_BYTES)]
    expected = TEXT + "".join(IN_BYTES.values())
    assert set(map(backend.token_to_id, ADDED)) < set(ids)
    if reader == "ours":
        stream = model.tokenizer.stream()
        assert model.tokenizer.decode([0, *ids]) == "".join(map(stream.push, ids)) == expected
    else:
        with llama_cpp(path) as peer:
            assert peer.ask("/detokenize", tokens=ids)["content"] == expected


def test_what_llama_cpp_would_read_otherwise_is_refused(exported):
    ambiguous, lowering = byte_level(), byte_level()
    ambiguous.add_tokens(["é"])  # which also stands for the first byte of 高
    lowering.normalizer = tokenizers.normalizers.Lowercase()
    for backend, message in [
        (framed(f"{START} {ODD_START} $A"), "more than one token before or after"),
        (ambiguous, "tell the added token 'é' from"),
        (lowering, "normalizer"),
    ]:
        with pytest.raises(UzaleatError, match=f"llama.cpp cannot .*{message}.*use --format hf"):
            exported(backend, {})
