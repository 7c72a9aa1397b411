"""The bytes, files and directories that a lookup in the keyed cache reads as it grows. It needs Linux."""

import argparse
import json
import tempfile
from pathlib import Path
from unittest import mock

import polars as pl

from afrislm.store import caches
from afrislm.store.caches import KeyedCache, compute_text_ids

BATCH_ROWS = 20_000


def make_rows(start: int, stop: int) -> pl.DataFrame:
    numbers = pl.int_range(start, stop, eager=True).alias("value")
    return pl.DataFrame([compute_text_ids(numbers.cast(pl.String), [""] * len(numbers)), numbers])


def count_bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def measure_lookup(cache: KeyedCache, ids: pl.Series) -> dict[str, int]:
    "The bytes read, files opened and directories listed by one lookup of `ids`."
    cache.lookup(ids)  # so that no import is counted
    with (
        mock.patch.object(caches, "_read_footer", wraps=caches._read_footer) as read_footer,
        mock.patch.object(caches, "list_names", wraps=caches.list_names) as list_names,
    ):
        start = count_bytes_read()
        cache.lookup(ids)
        byte_count = count_bytes_read() - start
    return {"bytes": byte_count, "files": len(read_footer.mock_calls), "directories": len(list_names.mock_calls)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000, 10_000_000])
    with tempfile.TemporaryDirectory() as directory:
        cache, row_count = KeyedCache(Path(directory), {"value": pl.Int64}), 0
        missing_ids = make_rows(-10, 0)["id"]  # a missing id is the worst case: it goes down to a leaf
        for target_count in parser.parse_args().rows:
            for start in range(row_count, target_count, BATCH_ROWS):
                cache.add(make_rows(start, min(start + BATCH_ROWS, target_count)))
            row_count, sizes = target_count, [file.stat().st_size for file in Path(directory).rglob("*.parquet")]
            totals = {"rows": row_count, "cache_bytes": sum(sizes), "cache_files": len(sizes)}
            print(json.dumps(totals | measure_lookup(cache, missing_ids)), flush=True)


if __name__ == "__main__":
    main()
