"""The trials of `uzaleat check` for a family: a small model must come back from its own export unchanged."""

import json
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from uzaleat.authoring.trials import Bench, UntriedError
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.importing import import_model
from uzaleat.interop import Config, Stored
from uzaleat.interop.family import InstalledFamily
from uzaleat.interop.pretrained import declared_by
from uzaleat.model import load
from uzaleat.options import Setting
from uzaleat.packs import Entry, PackError, lookup
from uzaleat.plugins.sizes import Sizes
from uzaleat.training.train import train

SIZES = {"hidden": 128, "layers": 2, "vocab": 300, "context": 32}
TEXT = " ".join(f"{number} squared is {number**2}." for number in range(200))
STEPS = 3  # after which a weight that starts as zeros has a say in the logits


def _another(value: Setting) -> Setting:
    """Text and zero stay as they are, since no other value of theirs can be guessed."""
    return not value if isinstance(value, bool) else value if isinstance(value, str) else 2 * value


def small_model(bench: Bench, label: str, arch: str, settings: dict[str, Setting]) -> Path:
    data, path = bench.folder / "squares.txt", bench.folder / f"{label}.uleat"
    data.write_text(TEXT)
    options: dict[str, Any] = {"steps": STEPS, "batch": 2, "threads": bench.options.threads, **SIZES}
    options |= {"arch": arch, "settings": settings, "sample_every": 0}
    try:
        train(data, model=path, **options)
    except OptionError:  # a model with no layers refuses that size; any other refusal comes again
        train(data, model=path, **options | {"layers": None})
    return path


class FamilyTrials:
    """Each gives what it saw, or raises UzaleatError."""

    NEEDED: ClassVar[tuple[str, ...]] = ("loading", "config", "round_trip")
    OTHERS: ClassVar[tuple[str, ...]] = ("settings", "gguf")

    def __init__(self, entry: Entry, bench: Bench) -> None:
        self._entry, self._bench = entry, bench
        self._settings: dict[str, Setting] | None = None  # of the model that made the round trip

    def loading(self) -> str:
        lookup("family", self._entry.name)  # no other pack may claim it
        self._installed = InstalledFamily(self._entry)
        self._source = self._installed.source()
        return f"{self._entry} is run by the model {self._source.name}"

    def config(self) -> str:
        family = self._installed.family
        try:
            with self._installed.blamed():
                values = family.values_of(Config({}, "a config with no options"))
        except PackError:
            raise
        except UzaleatError as refusal:
            raise UntriedError(refusal) from refusal
        if lacking := [name for name in SIZES if not isinstance(values.get(name), int)]:
            raise self._entry.fault("in `read_config`", f"gives no whole number for {', '.join(lacking)}")
        sizes = Sizes(**{name: values[name] for name in SIZES})
        settings = {name: value for name, value in values.items() if name not in SIZES}
        weights: dict[tuple[str, int], str] = {}  # by their places in a checkpoint
        for weight in declared_by(self._source, sizes, settings).shapes:
            with self._installed.blamed():
                stored: object = family.stored_as(weight, values)
            if not isinstance(stored, Stored):
                raise self._entry.fault("in `stored`", f"gives {stored!r:.60} for {weight}, and must give a Stored")
            if (first := weights.setdefault((stored.name, stored.part), weight)) != weight:
                raise self._entry.fault("in `stored`", f"gives both {first} and {weight} the name {stored.name}")
        return f"its defaults suit {self._source.name}, and each of the {len(weights):,} weights has a name of its own"

    def _trained(self, label: str, settings: dict[str, Setting]) -> Path:
        return small_model(self._bench, label, f"{self._source.pack}:{self._source.name}", settings)

    def _change_in_round_trip(self, path: Path) -> str | None:
        folder, copy, threads = path.with_suffix(".hf"), path.with_suffix(".copy"), self._bench.options.threads
        with load(path, threads=threads) as model:
            model.export(folder, format="hf")
            if (model_type := json.loads((folder / "config.json").read_text())["model_type"]) != self._entry.name:
                raise UntriedError(f"{self._source.name} is exported with the model_type {model_type}")
            try:
                import_model(folder, model=copy)
            except UzaleatError as error:
                raise self._entry.fault("on its own export", f"failed: {error}") from error
            with load(copy, threads=threads) as imported:
                before, after = ({**one.info()["settings"], **one.info()["sizes"]} for one in (model, imported))
                changed = [name for name in before if before[name] != after[name]]
                ids = model.encode(TEXT)[: SIZES["context"]]
                if np.array_equal(model.logits(ids), imported.logits(ids)):
                    return None
        return ", ".join(f"{name} went from {before[name]} to {after[name]}" for name in changed) or "its logits differ"

    def round_trip(self) -> str:
        if not self._installed.family.writes_config:
            raise UntriedError("it cannot write a config, so there is no export to import")
        if change := self._change_in_round_trip(path := self._trained("model", {})):
            raise self._entry.fault("exported and imported again", f"gives another model: {change}")
        with load(path) as model:
            self._settings = model.info()["settings"]
        return "a small model, exported and imported again, gives the same logits"

    def settings(self) -> str:
        """A setting that the config leaves out comes back as its default, which only another value can show."""
        if self._settings is None:
            raise UntriedError("it made no round trip")
        tried = []
        for index, (name, value) in enumerate(self._settings.items()):
            if (other := _another(value)) == value:
                continue
            try:
                change = self._change_in_round_trip(self._trained(f"setting-{index}", {name: other}))
            except PackError:
                raise
            except UzaleatError:  # the model or the export refuses that value, as it may
                continue
            if change:
                raise self._entry.fault(f"with --set {name}={str(other).lower()}", f"gives another model: {change}")
            tried.append(name)
        if not tried:
            raise UntriedError(f"{self._source.name} has no setting that could be varied")
        return f"it also does so with another {', '.join(tried)}"

    def gguf(self) -> str:
        if not self._installed.family.gguf:
            raise UntriedError("it names no architecture of llama.cpp")
        with load(path := self._trained("for-gguf", {})) as model:
            model.export(path.with_suffix(".gguf"), format="gguf")
        return f"its options and tensors are written as a {self._installed.family.gguf}"
