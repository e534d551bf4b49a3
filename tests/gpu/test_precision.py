"""What a run remembers of its precision. Few test machines have fp16 matrices, so the device pretends."""

from pathlib import Path

import pytest

from tests.backends.vulkan.devices import chosen_device
from uzaleat.backends import vulkan
from uzaleat.engine.scoring import Accumulator
from uzaleat.modelfile import Checkpoint


class Pretender(vulkan.VulkanBackend):
    """Claims whichever precision it is asked for, and computes in fp32."""

    faster = "half"

    def __init__(self, index, precision, **options):
        super().__init__(index, "fp32", trusted=True)
        self.precision = self.faster if precision == "auto" else precision
        self.name = f"pretender ({self.precision})"

    def load(self, *arguments):
        claimed, self.precision = self.precision, "fp32"
        program = super().load(*arguments)
        self.precision = claimed
        return program

    def extra_bytes(self, plan):
        return 0


@pytest.fixture
def pretender(trusted, monkeypatch):
    monkeypatch.setattr(vulkan, "VulkanBackend", Pretender)
    return trusted


@pytest.fixture
def lacking(trusted, monkeypatch):
    """Calling it takes half away from the device."""
    real = vulkan.VulkanBackend

    def at_floor(*arguments, **options):
        return real(*arguments, **options, restrict=vulkan.DeviceInfo.at_floor)

    return lambda: monkeypatch.setattr(vulkan, "VulkanBackend", at_floor)


def stored():
    run = Checkpoint(Path("model.uleat")).facts["runs"][-1]
    return run["recipe"]["precision"], run["updates"], run["loss_scale"]


@pytest.mark.parametrize(("first", "later"), [("half", "fp32"), ("fp32", "half")])
@pytest.mark.full
def test_auto_is_chosen_once_for_a_run(train, stop, pretender, monkeypatch, first, later):
    monkeypatch.setattr(Pretender, "faster", first)
    stop(1, steps=2, device=pretender)
    monkeypatch.setattr(Pretender, "faster", later)
    assert train(steps=2, device=pretender).command.endswith(f"--precision {first}")
    assert train(steps=1, device=pretender).command.endswith(f"--precision {later}")


def test_the_loss_scale_and_the_skipped_steps_are_resumed(train, stop, pretender, monkeypatch):
    accumulate = Accumulator.accumulate

    def overflowing(self, batch, seed, step, loss_scale, whole):  # in every step, even in fp32
        return accumulate(self, batch, seed, step, loss_scale * 2.0**84, whole)

    monkeypatch.setattr(Accumulator, "accumulate", overflowing)
    stop(2, device=pretender)
    assert stored() == ("half", 0, 2.0**14)
    assert train(device=pretender).steps == 5
    assert stored() == ("half", 0, 2.0**11)


def test_a_run_in_half_goes_on_in_fp32_where_it_must(train, stop, lacking, pretender, heard):
    stop(2, device=pretender)
    lacking()
    train(device=pretender, monitor=heard)
    assert "It moves from pretender (half) to vulkan" in heard.notes
    assert stored()[:2] == ("fp32", 5)


def test_half_is_refused_by_a_device_that_lacks_it(failure, lacking, notes):
    lacking()
    message = failure("train", "--data", notes, "--device", chosen_device().index, "--precision=half")
    assert "--precision half needs fp16" in message and "use --precision fp32" in message
