"""Guards for the formats that a library unpacks: zip bombs, XML entities, passwords and damage."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from xml.parsers import expat
from zipfile import ZipFile

from uzaleat.data.readers.rows import BadFileError, check_expansion

ENCRYPTED = "it is encrypted. Open it with its password, and save a copy without one."
_XML_ENDINGS = ".xml", ".rels", ".opf"


@contextmanager
def read_as(kind: str) -> Iterator[None]:
    """Around a library's work on a file. On a damaged one, libraries raise errors of any type."""
    try:
        yield
    except (BadFileError, MemoryError, PermissionError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
        raise BadFileError(f"it cannot be read as {kind} ({cause}). Save or download it again.") from error


def check_zip(path: Path) -> int:
    """Refuses a zip file that unpacks too far, or whose XML declares entities. Returns the bytes of its XML."""
    with ZipFile(path) as archive:
        members = archive.infolist()
        check_expansion(sum(member.file_size for member in members), path.stat().st_size)
        parts = [member for member in members if member.filename.lower().endswith(_XML_ENDINGS)]
        for part in parts:
            with archive.open(part) as xml:
                _refuse_entities(xml)
    return sum(part.file_size for part in parts)


def _refuse_entities(xml: IO[bytes]) -> None:
    """Parses as far as the first element, before which any entity must be declared."""

    def refuse(*declaration: object) -> None:
        raise BadFileError("its XML declares entities, which can unpack without limit. Open it and save it again.")

    def stop(*element: object) -> None:
        raise StopIteration

    parser = expat.ParserCreate()
    parser.EntityDeclHandler, parser.StartElementHandler = refuse, stop
    with suppress(StopIteration, expat.ExpatError):  # the library judges the parts that it needs
        parser.ParseFile(xml)
