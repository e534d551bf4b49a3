"""The kernels that use VNNI and bf16 on x86, whether or not this CPU has them. Functions stand in for the two."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest

from tests.backends import test_bf16, test_formats, test_int8, test_packed
from tests.backends.test_compilers import ROOT, require
from tests.graph.cases import CASES
from tests.graph.jobs import largest_error
from uzaleat.backends import cpu
from uzaleat.backends.cpu.library import ffi, instruction_sets

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("extensions")]

KERNELS = ROOT / "uzaleat/backends/cpu/kernels"
FLAGS = {
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "avx512": ["-mfma", "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw"],
}
LANES = {"avx2": 8, "avx512": 16}
OPTIMISED = ("int8.c", "peak.c", "rounded.c", "tile.c")  # those that hold the instructions

INSTRUCTION = r"(?:\{vex\} )?(?P<name>vpdpbusd|vdpbf16ps) (?P<second>%\w+), (?P<first>%\w+), (?P<sums>%\w+)"
EMULATION = (  # its operands go below the 128 bytes under the stack that a function may use
    r"lea -320(%rsp), %rsp; vmovups \g<sums>, (%rsp); vmovups \g<first>, 64(%rsp); vmovups \g<second>, 128(%rsp); "
    r"push %rdi; lea 8(%rsp), %rdi; call \g<name>; pop %rdi; vmovups (%rsp), \g<sums>; lea 320(%rsp), %rsp"
)


def gcc(*arguments):
    return subprocess.check_output(["gcc", "-fPIC", "-ffp-contract=fast", *arguments], text=True)


@pytest.fixture(scope="module", params=FLAGS)
def build(request, tmp_path_factory):
    """An instruction set, and its library."""
    name, folder = request.param, tmp_path_factory.mktemp("extensions")
    require("gcc")
    if name not in instruction_sets():
        pytest.skip(f"this CPU has no {name}")
    flags = [*FLAGS[name], "-D__builtin_cpu_supports(x)=({ extern int has_extension; has_extension; })"]
    for source in OPTIMISED:
        code = gcc("-O3", "-S", "-o-", *flags, KERNELS / source)
        (folder / source).with_suffix(".s").write_text(re.sub(INSTRUCTION, EMULATION, code))
    stand_ins = Path(__file__).with_name("instructions.c")
    gcc("-O2", "-c", "-mgeneral-regs-only", f"-DLANES={LANES[name]}", "-o", folder / "instructions.o", stand_ins)
    sources = [*folder.iterdir(), *(x for x in KERNELS.glob("*.c") if x.name not in OPTIMISED)]
    gcc("-shared", "-Wl,-Bsymbolic", *flags, "-o", folder / "kernels.so", *sources, "-lm")
    return name, str(folder / "kernels.so")


def emulating(build, monkeypatch, has_them, precision):
    name, library = build
    has_extension, was_emulated = (
        ctypes.c_int.in_dll(ctypes.CDLL(library), symbol) for symbol in ("has_extension", "was_emulated")
    )
    has_extension.value, was_emulated.value = has_them, False
    monkeypatch.setattr(cpu, "load_kernels", lambda wanted: ffi.dlopen(library))
    yield cpu.CpuBackend(1, name, precision)
    assert was_emulated.value == has_them


@pytest.fixture(params=[True, False], ids=["with", "without"])
def backend(request, build, monkeypatch):
    yield from emulating(build, monkeypatch, request.param, "fp32")


@pytest.fixture
def half(build, monkeypatch):
    yield from emulating(build, monkeypatch, True, "half")


@pytest.fixture(params=[True, False], ids=["with", "without"])
def int8(request, build, monkeypatch):
    yield from emulating(build, monkeypatch, request.param, "int8")


def test_op_cases(backend):
    jobs = ((name, case.job()) for name, case in CASES.items() if name.startswith("rounded"))
    assert [name for name, job in jobs if not largest_error(job.run(backend), job.interpret()) < 1e-5] == []


test_alone = test_packed.test_a_rounded_token_gives_the_same_bits_among_any_others
test_largest_codes = test_packed.test_the_largest_codes_sum_exactly
test_formats_in_any_tile = test_formats.test_a_rounded_product_is_right_and_the_same_in_any_tile
test_largest_codes_of_formats = test_formats.test_no_sum_of_the_largest_codes_saturates
test_exact_in_bf16 = test_bf16.test_products_of_what_bf16_holds_are_as_exact_as_in_fp32
test_rounding_to_bf16 = test_bf16.test_every_operand_is_rounded_to_the_nearest
test_threads_in_bf16 = test_bf16.test_threads_do_not_change_the_bits
test_training_in_bf16 = test_bf16.test_training_follows_fp32
test_formats_in_int8 = test_int8.test_each_format_is_rounded_to_the_nearest
test_shapes_in_int8 = test_int8.test_so_is_any_shape
test_largest_codes_in_int8 = test_int8.test_no_sum_of_the_largest_codes_saturates
