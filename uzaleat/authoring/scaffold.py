"""Makes a new pack from the cookiecutter template, whose table says what each kind has."""

import os
import runpy
import shutil
import tempfile
from collections.abc import Callable
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import Any

from cookiecutter.exceptions import CookiecutterException
from cookiecutter.main import cookiecutter
from packaging.utils import canonicalize_name

from uzaleat.authoring.command_trials import is_reachable
from uzaleat.authoring.reader_trials import is_free_ending
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.locations import template_folder
from uzaleat.options import FilePath
from uzaleat.packs import HOST, KINDS, Entry, installed, with_article
from uzaleat.plugins.gutr import is_callable

# For the kinds whose built-ins have no entry points: whether those leave a name free.
_IS_FREE: dict[str, Callable[[Entry], bool]] = {"op": is_callable, "reader": is_free_ending, "command": is_reachable}


def _answers(name: str, kind: str, lang: str | None, five_functions: bool) -> dict[str, Any]:
    return {"name": name, "kind": kind, "lang": lang or "python", "five_functions": five_functions}


def planned(name: str, kind: str, lang: str | None, five_functions: bool) -> Any:
    """The template's `Pack`, which knows the files, the entry points and the commands to run next."""
    template = runpy.run_path(str(template_folder() / "uzaleat_template.py"))
    kinds, languages = template["KINDS"], template["LANGUAGES"]
    if kind not in kinds:
        raise OptionError(f"--kind must be one of {', '.join(kinds)}, not {kind!r}")
    if kind != "model" and (lang is not None or five_functions):
        flag = "--five-functions" if lang is None else "--lang"
        raise OptionError(f"{flag} is only for a model, and does nothing for {with_article(kind)}; leave it out")
    if kind == "model" and lang not in languages:
        wrong = "; or give --kind for another kind of pack" if lang is None else f", not {lang!r}"
        raise OptionError(f"a model needs --lang, which must be one of {', '.join(languages)}{wrong}")
    try:
        return template["Pack"](_answers(name, kind, lang, five_functions))
    except CookiecutterException as error:
        raise OptionError(str(error)) from error


def _refuse_taken(name: str, pack: Any) -> None:
    """Installing the pack must replace nothing, unless it is an earlier version of that pack."""
    normal, kinds = canonicalize_name(name), [kind for kind in KINDS if KINDS[kind].group in pack.entry_points]
    for kind in kinds:
        if kind in _IS_FREE and not _IS_FREE[kind](Entry(pack.entry, name, "", kind, pack.package, "")):
            raise OptionError(
                f"{pack.entry} is built in, so {with_article(kind)} cannot have that name; choose another"
            )
        for entry in installed(kind):
            gives_way = entry.pack == HOST and KINDS[kind].replaceable
            if canonicalize_name(entry.name) == normal != canonicalize_name(entry.pack) and not gives_way:
                taken = f"{entry.pack} already has {with_article(kind)} called {entry.name}"
                raise OptionError(f"{taken}; choose another name")
    if any(entry.kind in kinds and canonicalize_name(entry.pack) == normal for entry in installed()):
        return
    for package, distributions in packages_distributions().items():
        if normal in map(canonicalize_name, [package, *distributions]):
            raise OptionError(
                f"a pack called {name} would replace the installed {distributions[0]}; choose another name"
            )


def scaffold(
    name: str, lang: str | None = None, five_functions: bool = False, parent: FilePath = ".", *, kind: str = "model"
) -> Path:
    """Makes the folder `name` in `parent`, and returns it. `lang` and `five_functions` are for a model only."""
    _refuse_taken(name, planned(name, kind, lang, five_functions))
    folder = Path(parent, name)
    if os.path.lexists(folder):
        raise UzaleatError(f"{folder} already exists; choose another name, or move it away")
    with tempfile.TemporaryDirectory() as scratch:
        made = cookiecutter(
            str(template_folder()),
            no_input=True,
            extra_context=_answers(name, kind, lang, five_functions),
            output_dir=str(Path(scratch, "packs")),
            default_config={"replay_dir": scratch},  # its record of the answers, by default in the home folder
        )
        shutil.copytree(made, folder)
    return folder
