"""Which column is the answer, and where a table's rows end."""

import csv
import io
import random

import pytest

from uzaleat.errors import UzaleatError
from uzaleat.tokenizer.dialogue import Dialogue, exchange

TEXTS = [f"The ferry left at {hour}, and the gulls followed it." for hour in range(8)]


def pair(prompt, answer):
    return exchange(prompt, answer)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("model", ["writer-v2"]),
        ("Model", [f"writer-v{number}" for number in range(8)]),
        ("bot", ["ada", "bea"]),
        ("label", ["train"]),
        ("target", ["en"]),
        ("summary", ["n/a"]),
    ],
)
def test_a_column_that_describes_a_text_is_no_answer(write, read, column, values):
    rows = [{"text": text, column: values[number % len(values)]} for number, text in enumerate(TEXTS)]
    records, report = read(path := write("a.jsonl", rows))
    assert (records, report.files[0].unused) == (TEXTS, [column])
    assert read(path, output_key=column)[0] == [pair(*row.values()) for row in rows]


def test_a_source_is_no_prompt(write, read):
    rows = [{"source": f"https://example.org/{number}", "response": text} for number, text in enumerate(TEXTS)]
    with pytest.raises(UzaleatError, match="source describes the records"):
        read(write("a.jsonl", rows))


@pytest.mark.parametrize(
    "rows",
    [
        [{"input": f"Review {number}", "label": "good" if number < 300 else "bad"} for number in range(400)],
        [{"question": f"Who are you, {number}?", "answer": "I am Ada."} for number in range(9)],
        [{"user": f"Is {number} odd?", "model": "yes" if number % 2 else "no"} for number in range(9)],
        [{"source": text, "target": text.upper()} for text in TEXTS],
        [{"prompt": f"Say {number}.", "model": text} for number, text in enumerate(TEXTS)],
    ],
    ids=["sorted labels", "one answer", "a speaker", "translations", "a model's replies"],
)
def test_a_true_answer_is_kept(write, read, rows):
    assert read(write("a.jsonl", rows))[0] == [pair(*row.values()) for row in rows]


@pytest.mark.parametrize("rival", ["solution", "response", "explanation", "long_answer", "Complex_CoT"])
def test_two_columns_that_could_be_the_answer_are_refused_with_a_flag_for_each(write, read, rival):
    rows = [{"question": f"Twice {n}?", rival: f"Add {n} to {n}.", "answer": str(2 * n)} for n in range(4)]
    with pytest.raises(UzaleatError, match=f"--output-key answer, or --output-key {rival.lower()}"):
        read(path := write("a.jsonl", rows))
    for column in rival, "answer":
        assert read(path, output_key=column.lower())[0] == [pair(row["question"], row[column]) for row in rows]


@pytest.mark.parametrize("side", [{"model": "writer-v2"}, {"solution": ""}, {"label": 1}, {"explanation": "none"}])
def test_a_side_column_is_no_rival(write, read, side):
    rows = [{"question": f"{number}?", "answer": text} | side for number, text in enumerate(TEXTS)]
    assert read(write("a.jsonl", rows))[0] == [pair(row["question"], row["answer"]) for row in rows]


@pytest.mark.parametrize("ending", ["Laos?,Vientiane\n", 'Laos?,"Vientiane, I think"\n', 'The nail?,It is 3"\n'])
def test_a_quote_that_swallows_rows_is_refused_at_its_line(write, read, ending):
    with pytest.raises(UzaleatError, match="opens on line 3 "):
        read(write("a.csv", "question,answer\nPeru?,Lima\nWho?,\"The atlas\nChad?,N'Djamena\n" + ending))


