"""Real ranks under mpiexec, against one process."""

import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import uzaleat
from tests.training.conftest import short_of_memory as short_of_memory
from tests.training.conftest import stop as stop
from tests.training.conftest import stopper as stopper
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.header import Header

PLUGINS = Path(__file__).parents[2] / "examples/plugins"
MPIEXEC = Path(sys.executable).with_name("mpiexec")
PATIENCE = 200

# Each rank's one weight counts the tokens that it has seen, times its number from 1.
COUNTER = """
import os
weight = 0.0
def model_init(): pass
def model_train_step(seq_len):
    global weight
    weight += seq_len * (1 + int(os.environ["PMI_RANK"]))
    if os.environ.get("FAULT") == os.environ["PMI_RANK"] and weight > 500: raise ValueError("a planted fault")
    return 1.0
def model_generate(): return 0
def model_save(path): open(path, "w").write(str(weight))
def model_load(path): model_set_weights([float(open(path).read())])
def model_get_weight_count(): return 1
def model_get_weights(weights): weights[0] = weight
def model_set_weights(weights):
    global weight
    weight = float(weights[0])
"""


@pytest.fixture
def command(here, notes, script_path, tiny_flags):
    def command(ranks, *flags, data=notes):
        usual = ["train", "--cluster", f"--data={data}", *tiny_flags, "--sample-every=0", "--json"]
        return [MPIEXEC, "-n", str(ranks), script_path, *usual, *flags]

    return command


@pytest.fixture
def cluster(command):
    def cluster(*arguments, fails=False, **data):
        done = subprocess.run(command(*arguments, **data), capture_output=True, text=True, timeout=PATIENCE)
        assert bool(done.returncode) == fails, done.stderr
        return done.stderr if fails else json.loads(done.stdout)

    return cluster


@contextmanager
def under_way(command):
    """Once it has saved a checkpoint."""
    with subprocess.Popen([*command, "--steps=1000000", "--save-every=0.2s"], stderr=subprocess.PIPE, text=True) as job:
        try:
            while not Path("model.uleat").exists():
                assert job.poll() is None, job.stderr.read()
                time.sleep(0.05)
            yield job
        finally:
            job.kill()


def descendants(pid):
    children = [
        int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
    ]
    return children + [further for child in children for further in descendants(child)]


def rank_of(job, number):
    wanted = f"PMI_RANK={number}".encode()
    return next(pid for pid in descendants(job.pid) if wanted in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"))


def assert_same_weights(path, other):
    ours, theirs = load_file(path), load_file(other)
    names = [name for name in ours if name.startswith("weights.")]
    assert names
    for name in names:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-3)


def test_two_ranks_learn_what_one_process_does(cluster, train):
    alone = train(model="alone.uleat", steps=50, precision="fp32", settings={"dropout": 0.1})
    shared = cluster(2, "--steps=50", "--precision=fp32", "--set=dropout=0.1")
    assert (shared["loss"], shared["val_loss"]) == pytest.approx((alone.loss, alone.val_loss), abs=1e-4)
    assert_same_weights("model.uleat", "alone.uleat")
    assert shared["ranks"] == 2 and shared["command"].startswith("mpiexec -n 2 uzaleat train")
    assert shared["bytes_sent"] == pytest.approx(50 * 4 * shared["parameters"], rel=0.02)


@pytest.mark.full
def test_two_ranks_tune_a_state_as_one_process_does(cluster, train):
    train(model="base.uleat", arch="rwkv7", steps=30)
    train(model="alone.uleat", from_="base.uleat", state_tuning=True, steps=8, lr=0.01, precision="fp32")
    cluster(2, "--from=base.uleat", "--state-tuning", "--steps=8", "--lr=0.01", "--precision=fp32")
    assert_same_weights("model.uleat", "alone.uleat")
    assert abs(load_file("model.uleat")["weights.state:0"]).max() > 0.01


