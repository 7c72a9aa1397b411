"""Lazy scoring, replayed on the WMT25 metric scores at the costs of the paper's three models.

CometKiwi substitutes for AfriCOMET and XCOMET for SSA-COMET, and both are treated as unbounded. The data has no
human translations, so each language pair is calibrated on its own scores.
"""

from pathlib import Path

import polars as pl

from afrislm.corpus.pairs import add_reverse_pairs
from afrislm.mix.cascade import Cascade, fit_pruning_rules, measure_cascade_recall, score_lazily
from afrislm.mix.select import Selection
from afrislm.plugins import Plugin
from afrislm.quality.estimators import list_scales
from afrislm.quality.neural import NEURAL
from afrislm.quality.scoring import fit_calibration, get_cost

SUBSTITUTE_METRICS = {"africomet": "CometKiwi-XL", "ssa_comet": "XCOMET-XL", "metricx": "MetricX-24-Hybrid-XL"}


def read_segments(data: Path) -> pl.DataFrame:
    schema = {
        "language_pair": pl.String,
        "metric_scores": pl.Struct(dict.fromkeys(SUBSTITUTE_METRICS.values(), pl.List(pl.Float32))),
    }
    rows = pl.read_ndjson(sorted((data / "wmt25-metric-scores").glob("*.jsonl")), schema=schema).unnest("metric_scores")
    rows = (
        rows.drop_nulls()
        .explode(*SUBSTITUTE_METRICS.values())
        .drop_nulls()
        .rename({metric: name for name, metric in SUBSTITUTE_METRICS.items()})
    )
    rows = rows.with_columns(-pl.col("metricx"), src_lang="language_pair", tgt_lang=pl.lit(""))
    return rows.sample(fraction=1, shuffle=True, seed=0)


def build_score_table(rows: pl.DataFrame) -> pl.DataFrame:
    """The data has one direction, so the reverse rows are placeholders that are never scored."""
    return add_reverse_pairs(rows).with_row_index().with_columns(original=pl.col("index") < len(rows))


def compute_cost_reduction(cascade: Cascade, table: pl.DataFrame) -> float:
    costs = []

    def look_up_scores(plugin, rows):
        costs.append(get_cost(plugin) * len(rows))
        return table[rows["index"]].select(plugin.name)

    score_lazily(table.drop(*SUBSTITUTE_METRICS), cascade, look_up_scores)
    return round(sum(map(get_cost, cascade.estimators)) * len(table) / 2 / sum(costs), 2)


def measure(data: Path) -> dict:
    models = [NEURAL[name]() for name in SUBSTITUTE_METRICS]
    estimators = tuple(Plugin(name, model, {}) for name, model in zip(SUBSTITUTE_METRICS, models, strict=True))
    rows = read_segments(data)
    table, fitting, held_out = build_score_table(rows), build_score_table(rows[::2]), build_score_table(rows[1::2])
    statistics = fit_calibration(table, list_scales(estimators))
    z = Cascade(Selection(), estimators, statistics).compute_upper_bounds(table).head(len(rows))
    result = {"segments": len(rows), "costs": [model.cost for model in models]}
    for fraction in (0.05, 0.15, 0.3):
        exact = Cascade(Selection(threshold=z.quantile(1 - fraction), bidirectional=False), estimators, statistics)
        recalled, selected = measure_cascade_recall(exact, table)
        assert recalled == selected
        approximate = fit_pruning_rules(exact, fitting, recall=0.99)
        recalled, selected = measure_cascade_recall(approximate, held_out)
        result[f"keep_{fraction:.0%}"] = {
            "exact": compute_cost_reduction(exact, table),
            "recall_0.99": compute_cost_reduction(approximate, held_out),
            "held_back_recall": round(recalled / selected, 4),
        }
    return result | {"ratios": {"lazy-exact": result["keep_5%"]["exact"]}}
