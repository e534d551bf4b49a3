"""The kinds of pack that the template makes. This needs no uzaLEAT, so cookiecutter alone can use the template.

A kind is a row of KINDS and a folder in templates/, with `source.py`, `test.py` and its section of `README.md`.
"""

import keyword
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cookiecutter.exceptions import FailedHookException
from jinja2 import Environment
from jinja2.ext import Extension

TEMPLATE = Path(__file__).resolve().parent
# The suffix of a model's source, and its entry point within the package.
LANGUAGES = {"cpp": ("cpp", ":libmodel.so"), "python": ("py", ".model:Model"), "gutr": ("gutr", ":model.gutr")}


class Kind(NamedTuple):
    group: str  # of its entry point
    attribute: str  # the object in its source.py that the entry point names; empty if it has no source.py
    host: str  # the oldest uzaLEAT that runs it
    description: str
    uses: list[str]  # commands that show it at work; {name} is its entry's name, and {folder} the pack's folder
    dependencies: tuple[str, ...] = ()
    model: str = ""  # the language of a model that comes with it, under the same name
    spelling: Callable[[str], str] = str  # of its entry's name, from the pack's
    example: str = ""  # the name in the pack of its folder's example.gutr or example.txt


_TRAIN = "uzaleat train --arch {name} --data notes.txt --model {name}.uleat"
KINDS = {
    "model": Kind("uzaleat.models", "", "0.1", "A language model", [_TRAIN, "uzaleat chat --model {name}.uleat"]),
    "op": Kind(
        "uzaleat.ops",
        "Op",
        "0.1",
        "A tensor function",
        ["uzaleat train --plugin {folder}/example.gutr --data notes.txt --model {name}.uleat"],
        dependencies=("numpy>=2.0",),
        spelling=lambda name: name.replace("-", "_"),
        example="example.gutr",
    ),
    "family": Kind(
        "uzaleat.families",
        "FAMILY",
        "0.2",
        "A family of Hugging Face checkpoints",
        [
            _TRAIN,
            "uzaleat export --model {name}.uleat --format hf --out {name}-hf",
            "uzaleat import {name}-hf --model imported.uleat",
        ],
        model="gutr",
    ),
    "optimizer": Kind(
        "uzaleat.optimizers",
        "Lion",
        "0.2",
        "An optimiser",
        ["uzaleat train --data notes.txt --optimizer {name} --set beta2=0.9 --model {name}.uleat"],
    ),
    "objective": Kind(
        "uzaleat.objectives",
        "Focal",
        "0.2",
        "A loss function",
        ["uzaleat train --data notes.txt --objective {name} --set gamma=2 --model {name}.uleat"],
    ),
    "callback": Kind(
        "uzaleat.callbacks",
        "LargestWeight",
        "0.2",
        "A training callback",
        ["uzaleat train --data notes.txt --callback {name} --set every=20 --model {name}.uleat"],
        dependencies=("numpy>=2.0",),
    ),
    "reader": Kind(
        "uzaleat.readers",
        "Fortunes",
        "0.2",
        "A reader of training data",
        ["uzaleat data {folder}/example.{name}", "uzaleat train --data {folder}/example.{name} --model {name}.uleat"],
        example="example.{name}",
    ),
    "exporter": Kind(
        "uzaleat.exporters",
        "Safetensors",
        "0.2",
        "An export format",
        [
            "uzaleat train --data notes.txt --model {name}.uleat",
            "uzaleat export --model {name}.uleat --format {name} --out {name}.safetensors",
        ],
        dependencies=("numpy>=2.0", "safetensors>=0.4"),
    ),
    "command": Kind(
        "uzaleat.commands",
        "command",
        "0.2",
        "A command",
        ["uzaleat train --data notes.txt", 'uzaleat {name} "Once upon a"'],
        dependencies=("click>=8.2", "numpy>=2.0"),
    ),
}


class Refusal(FailedHookException):
    """Of a kind that cookiecutter shows without a traceback."""


def package_name(name: str) -> str:
    if len(name) > 64 or not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        raise Refusal(
            f"{name!r} cannot name a pack; use up to 64 ASCII letters and digits, a letter first, "
            "with - or _ between words, such as my-model"
        )
    package = name.lower().replace("-", "_")
    if package in {"uzaleat", "test", *keyword.kwlist, *sys.stdlib_module_names}:  # the list leaves out `test`
        owner = "uzaLEAT" if package == "uzaleat" else "Python"
        raise Refusal(f"{owner} itself uses the name {package}; choose another, such as my-{name}")
    return package


class Pack:
    """All that follows from the answers. An empty file name stands for a file that the pack does not have."""

    def __init__(self, answers: Mapping[str, Any]) -> None:
        name, kind, lang, five_functions = (answers[key] for key in ("name", "kind", "lang", "five_functions"))
        if kind not in KINDS:
            raise Refusal(f"the kind must be one of {', '.join(KINDS)}, not {kind!r}")
        if kind != "model" and (lang != "python" or five_functions):
            raise Refusal("only a model has a choice of language, or five functions; leave those as they are")
        self.kind, self.package = KINDS[kind], package_name(name)
        self.entry = self.kind.spelling(name)
        self.example_file = self.kind.example.format(name=self.entry)
        self.needs_notes = any("notes.txt" in line for line in self.kind.uses)
        self.dependencies = list(self.kind.dependencies)
        self.entry_points: dict[str, str] = {}  # by group
        self.source_file = self.model_file = self.model_source = ""
        if self.kind.attribute:
            self.source_file = f"{kind}.py"
            self.entry_points[self.kind.group] = f"{self.package}.{kind}:{self.kind.attribute}"
        if model := lang if kind == "model" else self.kind.model:
            suffix, target = LANGUAGES[model]
            self.model_file = f"model.{suffix}"
            stem = "family" if kind == "family" else "five_functions" if five_functions else "forward"
            self.model_source = f"models/{stem}.{suffix}"
            self.entry_points[KINDS["model"].group] = self.package + target
            self.dependencies += ["numpy>=2.0"] * (five_functions and model == "python")
        self.is_native = model == "cpp"
        self.source = f"src/{self.package}/{self.source_file or self.model_file}"  # the file to edit first

    def commands(self, folder: str) -> list[str]:
        """From the pack in that folder to seeing it at work."""
        lines = ["pip install {folder}", "uzaleat check {name}", *self.kind.uses]
        return [line.format(name=self.entry, folder=folder) for line in lines]


def text_of(path: str) -> str:
    """A file as it is, with no rendering. The path starts at the template, and the SDK lies beside that."""
    return (TEMPLATE / path).read_text("utf-8").removesuffix("\n")


class Functions(Extension):
    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        environment.globals.update(pack_of=Pack, text_of=text_of)
