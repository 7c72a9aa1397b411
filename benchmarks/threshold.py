"""Accuracy of the automatic threshold with `light` and 1,000 human pairs from another domain.

Usage: python -m benchmarks.threshold [--tuning] [--languages ibo,amh] [swapped] [other] [small] [paracrawl]
"""

import argparse
import json
from collections.abc import Iterator

import polars as pl

from afrislm.mix.select import select_pairs
from afrislm.quality.api import score
from benchmarks import pools

type Corpora = list[tuple[str, str]]
type Case = tuple[str, str, pl.DataFrame, pl.DataFrame]  # the condition, the corpus, the pool, the human pairs


def iterate_swapped_cases(corpora: Corpora) -> Iterator[Case]:
    for dataset, code in corpora:
        for fraction in (1 / 3, 0, 0.8):
            pool = pools.make_pool(dataset, code, fraction)
            yield f"{fraction:.0%} swapped", f"{dataset} {code}", pool, pools.read_human_pairs(code)


def iterate_other_cases(corpora: Corpora) -> Iterator[Case]:
    for dataset, code in corpora:
        noise_types = pools.NOISE_TYPES[1:]  # in equal parts of one pool, whose noisy rows are the same for each type
        parts = [
            pools.make_pool(dataset, code, noise_type=name)
            .with_columns(label=pl.when(~pl.col("is_true")).then(pl.lit(name)))
            .gather_every(len(noise_types), index)
            for index, name in enumerate(noise_types)
        ]
        yield "33% other noise", f"{dataset} {code}", pl.concat(parts), pools.read_human_pairs(code)


def iterate_small_cases(corpora: Corpora) -> Iterator[Case]:
    for dataset, code in corpora:
        pool, corpus = pools.make_pool(dataset, code, pair_count=1000), f"{dataset} {code}"
        yield "33% swapped, 100 human pairs", corpus, pool, pools.read_human_pairs(code, 100)
        yield "33% swapped, 20 pool pairs", corpus, pool.gather_every(50), pools.read_human_pairs(code)


def iterate_paracrawl_cases(corpora: Corpora) -> Iterator[Case]:
    for version, code in pools.PARACRAWL_CORPORA:
        if code in ("deu", "fra"):  # the test data has no Flores for Irish or Maltese
            pool = pools.read_paracrawl_labels(version, code)
            is_true = pl.col("label").replace_strict({"V": True, "F": True, "A": False}, default=None)
            yield "ParaCrawl", f"{version} {code}", pool.with_columns(is_true=is_true), pools.read_human_pairs(code)


def measure_case(case: Case) -> dict:
    """Return the percentages kept of the true and the noisy pairs, automatically and at the paper's threshold."""
    condition, corpus, pool, human = case
    scored = score(pool, human)
    result = {"condition": condition, "corpus": corpus, "threshold": scored["auto_threshold"][0]}
    result["estimated noise"] = scored["noise_fraction"][0] and round(100 * scored["noise_fraction"][0], 1)
    selected = select_pairs(scored)
    subsets = {"true kept": pl.col("is_true"), "noise kept": ~pl.col("is_true")}
    if "label" in pool:
        subsets |= {label: pl.col("label") == label for label in pool["label"].drop_nulls().unique().sort()}
    for name, predicate in subsets.items():
        if total := scored.filter(predicate).height:
            result[name] = round(100 * selected.filter(predicate).height / total, 1)
    result["true kept at 0.68"] = round(100 * (scored.filter("is_true")["z"] >= 0.68).mean(), 1)
    return result


if __name__ == "__main__":
    groups = {
        "swapped": iterate_swapped_cases,
        "other": iterate_other_cases,
        "small": iterate_small_cases,
        "paracrawl": iterate_paracrawl_cases,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", choices=groups)
    parser.add_argument("--tuning", action="store_true", help="use the tuning corpora, not the held-out ones")
    parser.add_argument("--languages", help="only the corpora of these comma-separated language codes")
    arguments = parser.parse_args()
    corpora = pools.TUNING_CORPORA if arguments.tuning else pools.HELD_OUT_CORPORA
    if arguments.languages:
        corpora = [corpus for corpus in corpora if corpus[1] in arguments.languages.split(",")]
    for group in arguments.groups or groups:
        for case in groups[group](corpora):
            print(json.dumps(measure_case(case)), flush=True)
    print(json.dumps({"name": "threshold", "ratios": {}}))
