"""Finds what installed packs offer, by their entry points. The built-ins are found in the same way.

Listing reads metadata only. A pack is imported when it is named, so a broken one harms only those who name it.
"""

import difflib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, TypeVar

from uzaleat.errors import OptionError, UzaleatError
from uzaleat.tracebacks import explained

T = TypeVar("T")

HOST = "uzaleat"


class Kind(NamedTuple):
    plural: str
    flag: str | None = None  # that chooses one by name
    fold: Callable[[str], str] = str  # names that it makes equal are one
    replaceable: bool = False  # a pack's takes the place of a built-in one of its name

    @property
    def group(self) -> str:
        return f"{HOST}.{self.plural}"


KINDS = {
    "model": Kind("models", "--arch"),
    "op": Kind("ops"),
    "family": Kind("families", replaceable=True),
    "optimizer": Kind("optimizers", "--optimizer"),
    "objective": Kind("objectives", "--objective"),
    "reader": Kind("readers", fold=str.lower, replaceable=True),
    "exporter": Kind("exporters", "--format"),
    "callback": Kind("callbacks", "--callback"),
    "command": Kind("commands"),
}


class PackError(UzaleatError):
    """A pack's own fault."""


def with_article(kind: str) -> str:
    return f"{'an' if kind[0] in 'aeiou' else 'a'} {kind}"


