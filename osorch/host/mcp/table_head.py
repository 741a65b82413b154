"""`python table_head.py PATH FILENAME START` prints some rows of a Parquet or .npy file."""

import csv
import resource
import sys
from itertools import islice

lazy import numpy
lazy from pyarrow import parquet

MAX_ROWS = 20
MAX_COLUMNS = 60
MAX_MEMORY_BYTES = 4 * 2**30


def print_array(path: str, start: int) -> None:
    array = numpy.load(path, mmap_mode="r", allow_pickle=False)
    print(f"{array.dtype}, shape {array.shape}; from row {start}:")
    print(array[start : start + MAX_ROWS] if array.ndim else array)


def print_frame(path: str, start: int) -> None:
    table = parquet.ParquetFile(path)
    fields = list(table.schema_arrow)
    names = [field.name for field in fields[:MAX_COLUMNS]]
    batches = table.iter_batches(batch_size=1000, columns=names, use_threads=False)
    rows: list[dict[str, object]] = []
    skip = start
    for batch in batches:
        rows += batch.slice(min(skip, len(batch)), MAX_ROWS - len(rows)).to_pylist()
        skip = max(skip - len(batch), 0)
        if len(rows) == MAX_ROWS:
            break
    print(f"{table.metadata.num_rows} rows, {len(fields)} columns; from row {start}:")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(f"{field.name} ({field.type})" for field in islice(fields, MAX_COLUMNS))
    writer.writerows([str(value)[:100] for value in row.values()] for row in rows)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    path, filename, start = sys.argv[1:]
    (print_array if filename.endswith(".npy") else print_frame)(path, int(start))
