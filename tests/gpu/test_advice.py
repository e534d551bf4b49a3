"""The warnings for a GPU that does a run no good."""

import pytest

from uzaleat.training.callbacks import progress


@pytest.mark.full
@pytest.mark.parametrize(("cpu_seconds", "warnings"), [(1e-9, 1), (1e9, 0)], ids=["slower", "faster"])
def test_a_gpu_is_compared_with_the_cpu_once(train, trusted, heard, monkeypatch, cpu_seconds, warnings):
    monkeypatch.setattr(progress, "step_seconds", lambda *_: cpu_seconds)
    steps = progress.GPU_TRIAL_STEPS + 2
    assert train(device=trusted, steps=steps, monitor=heard).steps == steps
    assert heard.warnings.count("the same command without --gpu") == warnings


def test_a_plugin_that_computes_for_itself(train, trusted, build, heard):
    result = train(device=trusted, model_so=build("simplest.cpp"), monitor=heard)
    assert heard.warnings.count("does not use the GPU") == 1
    assert (result.steps, result.gpu_calls) == (5, 0)


def test_a_plugin_that_reports_gpu_work_of_its_own(train, trusted, build, heard):
    result = train(device=trusted, model_so=build("bigram.cpp"), batch=1, monitor=heard)
    assert "does not use the GPU" not in heard.warnings
    assert result.gpu_calls == 2 * result.steps
