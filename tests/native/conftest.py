"""Builds plugins as their authors do."""

import gc
import subprocess
from pathlib import Path

import pytest

from uzaleat.locations import sdk_folder

SOURCES = Path(__file__).parent / "sources"


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """The library of a source, with some macros defined. Only a C++ source that includes a header gets its path."""
    folder = tmp_path_factory.mktemp("libraries")

    def build(source, *macros, flags=()):
        library = folder / f"lib{'-'.join([Path(source).stem, *macros]).lower()}.so"
        if not library.exists():
            compiler = ["cc"] if source.endswith(".c") else ["c++", "-std=c++17", f"-I{sdk_folder() / 'include'}"]
            defined = [f"-D{macro}" for macro in macros]
            subprocess.run(
                [*compiler, *defined, *flags, "-fPIC", "-shared", SOURCES / source, "-o", library], check=True
            )
        return library

    return build


@pytest.fixture
def calls(here, monkeypatch):
    """Takes the lines that sources/bigram.cpp has logged since it was last asked."""
    gc.collect()  # a model of an earlier test logs its cleanup as it goes
    log = here.parent / f"{here.name}.log"
    monkeypatch.setenv("BIGRAM_LOG", str(log))

    def calls():
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return lines

    return calls
