"""Writes an export or a report atomically. It replaces only an unedited output of the same model.

An output carries its own proof, so it can be moved or copied. Near the start of one of its files is a stamp, with the
output's format, a digest of all its content, and a tag for each model that it was made from. An output that has no
stamp is never replaced.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from uzaleat.errors import UzaleatError
from uzaleat.system.files import new_parents, replacing, sync

STAMP = re.compile(rb"uzaleat:(?P<format>[\w-]+):(?P<digest>[0-9a-f]{64}):(?P<tags>[0-9a-f]{16}(,[0-9a-f]{16})*)")
HEAD_BYTES = 1024  # the stamp lies within these
BLANK = "0" * 64  # stands in the digest's place while that is computed


class Format(NamedTuple):
    name: str
    title: str  # for messages
    is_folder: bool = False


class Draft(NamedTuple):
    path: Path  # where to write the file or folder
    stamp: str  # to be written near the start of one file


@contextmanager
def writing_output(out: Path, format: Format, identities: Iterable[str]) -> Iterator[Draft]:
    """The draft takes the place of `out` once it is whole. A failure leaves everything as it was."""
    target = Path(os.path.realpath(out))  # through a link, so that the link stays one
    tags = {hashlib.sha256(ascii(identity).encode()).hexdigest()[:16] for identity in identities}

    def check(reads_all: bool) -> None:
        if reason := _reason_to_keep(target, format, tags, reads_all):
            raise UzaleatError(f"{out} {reason}, so it is left as it is; name another --out, or move it away")

    try:
        check(reads_all=False)
        if target == Path.cwd():
            raise UzaleatError(f"--out cannot be the working folder; name a new one, such as {out / 'exported'}")
        with new_parents(target), replacing(target) as path:
            draft = Draft(path, f"uzaleat:{format.name}:{BLANK}:{','.join(sorted(tags))}")
            yield draft
            _seal(draft.path)
            check(reads_all=True)
    except OSError as error:
        raise UzaleatError(f"cannot write {out}: {error.strerror or error}; name another --out") from error


def _reason_to_keep(target: Path, format: Format, tags: set[str], reads_all: bool) -> str | None:
    """Why the target must not be replaced, if it must not. An edit is found only with `reads_all`."""
    if not target.exists():
        return None
    if not (target.is_dir() if format.is_folder else target.is_file()):
        return f"exists, and is not a {'folder' if format.is_folder else 'plain file'}"
    files = sorted(target.iterdir()) if format.is_folder else [target]
    stamp = next(filter(None, map(_stamp_in, (path for path in files if os.access(path, os.R_OK)))), None)
    if not all(os.access(path, os.W_OK) for path in (target, *(_files(target) if stamp else files)) if path.exists()):
        return "is read-only"
    if not (files if format.is_folder else target.stat().st_size):
        return None
    if not stamp or stamp["format"].decode() != format.name:
        return f"exists, and is not stamped as {format.title} of ours"
    if not tags >= set(stamp["tags"].decode().split(",")):
        return "was made from another model"
    if reads_all and _digest(target) != stamp["digest"]:
        return "has been changed since it was written"
    return None


def _files(output: Path) -> list[Path]:
    """With its subfolders, and all that is in them."""
    return sorted(output.rglob("*")) if output.is_dir() else [output]


def _stamp_in(path: Path) -> re.Match[bytes] | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return STAMP.search(file.read(HEAD_BYTES))


def _digest(output: Path) -> bytes:
    """A hash of the content of its files, and of their names if it is a folder."""
    whole = hashlib.sha256()
    for path in _files(output):
        head = rest = b""
        if path.is_file():
            with path.open("rb") as file:
                head = STAMP.sub(rf"uzaleat:\g<format>:{BLANK}:\g<tags>".encode(), file.read(HEAD_BYTES), count=1)
                rest = hashlib.file_digest(file, "sha256").digest()
        whole.update(repr(("/".join(path.relative_to(output).parts), head, rest)).encode())
    return whole.hexdigest().encode()


def _seal(draft: Path) -> None:
    """Fills in the stamp's digest, and waits for the disk."""
    digest = _digest(draft)
    for path in _files(draft):
        if stamp := _stamp_in(path):
            with path.open("r+b") as file:
                file.seek(stamp.start("digest"))
                file.write(digest)
        if path.is_file():
            sync(path)
