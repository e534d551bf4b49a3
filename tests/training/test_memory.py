"""--memory and --dry-run."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import uzaleat
from uzaleat.graph.ops.quantized_adamw import unpack
from uzaleat.options import bytes_of
from uzaleat.system.memory import MachineMemory, machine_memory
from uzaleat.training.plan import forecast, memory

MIB = 2**20
WIDE = {"hidden": 128, "layers": 3, "context": 128, "batch": 8, "steps": 4}

# A child's peak starts from that of its parent, so a small parent comes between.
WATCHER = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:]).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


@pytest.fixture
def steady(monkeypatch):
    """The tests' own process seems to hold 50 MiB."""
    monkeypatch.setattr(memory, "resident_bytes", lambda: 50 * MIB)


@pytest.fixture
def least(train, steady):
    """The --memory that a refusal asks for."""

    def least(**options):
        with pytest.raises(uzaleat.UzaleatError, match="more than --memory 60M") as refusal:
            train(memory="60M", **options)
        return int(re.search(r"give --memory (\d+)M", str(refusal.value))[1])

    return least


@pytest.fixture
def peak_of(here, notes, script_path):
    def peak_of(*flags):
        command = [sys.executable, "-c", WATCHER, script_path, "train", "--data", notes, "--json", *map(str, flags)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        result, kib = done.stdout.splitlines()
        return int(kib) / 1024, json.loads(result), done.stderr

    return peak_of


@pytest.mark.skipif(sys.platform != "linux", reason="others count in other units")
@pytest.mark.parametrize(
    ("limit", "saving"),
    [
        pytest.param(400, "", marks=pytest.mark.full),
        pytest.param(210, "rows 1 at a time.", marks=pytest.mark.full),
        (160, "state in 8 bits."),
    ],
)
@pytest.mark.full
def test_the_systems_count_stays_under_the_limit_and_near_the_forecast(peak_of, limit, saving):
    flags = ["--hidden=256", "--layers=8", "--context=128", "--batch=2", "--steps=2", "--vocab=300", "--threads=1"]
    flags += [f"--memory={limit}M", "--save-every=0.01s", "--max-tokens=5"]
    rehearsal, told, _ = peak_of(*flags, "--dry-run")
    peak, result, said = peak_of(*flags)
    assert rehearsal < peak < limit
    assert ("To stay within" in said) == bool(saving) and saving in said
    assert told["peak_mb"] == pytest.approx(peak, rel=0.1)
    assert (told["parameters"], told["steps"]) == (result["parameters"], result["steps"])


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="others count in other units")
def test_the_plans_that_were_tried_leave_nothing_behind(peak_of):
    """A deep model has large plans, and a large batch has many ways to be split."""
    flags = ["--hidden=64", "--layers=48", "--context=64", "--batch=32", "--steps=1", "--vocab=300", "--threads=1"]
    peak, _, said = peak_of(*flags, "--memory=200M", "--sample-every=0")
    assert "To stay within" in said and peak < 200


