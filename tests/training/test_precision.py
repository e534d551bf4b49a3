"""The choice of a precision on the CPU. Few test machines have bf16, so the CPU pretends."""

import pytest

import uzaleat
from tests.backends.pretender import Pretender
from uzaleat import compute
from uzaleat.backends import cpu
from uzaleat.backends.cpu.library import instruction_sets
from uzaleat.errors import UzaleatError


@pytest.fixture
def gain(monkeypatch):
    """Calling it gives the CPU a bf16 instruction that is so many times faster."""
    monkeypatch.delenv("UZALEAT_ISA", raising=False)
    for module in (cpu, compute):
        monkeypatch.setattr(module, "has_bf16", lambda: True)
    monkeypatch.setattr(cpu, "CpuBackend", Pretender)
    monkeypatch.setattr(compute, "CpuBackend", Pretender)

    def gain(factor):
        monkeypatch.setattr(Pretender, "peak_flops", lambda self, rounds: factor if self.precision == "half" else 1)

    return gain


@pytest.mark.parametrize(("factor", "chosen"), [(2.0, "half"), (1.1, "fp32")])
def test_auto_takes_half_only_where_it_pays(train, gain, factor, chosen):
    gain(factor)
    result = train()
    assert result.device == f"pretender ({chosen})"
    assert result.command.endswith("--precision half") == (chosen == "half")


def test_a_few_disturbed_timings_do_not_change_the_choice(gain, monkeypatch):
    timings = iter([0.5, 0.5, 2.0, 2.0, 0.5, 2.0, 2.0])
    monkeypatch.setattr(Pretender, "peak_flops", lambda self, rounds: next(timings) if self.precision == "half" else 1)
    assert cpu.fastest_precision() == "half"


def test_the_command_that_repeats_a_run_keeps_it_from_half(train, gain):
    gain(2.0)
    assert train(precision="fp32").command.endswith("--precision fp32")


@pytest.mark.parametrize(("first", "later", "kept"), [(2.0, 1.0, "half"), (1.0, 2.0, "fp32")])
def test_auto_is_chosen_once_for_a_run(train, stop, gain, first, later, kept):
    gain(first)
    stop(2)
    gain(later)
    assert train().device == f"pretender ({kept})"
    assert train().device != f"pretender ({kept})"


def test_a_run_in_half_goes_on_in_fp32_where_it_must(train, stop, gain, heard, monkeypatch):
    gain(2.0)
    stop(2)
    monkeypatch.setattr(compute, "has_bf16", lambda: False)
    assert train(monitor=heard).steps == 5
    assert "It moves from pretender (half) to pretender (fp32)" in heard.notes


def test_a_forced_instruction_set_keeps_to_fp32(train, gain, monkeypatch):
    gain(2.0)
    monkeypatch.setenv("UZALEAT_ISA", instruction_sets()[-1])
    assert train().device == "pretender (fp32)"


def test_a_loaded_model_takes_half_only_when_asked(trained, gain):
    gain(2.0)
    assert [uzaleat.load(trained, precision=p)._runtime.backend.precision for p in ("auto", "half")] == ["fp32", "half"]


@pytest.mark.skipif("baseline" not in instruction_sets(), reason="every build may have bf16 here")
def test_half_is_refused_without_the_instruction(train, monkeypatch):
    monkeypatch.setenv("UZALEAT_ISA", "baseline")
    with pytest.raises(UzaleatError, match="--precision half needs a GPU, or bf16 instructions"):
        train(precision="half")
