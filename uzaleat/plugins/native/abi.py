"""The C ABI, as cffi reads it from the one header."""

import re
from typing import Any

import cffi

from uzaleat.locations import sdk_folder

_HEADER = (sdk_folder() / "include" / "uzaleat.h").read_text("utf-8")
DECLARATIONS = re.split(r"/\* (?:BEGIN|END) PLAIN DECLARATIONS.*?\*/", _HEADER)[1]
FUNCTIONS: list[str] = re.findall(r"^\w[\w *]*?\b(model_\w+)\(", DECLARATIONS, re.MULTILINE)

ffi: Any = cffi.FFI()
ffi.cdef(DECLARATIONS)
constants = ffi.dlopen(None)  # enums need no library
