"""Names the plugin or pack whose native code crashed."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

import cffi

_ffi = cffi.FFI()
_ffi.cdef("extern const char *uz_running; void uz_guard(void);")
_guard: Any = _ffi.dlopen(str(files("uzaleat.backends.guard") / "libguard.so"))
_guard.uz_guard()

RUNNING: Any = _ffi.addressof(_guard, "uz_running")  # while it points to a `blame`, a crash is laid there


def blame(who: str, where: str) -> Any:
    """The start of the message, for C."""
    text = "".join(character if character.isprintable() else "?" for character in f"error: {who}, in {where}, ")
    return _ffi.new("char[]", text.encode())


def guarded(function: Callable[..., Any], who: str, where: str) -> Callable[..., Any]:
    text = blame(who, where)

    def call(*arguments: object) -> Any:
        before, RUNNING[0] = RUNNING[0], text
        try:
            return function(*arguments)
        finally:
            RUNNING[0] = before

    return call
