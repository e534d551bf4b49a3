import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from uzaleat.data import Report, Source, read_records
from uzaleat.data.readers import formats, json_rows
from uzaleat.errors import UzaleatError
from uzaleat.tokenizer.dialogue import exchange

ROWS = [
    {"question": 'Why, "oh" why;\nwhy?', "answer": "Так\u2028надо"},
    {"question": "a\tb \\ ]},", "answer": "🙂"},
]
RECORDS = [exchange(row["question"], row["answer"]) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=separator, lineterminator="\n")
    writer.writerows([ROWS[0].keys(), *(row.values() for row in ROWS)])
    return file.getvalue()


FILES = [
    ("a.jsonl", JSONL),
    ("a.json", JSONL),
    ("a.json", json.dumps(ROWS)),
    ("a.JSON", json.dumps(ROWS, indent=2, ensure_ascii=False)),
    ("a.jsonl", json.dumps(ROWS, indent=2)),
    ("a.json", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
    ("a.jsonl", "// exported today\n" + JSONL.replace('"}\n', '",} // checked\n')),
    (
        "a.json",
        "// exported today\n" + json.dumps(ROWS, indent=2).replace('"\n  }', '", // "x\n  },').replace(",,", ","),
    ),
    ("a.json", json.dumps({"version": 1, "Data": ROWS})),
    ("a.json", '{"data": [\n' + JSONL.replace("\n", ",\n") + "]}"),
    ("a.csv", table(",")),
    ("a.csv", table(";")),
    ("a.csv", table("\t")),
    ("a.tsv", table("\t")),
]
SAVED = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "no last newline": lambda text: text.rstrip("\n"),
    "blank lines after": lambda text: text + "\n \n",
    "blank lines before": lambda text: "\n \n" + text,
    "code fence": lambda text: f"```json\n{text.rstrip()}\n```",
    "capital keys": lambda text: text.replace("question", "Question").replace("answer", "ANSWER"),
}
COMPRESSED = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("saved", SAVED)
def test_every_format_gives_the_same_records_however_it_was_saved(write, read, saved):
    for name, text in FILES:
        records, report = read(write(name, SAVED[saved](text)))
        assert (records, report.notes()) == (RECORDS, []), text


@pytest.mark.parametrize("saved", list(SAVED)[:6])
def test_a_text_file_is_one_record(write, read, saved):
    text = "# Title\n\nOne\u2028two.\n"
    assert read(write("a.md", SAVED[saved](text)))[0] == [text]


def test_a_huge_text_file_is_cut_at_line_ends(write, read, prose, monkeypatch):
    monkeypatch.setattr(formats, "TEXT_RECORD_CHARS", 500)
    records, _ = read(write("a.txt", prose(2000)))
    assert len(records) > 10 and all(record.endswith("\n") for record in records)
    assert "".join(records) == prose(2000)


@pytest.mark.parametrize("suffix", COMPRESSED)
def test_compressed_files(write, read, suffix):
    for name, text in FILES:
        assert read(write(f"{name}.{suffix}", COMPRESSED[suffix](text.encode())))[0] == RECORDS
    for damaged in COMPRESSED[suffix](JSONL.encode())[:-12], JSONL.encode():
        with pytest.raises(UzaleatError, match=r"b\.jsonl.*damaged or cut off"):
            read(write(f"b.jsonl.{suffix}", damaged))


@pytest.mark.parametrize(
    "text",
    ["sep=;\nprompt;answer\na;b,c\n", ',\nprompt,answer,,\n,,,\na,"b,c",,\n', 'prompt, answer\na, "b,c"\n'],
)
def test_what_spreadsheets_add_to_a_table(write, read, text):
    records, report = read(write("a.csv", text))
    assert (records, report.skipped) == ([exchange("a", "b,c")], 0)


def test_bad_rows_of_a_table_are_skipped_with_their_line(write, read):
    records, report = read(write("a.csv", '\nid,text\n1,"two\nlines"\n2,a,b\n3\nid,text\n4,fine\n5,"cut'))
    assert records == ["two\nlines", "fine"]
    assert [line for line, _ in report.files[0].reasons] == [5, 6, 7, 9]


