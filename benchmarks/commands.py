"""The wall time of each command that needs no large model, on a small input and on a large one.

    python -m benchmarks.commands

The large corpus is the Autshumato English-Afrikaans file, and the small one its first 2,000 lines. There is no peer.
"""

import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl

from afrislm.mix.mix_stages import Select
from afrislm.mix.select import Selection
from afrislm.store.artifact import PartitionOutput
from benchmarks.corpora import get_data_directory

AFRISLM = Path(sys.executable).with_name("afrislm")
RECIPE = """
sources:
  - {{name: pool, role: pool, src: eng, tgt: afr, files: [pool.en, pool.af]}}
  - {{name: human, role: human, src: eng, tgt: afr, files: {human}}}
select: {{threshold: -1}}
"""


def time_command(directory: Path, *arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([AFRISLM, *map(str, arguments)], cwd=directory, check=True, capture_output=True)
    print(f"{(elapsed := time.perf_counter() - start):6.2f} s  {' '.join(map(str, arguments[:2]))}", file=sys.stderr)
    return round(elapsed, 2)


def write_pool(directory: Path, line_count: int | None) -> int:
    for code in ("en", "af"):
        with gzip.open(get_data_directory() / f"autshumato/en_af/enaf_parallel.train.{code}.gz") as file:
            (directory / f"pool.{code}").write_bytes(b"".join(rows := file.readlines()[:line_count]))
    return len(rows)


def time_commands(directory: Path, line_count: int | None) -> dict[str, float]:
    row_count = write_pool(directory, line_count)
    human = [str(get_data_directory() / f"ntrex128/newstest2019-{name}.txt") for name in ("src.eng", "ref.afr")]
    (directory / "own.yaml").write_text(RECIPE.format(human=json.dumps(human)))
    files, store = ("pool.en", "pool.af", "--src", "en", "--tgt", "af", "--human", *human), ("--store", "store")
    commands = {
        "curate": ("curate", *files, "--out", "curated"),
        "score": ("score", *files, "--out", "scores.parquet"),
        "run": ("run", "own.yaml", *store),
        "run, all built": ("run", "own.yaml", *store),
        "run, a new threshold": ("run", "own.yaml", "--set", "select.threshold=0", *store),
        "run --dry-run": ("run", "own.yaml", "--dry-run", *store),
        "status": ("status", *store),
        "sql": ("sql", "SELECT src_lang, median(z) FROM scores GROUP BY ALL", *store),
        "why": ("why", "the", *store),
        "export mix": ("export", "mix", "--format", "jsonl", "--out", "exported", *store),
        "prune": ("prune", *store),
        "evaluate": ("evaluate", "--hyp", "pool.en", "--ref", "pool.af", "--metrics", "chrf++"),
    }
    return {"rows": row_count} | {name: time_command(directory, *arguments) for name, arguments in commands.items()}


def time_new_threshold(directory: Path, pair_count: int) -> float:
    """Time the select stage on random scores in both directions, sharded by id like the score stage's output."""
    rng, files, shard_count = np.random.default_rng(0), [], 45
    for shard_index in range(shard_count):
        prefix = pl.lit(f"{shard_index:04x}")
        digits = [pl.lit(rng.integers(10**13, 10**14, pair_count // shard_count)).cast(pl.String) for _ in range(2)]
        rows = pl.select(id=pl.concat_str(prefix, *digits), src_lang=pl.lit("eng"), tgt_lang=pl.lit("hau")).sort("id")
        rows = pl.concat([rows, rows.with_columns(src_lang="tgt_lang", tgt_lang="src_lang")])
        files.append(directory / f"{shard_index}.parquet")
        rows.with_columns(z=rng.normal(size=rows.height), original=True).write_parquet(files[-1])
    scores = SimpleNamespace(
        artifact=SimpleNamespace(list_files=lambda _: files), calibration=SimpleNamespace(estimators=())
    )
    selection = Selection(threshold=0.68)
    stage = Select(store=directory, name="pool", pool=None, scores=scores, lengths=None, selection=selection)
    start = time.perf_counter()
    stage.process_partition(0, PartitionOutput(directory, "0"))
    return round(time.perf_counter() - start, 2)


if __name__ == "__main__":
    results: dict = {"name": "commands", "ratios": {}}
    for size, line_count in {"small": 2000, "large": None}.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            results[size] = time_commands(Path(temporary_directory), line_count)
    with tempfile.TemporaryDirectory() as temporary_directory:
        results["--help"] = time_command(Path(temporary_directory), "--help")
        results["figures --published"] = time_command(
            Path(temporary_directory), "figures", "--published", "--out", "figures"
        )
        results["a new threshold over 10M pairs"] = time_new_threshold(Path(temporary_directory), 10_000_000)
    print(json.dumps(results))
