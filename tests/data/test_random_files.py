"""Random records, written by the standard writers in a random way, are read back; damaged files never crash."""

import csv
import gzip
import io
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from uzaleat.data.readers import json_rows
from uzaleat.errors import UzaleatError
from uzaleat.tokenizer.dialogue import exchange

BITS = [*"ab ,;\t\n\"'\\{}[]:/é日🙂\u2028\x85\x1c", '""', ",}", ", ]", "//", "```", "\\u12", "null", "\n\n"]
KINDS = ["jsonl", "array", "objects", "csv", "parquet"]


def random_file(rng, kind):
    """A name, the content, and the records in it."""

    def text():
        bits = rng.choices(BITS, k=rng.randint(0, 12))
        bits.insert(rng.randint(0, len(bits)), "x")
        return "".join(bits)

    prompt, answer = (rng.choice([key, key.upper(), key.title()]) for key in ("prompt", "answer"))
    columns = rng.sample([prompt, answer, "side"], 3)
    rows = [{column: text() for column in columns} for _ in range(rng.randint(1, 8))]
    records = [exchange(row[prompt], row[answer]) for row in rows]
    if kind == "parquet":
        file = io.BytesIO()
        options = {"row_group_size": rng.randint(1, 5), "compression": rng.choice(["none", "snappy", "zstd"])}
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, **options)
        return "a.parquet", file.getvalue(), records
    if kind == "csv":
        file, quoting = io.StringIO(), rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        writer = csv.writer(file, delimiter=rng.choice(",;\t"), quoting=quoting, lineterminator="\n")
        for cells in [columns, *(row.values() for row in rows)]:
            writer.writerows([*rng.choice([[], [], [[]], [[""] * 3]]), cells])
        name, content = rng.choice(["a.csv", "a.tsv"]), file.getvalue()
    else:
        options = {
            "ensure_ascii": rng.random() < 0.5,
            "indent": {"jsonl": None, "objects": 2}.get(kind, rng.choice([None, 1])),
        }
        values = [json.dumps(row, **options) for row in rows]
        if rng.random() < 0.3:  # edited by hand
            values = [value[:-1] + ("," if kind == "jsonl" else ', // so "far\n') + "}" for value in values]
        content = f"[{','.join(values)}]" if kind == "array" else "\n".join(values)
        name = rng.choice(["a.json", "a.jsonl"])
    data = (content.replace("\n", rng.choice(["\n", "\r\n"]))).encode(rng.choice(["utf-8", "utf-8-sig"]))
    return (f"{name}.gz", gzip.compress(data, mtime=0), records) if rng.random() < 0.2 else (name, data, records)


@pytest.mark.parametrize("kind", KINDS)
def test_what_was_written_is_read(write, read, monkeypatch, kind):
    for seed in range(150):
        rng = random.Random(seed)
        monkeypatch.setattr(json_rows, "CHUNK_CHARS", rng.randint(8, 200))
        name, content, records = random_file(rng, kind)
        assert read(write(name, content), strict=True)[0] == records, seed


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_gives_records_or_an_error_that_names_it(write, read, kind):
    for seed in range(150):
        rng = random.Random(seed)
        name, content, _ = random_file(rng, kind)
        at = rng.randrange(len(content))
        noise = rng.choice([rng.randbytes(2), rng.choice(BITS).encode(), b""])
        try:
            records, report = read(write(name, content[:at] + noise + content[at + rng.choice([0, 1, 9, 9999]) :]))
        except UzaleatError as error:
            assert name in str(error), seed
        else:
            assert len(records) == report.records > 0, seed
            assert all(message.content.strip().encode() for record in records for message in record.messages), seed


@pytest.mark.parametrize("kind", ["jsonl", "array", "objects"])
def test_cut_off_json_gives_only_whole_records(write, read, kind):
    for seed in range(100):
        rng = random.Random(seed)
        name, content, records = random_file(rng, kind)
        try:
            found, _ = read(write(name, content[: rng.randrange(len(content))]))
        except UzaleatError:
            continue
        assert found == records[: len(found)], seed
