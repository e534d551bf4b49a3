"""What was read, what was skipped, and why."""

from dataclasses import dataclass, field, replace
from typing import Any

MAX_NOTES = 10  # of each kind: records, unreadable files, other files
MAX_SHOWN_FILES = 20


@dataclass
class FileReport:
    path: str
    format: str
    shape: str = ""  # the usual one; empty until it is recognised
    other_shapes: dict[str, int] = field(default_factory=dict)  # with the records of each
    used: list[str] = field(default_factory=list)  # columns that hold text, and are read
    unused: list[str] = field(default_factory=list)  # and those that are not
    remarks: dict[str, str] = field(default_factory=dict)  # by column: why it is left out, though its name is known
    records: int = 0
    skipped: int = 0
    reasons: list[tuple[int, str]] = field(default_factory=list)  # line and reason, of the first skipped records
    problem: str = ""  # why the file was given up

    @classmethod
    def of(cls, stored: dict[str, Any], path: str) -> "FileReport":
        """From its JSON, under the path that the file has now."""
        return replace(cls(**stored), path=path, reasons=[(line, why) for line, why in stored["reasons"]])

    def lines(self) -> list[str]:
        """How it was read."""
        if self.problem and not self.records:
            return [f"{self.path}: not read"]
        kind = ", ".join(dict.fromkeys(filter(None, (self.format, self.shape))))
        columns = {"taken": self.used * (self.format != "text"), "left out": self.unused}
        return [
            f"{self.path} ({kind}): {self.records:,} read, {self.skipped:,} skipped",
            *(f"  {count:,} of them as {shape}" for shape, count in self.other_shapes.items()),
            *(f"  columns {fate}: {', '.join(names)}" for fate, names in columns.items() if names),
            *(f"  {remark}" for remark in self.remarks.values()),
        ]

    def skip(self, line: int, reason: str) -> None:
        self.skipped += 1
        if len(self.reasons) < MAX_NOTES:
            self.reasons.append((line, reason))


@dataclass
class Report:
    files: list[FileReport] = field(default_factory=list)
    ignored: dict[str, str] = field(default_factory=dict)  # the paths of files that are not data, each with why
    too_short: int = 0  # records that were read, but whose tokens hold no target
    first: list[str] = field(default_factory=list)  # the lines that show the first record

    @property
    def records(self) -> int:
        return sum(file.records for file in self.files)

    @property
    def skipped(self) -> int:
        return sum(file.skipped for file in self.files)

    def lines(self) -> list[str]:
        return [*self.file_lines(), "The first record:", *self.first]

    def file_lines(self) -> list[str]:
        """How the first files were read."""
        lines = [line for file in self.files[:MAX_SHOWN_FILES] for line in file.lines()]
        total = f"In all {len(self.files):,} files: {self.records:,} records read, {self.skipped:,} skipped"
        return [*lines, *[total] * (len(self.files) > 1)]

    def notes(self) -> list[str]:
        """A line for each of the first skipped records and files, and a count of the rest."""
        records = [f"{file.path}:{line}: skipped: {reason}" for file in self.files for line, reason in file.reasons]
        files = [
            f"{file.path}: {'rest of ' if file.records else ''}file skipped: {file.problem}"
            for file in self.files
            if file.problem
        ]
        others = [f"{path}: file skipped: {why}" for path, why in self.ignored.items()]
        return [
            *_first(records, self.skipped, "skipped records"),
            *([f"records skipped for being a single token: {self.too_short:,}"] if self.too_short else []),
            *_first(files, len(files), "unreadable files"),
            *_first(others, len(others), "files that are not data"),
        ]


def _first(lines: list[str], total: int, what: str) -> list[str]:
    return lines if total <= MAX_NOTES else [*lines[:MAX_NOTES], f"and {total - MAX_NOTES:,} more {what}"]
