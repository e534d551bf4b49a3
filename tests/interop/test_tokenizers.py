"""An imported tokenizer gives the ids of transformers, for raw text and for chats."""

import json
import random

import pytest
import tokenizers

from tests.interop.checkpoints import CHATML, adding, byte_level, edit, save_tokenizer, sentence_piece
from tests.interop.peers import transformers_tokenizer
from tests.tokenizer.chats import learned, prompt_ids
from uzaleat import Monitor, UzaleatError
from uzaleat.interop import open_pretrained
from uzaleat.tokenizer import Message, Tokenizer

BITS = [*"ab \n\n\t,.1é日🙂\u2003", "e\u0301", "  ", "    ", "\n\n", "'s", " the", "the", "tion", "3456"]
HEADERS = (  # in the manner of Llama 3
    "{{- bos_token + strftime_now('%C') }}{% for m in messages %}{% if m.role == 'tool' %}{% break %}{% endif %}"
    "{{ '<|im_start|>' + m.role + '\n\n' }}{% generation %}{{ m.content | trim }}{% endgeneration %}<|im_end|>"
    "{% endfor %}{% if tools is not none %}tools{% endif %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n\n' }}{% endif %}"
)
BRACKETS = (  # in the manner of Llama 2, which trims the system text and the first question as one
    "{% set ns = namespace(system='') %}{% for m in messages %}"
    "{% if m.role == 'system' %}{% set ns.system = m.content + '\n\n' %}"
    "{% elif m.role == 'user' %}{{ bos_token + '[INST] ' + (ns.system + m.content).strip() + ' [/INST]' }}"
    "{% set ns.system = '' %}{% elif m.role == 'assistant' %}{{ ' ' + m.content.strip() + ' ' + eos_token }}"
    "{% else %}{{ raise_exception('No tools here') }}{% endif %}{% endfor %}"
)
ENDS = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "chat_template": BRACKETS}


def with_spaces():
    """As in ModernBERT: a normalizer, runs of spaces as added tokens, and a control token that eats space."""
    backend = byte_level()
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.add_tokens(["   ", "    "])
    backend.add_special_tokens([tokenizers.AddedToken("<|im_end|>", lstrip=True, rstrip=True, normalized=False)])
    return adding(backend, "<|im_start|> $A <|endoftext|>")


KINDS = {
    "a default system text": (byte_level, ENDS | {"chat_template": CHATML}),
    "a start token from both": (lambda: adding(byte_level(), "<|endoftext|> $A"), ENDS | {"chat_template": HEADERS}),
    "added spaces": (with_spaces, ENDS | {"chat_template": CHATML}),
    "sentencepiece": (sentence_piece, LLAMA),
    "legacy sentencepiece": (sentence_piece, LLAMA | {"legacy": True}),
}


def imported(folder, monitor=None):
    """As it comes back from a model file."""
    tokenizer = open_pretrained(folder, monitor or Monitor()).tokenizer
    return Tokenizer.from_dict(json.loads(json.dumps(tokenizer.to_dict())))


def random_text(rng):
    return "".join([*rng.choices(BITS, k=rng.randrange(4)), "a", *rng.choices(BITS, k=rng.randrange(9))])


def assert_same_ids(ours, theirs, rounds=100):
    rng = random.Random(0)
    for text in ["", " ", *(random_text(rng) for _ in range(rounds))]:
        assert ours.encode_prompt(text) == theirs.encode(text), text
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False), text
    for _ in range(rounds if ours.chat_template else 0):
        roles = ["system", "user", "assistant", "user", "assistant"][rng.randrange(2) : rng.randrange(2, 6)]
        chat, is_open = [Message(role, random_text(rng)) for role in roles], roles[-1] == "user"
        expected = theirs.apply_chat_template(
            [m.to_json() for m in chat], add_generation_prompt=is_open, return_dict=False
        )
        ids = prompt_ids(ours, *chat) if is_open else learned(ours, *chat)[0]
        assert (
            ids == expected[: len(ids)] and not (is_open or ours.decode(expected[len(ids) :]).strip())
        ) or ids == expected, chat


@pytest.mark.parametrize(("backend", "options"), KINDS.values(), ids=KINDS)
def test_texts_and_chats_have_the_ids_of_transformers(llama, backend, options):
    save_tokenizer(llama, backend(), **options)
    ours, theirs = imported(llama), transformers_tokenizer(llama)
    assert_same_ids(ours, theirs)

    spelled = "".join(theirs.convert_ids_to_tokens(list(ours.control_ids)))
    plain, spelling = (prompt_ids(ours, Message("user", text)) for text in ("a", spelled))
    assert [i for i in spelling if i in ours.control_ids] == [i for i in plain if i in ours.control_ids]
    assert spelled in ours.decode(spelling) and set(ours.encode(spelled)).isdisjoint(ours.control_ids)

    chat = [Message("user", "the a"), Message("assistant", "the end"), Message("user", "b"), Message("assistant", "c")]
    ids, scored = learned(ours, *chat)
    answers = theirs.decode([i for i, is_scored in zip(ids, scored, strict=True) if is_scored])
    assert answers.replace(" ", "") == f"theend{theirs.eos_token}c{theirs.eos_token}"
    prompt = prompt_ids(ours, *chat[:1])
    assert theirs.decode(ids[: scored.index(True)]) == theirs.decode(prompt)


