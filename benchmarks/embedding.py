"""Measures the `embedding` estimator with LaBSE on the CPU.

python -m benchmarks.embedding                     speed beside `SentenceTransformer.encode`, by CPU time
python -m benchmarks.embedding --labels STORE      AUC on ParaCrawl's human labels; scores are cached in STORE
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import afrislm
from afrislm.quality.embedding import LABSE, EmbeddingEngine, ReferenceEmbedding, download_embedding_model
from afrislm.quality.trials import measure_agreement
from benchmarks.interleave import compute_speedup, describe_machine, time_interleaved
from benchmarks.pools import PARACRAWL_CORPORA, read_human_pairs, read_paracrawl_labels

GOOD_LABELS, BAD_LABELS = ["V", "F"], ["A", "L"]  # valid or free; misaligned or wrong language
ROWS_PER_CLASS = 150
CALIBRATION_PAIRS = 100  # for `embedding`; `light` is fitted to all the human pairs
BOOTSTRAP_SAMPLES = 2000


def measure_cpu_time(function: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    """Return the CPU seconds of `function`, and its result."""
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def compare_speed(pair_count: int, repeats: int) -> dict:
    """Time both on Flores pairs in one direction. No sentence is repeated, so reuse gives the engine no advantage."""
    directory, rows = download_embedding_model(LABSE), read_human_pairs("swh", pair_count).select("src", "tgt").rows()
    engine, reference = EmbeddingEngine(directory, device="cpu"), ReferenceEmbedding(directory)

    def score_uncached(pairs: list[tuple[str, ...]]) -> np.ndarray:
        engine._vectors.clear()
        return engine.score(*zip(*pairs, strict=True))

    functions = {"afrislm": score_uncached, "peer": reference.predict}
    for function in functions.values():
        function(rows[:4])  # warm-up
    runs = {name: partial(measure_cpu_time, partial(function, rows)) for name, function in functions.items()}
    seconds, scores = time_interleaved(runs, repeats)
    speedup = compute_speedup(seconds["afrislm"], seconds["peer"])
    return {
        "name": "embedding",
        "ratios": {"sentence-transformers": speedup["ratio"]},
        "ratio_range": speedup["ratio_range"],
        "pairs_per_core_second": round(len(rows) / np.median(seconds["afrislm"]), 1),
        "largest_difference": float(np.abs(scores["afrislm"] - scores["peer"]).max()),
        "machine": describe_machine("scoring"),
    }


def read_shuffled_labels(version: str, code: str) -> pl.DataFrame:
    """Return a ParaCrawl set in a seeded random order, with the column `is_good`."""
    rows = read_paracrawl_labels(version, code).sample(fraction=1, shuffle=True, seed=0)
    rows = rows.filter(pl.col("label").is_in(GOOD_LABELS + BAD_LABELS))
    return rows.with_columns(is_good=pl.col("label").is_in(GOOD_LABELS))


def score_labelled_set(version: str, code: str, store: Path) -> pl.DataFrame:
    """Return a sample of each class with Bicleaner's score and the z of `light`, of `embedding` and of both."""
    pool = read_shuffled_labels(version, code)
    is_sampled = pl.int_range(pl.len()).over("is_good") < ROWS_PER_CLASS
    if code in ("deu", "fra"):
        human = read_human_pairs(code)
        calibration = human.head(CALIBRATION_PAIRS)
    else:  # the Flores files lack Irish and Maltese, so the other release's good pairs are the human data
        human = read_shuffled_labels("v7" if version == "v3" else "v3", code).filter("is_good")
        human = human.filter(~pl.col("src").is_in(pool["src"].implode()))
        calibration = human.head(CALIBRATION_PAIRS + 20)  # some rows are duplicates after cleaning
    # `light` is run on the whole set, since it adapts to the pool.
    whole_set = read_paracrawl_labels(version, code).with_row_index("row")
    light = afrislm.score(whole_set, human, "light", store).unique(["src", "tgt"], keep="first")
    sample = pool.filter(is_sampled).join(light.select("src", "tgt", "^z_.*$", light="z"), on=["src", "tgt"])
    sample = sample.with_columns(
        afrislm.score(sample.select(pool.columns), calibration, "embedding", store)["z_embedding"]
    )
    sample = sample.with_columns(both=pl.mean_horizontal("^z_.*$"), embedding="z_embedding")
    # A copy has no z and is never selected, so it ranks last.
    ranks = pl.when(pl.col("embedding").is_not_null()).then(pl.col("embedding", "both")).otherwise(-1e9)
    return sample.with_columns(ranks).select("is_good", "bicleaner", "light", "embedding", "both").sort(pl.all())


def compute_advantage_interval(scored: pl.DataFrame) -> list[float]:
    """Return the paired bootstrap 95% interval of the AUC of `both` minus that of Bicleaner."""
    good, bad = scored.filter("is_good"), scored.filter(~pl.col("is_good"))
    both, bicleaner = (np.sign(good[name].to_numpy()[:, None] - bad[name].to_numpy()) for name in ("both", "bicleaner"))
    rng = np.random.default_rng(0)
    good_weights, bad_weights = (rng.multinomial(n, [1 / n] * n, BOOTSTRAP_SAMPLES) / n for n in both.shape)
    differences = np.vecdot(good_weights @ (both - bicleaner) / 2, bad_weights)
    return np.quantile(differences, [0.025, 0.975]).round(2).tolist()


def compare_with_bicleaner(store: Path) -> None:
    """Print one JSON line of AUCs for each ParaCrawl set."""
    for version, code in PARACRAWL_CORPORA:
        scored = score_labelled_set(version, code, store)
        agreement = measure_agreement(scored, ["bicleaner", "light", "embedding", "both"], "is_good", by=(), samples=0)
        aucs = dict(agreement.select("estimator", pl.col("value").round(3)).rows())
        counts = {"good": scored["is_good"].sum(), "bad": (~scored["is_good"]).sum()}
        print(
            json.dumps({"set": f"{version} {code}", **counts, **aucs, "advantage": compute_advantage_interval(scored)})
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--labels", type=Path, metavar="STORE")
    parser.add_argument("--pairs", type=int, default=256, help="the number of timed pairs")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.labels:
        compare_with_bicleaner(arguments.labels)
    else:
        print(json.dumps(compare_speed(arguments.pairs, arguments.repeats)))


if __name__ == "__main__":
    main()
