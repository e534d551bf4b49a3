"""Model families: how a Hugging Face config and its tensors map to a model. Packs add them by entry point."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

from uzaleat.errors import UzaleatError
from uzaleat.options import ModelOptions
from uzaleat.packs import Entry, PackError, installed, lookup
from uzaleat.plugins.source import PluginSource
from uzaleat.tracebacks import explained

Values = dict[str, Any]  # hidden, layers, vocab and context, and the model's settings
MAX_BYTES = 2**26

Value = TypeVar("Value")

_KINDS = {
    bool: "true or false",
    int: "a whole number above 0",
    float: "a number above 0",
    str: "text",
    list: "a list",
    dict: "an object",
}


def read_text(path: Path, title: str, most_bytes: int = MAX_BYTES) -> str:
    try:
        if path.stat().st_size > most_bytes:
            raise UzaleatError(f"{title} is above its limit of {most_bytes >> 20} MiB")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise UzaleatError(f"cannot read {title}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UzaleatError(f"{title} is cut off or damaged: it is not UTF-8 text") from error


class Config:
    """The options of a config.json. One that is null counts as absent."""

    def __init__(self, values: dict[str, Any], title: str, path: str = "") -> None:
        self.values, self._title, self._path = values, title, path

    @classmethod
    def from_file(cls, path: Path, title: str) -> "Config":
        try:
            values = json.loads(read_text(path, title))
        except (ValueError, RecursionError) as error:
            raise UzaleatError(f"{title} is cut off or damaged: it is not JSON ({error})") from error
        if not isinstance(values, dict):
            raise UzaleatError(f"{title} is damaged: it is not a JSON object")
        return cls(values, title)

    def get(self, name: str, default: Value) -> Value:
        """An option of the default's type. A number must be above 0."""
        value: Any = self.values.get(name)
        kind: type = type(default)
        if value is None:
            return default
        if kind is float and type(value) is int and abs(value) < 2**63:
            value = float(value)
        most = {int: 2**31, float: math.inf}.get(kind)
        is_of_kind = type(value) is kind
        if not is_of_kind or (most and not 0 < value < most):
            raise UzaleatError(f"{self._shown(name)}, which must be {_KINDS[kind]}")
        return cast(Value, value)

    def section(self, name: str) -> "Config":
        """The options within an option."""
        return Config(self.get(name, {}), self._title, f"{self._path}{name}.")

    def expect(self, name: str, *implemented: Any) -> Any:
        """An option that changes the logits. It must have one of these values, and the first is its default."""
        if (value := self.values.get(name)) is not None and value not in implemented:
            self.refuse(name, "it implements " + ", ".join(map(json.dumps, implemented)))
        return implemented[0] if value is None else value

    def refuse(self, name: str, advice: str = "") -> NoReturn:
        raise UzaleatError(f"{self._shown(name)}, which uzaLEAT does not implement" + f"; {advice}" * bool(advice))

    def _shown(self, name: str) -> str:
        return f"{self._title} has {self._path}{name} = {json.dumps(self.values.get(name)):.100}"


class Stored(NamedTuple):
    """How a checkpoint holds one of the model's weights."""

    name: str
    transposed: bool = False
    unit_axes: int = 0  # of length 1, before the others

    def shape(self, ours: tuple[int, ...]) -> tuple[int, ...]:
        return (1,) * self.unit_axes + (ours[::-1] if self.transposed else ours)


@dataclass(frozen=True)
class Family:
    """One kind of checkpoint. Its entry point has the name of the checkpoints' `model_type`."""

    arch: str  # the installed model that runs them
    read_config: Callable[[Config], Values]
    write_config: Callable[[Values], dict[str, Any]] | None = None  # without it, there is no export
    stored: Callable[[str], Stored] = Stored  # from a weight's name in the model
    prefix: str = ""  # that a checkpoint's names may lack
    tie: tuple[str, str] | None = None  # the checkpoint's embedding and head, which the setting `tied` makes one
    unused: str = ""  # a pattern for the ends of names that are no weights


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
    raise UzaleatError(
        f"{title} has the model_type {model_type!r:.60}, and the families that can be imported are "
        f"{', '.join(entry.name for entry in installed('family'))}; a pack can add another"
    )


def working_families() -> list[InstalledFamily]:
    """The installed families that load. A broken one is left out."""
    families = []
    for entry in installed("family"):
        with suppress(UzaleatError):
            families.append(InstalledFamily(entry))
    return families
