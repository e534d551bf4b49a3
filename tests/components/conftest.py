"""The example optimisers, objective and callback, installed by pip, and packs that a test spells out."""

import json
import sys
from pathlib import Path

import pytest

from tests.gpu.conftest import device as device
from tests.packs.conftest import ROOT
from tests.sites import pip_install, put_on_path, write_metadata
from tests.training.conftest import stop as stop
from tests.training.conftest import stopper as stopper

EXAMPLES = ["optimizers/muon", "optimizers/sgd", "callbacks/tensorboard"]
EXAMPLES += ["objectives/label-smoothing", "objectives/orpo"]
OPENING = """import numpy as np
from dataclasses import replace
from uzaleat import Callback, hookimpl, ops
from uzaleat.objectives import *
from uzaleat.optimizers import *
"""


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    return pip_install(tmp_path_factory.mktemp("site"), *(ROOT / "examples" / name for name in EXAMPLES))


@pytest.fixture
def examples(site):
    """Calling it uninstalls them."""
    with pytest.MonkeyPatch.context() as patch:
        put_on_path(patch, site)
        yield patch.undo


@pytest.fixture
def odd(tmp_path_factory, monkeypatch):
    """Installs the pack odd, whose class `Odd` has the name odd in a group, in place of any earlier one."""

    def odd(plural, code, version="1.0", metadata=""):
        site = tmp_path_factory.mktemp("odd")
        info = write_metadata(site, "odd", f"[uzaleat.{plural}]\nodd = odd:Odd\n", version, metadata)
        (site / "odd.py").write_text(OPENING + code + "\n")
        sys.modules.pop("odd", None)
        put_on_path(monkeypatch, site)
        return info

    yield odd
    sys.modules.pop("odd", None)


@pytest.fixture
def logged():
    return lambda key, path="log.jsonl": [json.loads(line).get(key) for line in Path(path).read_text().splitlines()]
