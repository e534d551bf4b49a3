"""`generate --data --out`."""

import json

import pytest

import uzaleat
from tests.evaluation.conftest import KNOWN, chat

CAT, COW = "A cat says meow.", "Корова: му!"
ROLES = "system", "assistant"
FILES = {
    "alone.jsonl": '{"prompt": "cat"}\n{"prompt": "cow"}\n',
    "saved.jsonl": '\ufeff{"question": "cat", "id": 1}\r\n\r\n{"question": "cow", "answer": "moo"}\r\n',
    "turns.jsonl": json.dumps(chat("cat")) + "\n" + json.dumps(chat("cow", "moo")),
    "pairs.jsonl": "".join(json.dumps({"prompt": x, "chosen": "a", "rejected": "b"}) + "\n" for x in ("cat", "cow")),
    "wrapped.json": '{"data": [{"instruction": "cat", "input": ""}, {"instruction": "cow", "input": ""}]}',
    "strings.json": '["cat", "cow"]',
    "one.csv": "prompt\ncat\ncow\n",
    "blanks.csv": "question,answer\r\ncat,\r\ncow,moo\r\n",
    "lines.txt": "\ufeffcat\r\n\r\ncow",
}


@pytest.fixture(scope="module")
def model(scholar):
    return uzaleat.load(scholar)


def rows_of(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


@pytest.mark.parametrize("name", FILES)
def test_any_file_of_prompts(model, here, name):
    (here / name).write_bytes(FILES[name].encode())
    model.answer_file(name, "out.jsonl", temperature=0, strict=True)
    assert list(uzaleat.Records("out.jsonl")) == [chat("cat", CAT), chat("cow", COW)]


def test_flags_name_the_prompt_and_a_bad_record_is_skipped(scholar, jsonl, here, heard):
    data, model = jsonl("rows.jsonl", [{"x": "cat"}, {"y": 1}, {"x": "cow"}]), uzaleat.load(scholar, monitor=heard)
    with pytest.raises(uzaleat.UzaleatError, match="--input-key"):
        model.answer_file(data, "out.jsonl")
    model.answer_file(data, "out.jsonl", input_key="x", temperature=0)
    assert list(uzaleat.Records("out.jsonl")) == [chat("cat", CAT), chat("cow", COW)]
    assert "rows.jsonl:2: skipped" in heard.warnings


def test_a_record_with_nothing_to_answer_is_reported(scholar, jsonl, heard):
    model, lone = uzaleat.load(scholar, monitor=heard), [{"messages": [{"role": x, "content": "a"}]} for x in ROLES]
    assert model.answer_file(jsonl("rows.jsonl", [*lone, chat("cat")]), "out.jsonl").answers == 1
    assert all(f"rows.jsonl:{line}: skipped: it has no message to answer" in heard.warnings for line in (1, 2))
    with pytest.raises(uzaleat.UzaleatError, match="no usable record"):
        model.answer_file(jsonl("none.jsonl", lone), "other.jsonl")


def test_the_command_writes_what_data_reads_back(script, scholar, jsonl, here):
    flags = ["generate", "--model", scholar, "--data", jsonl("known.jsonl", KNOWN), "--out", "new/out.jsonl"]
    assert "Wrote 5 answers" in script(*flags, "--temperature=0").stdout
    assert list(uzaleat.Records("new/out.jsonl")) == list(uzaleat.Records("known.jsonl"))
    assert [(row["record"], row["stopped"]) for row in rows_of(here / "new/out.jsonl")] == [
        (n + 1, True) for n in range(5)
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [("--data x", "add --out"), ("--out x", "add --data"), ("--data x --out y --prompt z", "exclude each other")],
)
def test_wrong_usage(script, line, message):
    assert message in script("generate", *line.split(), status=2).stderr


def test_no_file_is_destroyed(model, jsonl, here):
    data, other = jsonl("rows.jsonl", [chat("cat")]), jsonl("other.jsonl", [chat("cow", "moo") | {"record": 1}])
    (here / "link.jsonl").symlink_to(data)
    (here / "notes").write_text("Mine")
    before = {path: path.read_bytes() for path in here.iterdir()}
    for out, resume, message in [
        (data, True, "a part of --data"),
        ("link.jsonl", False, "a part of --data"),
        (other, False, "exists"),
        (other, True, "no answer to this data"),
        ("notes", True, "no answer to this data"),
        (here, False, "not a plain file"),
        ("notes/out.jsonl", False, "cannot write"),
        ("x" * 300, False, "cannot write"),
    ]:
        with pytest.raises(uzaleat.UzaleatError, match=message):
            model.answer_file(data, out, resume=resume)
    assert {path: path.read_bytes() for path in here.iterdir()} == before


def test_ctrl_c_keeps_the_finished_answers_and_resuming_gives_the_same_file(scholar, model, jsonl, here):
    class Impatient(uzaleat.Monitor):
        def preparing(self, stage, done):
            if done >= 0.4:
                raise KeyboardInterrupt

    data, sampling = jsonl("known.jsonl", KNOWN[::-1]), {"seed": 3, "temperature": 1.5, "max_tokens": 60}
    model.answer_file(data, "whole.jsonl", **sampling)
    with pytest.raises(KeyboardInterrupt) as stop:
        uzaleat.load(scholar, monitor=Impatient()).answer_file(data, "out.jsonl", **sampling)
    kept = rows_of(out := here / "out.jsonl")
    assert kept == [row for row in rows_of(here / "whole.jsonl") if row in kept]
    assert 2 <= len(kept) < 5 and f"{len(kept)} of 5 answers; --resume" in stop.value.__notes__[0]
    out.write_bytes(out.read_bytes() + b'{"record": 1, "mess')  # as a crash may leave it
    assert model.answer_file(data, out, resume=True, **sampling).written == 5 - len(kept)
    assert out.read_bytes() == (here / "whole.jsonl").read_bytes()


def test_the_answers_may_lie_in_the_folder_of_the_data(model, jsonl, here):
    jsonl("a.jsonl", [chat("cat")])
    model.answer_file(here, "out.jsonl", temperature=0)
    jsonl("b.jsonl", [chat("cow")])
    model.answer_file(here, "out.jsonl", temperature=0, resume=True)
    assert list(uzaleat.Records("out.jsonl")) == [chat("cat", CAT), chat("cow", COW)]


def test_prompts_in_python(model):
    history = chat("cat", CAT, "more")["messages"]
    assert [answer.text for answer in model.answer(["cow", history], temperature=0)] == [COW, "It purrs."]
    assert model.answer([]) == []
    for wrong, message in [
        ("cat", "put one prompt in a list"),
        (history[0], "put one prompt in a list"),
        (history, "prompt 1: it is a lone message"),
        (["cat", 3], "prompt 2: it is not a list of messages"),
    ]:
        with pytest.raises(uzaleat.UzaleatError, match=message):
            model.answer(wrong)
