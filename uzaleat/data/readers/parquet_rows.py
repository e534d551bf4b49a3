"""Parquet as a stream of rows, numbered from 1."""

import os
from collections.abc import Iterator
from typing import IO

from uzaleat.data.readers.rows import BadFileError, Row, check_expansion, check_size

BATCH_BYTES = 1 << 20
MAX_BATCH_ROWS = 256


def parquet_rows(raw: IO[bytes]) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        # With a buffer and no read-ahead, a row group is read page by page, however large it is.
        file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        packed, unpacked = os.fstat(raw.fileno()).st_size, 0
        check_expansion(sum(group.total_byte_size for group in groups), packed)
        check_size(row_bytes := max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0))
        # A time is never text, and one that Python cannot represent would fail its whole batch.
        columns = [
            column.path
            for column in file.schema
            if column.physical_type != "INT96" and column.logical_type.type not in ("DATE", "TIME", "TIMESTAMP")
        ]
        # The sizes above count a repeated value once, so the first row is weighed too.
        if first := next(file.iter_batches(1, columns=columns, use_threads=False), None):
            row_bytes = max(row_bytes, first.nbytes)
        size = min(MAX_BATCH_ROWS, 1 + BATCH_BYTES // (row_bytes + 1))
        number = 1
        for batch in file.iter_batches(size, columns=columns, use_threads=False):
            unpacked += (held := batch.get_total_buffer_size())
            check_expansion(unpacked, packed)
            if held > 16 * BATCH_BYTES:
                check_size(max(batch.slice(row, 1).nbytes for row in range(len(batch))))
            yield from enumerate(batch.to_pylist(), number)
            number += len(batch)
    except MemoryError:  # Arrow's own is an ArrowException too, and no fault of the file
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise BadFileError(f"it cannot be read as Parquet ({cause}). Download or export it again.") from error
