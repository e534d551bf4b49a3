"""Cuts a dialogue that is longer than the context, as a chat does: whole exchanges go, and the head stays.

The head is all that comes before the first user's text, such as the start token, the system message and the tools.
"""

import bisect
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

MAX_ROLE_TOKENS = 8

Stored = NDArray[np.int32]  # as in the token store, where a token that is not scored is negative


def cut_dialogue(stored: Stored, openings: list[int], controls: Stored, context: int) -> list[Stored]:
    """Sequences of at most `context` inputs, with each target in one of them. The users' texts begin at `openings`."""
    targets = np.flatnonzero(stored[1:] >= 0) + 1
    openings = _with_role_lines(stored, openings, controls) or [0]
    head, end, found = openings[0], len(stored), []
    while at := int(np.searchsorted(targets, end)):
        end = int(targets[at - 1]) + 1
        last = max(bisect.bisect_left(openings, end) - 1, 0)
        first = openings[min(bisect.bisect_left(openings, head + end - context - 1), last)]
        # An answer in the head, such as a greeting, is scored only with the first exchange.
        part = stored[:end] if first == head else np.concatenate([_unscored(stored[:head]), stored[first:end]])
        found.append(list(_windows(part, head, context)))
        end = 0 if first == head else first
    return [window for windows in reversed(found) for window in windows]


def cut_alike(prompts: list[Stored], answers: list[Stored], head: int, context: int) -> Iterator[Stored]:
    """Each prompt with its answer, in at most `context` inputs. Answers that are compared must see the same prompt.

    That keeps its head and its end, in half the context or more. An answer loses its end.
    """
    seen = max(context + 1 - max(map(len, answers)), -(-context // 2))
    kept = min(head, seen // 2)
    for prompt, answer in zip(prompts, answers, strict=True):
        lost = max(0, len(prompt) - seen)
        yield np.concatenate([_unscored(prompt[:kept]), _unscored(prompt[kept + lost :]), answer])[: context + 1]


def _with_role_lines(stored: Stored, openings: list[int], controls: Stored) -> list[int]:
    """Moves each back to the last control token, since a text's first token may hold the end of its role line.

    They stay where the first user's turn has more before its text than the others, as Gemma's has the system message.
    """
    after_controls = np.append(0, np.flatnonzero(np.isin(np.maximum(stored, ~stored), controls)) + 1)
    moved: list[int] = after_controls[np.searchsorted(after_controls, openings, side="right") - 1].tolist()
    first, *others = np.subtract(openings, moved).tolist() or [0]
    are_alike = others and first - 1 <= min(others) <= MAX_ROLE_TOKENS
    return (
        moved if are_alike and all((stored[a:b] < 0).all() for a, b in zip(moved, openings, strict=True)) else openings
    )


def _unscored(stored: Stored) -> Stored:
    return np.minimum(stored, ~stored)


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
        yield np.concatenate([_unscored(read), stored[first:done]])
