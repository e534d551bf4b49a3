"""The text of a PDF, with its printed lines joined into paragraphs again."""

import io
import itertools
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from uzaleat.data.readers.containers import ENCRYPTED, read_as
from uzaleat.data.readers.formats import text_rows
from uzaleat.data.readers.pack_rows import Reader
from uzaleat.data.readers.rows import BadFileError, check_expansion
from uzaleat.errors import UzaleatError

try:
    import pypdfium2
except ImportError:
    pypdfium2 = None

MIN_RUNNING_PAGES = 3  # fewer cannot show that a line is a running header or footer
MIN_FULL_LINE = 12  # in heights of its type; a narrower line was not wrapped
NEIGHBOURS = 4  # lines on each side, which show where a line's column ends
NEAR_PAGES = 4  # on each side, which show that a number follows the order of the pages
MAX_NUMBERS = 16  # in a line, that are tried as its page number
PACKED_CHUNK_BYTES = 1 << 12  # deflate makes at most 4 MiB of them

_HYPHEN = "\ufffe"  # PDFium's mark for a hyphen at a line's end
_LINE = re.compile(f"[^\r\n{_HYPHEN}]+{_HYPHEN}?")
_ITEM = re.compile(r"([-•◦▪–*\uf0b7]|\d{1,3}[.)]) ")
_NUMBER = re.compile(r"(?<!\d)\d{1,6}(?!\d)")
_HEADING = re.compile(r"(?i)(?!(?:p|pg|page|p[aá]g|p[aá]gina|s|seite|side?a?|strona|стр|страница)\b)[^\W\d]+ \d+[.:)]?")
_WORD = re.compile(r"\w+(?:-\w+)*")
_OPEN_DASH = re.compile(r"\w[-–]")  # at a line's end, as in a range of years
_COMPOUND_STARTS = "well", "self", "half", "quasi"
_UNSPACED = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")  # Chinese and Japanese
_PLAIN = str.maketrans(
    {chr(code): unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}  # ligatures
    | {chr(code): "" for code in range(32) if chr(code) not in "\t\n"}
    | {"\xa0": " ", "\xad": "", "\uf0b7": "•", _HYPHEN: ""}
)


class _Line(NamedTuple):
    """A printed line. The measures are in points, from the page's lower left corner."""

    text: str
    left: float
    right: float
    bottom: float
    height: float


class PdfReader(Reader):
    """Reads the text in the order in which the file holds it. It does no OCR."""

    def rows(self, path: Path, encoding: str | None) -> Iterator[str | UzaleatError]:
        if pypdfium2 is None:
            raise UzaleatError("a PDF needs the extra [pdf]; install it with `pip install pypdfium2`.")
        pages, pictures, chars = [], 0, 0
        with read_as("PDF"), closing(_open(path)) as document:
            for page in document:
                with closing(page):
                    pages.append(lines := _lines(page.get_textpage()))
                    pictures += not lines and any(page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))
                check_expansion(chars := chars + sum(len(line.text) for line in lines), path.stat().st_size)
        if not (text := _paragraphs(_without_running_lines(pages))).strip():
            raise UzaleatError("it holds no text, so it may be a scan. Add the text with OCR, such as `ocrmypdf`.")
        yield from (record for _, record in text_rows(io.StringIO(text)))
        if pictures:
            yield UzaleatError(f"{pictures:,} of its {len(pages):,} pages are pictures with no text, which needs OCR")


def _check_streams(path: Path) -> None:
    """Refuses a compression bomb, which PDFium would unpack into memory whole."""
    packed, unpacked, inflater = path.stat().st_size, 0, None
    with path.open("rb") as file:
        while line := file.readline(PACKED_CHUNK_BYTES):
            if inflater and not inflater.eof:
                try:
                    check_expansion(unpacked := unpacked + len(inflater.decompress(line)), packed)
                except zlib.error:  # it is packed in another way, or not at all
                    inflater = None
            if line.endswith((b"stream\n", b"stream\r\n")):
                inflater = zlib.decompressobj()


def _open(path: Path) -> Any:
    _check_streams(path)
    try:
        return pypdfium2.PdfDocument(path)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise BadFileError(ENCRYPTED) from error
        raise


def _lines(page: Any) -> list[_Line]:
    lines: list[_Line] = []
    at = end = 0  # in the text, and in PDFium's count of it, which is UTF-16's

    def box(index: int) -> Any:
        char = pypdfium2.raw.FPDFText_GetCharIndexFromTextIndex(page, index)
        return page.get_charbox(min(max(char, 0), page.count_chars() - 1), loose=True)

    for match in _LINE.finditer(page.get_text_range()):
        start = end + match.start() - at
        at, end = match.end(), start + len(match[0].encode("utf-16-le")) // 2
        if text := match[0].strip():
            (left, bottom, _, top), (_, _, right, _) = box(start), box(end - 1)
            if lines and abs(left - (last := lines[-1]).right) < last.height > 2 * abs(bottom - last.bottom):
                lines[-1] = last._replace(text=f"{last.text} {text}", right=right)  # it goes on after a superscript
            else:
                lines.append(_Line(text, left, right, bottom, top - bottom))
    return lines


