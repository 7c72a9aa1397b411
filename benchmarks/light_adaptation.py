"""The errors of `light` with and without adaptation, on labelled pools from another domain than the human data.

Run `python -m benchmarks.light_adaptation [swapped|noise|pivot] [--tuning]`.
"""

import argparse

import numpy as np
import polars as pl

from afrislm import score
from benchmarks.pools import HELD_OUT_CORPORA, NOISE_TYPES, TUNING_CORPORA, make_pool, read_human_pairs, read_true_pairs

PIVOT_LANGUAGES = {True: [("yor", "zul")], False: [("nya", "xho"), ("amh", "wol"), ("ibo", "kin")]}  # by `--tuning`


def count_errors(scored: pl.DataFrame) -> int:
    """Return the number of true pairs dropped plus noisy pairs kept, at the threshold on z that minimises it."""
    is_true = scored.sort("z")["is_true"].to_numpy()
    return int((~is_true).sum() + np.cumsum(np.where(is_true, 1, -1)).min(initial=0))


def compare_errors(pool: pl.DataFrame, human: pl.DataFrame) -> dict[str, int]:
    """Return the errors on `pool` without and with adaptation."""
    return {name: count_errors(score(pool, human, adapt=name == "adapted")) for name in ("unadapted", "adapted")}


def measure_pivot(first: str, second: str) -> pl.DataFrame:
    """Score an NTREX pool between two African languages, with each form of human data."""
    sides = read_true_pairs("ntrex", first).select("src", "tgt"), make_pool("ntrex", second)
    pool = sides[1].join(sides[0], on="src", maintain_order="left")
    pool = pool.select("tgt_lang", "tgt", "is_true", src="tgt_right", src_lang=pl.lit(first))
    with_first, with_second = read_human_pairs(first, 2000), read_human_pairs(second, 2000)
    rows = []
    for name, human in {"multi-parallel": with_second[:1000], "no shared English": with_second[1000:]}.items():
        scored = score(pool, pl.concat([with_first[:1000], human]))
        medians = {f"z_{label}": scored.filter(is_true=label)["z"].median() for label in (True, False)}
        rows.append({"pool": f"{first}-{second}", "human": name, "errors": count_errors(scored), **medians})
    return pl.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", nargs="?", default="swapped", choices=["swapped", "noise", "pivot"])
    parser.add_argument("--tuning", action="store_true", help="use the corpora on which the constants were chosen")
    arguments = parser.parse_args()
    corpora = TUNING_CORPORA if arguments.tuning else HELD_OUT_CORPORA
    if arguments.experiment == "swapped":
        for dataset, code in corpora:
            for pair_count in (300, 1000):
                errors = compare_errors(make_pool(dataset, code), read_human_pairs(code, pair_count))
                print(dataset, code, pair_count, errors, flush=True)
    elif arguments.experiment == "noise":
        for (dataset, code), noise_type in zip(corpora * 2, NOISE_TYPES[1:], strict=False):
            errors = compare_errors(make_pool(dataset, code, noise_type=noise_type), read_human_pairs(code, 300))
            print(dataset, code, noise_type, errors, flush=True)
    else:
        for first, second in PIVOT_LANGUAGES[arguments.tuning]:
            print(*measure_pivot(first, second).iter_rows(named=True), sep="\n", flush=True)


if __name__ == "__main__":
    main()
