"""Time and memory of preparing large data, and how soon a second run trains: python benchmarks/preparing.py 100 1000"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.parquet

WORDS = 1_000_000
ROWS_AT_ONCE = 2000
GROUP_BYTES = 128e6

# A run with every default, which leaves after its first step.
RUN = """
import os, sys, uzaleat
class Leave(uzaleat.Monitor):
    def progress(self, progress):
        os._exit(0)
uzaleat.train(sys.argv[1], model=sys.argv[2], monitor=Leave())
"""


def rows() -> Iterator[list[dict[str, str]]]:
    """Questions and answers of about 600 bytes together, in made-up words as unevenly common as a language's."""
    rng = np.random.default_rng(0)
    syllables = [first + vowel + last for first in "bdfgklmnprstvw" for vowel in "aeiou" for last in ("", "n", "r")]
    endings = rng.choice(["", ",", ".", ".\n"], WORDS, p=[0.85, 0.08, 0.06, 0.01])
    picks = rng.integers(len(syllables), size=(WORDS, 5)).tolist()
    words = np.array(
        ["".join(syllables[i] for i in picks[n][: len(str(n)) * 2 // 3 + 1]) + endings[n] for n in range(WORDS)], object
    )
    shares = np.cumsum(1 / (np.arange(WORDS) + 2.7) ** 1.2)  # Zipf and Mandelbrot's law
    while True:
        ends = rng.integers(10, 90, 2 * ROWS_AT_ONCE).cumsum()
        drawn = words[np.searchsorted(shares, rng.random(ends[-1]) * shares[-1])]
        texts = [" ".join(part) for part in np.split(drawn, ends[:-1])]
        yield [{"question": q, "answer": a} for q, a in zip(texts[::2], texts[1::2], strict=True)]


def write_jsonl(path: Path, size: float) -> None:
    with path.open("w") as file:
        for some in rows():
            file.writelines(json.dumps(row) + "\n" for row in some)
            if file.tell() >= size:
                return


def write_parquet(path: Path, size: float) -> None:
    tables = map(pyarrow.Table.from_pylist, rows())
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, next(tables).schema) as writer:
        while (left := size - file.tell()) > 0:
            group = [next(tables)]
            while len(group) * group[0].nbytes < min(left, GROUP_BYTES):
                group.append(next(tables))
            writer.write_table(pyarrow.concat_tables(group))


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def resident(pid: int) -> tuple[int, int]:
    """Bytes of a process and its descendants together: now; and at least once, going by one's high-water mark."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        now, most = (int(status.split(name)[1].split()[0]) << 10 for name in ("VmRSS:", "VmHWM:"))
        children = [resident(int(child)) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    except (OSError, IndexError):  # it has just ended
        return 0, 0
    total = now + sum(child[0] for child in children)
    return total, max(total, most, *(now + child[1] for child in children))


def first_step(data: Path, cache: Path, program: str = RUN, argument: str = "model.uleat") -> Cost:
    with tempfile.TemporaryDirectory(dir=data.parent) as folder:
        start, peak = time.perf_counter(), 0
        command = [sys.executable, "-c", program, str(data), argument]
        run = subprocess.Popen(command, cwd=folder, env=os.environ | {"XDG_CACHE_HOME": str(cache)})
        while not (ended := os.wait4(run.pid, os.WNOHANG))[0]:
            time.sleep(0.05)
            peak = max(peak, resident(run.pid)[1])
        run.returncode = os.waitstatus_to_exitcode(ended[1])
    if run.returncode:
        sys.exit(f"training on {data.name} failed")
    return Cost(time.perf_counter() - start, ended[2].ru_utime + ended[2].ru_stime, peak)


def main() -> None:
    writers = {"jsonl": write_jsonl, "parquet": write_parquet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=float, nargs="*", default=[100, 1000], help="sizes of the files on disk")
    parser.add_argument("--formats", nargs="+", choices=writers, default=list(writers))
    options = parser.parse_args()
    print("| Data | First run | Its CPU time | Its peak | Second run | Its CPU time | Its peak |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_jsonl(small := folder / "small.jsonl", 1)
        first_step(small, folder / "cache")  # builds the kernels
        for kind in options.formats:
            for megabytes in options.megabytes:
                writers[kind](data := folder / f"data.{kind}", megabytes * 1e6)
                costs = [first_step(data, folder / "cache") for _ in range(2)]
                cells = [f"{c.seconds:.1f} s | {c.cpu_seconds:.1f} s | {c.peak_bytes / 1e6:.0f} MB" for c in costs]
                print(f"| {data.stat().st_size / 1e6:,.0f} MB of {kind} | {' | '.join(cells)} |", flush=True)
                data.unlink()


if __name__ == "__main__":
    main()
