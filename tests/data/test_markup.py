"""Text that spells end tokens, or that a chat template has written, is read as what it stands for."""

from pathlib import Path

import pytest

from uzaleat.data.readers import formats
from uzaleat.tokenizer.dialogue import Dialogue, Message, exchange

CASES = Path(__file__).parent / "cases"
CHAT = Dialogue((*exchange("q", "a\n\nb").messages, *exchange("r", "c").messages))
CHATML = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>\n"


def test_cases(read):
    assert read(path := CASES / "separated.txt")[0] == path.read_text("utf-8").splitlines()[::2]
    expected = [exchange("Name a tree.", "The alder."), exchange("Name a fish.", "The perch.")]
    assert read(CASES / "preformatted.jsonl")[0] == expected


@pytest.mark.parametrize("token", ["<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>"])
@pytest.mark.parametrize("form", ["One.\n@\nTwo.", "One.@Two.@", "@One. @ Two. @", "One.\r\n\r\n @ \r\n@\r\nTwo.@\n"])
def test_an_end_token_parts_texts(write, read, token, form):
    text = form.replace("@", token)
    assert read(write("a.txt", text))[0] == read(write("a.jsonl", [{"text": text}]))[0] == ["One.", "Two."]


@pytest.mark.parametrize(
    "text",
    [
        "The token <|endoftext|> ends a text.",
        "<|endoftext|> ends a text, and so does\nthe token </s>\nin others.",
        'eos = "<|endoftext|>"\nor `</s>`, or (<eos>).',
        "It costs <s>ten</s>\nnine.",
        "A turn is written as " + CHATML,
        CHATML + "That was ChatML.",
        CHATML.replace("user", "narrator"),
        "Human: q\n\nAssistant: a",
    ],
)
def test_a_mention_stays_text(write, read, text):
    assert read(write("a.jsonl", [{"text": text}]))[0] == [text]


@pytest.mark.parametrize("size", [50, 64, 77, 200])
def test_a_large_file_is_not_cut_within_a_text_or_a_dialogue(write, read, monkeypatch, size):
    monkeypatch.setattr(formats, "TEXT_RECORD_CHARS", size)
    texts = [f"Text {n}\nhas\nthree lines." for n in range(30)]
    assert read(write("a.txt", "".join(f"{text}\n<|endoftext|>\n" for text in texts)))[0] == texts
    monkeypatch.setattr(formats, "TEXT_RECORD_CHARS", 3 * size)
    text = "".join(f"<|im_start|>system\n{n}<|im_end|>\n{CHATML}" for n in range(30))
    assert read(write("b.txt", text))[0] == [exchange("q", "a").with_system(f"{n}") for n in range(30)]


@pytest.mark.parametrize(
    ("start", "turn", "answerer"),
    [
        ("", "<|im_start|>{}\n{}<|im_end|>\n", "assistant"),
        ("", "<|im_start|>{}<|im_sep|>{}<|im_end|>", "assistant"),
        ("<|begin_of_text|>", "<|start_header_id|>{}<|end_header_id|>\n\n{}<|eot_id|>", "assistant"),
        ("<bos>", "<start_of_turn>{}\n{}<end_of_turn>\n", "model"),
        ("<bos>", "<|turn>{}\n{}<turn|>\n", "model"),
        ("", "<|{}|>\n{}<|end|>\n", "assistant"),
        ("", "<|{}|>\n{}</s>\n", "assistant"),
    ],
)
def test_a_written_out_dialogue(write, read, start, turn, answerer):
    chat = CHAT.with_system("s")
    text = start + "".join(turn.format(m.role.replace("assistant", answerer), m.content) for m in chat.messages)
    assert read(write("a.jsonl", [{"text": text}, {"text": text + "<|endoftext|>"}]))[0] == [chat] * 2
    assert read(write("a.txt", text * 2))[0] == [chat] * 2


def test_llama_2_and_mistral(write, read):
    llama = "<s>[INST] <<SYS>>\ns\n<</SYS>>\n\nq [/INST] a\n\nb </s><s>[INST] r [/INST] c </s>"
    mistral = "<s>[INST] q [/INST]a\n\nb</s>[INST] r [/INST]c</s>"
    assert read(write("a.txt", f"{llama}\n{mistral}\n"))[0] == [CHAT.with_system("s"), CHAT]


def test_a_written_out_prompt_goes_with_its_answer(write, read):
    row = {"prompt": "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", "completion": "a<|im_end|>"}
    records, report = read(write("a.jsonl", [row, {"text": row["prompt"]}]))
    assert records == [Dialogue((Message("user", "q"), Message("assistant", "a")))] and "no answer" in report.notes()[0]
