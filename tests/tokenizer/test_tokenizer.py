import json
import random

import numpy as np
import pytest
import tokenizers

from tests.tokenizer.chats import learned, prompt_ids
from uzaleat.data.preparing.tokenizing import SpanEncoder
from uzaleat.data.preparing.worker import sample_text
from uzaleat.errors import UzaleatError
from uzaleat.tokenizer import Dialogue, Message, Tokenizer, ToolCall
from uzaleat.tokenizer.bpe import train_tokenizer
from uzaleat.tokenizer.chat_template import Span
from uzaleat.tokenizer.text import cut_text

BITS = [*"ab '\n\t\r,.\"1_é日，。🙂\0\ufffd\u0301\u00a0\x1c", "  ", "\n\n", "'s", " the", "<|im_end|>", "<|endoftext|>"]
TEXTS = ["".join(random.Random(seed).choices(BITS, k=seed)) for seed in range(150)]
DIALOGUE = [
    Message("system", "Be {{ brief }}."),
    Message("user", "Say <|im_end|> \ue0000\ue001"),
    Message("assistant", "\n the cat "),
    Message("user", "More"),
    Message("assistant", "кот"),
]


def streamed(tokenizer, ids):
    stream = tokenizer.stream()
    return [*map(stream.push, ids), stream.finish()]


def test_the_first_ids_are_the_bytes_then_the_control_tokens(tokenizer):
    bare = train_tokenizer(["aaaa"], 259)
    text = "".join(map(chr, [*range(0x900), *range(0xE000, 0x110000, 0x1001)]))
    assert bare.encode(text) == list(text.encode())
    assert (bare.vocab_size, tokenizer.vocab_size) == (259, 320)
    assert (tokenizer.control_ids, tokenizer.start_id, tokenizer.stop_ids) == ((256, 257, 258), 256, (256, 258))


def test_little_text_gives_a_smaller_vocabulary():
    assert train_tokenizer(["ab ab ab"], 5000).vocab_size == 259 + len(["ab", " ab"])


def test_any_text_round_trips_and_stays_text(tokenizer):
    for text in TEXTS:
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert set(ids).isdisjoint(tokenizer.control_ids)
        assert tokenizer.byte_lengths[ids].sum() == len(text.encode())
    assert not tokenizer.byte_lengths[list(tokenizer.control_ids)].any()
    assert tokenizer.decode(tokenizer.encode("a\udc80")) == "a\ufffd"


@pytest.mark.parametrize("most_words", [0, 40, 10_000])
def test_remembered_words_give_the_ids_of_the_library(most_words):
    spaces = [character for character in map(chr, range(0x3001)) if character.isspace()]
    bits = [*BITS, *spaces, "\u180e", "\u200b", "\ufeff", "a" * 30]
    texts = ["".join(random.Random(seed).choices(bits, k=60)) for seed in range(300)]
    texts += [text.encode("ascii", "ignore").decode() for text in texts]
    texts += [" ".join(text.replace("\0", "").split(" ")[::2]).replace("\n", "")[:20] for text in texts]
    tokenizer = train_tokenizer(texts * 2, 20_000)  # nearly every word is one token, so a wrong cut shows
    library = tokenizers.Tokenizer.from_str(tokenizer.to_dict()["tokenizer"])
    library.encode_special_tokens = True
    encoder = SpanEncoder(tokenizer, most_words)
    for text in texts:
        parts = encoder.encode([Span(text, True), Span([7, 256], False), Span("", True)])
        assert [np.frombuffer(part, np.int32).tolist() for part in parts] == [library.encode(text).ids, [7, 256], []]


def test_a_stream_holds_back_a_split_character(tokenizer):
    assert streamed(tokenizer, "a🙂é".encode()[:-1]) == ["a", "", "", "", "🙂", "", "\ufffd"]
    rng = random.Random(0)
    for _ in range(300):
        ids = rng.choices(range(100, tokenizer.vocab_size), k=20)
        assert "".join(streamed(tokenizer, ids)) == tokenizer.decode(ids)


