"""Folders that ship inside the package. An editable install has real paths only for files, so each is found by one."""

from importlib.resources import files
from pathlib import Path


def _folder_of(*parts: str) -> Path:
    return Path(str(files("uzaleat").joinpath(*parts))).parent


def sdk_folder() -> Path:
    return _folder_of("sdk", "uzaleat.pc")


def template_folder() -> Path:
    return _folder_of("template", "cookiecutter.json")
