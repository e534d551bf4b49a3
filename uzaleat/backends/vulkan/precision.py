"""The choices that are timed on the user's device, once: the precision, and the tile of a large matmul.

A driver may list what its hardware only emulates, and a device's limits say that a tile fits, not that it is fast.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast, get_args

import numpy as np

from uzaleat.backends.vulkan.devices import DeviceInfo
from uzaleat.backends.vulkan.tuning import BREADTH, has_int8, has_matrices, sizes_for
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.graph import Tensor
from uzaleat.graph.ops.leaves import Constant, Variable
from uzaleat.graph.ops.matmul import Contract, matmul
from uzaleat.graph.ops.quantized import QuantizedLayout, QuantizedMatmul
from uzaleat.graph.ops.views import transpose
from uzaleat.graph.plan import Precision, Program
from uzaleat.graph.tensor import Array

WORTHWHILE = 1.2  # how many times faster fewer bits must be
BETTER_TILE = 1.02  # likewise, a tile than the usual one
WIDTH = 1024
PROBE_SHARE = 1 / 32  # of the memory, for one tensor; each entry has a few
LOADING_SECONDS = 5.0  # after which no further tile is compiled
RACE_SECONDS, MIN_LAPS = 1.0, 3  # an idle GPU takes a while to raise its clock


class Entry(NamedTuple):
    """A way to compute the probe."""

    device: DeviceInfo
    precision: Precision


class Timed(NamedTuple):
    seconds: float
    result: bytes


Timer = Callable[[Sequence[Entry], bool], Sequence[Timed]]  # on a probe whose matrix is quantized, or is not


def probe(device: DeviceInfo, quantized: bool) -> tuple[list[Tensor], dict[str, Array]]:
    """A layer's products in training, and the values of their variables."""
    weights = np.random.default_rng(0).random((WIDTH, WIDTH), np.float32) - 0.5
    room = int(PROBE_SHARE * min(device.memory_bytes, device.free_bytes)) // weights[0].nbytes
    values = {"x": np.resize(weights, (max(1, min(256 * BREADTH[device.kind], room)), WIDTH))}
    x = Variable("x", values["x"].shape)()
    if quantized:
        layout = QuantizedLayout("q8_0", WIDTH, WIDTH)
        parts = [Constant(part)() for part in layout.pack(weights).values()]
        return [QuantizedMatmul(layout, transposed=True)(QuantizedMatmul(layout)(x, *parts), *parts)[0]], values
    y = matmul(x, w := Variable("w", weights.shape)())
    return [matmul(y, transpose(w))[0], Contract()(x, y)[0]], values | {"w": weights}


def race(programs: Iterable[Program]) -> list[Timed]:
    """They take turns, and each has its best time. There are two at least, and fewer than all if loading lasts."""
    loaded, until = list[Program](), time.perf_counter() + LOADING_SECONDS
    for program in programs:
        loaded.append(program)
        if len(loaded) > 1 and time.perf_counter() > until:
            break
    best, laps, until = [Timed(math.inf, b"")] * len(loaded), 0, time.perf_counter() + RACE_SECONDS
    while laps < MIN_LAPS or time.perf_counter() < until:
        for place, program in enumerate(loaded):
            began = time.perf_counter()
            outputs = program.run({}, {})
            best[place] = min(best[place], Timed(time.perf_counter() - began, b"".join(map(bytes, outputs))))
        laps += 1
    return best


def has_half(device: DeviceInfo) -> bool:
    return device.has_fp16 or has_matrices(device)


def _may_time(device: DeviceInfo) -> bool:
    return device.kind != "software"  # which is for tests


def is_faster(narrower: Precision, wider: Precision, device: DeviceInfo, timer: Timer | None) -> bool | None:
    """None if that is not known."""
    file = device.cache_file(f"{narrower}-or-{wider}")
    if not (choice := file.read()) and timer and _may_time(device):
        narrow, wide = timer([Entry(device, narrower), Entry(device, wider)], narrower == "int8")
        file.write(choice := (narrower if narrow.seconds * WORTHWHILE < wide.seconds else wider).encode())
    return choice == narrower.encode() if choice else None


def resolve(asked: str, device: DeviceInfo, timer: Timer | None) -> Precision:
    """With no `timer`, `auto` is what was remembered, or else half on cooperative matrices."""
    if asked not in ("auto", *get_args(Precision)):
        raise OptionError(f"--precision must be auto, fp32, half or int8, not {asked!r}")
    needs = {"half": (has_half, "fp16 arithmetic"), "int8": (has_int8, "integer dot products")}
    if asked in needs and not needs[asked][0](device):
        raise UzaleatError(
            f"--precision {asked} needs {needs[asked][1]}, which {device.name} lacks under {device.driver}; "
            "use --precision fp32, or update the driver"
        )
    if asked != "auto":
        return cast(Precision, asked)
    pays = has_half(device) and is_faster("half", "fp32", device, timer)
    return "half" if pays or (pays is None and not timer and has_matrices(device)) else "fp32"


def with_fastest_tile(device: DeviceInfo, timer: Timer | None) -> DeviceInfo:
    """One that changes any bit is passed over."""
    fitting = (tile for tile in sizes_for(device).candidates if tile.fits(device))
    file, choices = device.cache_file("tile"), [replace(device, tile=tile) for tile in ((), *fitting)]
    if not (choice := file.read()) and timer and _may_time(device):
        usual, *others = timer([Entry(one, "fp32") for one in choices], False)
        seconds = [usual.seconds / BETTER_TILE, *(x.seconds if x.result == usual.result else math.inf for x in others)]
        file.write(choice := str(choices[seconds.index(min(seconds))].tile).encode())
    return next((one for one in choices if str(one.tile).encode() == choice), choices[0])
