"""Products in pairs of fp16 and in 8-bit integers, and the tile that timing chooses."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from tests.backends.vulkan.devices import chosen_device, new_vulkan, open_vulkan, take_sizes
from tests.backends.vulkan.test_quantized import each, matrix, shaders_of
from tests.engine.samples import built_in, random_batch
from tests.graph.cases import CASES, Case, f, real, variable
from tests.graph.jobs import largest_error, new_job
from uzaleat.backends.vulkan import VulkanBackend, backend, driver_check, precision, tuning
from uzaleat.backends.vulkan.kernels import matmul
from uzaleat.backends.vulkan.precision import Timed, with_fastest_tile
from uzaleat.backends.vulkan.program import launches_of
from uzaleat.errors import UzaleatError
from uzaleat.graph import TOKENS
from uzaleat.graph.formats import FORMATS
from uzaleat.graph.ops.quantized import QuantizedMatmul

FULL = pytest.mark.full
SIZES = pytest.mark.parametrize("sizes", [tuning.ROOMY, tuning.LEAN], ids=["roomy", "lean"])


@cache
def narrow(kind, trusted=True):
    if not (chosen_device().has_fp16 if kind == "half" else tuning.has_int8(chosen_device())):
        pytest.skip(f"this device has no {kind}")
    return new_vulkan(lambda device: replace(device, cooperative_matrix=None), kind, trusted)


@pytest.fixture
def large_tiles(monkeypatch):
    monkeypatch.setattr(tuning, "busy_groups", lambda device: 1)


def product(tokens=263, depth=136, width=133):
    return Case(f.matmul, (real(TOKENS, depth), variable(depth, width)), segments=(tokens,)).job()


@FULL
@SIZES
def test_pairs_sum_small_whole_numbers_exactly_and_all_else_to_fp16s_bits(monkeypatch, large_tiles, sizes):
    take_sizes(monkeypatch, paired_tiles=sizes.paired_tiles)
    job = product()
    assert shaders_of(job, narrow("half")).count("paired_matmul") == 3
    assert 1e-5 < largest_error(job.run(narrow("half")), job.interpret()) < 2**-9
    job.values |= {name: np.rint(3 * x).clip(-9, 9) for name, x in job.values.items() if x.dtype.kind == "f"}
    assert largest_error(job.run(narrow("half")), job.interpret()) == 0


@FULL
def test_training_in_pairs_follows_fp32(large_tiles):
    batch, backends = random_batch([41] * 4), (narrow("half"), new_vulkan())
    engines = (built_in("gpt2", one, hidden=72, layers=1) for one in backends)
    in_half, in_fp32 = ([engine.train_step(batch, 0.003) for _ in range(12)] for engine in engines)
    assert in_half != in_fp32 and in_half[-1] < in_half[0] - 0.5
    np.testing.assert_allclose(in_half[:2], in_fp32[:2], atol=0.01)


def int8_job(form, transposed, tokens=21, rows=77, columns=531):
    """And the exact product with the matrix rounded in blocks of 64 along the depth, and what its ties may add."""
    job, (layout, parts, values) = new_job([tokens]), matrix(form, rows, columns)
    values = (values if transposed else values.T).astype(np.float64)
    x = job.rng.integers(-63, 64, (tokens, len(values)))
    x[:, ::64], x[:, 1::64] = 127, 0
    x = x * 2.0 ** job.rng.integers(-3, 3, x.shape)[:, np.arange(len(values)) // 64]
    job.outputs = [QuantizedMatmul(layout, transposed=transposed)(job.leaf((TOKENS, len(values)), x), *parts)]
    steps = np.maximum.reduceat(abs(values), range(0, len(values), 64)).repeat(64, 0)[: len(values)].clip(1e-30) / 127
    is_tied = abs(values / steps % 1 - 0.5) < 1e-3
    return job, x @ np.where(is_tied, values, np.rint(values / steps) * steps), 0.5 * abs(x) @ (is_tied * steps)


def assert_rounded(job, expected, slack):
    assert (abs(job.run(narrow("int8"))[0] - expected) <= slack + 1e-5 * abs(expected).max()).all()


@pytest.mark.parametrize("transposed", each([False, True], quick=[True]))
@pytest.mark.parametrize("form", each(FORMATS, quick=["q4_k"]))
def test_int8_rounds_each_format_to_the_nearest(form, transposed):
    assert_rounded(*int8_job(form, transposed))


@FULL
@SIZES
@pytest.mark.parametrize("transposed", [False, True])
def test_int8_in_each_tile_with_the_matrix_in_pieces(monkeypatch, sizes, transposed):
    take_sizes(monkeypatch, int8_tile=sizes.int8_tile)
    monkeypatch.setattr(tuning, "LONGEST_DEPTH", 256)
    monkeypatch.setattr(tuning, "UNPACKED_WEIGHTS", 40_000 // tuning.BREADTH[chosen_device().kind])
    job, *expected = int8_job("q8_0", transposed, 139, 300, 531)
    assert shaders_of(job, narrow("int8")).count("packed_round") == 9
    assert_rounded(job, *expected)


@FULL
@pytest.mark.parametrize("kind", ["half", "int8"])
def test_the_driver_check_passes_them_at_the_first_attempt(monkeypatch, tmp_path, large_tiles, kind):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(driver_check, "ATTEMPTS", 1)
    job, (layout, parts, _) = new_job([300]), matrix("q4_k", 1100, 512)
    x = job.noise((TOKENS, 512))
    job.outputs = [QuantizedMatmul(layout)(x, *parts) + job.noise((TOKENS, 1100))]
    job.outputs += job.differentiate([x])[1]
    assert largest_error(job.run(narrow(kind, trusted=False)), job.interpret()) < 3e-2


@FULL
@SIZES
def test_no_tile_changes_a_bit(monkeypatch, sizes):
    monkeypatch.setattr(tuning, "sizes_for", lambda device: sizes)
    monkeypatch.setattr(tuning, "busy_groups", lambda device: 6)
    monkeypatch.setattr(matmul, "_parts", lambda kernel, tiles, *_: 2 + tiles % 3)
    job, found = product(901, 280, 264), {}
    for tile in [(), *(one for one in sizes.candidates if one.fits(chosen_device()))]:
        vulkan = new_vulkan()
        vulkan.info = replace(vulkan.info, tile=tile)
        launches, _ = launches_of(job.plan(vulkan.limits), vulkan.info, False)
        assert any(one.shader == "reduce" for one in launches), "a depth is cut into parts"
        assert not tile or all(tuple(one.constants[5:]) == tile for one in launches if one.shader == "matmul")
        found[tile] = [x.tobytes() for x in job.run(vulkan)]
    assert len(found) > 2 and all(bits == found[()] for bits in found.values())


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    roomy = {"shared_bytes": 2**16, "workgroup_threads": 1024}
    return replace(chosen_device(), kind="integrated", vendor="amd", has_dots=True, **roomy)


def test_the_fastest_tile_with_the_same_bits_is_chosen_and_remembered(gpu):
    timings = [Timed(1, b"right"), Timed(0.1, b"wrong"), Timed(0.5, b"right"), Timed(0.7, b"right")]
    assert with_fastest_tile(gpu, None) == gpu
    assert with_fastest_tile(gpu, lambda *_: timings).tile == tuning.LEAN.candidates[1]
    assert with_fastest_tile(gpu, lambda *_: pytest.fail("timed again")).tile == tuning.LEAN.candidates[1]


def test_no_third_is_loaded_once_the_time_is_up(monkeypatch):
    monkeypatch.setattr(precision, "LOADING_SECONDS", -1)
    monkeypatch.setattr(precision, "RACE_SECONDS", 0)
    programs = iter([SimpleNamespace(run=lambda *_, n=n: [np.uint8([n])]) for n in range(3)])
    assert [one.result for one in precision.race(programs)] == [b"\0", b"\1"] and next(programs)


@FULL
@pytest.mark.parametrize(("seconds", "expected"), [(0.5, "int8"), (0.95, "fp32")])
def test_int8_is_preferred_only_where_it_is_faster(gpu, monkeypatch, seconds, expected):
    narrow("int8")
    monkeypatch.setattr(precision, "WIDTH", 64)
    monkeypatch.setattr(
        backend, "race", lambda programs: [Timed(x, b"") for x, _ in zip([seconds, 1], programs, strict=False)]
    )
    vulkan = new_vulkan(
        lambda device: replace(device, kind="integrated", has_fp16=False, cooperative_matrix=None), "auto"
    )
    assert (vulkan.prefer_int8(), vulkan.precision, vulkan.prefer_int8()) == (expected == "int8", expected, False)


@FULL
def test_a_gpu_is_timed_once_and_tells_of_it(gpu, monkeypatch):
    monkeypatch.setattr(backend, "NOTE_SECONDS", 0)
    monkeypatch.setattr(precision, "WIDTH", 128)
    monkeypatch.setattr(precision, "RACE_SECONDS", 0)
    first, second = [], []
    for notes in first, second:
        options = {"restrict": lambda device: replace(device, kind="integrated"), "note": notes.append}
        product(9, 5, 7).run(VulkanBackend(gpu.index, "fp32", training=True, **options))
    assert {note.partition(" for ")[0] for note in first} == {"Timing matmuls", "Compiling and checking shaders"}
    assert not second


@FULL
@pytest.mark.parametrize(
    "name",
    [
        *(name for name in CASES if "linear_attention as in" in name),
        "linear_attention of widths (65, 130)",
    ],
)
def test_linear_attention_in_fewer_registers(monkeypatch, name):
    monkeypatch.setattr(tuning, "sizes_for", lambda device: tuning.LEAN)
    job = CASES[name].job()
    assert largest_error(job.run(open_vulkan()), job.interpret()) < 1e-5


def test_int8_is_refused_by_a_device_that_lacks_it():
    with pytest.raises(UzaleatError, match="--precision int8 needs integer dot products"):
        new_vulkan(lambda device: replace(device, has_dots=False), "int8")
