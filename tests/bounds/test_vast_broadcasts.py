"""A broadcast can have more elements than a shader's 32-bit indices can count, and yet take no memory."""

import pytest

from tests.backends.vulkan.devices import chosen_device, open_vulkan
from tests.graph.cases import Case, f, real
from tests.graph.jobs import largest_error
from uzaleat.backends.vulkan import windows
from uzaleat.backends.vulkan.kernels import KERNELS
from uzaleat.backends.vulkan.launch import Length, Setting
from uzaleat.graph import TOKENS
from uzaleat.graph.plan import Limits


def summed(width, axis):
    return Case(lambda x: f.sum(f.broadcast_to(x, [TOKENS, width]), axis), (real(TOKENS, 1),), backward=False).job()


@pytest.mark.parametrize("axis", [None, 1])
def test_no_launch_counts_near_31_bits(axis):
    (instruction,) = summed(2**31 - 1, axis).plan(Limits()).instructions
    launches = KERNELS[type(instruction.op)](instruction.op, instruction, Setting(chosen_device(), False, 0))
    lengths = [[x.most for x in launch.arguments if isinstance(x, Length)] for launch in launches]
    assert 2**28 < max(outer * reduced for outer, reduced in lengths) < 2**30


@pytest.mark.full
@pytest.mark.parametrize("axis", [None, 1])
def test_the_parts_add_up(monkeypatch, axis):
    monkeypatch.setattr(windows, "MAX_ELEMENTS", 100)
    job = summed(41, axis)
    assert largest_error(job.run(open_vulkan()), job.interpret()) < 1e-5
