"""Finds and parses all that a program imports, before any of it runs.

A file is known by a key: its path from the main program's folder, such as `parts/mixer.gutr`. An installed model's
key is its name and a colon, and its own neighbours follow that, as in `gpt:` and `gpt:parts/mixer.gutr`.
The key of the built-in layers is what a program writes to import them.
"""

import posixpath
from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import NamedTuple

from uzaleat.engine import Workspace
from uzaleat.errors import UzaleatError
from uzaleat.graph import ForwardResult, Tensor
from uzaleat.gutr import limits, syntax
from uzaleat.gutr.diagnostics import Frame, error_at, quoted
from uzaleat.gutr.parser import parse_block
from uzaleat.gutr.settings import Settings
from uzaleat.gutr.source import Place, Source

# Starts a model in Python or C++, given the sizes by their GUTR names, and returns its forward pass.
ForeignModel = Callable[[Mapping[str, int], Settings, Workspace], Callable[[Tensor], ForwardResult]]
Finder = Callable[[str], Source | ForeignModel]  # by key; a program reaches nothing but what this gives

LAYERS = "uzaleat:layers.gutr"


def built_in_layers() -> str:
    return (files("uzaleat.models") / "layers.gutr").read_text("utf-8")


class File(NamedTuple):
    source: Source
    top_level: syntax.Block
    imports: "dict[str, File | ForeignModel]"  # by the text in the `import`

    def defines(self, name: str) -> Place | None:
        """Where the top level last does so."""
        return _last_definition(self.top_level, name)


def _last_definition(block: syntax.Block, name: str) -> Place | None:
    for statement in reversed(block):
        match statement:
            case syntax.Assign(target=syntax.Name() as target) if target.name == name:
                return target.place
            case syntax.If() if place := _last_definition(statement.then + statement.otherwise, name):
                return place
    return None


def _key_of(target: str, importer: str) -> str:
    if target == LAYERS:
        return target
    if not target.endswith(".gutr"):
        if "/" in target or target.endswith((".py", ".so")):
            raise UzaleatError("only a `.gutr` file is imported by its path. Install any other model, and name it")
        return f"{target}:"
    model, colon, neighbour = importer.rpartition(":")
    path = posixpath.normpath(posixpath.join(posixpath.dirname(neighbour), target))
    if path.startswith(("/", "../")) or ":" in path or "\\" in path or not path.isprintable():
        raise UzaleatError("an imported file lies in the main program's folder or below it, with `/` between folders")
    return model + colon + path


class Linker:
    def __init__(self, find: Finder) -> None:
        self._find = find
        self._found: dict[str, File | ForeignModel] = {}
        self._open: list[str] = []  # the keys whose own imports are being found
        self._characters = 0

    def link(self, source: Source, key: str = "", frames: tuple[Frame, ...] = ()) -> File:
        self._characters += len(source.text)
        if self._characters > limits.SOURCE_CHARACTERS:
            message = f"a GUTR program has at most {limits.SOURCE_CHARACTERS:,} characters, with its imports"
            raise error_at(Place(source, 0, 0), message, frames)
        file = File(source, parse_block(source), {})
        for node in file.top_level:
            if isinstance(node, syntax.Import):
                file.imports[node.target] = self._import(node, key, frames)
        return file

    def _import(self, node: syntax.Import, importer: str, frames: tuple[Frame, ...]) -> File | ForeignModel:
        try:
            key = _key_of(node.target, importer)
            if key in self._found:
                return self._found[key]
            found = self._find_new(key)
        except UzaleatError as error:
            raise error_at(node.place, f"cannot import {quoted(node.target)}: {error}", frames) from None
        self._open.append(key)
        inner = (Frame(node.target, node.place, "imported"), *frames)
        self._found[key] = self.link(found, key, inner) if isinstance(found, Source) else found
        self._open.pop()
        return self._found[key]

    def _find_new(self, key: str) -> Source | ForeignModel:
        if key in self._open:
            circle = " -> ".join(each.removesuffix(":") for each in [*self._open[self._open.index(key) :], key])
            raise UzaleatError(f"the imports go round in a circle, {circle}")
        if len(self._found) + len(self._open) >= limits.IMPORTS:
            raise UzaleatError(f"a program imports at most {limits.IMPORTS} files and models")
        return self._find(key)