def test_stray_quotes_between_tabs_join_no_rows(write, read):
    rows = [("How does it begin?", '"Once upon a time'), ("How long?", 'It is 3"'), ("What colour?", "Grey")]
    text = "".join("\t".join(row) + "\n" for row in [("question", "answer"), *rows])
    assert read(write("a.tsv", text))[0] == [pair(*row) for row in rows]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_table_that_a_program_wrote_is_read_as_written(write, read, separator, quoting):
    rng = random.Random(0)
    for _ in range(100):
        marks = [" ", " ", ", ", "\n", "\n\n", ' "', '" ', "; ", "\n\t"]
        cells = ["".join(f"w{rng.choice(marks)}" for _ in range(rng.randrange(6))) + "end" for _ in range(20)]
        rows = list(zip(cells[::2], cells[1::2], strict=True))
        csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting).writerows([("prompt", "answer"), *rows])
        assert read(write("a.csv", text.getvalue()))[0] == [pair(*row) for row in rows]


def test_a_header_with_a_column_missing_is_not_called_a_title(write, read):
    with pytest.raises(UzaleatError, match="Text columns: answer") as caught:
        read(write("a.csv", "answer\nLima\n"))
    assert "title" not in str(caught.value)


@pytest.mark.parametrize("question", ["question", "query", "problem"])
def test_a_question_follows_its_instruction_unless_that_has_it(write, read, question):
    rows = [{"instruction": "Shout this.", question: text, "answer": text.upper()} for text in TEXTS]
    assert read(write("a.jsonl", rows))[0] == [pair(f"Shout this.\n\n{text}", text.upper()) for text in TEXTS]
    rows = [{"prompt": f"Shout: {text}", question: text, "answer": text.upper()} for text in TEXTS]
    assert read(write("b.jsonl", rows))[0] == [pair(f"Shout: {text}", text.upper()) for text in TEXTS]


def test_a_prompt_that_hardly_varies_gives_way_to_one_that_does(write, read):
    rows = [{"instruction": "Shout this.", "text": text, "output": text.upper()} for text in TEXTS]
    assert read(write("a.jsonl", rows))[0] == [pair(text, text.upper()) for text in TEXTS]
    rows = [{"instruction": "Tell a tale.", "topic": "boats", "output": text} for text in TEXTS]
    assert read(write("b.jsonl", rows))[0] == [pair("Tell a tale.", text) for text in TEXTS]


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"user": "user7", "body": TEXTS[0], "response": TEXTS[1]}, "body", "response"),
        ({"Prompts": TEXTS[0], "Responses": TEXTS[1]}, "Prompts", "Responses"),
        ({"prompt": TEXTS[0], "better": TEXTS[1], "worse": TEXTS[2] * 2}, "prompt", "better"),
    ],
)
def test_the_advice_keeps_both_the_question_and_its_answer(write, read, row, prompt, answer):
    path = write("a.csv", "\n".join(",".join(f'"{cell}"' for cell in line) for line in (row, row.values())))
    with pytest.raises(UzaleatError, match=f"Try: --input-key {prompt} --output-key {answer}$") as error:
        read(path)
    assert "title" not in str(error.value)
    assert read(path, input_key=prompt, output_key=answer)[0] == [pair(TEXTS[0], TEXTS[1])]


def test_a_label_is_shown_as_taken_but_is_not_preferred_to_an_answer(write, read):
    rows = [{"question": text, "label": number % 2} for number, text in enumerate(TEXTS)]
    assert "  columns taken: question, label" in read(write("a.jsonl", rows))[1].lines()
    with pytest.raises(UzaleatError, match="label and best_answer could each be the answer"):
        read(write("b.jsonl", [row | {"best_answer": row["question"].upper()} for row in rows]))


def test_a_reply_beside_a_dialogue_answers_its_last_question(write, read):
    turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), TEXTS, strict=False)]
    rows = [{"messages": turns, "response": TEXTS[3]}, {"messages": turns[:2], "response": TEXTS[1]}]
    assert read(write("a.jsonl", rows))[0] == [
        Dialogue(pair(*TEXTS[:2]).messages + pair(*TEXTS[2:4]).messages),
        pair(*TEXTS[:2]),
    ]
