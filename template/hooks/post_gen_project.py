"""Removes from the new pack what it does not need."""

import shutil
from pathlib import Path

LANG = "{{ cookiecutter.lang }}"

if LANG != "cpp":
    Path("meson.build").unlink()
    shutil.rmtree("include")

for cache in list(Path().rglob("__pycache__")):  # pip compiles the files of an installed template
    shutil.rmtree(cache)
