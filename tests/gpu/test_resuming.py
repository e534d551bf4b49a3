"""Stopping on the device, and moving a run to it and back."""

import signal

import pytest

import uzaleat
from uzaleat.backends.vulkan.api import vk


def test_a_stopped_run_ends_on_the_same_bits(train, stop, trusted, weight_bits, heard):
    straight = train(device=trusted, model="straight.uleat")
    stop(2, device=trusted)
    assert train(device=trusted, monitor=heard).loss == straight.loss
    assert weight_bits() == weight_bits("straight.uleat")
    assert "It moves" not in heard.notes


def test_a_run_moves_to_the_device_and_back(train, stop, trusted, runs, heard):
    straight = train(steps=9, model="straight.uleat")
    stop(3, steps=9)
    stop(6, steps=9, device=trusted, precision="fp32")
    assert runs()[0]["command"].endswith(f"--device {trusted} --precision fp32")
    moved = train(steps=9, monitor=heard)
    assert "It moves from vulkan" in heard.notes
    assert (moved.loss, moved.val_loss) == pytest.approx((straight.loss, straight.val_loss), abs=1e-3)
    assert (moved.command, moved.device) == (straight.command, straight.device)


def test_ctrl_c_is_acknowledged_while_the_device_is_busy(train, stop, trusted, runs, heard, monkeypatch):
    wait, heard_while_busy = vk.vkWaitForFences, []

    def busy_in_the_second_step(*arguments):
        if not heard.steps or heard_while_busy:
            return wait(*arguments)
        signal.raise_signal(signal.SIGINT)
        heard_while_busy.append(heard.notes)
        return vk.VK_TIMEOUT

    monkeypatch.setattr(vk, "vkWaitForFences", busy_in_the_second_step)
    with pytest.raises(KeyboardInterrupt):
        train(device=trusted, steps=100, monitor=heard)
    assert "Saving at the end of this step" in heard_while_busy[0]
    assert runs()[0]["step"] == 2
    assert uzaleat.load().generate("The", max_tokens=2).token_ids
