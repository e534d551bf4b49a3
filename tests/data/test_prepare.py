import gzip
import os
import select
import signal
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests.data.batches import evaluation_batches
from uzaleat.data import Source, prepare
from uzaleat.data.preparing import corpus
from uzaleat.errors import UzaleatError
from uzaleat.system import cache as cache_module
from uzaleat.tokenizer import Tokenizer
from uzaleat.tokenizer.bpe import train_tokenizer
from uzaleat.training.plan.sizing import vocab_for


def targets(prepared):
    return np.concatenate([batch.targets for batch in evaluation_batches(prepared.documents, 4096, 16)]).tolist()


def test_long_text_gets_the_ids_of_one_encoding(write, prose):
    text = prose(130_000) + "A <|endoftext|> is text.\n"
    events = []
    prepared = prepare(Source((write("a.txt", text),)), tokenizer=None, vocab=300, progress=lambda *e: events.append(e))
    assert targets(prepared) == [*prepared.tokenizer.encode(text), prepared.tokenizer.start_id]
    assert prepared.tokenizer.vocab_size == 300
    assert dict(events) == {"reading": 1, "training the tokenizer": 1, "tokenizing": 1}


def test_the_tokenizer_learns_from_every_file_of_a_corpus_larger_than_its_sample(write, tmp_path):
    words = ["alpha", "bravo", "delta", "tango"]
    for word in words:
        write(f"{word}.txt", f" {word}" * 150_000)
    tokenizer = prepare(Source((str(tmp_path),)), tokenizer=None, vocab=300).tokenizer
    assert [len(tokenizer.encode(f" {word}")) for word in words] == [1] * 4


def test_megabytes_with_no_space(write, tokenizer):
    text = "catdog" * 200_000 + "\n"
    prepared = prepare(Source((write("a.txt", text),)), tokenizer=tokenizer, threads=1)
    assert tokenizer.decode(targets(prepared)) == text


def test_the_same_content_starts_no_child(write, prose, monkeypatch):
    rows = [{"text": prose(300)}, {"text": None}]
    first = prepare(Source((write("a.jsonl", rows),)), tokenizer=None, vocab=300)
    monkeypatch.delattr(corpus, "run_in_child")
    moved = write("elsewhere/b.jsonl", rows)
    for tokenizer in None, Tokenizer.from_dict(first.tokenizer.to_dict()):
        again = prepare(Source((moved,)), tokenizer=tokenizer, vocab=300)
        assert (again.fingerprint, again.tokenizer, targets(again)) == (
            first.fingerprint,
            first.tokenizer,
            targets(first),
        )
        assert again.report.notes() == [f"{moved}:2: skipped: text is missing or null"]


def test_an_edit_of_data_options_or_tokenizer_is_noticed(write, tokenizer):
    path = write("a.jsonl", [{"text": "the cat", "b": "the mat"}])
    status = Path(path).stat()
    assert tokenizer.decode(targets(prepare(Source((path,)), tokenizer=tokenizer))) == "the cat"
    write("a.jsonl", [{"text": "the dog", "b": "the mat"}])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert tokenizer.decode(targets(prepare(Source((path,)), tokenizer=tokenizer))) == "the dog"
    assert tokenizer.decode(targets(prepare(Source((path,), text_key="b"), tokenizer=tokenizer))) == "the mat"
    assert targets(prepare(Source((path,)), tokenizer=train_tokenizer([], 259))) == [*b"the dog", 256]


def test_a_large_file_is_hashed_once_and_an_edit_is_still_noticed(write, monkeypatch):
    monkeypatch.setattr(cache_module, "REHASHED_BYTES", 0)
    path, hashed, whole = Path(write("a.txt", "the cat")), [], cache_module._hash
    monkeypatch.setattr(cache_module, "_hash", lambda path: hashed.append(path) or whole(path))
    for settled_seconds, hashings in (1e9, 2), (-1, 3):
        monkeypatch.setattr(cache_module, "SETTLED_SECONDS", settled_seconds)
        assert cache_module.file_hash(path) == cache_module.file_hash(path) == sha256(b"the cat").hexdigest()
        assert len(hashed) == hashings
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_text("the dog")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert cache_module.file_hash(path) == sha256(b"the dog").hexdigest()


def test_the_vocabulary_goes_by_the_text_however_it_is_packed(write, tmp_path):
    text = "the cat sat\n" * 60_000
    pyarrow.parquet.write_table(pyarrow.table({"text": [text[:1200]] * 600}), tmp_path / "a.parquet")
    paths = write("a.txt", text), write("a.txt.gz", gzip.compress(text.encode())), str(tmp_path / "a.parquet")
    assert [vocab_for(Source((path,))) for path in paths] == [1024] * 3


