"""Reader packs. The oracle is the same rows as JSONL, which a built-in format reads."""

import gzip
import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

import uzaleat
from uzaleat import UzaleatError, packs
from uzaleat.data import Source, prepare, read_through, unpacked_size
from uzaleat.data.readers import rows
from uzaleat.data.readers.pack_rows import load_reader
from uzaleat.packs import find
from uzaleat.tokenizer.bpe import train_tokenizer

SUMS = [{"ask": f"{n} и один?", "say": f"That makes {n + 1}.", "n": n} for n in range(60)]
KEYS = {"input_key": "ask", "output_key": "say"}
BYTES = train_tokenizer([], 259)
EXAMPLE, PAGE = "readers/sqlite", "reader-packs.md"


def database(name, rows=SUMS, then=""):
    Path(name).parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(name)) as db, db:
        db.execute(f'CREATE TABLE "my ""rows" ({", ".join(rows[0])})')
        db.executemany(f'INSERT INTO "my ""rows" VALUES ({", ".join(f":{key}" for key in rows[0])})', rows)
        db.executescript(then)
    return name


def reader(body):
    return "class Odd(Reader):\n    def rows(self, path, encoding):\n        " + body.replace("\n", "\n        ")


def folder(*names):
    Path("data").mkdir()
    for name in names:
        Path("data", name).write_text(f"This is {name}\n")
    return "data"


def texts(source):
    return list(prepare(source, tokenizer=BYTES).documents.records(BYTES))


@pytest.mark.full
def test_a_database_trains_and_scores_as_its_jsonl_does(train, jsonl, weight_bits, script):
    database("data/a ?#%.SQLITE", then="PRAGMA journal_mode = WAL"), database("held.db", SUMS[:5])
    before = {path: path.read_bytes() for path in Path("data").iterdir()}
    jsonl("a.jsonl", SUMS), jsonl("held.jsonl", SUMS[:5])
    train("data", holdout="held.db", model="sql.uleat", **KEYS)
    train("a.jsonl", holdout="held.jsonl", model="json.uleat", **KEYS)
    assert weight_bits("sql.uleat") == weight_bits("json.uleat")
    model = uzaleat.load("sql.uleat")
    assert model.evaluate("data/*.SQLITE").loss == model.evaluate("a.jsonl").loss
    dumps = [script("data", name, "--dump", "--text-key", "ask").stdout for name in ("data", "a.jsonl")]
    assert dumps[0] == dumps[1] and len(dumps[0].splitlines()) == len(SUMS)
    assert {path: path.read_bytes() for path in Path("data").iterdir()} == before
    assert [(one.pack, one.name) for one in Source(("data", "a.jsonl")).readers()] == [("uzaleat-sqlite", "sqlite")]
    assert unpacked_size(Source(("held.db",), text_key="say"), 10**6) == sum(len(row["say"]) for row in SUMS[:5])


def test_cells_of_json_null_and_bad_text():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    assert list(uzaleat.Records(database("a.db", [{"messages": json.dumps(turns)}]))) == [{"messages": turns}]
    bad = """INSERT INTO "my ""rows" VALUES (CAST(x'ff' AS TEXT)), (NULL), ('last')"""
    records = uzaleat.Records(database("b.db", [{"text": "first"}], bad))
    assert list(records) == [{"text": "first"}, {"text": "last"}]
    assert records.report.notes() == [
        "b.db:2: skipped: text is not UTF-8 text",
        "b.db:3: skipped: text is missing or null",
    ]


def test_of_several_tables_one_must_be_called_data():
    with pytest.raises(UzaleatError, match=r'a.db: it has several tables: my "rows, other. .*CREATE VIEW data'):
        list(uzaleat.Records(database("a.db", then="CREATE TABLE other (text)")))
    view = 'CREATE VIEW Data AS SELECT say AS text FROM "my ""rows" WHERE n = 1'
    assert list(uzaleat.Records(database("b.db", then=view))) == [{"text": "That makes 2."}]


def test_databases_that_cannot_be_read():
    Path("other.db").write_text("No database at all, as one can see")
    Path("a.db.gz").write_bytes(gzip.compress(Path(database("a.db")).read_bytes()))
    with closing(sqlite3.connect("a.db")) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE late (text)")
        for name, why in {"other.db": "not a database", "a.db.gz": "Unpack it", "a.db": "in a.db-wal"}.items():
            with pytest.raises(UzaleatError, match=f"{name}: .*{why}"):
                list(uzaleat.Records(name))


@pytest.mark.parametrize("name", ["sqlite", "cards"])
def test_a_sample_holds_the_rows_that_it_says(name):
    loaded = load_reader(find("reader", name))
    written = loaded.write_sample(path := Path(f"sample.{name}"))
    assert written == list(loaded.rows(path, None))
    assert [record["messages"][1]["content"] for record in uzaleat.Records(path)] == [row["answer"] for row in written]


def test_a_reader_gets_the_encoding_and_may_skip_a_row():
    Path("a.cards").write_text("junk\nКто? :: Кот.\n", "cp1251")
    records = uzaleat.Records("a.cards", encoding="cp1251")
    assert [record["messages"][1]["content"] for record in records] == ["Кот."]
    assert records.report.notes() == ["a.cards:1: skipped: it has no ::"]
    with pytest.raises(UzaleatError, match=r"a\.cards:1: it has no ::"):
        list(uzaleat.Records("a.cards", encoding="cp1251", strict=True))


