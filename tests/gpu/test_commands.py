"""Each command that runs a model, on the device, beside the CPU."""

import json

import pytest

import uzaleat
from tests.backends.vulkan.devices import chosen_device


@pytest.fixture
def on_device(device):
    return [f"--device={device}", "--precision=fp32"]


def test_train(script, train, on_device, notes, tiny_flags):
    result = json.loads(script("train", "--data", notes, *tiny_flags, "--steps=5", "--json", *on_device).stdout)
    expected = train(model="cpu.uleat")
    assert (result["loss"], result["val_loss"]) == pytest.approx((expected.loss, expected.val_loss), abs=1e-3)
    assert chosen_device().name in result["device"]
    assert result["gpu_calls"] > 0 and result["cpu_fallbacks"] == 0


def test_eval(script, trained, on_device, other_notes):
    result = json.loads(script("eval", "--model", trained, "--data", other_notes, "--json", *on_device).stdout)
    expected = uzaleat.load(trained).evaluate(other_notes)
    assert (result["loss"], result["tokens"]) == pytest.approx((expected.loss, expected.tokens), abs=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("command", [["generate", "--prompt=The"], ["chat"]], ids=lambda command: command[0])
def test_writing_past_the_context(script, trained, on_device, command):
    flags = [*command, "--model", trained, "--max-tokens=40", "--seed=1"]
    expected = script(*flags, typed="The\n").stdout
    assert expected.strip()
    assert script(*flags, *on_device, typed="The\n").stdout == expected


def test_bench(script, on_device, tiny_flags):
    result = json.loads(script("bench", *tiny_flags, "--seconds=0.01", "--json", *on_device).stdout)
    assert chosen_device().name in result["device"] and result["steps"] >= 3


@pytest.mark.parametrize("command", ["eval --data=notes.txt", "generate --prompt=The", "chat"])
def test_a_command_that_loads_a_model_heeds_the_device(failure, device, trained, here, command):
    (here / "notes.txt").write_text("Some words to score.")
    assert "there is no Vulkan device 99" in failure(*command.split(), "--model", trained, "--device=99")


@pytest.mark.full
def test_frozen_weights_are_streamed_to_a_gpu_that_is_too_small(train, trusted, heard, notes):
    train(model="fp32.uleat", arch="llama", hidden=256, layers=12, steps=1)
    uzaleat.import_model("fp32.uleat", model="base.uleat", quantize="q8_0")  # 10 MiB
    tuning = {"from_": "base.uleat", "lora": 1, "steps": 2, "batch": 1, "sample_every": 0, "device": trusted}
    whole = uzaleat.train(notes, model="whole.uleat", monitor=heard, **tuning)
    assert "streams" not in heard.notes
    assert uzaleat.forecast(notes, gpu_memory="8M", **tuning).gpu_mb < 8
    held = uzaleat.train(notes, gpu_memory="8M", monitor=heard, **tuning)
    assert "streams" in heard.notes and held.cpu_fallbacks == 0
    assert (held.loss, held.val_loss) == pytest.approx((whole.loss, whole.val_loss), abs=1e-5)
    with pytest.raises(uzaleat.UzaleatError, match="add --gpu"):
        train(gpu_memory="8M")
