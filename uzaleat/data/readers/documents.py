"""The readers of web pages, Word documents and EPUB books. Each file gives one text."""

import io
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree
from zipfile import ZipFile

import mammoth

from uzaleat.data.readers.containers import ENCRYPTED, check_zip, read_as
from uzaleat.data.readers.formats import text_rows
from uzaleat.data.readers.html_text import html_text
from uzaleat.data.readers.pack_rows import Reader
from uzaleat.data.readers.rows import BadFileError
from uzaleat.data.readers.word_xml import as_shown

_OLE_MAGIC = b"\xd0\xcf\x11\xe0"  # of a .doc file, and of any Office file with a password
_PAGE_TYPES = "application/xhtml+xml", "text/html"


def _texts(text: str) -> Iterator[str]:
    """The records that a text file with this content gives."""
    if not text.strip():
        raise BadFileError("it holds no text.")
    return (record for _, record in text_rows(io.StringIO(text + "\n")))


class HtmlReader(Reader):
    """Reads the main text of a web page."""

    def rows(self, path: Path, encoding: str | None) -> Iterator[str]:
        markup = path.read_bytes()
        with read_as("HTML"):
            return _texts(html_text(markup, encoding, is_xml=path.suffix.lower() == ".xhtml"))


class WordReader(Reader):
    """Reads a document's body and its notes, with tracked changes accepted."""

    def rows(self, path: Path, encoding: str | None) -> Iterator[str]:
        with path.open("rb") as file, read_as("a Word document"):
            if file.read(len(_OLE_MAGIC)) == _OLE_MAGIC:
                raise BadFileError(f"it is an old .doc file, to be saved as .docx; or {ENCRYPTED}")
            check_zip(path)
            shown = as_shown(file)
            page = mammoth.convert_to_html(
                shown, convert_image=lambda image: [], include_embedded_style_map=False
            ).value
        page = "<pre>" + page.replace("\u2191</a>", "</a>")  # its spaces all count; an arrow links back from a note
        lines = (line.rstrip() for line in html_text(page.encode(), "utf-8").split("\n"))
        return _texts(re.sub(r"\n{3,}", "\n\n", "\n".join(lines)))


class EpubReader(Reader):
    """Reads a book's pages in the order of its spine."""

    def rows(self, path: Path, encoding: str | None) -> Iterator[str]:
        with read_as("EPUB"), ZipFile(path) as book:
            check_zip(path)
            names = list(_spine(book))
            if "META-INF/encryption.xml" in book.namelist():  # which may list only fonts
                locked = _elements(book, "META-INF/encryption.xml", "CipherReference")
                if {unquote(one["URI"]) for one in locked}.intersection(names):
                    raise BadFileError("its text is encrypted (DRM). Use a copy that is not.")
            return _texts("\n\n".join(filter(None, (html_text(book.read(name), is_xml=True) for name in names))))


def _elements(book: ZipFile, name: str, tag: str) -> list[dict[str, str]]:
    """The attributes of each such element in one of the book's XML files."""
    if not name.lower().endswith((".xml", ".opf")):  # the others have not been checked for entities
        raise ValueError(f"{name} is no package file")
    return [element.attrib for element in ElementTree.fromstring(book.read(name)).iterfind(f".//{{*}}{tag}")]


def _spine(book: ZipFile) -> dict[str, None]:
    """The names of the book's pages in reading order, each once, without the table of contents."""
    package = _elements(book, "META-INF/container.xml", "rootfile")[0]["full-path"]
    items = {item["id"]: item for item in _elements(book, package, "item")}
    return dict.fromkeys(
        posixpath.normpath(posixpath.join(posixpath.dirname(package), unquote(item["href"])))
        for item in (items[reference["idref"]] for reference in _elements(book, package, "itemref"))
        if item.get("media-type") in _PAGE_TYPES and "nav" not in item.get("properties", "").split()
    )
