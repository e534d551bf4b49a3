"""Describing and choosing devices, and what is remembered of them."""

import json
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest

from tests.backends.vulkan.devices import chosen_device, new_vulkan
from tests.graph.cases import CASES
from uzaleat.backends.vulkan import best_device, devices
from uzaleat.backends.vulkan.precision import Timed, resolve
from uzaleat.backends.vulkan.tuning import has_matrices
from uzaleat.engine import Device
from uzaleat.errors import UzaleatError
from uzaleat.options import PlannedOptions
from uzaleat.training.plan.memory import MemoryBudget


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "uzaleat" / "vulkan"


def test_a_description_is_json():
    described = json.loads(json.dumps(asdict(chosen_device())))
    assert described["name"] and described["driver"] and described["binding_bytes"] >= 2**27


def test_the_best_device_is_a_real_one():
    kinds = [
        ("software", 9, True),
        ("integrated", 8, True),
        ("discrete", 2, True),
        ("discrete", 4, True),
        ("discrete", 6, False),
    ]
    devices = [replace(chosen_device(), kind=kind, memory_bytes=size, usable=usable) for kind, size, usable in kinds]
    assert [best_device(devices[:count]) for count in (1, 2, 3, 5)] == [None, *devices[1:4]]


@pytest.mark.parametrize(("half_seconds", "expected"), [(0.5, "half"), (0.95, "fp32")])
def test_auto_takes_half_only_where_it_is_faster_and_remembers(cache, half_seconds, expected):
    device = replace(chosen_device(), kind="integrated", has_fp16=True)
    assert resolve("auto", device, lambda *_: [Timed(half_seconds, b""), Timed(1, b"")]) == expected
    assert resolve("auto", device, lambda *_: pytest.fail("timed again")) == expected
    assert resolve("auto", replace(device, driver="newer"), lambda *_: [Timed(1, b""), Timed(9, b"")]) == "half"


def test_pipelines_are_kept_on_disk_and_a_damaged_file_is_ignored(cache):
    backend, job = new_vulkan(), CASES["tanh"].job()
    job.run(backend)
    file, (path,) = backend.info.cache_file("pipelines"), cache.iterdir()
    assert file.read()
    path.write_bytes(path.read_bytes()[:-1])
    assert not file.read()
    job.run(new_vulkan())
    assert file.read()


def test_a_cache_folder_that_cannot_be_made_is_no_error(cache):
    cache.parent.write_text("a file")
    file = chosen_device().cache_file("pipelines")
    file.write(b"data")
    assert file.read() == b""


def test_intels_matrices_are_not_used_under_mesa():
    matrices = {"cooperative_matrix": (8, 8, 16), "shared_bytes": 2**16, "workgroup_threads": 1024, "subgroup_size": 32}
    device = replace(chosen_device(), **matrices, vendor="intel", driver="Intel open-source Mesa driver Mesa 25.0.7")
    assert not has_matrices(device) and has_matrices(replace(device, driver="Intel Corporation 101.6078"))


@pytest.mark.parametrize(("vendor", "expected"), [("amd", (2, 36)), ("intel", (1, 64))])
def test_on_amd_the_queue_does_no_graphics(monkeypatch, vendor, expected):
    copying, drawing, computing = (
        SimpleNamespace(queueFlags=x, timestampValidBits=n) for x, n in [(4, 0), (7, 64), (6, 36)]
    )
    monkeypatch.setattr(devices, "listed", lambda *_: [copying, drawing, computing])
    assert devices.compute_family(None, vendor) == expected


def test_a_device_with_too_few_bindings_is_refused():
    with pytest.raises(UzaleatError, match="gives a shader 4 buffers, and 8 are needed"):
        new_vulkan(lambda device: replace(device, usable=False, storage_buffers=4))


def test_a_run_has_room_only_in_what_other_programs_leave_free():
    backend = new_vulkan(lambda device: replace(device, kind="discrete", memory_bytes=2**33, free_bytes=2**28))
    assert MemoryBudget(PlannedOptions(), backend).room == Device(backend).spare_bytes() == 2**28
