import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from uzaleat.batch import MAX_OPTIONS
from uzaleat.data import Choice
from uzaleat.errors import UzaleatError
from uzaleat.tokenizer.dialogue import exchange

ROW = {"prompt": "q", "options": ["a", "b", "c"], "answer": 1}
CHOICE = Choice("q", ("a", "b", "c"), 1)
PAIR = exchange("q", "1")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (ROW, CHOICE),
        ({"Question": "q", "CHOICES": ["a", "b", "c"], "Label": 1, "output": "because"}, CHOICE),
        *((ROW | {"answer": answer}, CHOICE) for answer in ("1", 1.0, " 1.0 ", "b", "b ", "B")),
        (ROW | {"options": ["b", "a"], "answer": "a"}, Choice("q", ("b", "a"), 1)),
        (ROW | {"options": repr(["it's", '"é"\n'])}, Choice("q", ("it's", '"é"\n'), 1)),
        (ROW | {"context": "c"}, Choice("q\n\nc", CHOICE.options, 1)),
        (ROW | {"options": [1, 2, 3]}, Choice("q", ("1", "2", "3"), 1)),
        (ROW | {"options": [0, 1], "answer": "1"}, Choice("q", ("0", "1"), 1)),
        (ROW | {"options": [7, 5], "answer": "7"}, Choice("q", ("7", "5"), 0)),
        (ROW | {"options": [True, False], "answer": True}, Choice("q", ("true", "false"), 0)),
        (ROW | {"options": ["a"] * MAX_OPTIONS}, Choice("q", ("a",) * MAX_OPTIONS, 1)),
        *((ROW | {"options": other}, PAIR) for other in ([], None)),
        (ROW | {"options": "terse", "answer": "So."}, exchange("q", "So.")),
        ({"question": "q", "option 1": "b", "option 2": "a", "Correct Answer": "B"}, Choice("q", ("b", "a"), 1)),
    ],
)
def test_what_a_row_means(write, read, row, expected):
    assert read(write("a.jsonl", [row]))[0] == [expected]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        *(({"answer": answer}, "no index from 0 to 2") for answer in (4, -1, 1.5, True, "d", "9" * 5000)),
        ({"options": [7, 5], "answer": 7}, "no index from 0 to 1"),
        ({"options": ["1", "2", "3"], "answer": "1"}, "could mean option 0 or 1"),
        ({"options": ["a", "b", "a"], "answer": "a"}, "could mean option 0 or 2"),
        ({"answer": None}, "answer is missing"),
        ({"answer": [1]}, "answer holds a list"),
        ({"options": ["a"], "answer": 0}, "2 to 32 options, and options has 1"),
        ({"options": ["a"] * (MAX_OPTIONS + 1)}, "options has 33"),
        ({"options": ["a", " "]}, "options.1 is empty"),
        ({"options": None}, "options is missing"),
        ({"options": "a or b"}, "options is not a list"),
        ({"options": "['a' 'b' 'c']"}, "options is not valid JSON"),
    ],
)
def test_a_bad_choice_is_skipped_with_its_reason(write, read, change, reason):
    records, report = read(write("a.jsonl", [ROW, ROW, ROW | change]))
    (note,) = report.notes()
    assert records == [CHOICE] * 2 and "a.jsonl:3:" in note and reason in note


def test_tables_hold_choices_too(tmp_path, read):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ROW]), tmp_path / "a.parquet")
    for name, options in ("b.csv", json.dumps(ROW["options"])), ("c.csv", repr(ROW["options"])):
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows([ROW, (ROW | {"options": options}).values()])
    records, report = read(tmp_path)
    assert (records, report.notes()) == ([CHOICE] * 3, [])


@pytest.mark.parametrize("kind", [int, str])
def test_answers_count_from_one_if_the_whole_file_shows_it(write, read, kind):
    def answers(*numbers):
        records, report = read(write("a.jsonl", [ROW | {"answer": kind(number)} for number in numbers]))
        return [record.answer for record in records], report.skipped

    assert answers(*[1] * 150, 2, 3) == ([0] * 150 + [1, 2], 0)
    assert answers(*[3] * 150, 2, 0) == ([2, 0], 150)
    assert answers(1, 2) == ([1, 2], 0)


def test_an_answer_that_could_be_two_options_names_them_as_the_file_does(write, read):
    with pytest.raises(UzaleatError, match="could mean option 1 or 2; give it as a letter"):
        read(write("a.csv", "Question,Option 1,Option 2,Answer\nHalf of 4?,2,8,2\n"))


@pytest.mark.parametrize("options", ["a|b|c", "a, b", "[old] a", {"a": 1}, [{"text": "a"}]])
@pytest.mark.parametrize("answer", ["B", "(B)", 1])
def test_a_pointer_to_options_that_cannot_be_read_is_refused(write, read, options, answer):
    path = write("a.jsonl", [ROW | {"options": options, "answer": answer}])
    for flags in {}, {"input_key": "prompt"}:
        with pytest.raises(UzaleatError, match=r"no usable record.* options"):
            read(path, **flags)
    assert read(path, output_key="answer")[0] == [exchange("q", str(answer))]


def test_a_prompt_flag_keeps_a_choice_unless_it_shows_the_options(write, read):
    path = write("a.jsonl", [ROW | {"topic": "t"}])
    assert read(path, input_key="prompt")[0] == [CHOICE]
    assert read(path, prompt_format="{topic}: {prompt}")[0] == [Choice("t: q", CHOICE.options, 1)]
    assert read(path, prompt_format="{options.0} or {options.1}?")[0] == [exchange("a or b?", "1")]
    assert read(path, output_key="answer")[0] == [PAIR]
    path = write("a.csv", "question,A,B,answer\nq,x,y,B\n")
    assert read(path, prompt_format="A: {A}, B: {B}")[0] == [exchange("A: x, B: y", "B")]


def test_the_command_shows_and_dumps_them(write, script):
    path = write("a.jsonl", [ROW | {"answer": "b"}])
    shown = script("data", path).stdout
    assert "choice (prompt, options, answer)" in shown and "left out" not in shown
    assert "  | q\n  option 0:\n  | a\n  option 1, the answer:\n  | b\n" in shown
    assert json.loads(script("data", path, "--dump").stdout) == ROW