def test_a_split_batch_gives_the_same_update(train, least, heard, notes):
    train(model="whole.uleat", **WIDE | {"steps": 1})
    train(memory=f"{least(**WIDE) + 8}M", monitor=heard, **WIDE | {"steps": 1})
    assert re.search(r"runs a batch of 8 rows [1-4] at a time\.", heard.notes)
    losses = [uzaleat.load(name).evaluate(notes).loss for name in ("whole.uleat", "model.uleat")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_a_refusal_comes_before_any_file_and_names_sizes_that_fit(train, steady, here):
    with pytest.raises(uzaleat.UzaleatError, match=r"needs about [\d,]+ MiB") as refusal:
        train(memory="120M", hidden=768, layers=6)
    assert not any(here.iterdir())
    sizes = {name: int(size) for name, size in re.findall(r"--(hidden|layers|context) (\d+)", str(refusal.value))}
    assert sizes["hidden"] >= 192 and train(memory="120M", steps=1, **sizes).steps == 1


def test_a_trained_model_is_not_advised_to_change_its_sizes(train, steady):
    sizes = {"hidden": 384, "layers": 2, "steps": 1}
    train(**sizes)
    with pytest.raises(uzaleat.UzaleatError, match="train a new --model with --hidden"):
        train(memory="90M", **sizes)


def test_what_could_not_be_kept_to_is_told(train, steady, heard, monkeypatch, jsonl):
    monkeypatch.setattr(memory, "peak_megabytes", lambda: 10**6)
    train(jsonl("new.jsonl", [{"text": f"Row number {n}."} for n in range(50)]), memory="100M", monitor=heard)
    assert "preparing this data may have taken up to 22 MiB more" in heard.warnings
    assert "1,000,000 MiB, which is over --memory 100M" in heard.warnings


def test_a_run_in_8_bits_resumes_to_the_bit_with_or_without_the_flag(train, stop, least, weight_bits):
    limit = f"{least(**WIDE) - 5}M"
    assert f"--memory {limit}" in train(model="straight.uleat", memory=limit, **WIDE).command
    stop(1, memory=limit, **WIDE)
    assert any(name.startswith("optimizer.codes.") for name in load_file("model.uleat"))
    stop(2, memory=limit, **WIDE)
    train(**WIDE)
    assert weight_bits() == weight_bits("straight.uleat")


@pytest.mark.full
def test_a_run_that_resumes_with_less_memory_packs_its_state(stop, least):
    sizes = WIDE | {"hidden": 288, "layers": 1, "batch": 2, "steps": 9}  # with tensors of more than one piece
    stop(2, **sizes)
    before = load_file("model.uleat")
    limit = f"{least(**sizes) - 5}M"
    stop(3, memory=limit, **sizes)
    packed = load_file("model.uleat")
    name = max((key for key in packed if ".codes." in key), key=lambda key: packed[key].size)
    variance = unpack(packed[name], packed[name.replace("codes", "scales")], 1e-8)[1]
    earlier = before[name.replace("codes", "variance")].ravel()
    assert earlier.nbytes > MIB and np.mean(variance >= 0.8 * earlier) > 0.99  # one step fades it by 0.95


def test_the_default_is_what_is_free_and_the_chosen_size_fits_it(train, steady, monkeypatch, english, here):
    (here / "long.txt").write_text(english, "utf-8")
    asked = {"model": "x.uleat", "steps": 100_000, "threads": 1, "vocab": 300}
    monkeypatch.setattr(forecast, "REHEARSAL_SECONDS", 0)
    roomy = uzaleat.forecast("long.txt", **asked)
    monkeypatch.setattr(memory, "machine_memory", lambda: MachineMemory(2**33, 85 * MIB))
    tight = uzaleat.forecast("long.txt", **asked)
    assert tight.parameters < roomy.parameters / 2
    with pytest.raises(uzaleat.UzaleatError, match="the 85 MiB that this machine has free; close other programs"):
        train(hidden=512, layers=4)


@pytest.mark.full
def test_a_dry_run_writes_nothing_and_counts_what_is_left(stop, notes, here):
    options = {"hidden": 32, "layers": 1, "context": 32, "vocab": 300, "batch": 4}
    assert uzaleat.forecast(notes, tokenizer="new.json", steps=7, **options).steps == 7
    assert not any(here.iterdir())
    stop(2)
    before = (here / "model.uleat").read_bytes()
    assert uzaleat.forecast(notes).steps == 3
    assert [file.read_bytes() for file in here.iterdir()] == [before]


@pytest.mark.parametrize(("text", "mib"), [("300M", 300), ("2G", 2048), ("1.5 GiB", 1536), ("350mb", 350)])
def test_sizes_as_people_type_them(text, mib):
    assert bytes_of(text, "memory") == mib * MIB


@pytest.mark.parametrize("text", ["300", 300, "0M", "-1G", "lots", "1,5G"])
def test_a_size_that_is_not_clear(train, text):
    with pytest.raises(uzaleat.UzaleatError, match="--memory must be a size such as 300M"):
        train(memory=text)


V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/memory"


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 910),
        ({"proc/self/cgroup": "0::/", f"{V2}/memory.max": "max"}, 910),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                f"{V2}/a/b/memory.max": "max",
                f"{V2}/a/memory.max": 500 * MIB,
                f"{V2}/a/memory.stat": f"anon {100 * MIB}\nfile {300 * MIB}\n",
            },
            410,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/docker/1\n4:memory:/docker/1",
                f"{V1}/memory.limit_in_bytes": 300 * MIB,
                f"{V1}/memory.stat": f"total_rss {50 * MIB}\ntotal_cache {200 * MIB}\n",
            },
            260,
        ),
    ],
    ids=["no container", "one without a limit", "a limit further up", "version 1"],
)
def test_free_memory_counts_containers_and_not_caches(tmp_path, files, free):
    usual = {"proc/meminfo": "MemFree: 1024 kB\nMemAvailable:  921600 kB\n", "proc/self/status": "RssAnon:\t10240 kB"}
    for name, text in (usual | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert machine_memory(tmp_path).free == free * MIB


@pytest.mark.full
def test_lora_narrows_the_frozen_weights_as_far_as_it_must_and_never_the_only_copy(train, steady, heard, notes):
    train(model="base.uleat", hidden=512, layers=4, steps=1)  # 49 MiB in fp32

    def held_as(limit, **options):
        uzaleat.train(notes, lora=2, steps=1, memory=f"{limit}M", sample_every=0, threads=1, monitor=heard, **options)
        return uzaleat.load(options["model"]).info()["weights"]

    forms = [held_as(limit, from_="base.uleat", model=f"{limit}.uleat") for limit in (140, 110, 92, 80)]
    assert forms == ["fp32", "bf16", "int8", "q4_k, q6_k"]
    assert re.findall(r"frozen weights in (\d+) bits", heard.notes) == ["16", "8", "4"]
    with pytest.raises(uzaleat.UzaleatError, match=r"a copy of its weights be rounded, with --from base\.uleat"):
        held_as(110, model="base.uleat")
    with pytest.raises(uzaleat.UzaleatError, match="add --lora 8"):
        uzaleat.train(notes, from_="base.uleat", memory="140M")
