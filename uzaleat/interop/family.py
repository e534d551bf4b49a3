"""Model families: how a model's settings and weights are called in Hugging Face's checkpoints and in GGUF."""

import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from uzaleat.engine.classifier import HeadForm
from uzaleat.errors import UzaleatError
from uzaleat.interop.config import Config
from uzaleat.interop.gguf.keys import GgufKeys
from uzaleat.interop.options import Computed, Keys, Row, Values
from uzaleat.interop.weights import Stored, Weight
from uzaleat.options import ModelOptions
from uzaleat.packs import Entry, PackError, installed, lookup
from uzaleat.plugins.source import PluginSource
from uzaleat.tracebacks import explained


@dataclass(frozen=True)
class ClassifierHead:
    """The head of a family's class for sequence classification in transformers, and the names of its layers."""

    form: HeadForm = "linear"
    out: str = "score"
    dense: str = ""
    norm: str = ""
    config: Mapping[str, Any] = field(default_factory=dict)  # the keys that give it that form


@dataclass(frozen=True)
class Family:
    """One kind of checkpoint. Its entry point has the name of the checkpoints' `model_type`.

    It is two tables, of `options` and of `weights`. The three functions say what those do not.
    """

    arch: str  # the installed model that runs them
    read_config: Callable[[Config], Values] | None = None
    write_config: Callable[[Values], Keys] | None = None
    stored: Callable[[str], Stored] = Stored  # from the name of a weight that has no row
    prefix: str = ""  # that a checkpoint's names may lack
    tie: tuple[str, str] | None = None  # the checkpoint's embedding and head, which the setting `tied` makes one
    unused: str = ""  # a pattern for the ends of names that are no weights
    _: KW_ONLY
    options: Sequence[Row] = ()
    weights: Sequence[Weight] = ()  # of the rows that match a name, the last counts
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the keys that a config.json leaves out
    architecture: str = ""  # its class in transformers
    gguf: str = ""  # its architecture in llama.cpp; without one, GGUF is neither read nor written
    code: str = ""  # a pattern for the classes in `auto_map` that do only what `arch` does
    twins: Mapping[str, str] = field(default_factory=dict)  # a tensor's second name, which counts if both are there
    carried: Sequence[str] = ()  # tensors that `arch` does not run, such as BERT's pooler, and that exports get back
    classifier: ClassifierHead | None = None  # if transformers has such a class for it

    @property
    def _rows(self) -> list[Row]:
        read = self.read_config
        return [*self.options, Computed(read and (lambda config, _: read(config)), self.write_config)]

    @property
    def writes_config(self) -> bool:
        return bool(self.write_config or (self.options and not self.read_config))

    def values_of(self, config: Config) -> Values:
        config, values = config.over(self.defaults), Values()
        for row in self._rows:
            values |= row.read(config, values)
        return values

    def values_in(self, keys: GgufKeys) -> Values:
        keys.blank, values = keys.blank.over(self.defaults), Values()
        for row in self._rows:
            values |= row.read_gguf(keys, values)
        return values

    def config_of(self, values: Values) -> Keys:
        keys = {"architectures": [self.architecture]} if self.architecture else {}
        return _merged([keys, *(row.write(values) for row in self._rows)])

    def gguf_keys(self, values: Values) -> Keys:
        return _merged([row.write_gguf(values) for row in self._rows])

    def row_of(self, name: str) -> Weight | None:
        return next((row for row in reversed(self.weights) if row.match(name)), None)

    def stored_as(self, name: str, values: Values) -> Stored:
        return row.stored(name, values) if (row := self.row_of(name)) else self.stored(name)


def _merged(written: Sequence[Keys]) -> Keys:
    """The value `...` takes back a key of an earlier row."""
    keys = {key: value for one in written for key, value in one.items()}
    return {key: value for key, value in keys.items() if value is not ...}


class InstalledFamily:
    def __init__(self, entry: Entry) -> None:
        self.model_type, self._entry, self.family = entry.name, entry, entry.load(Family)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Names the pack when its code fails. A deliberate refusal, such as of a setting, passes as it is."""
        try:
            yield
        except UzaleatError:
            raise
        except (Exception, SystemExit) as error:
            raise PackError(f"{self._entry} failed: {explained(error)}") from error

    def source(self) -> PluginSource:
        """The model that runs the family. One in the family's own pack comes before another of that name."""
        own = lookup("model", f"{self._entry.pack}:{self.family.arch}")
        return PluginSource.chosen_by(ModelOptions(arch=own.full_name if own else self.family.arch))


def find_family(model_type: str, title: str) -> InstalledFamily:
    if entry := lookup("family", model_type):
        return InstalledFamily(entry)
    names = [entry.name for entry in installed("family")]
    nearest = max(names, key=lambda name: _likeness(model_type[:60].lower(), name))
    raise UzaleatError(
        f"{title} has the model_type {model_type!r:.60}, for which no family is installed; the nearest by name is "
        f"{nearest}. `uzaleat plugins` lists them all, and `uzaleat new NAME --kind family` starts a pack that adds one"
    )


def _likeness(model_type: str, name: str) -> tuple[bool, float]:
    """A model's variants begin with its name."""
    name = name.removesuffix("_text")
    return model_type.startswith(name), difflib.SequenceMatcher(None, model_type, name).ratio()


def working_families() -> list[InstalledFamily]:
    """The installed families that load. A broken one is left out."""
    families = []
    for entry in installed("family"):
        with suppress(UzaleatError):
            families.append(InstalledFamily(entry))
    return families
