"""Cuts a dialogue that is longer than the context, as a chat does: whole exchanges go, and the head stays.

The head is all that comes before the first user's text, such as the start token, the system message and the tools.
"""

import bisect
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Stored = NDArray[np.int32]  # as in the token store, where a token that is not scored is negative


def cut_dialogue(stored: Stored, openings: list[int], context: int) -> list[Stored]:
    """Sequences of at most `context` inputs, with each target in one of them. The users' texts begin at `openings`."""
    targets = np.flatnonzero(stored[1:] >= 0) + 1
    if not openings or targets[0] < openings[0]:  # it has no head, or an answer in it
        openings = [0, *openings]
    head, end, found = openings[0], len(stored), []
    while at := int(np.searchsorted(targets, end)):
        end = int(targets[at - 1]) + 1
        last = bisect.bisect_left(openings, end) - 1
        first = openings[min(bisect.bisect_left(openings, head + end - context - 1), last)]
        found.append(list(_windows(np.concatenate([stored[:head], stored[first:end]]), head, context)))
        end = first
    return [window for windows in reversed(found) for window in windows]


def _windows(stored: Stored, head: int, context: int) -> Iterator[Stored]:
    """Of one exchange. As in generation, an answer sees all its prompt if that fits, else half the context or more.

    Of that, the head takes up to half.
    """
    targets = np.flatnonzero(stored[1:] >= 0) + 1
    ends = [*(targets[:-1][np.diff(targets) > 1] + 1).tolist(), len(stored)]  # of the answers
    done = 0
    while done < len(stored):
        first = int(targets[np.searchsorted(targets, done)])
        end = ends[bisect.bisect(ends, first)]
        seen = first if first <= context else max(context + 1 - (end - first), -(-context // 2))
        limit, kept = first + context + 1 - seen, min(head, seen // 2)
        done = ends[bisect.bisect(ends, limit) - 1] if end <= limit else limit
        read = np.concatenate([stored[:kept], stored[first - seen + kept : first]])
        yield np.concatenate([np.minimum(read, ~read), stored[first:done]])
