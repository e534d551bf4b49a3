"""Reads the rows of a SQLite database: those of its only table, or else of its table or view called `data`."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from uzaleat import Reader, UzaleatError

CHOSEN = "data"
TABLES = r"SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite\_%' ESCAPE '\'"


class Sqlite(Reader):
    def rows(self, path: Path, encoding: str | None) -> Iterator[dict[str, Any]]:
        _check_is_whole(path := path.resolve())
        try:
            # With `immutable`, SQLite takes no lock and leaves no file beside the database.
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable=1", uri=True)) as database:
                database.text_factory = _decoded
                table = _table([name for (name,) in database.execute(TABLES)]).replace('"', '""')
                cursor = database.execute(f'SELECT * FROM "{table}" NOT INDEXED')  # in the order that they are stored
                columns = [column[0] for column in cursor.description]
                for values in cursor:
                    yield dict(zip(columns, values, strict=True))
        except sqlite3.Error as error:
            raise UzaleatError(f"it cannot be read as SQLite ({error}).") from error

    def write_sample(self, path: Path) -> list[dict[str, Any]]:
        rows = [{"question": f"{n} and one?", "answer": f"{n + 1}."} for n in range(20)]
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("CREATE TABLE sums (question, answer)")
            database.executemany("INSERT INTO sums VALUES (:question, :answer)", rows)
        return rows


def _check_is_whole(path: Path) -> None:
    """uzaLEAT notices changes to the file itself, so none may be waiting in a journal."""
    for ending in "-wal", "-journal":
        with suppress(FileNotFoundError), (journal := path.with_name(path.name + ending)).open("rb") as file:
            if any(file.read(8)):
                raise UzaleatError(
                    f"some of its changes are in {journal.name}. Close the program that has it open; "
                    "if there is none, query it once with sqlite3."
                )


def _table(names: list[str]) -> str:
    if not names:
        raise UzaleatError("it has no table.")
    if len(names) == 1:
        return names[0]
    if CHOSEN not in map(str.lower, names):
        raise UzaleatError(
            f"it has several tables: {', '.join(sorted(names))}. "
            f"Say what to read with a view: CREATE VIEW {CHOSEN} AS SELECT ... FROM ..."
        )
    return CHOSEN


def _decoded(text: bytes) -> str | bytes:
    """What is not UTF-8 stays bytes, so that uzaLEAT skips only that row."""
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text