@dataclass(frozen=True, order=True)
class Entry:
    """One thing that a pack offers."""

    name: str
    pack: str
    version: str
    kind: str
    module: str
    attribute: str  # an object in that module, or a file in that package; empty for the module itself
    hosts: tuple[str, ...] = field(default=(), repr=False)  # its requirements that may name uzaLEAT

    def __str__(self) -> str:
        return f"the {self.kind} {self.name} of the pack {self.pack}"

    @property
    def full_name(self) -> str:
        return f"{self.pack}:{self.name}"

    def fault(self, where: str, what: str) -> PackError:
        return PackError(f"{self}, {where}, {what}")

    @contextmanager
    def blamed(self, where: str, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """Around a call of the pack's code, so that a failure names the pack and its line. `passing` are no faults."""
        try:
            yield
        except passing:
            raise
        except (Exception, SystemExit) as error:
            raise self.fault(where, f"failed: {explained(error)}") from error

    def check_host(self) -> None:
        """A pack names the oldest uzaLEAT that it needs in an extra, where pip does not look for it."""
        if self.pack == HOST or not self.hosts:
            return
        from importlib.metadata import version

        from packaging.requirements import Requirement

        with self.blamed("in its metadata"):
            wanted = [one.specifier for one in map(Requirement, self.hosts) if one.name.lower() == HOST]
        if unmet := [one for one in wanted if not one.contains(version(HOST), prereleases=True)]:
            raise PackError(f"{self} needs uzaLEAT {unmet[0]}, and this is {version(HOST)}; install such a version")

    def load(self, expected: type[T]) -> T:
        """Imports its object, which must be an instance of `expected`."""
        self.check_host()
        with self.blamed("as it was imported"):
            found = resolve_name(f"{self.module}:{self.attribute}")
        if not isinstance(found, expected):
            raise self.fault("as it loaded", f"is {self.module}:{self.attribute}, which is no {expected.__name__}")
        return found

    def load_class(self, base: Any) -> Any:
        if not issubclass(found := self.load(type), base):
            what = f"is {self.module}:{self.attribute}, which is no subclass of uzaLEAT's {base.__name__}"
            raise self.fault("as it loaded", what)
        return found

    def file(self, filename: str, package: str | None = None) -> Path | None:
        """A file of the pack. This imports its package."""
        with self.blamed("as it was imported"), suppress(KeyError):  # some editable installs' word for no such file
            resource = files(package or self.module) / filename
            return Path(str(resource)) if resource.is_file() else None
        return None


def _changed_at(folder: str) -> int:
    with suppress(OSError):
        return Path(folder).stat().st_mtime_ns
    return 0


@lru_cache(maxsize=1)
def _scan(search_path: tuple[tuple[str, int], ...]) -> list[Entry]:
    """Once for each state of the search path, whose folders change when pip installs in them."""
    from importlib.metadata import distributions  # a model file that names no pack does not wait for this

    kinds, packs = {kind.group: name for name, kind in KINDS.items()}, dict[str, list[Entry]]()
    for distribution in distributions():
        with suppress(OSError, TypeError, ValueError):  # damaged metadata
            if points := [point for point in distribution.entry_points if point.group in kinds]:
                about = distribution.metadata  # parsed again on each use
                pack, version = about["Name"] + "", about["Version"]
                hosts = tuple(one for one in about.get_all("Requires-Dist", []) if one.lower().startswith(HOST))
                entries = []
                for point in points:
                    module, _, attribute = map(str.strip, point.value.partition(":"))
                    entries.append(Entry(point.name, pack, version, kinds[point.group], module, attribute, hosts))
                packs.setdefault(pack, entries)  # the first on the path is the one that is imported
    offered = [entry for pack, entries in packs.items() if pack != HOST for entry in entries]
    taken = {(x.kind, KINDS[x.kind].fold(x.name)) for x in offered if KINDS[x.kind].replaceable}
    return sorted([*offered, *(x for x in packs.get(HOST, ()) if (x.kind, x.name) not in taken)])


def installed(kind: str | None = None) -> list[Entry]:
    """What the installed packs offer, of one kind or of all. Each has a `name`, `pack`, `version` and `kind`."""
    if kind not in (None, *KINDS):
        raise OptionError(f"there is no kind of pack called {kind!r}; there are: {', '.join(KINDS)}")
    # The working folder changes with every file that is saved, and pip does not install there.
    entries = _scan(tuple((folder, _changed_at(folder) if folder else 0) for folder in sys.path))
    return [entry for entry in entries if kind in (None, entry.kind)]


def installed_models() -> list[Entry]:
    """Those that `--arch` can name."""
    return installed("model")


def installed_ops() -> list[Entry]:
    """Those that packs have added to the tensor functions."""
    return installed("op")


def lookup(kind: str, name: str) -> Entry | None:
    """`name` may be PACK:NAME. It is an error if two packs claim it."""
    fold = KINDS[kind].fold
    found = [entry for entry in installed(kind) if fold(name) in (fold(entry.name), fold(entry.full_name))]
    if len(found) < 2:
        return found[0] if found else None
    if flag := KINDS[kind].flag:
        choices = " or ".join(f"{flag} {entry.full_name}" for entry in found)
        raise UzaleatError(f"{len(found)} packs have {with_article(kind)} called {name!r}; pick one with {choices}")
    packs = " and ".join(entry.pack for entry in found)
    raise UzaleatError(f"the packs {packs} each have {with_article(kind)} called {name!r}; uninstall all but one")


def find(kind: str, name: str, advice: str = "") -> Entry:
    """As `lookup`, but a name that no pack has is an error too."""
    if entry := lookup(kind, name):
        return entry
    names = [entry.name for entry in installed(kind)]
    longer = [other for other in names if other.startswith(name.replace(".", "_") + "_")]
    nearest = longer[:1] or difflib.get_close_matches(name, names, 1)
    advice = advice or "".join(f"; did you mean {near}?" for near in nearest)
    raise UzaleatError(f"no {kind} called {name!r} is installed (there are: {', '.join(names) or 'none'}){advice}")


def require(kind: str, name: str, pack: str, version: str | None, user: object) -> Entry:
    """One that a model file names."""
    if entry := lookup(kind, f"{pack}:{name}"):
        return entry
    raise UzaleatError(f"{user} needs the {kind} {name}; install its pack, {pack} {version or ''}".strip())
