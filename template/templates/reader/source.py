"""Reads the format of `fortune`: texts of any number of lines, with a line of `%` between them."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from uzaleat import Reader, UzaleatError


class Fortunes(Reader):
    def rows(self, path: Path, encoding: str | None) -> Iterator[str]:
        try:
            with path.open(encoding=encoding or "utf-8-sig") as file:
                for is_separator, lines in groupby(file, lambda line: line.rstrip() == "%"):
                    if not is_separator and (text := "".join(lines).strip("\n")).strip():
                        yield text
        except UnicodeError as error:
            raise UzaleatError(f"it is not {encoding or 'UTF-8'} text; name its encoding with --encoding") from error

    def write_sample(self, path: Path) -> list[str]:
        """For `uzaleat check`: writes a small file, and returns its rows."""
        texts = ["Still waters run deep.", "Red sky at night,\nsailor's delight.", "A café is 100% talk."]
        path.write_text("\n%\n".join(texts) + "\n", "utf-8")
        return texts
