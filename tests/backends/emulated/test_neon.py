"""The op cases on the NEON kernels, under qemu. Structs lie alike on both machines, so the plans are made here."""

import ctypes
import mmap
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.backends import test_bf16, test_formats, test_int8, test_packed
from tests.backends.test_compilers import ROOT, build_for_arm, require
from tests.graph.cases import CASES
from tests.graph.jobs import largest_error
from uzaleat.backends import host_memory
from uzaleat.backends.cpu import CpuBackend, program
from uzaleat.backends.cpu.library import ffi

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("neon")]

ADDRESS, SIZE = 2**37, 2**30
WITH_DOT, WITHOUT_DOT, WITH_BF16 = "cortex-a76", "cortex-a53", "max"
ELF_MACHINE = slice(18, 20)
AARCH64 = (183).to_bytes(2, "little")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_for_arm(tmp_path_factory.mktemp("arm"))


def test_neon_cross_compiles(library):
    assert library.name == "libkernels_neon.so"
    assert library.read_bytes()[ELF_MACHINE] == AARCH64


@pytest.fixture(scope="module")
def runner(library, tmp_path_factory):
    require("qemu-aarch64")
    folder, headers = tmp_path_factory.mktemp("neon"), ROOT / "uzaleat/backends/cpu/kernels"
    command = ["aarch64-linux-gnu-gcc", "-I", headers, Path(__file__).with_name("runner.c"), library]
    subprocess.run([*command, f"-Wl,-rpath,{library.parent}", "-o", folder / "runner"], check=True)
    return folder / "runner"


@pytest.fixture(scope="module")
def shared(runner):
    """A file, and its bytes at ADDRESS."""
    libc, path = ctypes.CDLL(None), runner.with_name("memory")
    libc.mmap.restype = ctypes.c_void_p
    with path.open("w+b") as file:
        file.truncate(SIZE)
        access, place = mmap.PROT_READ | mmap.PROT_WRITE, (ctypes.c_void_p(ADDRESS), ctypes.c_size_t(SIZE))
        assert libc.mmap(*place, access, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0)) == ADDRESS
    yield path, np.frombuffer(ffi.buffer(ffi.cast("char *", ADDRESS), SIZE), np.uint8)
    libc.munmap(*place)
    path.unlink()


@pytest.fixture(scope="module", params=[WITH_DOT, WITHOUT_DOT])
def machine(request, runner, shared):
    loader = subprocess.check_output(["aarch64-linux-gnu-gcc", "-print-file-name=libc.so.6"], text=True)
    command = ["qemu-aarch64", "-cpu", request.param, "-L", Path(loader.strip()).resolve().parents[1], runner]
    arguments = shared[0], str(ADDRESS), str(SIZE)
    with subprocess.Popen([*command, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        yield process


@pytest.fixture
def backend(machine, shared, monkeypatch):
    """The CPU backend, with all its memory in the shared file, and its runs on the other machine."""
    used = 0

    def zeroed_bytes(size):
        nonlocal used
        part, used = shared[1][used:][:size], used + size + -size % 64
        part[:] = 0
        return part

    def run(pool, instructions, count, counts, seconds, cancelled):
        machine.stdin.write(struct.pack("3q", *(int(ffi.cast("int64_t", x)) for x in (instructions, count, counts))))
        return struct.unpack("q", machine.stdout.read(8))[0]

    new = ffi.new_allocator(lambda size: ffi.cast("char *", zeroed_bytes(size).ctypes.data), None)
    monkeypatch.setattr(host_memory, "zeroed_bytes", zeroed_bytes)
    monkeypatch.setattr(program, "ffi", SimpleNamespace(new=new, cast=ffi.cast, NULL=ffi.NULL))
    backend = CpuBackend(1)
    constants = {name: getattr(backend._kernels, name) for name in dir(backend._kernels) if name.startswith("UZ_")}
    backend._kernels = SimpleNamespace(uz_run=run, uz_kernel_number=backend._kernels.uz_kernel_number, **constants)
    return backend


def test_op_cases(backend, request):
    """Only the rounded products differ between the two machines."""
    names = [name for name in CASES if WITH_DOT in request.node.name or name.startswith("rounded")]
    jobs = ((name, CASES[name].job()) for name in names)
    assert [name for name, job in jobs if not largest_error(job.run(backend), job.interpret()) < 1e-5] == []


test_alone = test_packed.test_a_rounded_token_gives_the_same_bits_among_any_others
test_largest_codes = test_packed.test_the_largest_codes_sum_exactly
test_formats_in_any_tile = test_formats.test_a_rounded_product_is_right_and_the_same_in_any_tile
test_largest_codes_of_formats = test_formats.test_no_sum_of_the_largest_codes_saturates
test_unpacking = test_formats.test_every_kernel_unpacks_the_exact_values
test_overflow = test_packed.test_rounding_keeps_zeros_and_hides_no_overflow
test_any_bits = test_packed.test_any_bits_are_a_matrix


def test_in_int8(backend):
    backend.use("int8")
    test_int8.test_no_sum_of_the_largest_codes_saturates(backend)
    for transposed in False, True:
        test_int8.test_each_format_is_rounded_to_the_nearest(backend, transposed)
        test_int8.test_so_is_any_shape(backend, transposed)


@pytest.mark.parametrize("machine", [WITH_BF16], indirect=True)
def test_in_bf16(backend):
    backend.precision = "half"
    test_bf16.test_products_of_what_bf16_holds_are_as_exact_as_in_fp32(backend)
    test_bf16.test_every_operand_is_rounded_to_the_nearest(backend, 23, 1571, 19, transposed=True)
