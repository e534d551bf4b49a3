"""What preparing and reading take, by the system's own count, and that it changes no token."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from uzaleat.data import Source, prepare
from uzaleat.data.preparing import allowance
from uzaleat.data.store import DIALOGUE, DOCUMENT
from uzaleat.errors import UzaleatError

PREPARE = """
import sys
from uzaleat.data import Source, prepare
print(prepare(Source((sys.argv[1],)), tokenizer=None, vocab=1024, memory=int(sys.argv[2]) << 20, threads=4).is_lean)
"""
REFUSED = """
import resource, sys
from uzaleat.data import Source, prepare
from uzaleat.errors import UzaleatError
try:
    prepare(Source((sys.argv[1],)), tokenizer=None, vocab=300, memory=100 << 20)
except UzaleatError as error:
    print(error, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10, sep="\\n")
"""
EPOCH = """
import sys
from pathlib import Path
from uzaleat.data import Documents, store
from uzaleat.data.batches.epochs import Epochs
from uzaleat.objectives.next_token import NextTokenBatching
from uzaleat.tokenizer.bpe import train_tokenizer
def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10
folder, tokenizer = Path(sys.argv[1]), train_tokenizer([], 259)
before = peak()
train, _ = Documents(store.TokenStore(folder, tokenizer), store.read_index(folder)).split(0.03, 16_384)
batches = Epochs(NextTokenBatching(train, 256, True), 64, 0, 10_000, None)
while batches.epoch < 0.02:
    next(batches)
