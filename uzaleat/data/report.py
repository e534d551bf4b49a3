"""What was read, what was skipped, and why."""

from dataclasses import dataclass, field

MOST_NOTES = 10  # of each kind: records, unreadable files, other files


@dataclass
class FileReport:
    path: str
    format: str
    shape: str = ""  # empty until it is recognised
    unused: list[str] = field(default_factory=list)  # columns that hold text, and are not read
    records: int = 0
    skipped: int = 0
    reasons: list[tuple[int, str]] = field(default_factory=list)  # line and reason, of the first skipped records
    problem: str = ""  # why the file was given up

    def skip(self, line: int, reason: str) -> None:
        self.skipped += 1
        if len(self.reasons) < MOST_NOTES:
            self.reasons.append((line, reason))


@dataclass
class Report:
    files: list[FileReport] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)  # paths that were never opened: their names say they are not data
    too_short: int = 0  # records that were read, but whose tokens hold no target

    @property
    def records(self) -> int:
        return sum(file.records for file in self.files)

    @property
    def skipped(self) -> int:
        return sum(file.skipped for file in self.files)

    def notes(self) -> list[str]:
        """A line for each of the first skipped records and files, and a count of the rest."""
        records = [f"{file.path}:{line}: skipped: {reason}" for file in self.files for line, reason in file.reasons]
        files = [
            f"{file.path}: {'rest of ' if file.records else ''}file skipped: {file.problem}"
            for file in self.files
            if file.problem
        ]
        others = [
            f"{path}: file skipped: not a data format; name it directly to read it as text" for path in self.ignored
        ]
        return [
            *_first(records, self.skipped, "skipped records"),
            *([f"records skipped for being a single token: {self.too_short:,}"] if self.too_short else []),
            *_first(files, len(files), "unreadable files"),
            *_first(others, len(others), "files that are not data"),
        ]


def _first(lines: list[str], total: int, what: str) -> list[str]:
    return lines if total <= MOST_NOTES else [*lines[:MOST_NOTES], f"and {total - MOST_NOTES:,} more {what}"]
