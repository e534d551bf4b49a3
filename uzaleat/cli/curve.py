"""A run's loss as a few lines of text."""

import math
from collections.abc import Sequence
from itertools import pairwise

Point = tuple[float, float]  # the share of the run that is done, and a loss

LINES, MAX_COLUMNS, LABEL = 6, 64, 8
MAX_POINTS = 1024
OPENING = 0.04  # of the points; the first fall would flatten all the rest
BRAILLE, DOTS = 0x2800, ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # a cell has 2 x 4


class Curve:
    def __init__(self) -> None:
        self.losses: list[Point] = []
        self._validations: list[Point] = []

    def add(self, done: float, loss: float, val_loss: float | None) -> None:
        if not self.losses or done - self.losses[-1][0] >= 1 / MAX_POINTS or done == 1:
            self.losses.append((done, loss))
        if val_loss is not None and (not self._validations or val_loss != self._validations[-1][1]):
            self._validations.append((done, val_loss))

    def lines(self, width: int, plain: bool = False) -> list[str]:
        """The whole run lies across, so the curve grows to the right. An `o` is a validation. `plain` is in ASCII."""
        columns = min(width - LABEL - 1, MAX_COLUMNS)
        shown = [loss for _, loss in (*self.losses[int(OPENING * len(self.losses)) :], *self._validations)]
        if len(self.losses) < 2 or columns < LINES or (low := min(shown)) == (high := max(shown)):
            return []

        def dot(done: float, loss: float) -> tuple[int, int]:
            return round(done * (2 * columns - 1)), round((high - loss) / (high - low) * (4 * LINES - 1))

        cells = [[0] * columns for _ in range(LINES)]
        for x, y in _joined([dot(done, min(loss, high + (high - low) / LINES)) for done, loss in self.losses]):
            if 0 <= y < 4 * LINES:
                cells[y // 4][x // 2] |= DOTS[x % 2][y % 4]
        rows = [[" " if not dots else "." if plain else chr(BRAILLE + dots) for dots in row] for row in cells]
        for x, y in (dot(*point) for point in self._validations):
            rows[y // 4][x // 2] = "o"
        labels, axis = [f"{high:.3f}", *[""] * (LINES - 2), f"{low:.3f}"], "|" if plain else "\u2502"
        return [
            f"{label:>{LABEL - 1}.{LABEL - 1}} {axis}{''.join(row)}" for label, row in zip(labels, rows, strict=True)
        ]


def _joined(dots: Sequence[tuple[int, int]]) -> set[tuple[int, int]]:
    """With those on the straight line from each to the next."""
    joined = set(dots)
    for (x, y), (next_x, next_y) in pairwise(dots):
        steps = math.ceil(math.hypot(next_x - x, next_y - y))
        joined |= {(x + round((next_x - x) * i / steps), y + round((next_y - y) * i / steps)) for i in range(steps)}
    return joined
