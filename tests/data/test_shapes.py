import json
import shlex

import pyarrow
import pyarrow.parquet
import pytest

from uzaleat.data import record_json
from uzaleat.errors import UzaleatError


def turns(*flat, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in zip(flat[::2], flat[1::2], strict=True)]


def chat(*flat):
    return {"messages": turns(*flat)}


def suggested(read, path):
    with pytest.raises(UzaleatError) as failure:
        read(path)
    words = shlex.split(str(failure.value).rpartition("ry: ")[2])
    return str(failure.value), {f[2:].replace("-", "_"): v for f, v in zip(words[::2], words[1::2], strict=True)}


QA = chat("user", "q", "assistant", "a")
SHAPES = [
    ({"text": "t", "id": 3, "source": "web"}, {"text": "t"}),
    ({"Content": "t"}, {"text": "t"}),
    ("t", {"text": "t"}),
    ({"instruction": "q", "input": "", "output": "a", "text": "all of it"}, QA),
    ({"instruction": "q", "input": "i", "output": "a"}, chat("user", "q\n\ni", "assistant", "a")),
    ({"instruction": "q", "context": "c", "response": "a", "category": "x"}, chat("user", "q\n\nc", "assistant", "a")),
    ({"question": "q", "answer": 0}, chat("user", "q", "assistant", "0")),
    ({"question": "q", "answer": 2.5}, chat("user", "q", "assistant", "2.5")),
    (
        {"system": "s", "history": [["h", "r"]], "instruction": "q", "output": "a"},
        chat("system", "s", "user", "h", "assistant", "r", "user", "q", "assistant", "a"),
    ),
    (chat("USER", "q", "Assistant", "a"), QA),
    (chat("User:", "q", "ｇｐｔ", "a"), QA),
    (chat("system", "", "user", "q", "assistant", "a"),) * 2,
    (QA["messages"], QA),
    ({"messages": json.dumps(QA["messages"])}, QA),
    ({"prompt": turns("user", "q"), "completion": turns("assistant", "a")}, QA),
    ({"prompt": turns("user", "q"), "response": "a"}, QA),
    (
        {"conversations": turns("system", "s", "human", "q", "gpt", "a", "human", "r", keys=("from", "value"))},
        chat("system", "s", "user", "q", "assistant", "a", "user", "r"),
    ),
    (
        chat("user", [{"type": "text", "text": "q"}, {"type": "text", "text": "r"}], "assistant", "a"),
        chat("user", "q\nr", "assistant", "a"),
    ),
]


@pytest.mark.parametrize(("row", "expected"), SHAPES)
def test_known_shapes(write, read, row, expected):
    records, _ = read(write("a.jsonl", [row, row]))
    assert list(map(record_json, records)) == [expected, expected]


def test_every_prompt_key_goes_with_every_answer_key(write, learn):
    prompts = "input prompt question instruction text content message query context src source user human"
    answers = "output completion answer response summary target label reply tgt assistant bot model"
    for prompt in prompts.split():
        for answer in answers.split():
            (example,) = learn(write("a.jsonl", [{answer.upper(): "a", prompt.title(): "q"}]))
            assert record_json(example) == QA


def test_each_row_is_read_by_its_own_shape(write, read):
    rows = [{"text": "t"}] * 150 + [{"text": "q", "summary": "a"}, QA, {"prompt": "q", "completion": "a"}]
    records, report = read(write("a.jsonl", rows))
    assert list(map(record_json, records)) == [{"text": "t"}] * 150 + [QA] * 3
    (file,) = report.files
    assert (file.shape, file.skipped, sum(file.other_shapes.values())) == ("text", 0, 3)
    assert "  1 of them as dialogue (messages)" in file.lines()


def test_a_pair_with_a_blank_answer_is_no_text(write, read):
    records, report = read(write("a.csv", "text,summary\nq,a\nq,a\nlost,\n"))
    assert (list(map(record_json, records)), report.files[0].reasons) == ([QA, QA], [(4, "summary is empty")])


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (chat("narrator", "q", "assistant", "a"), "unknown role 'narrator'"),
        (chat("user", "q"), "no answer"),
        (chat("user", "q", "assistant", None), "is empty"),
        (chat("user", [{"type": "image_url", "image_url": {}}], "assistant", "a"), "image_url"),
        ({"messages": None}, "missing"),
        ({"messages": [*QA["messages"], 3]}, "not an object"),
    ],
)
def test_bad_dialogues_are_skipped(write, read, row, reason):
    records, report = read(write("a.jsonl", [QA, row]))
    assert len(records) == 1
    (note,) = report.notes()
    assert "a.jsonl:2:" in note and reason in note


