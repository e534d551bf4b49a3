"""Folders of installed packs, which only the tests that ask for them have on their path."""

import os
import subprocess
import sys


def pip_install(site, *folders):
    pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index", "--no-deps", "--target"]
    subprocess.run([*pip, site, *folders], check=True)
    return site


def write_metadata(site, pack, entry_points, version="1.0", more=""):
    """As pip would. Returns the folder that holds it."""
    (info := site / f"{pack}-{version}.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Name: {pack}\nVersion: {version}\n{more}")
    (info / "entry_points.txt").write_text(entry_points)
    return info


def put_on_path(monkeypatch, site):
    """For this process and the commands that it runs."""
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep if "PYTHONPATH" in os.environ else None)
