"""Cuts an op whose tensors are larger than one binding into ops on windows of them.

A buffer can be much larger than what a shader may see of it, so the tensors themselves stay whole.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from uzaleat.backends.vulkan.launch import OCTET, Setting, ceil_div
from uzaleat.backends.vulkan.memory import ALIGNMENT
from uzaleat.graph.origin import GraphError
from uzaleat.graph.plan import ITEM_BYTES, View

MAX_BYTES = 2**31  # so that a shader's indices fit 32 bits
MAX_ELEMENTS = MAX_BYTES // ITEM_BYTES  # likewise, for a broadcast, which takes few bytes


class Window(NamedTuple):
    views: Sequence[View]
    starts: Counter[str]  # where it begins along each named axis


def span(view: View) -> int:
    """The bytes from its first element to its last."""
    return view.block.item_bytes * (
        1 + sum((length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True))
    )


def _sliced(view: View, axis: int, start: int, stop: int) -> View:
    if axis < 0:
        return view
    return replace(view.sliced(axis, start, stop), start=view.start + (start if axis == 0 and view.axis else 0))


def windows(
    setting: Setting, views: Sequence[View], names: Sequence[str], longest: Mapping[str, int] | None = None
) -> Iterator[Window]:
    """`names` has a letter for each axis of each view, as in einsum. Axes named "-", or left unnamed, stay whole.

    No window is longer than `longest` says along an axis.
    """
    limit = min(setting.device.binding_bytes, MAX_BYTES)

    def axis_to_cut(views: Sequence[View]) -> tuple[str, int] | None:
        for view, letters in zip(views, names, strict=True):
            axes = [axis for axis in zip(view.strides, letters, view.shape, strict=False) if axis[1] != "-"]
            for _, letter, length in axes:
                if longest and length > longest.get(letter, length):
                    return letter, length
            if span(view) > limit - ALIGNMENT:
                stride, letter, length = max((axis for axis in axes if axis[2] > 1), default=(0, "", 0))
                if not stride:
                    raise GraphError(
                        f"a tensor of shape {list(view.shape)} is over the {limit:,} bytes that this GPU can bind, and "
                        "this op cannot take it in parts; choose a smaller context or batch, or leave out --gpu"
                    )
                return letter, length
            if axes and math.prod(view.shape) > MAX_ELEMENTS:
                length, letter = max((length, letter) for _, letter, length in axes)
                if length > 1:
                    return letter, length
        return None

    def halved(window: Window) -> Iterator[Window]:
        if not (cut := axis_to_cut(window.views)):
            yield window
            return
        letter, length = cut
        unit = OCTET if length > 2 * OCTET else 4 if length > OCTET else 1  # so that both halves move in vectors
        middle = ceil_div(length, 2 * unit) * unit
        for start, stop in ((0, middle), (middle, length)):
            parts = [_sliced(view, x.find(letter), start, stop) for view, x in zip(window.views, names, strict=True)]
            yield from halved(Window(parts, window.starts + Counter({letter: start})))

    return halved(Window(views, Counter()))


def require_whole(setting: Setting, views: Sequence[View]) -> None:
    """For an op that looks across tokens, and so needs each tensor in one binding."""
    next(windows(setting, views, [""] * len(views)))
