"""Each kernel that reads a quantized matrix, in each form. `Blocks.values` is the oracle, which shares no layout."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.backends.vulkan.devices import chosen_device, new_vulkan, open_vulkan, take_sizes
from tests.graph.blocks import BLOCK_FORMS, random_blocks
from tests.graph.cases import f
from tests.graph.cases.general import untied
from tests.graph.jobs import largest_error, new_job
from uzaleat.backends.vulkan import DeviceInfo, VulkanBackend, driver_check, tuning
from uzaleat.backends.vulkan.program import launches_of
from uzaleat.backends.vulkan.tuning import has_matrices
from uzaleat.graph import TOKENS
from uzaleat.graph.formats import FORMATS
from uzaleat.graph.ops.leaves import Constant
from uzaleat.graph.ops.quantized import QuantizedLayout, QuantizedMatmul, quantized_embedding, quantized_matmul
from uzaleat.graph.planner import make_plan


def each(values, quick=()):
    return [pytest.param(value, marks=[pytest.mark.full] * (value not in quick)) for value in values]


def matrix(form, rows, columns):
    """Its layout, its parts and its values. What only fills a panel, or a block by whole strips, is NaN."""
    layout = QuantizedLayout(form, rows, columns)
    format, whole = layout.format, replace(layout, rows=16 * layout.panels, columns=layout.blocks * layout.format.block)
    if format.is_float:
        random = np.random.default_rng(0)
        values = random.integers(-255, 256, (whole.rows, whole.columns)) * 2.0 ** random.choice(
            [-24, -8], (whole.rows, 1)
        )
        values[rows:], values[:, columns:] = np.nan, np.nan
        parts = whole.pack(values)
    else:
        blocks = random_blocks(whole)
        blocks.scales[rows:] = np.nan
        blocks.scales[:, -(-columns * blocks.scales.shape[1] // whole.columns) :] = np.nan
        values, parts = blocks.values(format), whole.of_blocks(blocks)
    return layout, [Constant(parts[name])() for name in layout.panel_parts], values[:rows, :columns]


def shaders_of(job, backend):
    launches, _ = launches_of(job.plan(backend.limits), backend.info, backend.precision == "half")
    return [launch.shader for launch in launches]


def picking(form, tokens, transposed):
    """A job whose activations pick some of the matrix's columns, or of its rows; and those."""
    job, (layout, parts, values) = new_job([tokens]), matrix(form, 77, 531)
    lines = values if transposed else values.T
    picks = np.linspace(0, len(lines) - 1, tokens).astype(int)
    x = job.leaf((TOKENS, len(lines)), np.eye(len(lines))[picks])
    job.outputs = [QuantizedMatmul(layout, transposed=transposed)(x, *parts)]
    return job, lines[picks]


@pytest.mark.parametrize("form", FORMATS)
def test_gathered_rows_are_the_values(vulkan, form):
    job, (layout, parts, values) = new_job([40]), matrix(form, 37, 531)
    picks = job.rng.integers(37, size=40)
    job.outputs = [quantized_embedding(layout, parts, job.leaf((TOKENS,), picks))]
    np.testing.assert_array_equal(job.run(vulkan)[0], values[picks])


