"""Vulkan's C API, through the raw layer of the `vulkan` package, which is loaded when it is first used.

That package's wrappers are slow, free what Vulkan still points at, and have constants that are wrong or missing.
"""

import functools
import re
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any

from uzaleat.errors import UzaleatError

Handle = Any  # a Vulkan object, or a C struct

INSTALL_DRIVER = (
    "install your GPU's Vulkan driver (on Debian or Ubuntu: mesa-vulkan-drivers for AMD and Intel, or NVIDIA's own)"
)
_NO_MEMORY = (
    "the GPU has too little free memory; close other programs that use it, choose a smaller model, context or batch, "
    "or leave out --gpu"
)
_FAILURES = {
    "VK_ERROR_OUT_OF_DEVICE_MEMORY": _NO_MEMORY,
    "VK_ERROR_OUT_OF_HOST_MEMORY": _NO_MEMORY,
    "VK_ERROR_TOO_MANY_OBJECTS": _NO_MEMORY,
    "VK_ERROR_INCOMPATIBLE_DRIVER": f"Vulkan has no driver; {INSTALL_DRIVER}",
    "VK_ERROR_LAYER_NOT_PRESENT": "the Khronos validation layer is missing; install vulkan-validationlayers",
    "VK_ERROR_DEVICE_LOST": (
        "the GPU was lost: its driver reset it, or it was unplugged. Run the same command again, which resumes "
        "from the last checkpoint; if this keeps happening, update the driver, lower --batch, or leave out --gpu"
    ),
}


@functools.cache
def _package() -> Any:
    try:
        return import_module("vulkan")
    except ImportError as error:
        raise UzaleatError("the Python package `vulkan` is missing; install it with `pip install vulkan`") from error
    except OSError as error:
        raise UzaleatError(
            f"the Vulkan loader is missing; install it (libvulkan1, or vulkan-loader), and {INSTALL_DRIVER}"
        ) from error


class _Vulkan:
    """`ffi`, and Vulkan's commands and enums by their C names."""

    def __getattr__(self, name: str) -> Any:
        value = _package().ffi if name == "ffi" else getattr(_package().lib, name)
        setattr(self, name, value)
        return value


vk = _Vulkan()

_POINTED_AT: weakref.WeakKeyDictionary[Handle, object] = weakref.WeakKeyDictionary()


def array(c_type: str, items: list[Any]) -> Handle:
    """A C array, which keeps alive whatever its items point at."""
    made = vk.ffi.new(f"{c_type}[]", items)
    _POINTED_AT[made] = items
    return made


@functools.cache
def structure_type(c_type: str) -> int:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z][a-z]+|\d", c_type.removeprefix("Vk"))
    return int(getattr(vk, f"VK_STRUCTURE_TYPE_{'_'.join(words).upper()}"))


def struct(c_type: str, **fields: Any) -> Handle:
    """A pointer to a struct that has an `sType`. Nested structs are dicts."""
    return array(c_type, [{"sType": structure_type(c_type), **fields}])


def strings(names: list[str]) -> Handle:
    return array("char *", [vk.ffi.new("char[]", name.encode()) for name in names])


def text(characters: Handle) -> str:
    return str(vk.ffi.string(characters).decode(errors="replace"))


def check(result: int | None) -> None:
    if result is not None and result < 0:
        name = vk.ffi.string(vk.ffi.cast("VkResult", result))
        raise UzaleatError(_FAILURES.get(name, f"the GPU's driver failed with {name}; update it, or leave out --gpu"))


def output(c_type: str, command: Callable[..., int | None], *arguments: Any) -> Handle:
    """What a command writes through its last argument."""
    place = vk.ffi.new(f"{c_type} *")
    check(command(*arguments, place))
    return place if vk.ffi.typeof(c_type).kind == "struct" else place[0]


def listed(c_type: str, command: Callable[..., int | None], *arguments: Any, typed: bool = False) -> Handle:
    """The array that a command fills when it is called twice. Keep it for as long as its items are used."""
    count = vk.ffi.new("uint32_t *")
    check(command(*arguments, count, vk.ffi.NULL))
    items = vk.ffi.new(f"{c_type}[]", [{"sType": structure_type(c_type)}] * count[0] if typed else count[0])
    check(command(*arguments, count, items))
    return items


def version(major: int, minor: int) -> int:
    return major << 22 | minor << 12
