"""Packs that pip installs into a folder, which only the test that asks for it has on its path."""

import re
import sys
from pathlib import Path

import pytest

from tests.packs.conftest import ROOT
from tests.sites import pip_install, put_on_path, write_metadata


@pytest.fixture(scope="module")
def site(request, tmp_path_factory):
    """With the module's `EXAMPLE`, and the pack that its `PAGE` of the docs spells out."""
    source, page = tmp_path_factory.mktemp("source"), (ROOT / "docs" / request.module.PAGE).read_text("utf-8")
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.S):
        (source / name).write_text(text, "utf-8")
    return pip_install(tmp_path_factory.mktemp("site"), ROOT / "examples" / request.module.EXAMPLE, source)


@pytest.fixture(autouse=True)
def installed(site, monkeypatch, here):
    put_on_path(monkeypatch, site)


@pytest.fixture
def odd_pack(tmp_path_factory, monkeypatch):
    """Writes a pack of one module as pip would, whose class `Odd` has all these names. Returns the module's file."""
    modules = []

    def odd_pack(plural, names, code, pack="odd"):
        site = tmp_path_factory.mktemp("site")
        points = "".join(f"{name} = {pack}:Odd\n" for name in names.split())
        write_metadata(site, pack, f"[uzaleat.{plural}]\n{points}")
        used = {"readers": "Reader", "exporters": "Exporter", "models": "ops"}[plural]
        Path(site, f"{pack}.py").write_text(f"from uzaleat import {used}, UzaleatError\n{code}\n")
        put_on_path(monkeypatch, site)
        modules.append(pack)
        return site / f"{pack}.py"

    yield odd_pack
    for module in modules:
        sys.modules.pop(module, None)
