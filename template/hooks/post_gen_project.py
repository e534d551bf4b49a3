"""Removes from the new pack the files that came out empty, since its kind or language does not need them."""

import shutil
from pathlib import Path

for cache in list(Path().rglob("__pycache__")):  # pip compiles the files of an installed template
    shutil.rmtree(cache)

for path in sorted(Path().rglob("*"), reverse=True):  # a folder comes after its files
    if path.is_file() and not path.read_bytes().strip():
        path.unlink()
    elif path.is_dir() and not any(path.iterdir()):
        path.rmdir()
