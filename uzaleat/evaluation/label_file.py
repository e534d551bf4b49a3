"""The file of `classify --out`: each text with its label, as CSV, TSV or JSONL."""

import csv
import json
import os
from collections.abc import Iterable
from pathlib import Path

from uzaleat.errors import UzaleatError
from uzaleat.generation.classifying import Classification
from uzaleat.system.files import new_parents, replacing

DELIMITERS = {".csv": ",", ".tsv": "\t"}
COLUMNS = "text", "label", "probability"


def write_labels(results: Iterable[Classification], out: Path) -> int:
    """Returns how many there were. The file appears whole, or not at all, and replaces none."""
    if (suffix := out.suffix.lower()) not in (*DELIMITERS, ".jsonl"):
        raise UzaleatError(f"--out must end in .csv, .tsv or .jsonl, and is {out}")
    if os.path.lexists(out):
        raise UzaleatError(f"{out} exists, and is left as it is; name another --out")
    count = 0
    try:
        with new_parents(out), replacing(out) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            if table := csv.writer(file, delimiter=DELIMITERS[suffix]) if suffix in DELIMITERS else None:
                table.writerow(COLUMNS)
            for one in results:
                row, count = (one.text, one.label, round(one.probabilities[one.label], 6)), count + 1
                if table:
                    table.writerow(row)
                else:
                    print(json.dumps(dict(zip(COLUMNS, row, strict=True)), ensure_ascii=False), file=file)
    except OSError as error:
        raise UzaleatError(f"cannot write {out}: {error.strerror}; name another --out") from error
    return count