def _without_running_lines(pages: list[list[_Line]]) -> list[_Line]:
    """All but the top and bottom lines that many pages repeat, or whose number follows the order of the pages."""
    edges = [
        {pick(lines, key=lambda line: line.bottom) for pick in (min, max)} if len(lines) > 1 else set()
        for lines in pages
    ]
    repeats = Counter((line.text, round(line.bottom)) for lines in edges for line in lines)
    least = max(MIN_RUNNING_PAGES, len(pages) / 3)  # left and right pages may differ
    forms = [{form for line in lines for form in _numbered_forms(line, index)} for index, lines in enumerate(edges)]

    def is_running(line: _Line, index: int) -> bool:
        if repeats[line.text, round(line.bottom)] >= least and any(map(str.isalpha, line.text)):
            return True
        if _HEADING.fullmatch(line.text) and any(line.bottom > other.bottom for other in edges[index]):
            return False  # as "Question 3" on the third page
        near = forms[max(index - NEAR_PAGES, 0) : index + NEAR_PAGES + 1]
        runs = (sum(form in page for page in near) for form in _numbered_forms(line, index))
        is_own_number = len(pages) <= MIN_RUNNING_PAGES and line.text == str(index + 1)
        return is_own_number or max(runs, default=0) >= MIN_RUNNING_PAGES

    return [
        line
        for index, lines in enumerate(pages)
        for line in lines
        if not (line in edges[index] and is_running(line, index))
    ]


def _numbered_forms(line: _Line, page: int) -> Iterator[tuple[str, int, str, int]]:
    """For each number in the line, what would be the same on the next page if that were the page's number."""
    for number in itertools.islice(_NUMBER.finditer(line.text), MAX_NUMBERS):
        yield line.text[: number.start()], int(number[0]) - page, line.text[number.end() :], round(line.bottom)


def _paragraphs(lines: list[_Line]) -> str:
    words = {word for line in lines for word in _WORD.findall(line.text.translate(_PLAIN).lower())}
    gaps = (_gap(lines, index, words) for index in range(len(lines)))
    return "".join(line.text + gap for line, gap in zip(lines, gaps, strict=True)).translate(_PLAIN)


def _is_compound(before: str, after: str, words: set[str]) -> bool:
    """Whether a hyphen between two lines belongs to the word. `words` are those of the whole document."""
    start, end = (
        (_WORD.findall(text.translate(_PLAIN).lower()) or [""])[at] for text, at in ((before, -1), (after, 0))
    )
    if not after[0].islower() or f"{start}-{end}" in words:
        return True
    return start + end not in words and ("-" in start + end or start in _COMPOUND_STARTS)


def _gap(lines: list[_Line], index: int, words: set[str]) -> str:
    """What stands after a line: a space if it was wrapped, a blank line after a paragraph, else a line end."""
    line, after = lines[index], lines[min(index + 1, len(lines) - 1)]
    if line.text.endswith(_HYPHEN):
        return "-" * _is_compound(line.text, after.text, words)
    near = lines[max(index - NEIGHBOURS, 0) : index + NEIGHBOURS + 1]
    column = [one for one in near if abs(one.left - line.left) < 4 * line.height]
    drops = [above.bottom - below.bottom for above, below in itertools.pairwise(near)]
    pitch = min([2.2 * line.height, *(drop for drop in drops if drop > 0.7 * line.height)])
    if line.bottom - after.bottom > 1.25 * pitch or abs(after.height - line.height) > 0.2 * line.height:
        return "\n\n"
    is_unspaced = bool(_UNSPACED.match(line.text[-1]))
    is_item = _ITEM.match(after.text)
    word = 1 if is_unspaced else len(after.text.split()[0])
    room = max((one.right for one in column), default=line.right) - line.right
    is_full = room < (word + 2) * (after.right - after.left) / len(after.text)
    most = len(line.text) * (1.2 if is_unspaced else 0.6)  # a wider line has the gaps of a table's row
    if is_full and MIN_FULL_LINE * line.height < line.right - line.left < most * line.height and not is_item:
        return "" if is_unspaced or _OPEN_DASH.fullmatch(line.text[-2:]) else " "
    return "\n" if line.bottom > after.bottom else "\n\n"
