"""The file of `classify --out`: each text with its label, as CSV, TSV or JSONL."""

import csv
import json
from collections.abc import Iterable
from pathlib import Path

from uzaleat.evaluation.answer_file import new_file
from uzaleat.generation.classifying import Classification

DELIMITERS = {".csv": ",", ".tsv": "\t"}
COLUMNS = "text", "label", "probability"


def write_labels(results: Iterable[Classification], out: Path) -> int:
    """Returns how many there were."""
    count, suffix = 0, out.suffix.lower()
    with new_file(out, (*DELIMITERS, ".jsonl")) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        if table := csv.writer(file, delimiter=DELIMITERS[suffix]) if suffix in DELIMITERS else None:
            table.writerow(COLUMNS)
        for one in results:
            row, count = (one.text, one.label, round(one.probabilities[one.label], 6)), count + 1
            if table:
                table.writerow(row)
            else:
                print(json.dumps(dict(zip(COLUMNS, row, strict=True)), ensure_ascii=False), file=file)
    return count
