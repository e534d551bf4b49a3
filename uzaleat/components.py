"""Optimisers, objectives and callbacks: classes from packs, whose fields are their settings."""

import dataclasses
import inspect
import math
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, TypeVar, dataclass_transform, get_type_hints

import msgspec

from uzaleat.errors import OptionError
from uzaleat.options import Setting
from uzaleat.packs import HOST, Entry, require


@dataclass_transform(kw_only_default=True)
class Configurable:
    """A subclass is a dataclass. Each field is a setting, which has a default, and which `--set` can change."""

    _entry: Entry | None = None

    def __init_subclass__(cls) -> None:
        changed = [field.name for field in _fields(cls) if field.name in vars(cls)]  # defaults, perhaps unannotated
        types = {name: get_type_hints(cls, include_extras=True)[name] for name in changed}
        cls.__annotations__ = types | inspect.get_annotations(cls)
        dataclasses.dataclass(kw_only=True, eq=False)(cls)

    def _blamed(self, method: str) -> AbstractContextManager[None]:
        return self._entry.blamed(f"in `{method}`") if self._entry else nullcontext()


Base = TypeVar("Base", bound=Configurable)


def _fields(kind: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(kind) if field.init] if dataclasses.is_dataclass(kind) else []


class Component(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One that a run has chosen, as its model file records it."""

    kind: Annotated[str, msgspec.Meta(pattern="^(optimizer|objective|callback|reader)\\Z")]
    name: str
    pack: str = HOST
    version: str = ""
    settings: dict[str, Setting] = {}

    @classmethod
    def of(cls, entry: Entry, base: type[Configurable]) -> "Component":
        """With its default settings. This imports the pack."""
        defaults: dict[str, Any] = {field.name: field.default for field in _fields(entry.load_class(base))}
        if wrong := [name for name, default in defaults.items() if not isinstance(default, Setting)]:
            raise entry.fault("as it loaded", f"must give its setting `{wrong[0]}` a number, truth or text as default")
        return cls(entry.kind, entry.name, entry.pack, entry.version, defaults)

    def is_named(self, name: str) -> bool:
        return name in (self.name, f"{self.pack}:{self.name}")

    def entry(self, user: object = "this run") -> Entry:
        return require(self.kind, self.name, self.pack, self.version, user)

    def with_settings(self, base: type[Configurable], given: dict[str, Setting]) -> "Component":
        """Each value, which may be text, takes the type of its field."""
        entry, settings = self.entry(), dict(self.settings)
        kind = entry.load_class(base)
        with entry.blamed("in its annotations"):
            types = get_type_hints(kind, include_extras=True)
        for name, value in given.items():
            if name not in [field.name for field in _fields(kind)]:
                raise entry.fault(
                    "as it loaded", f"has no setting {name!r:.40} any more; install version {self.version}"
                )
            try:
                settings[name] = msgspec.convert(value, types[name], strict=False)
                if isinstance(number := settings[name], float) and not math.isfinite(number):
                    raise ValueError("Expected a finite number")
            except (ValueError, TypeError, msgspec.ValidationError) as error:
                raise OptionError(
                    f"--set {self.name}.{name} cannot be {value!r:.40}: {str(error).partition(', got')[0]}"
                ) from error
        return msgspec.structs.replace(self, settings=settings)

    def build(self, base: type[Base]) -> Base:
        entry, settings = self.entry(), self.with_settings(base, self.settings).settings
        kind = entry.load_class(base)
        with entry.blamed("as it was made"):
            instance: Base = kind(**settings)
        instance._entry = entry
        return instance