@pytest.mark.full
def test_two_ranks_stream_a_frozen_base_as_one_process_does(cluster, train, stop, short_of_memory):
    train(model="fp32.uleat", steps=30)
    uzaleat.import_model("fp32.uleat", model="base.uleat", quantize="q4_0")
    tuning = {"from_": "base.uleat", "lora": 2, "steps": 8, "lr": 0.01, "precision": "fp32"}
    train(model="alone.uleat", **tuning)
    short_of_memory()
    stop(2, **tuning)
    cluster(2)
    assert Header.read(Checkpoint(Path("model.uleat"))).runs[-1].config.streamed_bytes
    assert_same_weights("model.uleat", "alone.uleat")


@pytest.mark.full
@pytest.mark.parametrize(("arch", "objective"), [("rwkv7", "next"), ("modernbert", "masked")])
def test_uneven_and_empty_shards_of_dialogue(cluster, train, jsonl, arch, objective):
    data = jsonl("talk.jsonl", [{"prompt": "why" * (n % 3), "response": "so " * (1 + n % 4)} for n in range(1, 12)])
    alone = train(data, model="alone.uleat", arch=arch, objective=objective, steps=12, precision="fp32")
    flags = "--steps=12", f"--arch={arch}", f"--objective={objective}", "--precision=fp32"
    assert cluster(3, *flags, data=data)["loss"] == pytest.approx(alone.loss, abs=1e-4)


def test_averaging_seldom_sends_little_and_still_learns(cluster, train):
    alone, shared = train(model="alone.uleat", steps=205), cluster(2, "--steps=205", "--sync-every=50")
    assert shared["bytes_sent"] == pytest.approx(5 * 4 * shared["parameters"] + 205 * 250, rel=0.05)
    assert shared["val_loss"] < 1.1 * alone.val_loss


@pytest.mark.full
def test_ctrl_c_saves_and_another_count_of_ranks_resumes_it(command, cluster, train):
    with under_way(command(2, "--precision=fp32")) as job:
        job.send_signal(signal.SIGINT)
        assert job.stderr.read().count("Stopped, and saved") == 1 and job.wait() == 130
    Path("alone.uleat").write_bytes(Path("model.uleat").read_bytes())
    steps = uzaleat.load().info()["step"] + 4
    alone = train(model="alone.uleat", steps=steps, precision="fp32")
    assert cluster(3, f"--steps={steps}", "--precision=fp32")["loss"] == pytest.approx(alone.loss, abs=1e-4)
    assert_same_weights("model.uleat", "alone.uleat")


@pytest.mark.parametrize("number", [1, pytest.param(0, marks=pytest.mark.full)])
def test_a_dead_rank_ends_the_job_and_the_checkpoint_resumes(command, train, heard, number):
    with under_way(command(2)) as job:
        os.kill(rank_of(job, number), signal.SIGKILL)
        assert job.wait(PATIENCE)
    with suppress(FileNotFoundError):  # mpiexec may end before the ranks that it has killed
        fcntl.flock(lock := os.open(".model.uleat.drafts", os.O_RDONLY), fcntl.LOCK_EX)
        os.close(lock)
    steps = uzaleat.load().info()["step"] + 1
    assert train(steps=steps, monitor=heard).steps == steps and "Resuming" in heard.notes


@pytest.mark.full
@pytest.mark.parametrize("level", ["multiple", "funneled"])
def test_a_silent_rank_ends_the_job(command, monkeypatch, level):
    monkeypatch.setenv("MPI4PY_RC_THREAD_LEVEL", level)
    hasty = "import uzaleat.cli, uzaleat.training.cluster.network as n; n.MIN_PATIENCE = 3; uzaleat.cli.main()"
    words = command(2)
    with under_way([*words[:3], sys.executable, "-c", hasty, *words[4:]]) as job:
        os.kill(rank_of(job, 1), signal.SIGSTOP)
        assert job.wait(PATIENCE) and "stopped answering" in (said := job.stderr.read())
    assert ("MPI_Abort" in said) == (level == "multiple")


def test_a_rank_whose_mpi_allows_no_threads_is_refused_once(command):
    _, _, _, *words = command(1, "--steps=1")
    ranks = ["-n", "1", *words, ":", "-n", "1", "-env", "MPI4PY_RC_THREAD_LEVEL", "single", *words]
    done = subprocess.run([MPIEXEC, *ranks], capture_output=True, text=True, timeout=PATIENCE)
    assert re.fullmatch(r"error: rank 1, on .* needs MPI_THREAD_FUNNELED .* gives MPI_THREAD_SINGLE; .*\n", done.stderr)
    assert done.returncode and not Path("model.uleat").exists()


