"""Packs that pip installs into a folder, which only the test that asks for it has on its path."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.packs.conftest import ROOT


@pytest.fixture(scope="session")
def pip_install(tmp_path_factory):
    """Installs an example, and the pack that a page of the docs spells out."""

    def pip_install(example, page):
        source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
        for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S):
            (source / name).write_text(text, "utf-8")
        pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index", "--no-deps", "--target"]
        subprocess.run([*pip, site, ROOT / "examples" / example, source], check=True)
        return site

    return pip_install


@pytest.fixture
def on_path(monkeypatch):
    """For this process and the commands that it runs."""

    def on_path(site):
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep if "PYTHONPATH" in os.environ else None)

    return on_path


@pytest.fixture
def odd_pack(tmp_path_factory, on_path):
    """Writes a pack of one module as pip would, whose class `Odd` has all these names. Returns the module's file."""
    modules = []

    def odd_pack(plural, names, code, pack="odd"):
        site = tmp_path_factory.mktemp("site")
        (info := site / f"{pack}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {pack}\nVersion: 1.0\n")
        points = "".join(f"{name} = {pack}:Odd\n" for name in names.split())
        (info / "entry_points.txt").write_text(f"[uzaleat.{plural}]\n{points}")
        used = {"readers": "Reader", "exporters": "Exporter", "models": "ops"}[plural]
        Path(site, f"{pack}.py").write_text(f"from uzaleat import {used}, UzaleatError\n{code}\n")
        on_path(site)
        modules.append(pack)
        return site / f"{pack}.py"

    yield odd_pack
    for module in modules:
        sys.modules.pop(module, None)
