"""The whole program on emulated x86 CPUs that have nothing newer than a build's own instructions."""

import json
import os
import platform
import subprocess
import sys

import pytest

from tests.backends.test_compilers import ROOT, require

pytestmark = [pytest.mark.full, pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs this Python")]

# NumPy's wheels need SSE4.2, so no older CPU can run Python here. Sandy Bridge has AVX, and neither AVX2 nor FMA.
BUILDS = {"Nehalem": "baseline", "SandyBridge": "baseline", "Haswell": "avx2"}
FORCING = ("UZALEAT_ISA", "OPENBLAS_CORETYPE")  # either may name instructions that the emulated CPU lacks

OP_CASES = """
from tests.graph.cases import CASES
from tests.graph.jobs import largest_error
from uzaleat.backends.cpu import CpuBackend
backend, jobs = CpuBackend(1), ((name, case.job()) for name, case in CASES.items())
print([name for name, job in jobs if not largest_error(job.run(backend), job.interpret()) < 1e-5])
"""

# Not test_formats.py, whose subnormal scales qemu flushes as it widens them from fp16. No real CPU does.
FORMATS = """
from tests.graph.cases.general import packed, untied
from tests.graph.jobs import largest_error, new_job
from uzaleat.backends.cpu import CpuBackend
from uzaleat.graph import TOKENS
from uzaleat.graph.formats import FORMATS
from uzaleat.graph.ops.quantized import quantized_matmul

def error(form, tokens):
    job, matrix = new_job([tokens]), packed(form, 21, 256)
    x = job.leaf((TOKENS, 256), untied(TOKENS, 256).draw(job.rng, (tokens, 256)))
    job.outputs = [quantized_matmul(x, *matrix, False)]
    job.outputs += job.differentiate([x])[1]
    job.outputs += [] if FORMATS[form].is_float else [quantized_matmul(x, *matrix, True)]
    return largest_error(job.run(CpuBackend(1)), job.interpret())

print([(form, tokens) for form in FORMATS for tokens in (7, 27) if not error(form, tokens) < 1e-5])
"""


def run_on(cpu, *arguments, cwd=ROOT):
    require("qemu-x86_64")
    environment = {name: value for name, value in os.environ.items() if name not in FORCING}
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, *map(str, arguments)]
    run = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.mark.parametrize("cpu", BUILDS)
def test_the_build_is_chosen_by_the_cpu(cpu):
    found = run_on(cpu, "-c", "from uzaleat.backends.cpu.library import *; print(instruction_sets()[-1], has_bf16())")
    assert found == f"{BUILDS[cpu]} False\n"


@pytest.mark.parametrize("cpu", ["Nehalem", "Haswell"])
def test_op_cases(cpu):
    assert run_on(cpu, "-c", OP_CASES) == "[]\n"


@pytest.mark.parametrize("cpu", ["Nehalem", "Haswell"])
def test_every_format(cpu):
    assert run_on(cpu, "-c", FORMATS) == "[]\n"


def test_training_from_the_command_line(here, notes, tiny_flags):
    flags = ["--data", notes, *tiny_flags, "--steps=3", "--json"]
    result = json.loads(run_on("Nehalem", "-m", "uzaleat", "train", *flags, cwd=here))
    assert (result["steps"], result["device"]) == (3, "cpu (baseline, 1 thread)")


def test_the_emulator_refuses_newer_instructions():
    forced = "from uzaleat.backends.cpu import *; k = load_kernels('avx2'); k.uz_peak_flops(k.uz_pool_create(1), 9, 0)"
    with pytest.raises(AssertionError, match="Illegal instruction"):
        run_on("SandyBridge", "-c", forced)
