"""The limits of docs/data.md: what is within one is read, and what is past it is refused."""

import gzip
import zlib

import pyarrow
import pyarrow.parquet
import pytest

from uzaleat.data import Report, Source, read_records
from uzaleat.data.readers import json_rows, rows
from uzaleat.errors import UzaleatError
from uzaleat.tokenizer import Tokenizer


@pytest.fixture
def parquet(tmp_path):
    def parquet(texts, **options):
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "a.parquet", **options)
        return str(tmp_path / "a.parquet")

    return parquet


@pytest.mark.parametrize(
    ("name", "form", "letter"),
    [("a.json", '{"text": "%s"}', "a"), ("a.json", '[{"text": "%s"}]', "a"), ("a.csv", 'text\n"%s"', "a\n")],
)
def test_the_size_of_a_record(write, read, monkeypatch, name, form, letter):
    monkeypatch.setattr(rows, "MAX_ROW_CHARS", 1000)
    monkeypatch.setattr(json_rows, "CHUNK_CHARS", 100)
    assert read(write(name, form % (letter * 450)))[0] == [letter * 450]
    with pytest.raises(UzaleatError, match="limit of 1,000 characters"):
        read(write(name, form % (letter * 5000)))


@pytest.mark.parametrize("others", [0, 200])
def test_the_size_of_a_parquet_row(parquet, read, monkeypatch, others):
    monkeypatch.setattr(rows, "MAX_ROW_CHARS", 17 << 20)
    with pytest.raises(UzaleatError, match="longer than the limit"):
        read(parquet(["short"] * others + ["a" * (18 << 20)]))


@pytest.mark.parametrize("form", ["%s\n%s\n", "[%s,\n%s]"])
def test_nesting(write, read, form):
    def row(depth):
        return '{"text": "[[a", "side": %s}' % ("[" * (depth - 1) + "]" * (depth - 1))

    records, report = read(write("a.json", form % (row(100), row(101))))
    assert (records, report.files[0].reasons) == (["[[a"], [(2, "nested deeper than the limit of 100 levels")])
    with pytest.raises(UzaleatError, match="limit of 100 levels"):
        read(write("a.json", form % (row(200_000), row(200_000))))


def test_nesting_inside_a_string(write, read):
    deep = "[" * 900 + "]" * 900
    lines = [{"prompt": deep, "answer": "a"}, {"tools": deep, "prompt": "q", "answer": "a"}]
    (record,), report = read(write("a.jsonl", lines))
    assert (record.messages[0].content, report.skipped) == (deep, 1)


def test_a_compressed_bomb_is_refused_before_its_first_record(write):
    member = zlib.compress(b"a" * (1 << 24), wbits=31)
    records = read_records(Source((write("a.txt.gz", member * 1000),)), Report())  # 16 GB
    with pytest.raises(UzaleatError, match=r"a\.txt\.gz: it unpacks to more than the limit of 500 times"):
        next(records)


def test_ordinary_compression_has_no_limit(write, read, prose, monkeypatch):
    monkeypatch.setattr(rows, "FREE_BYTES", 1000)
    assert read(write("a.txt.gz", gzip.compress(prose(20_000).encode())))[0] == [prose(20_000)]


@pytest.mark.parametrize("use_dictionary", [False, True])
def test_a_parquet_bomb(parquet, read, monkeypatch, use_dictionary):
    monkeypatch.setattr(rows, "FREE_BYTES", 2 << 20)
    with pytest.raises(UzaleatError, match="limit of 500 times"):
        read(parquet(["a" * 100_000] * 100, compression="zstd", use_dictionary=use_dictionary))


def test_the_size_of_a_tokenizer_file(tmp_path):
    with (tmp_path / "words.json").open("wb") as file:
        file.truncate(1 << 34)
    with pytest.raises(UzaleatError, match="limit of 256 MiB"):
        Tokenizer.from_file(tmp_path / "words.json")


def test_the_size_of_a_choice(write, read):
    rows = [{"prompt": "q" * size, "options": ["a", "b"], "answer": 0} for size in ((1 << 20) - 2, 1 << 20)]
    records, report = read(write("a.jsonl", rows))
    assert len(records) == 1 and "limit of 1,048,576 characters" in report.files[0].reasons[0][1]
