import os

import pytest

from tests.backends.roster import backend_fixture
from tests.op_packs.installing import register, site_of_both

backend = backend_fixture(slow=["vulkan at the floor"])


@pytest.fixture(scope="session")
def op_site():
    return site_of_both()


@pytest.fixture(autouse=True)
def installed(op_site, monkeypatch):
    monkeypatch.syspath_prepend(op_site)
    monkeypatch.setenv("PYTHONPATH", str(op_site))


@pytest.fixture
def add_pack(tmp_path, op_site, installed, monkeypatch):
    """Installs one more, for this test."""

    def add_pack(pack, **ops):
        register(tmp_path, pack, ops)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", f"{op_site}{os.pathsep}{tmp_path}")

    return add_pack
