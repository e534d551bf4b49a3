import gc

import pytest

from tests.native.building import library_of


@pytest.fixture(scope="session")
def build():
    return library_of


@pytest.fixture
def mistaken(monkeypatch):
    """The library of sources/bigram.cpp with a mistake. Only those that show in its symbols need a build."""

    def mistaken(mistake):
        monkeypatch.setenv("BIGRAM_MISTAKE", mistake)
        return library_of("bigram.cpp", *{mistake} & {"INCOMPLETE", "NEWER_ABI", "OLD_VULKAN"})

    return mistaken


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
