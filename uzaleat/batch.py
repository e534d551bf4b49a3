"""What the data layer hands to a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ids = NDArray[np.int32]
Weights = NDArray[np.float32]

UNSCORED = -1
MAX_OPTIONS = 32  # of one choice
MAX_LABELS, MAX_LABEL_CHARS = 1 << 15, 200  # of a classifier; a label's number is stored as a token is


@dataclass(frozen=True)
class Batch:
    """Segments laid end to end, with no padding. A segment is the part of one document that lies within one row.

    A decoder's target is the token that follows each input. An encoder's is the true token at a place that was drawn
    for hiding; or, in choices, 1 at the right option's marker and 0 at the other markers. A classifier's
    is a text's label, at the token that it reads.
    """

    inputs: Ids  # [tokens]
    targets: Ids  # [tokens]: UNSCORED where there is none
    bounds: Ids  # [segments + 1]: segment i is tokens bounds[i] to bounds[i + 1]; none is empty
    weights: Weights | None = None  # [tokens]: each target's factor in a weighted loss, which is a sum and no mean

    @classmethod
    def of(cls, inputs: Sequence[Sequence[int] | Ids], targets: Sequence[ArrayLike]) -> "Batch":
        """From each segment's own."""
        bounds = np.cumsum([0, *map(len, inputs)], dtype=np.int32)
        return cls(np.concatenate(inputs, dtype=np.int32), np.concatenate(targets, dtype=np.int32), bounds)

    @property
    def scored(self) -> int:
        return int(np.count_nonzero(self.targets != UNSCORED))

    def checked(self, vocab: int, context: int) -> "Batch":
        """One that a pack made, with its arrays as int32. Raises a ValueError for what no model can read."""
        arrays = self.inputs, self.targets, self.bounds
        inputs, targets, bounds = (np.asarray(x).astype(np.int32, casting="same_kind") for x in arrays)
        if self.weights is not None:
            raise ValueError("expected no weights, since the loss is a plain mean")
        lengths = np.diff(bounds)
        if (
            not inputs.shape == targets.shape == (bounds[-1],)
            or bounds[0]
            or not 0 < min(lengths) <= max(lengths) <= context
        ):
            raise ValueError(f"expected a target for each input, and bounds that cut them into 1 to {context} each")
        if inputs.min() < 0 or targets.min() < UNSCORED or max(inputs.max(), targets.max()) >= vocab:
            raise ValueError(f"expected ids from 0 to {vocab - 1:,}, or {UNSCORED} for a target that is not scored")
        return Batch(inputs, targets, bounds)

    def segments(self, first: int, last: int) -> "Batch":
        start, end = self.bounds[first], self.bounds[last]
        weights = None if self.weights is None else self.weights[start:end]
        return Batch(self.inputs[start:end], self.targets[start:end], self.bounds[first : last + 1] - start, weights)

    def split(self, capacity: int) -> Iterator["Batch"]:
        """Cuts between segments, into batches of at most `capacity` tokens. No segment may be longer than that."""
        first = 0
        while first < len(self.bounds) - 1:
            start = self.bounds[first]
            last = max(first + 1, int(np.searchsorted(self.bounds, start + capacity, side="right")) - 1)
            yield self.segments(first, last)
            first = last
