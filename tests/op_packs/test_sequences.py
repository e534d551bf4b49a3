"""A sequence op from a pack gives what the same recurrence does as linear attention, in training and in decoding."""

from functools import partial

import numpy as np
import pytest

from tests.graph.cases import Case, f, real
from tests.graph.cases.sequences import between
from tests.graph.jobs import largest_error
from uzaleat import ops
from uzaleat.engine import Continuation, Engine
from uzaleat.engine.trace import Trace
from uzaleat.graph import TOKENS as T
from uzaleat.graph import ForwardResult, GraphError

FORMS = ["fade_in_numpy", "fade_in_c", "fade_in_both"]
VOCAB = 11


def built_in(gain, x, keep):
    unit = f.ones([x.shape[0], 1, 1])
    return f.linear_attention(unit, unit, (gain * x)[..., None], f.log(keep))[..., 0]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tokens", [T, 9])
def test_results_and_gradients(backend, form, tokens):
    operands = real(7), real(tokens, 7), between(0.2, 1, tokens, 7)
    ours, expected = (Case(function, operands, (5, 1, 150)).job() for function in (getattr(ops, form), built_in))
    before = backend.cpu_fallbacks
    assert largest_error(ours.run(backend), expected.interpret()) < 1e-5
    assert (backend.cpu_fallbacks > before) == (backend.name.startswith("vulkan") and form != "fade_in_both")


def forward(fade, tokens):
    x = ops.embedding(ops.param("embed", [VOCAB, 2 * VOCAB], std=1), tokens)
    return ForwardResult(fade(ops.param("gain", [VOCAB], std=1), x[:, :VOCAB], x[:, VOCAB:].sigmoid()))


@pytest.mark.parametrize("form", FORMS)
def test_decoding_keeps_a_state_for_each_slot_past_the_context(backend, form):
    texts = np.random.default_rng(0).integers(VOCAB, size=(3, 20), dtype=np.int32)
    pieces = [[(1, 0, 0, 3), (0, 1, 0, 1)], [(0, 1, 1, 2)], [(0, 1, 2, 20), (1, 0, 3, 4)], [(0, 2, 0, 2)]]

    def decoded(fade):
        engine = Engine(partial(forward, fade), VOCAB, 8, backend)
        engine.initialize()
        decoder = engine.decoder_with(slots=2)
        runs = (
            [Continuation(slot, start, texts[text, start:stop]) for slot, text, start, stop in run] for run in pieces
        )
        return [decoder.logits(run) for run in runs]

    assert largest_error(decoded(getattr(ops, form)), decoded(built_in)) < 1e-5


@pytest.mark.parametrize(
    ("fade", "message"),
    [
        (lambda *xs: ops.fade_in_numpy(*xs, reverse=True), "this fade_in_numpy looks ahead"),
        (lambda gain, x, keep: ops.shift(x, -1), "this shift looks ahead"),
        (lambda gain, x, keep: ops.fade_in_numpy(gain[None], x[:, None], keep[:, None]), r"shape \[tokens, width\]"),
        (lambda gain, x, keep: ops.scan(lambda h, y: [h, ops.fade_in_numpy(gain, y[None], y[None])[0]], 0, x), "scan"),
    ],
)
def test_misuse_is_refused(fade, message):
    with pytest.raises(GraphError, match=message):
        Trace(partial(forward, fade), VOCAB)