@pytest.mark.full
def test_a_token_on_the_seam_is_learned_with_the_answer_and_a_long_message_keeps_its_ids(llama, english):
    save_tokenizer(llama, chat_template=CHATML, **ENDS)
    ours, theirs = imported(llama), transformers_tokenizer(llama)
    chat = [Message("user", english[:150_000]), Message("assistant", "\n\nx")]
    ids, scored = learned(ours, *chat)
    assert ids == theirs.apply_chat_template([m.to_json() for m in chat], return_dict=False)[:-1]
    assert ours.decode(ids[scored.index(True) :]) == "\n\n\nx"


def test_a_start_token_comes_once_and_a_template_may_refuse(llama):
    save_tokenizer(llama, sentence_piece(), **LLAMA)
    ours = imported(llama)
    assert prompt_ids(ours, Message("user", "a")).count(1) == ours.encode_prompt("<s>a").count(1) == 1
    assert (ours.start_id, ours.end_id, ours.chat_ids) == (1, 2, (1, 2))
    with pytest.raises(UzaleatError, match="No tools here"):
        prompt_ids(ours, Message("tool", "a"))


def test_a_template_may_be_in_its_own_file_or_in_a_list(llama, heard):
    save_tokenizer(llama, chat_template=CHATML, **ENDS)
    expected, other = imported(llama), {"name": "tool_use", "template": HEADERS}
    edit(llama / "tokenizer_config.json", chat_template=[other, {"name": "default", "template": CHATML}])
    assert imported(llama) == expected
    edit(llama / "tokenizer_config.json", chat_template=[other])
    with pytest.raises(UzaleatError, match="must have the name default"):
        imported(llama)
    (llama / "chat_template.jinja").write_text(CHATML)
    assert imported(llama) == expected and open_pretrained(llama, heard).knows_turns
    (llama / "chat_template.jinja").write_text("{% if")
    assert imported(llama, heard).encode("a") == expected.encode("a") and "will not chat" in heard.warnings


def test_merges_may_be_pairs_or_strings_or_a_file_of_their_own(llama):
    expected, model = imported(llama), json.loads((llama / "tokenizer.json").read_text())["model"]
    edit(llama / "tokenizer.json", model=model | {"merges": [" ".join(pair) for pair in model["merges"]]})
    assert isinstance(model["merges"][0], list) and imported(llama) == expected

    (llama / "tokenizer.json").unlink()
    with pytest.raises(UzaleatError, match=r"no tokenizer\.json, nor vocab\.json and merges\.txt"):
        imported(llama)
    byte_level().model.save(str(llama))
    edit(llama / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", eos_token=..., add_bos_token=True)
    edit(llama / "added_tokens.json", **{"[PAD]": 391, "the a": 390})
    edit(llama / "special_tokens_map.json", pad_token={"content": "[PAD]"})
    ours = imported(llama)
    assert_same_ids(ours, transformers_tokenizer(llama))
    assert (ours.control_ids, ours.stop_ids, ours.encode("the a")) == ((0, 391), (0,), [390])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("vocab.json", {"far": 2**30}),
        ("added_tokens.json", {"x" * 2**19: 390}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"390": {"content": "x" * 2**19}}}),
    ],
    ids=["vocabulary", "added", "config"],
)
def test_a_tokenizer_in_several_files_has_the_same_limits(llama, name, values):
    (llama / "tokenizer.json").unlink()
    byte_level().model.save(str(llama))
    edit(llama / name, **values)
    with pytest.raises(UzaleatError, match="A tokenizer's limit for"):
        imported(llama)


def test_every_declared_end_stops_and_padding_may_share_one(llama):
    backend = byte_level()
    backend.add_tokens(["<|eot|>", "<|eom|>", "<think>"])
    save_tokenizer(llama, backend, chat_template=CHATML + "{# <think> #}", pad_token="<|im_end|>", **ENDS)
    edit(llama / "config.json", eos_token_id=390, pad_token_id=2)
    edit(llama / "generation_config.json", eos_token_id=[2, 391, 50256])
    ours = imported(llama)
    assert (ours.stop_ids, ours.end_id, ours.control_ids) == ((2, 391, 390), 2, (0, 1, 2, 390, 391))
    ids, scored = learned(ours, Message("user", "a"), Message("assistant", "b"))
    assert [i for i, is_scored in zip(ids, scored, strict=True) if is_scored] == [*ours.encode("b"), 2]


def test_a_turn_ends_though_no_file_says_so(llama):
    save_tokenizer(llama, chat_template=CHATML, eos_token="<|endoftext|>")
    edit(llama / "tokenizer.json", added_tokens=[])
    added = {i: {"content": token, "special": False} for i, token in enumerate(["<|im_start|>", "<|im_end|>"], 1)}
    edit(llama / "tokenizer_config.json", added_tokens_decoder=added)
    ours = imported(llama)
    assert (ours.stop_ids, ours.control_ids) == ((0, 2), (0, 1, 2))
    assert_same_ids(ours, transformers_tokenizer(llama), rounds=10)


def test_padding_may_be_ordinary_text_or_lie_past_the_weights(llama, heard):
    edit(llama / "tokenizer_config.json", pad_token="!")
    assert (ours := imported(llama)).decode(ours.encode("a!")) == "a!"
    spare = [f"<spare {number}>" for number in range(11)]
    edit(llama / "tokenizer_config.json", pad_token=..., additional_special_tokens=spare)
    assert imported(llama, heard).vocab_size == 400 and "left out: ['<spare 10>']" in heard.warnings