@pytest.mark.parametrize("transposed", each([False, True], quick=[True]))
@pytest.mark.parametrize("form", each(FORMATS, quick=["q5_k"]))
def test_the_tiles_unpack_the_values(monkeypatch, form, transposed):
    monkeypatch.setattr(tuning, "UNPACKED_TOKENS", math.inf)
    backend, (job, expected) = open_vulkan(DeviceInfo.at_floor), picking(form, 77 if transposed else 531, transposed)
    assert "packed_matmul" in shaders_of(job, backend)
    np.testing.assert_array_equal(job.run(backend)[0], expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("form", each(BLOCK_FORMS, quick=["q4_k"]))
def test_many_tokens_meet_the_values_unpacked_in_pieces(monkeypatch, form, transposed):
    backend, (job, expected) = open_vulkan(DeviceInfo.at_floor), picking(form, 531, transposed)
    monkeypatch.setattr(tuning, "UNPACKED_WEIGHTS", 20_000 // tuning.BREADTH[backend.info.kind])
    assert shaders_of(job, backend).count("packed_unpack") == 3
    np.testing.assert_array_equal(job.run(backend)[0], expected)


@pytest.mark.parametrize("form", each(FORMATS, quick=["q6_k"]))
def test_the_stream_unpacks_the_values(form):
    backend, job, (layout, parts, values) = open_vulkan(DeviceInfo.at_floor), new_job([5]), matrix(form, 21, 531)
    job.outputs = [quantized_matmul(job.noise((TOKENS, 531)), layout, parts, False)]
    assert shaders_of(job, backend) == ["packed_few"]
    program, (name,) = backend.load(job.plan(backend.limits), {}), job.plan(backend.limits).inputs
    found = [program.run({name: x}, job.counts | {TOKENS: len(x)})[0] for x in np.array_split(np.eye(531), 76)]
    np.testing.assert_array_equal(np.vstack(found), values.T)


@pytest.mark.full
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("form", FORMATS)
def test_cooperative_matrices_take_the_values_in_fp16(monkeypatch, form, transposed):
    if not has_matrices(device := chosen_device()):
        pytest.skip("this device has no cooperative matrices")
    monkeypatch.setattr(tuning, "UNPACKED_WEIGHTS", 20_000 // tuning.BREADTH[device.kind])
    backend, (job, expected) = VulkanBackend(device.index, "half"), picking(form, 77 if transposed else 531, transposed)
    assert shaders_of(job, backend).count("matmul_half") == 3
    # A device may round either way, and may take what is subnormal in fp16 as zero.
    np.testing.assert_allclose(job.run(backend)[0], expected, rtol=2**-10, atol=2**-14)


def rounded_job(form, x, rows=83):
    job, (layout, parts, _) = new_job([len(x)]), matrix(form, rows, x.shape[1])
    job.outputs = [quantized_matmul(job.leaf((TOKENS, x.shape[1]), x), layout, parts, True)]
    return job


@pytest.mark.parametrize("form", each(BLOCK_FORMS, quick=["q4_k"]))
def test_each_way_to_the_rounded_product_gives_the_same_bits(vulkan, form):
    x = untied(41, 700).draw(np.random.default_rng(0), (41, 700))
    jobs = [rounded_job(form, x[:tokens]) for tokens in (41, 13, 3)]
    expected = [["quantize", "packed_matmul"], ["quantize", "packed_few"], ["packed_few"]]
    assert [shaders_of(job, vulkan) for job in jobs] == expected
    tiled, *streamed = (job.run(vulkan)[0] for job in jobs)
    assert largest_error([tiled], jobs[0].interpret()) < 1e-5
    for result in streamed:
        np.testing.assert_array_equal(result, tiled[: len(result)])


@pytest.mark.full
@pytest.mark.parametrize("form", ["q4_k", "q5_0"])
def test_the_wide_stream_of_a_discrete_device(form):
    backend = open_vulkan(lambda device: replace(device, kind="discrete", shared_bytes=max(device.shared_bytes, 2**15)))
    job = rounded_job(form, untied(1, 2500).draw(np.random.default_rng(0), (1, 2500)))
    job.plan = lambda limits, _: make_plan(job.outputs, [], job.counts, limits)
    (launch,), _ = launches_of(plan := job.plan(backend.limits, None), backend.info, False)
    assert launch.threads == tuning.decoding_threads(backend.info)
    assert largest_error(backend.load(plan, {}).run(job.values, job.counts), job.interpret()) < 1e-5


def product_job(form, tokens, rounds, rows=149, columns=600, place=lambda part: part):
    """With two addends, and with the gradient if there is one."""
    job, (layout, parts, _) = new_job([tokens]), matrix(form, rows, columns)
    x = job.leaf((TOKENS, columns + 3), np.pad(untied().draw(job.rng, (tokens, columns)), [(0, 0), (3, 0)]))
    y = quantized_matmul(x[:, 3:], layout, list(map(place, parts)), rounds)
    job.outputs = [y + job.noise(y.shape) + job.noise(y.shape)]
    job.outputs += [] if rounds else job.differentiate([x])[1]
    return job


PRODUCTS = [(3, False), (3, True), (37, False), (37, True), (300, False)]


@pytest.mark.full
@pytest.mark.parametrize("tile", [tuning.LEAN.rounded_tile, tuning.LEAN.small_tile])
def test_rounded_activations_in_the_lean_tiles(vulkan, monkeypatch, tile):
    take_sizes(monkeypatch, rounded_tile=tile, small_tile=tile)
    job = product_job("q4_k", 37, True)
    assert largest_error(job.run(vulkan), job.interpret()) < 1e-5


@pytest.mark.full
@pytest.mark.parametrize(("tokens", "rounds"), PRODUCTS)
@pytest.mark.parametrize("form", ["q3_k", "q5_1"])
def test_cuts_fall_on_blocks(monkeypatch, form, tokens, rounds):
    monkeypatch.setattr(tuning, "LONGEST_DEPTH", 100)
    backend = open_vulkan(lambda device: replace(device, binding_bytes=15_000 if tokens < 100 else 150_000))
    job = product_job(form, tokens, rounds)
    assert sum(shader.startswith("packed") for shader in shaders_of(job, backend)) >= 12
    assert largest_error(job.run(backend), job.interpret()) < 1e-5


@pytest.mark.full
@pytest.mark.parametrize(("tokens", "rounds"), PRODUCTS)
@pytest.mark.parametrize("offset", [1, 20])
def test_parts_may_lie_anywhere_in_a_buffer(vulkan, offset, tokens, rounds):
    def place(part):
        words = part.node.op.array.ravel()
        return f.reshape(Constant(np.pad(words, offset, constant_values=-1))()[offset:-offset], part.shape)

    job = product_job("q4_k", tokens, rounds, place=place)
    assert any(view.offset == offset for one in job.plan(vulkan.limits).instructions for view in one.inputs)
    assert largest_error(job.run(vulkan), job.interpret()) < 1e-5


@pytest.mark.full
@pytest.mark.parametrize(("tokens", "rounds"), PRODUCTS)
def test_ranges_of_panels_make_their_own_columns(vulkan, tokens, rounds):
    job, (layout, parts, _) = new_job([tokens]), matrix("q4_k", 149, 600)
    x = job.leaf((TOKENS, 600), untied().draw(job.rng, (tokens, 600)))
    ranges = [(replace(layout, rows=64), slice(4)), (replace(layout, rows=85), slice(4, None))]
    products = [quantized_matmul(x, some, [part[panels] for part in parts], rounds) for some, panels in ranges]
    job.outputs = [f.concat(products, -1)]
    job.outputs += [] if rounds else job.differentiate([x])[1]
    products = [one for one in job.plan(vulkan.limits).instructions if isinstance(one.op, QuantizedMatmul)]
    assert all((one.inputs if one.op.transposed else one.outputs)[0].strides[0] == 149 for one in products)
    assert largest_error(job.run(vulkan), job.interpret()) < 1e-5


def test_a_decoded_token_takes_one_launch_for_a_product_and_its_sums(vulkan):
    job = product_job("q4_k", 3, True)
    assert shaders_of(job, vulkan)[-1:] == ["packed_few"] and "quantize" not in shaders_of(job, vulkan)
    assert largest_error(job.run(vulkan), job.interpret()) < 1e-5


@pytest.mark.full
@pytest.mark.parametrize(("tokens", "rounds"), PRODUCTS)
def test_the_driver_check_passes_at_the_first_attempt(monkeypatch, tmp_path, tokens, rounds):
    """The matrix is so large that it is tried with fewer rows."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(driver_check, "ATTEMPTS", 1)
    backend = new_vulkan(trusted=False)
    backend.load(product_job("q4_k", tokens, rounds, rows=1301).plan(backend.limits), {})