def test_a_plugin_joins_through_the_extension_with_no_shared_disk(command, here):
    for folder in ("first", "second"):
        (here / folder).mkdir()
        (here / folder / "counter.py").write_text(COUNTER)
    (here / "first/data.txt").write_text("".join(f"{n} " for n in range(999)))
    _, _, _, *words = command(1, "--plugin=counter.py", "--steps=5", "--sync-every=2", data="data.txt")
    ranks = [
        ["-n", "1", "-wdir", here / folder, "-env", "XDG_CACHE_HOME", here / folder, *words]
        for folder in ("first", "second")
    ]
    done = subprocess.run([MPIEXEC, *ranks[0], ":", *ranks[1]], stdout=subprocess.PIPE, timeout=PATIENCE, check=True)
    weight = float(load_file("first/model.uleat")["plugin.state"].tobytes())
    assert weight == pytest.approx(json.loads(done.stdout)["tokens"] / 2 * (1 + 2) / 2, rel=0.05)
    assert {path.name for path in (here / "second").rglob("*") if path.is_file() and path.suffix != ".pyc"} == {
        "counter.py"
    }


@pytest.mark.full
def test_a_native_plugin_joins(cluster):
    subprocess.run(["c++", "-O2", "-fPIC", "-shared", PLUGINS / "elman/elman.cpp", "-o", "elman.so"], check=True)
    cluster(2, "--model-so=./elman.so", "--steps=100")
    losses = [point["loss"] for point in uzaleat.load(model_so="./elman.so").info()["runs"][0]["losses"]]
    assert losses[-1] < 0.8 * losses[0]


def test_a_plugin_without_the_extension_is_refused_once(cluster):
    said = cluster(2, f"--plugin={PLUGINS}/ngram/uzaleat_ngram/__init__.py", fails=True)
    assert re.fullmatch(r"error: --cluster needs model_get_weight_count, .* lacks; .*\n", said)


@pytest.mark.full
@pytest.mark.parametrize(("rank", "opening"), [("0", "error: "), ("1", "error: rank 1, on ")])
def test_a_fault_in_a_step_ends_the_job(cluster, monkeypatch, rank, opening):
    Path("counter.py").write_text(COUNTER)
    monkeypatch.setenv("FAULT", rank)
    assert re.search(f"(?m)^{opening}.*a planted fault", cluster(2, "--plugin=counter.py", "--steps=99", fails=True))


def test_flags_that_need_or_exclude_a_cluster(train, notes):
    with pytest.raises(uzaleat.UzaleatError, match="add --cluster"):
        train(sync_every=5)
    with pytest.raises(uzaleat.UzaleatError, match="leave out --cluster"):
        uzaleat.forecast(notes, cluster=True)


def test_ranks_without_the_flag_are_told_of_it_once(command):
    words = [word for word in command(2, "--steps=1") if word != "--cluster"]
    assert subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE).stderr.count("add --cluster") == 1


NOISY = """fn forward(tokens) {
    x = embedding(param("embed", [V, H], std = 1), tokens);
    for l = 0, L { x += log_metric("noise", randn_like(x)) * log_metric("n", training_step()); }
    log_metric("ids", training_targets(1));
    return matmul(x, param("head", [H, V]));
}"""


def test_ranks_draw_the_noise_and_log_the_means_of_one_process(cluster, train):
    Path("noisy.gutr").write_text(NOISY)
    cluster(3, "--plugin=noisy.gutr", "--steps=3", "--batch=5", "--log=ranks.jsonl")
    train(plugin="noisy.gutr", steps=3, batch=5, log="alone.jsonl", model="alone.uleat")
    ranks, alone = (map(json.loads, Path(f"{name}.jsonl").read_text().splitlines()) for name in ("ranks", "alone"))
    for theirs, own in zip(ranks, alone, strict=True):
        for name in ("noise", "n", "ids", "loss"):
            assert theirs[name] == pytest.approx(own[name], rel=1e-5, abs=1e-6)