def test_a_damaged_entry_is_rebuilt_and_old_entries_go(write, tokenizer, cache, monkeypatch):
    source = Source((write("a.txt", "the cat\n"),))
    expected = targets(prepare(source, tokenizer=tokenizer))
    (entry,) = cache.iterdir()
    (entry / "tokens").write_bytes(b"\0\0")
    first = prepare(source, tokenizer=tokenizer)
    assert targets(first) == expected

    (cache / "draft-abandoned").mkdir()
    os.utime(cache / "draft-abandoned", (0, 0))
    monkeypatch.setattr(cache_module, "MAX_BYTES", 1)
    prepare(Source((write("b.txt", "the dog\n"),)), tokenizer=tokenizer)
    (kept,) = cache.iterdir()
    assert kept != entry and targets(first) == expected


def test_failures_are_explained_and_leave_nothing(write, tokenizer, cache, monkeypatch):
    source = Source((write("a.jsonl", '{"text": "a"}\nbroken\n'),), strict=True)
    with pytest.raises(UzaleatError, match=r"a\.jsonl:2"):
        prepare(source, tokenizer=tokenizer)
    with pytest.raises(UzaleatError, match=r"--vocab 256.*at least 259"):
        prepare(source, tokenizer=None, vocab=256)
    with pytest.raises(UzaleatError, match="changed while"):
        growing = Source((write("b.txt", "a\n"),))
        prepare(growing, tokenizer=tokenizer, progress=lambda _, share: share == 1 and write("b.txt", "longer\n"))
    assert not list(cache.iterdir())
    monkeypatch.setenv("XDG_CACHE_HOME", write("not-a-folder", ""))
    with pytest.raises(UzaleatError, match="XDG_CACHE_HOME"):
        prepare(source, tokenizer=tokenizer)


@pytest.mark.parametrize(("sign", "error"), [(signal.SIGKILL, UzaleatError), (signal.SIGINT, KeyboardInterrupt)])
def test_a_child_that_is_signalled(write, prose, cache, monkeypatch, sign, error):
    children, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[0])
    with pytest.raises(error):
        source = Source((write("a.txt", prose(1000) * 200),))
        prepare(source, tokenizer=None, progress=lambda *_: children[0].send_signal(sign))
    assert not list(cache.iterdir())


# It has no __main__ guard. Its child inherits one end of the test's pipe, which so closes only when both have ended.
CALLER = """
import functools, os, subprocess, sys
from uzaleat.data import Source, prepare
print("started", flush=True)
subprocess.Popen = functools.partial(subprocess.Popen, pass_fds=[int(sys.argv[2])])
prepare(Source((sys.argv[1],)), tokenizer=None, progress=lambda *_: os.kill(os.getpid(), int(sys.argv[3])))
"""


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGKILL])
def test_the_child_ends_with_its_parent(write, prose, cache, sign):
    watch, held = os.pipe()
    command = [sys.executable, write("caller.py", CALLER), write("a.txt", prose(1000) * 200), str(held), str(int(sign))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    caller = subprocess.run(command, pass_fds=[held], env=environment, capture_output=True, text=True)
    os.close(held)
    assert select.select([watch], [], [], 60)[0]
    os.close(watch)
    assert (caller.returncode, caller.stdout, list(cache.iterdir())) == (-sign, "started\n", [])


@pytest.mark.full
@pytest.mark.parametrize("name", ["tokens", "index", "marks", "keys", "manifest.bin"])
@pytest.mark.parametrize("rehashed_bytes", [1, 1 << 22])
def test_a_cache_that_has_turned_to_zeros_is_made_again(write, tokenizer, cache, monkeypatch, name, rehashed_bytes):
    monkeypatch.setattr("uzaleat.system.cache.REHASHED_BYTES", rehashed_bytes)
    source = Source((write("a.jsonl", [{"prompt": "the cat", "answer": "sat on the mat"}]),))
    records = list(prepare(source, tokenizer=tokenizer).documents.records(tokenizer))
    (folder,) = (path.parent for path in cache.glob("*/tokens"))
    whole, status = (folder / name).read_bytes(), (folder / name).stat()
    (folder / name).write_bytes(bytes(len(whole)))
    os.utime(folder / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert list(prepare(source, tokenizer=tokenizer).documents.records(tokenizer)) == records
    assert any((folder / name).read_bytes())
