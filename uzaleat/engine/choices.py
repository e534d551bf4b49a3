"""The loss of choosing. A segment is a question; its targets are 1 at the right option's marker, and 0 at others."""

import numpy as np

from uzaleat.batch import MAX_OPTIONS
from uzaleat.engine.feeding import Run
from uzaleat.engine.head import PICKED
from uzaleat.graph import Tensor
from uzaleat.graph.ops.indexing import Gather
from uzaleat.graph.ops.leaves import Input

_MARKERS = Input("markers", (PICKED, MAX_OPTIONS), "int32")()
_ABSENT = Input("absent", (PICKED, MAX_OPTIONS))()
_NEVER = -1e30


def option_logits(scores: Tensor) -> Tensor:
    """[questions, MAX_OPTIONS], from a score for each token."""
    return Gather()(scores, _MARKERS) + _ABSENT


def by_question(run: Run) -> Run:
    """The run, with its questions picked in place of its markers."""
    places, starts = run.feeds["picks"], run.feeds["segments"][:, 0]
    questions = np.searchsorted(starts, places, side="right") - 1
    options = np.arange(len(places)) - np.searchsorted(places, starts)[questions]
    markers, absent = np.zeros((len(starts), MAX_OPTIONS), np.int32), np.full((len(starts), MAX_OPTIONS), _NEVER)
    markers[questions, options], absent[questions, options] = places, 0
    feeds = {"markers": markers, "absent": absent, "targets": options[run.feeds["targets"] == 1]}
    return Run(run.feeds | feeds, run.counts | {PICKED: len(starts)})