print(train.length_quantile(0.5), peak() - before)
"""


def descendants(pid):
    with suppress(OSError):
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            yield int(child)
            yield from descendants(child)


def megabytes(pid):
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
    return 0


def prepared_within(path, memory):
    """The most that the workers held together, and whether the sample was trimmed."""
    with subprocess.Popen([sys.executable, "-c", PREPARE, path, str(memory)], stdout=subprocess.PIPE, text=True) as run:
        peak = 0
        while run.poll() is None:
            peak = max(peak, sum(map(megabytes, descendants(run.pid))))
            time.sleep(0.01)
        assert run.returncode == 0
        return peak, run.stdout.read() == "True\n"


@pytest.mark.full
@pytest.mark.parametrize("memory", [80, 250])
def test_words_that_never_repeat_are_prepared_within_the_memory(write, memory):
    letters = np.random.default_rng(0).choice(list(b"abcdefghijklmnopqrstuvwxyz   "), 2_500_000).astype(np.uint8)
    peak, is_lean = prepared_within(write("a.txt", letters.tobytes()), memory)
    assert 30 < peak < memory and is_lean


@pytest.mark.full
def test_one_row_of_50_megabytes(write, prose):
    peak, _ = prepared_within(
        write("a.jsonl", [{"text": prose(10_000).encode("ascii", "ignore").decode() * 1250}]), 400
    )
    assert 50 < peak < 400


LARGE_RECORDS = {
    "text.jsonl": lambda text: json.dumps({"text": text}),
    "wide.jsonl": lambda text: json.dumps({"prompt": text + "🙂", "answer": "a"}, ensure_ascii=False),
    "array.json": lambda text: json.dumps([{"text": text}]),
    "values.jsonl": lambda text: '{"text": "a", "side": [' + "[]," * (len(text) // 10) + "[]]}",
    "table.csv": lambda text: f"text\n{text}",
}


@pytest.mark.full
@pytest.mark.parametrize("name", LARGE_RECORDS)
def test_a_record_that_does_not_fit_the_memory_is_refused_within_it(write, name):
    path = write(f"folder/{name}", LARGE_RECORDS[name]("one word " * 5_600_000))
    write("folder/other.txt", "It is not skipped, as a fault of the file would be.")
    command = [sys.executable, "-c", REFUSED, Path(path).parent]
    message, peak = subprocess.check_output(command, text=True, timeout=100).splitlines()
    Path(path).unlink()
    assert message.startswith(f"{path}: one record needs more memory") and "--memory" in message
    assert 30 < int(peak) <= 100


def test_a_record_that_fits_only_without_other_processes(write, tokenizer, monkeypatch):
    monkeypatch.setattr(allowance, "TOKENIZING_BYTES", 1 << 20)
    source = Source((write("a.jsonl", [{"text": "a b", "side": "x" * 25_000_000}]),))
    assert allowance.share_out(210 << 20, source.find()[0], 320, 4).processes == 4
    assert prepare(source, tokenizer=tokenizer, memory=210 << 20, threads=4).report.records == 1


def test_a_large_store_stays_on_disk(tmp_path, cache):
    cache.mkdir(parents=True)
    index = np.zeros(3_000_000, DOCUMENT)
    index["start"], index["length"], index["scored"], index["kind"] = np.arange(len(index)) * 16, 15, 15, DIALOGUE
    index.tofile(tmp_path / "index")
    np.ones(len(index) * 16, np.int16).tofile(tmp_path / "tokens")
    (tmp_path / "marks").touch(), (tmp_path / "keys").touch(), (tmp_path / "sequences").touch()
    length, grown = map(int, subprocess.check_output([sys.executable, "-c", EPOCH, tmp_path]).split())
    (tmp_path / "index").unlink(), (tmp_path / "tokens").unlink()
    assert length == 15 and grown < 20  # megabytes, of 147


@pytest.fixture
def mixed(write, prose, monkeypatch):
    monkeypatch.setattr(allowance, "FORKED_DATA_BYTES", 1)
    pairs = [{"prompt": prose(20, seed), "answer": prose(30_000 if seed == 7 else 9, seed)} for seed in range(2000)]
    return Source((write("a.txt", prose(50_000)), write("b.jsonl", pairs)))


def test_neither_processes_nor_memory_change_the_tokens(mixed, tmp_path, monkeypatch):
    stores = []
    for options in {"threads": 1, "memory": 0}, {"threads": 5, "memory": 1 << 30}:
        monkeypatch.setenv("XDG_CACHE_HOME", str(home := tmp_path / str(len(stores))))
        prepare(mixed, tokenizer=None, vocab=300, **options)
        stores.append({path.name: path.read_bytes() for path in home.glob("uzaleat/data/*/*") if not path.suffix})
    assert stores[0] == stores[1] and len(stores[0]) == 5


def test_more_memory_puts_every_core_to_work_on_the_same_tokenizer(mixed):
    def shared(memory, cores):
        return allowance.share_out(memory, mixed.find()[0], 4096, cores)

    assert [shared(megabytes << 20, 16).processes for megabytes in (100, 400, 1000, 4000)] == [1, 3, 10, 16]
    assert len({shared(memory, cores).word_bytes for memory in (None, 400 << 20, 64 << 30) for cores in (1, 64)}) == 1


def test_a_tokenizing_process_that_is_killed(mixed, write, prose, tokenizer, cache):
    def kill_one(*_):
        for worker in descendants(os.getpid()):
            if b"uzaleat.data.preparing.worker" in Path(f"/proc/{worker}/cmdline").read_bytes():
                for process in list(descendants(worker))[:1]:
                    os.kill(process, 9)
                return

    with pytest.raises(UzaleatError, match="one of its processes ended"):
        prepare(Source((write("c.txt", prose(1000) * 1000),)), tokenizer=tokenizer, threads=2, progress=kill_one)
    assert not list(cache.iterdir())


def test_the_tokenizer_follows_from_the_memory_and_not_from_the_cache(write):
    source = Source((write("a.jsonl", json.dumps(" ".join(map(str, range(10**6, 10**6 + 12_000))))),))
    lean, whole, lean_again = (prepare(source, tokenizer=None, vocab=600, memory=memory) for memory in (0, None, 1))
    assert (lean.is_lean, whole.is_lean, lean_again.is_lean) == (True, False, True)
    assert lean.tokenizer == lean_again.tokenizer != whole.tokenizer
