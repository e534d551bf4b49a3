"""An op from a pack gives, on every backend, the results and gradients of the same maths done another way."""

from dataclasses import replace
from functools import partial

import pytest

from tests.backends.vulkan.devices import open_vulkan
from tests.graph.cases import Case, f, ids, real
from tests.graph.jobs import largest_error
from uzaleat import ops
from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.reference import ReferenceBackend
from uzaleat.graph import TOKENS as T

FORMS = ["mix_in_numpy", "mix_in_c", "mix_in_both"]
ON_THE_HOST = [ReferenceBackend, CpuBackend]
W = real(5, 3, scale=0.4)


def composed(x, w, scale, gain, offset=0):
    return gain * f.tanh(x * 1.0 @ w) * scale + offset


def plain(mix, x, w, scale):
    return mix(x, w, scale, 1.5, offset=-2)


def strided(mix, x, w):
    return f.concat([x, mix(x[:, 1:6], f.transpose(w), x[:, :1], gain=0.5)])


def recurrent(mix, x, w):
    def step(state, item):
        return [mix(state + item, w, item[:1], 0.9), mix(item, w, state[:1], 2.0)]

    return f.scan(step, f.ones([3]), x)


# Each is a function of the op and the operands, the operands, and the segments.
USES = {
    "rows of tokens": (plain, [real(T, 5), W, real(T, 1)], (5, 1, 7)),
    "a scan": (recurrent, [real(6, 3), real(3, 3, scale=0.4)], (1,)),
    "heads, and a scale that is broadcast": (plain, [real(T, 4, 5), W, real(4, 1)], (5, 2)),
    "one row with no tokens": (plain, [real(5), W, real(1)], (1,)),
    "strided operands": (strided, [real(T, 7), real(3, 5, scale=0.4)], (6,)),
    "whole numbers": (plain, [ids(T, 5, below=3), W, real(T, 1)], (4,)),
    "rows for many threads": (plain, [real(T, 5), W, real(T, 1)], (3001,)),
}


def job_of(use, mix):
    function, operands, segments = USES[use]
    return Case(partial(function, mix), tuple(operands), segments).job()


def assert_agrees(use, form, backend):
    results = job_of(use, getattr(ops, form)).run(backend)
    assert largest_error(results, job_of(use, composed).interpret()) < 1e-5


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", ON_THE_HOST)
def test_on_the_cpu(kind, use, form):
    assert_agrees(use, form, kind())


@pytest.mark.full
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("use", USES)
def test_on_vulkan(use, form):
    assert_agrees(use, form, open_vulkan())


@pytest.mark.parametrize("form", FORMS)
def test_a_few_rows_at_a_time(backend, form):
    """As the last layer runs, in training. Only an op with no shader falls back, and only on a GPU."""
    case = Case(partial(plain, getattr(ops, form)), (real(T, 5), W, real(T, 1)), (7,), backward=False)
    expected = replace(case, function=partial(plain, composed)).job().interpret()
    before = backend.cpu_fallbacks
    assert largest_error(case.job().run(backend, (T, 4)), expected) < 1e-5
    assert (backend.cpu_fallbacks > before) == (backend.name.startswith("vulkan") and form != "mix_in_both")


def test_a_shader_takes_a_large_tensor_in_windows():
    case = Case(partial(plain, ops.mix_in_both), (real(T, 5), W, real(T, 1)), (201,), backward=False)
    expected = replace(case, function=partial(plain, composed)).job().interpret()
    gpu = open_vulkan(lambda device: replace(device, binding_bytes=1200))
    assert largest_error(case.job().run(gpu), expected) < 1e-5


def test_any_number_of_threads_gives_the_same_bits():
    job = job_of("rows for many threads", ops.mix_in_c)
    alone, shared = ([result.tobytes() for result in job.run(CpuBackend(threads))] for threads in (1, 3))
    assert alone == shared
