"""Growth of near deduplication with the row count: CPU time, peak memory, work counts and missed duplicates.

`python -m benchmarks.growth [CASE[:UNIT]]... [--rows 100000 1000000] [--max-records N] [--skip-misses]`
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl

from afrislm.curate import minhash, near
from afrislm.curate.near import (
    Near,
    compute_sketches,
    find_candidate_links,
    get_partition_count,
    iter_row_sets,
    verify_candidates,
)
from afrislm.curate.similarity import build_jaccard_index, search_jaccard_index
from benchmarks import corpora
from benchmarks.templates import TEMPLATES, generate_pairs

SHARD_ROWS, MISS_SAMPLE_ROWS = 100_000, 10_000
DEFAULT_CASES = [*TEMPLATES, "real", "mixed", "identical:tokens", "weather:tokens", "real:tokens"]


@contextmanager
def count_work() -> Iterator[Counter]:
    """Count the pairs that the bands and the prefix trie compare, and the bytes read from sketches and links."""
    counts = Counter()
    read_columns, join_records, add_sets = near._read_columns, minhash.join_records, near.Deduplicator.add_sets

    def read_counted(frame_or_path, columns):
        frame = read_columns(frame_or_path, columns)
        counts["bytes_read"] += frame.estimated_size() * isinstance(frame_or_path, Path)
        return frame

    def join_counted(records, *arguments):
        retained, comparison_count = join_records(records, *arguments)
        counts["comparisons"] += comparison_count
        counts["max_records"] = max(counts["max_records"], len(records))
        return retained, comparison_count

    def add_counted(deduplicator, sets):
        before = deduplicator.candidate_count
        result = add_sets(deduplicator, sets)
        counts["comparisons"] += deduplicator.candidate_count - before
        return result

    with (
        patch.object(near, "_read_columns", read_counted),
        patch.object(minhash, "join_records", join_counted),
        patch.object(near.Deduplicator, "add_sets", add_counted),
    ):
        yield counts


def generate_shards(case: str, row_count: int) -> Iterator[pl.DataFrame]:
    """`real` is recombined real text. In `mixed`, half of the rows are real and the others use all templates."""
    starts = range(0, row_count, SHARD_ROWS)
    if case in TEMPLATES:
        yield from (generate_pairs(case, min(SHARD_ROWS, row_count - start), start) for start in starts)
        return
    real_pairs = pl.concat(
        frame.select("src", "tgt") for frame in corpora.read_corpora(corpora.get_data_directory()).values()
    )
    frames = corpora.recombine_pairs(real_pairs, row_count, seed=0)
    for start, rows in zip(starts, (rows for frame in frames for rows in frame.iter_slices(SHARD_ROWS)), strict=True):
        if case == "mixed":
            count = len(rows) // (2 * len(TEMPLATES))
            templated = [generate_pairs(name, count, start).drop("place") for name in TEMPLATES]
            rows = pl.concat([*templated, rows[count * len(TEMPLATES) :]]).sample(fraction=1, shuffle=True, seed=start)
        yield rows.with_row_index("place", start)


def deduplicate_files(shards: list[Path], row_count: int, settings: Near) -> pl.DataFrame:
    """Run the three steps through Parquet files, as their stages do."""
    sketches = [path.with_suffix(".sketch") for path in shards]
    for shard, path in zip(shards, sketches, strict=True):
        compute_sketches(pl.read_parquet(shard), settings).write_parquet(path, compression="uncompressed")
    linked = [shards[0].with_name(f"links-{index}") for index in range(get_partition_count(row_count, settings))]
    for index, path in enumerate(linked):
        find_candidate_links(sketches, settings, index, len(linked)).write_parquet(path, compression_level=1)
    return verify_candidates(linked, sketches, lambda index: pl.read_parquet(shards[index]), settings)


def estimate_missed(shards: list[Path], removed: pl.DataFrame, settings: Near, row_count: int) -> int:
    """How many kept rows duplicate an earlier kept row, from an exact search for a sample of them."""
    fraction = min(0.1, MISS_SAMPLE_ROWS / row_count)
    is_kept = np.ones(row_count, bool)
    is_kept[removed["place"].to_numpy()] = False
    is_sampled = np.random.default_rng(0).random(row_count) < fraction

    def read_rows(mask: np.ndarray) -> Iterator[pl.DataFrame]:
        return (rows.filter(mask[rows["place"].to_numpy()]) for rows in map(pl.read_parquet, shards))

    sample, missed = pl.concat(read_rows(is_kept & is_sampled)), set()
    index = build_jaccard_index(iter_row_sets(sample, settings), settings.threshold)
    sample_positions = sample["place"].to_numpy()
    for rows in filter(len, read_rows(is_kept & ~is_sampled)):
        matches = np.concatenate([search_jaccard_index(index, sets) for sets in iter_row_sets(rows, settings)])
        positions = sample_positions[matches[matches >= 0]]
        missed.update(positions[positions > rows["place"].to_numpy()[matches >= 0]].tolist())
    return round(len(missed) / (fraction * (1 - fraction)))


def measure_case(shards: list[Path], row_count: int, settings: Near, arguments: argparse.Namespace) -> dict:
    """Must run in a fresh process, whose peak memory it reports."""
    near._MAX_RECORDS = arguments.max_records or near._MAX_RECORDS
    for template, warmup_rows in (("identical", 100), ("identical", 1000), ("transfer", 9000)):  # load compiled code
        generate_pairs(template, warmup_rows).write_parquet(path := shards[0].with_name("warmup.parquet"))
        deduplicate_files([path], warmup_rows, settings)
    start = time.process_time()
    with count_work() as counts:
        removed = deduplicate_files(shards, row_count, settings)
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result = {"cpu_seconds": round(seconds, 2), "peak_mb": peak * (1 if sys.platform == "darwin" else 1024) // 10**6}
    result |= counts | {"removed": len(removed)}
    return (
        result if arguments.skip_misses else result | {"missed": estimate_missed(shards, removed, settings, row_count)}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES)
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--max-records", type=int, help="spill to disk at this many records, not at 2,000,000")
    parser.add_argument("--skip-misses", action="store_true", help="omit the exact search, which is slow on real text")
    arguments, results = parser.parse_args(), {}
    for name in arguments.cases:
        case, _, unit = name.partition(":")
        settings, results[name] = Near(unit=unit or "chars", scope="global"), {}
        for row_count in arguments.rows:
            context = multiprocessing.get_context("forkserver")  # a child of this process would inherit its peak
            with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, context) as executor:
                executor.submit(int).result()
                shards = []
                for index, rows in enumerate(generate_shards(case, row_count)):
                    shards.append(Path(directory, f"{index}.parquet"))
                    rows.write_parquet(shards[-1], compression_level=1)
                result = executor.submit(measure_case, shards, row_count, settings, arguments).result()
            results[name][row_count] = result
            print(name, row_count, result, flush=True)
    print(json.dumps({"name": "growth", "cases": results, "ratios": {}}))


if __name__ == "__main__":
    main()
