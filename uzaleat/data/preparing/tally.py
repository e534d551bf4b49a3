"""Counts what becomes of the records as they are tokenized: which of them are refused, and why."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping

from uzaleat.data.preparing.tokenizing import Ending
from uzaleat.data.reading import MAX_NOTES, Reading, Report
from uzaleat.data.records import Example
from uzaleat.data.store import TEXT_GROUPS
from uzaleat.errors import UzaleatError

LOSSES = {
    "reasoning": "The chat template leaves out the reasoning of {:,} of the records, so that is not learned. "
    "Some write it only if enable_thinking is true (see --template-set), and --template chatml always does.",
    "opened": "The reasoning of {:,} of the records is trained as it comes with thinking on, which is not the "
    "template's default. To have the model think in a chat too, give --template-set enable_thinking=true.",
    "later system": "The chat template leaves out a system message that is not the first in {:,} of the records.",
    "text": "The chat template leaves out the text beside a tool call in {:,} of the records, so that is not learned.",
    "tools": "The chat template leaves out the tools of {:,} of the records, so the model does not see those. "
    "--template chatml writes them.",
}
BY_TEMPLATE = "the chat template refuses it: "
OTHER_REASONS = BY_TEMPLATE + "other reasons"

Refused = Mapping[str, list[int]]  # by reason: how many records, and the file's number and the line of the first


class Tally:
    def __init__(self, reading: Reading, report: Report, strict: bool) -> None:
        self._reading, self._report, self._strict = reading, report, strict
        self._places: deque[tuple[int, int]] = deque()  # of the records that are being tokenized
        self.refused: dict[str, list[int]] = {}
        self.losses: dict[str, int] = {}
        self.starts: list[int] = []  # of each file's records in the token store, up to the last that has any

    def follow(self, examples: Iterable[Example]) -> Iterator[Example]:
        for example in examples:
            self._places.append(self._reading.place)
            yield example

    def add(self, start: int, ending: Ending) -> None:
        number, line = self._places.popleft()
        self.starts += [start] * (number + 1 - len(self.starts))
        for loss in ending.losses:
            self.losses[loss] = self.losses.get(loss, 0) + 1
        if (reason := ending.refusal) is None:
            return
        reason = reason if ending.kind in TEXT_GROUPS else BY_TEMPLATE + reason
        if self._strict:
            place = f"{self._report.files[number].path}:{line}"
            raise UzaleatError(f"{place}: {reason}. Without --strict it is skipped.")
        reason = reason if reason in self.refused or len(self.refused) < MAX_NOTES else OTHER_REASONS
        self.refused.setdefault(reason, [0, number, line])[0] += 1
        self._report.files[number].refused += 1


def template_warnings(refused: Refused, losses: Mapping[str, int], report: Report) -> list[str]:
    return [
        *(
            f"{report.files[number].path}:{line}{f' and {count - 1:,} more' * (count > 1)}: skipped: {reason}"
            for reason, (count, number, line) in refused.items()
        ),
        *(LOSSES[loss].format(count) for loss, count in losses.items()),
    ]
