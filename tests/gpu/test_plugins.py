"""Plugins of each kind on the device, and what `check` makes of them there."""

import re
from collections import Counter
from pathlib import Path

import pytest

import uzaleat
from tests.packs.glslang import SHADER, compile_shader
from uzaleat.backends.vulkan.api import vk

GUIDE = Path(__file__).parents[2] / "docs/plugins.md"


@pytest.fixture
def dispatches(device, monkeypatch):
    """Counts those that reach the device's queue, as the driver sees them."""
    begin, dispatch, submit = vk.vkBeginCommandBuffer, vk.vkCmdDispatch, vk.vkQueueSubmit
    recorded, submitted = Counter(), []

    def beginning(commands, *rest):
        recorded[commands] = 0
        return begin(commands, *rest)

    def dispatching(commands, *rest):
        recorded[commands] += 1
        return dispatch(commands, *rest)

    def submitting(queue, count, work, fence):
        submitted.extend(recorded[work[0].pCommandBuffers[i]] for i in range(work[0].commandBufferCount))
        return submit(queue, count, work, fence)

    monkeypatch.setattr(vk, "vkBeginCommandBuffer", beginning)
    monkeypatch.setattr(vk, "vkCmdDispatch", dispatching)
    monkeypatch.setattr(vk, "vkQueueSubmit", submitting)
    return lambda: sum(submitted)


@pytest.fixture(scope="module")
def adagrad(build, tmp_path_factory):
    """The example's library, with some text of its shader replaced."""

    def adagrad(name, old="", new=""):
        folder = tmp_path_factory.mktemp(name)
        compile_shader(SHADER.read_text().replace(old, new), folder)
        return build(str(SHADER.with_name("adagrad.cpp")), name, flags=[f"-I{folder}"])

    return adagrad


def comparison(target, **options):
    verdict = uzaleat.check(target, **options)
    finding = next(finding for finding in verdict.findings if finding.name == "comparing")
    assert verdict.ok == (finding.ok is not False)
    return finding


@pytest.mark.full
@pytest.mark.parametrize("name", ["glance.gutr", "glance.py", "glance.cpp"])
def test_a_forward_pass_gives_the_cpus_losses(train, trusted, build, dispatches, here, name):
    (here / name).write_text(re.search(rf"(?:#|//) {name}\n(.*?)```", GUIDE.read_text("utf-8"), re.S)[1])
    model = {"model_so": build(str(here / name))} if name.endswith(".cpp") else {"plugin": name}
    expected, result = train(model="cpu.uleat", **model), train(device=trusted, precision="fp32", **model)
    assert (result.loss, result.val_loss) == pytest.approx((expected.loss, expected.val_loss), abs=1e-3)
    assert result.gpu_calls == dispatches() > 0
    assert result.cpu_fallbacks == 0


def test_a_plugins_shader_trains_as_its_ops_do(train, stop, trusted, adagrad, dispatches, heard):
    options = {"model_so": adagrad("RIGHT"), "steps": 4, "batch": 1}
    expected = train(model="cpu.uleat", **options)
    stop(2, **options)
    result = train(device=trusted, precision="fp32", monitor=heard, **options)
    assert result.loss == pytest.approx(expected.loss, abs=1e-3)
    assert result.gpu_calls == dispatches() > 0
    assert "It moves from cpu" in heard.notes and "does not use the GPU" not in heard.warnings


@pytest.mark.full
def test_check_passes_a_right_shader(device, adagrad):
    assert comparison(adagrad("RIGHT"), device=device).ok is True


@pytest.mark.full
def test_check_fails_a_wrong_shader(script, device, adagrad):
    library = adagrad("WRONG", "squares[i] += ", "squares[i] = ")
    done = script("check", library, "--device", device, status=1)
    assert re.search(r"FAILED +comparing .* differs from the CPU in the loss of step", done.stdout)
    assert "failed in comparing" in done.stderr


@pytest.mark.full
def test_check_fails_a_shader_that_asks_for_a_buffer_too_many(device, adagrad):
    finding = comparison(adagrad("GREEDY", "binding = 2", "binding = 3"), device=device)
    assert finding.ok is False and "uses binding 3, and was given 3 buffers" in finding.detail


@pytest.mark.full
def test_check_says_why_it_has_no_gpu(without_vulkan, monkeypatch):
    env, advice = without_vulkan
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    finding = comparison("gpt")
    assert finding.ok is None and advice in finding.detail


def test_check_does_not_blame_the_gpu_for_a_plugin_that_never_repeats_itself(device, here):
    (here / "noisy.py").write_text("""
import random

class Noisy:
    def model_attach(self, host): self.host = host
    def model_init(self): self.zero = self.host.variable([1])
    def model_train_step(self): return float(self.host.read(self.zero + random.uniform(1, 100))[0])
    def model_generate(self): return 0
    def model_save(self): pass
    def model_load(self): pass
""")
    findings = {finding.name: finding for finding in uzaleat.check("noisy.py", device=device).findings}
    assert findings["comparing"].ok is None and "even two runs on the CPU differ" in findings["comparing"].detail