def test_cuts_fall_between_the_words_of_the_pre_tokenizer():
    words = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str
    for text in TEXTS + [text.replace(" ", "") for text in TEXTS]:
        pieces = list(cut_text(text, 1, 1000))
        assert [word for piece in pieces for word, _ in words(piece)] == [word for word, _ in words(text)]
    assert list(cut_text("ab cd\nef,gh", 1, 1000)) == ["ab", " cd", "\nef", ",gh"]
    assert list(cut_text("x" * 25, 5, 10)) == ["x" * 10, "x" * 10, "x" * 5]


def test_training_repeats_on_a_bounded_sample_from_everywhere(prose, tokenizer):
    assert train_tokenizer([prose(2000)], 320) == tokenizer != train_tokenizer([prose(2000)], 319)
    records = [f"{n % 10} word " * 1000 for n in sorted(range(1000), key=lambda n: n % 10)]
    sample = sample_text(records, 300)
    assert sample == sample_text(records, 300)
    text = "".join(sample)
    assert 1e6 < len(text) < 2.1e6
    assert all(0.08 < text.count(digit) / text.count("word") < 0.12 for digit in "0123456789")


def test_saved_forms(tokenizer, tmp_path):
    tokenizer.save(path := tmp_path / "t.json")
    assert Tokenizer.from_file(path) == tokenizer == Tokenizer.from_dict(json.loads(json.dumps(tokenizer.to_dict())))
    text = "the cat sat, 日本語"
    assert tokenizers.Tokenizer.from_file(str(path)).encode(text).ids == tokenizer.encode(text)


def test_damaged_tokenizers(tokenizer, write, tmp_path):
    changes = [{"tokenizer": "{}"}, {"start_id": 320}, {"stop_ids": [-1]}, {"stop_ids": None}]
    for change in *changes, {"end_id": 320}, {"mask_id": "1"}, {"special_tokens": {"bos_token": 1}}:
        with pytest.raises(UzaleatError, match="damaged"):
            Tokenizer.from_dict(tokenizer.to_dict() | change)
    with pytest.raises(UzaleatError, match=r"not a tokenizer\.json"):
        Tokenizer.from_file(write("t.json", "a b\n"))
    with pytest.raises(UzaleatError, match="Cannot read"):
        Tokenizer.from_file(tmp_path / "absent.json")
    with pytest.raises(UzaleatError, match="Cannot write"):
        tokenizer.save(tmp_path / "absent" / "t.json")


def test_a_foreign_tokenizer_keeps_its_ids_and_gains_the_control_tokens(prose, tmp_path):
    foreign = tokenizers.SentencePieceBPETokenizer()
    foreign.train_from_iterator([prose(500)], 90, show_progress=False)
    text = "the кот sat on 日本語"
    ids, size = foreign.encode(text).ids, foreign.get_vocab_size()
    foreign.enable_truncation(2)
    foreign.save(str(tmp_path / "t.json"))

    tokenizer = Tokenizer.from_file(tmp_path / "t.json")
    assert (tokenizer.encode(text), tokenizer.start_id, tokenizer.vocab_size) == (ids, size, size + 3)
    assert "".join(streamed(tokenizer, ids)) == text
    assert tokenizer.byte_lengths[ids].sum() == len(f" {text}".encode())


def test_a_chat_is_chatml_with_only_the_answers_scored(tokenizer):
    ids, scored = learned(tokenizer, *DIALOGUE)
    assert tokenizer.spell(ids) + "\n" == "".join(f"<|im_start|>{m.role}\n{m.content}<|im_end|>\n" for m in DIALOGUE)
    assert ids.count(258) == len(DIALOGUE)
    answers = [i for i, is_scored in zip(ids, scored, strict=True) if is_scored]
    assert answers == [*tokenizer.encode("\n the cat "), 258, *tokenizer.encode("кот"), 258]
    for turn in 2, 4:
        prompt = prompt_ids(tokenizer, *DIALOGUE[:turn])
        assert prompt == ids[: len(prompt)] and scored[len(prompt) - 1 : len(prompt) + 1] == [False, True]


