"""Tells whether an adapter's base is a given model, in whatever quantization each is.

Quantizing leaves a model's vectors, such as its norms, as they are, and any training of all its weights moves them. So
a sample of those must agree to their precision, and a sample of its matrices only roughly.
"""

import base64
import json
import re
from collections.abc import Collection, Mapping

import numpy as np

from uzaleat.engine.quantization import LazyWeight, Values
from uzaleat.graph.quantization import is_bf16
from uzaleat.graph.tensor import Array
from uzaleat.interop.adapters.modules import AdapterFile, Modules, damaged, for_another_base
from uzaleat.modelfile.weights import Read
from uzaleat.monitor import Monitor

FINGERPRINT = "uzaleat.base"  # in an adapter's metadata
VECTORS, MATRICES, LENGTH = 48, 4, 32  # how many weights are sampled, and how many numbers of each
MAX_MOVED = 0.01  # the share of the vectors' numbers that may differ
MAX_DISTANCE = 0.7  # of the matrices' samples, over their norm. Rounding to 2 bits gives 0.3, and another model 1.4
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# What a copy of a model on the hub adds to its name, as in unsloth/Qwen3-4B-unsloth-bnb-4bit.
OF_COPIES = re.compile(r"^meta-|-(unsloth|bnb|mlx|hf|gguf|awq|gptq|\d+bits?|(b?f|fp|int|nf)\d+)\b")


def _sample(values: Values) -> Array:
    """The start of a vector, or a corner of a matrix, which is as quick to read either way round."""
    if len(values.shape) < 2:
        return np.ravel(values)[:LENGTH]
    side = LENGTH // 4
    if isinstance(values, LazyWeight):
        corner = values.matrix[:side][:, :side]
        return np.ravel(corner.T if values.transposed else corner)
    return np.ravel(values[:side, :side])


def fingerprint_of(modules: Modules, read: Read, changed: Collection[str]) -> str:
    """`changed` are the weights that are no longer the base's."""
    vocab, samples = modules.settings["vocab"], {}
    shapes = {name: one.part_shape for one in modules.values() for name in one.parts if name not in changed}
    for axes, count in (1, VECTORS), (2, MATRICES):
        names = sorted(name for name, shape in shapes.items() if len(shape) == axes and vocab not in shape)
        for name in names[:: len(names) // count + 1]:
            if (values := read(name)) is not None:
                samples[name] = base64.b64encode(_sample(values).astype("<f4").tobytes()).decode()
    return json.dumps(samples)


def _precision(numbers: Array) -> float:
    """The most by which rounding to their type has moved them, as a share."""
    return 2.0**-8 if is_bf16(numbers) else 2.0**-11 if np.array_equal(numbers.astype(np.float16), numbers) else 0.0


def _moved(ours: Array, theirs: Array) -> float:
    """The share of them that differ by more than a rounding. Two numbers of one type do so unless they are equal."""
    with np.errstate(over="ignore"):
        first, second = _precision(ours), _precision(theirs)
    binade = np.ldexp(0.5, np.frexp(np.minimum(np.abs(ours), np.abs(theirs)))[1])
    slack = (first + second) * binade * (first != second) + 1e-6 * (1 + np.abs(ours))  # GGUF adds 1 to some norms
    return float(np.mean(~(np.abs(ours - theirs) <= slack)))


def _difference(fingerprint: str, shapes: Mapping[str, tuple[int, ...]], read: Read) -> str | None:
    """How the model differs from the adapter's base, if it does. Raises a ValueError for a damaged fingerprint."""
    try:
        samples = {name: np.frombuffer(base64.b64decode(text), "<f4") for name, text in json.loads(fingerprint).items()}
    except (AttributeError, TypeError, RecursionError) as error:
        raise ValueError("not a table of samples") from error
    pairs: dict[bool, list[tuple[Array, Array]]] = {False: [], True: []}
    for name, theirs in samples.items():
        if (values := read(name) if name in shapes else None) is None:
            return f"this one has no weight {name:.100}"
        if (ours := _sample(values)).shape != theirs.shape:
            return f"this one's {name} has another shape"
        pairs[len(shapes[name]) > 1].append((ours, theirs))
    vectors, matrices = ([*map(np.concatenate, zip(*pairs[kind], strict=True))] for kind in (False, True))
    if vectors and (moved := _moved(*vectors)) > MAX_MOVED:
        return f"{moved:.0%} of a sample of the norms and biases differ from this one's"
    if matrices and not np.linalg.norm(matrices[0] - matrices[1]) <= MAX_DISTANCE * np.linalg.norm(matrices[0]):
        return "the matrices differ from this one's"
    return None


def _plain(name: str) -> str:
    return OF_COPIES.sub("", name.rpartition("/")[2].lower())


def check_base(
    found: AdapterFile, title: str, modules: Modules, read: Read, name: str | None, monitor: Monitor
) -> None:
    """`name` is the model's on the hub, if that is known. A fingerprint knows better than a name."""
    theirs = found.base_name[:200] if HUB_NAME.fullmatch(found.base_name) else ""
    if fingerprint := found.metadata.get(FINGERPRINT):
        try:
            with np.errstate(all="ignore"):
                difference = _difference(fingerprint, modules.declared.shapes, read)
        except ValueError as error:
            raise damaged(title, "the fingerprint of its base cannot be read") from error
        if difference:
            raise for_another_base(title, f"it was made for {theirs}, and " * bool(theirs) + difference)
    elif theirs and not name:
        monitor.note(f"{title} was made for {theirs}; of this model, only the shapes can be compared with that.")
    elif theirs and name and _plain(theirs) != _plain(name):
        raise for_another_base(title, f"it was made for {theirs}, and this is {name}")
