"""The accuracy of `evaluate_labels` with 100 labels, on pools in which the label of every pair is known.

Each trial draws a sample with another seed, copies the known labels into it, and compares every row of the table with
the value for the whole pool. The ParaCrawl pools use their standardised Bicleaner score as z, and count the labels
V (valid) and F (free translation) as good.

Usage: python -m benchmarks.labels [TRIAL_COUNT]
"""

import sys
from collections.abc import Iterator

import numpy as np
import polars as pl

from afrislm.runs.labels import evaluate_labels, sample_for_labels
from afrislm.terminal import format_table
from benchmarks.corpora import get_data_directory

PARACRAWL_COLUMNS = {"v3-validation-data": (6, 7), "v7-validation": (4, 5)}  # the indices of the score and the label


def make_pool(scores: np.ndarray, is_good: np.ndarray) -> pl.DataFrame:
    """Return a scored pool whose column `tgt` is the true label."""
    return pl.DataFrame({"z": scores, "tgt": np.where(is_good, "good", "bad")}).with_columns(src=pl.lit(""))


def make_synthetic_pool(noise_fraction: float, separation: float, hidden_fraction: float = 0) -> pl.DataFrame:
    """Return a pool of two normal distributions, in which `hidden_fraction` of the labels are flipped at random."""
    rng = np.random.default_rng(0)
    is_noise = rng.random(5000) < noise_fraction
    return make_pool(rng.normal(-separation * is_noise), is_noise == (rng.random(5000) < hidden_fraction))


def read_paracrawl_pools() -> Iterator[tuple[str, pl.DataFrame]]:
    for version, (score_index, label_index) in PARACRAWL_COLUMNS.items():
        for file in sorted((get_data_directory() / f"paracrawl-human-eval/paracrawl-{version}").iterdir()):
            rows = [line.decode().split("\t") for line in file.read_bytes().splitlines()]
            scores = np.array([float(row[score_index]) for row in rows])
            is_good = np.array([row[label_index] in ("V", "F") for row in rows])
            yield (
                f"ParaCrawl {version[:2]} {file.suffix[1:]}",
                make_pool((scores - scores.mean()) / scores.std(), is_good),
            )


def run_trials(pool: pl.DataFrame, trial_count: int) -> pl.DataFrame:
    """Return the table of each trial, with the true precision, recall and F1 of each threshold."""
    scores, is_good, tables = pool["z"].to_numpy(), (pool["tgt"] == "good").to_numpy(), []
    for seed in range(trial_count):
        table = evaluate_labels(sample_for_labels(pool, seed=seed).with_columns(label="tgt")).table
        is_kept = scores >= table["threshold"].to_numpy()[:, None]
        true_positives, kept_counts = (is_kept & is_good).sum(axis=1), is_kept.sum(axis=1)
        tables.append(
            table.with_columns(
                true_precision=true_positives / kept_counts,
                true_recall=true_positives / is_good.sum(),
                true_f1=2 * true_positives / (kept_counts + is_good.sum()),
            )
        )
    return pl.concat(tables)


def summarize_trials(pool: pl.DataFrame, trials: pl.DataFrame) -> dict[str, float]:
    """Return, in percentage points, the bias, coverage and interval width, and the F1 lost by the suggestion."""
    is_good = (pool.sort("z", descending=True)["tgt"] == "good").to_numpy()
    best_f1 = (2 * is_good.cumsum() / (np.arange(1, len(is_good) + 1) + is_good.sum())).max()
    fixed, suggested = trials.filter(note=""), trials.filter(note="suggested")
    summary = {"good": is_good.mean(), "F1 lost": best_f1 - suggested["true_f1"].mean()}
    for name in ("precision", "recall"):
        low, high, truth = pl.col(f"{name}_low"), pl.col(f"{name}_high"), pl.col(f"true_{name}")
        coverage = truth.is_between(low, high).mean().alias("coverage")
        by_threshold = fixed.group_by("threshold").agg(coverage, pl.len()).filter(pl.col("len") > pl.max("len") / 2)
        summary |= {
            f"{name} bias": fixed.select((pl.col(name) - truth).mean()).item(),
            f"{name} width": fixed.select((high - low).mean()).item(),
            f"{name} coverage": fixed.select(coverage).item(),
            f"{name} min coverage": by_threshold["coverage"].min(),
            f"{name} suggested bias": suggested.select((pl.col(name) - truth).mean()).item(),
            f"{name} suggested coverage": suggested.select(coverage).item(),
        }
    return {name: round(100 * float(value), 1) for name, value in summary.items()}


def main(trial_count: int = 300) -> None:
    pools = {
        "2% noise": make_synthetic_pool(0.02, 4),
        "33% noise": make_synthetic_pool(0.33, 3),
        "80% noise": make_synthetic_pool(0.8, 3),
        "95% noise, 2% flipped": make_synthetic_pool(0.95, 5, hidden_fraction=0.02),
        "50% noise, weak score": make_synthetic_pool(0.5, 0.5),
    } | dict(read_paracrawl_pools())
    rows = [{"pool": name} | summarize_trials(pool, run_trials(pool, trial_count)) for name, pool in pools.items()]
    for pattern in ("^(good|F1 lost)$", "^precision.*$", "^recall.*$"):
        print(format_table(pl.DataFrame(rows).select("pool", pattern)), end="\n\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
