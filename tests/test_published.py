"""Consistency of the transcribed tables with their totals and each other, including the paper's known discrepancies."""

from itertools import pairwise

import polars as pl
import pytest

from afrislm.evaluate.systems import load_baselines
from afrislm.evaluate.tables import METRIC_DECIMALS, get_metric_polarity
from afrislm.figures.study import PUBLISHED_DIRECTORY, SYSTEM_GROUPS, load_published, read_published_csv
from afrislm.languages import list_languages


def get_values(name, *keys, **constraints):
    rows = read_published_csv(name).filter(True, **constraints)
    return {row[0] if len(keys) == 1 else row[:-1]: row[-1] for row in rows.select(*keys, "value").iter_rows()}


def get_language_codes(group):
    return {language.code for language in list_languages(group)}


SCORES = get_values("table_17", "system", "benchmark", "metric") | get_values(
    "table_18", "system", "benchmark", "metric"
)


def test_all_tables_exist_and_have_unique_keys():
    assert {f"table_{number:02}" for number in range(1, 19)} <= {
        file.stem for file in PUBLISHED_DIRECTORY.glob("*.csv")
    }
    for file in PUBLISHED_DIRECTORY.glob("*.csv"):
        assert not read_published_csv(file.stem).drop("value").is_duplicated().any()


@pytest.mark.parametrize(
    ("name", "other_row", "expected_differences"),
    [
        ("table_04", "others", {"raw": 2, "eng→xx": -1, "xx→yy": -1, "bidirectional": -1}),
        ("table_05", "eng", {"preprocessed": -1, "eng→xx": -2, "xx→eng": -2}),
    ],
)
def test_language_counts_sum_to_the_total_within_rounding(name, other_row, expected_differences):
    rows = read_published_csv(name).filter(pl.col("language") != "Total")
    assert set(rows["language"]) == get_language_codes("africa-iid") | {other_row}
    totals = get_values(name, "step", language="Total")
    differences = {step: (rows.filter(step=step)["value"].sum() - total) / 1000 for step, total in totals.items()}
    assert {step: difference for step, difference in differences.items() if difference} == expected_differences
    wide = rows.pivot("step", index="language", values="value").fill_null(0)
    assert (
        wide.select((pl.col("raw") >= pl.col("clean")) & (pl.col("clean") >= pl.col("preprocessed"))).to_series().all()
    )


def test_only_tswana_exceeds_the_apparent_cap_in_table_4():
    selected = get_values("table_04", "language", step="eng→xx")
    assert {code: count for code, count in selected.items() if 1.5e6 < count < 2e7} == {"tsn": 1609e3}


@pytest.mark.parametrize(
    ("name", "final_count"), [("table_08", 352_582), ("table_11", 24_114_303), ("table_13", 3_129_175)]
)
def test_kept_equals_previous_minus_removed(name, final_count):
    steps = read_published_csv(name).pivot("quantity", index="step", values="value").rows(named=True)
    for previous, step in pairwise(steps):
        assert step["kept"] == (previous["kept"] - step["removed"] if step["removed"] else 2 * previous["kept"])
        assert step["retained"] == round(100 * step["kept"] / previous["kept"], 2)
    assert steps[-1]["kept"] == final_count


def test_table_9_sums_to_the_subtotals_in_the_text():
    examples = get_values("table_09", "dataset", quantity="examples")
    assert examples.pop("Total") == sum(examples.values()) == 2_306_800
    assert sum(examples[name] for name in ("African-UltraChat", "African-Alpaca", "Kakugo", "Aya Dataset")) == 1_553_944
    assert sum(examples[name] for name in ("AfriSenti", "AfriADR", "AfriXNLI")) == 123_448
    assert examples["MasakhaNEWS"] + examples["XLSum"] == 74_581
    assert round(2_306_800 + get_values("table_10", "dataset")["Total"], -5) == 4_600_000


def test_table_12_sums_to_the_first_three_steps_of_table_11():
    rows = read_published_csv("table_12")
    assert set(rows["language"]) == get_language_codes("asia-europe")
    sums = rows.group_by("step", maintain_order=True).agg(pl.sum("value"))["value"]
    assert sums.to_list() == pytest.approx(list(get_values("table_11", "step", quantity="kept").values())[:3], abs=1000)