def test_quotes_in_a_tsv_that_does_not_quote_are_text(write, read):
    texts = ['"Hi," he said', '"An opening', "plain", 'a "word" here', '"never closed', "last"]
    records, report = read(write("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)))
    assert (records, report.skipped) == (texts, 0)


def test_a_stray_nul_is_text(write, read):
    assert read(write("a.txt", "one\0\ntwo\n"))[0] == ["one\0\ntwo\n"]


def test_a_lone_column_keeps_its_commas(write, read):
    assert read(write("a.csv", 'text\nOne, two; three\n"Four, five"\n'))[0] == ["One, two; three", "Four, five"]


def test_a_json_array_reads_the_same_through_any_window(write, read, monkeypatch):
    rng = random.Random(0)
    sides = [None, True, False, -1.5e-7, float("-inf"), [[], {}], {"a": '\\"]'}, "🙂"]
    values = [{"side": rng.choice(sides), "text": "é\\" * rng.randint(1, 9)} for _ in range(40)]
    for indent in None, 1:
        path = write("a.json", json.dumps(values, indent=indent))
        for window in range(1, 40):
            monkeypatch.setattr(json_rows, "CHUNK_CHARS", window)
            assert read(path)[0] == [value["text"] for value in values]


def test_a_cut_off_array_keeps_its_whole_records(write, read):
    text = json.dumps([{"text": "one"}, {"text": None}, {"text": "three"}], indent=1)
    for end in range(text.rindex("{"), text.rindex("}")):
        records, report = read(write("a.json", text[:end]))
        assert (records, [line for line, _ in report.files[0].reasons]) == (["one"], [5, 8])


def test_broken_lines_are_skipped_or_fail_under_strict(write, read):
    lines = ['{"text": "a"}', '{"text": "b', "", '{"text": null}', '{"text": " "}', "{}", '{"text": NaN}', "7"]
    path = write("a.jsonl", "\n".join([*lines, "[" * 100_000, '{"text": "z"}', '{"te']))
    records, report = read(path)
    assert (records, report.records, report.skipped) == (["a", "z"], 2, 8)
    assert [note.split(": ")[0] for note in report.notes()] == [f"{path}:{n}" for n in (2, 4, 5, 6, 7, 8, 9, 11)]
    with pytest.raises(UzaleatError, match=r"a\.jsonl:2: not valid JSON"):
        read(path, strict=True)


def test_notes_are_bounded(write, read):
    _, report = read(write("a.jsonl", [{"text": None}] * 500 + [{"text": "a"}]))
    assert len(report.notes()) == 11 and report.notes()[-1] == "and 490 more skipped records"


def test_a_side_column_may_change_its_type(write, read):
    path = write("a.jsonl", '{"text": "a", "id": 1}\n' * 50_000 + '{"text": "b", "id": {"x": []}}\n')
    assert read(path)[0] == ["a"] * 50_000 + ["b"]


def test_a_lone_surrogate_is_replaced(write, read):
    assert read(write("a.jsonl", r'{"text": "a\ud800b \ud83d\ude42"}'))[0] == ["a\ufffdb 🙂"]


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16"])
def test_another_encoding_needs_its_flag(write, read, encoding):
    path = write("a.txt", "Привет\n".encode(encoding))
    with pytest.raises(UzaleatError, match=r"a\.txt.*not UTF-8.*--encoding"):
        read(path)
    assert read(path, encoding=encoding)[0] == ["Привет\n"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.odt", b"PK\3\4", "as plain text"),
        ("a.numbers", b"PK\3\4", "as CSV"),
        ("a.txt", "hello".encode("utf-16-le"), "--encoding"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "never downloaded"),
        ("a.parquet", b"PAR1 cut off", "cannot be read as Parquet"),
        ("a.txt", " \n", "no records"),
        ("a.jsonl", "", "no records"),
        ("a.csv", "text\n", "no records"),
        ("a.jsonl", "hello\n", "line 1: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{text: "b"},\n{"text": "c"}]', "line 3 is not valid JSON"),
        ("a.csv", "prompt,answer\n,b\n", "the column prompt is empty"),
        ("a.csv", '"prompt"s,answer\na,b\n', "header has a misplaced"),
        ("a.csv", "text\nhello\n".encode("utf-16-le"), "--encoding"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16-be"), "--encoding"),
        ("a.parquet.gz", gzip.compress(b"PAR1", mtime=0), "Unpack it first"),
        ("a.csv", "text,text\na,b\n", "two columns"),
        ("a.uleat", b"weights", "not data"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(write, read, name, content, cause):
    with pytest.raises(UzaleatError, match=f"{name}.*{cause}"):
        read(write(name, content))


def test_parquet_with_side_columns_that_python_cannot_hold(tmp_path, read):
    when = pyarrow.array([2**62, 1], pyarrow.timestamp("us"))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS).append_column("when", when), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet")[0] == RECORDS


def test_one_huge_row_group_is_streamed(tmp_path):
    texts = pyarrow.table({"text": [random.Random(n).randbytes(500).hex() for n in range(24_000)]})
    pyarrow.parquet.write_table(texts, tmp_path / "a.parquet", compression="none")
    del texts
    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    held = [
        pyarrow.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[0]
        for number, _ in enumerate(read_records(Source((str(tmp_path / "a.parquet"),)), Report()))
        if number % 100 == 0
    ]
    tracemalloc.stop()
    assert len(held) == 240 and max(held) < 12e6
