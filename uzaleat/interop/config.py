"""The options of a checkpoint's JSON files, each checked as it is read."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from uzaleat.errors import UzaleatError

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
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise UzaleatError(f"cannot read {title}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UzaleatError(f"{title} is cut off or damaged: it is not UTF-8 text") from error
    if text.startswith("version https://git-lfs"):
        raise UzaleatError(f"{title} is only a pointer of Git LFS; fetch it with `git lfs pull`")
    return text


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
        """An option of the default's type. A number must be above 0, or be the default."""
        value: Any = self.values.get(name)
        kind: type = type(default)
        if value is None:
            return default
        if kind is float and type(value) is int and abs(value) < 2**63:
            value = float(value)
        most = {int: 2**31, float: math.inf}.get(kind)
        is_of_kind = type(value) is kind
        if not is_of_kind or (most and not 0 < value < most and value != default):
            raise UzaleatError(f"{self._shown(name)}, which must be {_KINDS[kind]}")
        return cast(Value, value)

    def section(self, name: str) -> "Config":
        """The options within an option."""
        return Config(self.get(name, {}), self._title, f"{self._path}{name}.")

    def over(self, defaults: Mapping[str, Any]) -> "Config":
        """With those options where it lacks them. One that it has as null stays so."""
        return Config({**defaults, **self.values}, self._title, self._path)

    def expect(self, name: str, *implemented: Any) -> Any:
        """An option that changes the logits. It must have one of these values, and the first is its default."""
        if (value := self.values.get(name)) is not None and value not in implemented:
            self.refuse(name, "it implements " + ", ".join(map(json.dumps, implemented)))
        return implemented[0] if value is None else value

    def refuse(self, name: str, advice: str = "") -> NoReturn:
        raise UzaleatError(f"{self._shown(name)}, which uzaLEAT does not implement" + f"; {advice}" * bool(advice))

    def _shown(self, name: str) -> str:
        return f"{self._title} has {self._path}{name} = {json.dumps(self.values.get(name)):.100}"
