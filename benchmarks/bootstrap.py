"""All of Table 16 at full size, with scipy's bootstrap beside it on a few cells. `python -m benchmarks.bootstrap`

The scores are simulated, since the paper's systems cannot be run here. The work depends only on the table's shape: 8
systems in 10 pairs, 4 metrics, 38 directions and the sentences of Flores-200, BOUQuET and SmolSent.
"""

import argparse
import json
import resource
import sys
import time

import numpy as np
import polars as pl
from scipy import stats

from afrislm.evaluate.bootstrap import bootstrap, paper_bootstrap
from afrislm.evaluate.metrics import LEXICAL_METRICS
from afrislm.languages import list_languages
from afrislm.terminal import show_progress

SENTENCES = {"flores-200": 1012, "bouquet": 854, "smolsent": 863}
PAIRS = [("0.8B", other) for other in ("qwen", "nllb-1.3b", "nllb-3.3b", "translategemma", "afriquegemma")]
PAIRS += [("2B", "nllb-1.3b"), ("2B", "nllb-3.3b"), ("4B", "2B"), ("2B", "0.8B"), ("4B", "0.8B")]


def simulate_scores(size_divisor: int) -> pl.DataFrame:
    """A frame like the view `sentence_scores`, with chrF++'s counts."""
    generator, frames = np.random.default_rng(0), []
    langs = pl.DataFrame({"src_lang": "eng", "tgt_lang": [item.code for item in list_languages("africa-iid")]})
    directions = pl.concat([langs, langs.select(src_lang="tgt_lang", tgt_lang="src_lang")])
    for benchmark, size in SENTENCES.items():
        rows = directions.join(pl.DataFrame({"row": range(size // size_divisor)}), how="cross")
        for system in sorted({name for pair in PAIRS for name in pair}):
            system_rows = rows.with_columns(system=pl.lit(system), benchmark=pl.lit(benchmark))
            for metric in ("comet22", "ssacomet", "metricx"):
                frames.append(system_rows.with_columns(metric=pl.lit(metric), score=generator.random(len(rows))))
            counts = generator.integers(60, 160, (len(rows), 24), np.int32)
            counts[:, 2::3] = generator.integers(0, 60, (len(rows), 8))
            scores = {
                "score": LEXICAL_METRICS["chrf++"](counts),
                "statistics": pl.Series(counts).cast(pl.List(pl.Int32)),
            }
            frames.append(system_rows.with_columns(metric=pl.lit("chrf++"), **scores))
    return pl.concat(frames, how="diagonal", rechunk=False)


def time_call(description: str, function):
    print(f"{description}…", file=sys.stderr)
    start = time.perf_counter()
    with show_progress():
        return function(), time.perf_counter() - start


def compute_scipy_p(scores: pl.DataFrame, samples: int, cell: dict) -> float:
    """The paper's p for one cell. A paired test of means is a test of the differences, which is scipy's fastest way."""
    rows = scores.filter(benchmark=cell["benchmark"], metric=cell["metric"])
    deltas = (rows.filter(system=cell["system"])["score"] - rows.filter(system=cell["baseline"])["score"]).to_numpy()
    result = stats.bootstrap((deltas,), np.mean, n_resamples=samples, batch=20, method="percentile", rng=1)
    return float(np.mean(result.bootstrap_distribution * deltas.mean() <= 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a twentieth of the sentences, to see that it works")
    scores, samples = simulate_scores(20 if parser.parse_args().quick else 1), 10_000
    table, paper_seconds = time_call("Table 16 by the paper's test", lambda: paper_bootstrap(scores, PAIRS, samples))
    default_table, default_seconds = time_call(
        "Table 16 by the default test", lambda: bootstrap(scores, PAIRS, samples)
    )
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    cells = table.unique("benchmark", keep="first", maintain_order=True).to_dicts()
    scipy_p_values, scipy_seconds = time_call(
        "A cell of each benchmark by scipy", lambda: [compute_scipy_p(scores, samples, item) for item in cells]
    )
    assert len(table) == len(default_table) == 120 and np.allclose(
        scipy_p_values, [item["p"] for item in cells], atol=0.03
    )
    seconds = {"paper": paper_seconds, "default": default_seconds, "scipy_3_cells": scipy_seconds}
    print(
        json.dumps(
            {"seconds": {name: round(item, 1) for name, item in seconds.items()}, "peak_gib": round(peak_gib, 2)}
        )
    )
    print(
        json.dumps(
            {
                "name": "bootstrap",
                "ratios": {"scipy": round(scipy_seconds / len(cells) * len(table) / paper_seconds, 1)},
            }
        )
    )


if __name__ == "__main__":
    main()