def test_table_14_check_marks_sum_to_its_totals():
    for (_,), rows in read_published_csv("table_14").partition_by("benchmark", as_dict=True).items():
        counts = dict(rows.select("language", "value").drop_nulls().iter_rows())
        assert counts.pop("Directions") == 2 * counts.pop("Languages") == 2 * len(counts)
        assert set(counts) <= get_language_codes("africa-ood")


def test_table_15_combined_runs_are_unions_of_both_sources():
    wide = read_published_csv("table_15").pivot("source", index=["configuration", "level", "quantity"], values="value")
    tokens = wide.filter(quantity="tokens")
    differences = ((tokens["combined"] - tokens["open-source"] - tokens["synthetic"]) / 1e9).round(2)
    assert len(differences) == 12 and differences.abs().max() == 0.01
    between = pl.col("combined").is_between("open-source", "synthetic")
    assert wide.filter(quantity="threshold").select(between).to_series().all()


def test_figure_4_points_are_runs_of_table_15():
    tokens = get_values("table_15", "source", "configuration", "level", quantity="tokens")
    unfiltered, *filtered = read_published_csv("figure_04").select("source", "configuration", "level", "tokens").rows()
    assert [tokens[row[:3]] for row in filtered] == [row[3] for row in filtered] == [1.76e9, 32.37e9]
    assert round(100 * (1 - filtered[0][3] / unfiltered[3])) == 96


def test_figure_7_lies_between_the_groups_of_figure_9():
    by_group = get_values("figure_09", "asia_europe", "languages")
    for mix, change in get_values("figure_07", "asia_europe").items():
        assert by_group[mix, "Asia"] < change < by_group[mix, "Europe"]


def test_table_3_is_a_subset_of_table_17():
    main = get_values("table_03", "system", "benchmark", "metric")
    assert len(main) == 45 and len(SCORES) == 25 * 3 * 4 and main.items() <= SCORES.items()


def test_declared_baselines_are_the_systems_of_table_17():
    declared = {
        (baseline.name, SYSTEM_GROUPS[baseline.family], round(baseline.size * 1e9))
        for baseline in load_baselines().values()
    }
    assert declared == set(load_published("figure_01").select("system", "group", pl.col("parameters").round()).rows())


def test_z_ranks_below_second_only_on_smol_into_english():
    """Section 5.1 claims it for Table 1, and says that Tables 6 and 7 follow the same pattern."""
    rows = pl.concat(read_published_csv(name) for name in ("table_01", "table_06", "table_07"))
    score = pl.col("value") * pl.col("metric").map_elements(get_metric_polarity, pl.Int64)
    ranked = rows.with_columns(rank=score.rank("min", descending=True).over("benchmark", "direction", "metric"))
    below_second = ranked.filter(pl.col("rank") > 2, estimator="z").select("benchmark", "direction", "metric")
    assert below_second.rows() == [("Smol", "xx→eng", "chrf++")]


def test_table_16_disagrees_with_the_differences_of_tables_17_and_18():
    deltas = get_values("table_16", "system", "baseline", "benchmark", "metric", quantity="delta")
    mismatch_counts, sign_flip_count = {"Flores-200": 0, "BOUQuET": 0, "Smol": 0}, 0
    for (system, baseline, benchmark, metric), delta in deltas.items():
        difference = SCORES[system, benchmark, metric] - SCORES[baseline, benchmark, metric]
        mismatch_counts[benchmark] += abs(difference - delta) > 1.51 * 10 ** -METRIC_DECIMALS.get(
            metric, 2
        )  # tolerance for three rounded values
        sign_flip_count += difference * delta < 0
    assert (len(deltas), mismatch_counts, sign_flip_count) == (120, {"Flores-200": 10, "BOUQuET": 37, "Smol": 35}, 7)
    for benchmark, metric in {key[2:] for key in deltas}:  # Table 16 is internally consistent
        small, middle, large = (f"TranslatePsy-AfriSLM-{size}" for size in ("0.8B", "2B", "4B"))
        steps = deltas[large, middle, benchmark, metric] + deltas[middle, small, benchmark, metric]
        assert steps == pytest.approx(
            deltas[large, small, benchmark, metric], abs=1.51 * 10 ** -METRIC_DECIMALS.get(metric, 2)
        )
