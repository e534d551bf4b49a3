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
        *((ROW | {"options": other}, PAIR) for other in ("a, b", "[old] a", [], None, {"a": 1}, [{"text": "a"}])),
    ],
)
def test_what_a_row_means(write, read, row, expected):
    assert read(write("a.jsonl", [row]))[0] == [expected]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        *(({"answer": answer}, "no index from 0 to 2") for answer in (3, -1, 1.5, True, "d", "9" * 5000)),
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
def test_answers_that_count_from_one_are_refused(write, read, kind):
    rows = [ROW | {"answer": kind(answer)} for answer in (1, 3, 2, 3)]
    with pytest.raises(UzaleatError, match="seem to count from 1"):
        read(write("a.jsonl", rows))
    assert len(read(write("b.jsonl", [*rows, ROW | {"answer": 0}]))[0]) == 3


@pytest.mark.parametrize("keys", [{"input_key": "prompt"}, {"output_key": "answer"}])
def test_a_key_flag_makes_it_a_pair(write, read, keys):
    assert read(write("a.jsonl", [ROW]), **keys)[0] == [PAIR]


def test_the_command_shows_and_dumps_them(write, script):
    path = write("a.jsonl", [ROW | {"answer": "b"}])
    shown = script("data", path).stdout
    assert "choice (prompt, options, answer)" in shown and "left out" not in shown
    assert "  | q\n  option 0:\n  | a\n  option 1, the answer:\n  | b\n" in shown
    assert json.loads(script("data", path, "--dump").stdout) == ROW