BROKEN = {
    "import nothing_of_the_kind": "as it was imported, failed: ModuleNotFoundError",
    "class Odd: pass": "no subclass of uzaLEAT's Reader",
    "class Odd(Reader): pass": "as it was made, failed: .*abstract",
    reader("yield 1 / 0"): r"in rows, failed: ZeroDivisionError.*\n.*odd.py:4",
    reader("raise SystemExit(3)"): "in rows, failed: SystemExit",
    reader("yield 'a', 'b'"): "yielded a tuple",
    reader("return 'all of it'"): "returned one str",
}


@pytest.mark.parametrize(("code", "why"), BROKEN.items())
def test_a_broken_reader_harms_only_its_own_files(odd_pack, code, why):
    odd_pack("readers", "odd", code)
    records = uzaleat.Records(folder("a.odd", "b.txt"))
    assert list(records) == [{"text": "This is b.txt\n"}]
    assert records.report.notes()[0].startswith("data/a.odd: file skipped: the reader odd of the pack odd")
    with pytest.raises(UzaleatError, match=f"data/a.odd: the reader odd of the pack odd, .*{why}"):
        list(uzaleat.Records("data/a.odd"))


def test_a_pack_takes_the_place_of_a_built_in_reader_but_not_of_text(odd_pack):
    odd_pack("readers", "txt text gz PDF", reader("yield 'From the pack'"))
    folder("a.txt", "b.text", "c.pdf")
    Path("data/a.txt.gz").write_bytes(gzip.compress(b"Packed\n"))
    read = [record["text"] for record in uzaleat.Records("data/*.t*")]
    assert read == [
        "This is a.txt\n",
        "Packed\n",
        "This is b.text\n",
    ]
    assert "odd" not in sys.modules
    assert list(uzaleat.Records("data/c.pdf", **KEYS)) == [{"text": "From the pack"}]
    assert [entry.pack for entry in packs.installed("reader") if entry.name.lower() == "pdf"] == ["odd"]


def test_an_ending_that_two_packs_claim(odd_pack):
    odd_pack("readers", "db", reader("yield 'text'"))
    records = uzaleat.Records(folder("a.db", "b.txt"))
    assert len(list(records)) == 1 and "uninstall all but one" in records.report.notes()[0]
    with pytest.raises(UzaleatError, match=r"data/a\.db: the packs odd and uzaleat-sqlite"):
        list(uzaleat.Records("data/a.db"))


def test_rows_are_copied_into_plain_values_within_the_limits(odd_pack, monkeypatch):
    body = """import datetime, numpy
row = {1: datetime.date.today()}
for text in 'one', numpy.str_('two'), numpy.int8(3), bytearray(b'four'), row, 'x' * 2000:
    row['text'] = text
    yield row"""
    odd_pack("readers", "odd", reader(body))
    monkeypatch.setattr(rows, "MAX_ROW_CHARS", 1000)
    monkeypatch.setattr("uzaleat.data.schema.survey.SAMPLE_ROWS", 3)
    records = uzaleat.Records(folder("a.odd"))
    assert [record["text"] for record in records] == ["one", "two", "3", "four"]
    deep, long = records.report.notes()
    assert "a.odd:5: skipped: nested deeper" in deep and "rest of file skipped: one record is longer" in long


def test_an_endless_reader_is_stopped(odd_pack, monkeypatch):
    odd_pack("readers", "odd", reader("while True: yield 'again'"))
    monkeypatch.setattr(rows, "FREE_BYTES", 1000)
    with pytest.raises(UzaleatError, match="500 times its size"):
        list(uzaleat.Records(folder("a.odd") + "/a.odd"))


def test_a_reader_is_held_to_the_memory(odd_pack):
    odd_pack("readers", "odd", reader("yield 'x' * 2**29"))
    with pytest.raises(UzaleatError, match=r"a\.odd: one record needs more memory"):
        prepare(Source((folder("a.odd", "b.txt"),)), tokenizer=BYTES, memory=100 << 20)


def test_the_cache_follows_the_readers_code_and_version(odd_pack):
    module = odd_pack("readers", "odd", reader("print('noise', open('calls', 'a').write('.'))\nyield 'first'"))
    source = Source((folder("a.odd"),))
    assert texts(source) == texts(source) == ["first"] and Path("calls").read_text() == "."
    assert "odd" not in sys.modules  # only the child imports it
    module.write_text(module.read_text().replace("first", "second"))
    assert texts(source) == ["second"]
    info = module.with_name("odd-1.0.dist-info").rename(module.with_name("odd-2.0.dist-info"))
    (info / "METADATA").write_text("Name: odd\nVersion: 2.0\n")
    assert texts(source) == ["second"] and Path("calls").read_text() == "..."


def test_a_readers_failure_is_not_cached(odd_pack):
    module = odd_pack("readers", "odd", "import needed\n" + reader("yield 'found'"))
    source = Source((folder("a.odd", "b.txt"),))

    def counts():
        return prepare(source, tokenizer=None, vocab=300).report.records, read_through(source).records

    assert counts() == (1, 1)
    module.with_name("needed.py").touch()
    assert counts() == (2, 2)
