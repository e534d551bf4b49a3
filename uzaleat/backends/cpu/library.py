"""Loads the C kernels that suit this CPU."""

import functools
import os
import platform
from importlib.resources import files
from typing import Any

import cffi

from uzaleat.errors import UzaleatError

_HERE = files("uzaleat.backends.cpu")

ffi = cffi.FFI()
ffi.cdef((_HERE / "kernels" / "plan.h").read_text())


@functools.cache
def load_kernels(instruction_set: str) -> Any:
    try:
        return ffi.dlopen(str(_HERE / f"libkernels_{instruction_set}.so"))
    except OSError as error:
        raise UzaleatError(
            "the CPU kernels are not built; run make, or install uzaLEAT with pip and start Python outside its "
            f"source folder ({error})"
        ) from error


def instruction_sets() -> list[str]:
    """The instruction sets that this CPU can run, the fastest last."""
    if platform.machine() in ("aarch64", "arm64"):
        return ["neon"]
    baseline = load_kernels("baseline")
    features = baseline.uz_cpu_features()
    upgrades = {"avx2": baseline.UZ_HAS_AVX2, "avx512": baseline.UZ_HAS_AVX512}
    return ["baseline", *(name for name, bit in upgrades.items() if features & bit)]


def chosen_instruction_set(asked: str | None = None) -> str:
    available = instruction_sets()
    wanted = asked or os.environ.get("UZALEAT_ISA") or available[-1]
    if wanted not in available:
        source = "the instruction set" if asked else "UZALEAT_ISA"
        raise UzaleatError(f"{source} is {wanted!r}, but this CPU can run only: {', '.join(available)}")
    return wanted


def has_bf16(instruction_set: str | None = None) -> bool:
    """Whether the kernels of that set can multiply in bf16 on this CPU."""
    return bool(load_kernels(chosen_instruction_set(instruction_set)).uz_has_bf16())
