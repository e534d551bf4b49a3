"""One preparation of data, and the child process that it runs in.

The parsers and the BPE trainer keep much of the memory that they take, and only a process that ends gives it back.
"""

import json
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uzaleat.data.preparing.allowance import Allowance
from uzaleat.data.reading import RecordTooLargeError
from uzaleat.data.source import Source
from uzaleat.errors import UzaleatError
from uzaleat.system.processes import cause_of_death, start_module

Progress = Callable[[str, float], None]


@dataclass(frozen=True)
class Job:
    source: Source
    tokenizer: dict[str, Any] | None  # None: train one
    vocab: int
    draft: Path
    allowance: Allowance
    masked: bool  # the tokenizer gains a mask token
    tokenizes: bool = True  # else it only trains


@dataclass(frozen=True)
class Measuring:
    source: Source
    enough: float  # bytes of text, after which it stops reading
    memory: int | None
    draft: Path


def run_in_child(job: Job | Measuring, progress: Progress | None) -> dict[str, Any]:
    """Sends the job to the worker's input, and follows the events on its output, a JSON line each, to the result."""
    variables = {
        "TOKENIZERS_PARALLELISM": "true",
        "RAYON_NUM_THREADS": str(job.allowance.threads if isinstance(job, Job) else 1),
        "ARROW_DEFAULT_MEMORY_POOL": "system",  # its own keeps 20 MB more
        "OPENBLAS_NUM_THREADS": "1",
    }
    child = start_module("uzaleat.data.preparing.worker", variables, log := job.draft / "log")
    assert child.stdin and child.stdout
    with suppress(BrokenPipeError), child:  # a child that died early is explained below
        try:
            pickle.dump(job, child.stdin)
            child.stdin.flush()  # and left open: the worker ends when it closes
            for line in child.stdout:
                match json.loads(line) if line.endswith(b"\n") else None:
                    case ["progress", stage, share] if progress:
                        progress(stage, share)
                    case ["too large", text]:
                        raise RecordTooLargeError(text)
                    case ["error", text]:
                        raise UzaleatError(text)
                    case ["result", dict(result)]:
                        return result
            child.wait()
        finally:
            child.kill()
    raise UzaleatError(f"Preparing the data failed: {cause_of_death(child.returncode, log)}.")
