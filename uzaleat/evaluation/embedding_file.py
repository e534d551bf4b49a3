"""The file of `embed --out`: a vector for each text, as JSONL or as NumPy's array. Only some are held at a time."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from uzaleat.evaluation.answer_file import check_new, new_file
from uzaleat.plugins.hookspecs import Reals

Parts = Iterable[tuple[Sequence[str], Reals]]  # some texts, and their vectors


@dataclass(frozen=True)
class Embedded:
    texts: int
    width: int
    seconds: float
    out: str


def _write_jsonl(file: BinaryIO, parts: Parts, shape: tuple[int, int]) -> None:
    for texts, vectors in parts:
        for text, vector in zip(texts, vectors, strict=True):
            line = json.dumps({"text": text, "embedding": shortest(vector)}, ensure_ascii=False)
            file.write(line.encode(errors="backslashreplace") + b"\n")


def _write_npy(file: BinaryIO, parts: Parts, shape: tuple[int, int]) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    file.writelines(vectors.astype("<f4").tobytes() for _, vectors in parts)


WRITERS: dict[str, Callable[[BinaryIO, Parts, tuple[int, int]], None]] = {".jsonl": _write_jsonl, ".npy": _write_npy}


def shortest(vector: Reals) -> list[float]:
    """With the fewest digits that read back as the same float32."""
    return [*map(float, vector.astype(str))]


def check_out(out: Path) -> None:
    check_new(out, WRITERS)


def write_embeddings(out: Path, parts: Parts, shape: tuple[int, int]) -> Embedded:
    began = time.perf_counter()
    with new_file(out, WRITERS) as draft, draft.open("wb") as file:
        WRITERS[out.suffix.lower()](file, parts, shape)
    return Embedded(*shape, time.perf_counter() - began, str(out))
