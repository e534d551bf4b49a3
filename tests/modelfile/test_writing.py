import fcntl
import os
import resource
import stat
from pathlib import Path

import numpy as np
import pytest

from uzaleat import UzaleatError
from uzaleat.modelfile import Checkpoint, CheckpointWriter

MODEL = Path("model.uleat")
pytestmark = pytest.mark.usefixtures("here")
unprivileged = pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")


def save(path=MODEL, size=3, **facts):
    with CheckpointWriter(path) as writer:
        writer.write(facts, {"weights.w": np.arange(size, dtype=np.float32)})


def test_what_is_written_is_read_and_nothing_else_stays(here):
    save(name="кот")
    file = Checkpoint(MODEL)
    assert file.facts == {"name": "кот"}
    assert file.tensor("weights.w", "float32", (3,)).tolist() == [0, 1, 2]
    assert [path.name for path in here.iterdir()] == ["model.uleat"]


def test_an_open_file_keeps_its_tensors_when_it_is_replaced():
    save()
    file = Checkpoint(MODEL)
    save(size=9)
    assert file.tensor("weights.w", "float32").shape == (3,)


def test_a_new_file_has_the_usual_permissions_and_an_old_one_keeps_its_own():
    save()
    Path("usual").touch()
    assert MODEL.stat().st_mode == Path("usual").stat().st_mode
    MODEL.chmod(0o640)
    save()
    assert stat.S_IMODE(MODEL.stat().st_mode) == 0o640


def test_a_link_stays_a_link():
    MODEL.symlink_to("real.uleat")
    save(version=1)
    assert MODEL.is_symlink()
    assert Checkpoint(Path("real.uleat")).facts == {"version": 1}


def test_a_save_that_finds_no_room_leaves_the_earlier_one(here):
    save(version=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(UzaleatError, match=r"cannot save .* the earlier checkpoint is whole"):
            save(size=2**20, version=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Checkpoint(MODEL).facts == {"version": 1}
    assert [path.name for path in here.iterdir()] == ["model.uleat"]


def test_the_draft_of_a_killed_run_is_cleared():
    writer = CheckpointWriter(MODEL)
    writer.drafts.mkdir()
    (writer.drafts / "model").write_text("half a model")
    with writer:
        assert not list(writer.drafts.iterdir())


def test_a_second_writer_is_refused_by_any_name_and_harms_nothing():
    Path("link.uleat").symlink_to(MODEL)
    with CheckpointWriter(MODEL) as first:
        for name in (MODEL, Path("link.uleat")):
            with pytest.raises(UzaleatError, match="another run"):
                save(name)
        first.write({"by": "first"}, {})
    assert Checkpoint(MODEL).facts == {"by": "first"}


def test_a_writer_that_starts_just_as_another_ends_holds_the_lock(monkeypatch):
    ending, flock = CheckpointWriter(MODEL).__enter__(), fcntl.flock

    def flock_after_the_end(*arguments):
        monkeypatch.setattr(fcntl, "flock", flock)
        ending.__exit__()
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", flock_after_the_end)
    with CheckpointWriter(MODEL), pytest.raises(UzaleatError, match="another run"):
        save()


def test_missing_folders_are_made_and_stay_only_if_used(here):
    with CheckpointWriter(Path("unused/deep/model.uleat")):
        save(Path("used/deep/model.uleat"))
    assert [path.name for path in here.iterdir()] == ["used"]


@pytest.mark.parametrize(
    ("make", "name", "message"),
    [
        (Path.mkdir, "taken", "is a folder"),
        (os.mkfifo, "taken", "is a pipe or device"),
        (Path.touch, "taken/model.uleat", "cannot write"),
        pytest.param(Path.touch, "x" * 300, "too long", id="long name"),
        pytest.param(lambda path: path.touch(0o444), "taken", "read-only", marks=unprivileged),
        pytest.param(lambda path: path.mkdir(0o555), "taken/model.uleat", "Permission denied", marks=unprivileged),
        pytest.param(lambda path: path.mkdir(0o444), "taken/model.uleat", "Permission denied", marks=unprivileged),
    ],
)
def test_a_place_that_cannot_be_written_is_refused_at_once(here, make, name, message):
    make(here / "taken")
    with pytest.raises(UzaleatError, match=message):
        CheckpointWriter(Path(name)).__enter__()
    assert [path.name for path in here.iterdir()] == ["taken"]
