"""Averages, changes and correlations against values worked by hand and scipy."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from afrislm.errors import UserError
from afrislm.evaluate.compare import against, by_language, correlations, get_direction_group, macro
from afrislm.languages import list_languages

METRICS = pl.DataFrame(
    [
        ("base", "flores", "eng", "nso", 10.0),
        ("base", "flores", "nso", "eng", 20.0),
        ("base", "smol", "eng", "nso", 60.0),
        ("base", "smol", "eng", "pcm", 90.0),
        ("tuned", "flores", "eng", "nso", 20.0),
        ("tuned", "flores", "nso", "eng", 30.0),
        ("tuned", "smol", "eng", "nso", 70.0),
        ("tuned", "smol", "eng", "pcm", 60.0),
        ("file", "smol", "eng", "nso", 30.0),
    ],
    ["system", "benchmark", "src_lang", "tgt_lang", "score"],
    orient="row",
).with_columns(metric=pl.lit("chrf++"), signature=pl.lit("v1"))


def test_macro_average_covers_only_directions_common_to_all_systems():
    assert set(macro(METRICS).select("benchmark", "system", "score", "directions").rows()) == {
        *(("flores", "base", 15, 2), ("flores", "tuned", 25, 2)),
        *(("smol", "base", 60, 1), ("smol", "tuned", 70, 1), ("smol", "file", 30, 1)),
    }
    assert macro(METRICS, by=())["score"].to_list() == [60, 70, 30]
    assert macro(METRICS[[3, 8]]).select("score", "directions").rows() == [(None, 0)] * 2


def test_a_third_system_does_not_narrow_the_comparison_of_two():
    changes = against(METRICS, "base").select("system", "directions", "baseline", "score", "change")
    assert changes.rows() == [("tuned", 4, 45, 45, 0), ("file", 1, 60, 30, -50)]
    assert by_language(METRICS, "tuned", "base").select("language", "delta").rows() == [("nso", 10), ("pcm", -30)]


def test_change_is_negative_if_worse_and_null_for_a_zero_baseline():
    errors = METRICS[[0, 4]].with_columns(metric=pl.lit("metricx"))
    assert against(errors, "base")["change"].to_list() == [-100]
    assert against(errors.with_columns(pl.col("score") - 10), "base")["change"].to_list() == [None]


def test_correlations_equal_scipy_with_ties_and_missing_scores():
    first, second = np.random.default_rng(0).integers(8, size=(2, 50)).astype(float)
    scores_by_metric = {"chrf++": first, "metricx": (second - first)[:40]}
    rows = pl.concat(
        pl.DataFrame({"row": range(len(scores)), "metric": name, "score": scores})
        for name, scores in scores_by_metric.items()
    )
    expected = stats.spearmanr(first[:40], (first - second)[:40]).statistic
    assert correlations(rows).select("spearman", "items").row(0) == (pytest.approx(expected), 40)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: macro(METRICS.with_columns(signature="system")), "the signature of base and tuned differ"),
        (lambda: macro(pl.concat([METRICS, METRICS])), "two scores"),
        (lambda: against(METRICS, "bass"), "Did you mean 'base'"),
        (lambda: against(METRICS[:4], "base"), "no system to compare"),
        (lambda: correlations(METRICS), "two metrics"),
    ],
)
def test_incomparable_scores_raise(call, message):
    with pytest.raises(UserError, match=message):
        call()


def test_language_group_sizes_match_the_paper():
    groups = pl.Series(
        [get_direction_group(first.code, "eng") for first in list_languages() if first.code != "eng"]
    ).value_counts()
    sizes = dict(groups.rows())
    assert (sizes["africa-iid"], sizes["africa-ood"], sizes["asia"] + sizes["europe"]) == (19, 8, 38)
