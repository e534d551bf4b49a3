"""Makes a new model pack from the cookiecutter template."""

import os
import re
import shutil
import tempfile
from importlib.metadata import packages_distributions
from pathlib import Path

from cookiecutter.exceptions import CookiecutterException
from cookiecutter.main import cookiecutter

from uzaleat.errors import OptionError, UzaleatError
from uzaleat.locations import template_folder
from uzaleat.options import FilePath
from uzaleat.packs import installed_models

LANGUAGES = ("cpp", "python", "gutr")


def _normal(name: str) -> str:
    """As pip compares names."""
    return re.sub(r"[-_.]+", "-", name).lower()


def _refuse_taken(name: str) -> None:
    """Installing the pack must replace nothing, unless it is an earlier version of that pack."""
    models, normal = installed_models(), _normal(name)
    for model in models:
        if _normal(model.name) == normal != _normal(model.pack):
            raise OptionError(f"{model.pack} already has a model called {model.name}; choose another name")
    if normal in (_normal(model.pack) for model in models):
        return
    for package, distributions in packages_distributions().items():
        if normal in map(_normal, [package, *distributions]):
            raise OptionError(
                f"a pack called {name} would replace the installed {distributions[0]}; choose another name"
            )


def scaffold(name: str, lang: str, five_functions: bool = False, parent: FilePath = ".") -> Path:
    """Makes the folder `name` in `parent`, and returns it."""
    if lang not in LANGUAGES:
        raise OptionError(f"--lang must be one of {', '.join(LANGUAGES)}, not {lang!r}")
    _refuse_taken(name)
    folder = Path(parent, name)
    # Cookiecutter renders the answers themselves, and keeps a record of them, by default in the home folder.
    answers = {"name": "{{" + repr(name) + "}}", "lang": lang, "five_functions": five_functions}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            made = cookiecutter(
                str(template_folder()),
                no_input=True,
                extra_context=answers,
                output_dir=str(Path(scratch, "packs")),
                default_config={"replay_dir": scratch},
            )
        except CookiecutterException as error:
            raise OptionError(str(error)) from error
        if os.path.lexists(folder):
            raise UzaleatError(f"{folder} already exists; choose another name, or move it away")
        shutil.copytree(made, folder)
    return folder
