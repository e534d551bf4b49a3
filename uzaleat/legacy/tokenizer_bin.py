"""Reads a tokenizer.bin: a count, then that many lines of `left right` in raw bytes.

Nothing is escaped, so a space or a newline may be a separator or part of a token. What settles it is that both halves
must be tokens already, and that the count must fit the file. Sometimes only a much later line does.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from uzaleat.errors import UzaleatError

BYTES = [bytes([byte]) for byte in range(256)]
COUNT_LINE = re.compile(rb"\s*([0-9]{1,9})[ \t]*(\r?\n|\Z)")
MAX_RETRIES = 500_000  # lines read again while searching


class Merge(NamedTuple):
    """One way to split a line into a BPE merge. A token may itself hold a space or a newline."""

    start: int  # in the file
    end: int
    left: bytes
    right: bytes

    @property
    def joined(self) -> bytes:
        return self.left + self.right


Lines = list[list[Merge]]  # for each line, the ways to read it


def read_tokens(data: bytes, name: str) -> list[bytes]:
    """The tokens in order of id. It is an error unless the file has just one meaning."""
    return _MergeFile(data, name).tokens()


class _MergeFile:
    def __init__(self, data: bytes, name: str) -> None:
        header = COUNT_LINE.match(data)
        assert header
        body = data[header.end() :]
        if header[2] == b"\r\n":  # written as Windows text, which changes the newlines inside tokens too
            body = body.replace(b"\r\n", b"\n")
        self._data = header[0] + body + (b"\n" if body and not body.endswith(b"\n") else b"")
        self._name, self._count, self._first = name, int(header[1]), header.end()

    def tokens(self) -> list[bytes]:
        lines = self._scan()
        while (narrowed := self._narrow(lines)) != lines:
            lines = narrowed
        readings = self._search(lines)
        first = next(readings)
        tokens = _numbered(first)
        for other in readings:
            if _numbered(other) != tokens:
                raise self._ambiguous(*next((a, b) for a, b in zip(first, other, strict=True) if a.joined != b.joined))
        return tokens

    def _scan(self) -> Lines:
        """The candidate merges of each line, taking every candidate of the earlier lines for a token."""
        data, tokens, sizes = self._data, set(BYTES), {1}

        def halves(start: int, closer: bytes) -> list[bytes]:
            found = (data[start : start + size] for size in sizes if data.startswith(closer, start + size))
            return [half for half in found if half in tokens]

        lines: Lines = []
        starts = {self._first}
        for number in range(self._count):
            line = [
                Merge(start, start + len(left) + len(right) + 2, left, right)
                for start in starts
                for left in halves(start, b" ")
                for right in halves(start + len(left) + 1, b"\n")
            ]
            if not line and not data[max(starts) :].strip(b"\n"):
                raise self._error(max(starts), f"the file ends after {number:,} of its {self._count:,} merges")
            if not line:
                raise self._unreadable(max(starts))
            lines.append(sorted(line))
            starts = {merge.end for merge in line}
            tokens.update(merge.joined for merge in line)
            sizes.update(len(merge.joined) for merge in line)
        end = max(starts)  # so a last newline counts as a blank line only if no token can take it
        if data[end:].strip():
            raise self._error(end, f"expected the end of the file, since its count is {self._count:,}")
        if lines:
            lines[-1] = [merge for merge in lines[-1] if merge.end == end]
        return lines

    def _narrow(self, lines: Lines) -> Lines:
        """Drops the candidates that neighbouring lines rule out. Without this, the search would be exponential."""
        lines = list(lines)

        def keep(number: int, merges: list[Merge]) -> None:
            if not merges:
                raise self._unreadable(lines[number][-1].start)
            lines[number] = merges

        makers: dict[bytes, set[int]] = defaultdict(set, {byte: {-1} for byte in BYTES})  # the lines that may make it
        starts = {self._first}
        for number, line in enumerate(lines):
            keep(number, [m for m in line if m.start in starts and m.left in makers and m.right in makers])
            starts = {merge.end for merge in lines[number]}
            for merge in lines[number]:
                makers[merge.joined].add(number)
        for number in range(len(lines) - 1, 0, -1):
            starts = {merge.start for merge in lines[number]}
            keep(number - 1, [merge for merge in lines[number - 1] if merge.end in starts])
            for needed in set.intersection(*({merge.left, merge.right} for merge in lines[number])):
                earlier = [maker for maker in makers[needed] if maker < number]
                if len(earlier) == 1 and len(needed) > 1:
                    if not (making := [merge for merge in lines[earlier[0]] if merge.joined == needed]):
                        raise self._unreadable(max(starts))
                    lines[earlier[0]] = making
        return lines

    def _search(self, lines: Lines) -> Iterator[list[Merge]]:
        """Each consistent reading of the whole file, depth first. It is an error if there is none."""
        known = dict.fromkeys(BYTES, -1)  # the line that made each token
        path: list[Merge] = []
        pending: list[tuple[int, Merge]] = []
        at = furthest = self._first
        found = False
        for _ in range(len(lines) + MAX_RETRIES):
            if len(path) == len(lines):
                found = True
                yield list(path)
            else:
                fitting = (m for m in lines[len(path)] if m.start == at and m.left in known and m.right in known)
                distinct = {(m.end, None if m.joined in known else m.joined): m for m in fitting}
                pending += [(len(path), merge) for merge in distinct.values()]
                furthest = max(furthest, at)
            if not pending:
                if found:
                    return
                raise self._unreadable(furthest)
            number, merge = pending.pop()
            while len(path) > number:
                if known[token := path.pop().joined] == len(path):
                    del known[token]
            known.setdefault(merge.joined, number)
            path.append(merge)
            at = merge.end
        raise self._error(pending[0][1].start if pending else at, "from here on it can be read in too many ways")

    def _unreadable(self, start: int) -> UzaleatError:
        line = self._data[start : start + 60].partition(b"\n")[0]
        return self._error(start, f"expected two existing tokens with a space between them, found {_shown(line)}")

    def _ambiguous(self, one: Merge, other: Merge) -> UzaleatError:
        ways = " or ".join(f"{_shown(merge.left)} + {_shown(merge.right)}" for merge in (one, other))
        return self._error(one.start, f"it may mean {ways}, and no other line tells which")

    def _error(self, start: int, cause: str) -> UzaleatError:
        line = self._data.count(b"\n", 0, start) + 1
        return UzaleatError(f"{self._name}, line {line}: {cause}. Name another --tokenizer.")


def _numbered(merges: list[Merge]) -> list[bytes]:
    return list(dict.fromkeys([*BYTES, *(merge.joined for merge in merges)]))


def _shown(token: bytes) -> str:
    return repr(token[:60])[1:]