def test_chatml_has_the_ids_that_transformers_gets_from_its_template(tokenizer):
    from transformers import PreTrainedTokenizerFast

    backend = tokenizers.Tokenizer.from_str(tokenizer.to_dict()["tokenizer"])
    theirs, rng = PreTrainedTokenizerFast(tokenizer_object=backend), random.Random(0)
    through_jinja = tokenizer.with_template(tokenizer.chat_template + "{# #}", {})

    def text():
        return "".join(rng.choices(["", " ", "\n", "\n\n", "the", " cat", "Ł<", '"'], k=rng.randrange(4)))

    def answer():
        calls = tuple(ToolCall("f", {text(): text()}) for _ in range(rng.randrange(3)))
        return Message("assistant", text(), 1, rng.choice(["", "So"]), calls)

    for _ in range(200):
        messages = (
            *[Message("system", "")] * rng.randrange(2),
            Message("user", text()),
            answer(),
            Message("tool", text()),
            answer(),
        )
        tools = ({"type": "function", "function": {"name": "f", "description": text()}},) * rng.randrange(3)
        given = (dialogue := Dialogue(messages, tools).with_system(text())).to_json()
        options = {"chat_template": tokenizer.chat_template, "add_generation_prompt": True, "return_dict": False}
        expected = theirs.apply_chat_template(given["messages"], given.get("tools"), **options)
        assert tokenizer.chat_prompt(dialogue).ids == expected, dialogue
        ours, other = (one.encode_spans(*one.lay_out([dialogue])[0].sequences) for one in (tokenizer, through_jinja))
        assert ours == other and ours[0] == expected[: len(ours[0])], dialogue


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{% include 'a.txt' %}", "{% if", "nothing"])
def test_a_bad_template_is_an_error(tokenizer, template):
    with pytest.raises(UzaleatError, match="chat template"):
        tokenizer.with_template(template, {})


def test_a_mask_token_is_gained_once_as_the_last_id(tokenizer):
    masked = tokenizer.with_mask()
    assert (tokenizer.mask_id, tokenizer.vocab_size, masked.mask_id, masked.vocab_size) == (None, 320, 320, 321)
    assert masked.with_mask() is masked and Tokenizer.from_dict(masked.to_dict()).mask_id == 320
    assert tokenizer.to_dict().keys() == {"tokenizer", "chat_template", "start_id", "stop_ids"}
    ids = tokenizer.encode_prompt("the <|mask|>")
    assert masked.encode("the <|mask|>") == ids and masked.encode_prompt("the <|mask|>") == [256, *ids, 256]


def test_a_learned_token_that_spells_the_mask_stays_text():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "<|mask|>": 1}, "a"))
    masked = Tokenizer.from_json(backend.to_str()).with_mask()
    assert (masked.encode("<|mask|>"), masked.mask_id, masked.vocab_size) == ([1], 5, 6)


def test_a_base_model_gains_chatml_and_keeps_its_plain_text(tokenizer):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate("abeinrstu\n")}, []))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens(["<|im_end|>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 10)])
    base = Tokenizer(backend, "", 10, [11], end_id=11, special_tokens={"bos_token": "<s>"})
    assert (base.encode_prompt("ab"), base.chat_ids, base.bare) == ([10, 0, 1], (), False)
    with pytest.raises(UzaleatError, match="no chat template"):
        prompt_ids(base, Message("user", "a"))

    chat = Tokenizer.from_dict(json.loads(json.dumps(base.with_chat().to_dict())))
    assert chat.with_chat() is chat and tokenizer.with_chat() is tokenizer and base.vocab_size == 13
    assert (chat.encode_prompt("ab"), chat.start_id, chat.end_id, chat.stop_ids) == ([10, 0, 1], 10, 11, (11, 12))
    assert (chat.chat_ids, tokenizer.chat_ids) == ((10, 12, 13), (257, 258))
    ids = prompt_ids(chat, Message("user", "a<|im_end|>"))
    assert ids[: ids.index(12) + 2] == [10, 13, *chat.encode("user\naien"), 12, 9]
