"""Finds where the tensors lie in a file of `torch.save`, without torch and without running anything.

A pickle is a program for a stack machine, which may call any function. This machine makes only plain values, and of
all functions it knows the few that make a dictionary or a tensor. A tensor here is a place in the file.
"""

import io
import pickletools
import struct
import warnings
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from uzaleat.modelfile.container import MAX_AXES

MAX_TABLE_BYTES = 2**22  # of the pickle, and of a zip's directory; a tensor takes some 200 of each
MAX_STEPS = 2**20
MAX_NAME_CHARS = 1024

ZIP_OPENING, ZIP_HEADER = b"PK\x03\x04", struct.Struct("<26xHH")  # which ends with the lengths of two fields
OLD_MAGIC = 0x1950A86A20F9469CFC6C  # the first of five pickles, before torch 1.6 wrote zips
WRAPPERS = "state_dict", "model_state_dict", "model", "module"  # where trainers put the weights

# torch's storages, with safetensors' codes and the bytes of a number.
STORAGES = {
    "Double": ("F64", 8),
    "Float": ("F32", 4),
    "Half": ("F16", 2),
    "BFloat16": ("BF16", 2),
    "Long": ("I64", 8),
    "Int": ("I32", 4),
    "Short": ("I16", 2),
    "Char": ("I8", 1),
    "Byte": ("U8", 1),
    "Bool": ("BOOL", 1),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_NUMBERS = "INT", "LONG", "LONG1", "BININT", "BININT1", "BININT2", "BINFLOAT"
_LITERALS = {*_CONSTANTS, *_NUMBERS, "BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE"}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class RefusedError(Exception):
    """A file that may be whole, and is not read. The message goes on from the file's name."""


class Strided(NamedTuple):
    """A tensor in a file. Its start and its strides are in bytes."""

    code: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int


class _Storage(NamedTuple):
    key: str
    code: str
    width: int
    size: int  # in bytes


class _View(NamedTuple):
    storage: _Storage
    tensor: Strided  # which starts within that


class _Kind(NamedTuple):
    code: str
    width: int


def _counts(values: Any) -> tuple[int, ...]:
    if type(values) is not tuple or len(values) > MAX_AXES or not all(type(n) is int and n >= 0 for n in values):
        raise ValueError("a size is no count")
    if max(values, default=0) >= 2**63:
        raise ValueError("a size is too large")
    return values


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> _View:
    if not isinstance(storage, _Storage):
        raise ValueError("a tensor has no storage")
    if any(rest[2:]):  # after requires_grad and the hooks
        raise RefusedError("holds a tensor that is marked as negated or conjugated; save a clone of it")
    start, *strides = (n * storage.width for n in (*_counts((offset,)), *_counts(strides)))
    last = start + sum((n - 1) * stride for n, stride in zip(_counts(shape), strides, strict=True))
    if all(shape) and last >= storage.size:
        raise ValueError("a tensor lies outside its storage")
    return _View(storage, Strided(storage.code, shape, tuple(strides), start))


def _dictionary(items: Iterable[Any] = ()) -> dict[str, Any]:
    """Python 2 gives the items here, and not afterwards."""
    found: dict[str, Any] = {}
    while isinstance(items, list) and items:  # used up, so that one long list cannot be gone through many times
        _set_items(found, items.pop()[:2])
    return found


def _set_items(target: Any, items: list[Any]) -> None:
    """Only text is kept as a key, since other values can take very long to hash."""
    target.update(pair for pair in zip(items[::2], items[1::2], strict=True) if type(pair[0]) is str)


_GLOBALS: dict[str, Callable[..., Any] | _Kind] = {
    "collections.OrderedDict": _dictionary,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, requires_grad, hooks: tensor,
    **{f"torch.{name}Storage": _Kind(*kind) for name, kind in STORAGES.items()},
}


def _not_admitted(what: str) -> RefusedError:
    return RefusedError(
        f"holds more than tensors and dictionaries ({what!r:.100}), and so could run any code as it is read. If you "
        "trust it, load it with torch and save the model's state_dict() alone"
    )


class _Machine:
    """Reads the pickles that follow one another in `data`. Each step takes time only for the values that it uses up."""

    def __init__(self, data: bytes) -> None:
        self.stream, self.storages = io.BytesIO(data), dict[str, _Storage]()
        self._steps = 0

    def load(self) -> Any:
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        with warnings.catch_warnings(action="ignore"):  # of bad escapes in a damaged name
            for operation, argument, _ in pickletools.genops(self.stream):
                self._steps += 1
                if self._steps > MAX_STEPS:
                    raise RefusedError(f"has a pickle of over {MAX_STEPS:,} steps, which is the limit")
                self._step(operation.name, argument[:MAX_NAME_CHARS] if isinstance(argument, str) else argument)
        return self._stack.pop()

    def _take(self, count: int | None = None) -> list[Any]:
        """The last values, or by default those after the last mark."""
        first = self._marks.pop() if count is None else len(self._stack) - count
        taken, self._stack[first:] = self._stack[first:], []
        return taken

    def _step(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "TUPLE" | "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(_TUPLES.get(name))))
            case "APPEND" | "APPENDS":
                items = self._take(1 if name == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if name == "SETITEM" else None)
                _set_items(stack[-1], items)
            case "GLOBAL" | "STACK_GLOBAL":
                path = ".".join(self._take(2)) if argument is None else argument.replace(" ", ".")
                if path not in _GLOBALS:
                    raise _not_admitted(path)
                stack.append(_GLOBALS[path])
            case "REDUCE":  # nothing on the stack can be called but the functions of _GLOBALS
                function, arguments = self._take(2)
                stack.append(function(*arguments[:8]))
            case "BINPERSID":
                stack.append(self._storage(*stack.pop()[:8]))
            case "BUILD":  # the attributes of a state_dict, which list its modules' versions
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if name in _LITERALS:
                stack.append(_CONSTANTS.get(name, argument))
            case _:
                raise _not_admitted(name)

    def _storage(self, _: Any, kind: Any, key: Any, device: Any, count: Any, view: Any = None) -> _Storage:
        if not isinstance(kind, _Kind) or type(key) is not str or view is not None:
            raise ValueError("not a storage")
        storage = _Storage(key, *kind, _counts((count,))[0] * kind.width)
        if self.storages.setdefault(key, storage).size != storage.size:
            raise ValueError("a storage has two sizes")
        return storage


class _Table(io.FileIO):
    """A file of which no long stretch is read. zipfile would take in a directory of any size."""

    def read(self, size: int | None = -1) -> bytes:
        if (size or 0) > MAX_TABLE_BYTES:
            raise RefusedError(f"has a table of contents above its limit of {MAX_TABLE_BYTES >> 20} MiB")
        return super().read(size)

    def at(self, start: int, count: int) -> bytes:
        self.seek(start)
        return self.read(count)


def _zipped(file: _Table) -> tuple[Any, dict[str, range]]:
    """What was saved, and the bytes of each storage."""
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

    def place(name: str) -> range:
        member = members[name]
        if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:
            raise RefusedError("is a compressed or encrypted zip, and torch.save writes neither; unpack it first")
        header = file.at(member.header_offset, ZIP_HEADER.size)
        if not header.startswith(ZIP_OPENING):
            raise ValueError("a member is not where the directory has it")
        start = member.header_offset + ZIP_HEADER.size + sum(ZIP_HEADER.unpack(header))
        return range(start, start + member.file_size)

    def content(name: str) -> bytes:
        return file.at(place(name).start, members[name].file_size)

    if "data.pkl" not in members:
        raise RefusedError("is a zip, but none that torch.save wrote; if it holds a checkpoint, unpack it first")
    if "byteorder" in members:
        _require_little(content("byteorder") == b"little")
    saved = (machine := _Machine(content("data.pkl"))).load()
    places = {key: place(f"data/{key}") for key in machine.storages}
    if any(len(places[key]) != storage.size for key, storage in machine.storages.items()):
        raise ValueError("a storage has another size than its member")
    return saved, places


def _unzipped(file: _Table) -> tuple[Any, dict[str, range]]:
    """The same, where the storages follow the pickles, each after its count."""
    machine = _Machine(file.at(0, MAX_TABLE_BYTES))
    if machine.load() != OLD_MAGIC:
        raise RefusedError("is a pickle, but none that torch.save wrote")
    _, system, saved, keys = (machine.load() for _ in range(4))
    _require_little(system["little_endian"] is True)
    places, end = {}, machine.stream.tell()
    for key in keys:
        storage = machine.storages.pop(key + "")
        if int.from_bytes(file.at(end, 8), "little") * storage.width != storage.size:
            raise ValueError("a storage has another count")
        places[key] = range(end + 8, end := end + 8 + storage.size)
    return saved, places


def _require_little(is_little: bool) -> None:
    if not is_little:
        raise RefusedError("holds big-endian numbers; load it with torch on this machine, and save it again")


def is_pickled(opening: bytes) -> bool:
    """By a file's first nine bytes. In safetensors those are a length, which may look like anything, and a brace."""
    return opening.startswith(ZIP_OPENING) or (opening.startswith(b"\x80") and opening[8:9] != b"{")


def pickled_tensors(path: Path) -> dict[str, Strided]:
    """The tensors by name. Raises ValueError if the file is damaged."""
    try:
        with _Table(path) as file:
            saved, places = (_zipped if file.at(0, len(ZIP_OPENING)) == ZIP_OPENING else _unzipped)(file)
            size = file.seek(0, io.SEEK_END)
        if any(place.stop > size for place in places.values()):
            raise ValueError("it is cut off")
        tables = [saved, *map(saved.get, WRAPPERS)] if isinstance(saved, dict) else []
        tensors = (
            {
                name: view.tensor._replace(start=places[view.storage.key].start + view.tensor.start)
                for name, view in table.items()
                if isinstance(view, _View)
            }
            for table in tables
            if isinstance(table, dict)
        )
        if not (found := max(tensors, key=len, default=None)):
            raise RefusedError("holds no dictionary of tensors; save the model's state_dict()")
    except (AttributeError, LookupError, TypeError, OverflowError, NotImplementedError, OSError) as error:
        raise ValueError("its pickle makes no sense") from error
    except (zipfile.BadZipFile, struct.error) as error:
        raise ValueError("it is no whole zip") from error
    return found
