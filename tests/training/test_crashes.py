"""Whatever befalls a run, its file opens, and the same command ends on the bits of a run that nothing befell."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import uzaleat
from tests.native.conftest import build as build

MODEL, DRAFTS = Path("model.uleat"), Path(".model.uleat.drafts")
KILLS, STEPS = 50, 220


def saved_step():
    """The file is opened by the safetensors library, and by us as far as generating."""
    if not MODEL.exists():
        return 0
    assert load_file(MODEL)
    with uzaleat.load(threads=1) as model:
        model.generate(max_tokens=1)
        return model.info()["step"]


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.0002)


def identity(path):
    return path.exists() and (path.stat().st_ino, path.stat().st_mtime_ns)


def until_saved(process):
    """The seconds that it took."""
    before, began = identity(MODEL), time.monotonic()
    wait_for(process, lambda: identity(MODEL) != before)
    return time.monotonic() - began


@pytest.mark.full
def test_fifty_kills(script, script_path, here, notes, weight_bits, tmp_path_factory):
    flags = ["train", "--data", notes, "--hidden=64", "--layers=2", "--context=32", "--vocab=300", "--batch=8"]
    flags += [f"--steps={STEPS}", "--set=dropout=0.1", "--shuffle-buffer=50", "--threads=1"]
    scratch, cache, straight = (tmp_path_factory.mktemp(name) for name in ("scratch", "cache", "straight"))
    script(*flags, cwd=straight)
    env = {"TMPDIR": str(scratch), "XDG_CACHE_HOME": str(cache)}
    rng, step, landed, start_up = random.Random(0), 0, Counter(), 1.0
    for _ in range(KILLS):
        moment, before = rng.choice(["start", "any", "any", "save"]), identity(MODEL)
        command = [script_path, *flags, "--save-every=0.001s"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, env=os.environ | env) as process:
            if moment == "start":
                time.sleep(rng.uniform(0, start_up))
            else:
                start_up = until_saved(process)
                step_seconds = min(until_saved(process) for _ in range(rng.randint(1, 2)))
                time.sleep(rng.uniform(0, step_seconds))
            if moment == "save":
                wait_for(process, (DRAFTS / "model").exists)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        earlier, step = step, saved_step()
        assert earlier <= step < STEPS
        landed[
            "before a save" if identity(MODEL) == before else "in a save" if (DRAFTS / "model").exists() else "between"
        ] += 1
    print(f"kills: {dict(landed)}; the last left step {step}")
    assert len(landed) == 3

    assert f"after step {step:,}" in script(*flags, env=env).stderr
    assert weight_bits() == weight_bits(straight / MODEL)
    assert {path.name for path in here.iterdir()} <= {MODEL.name, "model.last.uleat"}
    assert list(scratch.iterdir()) == []


def test_a_save_that_is_cut_short_is_explained_and_the_run_goes_on_later(script, here, train, stop, notes, weight_bits):
    """A limit on the size of files stands in for a full disk, and needs no privilege."""
    train(model="straight.uleat")
    stop(2)
    before = MODEL.read_bytes()
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)}
    log = script("train", "--data", notes, "--save-every=0.000001s", status=1, **limit).stderr
    assert "error: cannot save model.uleat: File too large; the earlier checkpoint is whole" in log
    assert MODEL.read_bytes() == before
    assert sorted(path.name for path in here.iterdir()) == [MODEL.name, "straight.uleat"]
    train()
    assert weight_bits() == weight_bits("straight.uleat")


@pytest.fixture
def on_small_disk(here, script_path):
    """Runs the script on a copy of a file, on a file system with `spare` bytes left, and copies back all that is there.

    It is mounted in a namespace of the command's own, and is gone with it.
    """
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    Path("disk").mkdir()
    if not shutil.which("unshare") or subprocess.run([*mount, "mount -t tmpfs none disk"]).returncode:
        pytest.skip("this user cannot mount a tmpfs in a namespace")

    def run(path, spare, *flags):
        steps = f"""
            mount -t tmpfs -o size={path.stat().st_size + spare} none disk && cp {path} disk || exit 9
            "$@" --model disk/{path}; status=$?
            cp -a disk after; exit $status
        """
        done = subprocess.run([*mount, steps, "sh", script_path, *flags], stderr=subprocess.PIPE, text=True)
        assert done.returncode == 1, done.stderr
        assert {file.name: file.read_bytes() for file in Path("after").iterdir()}.get(path.name) == path.read_bytes()
        return done.stderr

    return run


@pytest.mark.parametrize(
    "share", [pytest.param(0, marks=pytest.mark.full), 0.2, pytest.param(0.7, marks=pytest.mark.full)]
)
def test_a_disk_that_is_really_full(on_small_disk, stop, notes, share):
    stop(2)
    spare = int(share * MODEL.stat().st_size)
    log = on_small_disk(MODEL, spare, "train", "--data", notes, "--save-every=0.000001s")
    assert "error: cannot save disk/model.uleat: No space left on device; the earlier checkpoint is whole. Free" in log
    assert [path.name for path in Path("after").iterdir()] == [MODEL.name]


@pytest.mark.parametrize("own_format", [False, True])
def test_a_plugin_that_overlooks_a_full_disk_spoils_no_file(on_small_disk, train, notes, build, own_format):
    library = build("bigram.cpp")
    if own_format:
        np.ones((258, 258), np.float32).tofile(MODEL)
        Path("tokenizer.bin").write_text("2\nt h\nth e\n")
    else:
        train(model_so=library)
    log = on_small_disk(MODEL, 200_000, "train", "--data", notes, "--model-so", library, "--steps=1")
    assert "No space left on device; the earlier checkpoint is whole" in log


def test_a_disk_with_no_room_for_the_save_is_found_before_the_first_step(script, here, notes, tiny_flags):
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000,) * 2)}
    log = script("train", "--data", notes, *tiny_flags, "--time=1h", status=1, **limit).stderr
    assert "error: cannot save model.uleat: File too large" in log
    assert "step 1" not in log
    assert list(here.iterdir()) == []


class AtStep(uzaleat.Monitor):
    def __init__(self, step, act):
        self.progress = lambda progress: progress.step == step and act()


@pytest.mark.parametrize("is_working_folder", [False, True])
def test_a_folder_that_is_renamed_in_mid_run_gets_the_model(here, train, weight_bits, monkeypatch, is_working_folder):
    train(model="straight.uleat")
    (folder := here / "work").mkdir()
    monkeypatch.chdir(folder if is_working_folder else here)
    rename = AtStep(2, lambda: folder.rename(here / "moved"))
    result = train(model=MODEL if is_working_folder else "work" / MODEL, monitor=rename, save_every="0.000001s")
    assert Path(result.model).samefile(here / "moved" / MODEL)
    assert weight_bits(result.model) == weight_bits(here / "straight.uleat")
    assert sorted(path.name for path in here.rglob("*")) == [MODEL.name, "moved", "straight.uleat"]


def test_a_folder_that_is_deleted_in_mid_run_is_made_again(here, train, weight_bits):
    train(model="straight.uleat")
    train(model="work" / MODEL, monitor=AtStep(2, lambda: shutil.rmtree("work")))
    assert weight_bits("work" / MODEL) == weight_bits("straight.uleat")


@pytest.mark.full
def test_time_spent_suspended_does_not_count(script_path, here, notes, tiny_flags):
    command = [script_path, "train", "--data", notes, *tiny_flags, "--steps=2000", "--save-every=0.01s", "--json"]
    began, pause = time.monotonic(), 2.0
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        until_saved(process)
        process.send_signal(signal.SIGSTOP)
        time.sleep(pause)
        process.send_signal(signal.SIGCONT)
        result = json.loads(process.communicate()[0])
    assert result["seconds"] < time.monotonic() - began - 0.9 * pause
