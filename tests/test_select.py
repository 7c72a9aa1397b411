"""z, selection and lazy scoring, compared with a plain Python implementation of the paper's equations."""

from statistics import median
from types import SimpleNamespace

import duckdb
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afrislm.mix.cascade import Cascade, fit_pruning_rules, measure_cascade_recall, score_lazily
from afrislm.mix.select import Selection, build_selection_sql
from afrislm.plugins import Plugin
from afrislm.protocols import Scale
from afrislm.quality.scoring import add_derived_scores, fit_calibration

SCALES = [Scale("metricx", False, 0, 25), Scale("comet"), Scale("kiwi", low=0, high=1)]
NAMES = [scale.name for scale in SCALES]
ESTIMATORS = tuple(
    Plugin(scale.name, SimpleNamespace(scales=[scale], cost=cost), {})
    for scale, cost in zip(SCALES, (9, 1, 2), strict=True)
)


def generate_scores(seed, pair_count, digits=1):
    """Raw scores in two language pairs, rounded so that there are ties."""
    rng = np.random.default_rng(seed)
    quality = np.tile(rng.normal(size=pair_count), 2)
    languages = list(rng.choice(["hau", "yor"], pair_count))

    def sample_scores(center, spread, low, high):
        return (
            np.clip(center + spread * (quality + rng.normal(size=2 * pair_count) / 2), low, high)
            .round(digits)
            .astype("f4")
        )

    return pl.DataFrame(
        {
            "id": [f"{index:08x}" for index in rng.permutation(pair_count)] * 2,
            "src_lang": ["eng"] * pair_count + languages,
            "tgt_lang": languages + ["eng"] * pair_count,
            "original": [True] * pair_count + list(map(bool, rng.random(pair_count) < 0.2)),
            "metricx": sample_scores(4, -3, 0, 25),
            "comet": sample_scores(0.5, 0.4, -9, 9),
            "kiwi": sample_scores(0.6, 0.3, 0, 1),
        }
    )


HUMAN = generate_scores(0, 400, digits=3)
STATISTICS = fit_calibration(HUMAN, SCALES)


def select_with_reference(rows, selection):
    scores = {}
    for src, tgt in rows.select("src_lang", "tgt_lang").unique().iter_rows():
        human = HUMAN.filter(src_lang=src, tgt_lang=tgt)
        center = {name: median(human[name]) for name in NAMES}
        mad = {name: median(abs(x - center[name]) for x in human[name]) for name in NAMES}
        for row in rows.filter(src_lang=src, tgt_lang=tgt).iter_rows(named=True):
            z = {
                f"z_{name}": (-1 if name == "metricx" else 1) * 0.6745 * (row[name] - center[name]) / mad[name]
                for name in NAMES
            }
            scores[row["id"], src, tgt] = (row | z | {"z": sum(z.values()) / 3})[selection.by]
    sign, passing = -1 if selection.by == "metricx" else 1, {}
    for id, src, tgt, original in rows.select("id", "src_lang", "tgt_lang", "original").iter_rows():
        aligned, reverse = scores[id, src, tgt], scores[id, tgt, src]
        score = {"aligned": aligned, "reversed": reverse, "mean": (aligned + reverse) / 2}[selection.strategy]
        if (original or selection.bidirectional) and (
            selection.threshold is None or sign * score >= sign * selection.threshold
        ):
            passing.setdefault((src, tgt), []).append((-sign * score, id, score))
    return {(id, *key): score for key, ranked in passing.items() for _, id, score in sorted(ranked)[: selection.top]}


def select_with_sql(rows, selection):
    with duckdb.connect() as connection:
        connection.register("scores", add_derived_scores(rows, STATISTICS, SCALES))
        return {
            tuple(key): score for *key, score in connection.execute(build_selection_sql(selection, SCALES)).fetchall()
        }


selections = st.builds(
    Selection,
    by=st.sampled_from(["z", "z", "z", "metricx", "comet", "z_metricx", "z_kiwi"]),
    strategy=st.sampled_from(["aligned", "reversed", "mean"]),
    threshold=st.sampled_from([None, -0.5, 0.0, 0.5, 0.75, 1.0, 2.0]),
    top=st.none() | st.integers(1, 20),
    bidirectional=st.booleans(),
)


@settings(max_examples=80)
@given(st.integers(1, 999), st.integers(1, 60), selections)
def test_selection_equals_reference_implementation(seed, pair_count, selection):
    rows = generate_scores(seed, pair_count)
    assert select_with_sql(rows, selection) == pytest.approx(select_with_reference(rows, selection))
    assert select_with_sql(rows.reverse(), selection) == select_with_sql(rows, selection)


@settings(max_examples=120)
@given(st.integers(1, 999), st.integers(1, 60), selections)
def test_exact_lazy_scoring_selects_same_rows_as_full_scoring(seed, pair_count, selection):
    full = generate_scores(seed, pair_count)

    def look_up_scores(plugin, rows):
        return full[rows["index"]].select(plugin.name)

    lazy = score_lazily(full.drop(NAMES).with_row_index(), Cascade(selection, ESTIMATORS, STATISTICS), look_up_scores)
    assert select_with_sql(lazy, selection) == select_with_sql(full, selection)
    assert all((lazy[name] == full[name]).all() for name in NAMES)


@pytest.mark.parametrize("strategy", ["aligned", "reversed", "mean"])
def test_pruning_rules_reach_target_recall_on_held_out_rows(strategy):
    exact = Cascade(Selection(threshold=0.68, strategy=strategy), ESTIMATORS, STATISTICS)
    recalled_count, selected_count = measure_cascade_recall(
        fit_pruning_rules(exact, generate_scores(1, 10_000, 4), recall=0.99), generate_scores(2, 20_000, 4)
    )
    assert 0.98 <= recalled_count / selected_count < 1
    assert measure_cascade_recall(exact, generate_scores(2, 20_000, 4)) == (selected_count, selected_count)


@pytest.mark.parametrize(("by", "threshold"), [("comet", 0.7), ("metricx", 0.3)])
def test_raw_score_equal_to_threshold_passes(by, threshold):
    rows = generate_scores(1, 5).with_columns(pl.lit(threshold, pl.Float32).alias(by))
    assert len(select_with_sql(rows, Selection(by=by, threshold=threshold))) == 10