def test_key_flags_take_dotted_paths(write, read):
    path = write("a.jsonl", [{"a.b": "q", "Info": {"list": ["a"], "log": QA["messages"]}, "prompt": "q"}])
    for options in {"input_key": "a.b", "output_key": "info.list.0"}, {"output_key": "Info.list.0"}:
        assert record_json(read(path, **options)[0][0]) == QA
    assert record_json(read(path, text_key="info.log")[0][0]) == QA
    assert read(path, write("b.txt", "plain\n"), text_key="a.b")[0] == ["q", "plain\n"]
    with pytest.raises(UzaleatError, match=r"no row fits --text-key body\. Text columns: a\.b, Info\.list\.0"):
        read(path, text_key="body")


def test_a_prompt_with_no_answer_suggests_flags_that_work(tmp_path, read):
    row = {"prompt": turns("user", "q, step by step"), "grade": {"label": "x"}, "raw": {"reply": "a", "query": "q"}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path := tmp_path / "a.parquet")
    message, flags = suggested(read, path)
    assert "prompt.0.content" in message and "grade.label" in message
    assert record_json(read(path, **flags)[0][0]) == QA


def test_unknown_columns_suggest_the_one_with_prose(write, read):
    path = write("a.jsonl", [{"title": "t", "main body": "The text.", "n": 1}])
    assert read(path, **suggested(read, path)[1])[0] == ["The text."]


def test_a_table_that_pandas_wrote_by_column_gets_no_flag_that_would_read_one_row(write, read):
    path = write("a.jsonl", [{"question": {"0": "a", "1": "b"}, "answer": {"0": "c", "1": "d"}}])
    with pytest.raises(UzaleatError, match='orient="records"'):
        read(path)


def test_columns_that_are_left_out_are_shown(write, script):
    row = {"Instruction": "i", "remark": "q", "input": "x", "output": "a", "system": "s", "n": 1, "tags": ["t", "u"]}
    assert "columns left out: remark, tags\n" in script("data", write("a.jsonl", [row])).stdout


def test_real_files(real_data, read):
    path = real_data / "parquet/gsm8k_test_verl.parquet"
    _, flags = suggested(read, path)
    assert flags == {"input_key": "extra_info.question", "output_key": "extra_info.answer"}
    lines = (real_data / "instruct/gsm8k_test.jsonl").read_bytes().splitlines()
    expected = [chat("user", row["question"], "assistant", row["answer"]) for row in map(json.loads, lines)]
    assert list(map(record_json, read(path, **flags)[0])) == expected
    records = {
        "chat/fastchat_dummy_conversation.json": 500,
        "chat/llamafactory_identity.json": 91,
        "instruct/gsm8k_test.jsonl": 1319,
        "instruct/gsm8k_train.jsonl": 7473,
        "instruct/rasbt_instruction_data.json": 1100,
        "text/ru_pushkin_evgeniy_onegin.txt": 1,
        "text/tinyshakespeare.txt": 1,
    }
    _, report = read(*(real_data / name for name in records), strict=True)
    assert [file.records for file in report.files] == list(records.values())


@pytest.mark.parametrize(
    ("name", "key"),
    [("alltypes_plain", "date_string_col"), ("datapage_v2.snappy", "a"), ("delta_length_byte_array", "FRUIT")],
)
def test_real_parquet_files_of_dates_constants_and_ids_are_read_only_on_request(real_data, read, name, key):
    path, flags = real_data / f"parquet/{name}.parquet", {"text_key": key}
    with pytest.raises(UzaleatError, match=r"name plain text with --text-key\.$"):
        read(path)
    cells = pyarrow.parquet.read_table(path)[flags["text_key"]].cast(pyarrow.string()).drop_null()
    assert read(path, **flags)[0] == cells.to_pylist()
