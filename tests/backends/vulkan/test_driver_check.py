"""The check of a driver: it passes a sound one, finds each kernel that errs, and remembers."""

import math
from dataclasses import replace

import pytest

from tests.backends.vulkan.devices import chosen_device, new_vulkan
from tests.graph.cases import CASES, Case, f, ids, real
from tests.graph.cases.general import packed
from uzaleat.backends.vulkan import driver_check, tuning
from uzaleat.backends.vulkan.api import vk
from uzaleat.backends.vulkan.program import VulkanProgram
from uzaleat.backends.vulkan.trial import Trial
from uzaleat.backends.vulkan.tuning import has_matrices
from uzaleat.errors import UzaleatError
from uzaleat.graph import TOKENS as T
from uzaleat.graph.ops.quantized import quantized_matmul
from uzaleat.graph.plan import Instruction, Pause

# A case that needs each shader.
SHADERS = {
    "map": "a hash of ids",
    "reduce": "sum of a program",
    "map_loop": "elementwise scan of 7",
    "share": "scan of 7 with a matmul",
    "matmul": "matmul of heads",
    "batched_matmul": "products within tokens, 7x19x5",
    "cumsum": "cumsum of (5, 3) along 0",
    "quantize": "rounded matmul 9x131x65",
    "packed_few": "bf16 matmul 5x130x33",
    "packed_matmul": "bf16 matmul 9x131x65",
    "packed_unpack": "int8 matmul 199x132x260",
    "packed_gather": "int8 embedding 37x67",
    "top_k": "top 2 of 6",
    "order_by_expert": "expert_matmul by 19x37",
    "expert_matmul": "expert_matmul by 19x37",
    "scatter_add": "embedding of many",
    "gather": "embedding of many",
    "positions": "positions",
    "rotate": "rope of many",
    "attention": "attention in groups",
    "attention_notes": "attention in groups",
    "attention_grad": "attention in groups",
    "cache_write": "cached attention in a window of 0",
    "cached_attention": "cached attention in a window of 0",
    "shift": "kept shift",
    "causal_conv": "kept causal_conv of 4 taps",
    "causal_conv_taps": "causal_conv of 7 taps",
    "linear_prepare": "linear_attention over 33",
    "linear_sweep": "linear_attention over 33",
    "linear_grad": "linear_attention over 33",
    "wkv7": "kept wkv7 of width 19",
    "wkv7_grad": "wkv7 of a fixed length",
    "dropout": "dropout of width 19",
    "noise": "uniform noise of width 19",
    "cross_entropy": "cross-entropy of 37",
    "cross_entropy_grad": "cross-entropy of 37",
    "adamw": "AdamW of shape (37,)",
    "packed_adamw": "AdamW in 8 bits, with an infinite norm",
}
ILL_CONDITIONED = {
    "a difference of equals": lambda x, i: f.exp(f.log(x)) - x,
    "a fraction of a large number": lambda x, i: x * 1e6 - f.floor(x * 1e6),
    "a quotient at its step": lambda x, i: f.floor(f.to_int(x) * 49 / 49),
    "a vast angle": lambda x, i: f.sin(x * i * 1e7),
    "poles and NaNs": lambda x, i: (f.sqrt(x) > 0.5) + 1 / (x - f.tanh(x)),
}


