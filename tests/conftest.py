"""Data, small trained models, and ways to run and follow the program."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from safetensors.numpy import load_file

import uzaleat  # this rebuilds an editable install, once, before any worker starts
from uzaleat.cli import COLLECTED_AFTER
from uzaleat.system.cache import cache_folder
from uzaleat.system.processes import usable_cores

MAX_WORKERS = 8  # each one imports PyTorch
TINY = {"hidden": 32, "layers": 1, "context": 32, "vocab": 300, "batch": 4, "threads": 1}


def pytest_configure():
    gc.set_threshold(COLLECTED_AFTER)  # as the command does


def pytest_xdist_auto_num_workers():
    return min(usable_cores(), MAX_WORKERS)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes a whole file, or all that share what pip installs, so no costly fixture is made twice."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        needs_ops = "op_site" in item.fixturenames or str(parameters.get("name")).startswith("ops/")
        shared = "op_site" if needs_ops else parameters.get("environment")
        item.add_marker(pytest.mark.xdist_group(shared or item.nodeid.partition("::")[0]))


@pytest.fixture(scope="module", autouse=True)
def settled_heap():
    """To search what outlives a file of tests, such as PyTorch, would add a second to each collection."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Mesa's cache stays where it is, so that lavapipe compiles a shader once for all workers and all runs.
        patch.setenv("MESA_SHADER_CACHE_DIR", os.environ.get("MESA_SHADER_CACHE_DIR", str(cache_folder().parent)))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def english():
    return "\n".join(dict.fromkeys(topics.values()))


@pytest.fixture(scope="session")
def notes(tmp_path_factory, english):
    path = tmp_path_factory.mktemp("data") / "notes.txt"
    path.write_text(english[:12_000], "utf-8")
    return path


@pytest.fixture(scope="session")
def other_notes(notes, english):
    path = notes.with_name("other.txt")
    path.write_text(english[12_000:20_000], "utf-8")
    return path


@pytest.fixture
def shakespeare():
    if not (folder := os.environ.get("UZALEAT_TEST_DATA")):
        pytest.skip("UZALEAT_TEST_DATA names no folder of real data")
    return Path(folder, "text", "tinyshakespeare.txt")


@pytest.fixture
def jsonl(here):
    def jsonl(name, rows):
        (here / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return here / name

    return jsonl


@pytest.fixture
def train(here, notes):
    """Trains a tiny model.uleat in the working folder, for five steps unless a length is given."""

    def train(data=notes, **options):
        length = {} if options.keys() & {"epochs", "time"} else {"steps": 5}
        return uzaleat.train(data, **TINY | length | {"sample_every": 0} | options)

    return train


@pytest.fixture(scope="session")
def tiny_flags():
    return [f"--{name}={value}" for name, value in TINY.items()]


@pytest.fixture(scope="session")
def trained(tmp_path_factory, notes):
    """The file of a tiny model of the notes. Tests must not change it."""
    path = tmp_path_factory.mktemp("trained") / "notes.uleat"
    uzaleat.train(notes, model=path, steps=60, **TINY)
    return path


@pytest.fixture(scope="session")
def weight_bits():
    def weight_bits(path="model.uleat"):
        bits = {name: values.tobytes() for name, values in load_file(path).items() if name.startswith("weights.")}
        assert bits
        return bits

    return weight_bits


class Listener(uzaleat.Monitor):
    def __init__(self):
        self.notes, self.warnings, self.steps, self.samples = "", "", [], []

    def note(self, text):
        self.notes += text + "\n"

    def warning(self, text):
        self.warnings += text + "\n"

    def progress(self, progress):
        self.steps.append(progress)

    def sample(self, step, prompt, text):
        self.samples.append(step)


@pytest.fixture
def heard():
    """A monitor that keeps what it is told."""
    return Listener()


@pytest.fixture(scope="session")
def script_path():
    return Path(sys.executable).with_name("uzaleat")


@pytest.fixture
def script(here, script_path):
    """Runs the installed script in the working folder, and checks its exit status."""

    def script(*arguments, status=0, typed="", env=None, **settings):
        settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"} | settings
        command = [script_path, *map(str, arguments)]
        done = subprocess.run(command, input=typed, env=os.environ | (env or {}), timeout=300, **settings)
        assert done.returncode == status, done.stderr
        return done

    return script


@pytest.fixture
def on_ranks(here, script_path):
    """Runs `train --cluster` under mpiexec. Returns the result, or the errors of a run that should fail."""

    def on_ranks(count, fails=False, **options):
        flags = [f"--{name.strip('_').replace('_', '-')}={value}" for name, value in options.items()]
        command = [script_path.with_name("mpiexec"), "-n", str(count), script_path, "train", "--cluster", "--json"]
        done = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=200)
        assert bool(done.returncode) == fails, done.stderr
        return done.stderr if fails else json.loads(done.stdout)

    return on_ranks
