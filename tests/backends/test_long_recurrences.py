"""wkv7 over more tokens than a shader takes in one launch, where rounding also has time to gather."""

import pytest

from tests.graph.cases import Case, f, variable
from tests.graph.cases.sequences import GOING_ON, with_kept_state, wkv7_operands
from tests.graph.jobs import largest_error
from uzaleat.backends.vulkan import tuning
from uzaleat.graph import TOKENS as T

KEPT = Case(with_kept_state(f.wkv7), (*wkv7_operands(T, 2, 19), variable(5, 2, 19, 19)), **GOING_ON)


@pytest.mark.parametrize("case", [Case(f.wkv7, wkv7_operands(T, 2, 5), (11, 3, 23, 10, 12)), KEPT], ids=["new", "kept"])
def test_segments_of_several_laps(backend, case, monkeypatch):
    monkeypatch.setattr(tuning, "WKV_LAP", 10)
    job = case.job()
    assert largest_error(job.run(backend), job.interpret()) < 1e-5


@pytest.mark.full
def test_a_whole_lap_of_the_widest_head(backend):
    """The decay's gradient is a running sum, whose error grows with the root of the length."""
    job = Case(f.wkv7, wkv7_operands(T, 1, 128), (tuning.WKV_LAP + 5,)).job()
    errors = [largest_error([x], [y]) for x, y in zip(job.run(backend), job.interpret(), strict=True)]
    assert errors.pop(2) < 1e-4
    assert max(errors) < 1e-5