@pytest.fixture(autouse=True)
def unknown_driver(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def tried(monkeypatch):
    """The instructions, as they were tried."""
    tried = []
    monkeypatch.setattr(driver_check, "Trial", lambda instruction: tried.append(instruction) or Trial(instruction))
    return tried


def load(backend, case):
    plan = case.job().plan(backend.limits)
    backend.load(plan, {name: backend.allocate(view.shape, view.dtype) for name, view in plan.variables.items()})


def test_a_driver_that_runs_no_shader_is_refused_whatever_is_remembered(monkeypatch):
    load(new_vulkan(trusted=False), CASES["tanh"])
    monkeypatch.setattr(vk, "vkCmdDispatch", lambda *_: None)
    with pytest.raises(UzaleatError, match=r"computes wrong numbers.*Update the driver"):
        new_vulkan(trusted=False)


QUICK = ("map", "matmul", "cache_write", "adamw")


@pytest.mark.parametrize("shader", [x if x in QUICK else pytest.param(x, marks=pytest.mark.full) for x in SHADERS])
def test_a_kernel_that_does_nothing_is_found_and_is_not_remembered(monkeypatch, shader):
    monkeypatch.setattr(tuning, "UNPACKED_TOKENS", 199)
    backend, record = new_vulkan(trusted=False), VulkanProgram._record_piece
    with monkeypatch.context() as patch:
        patch.setattr(VulkanProgram, "_record_piece", lambda *x: x[2].dispatch.launch.shader == shader or record(*x))
        for _ in range(2):
            with pytest.raises(UzaleatError, match="computes wrong numbers"):
                load(backend, CASES[SHADERS[shader]])
    load(backend, CASES[SHADERS[shader]])


def test_a_pass_is_remembered_for_that_driver_and_those_pipelines(tried):
    def trials(name, **changes):
        backend = new_vulkan(lambda device: replace(device, **changes), trusted=False)
        tried.clear()
        load(backend, CASES[name])
        return len(tried)

    assert trials("tanh") and not trials("tanh")
    assert trials("sigmoid") and trials("tanh", driver="a newer one")


@pytest.mark.parametrize(
    "name", ["attention with every option in a window of 7", "cached attention of widths 24 and 16 in a ring"]
)
def test_attentions_options_are_tried_on_valid_operands(monkeypatch, name):
    monkeypatch.setattr(driver_check, "ATTEMPTS", 1)
    load(new_vulkan(trusted=False), CASES[name])


def test_a_pause_for_streamed_weights_is_not_tried(tried):
    plan = CASES["tanh"].job().plan((backend := new_vulkan(trusted=False)).limits)
    plan.instructions.insert(0, Instruction(Pause(lambda counts: None), (), plan.instructions[0].outputs))
    tried.clear()
    backend.load(plan, {name: backend.allocate(view.shape, view.dtype) for name, view in plan.variables.items()})
    assert tried and not any(isinstance(one.op, Pause) for one in tried)


@pytest.mark.parametrize("name", ILL_CONDITIONED)
def test_what_rounding_decides_is_not_held_against_the_driver(monkeypatch, name):
    monkeypatch.setattr(driver_check, "ATTEMPTS", 1)
    load(new_vulkan(trusted=False), Case(ILL_CONDITIONED[name], (real(T, 400), ids(T, 1, below=9)), backward=False))


@pytest.mark.parametrize(
    "case",
    [
        Case(lambda x: x @ f.broadcast_to(f.ones([50_257]), [768, 50_257]), (real(T, 768),), backward=False),
        Case(lambda x: quantized_matmul(x, *packed("int8", 40_000, 64), True), (real(T, 64),), backward=False),
        Case(lambda x: f.sum(f.broadcast_to(x, [T, 2**24])), (real(T, 1),), backward=False),
    ],
)
def test_a_large_instruction_is_tried_at_a_small_size(tried, case):
    load(new_vulkan(trusted=False), case)
    assert max(math.prod(view.shape) for one in tried for view in one.views) < 2**19


@pytest.mark.full
@pytest.mark.parametrize("precision", ["fp32", "half"])
def test_every_op_case_passes_at_the_first_attempt(monkeypatch, precision):
    if precision == "half" and not has_matrices(chosen_device()):
        pytest.skip("this device has no cooperative matrices")
    monkeypatch.setattr(driver_check, "ATTEMPTS", 1)
    backend = new_vulkan(precision=precision, trusted=False)
    for case in CASES.values():
        load(backend, case)
