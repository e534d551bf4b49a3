"""Divides the memory budget of preparing data. The costs are measured on text in which no word comes twice."""

import math
from contextlib import suppress
from dataclasses import dataclass

from uzaleat.data.readers.formats import DataFile
from uzaleat.data.readers.pack_rows import load_reader
from uzaleat.errors import UzaleatError
from uzaleat.system.memory import MemoryCap
from uzaleat.system.processes import allowed_cores
from uzaleat.tokenizer.bpe import sample_bytes

# More buys only more processes, so any machine with this much free trains the same tokenizer.
ENOUGH_MEMORY = 400 << 20
WORKER_BYTES = 40 << 20  # Python, NumPy and the tokenizers library
ARROW_BYTES = 72 << 20
MIN_WORKING_BYTES = 18 << 20
TRAINER_BYTES = 6 << 20
TOKEN_BYTES = 1 << 10  # for each of a loaded tokenizer's tokens
LOADING_TOKEN_BYTES = 1100  # for each while it is parsed
THREAD_BYTES = 2 << 20
FORK_BYTES = 40 << 20
TOKENIZING_BYTES = 40 << 20  # for one process: more is no faster
FORKED_DATA_BYTES = 1 << 20  # for each process: less is not worth one
COST_OF_SAMPLE_BYTE, COST_OF_WORD_BYTE, COST_OF_BATCH_BYTE, COST_OF_KNOWN_WORD = 3, 140, 200, 250
MIN_READING_BYTES = 32 << 20  # the rows of a survey, and what is made of them


@dataclass(frozen=True)
class Allowance:
    word_bytes: int  # of the distinct words that BPE is trained on; only this one can change the result
    batch_bytes: int  # of text tokenized at a time
    known_words: int  # whose ids are remembered
    threads: int
    processes: int  # that tokenize, each with a batch and known words of its own
    reader_bytes: int | None  # of the process that reads, beside those; None for no limit


def memory_cap(most: int, files: list[DataFile]) -> MemoryCap:
    """The cap for the process that reads these files."""
    if _uses_arrow(files):  # loading it reserves far more than it uses
        import pyarrow.parquet  # noqa: F401
    for reader in {file.reader for file in files if file.reader}:  # as may a pack
        with suppress(UzaleatError):  # reading the file will report it
            load_reader(reader)
    return MemoryCap(most, MIN_READING_BYTES)


def _uses_arrow(files: list[DataFile]) -> bool:
    return any(file.format == "parquet" or file.path.suffix.lower() == ".zst" for file in files)


def _fixed_bytes(files: list[DataFile]) -> int:
    return WORKER_BYTES + _uses_arrow(files) * ARROW_BYTES


def least_bytes(files: list[DataFile], vocab: int) -> int:
    """`vocab` is the size of a tokenizer that it must load first, or 0."""
    return _fixed_bytes(files) + max(MIN_WORKING_BYTES, vocab * LOADING_TOKEN_BYTES)


def share_out(memory: int | None, files: list[DataFile], vocab: int, threads: int | None) -> Allowance:
    """Divides `memory`, which is ENOUGH_MEMORY if None. If that is too little, it gives the least that works."""
    usable = ENOUGH_MEMORY if memory is None else memory
    for_training = min(usable, ENOUGH_MEMORY) - _fixed_bytes(files)
    word_bytes = (for_training - TRAINER_BYTES - COST_OF_SAMPLE_BYTE * sample_bytes(vocab)) // COST_OF_WORD_BYTE
    # In coarse steps, so that a little more or less free memory seldom gives another tokenizer.
    half_doublings = int(2 * math.log2(max(word_bytes, 1 << 16)))
    cores = threads or len(allowed_cores())
    worthwhile = sum(file.path.stat().st_size for file in files) // FORKED_DATA_BYTES
    spare = usable - _fixed_bytes(files) - vocab * TOKEN_BYTES
    process_bytes = FORK_BYTES + vocab * TOKEN_BYTES + TOKENIZING_BYTES
    share = min(spare // 2, TOKENIZING_BYTES)  # the other half is for the records in hand
    processes = max(min(cores, worthwhile, (spare - TOKENIZING_BYTES) // process_bytes), 1)
    return Allowance(
        word_bytes=int(2 ** (half_doublings / 2)),
        batch_bytes=max(share // 3 // COST_OF_BATCH_BYTE, 1 << 13),
        known_words=max(share * 2 // 3 // COST_OF_KNOWN_WORD, 1 << 12),
        threads=max(min(cores, spare // 8 // THREAD_BYTES), 1),
        processes=processes,
        reader_bytes=None if memory is None else memory - (processes > 1) * processes * process_bytes,
    )
