"""Builds plugins as their authors do, each once in a process."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path

from uzaleat.locations import sdk_folder

SOURCES = Path(__file__).parent / "sources"
_SCRATCH = tempfile.TemporaryDirectory()


def library_of(source, *macros, flags=()):
    """With some macros defined. Only a C++ source gets the path of our headers."""
    return _library(SOURCES / source, macros, tuple(flags))


@cache
def _library(source, macros, flags):
    library = Path(tempfile.mkdtemp(dir=_SCRATCH.name), f"lib{'-'.join([source.stem, *macros]).lower()}.so")
    compiler = ["cc"] if source.suffix == ".c" else ["c++", "-std=c++17", f"-I{sdk_folder() / 'include'}"]
    defined = [f"-D{macro}" for macro in macros]
    subprocess.run([*compiler, *defined, *flags, "-fPIC", "-shared", source, "-o", library], check=True)
    return library
