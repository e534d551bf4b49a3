"""The tests of the C kernels, run again under sanitizers. For each, a planted bug shows that its run can fail."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.resources import files
from pathlib import Path

import pytest

from uzaleat.backends.cpu.library import instruction_sets

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[2]
KERNELS = "uzaleat/backends/cpu/kernels"

# The address sanitizer cannot see into the masked loads of AVX-512, so most runs take the next best instruction set.
FASTEST = instruction_sets()[-1]
USUAL = [name for name in instruction_sets() if name != "avx512"][-1]

MEMORY, THREADS = "address,undefined,float-cast-overflow", "thread"
RUNTIMES = {MEMORY: "libasan.so", THREADS: "libtsan.so"}
OPTIONS = {
    MEMORY: {"ASAN_OPTIONS": "detect_leaks=0"},  # Python frees little as it ends
    THREADS: {"TSAN_OPTIONS": "halt_on_error=1"},
}

PARITY = "tests/backends/test_parity.py"
PACKED = "tests/backends/test_packed.py"
FORMATS = "tests/backends/test_formats.py"
INT8 = "tests/backends/test_int8.py"
PREFIXES = "tests/engine/test_prefixes.py::test_losses_and_gradients_are_the_same"
BAD_IDS = "tests/backends/test_bad_ids.py"
STRANGERS = "tests/bounds/test_strangers.py"
GRAPHS = "tests/graph/test_random_graphs.py::test_other_kinds_of_graph"
MODELS = "tests/engine/test_random_models.py"
PACKS = "tests/op_packs/test_backends.py"
SHARING = "tests/sanitizers/sharing.py"


class Build:
    """The project's own meson build, of a copy of the sources. Optimising it would take four times as long."""

    def __init__(self, folder, sanitizer, instruction_set):
        self.sanitizer, self.instruction_set, self.folder = sanitizer, instruction_set, folder
        self.runtime = self._run("gcc", f"-print-file-name={RUNTIMES[sanitizer]}").strip()
        if not Path(self.runtime).is_absolute():
            pytest.skip(f"gcc has no {RUNTIMES[sanitizer]}")
        for part in ("uzaleat", "sdk", "shaders", "template"):
            shutil.copytree(ROOT / part, folder / part)
        shutil.copy(ROOT / "meson.build", folder)
        flags = f"-O0 -g1 -fsanitize={sanitizer} -fno-sanitize-recover=all"
        self._run("meson", "setup", "build", "--buildtype=plain", "-Db_lundef=false", CC="gcc", CFLAGS=flags)
        self._compile()
        for name in set(instruction_sets()) - {instruction_set}:
            shutil.copy(files("uzaleat.backends.cpu") / f"libkernels_{name}.so", folder / "build" / KERNELS)

    def _run(self, *command, **variables):
        variables["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
        done = subprocess.run(command, cwd=self.folder, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def _compile(self):
        self._run("ninja", "-C", "build", f"{KERNELS}/libkernels_{self.instruction_set}.so")

    def test(self, *tests):
        """The exit status of pytest, and all that it wrote. Of each test that takes a backend, only this one's runs."""
        others = " or ".join({"reference", "vulkan", *instruction_sets()} - {self.instruction_set})
        variables = OPTIONS[self.sanitizer] | {
            "LD_PRELOAD": self.runtime,
            "SANITIZED_KERNELS": str(self.folder / "build" / KERNELS),
            "UZALEAT_ISA": self.instruction_set,
            "OPENBLAS_NUM_THREADS": "1",
        }
        flags = ["-qsx", "-p", "tests.sanitizers.watching", "-p", "no:cacheprovider", "-k", f"not ({others})"]
        command = [sys.executable, "-m", "pytest", *flags, *tests]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    def test_with_bug(self, filename, right, wrong, *tests):
        source = self.folder / KERNELS / filename
        text = source.read_text()
        assert text.count(right) == 1
        try:
            source.write_text(text.replace(right, wrong))
            self._compile()
            return self.test(*tests)
        finally:
            source.write_text(text)
            self._compile()


@pytest.fixture(scope="module")
def memory(tmp_path_factory):
    return Build(tmp_path_factory.mktemp("memory"), MEMORY, USUAL)


@pytest.fixture(scope="module")
def threads(tmp_path_factory):
    return Build(tmp_path_factory.mktemp("threads"), THREADS, USUAL)


def assert_passes(status, output):
    assert status == 0, output[-6000:]


def assert_reports(report, status, output):
    assert status != 0
    assert report in output, output[-6000:]


def test_no_stray_access_or_undefined_behaviour(memory):
    assert_passes(*memory.test(PARITY, PACKED, FORMATS, INT8, PREFIXES, BAD_IDS, STRANGERS, GRAPHS, MODELS, PACKS))


@pytest.mark.skipif(FASTEST == USUAL, reason="this CPU has no AVX-512")
def test_nor_in_the_tiles_of_avx512(tmp_path):
    assert_passes(*Build(tmp_path, MEMORY, FASTEST).test(PARITY, PACKED, FORMATS, INT8))


def test_no_data_race(threads):
    assert_passes(*threads.test(SHARING, *(f"{file}::test_threads_do_not_change_the_bits" for file in (FORMATS, INT8))))


def test_a_planted_stray_read_is_found(memory):
    """It reads one vector too many, and uses none of it, so no result changes."""
    outcome = memory.test_with_bug(
        "norms.c",
        "sum += load_upto(x + i, n - i)",
        "sum += load_upto(x + i, n - i) + (vec)((ivec)load(x + i) & 0)",
        PARITY,
    )
    assert_reports("ERROR: AddressSanitizer", *outcome)


def test_planted_undefined_behaviour_is_found(memory):
    outcome = memory.test_with_bug("indexing.c", "id[i] < 0 ||", "-id[i] - id[i] > 0 ||", BAD_IDS)
    assert_reports("runtime error: signed integer overflow", *outcome)


def test_a_planted_race_is_found(threads):
    outcome = threads.test_with_bug("pool.c", "self->scratch);", "pool->scratch);", SHARING)
    assert_reports("ThreadSanitizer: data race", *outcome)
