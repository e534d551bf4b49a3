"""The choice of a precision on the CPU. Few test machines have bf16, so the CPU pretends."""

from dataclasses import replace
from pathlib import Path

import pytest

import uzaleat
from tests.backends.pretender import Pretender
from tests.training.test_frozen_base import weights_in
from uzaleat import compute
from uzaleat.backends import cpu
from uzaleat.backends.cpu.library import instruction_sets
from uzaleat.errors import UzaleatError
from uzaleat.training.plan import memory

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def gain(monkeypatch):
    """Calling it gives the CPU a bf16 instruction that is so many times faster."""
    monkeypatch.delenv("UZALEAT_ISA", raising=False)
    for module in (cpu, compute):
        monkeypatch.setattr(module, "has_bf16", lambda: True)
    monkeypatch.setattr(cpu, "CpuBackend", Pretender)
    monkeypatch.setattr(compute, "CpuBackend", Pretender)

    def gain(factor, int8=1):
        speeds = {"fp32": 1, "half": factor, "int8": int8}
        monkeypatch.setattr(Pretender, "peak_flops", lambda self, rounds: speeds[self.precision])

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


def tune(base, **options):
    data, fixtures = FIXTURES / "format-1/private/homes.jsonl", {"int8": "format-4/int8", "bf16": "format-5/bf16"}
    usual = {"lora": 2, "steps": 3, "sample_every": 0, "threads": 1, "replay": 0}
    return uzaleat.train(data, from_=FIXTURES / f"{fixtures[base]}.uleat", **usual | options)


@pytest.mark.parametrize(
    ("base", "speed", "asked", "chosen"),
    [
        ("int8", 4, "auto", "int8"),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [("int8", 2.5, "auto", "half"), ("bf16", 4, "auto", "half"), ("int8", 4, "fp32", "fp32")]
        ),
    ],
)
def test_auto_takes_int8_where_the_base_is_quantized_and_it_pays(here, gain, base, speed, asked, chosen):
    gain(2.0, speed)
    result = tune(base, precision=asked)
    assert result.device == f"pretender ({chosen})" and result.command.endswith(f"--precision {chosen}")


@pytest.mark.full
def test_so_where_the_memory_has_it_round_the_base(here, gain, monkeypatch, heard):
    gain(2.0, 4)
    monkeypatch.setattr(memory, "first_fitting", lambda first, *_: replace(first, frozen_bits=8))
    assert tune("bf16", monitor=heard).device == "pretender (int8)"
    assert heard.notes.count("To stay within") == 1 and "frozen weights in 8 bits" in heard.notes


@pytest.mark.full
@pytest.mark.parametrize("base", ["int8", "bf16"])
def test_a_run_in_int8_follows_fp32_and_resumes_to_the_bit(here, stopper, base):
    exact, whole = (tune(base, steps=12, precision=kind, model=f"{kind}.uleat") for kind in ("fp32", "int8"))
    assert whole.loss != exact.loss and whole.loss == pytest.approx(exact.loss, 1 / 127)
    with pytest.raises(KeyboardInterrupt):
        tune(base, steps=12, precision="int8", monitor=stopper(5))
    resumed = tune(base, steps=12, threads=2)
    assert resumed.device.endswith("int8)") and weights_in("model.uleat") == weights_in("int8.uleat")


def test_int8_is_refused_where_it_would_do_nothing(train, trained, other_notes):
    with pytest.raises(UzaleatError, match="int8 needs --lora, and a base in 16 bits or fewer"):
        uzaleat.train(other_notes, from_=trained, lora=2, steps=1, precision="int8")
    with pytest.raises(UzaleatError, match="int8 is for training"):
        uzaleat.load(trained, precision="int8").evaluate(other_notes)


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
