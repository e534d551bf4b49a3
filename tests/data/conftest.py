import json
import os
import random
from pathlib import Path

import pytest

from uzaleat.data import Report, Source, read_records
from uzaleat.data.reading import Reading
from uzaleat.tokenizer.bpe import train_tokenizer

WORDS = ["the", "a", "of", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "quickly.", "Hello,", "world!"]
WORDS += ["it's", "12", "3456", "кот", "дом", "日本語", "🙂"]


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    return home / "uzaleat" / "data"


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text, or a list of rows as JSONL, and returns the path."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def read():
    def read(*paths, **options):
        report = Report()
        return list(read_records(Source(tuple(map(str, paths)), **options), report)), report

    return read


@pytest.fixture
def learn():
    """The examples that are tokenized."""
    return lambda *paths, **options: list(Reading(Source(tuple(map(str, paths)), **options), Report()).examples())


@pytest.fixture(scope="session")
def prose():
    def prose(words, seed=0):
        rng = random.Random(seed)
        return "".join(rng.choice(WORDS) + rng.choice(" " * 8 + "\n") for _ in range(words)).strip() + "\n"

    return prose


@pytest.fixture(scope="session")
def tokenizer(prose):
    return train_tokenizer([prose(2000)], 320)


@pytest.fixture
def real_data():
    if not (folder := os.environ.get("UZALEAT_TEST_DATA")):
        pytest.skip("UZALEAT_TEST_DATA names no folder of real data")
    return Path(folder)
