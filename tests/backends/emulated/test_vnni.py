"""The rounded product on x86, with and without VNNI, whichever this CPU has. A function stands in for vpdpbusd."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest

from tests.backends import test_packed
from tests.backends.test_compilers import ROOT, require
from tests.graph.cases import CASES
from tests.graph.jobs import largest_error
from uzaleat.backends import cpu
from uzaleat.backends.cpu.library import ffi, instruction_sets

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("vnni")]

KERNELS = ROOT / "uzaleat/backends/cpu/kernels"
FLAGS = {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mfma", "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw"]}

INSTRUCTION = r"(?:\{vex\} )?vpdpbusd (?P<second>%\w+), (?P<first>%\w+), (?P<sums>%\w+)"
EMULATION = (  # its operands go below the 128 bytes under the stack that a function may use
    r"lea -320(%rsp), %rsp; vmovups \g<sums>, (%rsp); vmovups \g<first>, 64(%rsp); vmovups \g<second>, 128(%rsp); "
    r"push %rdi; lea 8(%rsp), %rdi; call emulate; pop %rdi; vmovups (%rsp), \g<sums>; lea 320(%rsp), %rsp"
)


def gcc(*arguments):
    return subprocess.check_output(["gcc", "-fPIC", "-ffp-contract=fast", *arguments], text=True)


@pytest.fixture(scope="module", params=FLAGS)
def build(request, tmp_path_factory):
    """An instruction set, and its library."""
    name, folder = request.param, tmp_path_factory.mktemp("vnni")
    require("gcc")
    if name not in instruction_sets():
        pytest.skip(f"this CPU has no {name}")
    asking = "-D__builtin_cpu_supports(x)=({ extern int has_vnni; has_vnni; })"
    code = gcc("-O3", "-S", "-o-", *FLAGS[name], asking, KERNELS / "rounded.c")
    (folder / "rounded.s").write_text(re.sub(INSTRUCTION, EMULATION, code))
    gcc("-O2", "-c", "-mgeneral-regs-only", "-o", folder / "vnni.o", Path(__file__).with_name("vnni.c"))
    sources = [folder / "rounded.s", folder / "vnni.o", *(x for x in KERNELS.glob("*.c") if x.name != "rounded.c")]
    gcc("-shared", "-Wl,-Bsymbolic", *FLAGS[name], "-o", folder / "kernels.so", *sources, "-lm")
    return name, str(folder / "kernels.so")


@pytest.fixture(params=[True, False], ids=["with", "without"])
def backend(request, build, monkeypatch):
    name, library = build
    has_vnni, was_emulated = (
        ctypes.c_int.in_dll(ctypes.CDLL(library), symbol) for symbol in ("has_vnni", "was_emulated")
    )
    has_vnni.value, was_emulated.value = request.param, False
    monkeypatch.setattr(cpu, "load_kernels", lambda name: ffi.dlopen(library))
    yield cpu.CpuBackend(1, name)
    assert was_emulated.value == request.param


def test_op_cases(backend):
    jobs = ((name, case.job()) for name, case in CASES.items() if name.startswith("rounded"))
    assert [name for name, job in jobs if not largest_error(job.run(backend), job.interpret()) < 1e-5] == []


test_alone = test_packed.test_a_rounded_token_gives_the_same_bits_among_any_others
test_largest_codes = test_packed.test_the_largest_codes_sum_exactly
