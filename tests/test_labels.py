"""Quality labels: the sample, the estimates, the spreadsheet, the widget, and the report's sample rows."""

import csv
import json
import zipfile

import numpy as np
import polars as pl
import pytest
import yaml
from openpyxl import load_workbook
from scipy import stats

from afrislm import UserError, evaluate_labels, label_pairs
from afrislm.mix.select import Selection
from afrislm.report.summaries import MAX_TEXT_LENGTH, ArtifactTables
from afrislm.runs.labels import read_labels, sample_for_labels, write_label_sheet
from afrislm.runs.plan import plan
from afrislm.runs.record import record_run
from afrislm.store.stage import build_stage
from benchmarks.labels import make_pool, make_synthetic_pool, run_trials, summarize_trials

POOL = make_synthetic_pool(0.33, 3).with_columns(src=pl.format("Ọ̀rọ̀ ሰላም {}", pl.int_range(pl.len())))
SAMPLE = sample_for_labels(POOL, 20)


def test_intervals_cover_the_true_values_and_weights_remove_the_bias():
    pool = make_synthetic_pool(0.95, 5, hidden_fraction=0.02)
    summary = summarize_trials(pool, trials := run_trials(pool, 40))
    assert min(summary["precision coverage"], summary["recall coverage"]) >= 95
    whole_pool = trials.filter(pl.col("kept") > 0.9999)
    assert whole_pool["precision"].mean() == pytest.approx(whole_pool["true_precision"][0], abs=0.015)
    assert (sample_for_labels(pool)["tgt"] == "good").mean() > 2 * whole_pool["true_precision"][0]


def test_a_fully_labelled_pool_gives_exact_values_and_clopper_pearson_intervals():
    pool = POOL.head(80)
    result = evaluate_labels(sample_for_labels(pool).with_columns(label="tgt"), thresholds=[-3, -1, 0])
    for row in result.table.iter_rows(named=True):
        kept = pool.filter(pl.col("z") >= row["threshold"])
        for name, total in {"precision": kept.height, "recall": (pool["tgt"] == "good").sum()}.items():
            expected = stats.binomtest((kept["tgt"] == "good").sum(), total)
            actual = row[name], row[f"{name}_low"], row[f"{name}_high"]
            assert actual == pytest.approx((expected.statistic, *expected.proportion_ci()))


def test_the_suggestion_follows_its_criterion():
    scores = np.arange(40) / 10
    sample = sample_for_labels(make_pool(scores, (scores >= 1) & (scores != 2))).with_columns(label="tgt")
    assert evaluate_labels(sample).threshold == 0.95
    assert evaluate_labels(sample, min_precision=1).threshold == 2.05
    assert evaluate_labels(sample.with_columns(label=pl.lit("good"))).threshold == 0
    result = evaluate_labels(sample.with_columns(label=pl.lit("bad")))
    assert result.threshold is None and "no pair is good" in repr(result)
    assert result.table["recall"].null_count() == result.table.height


@pytest.mark.parametrize("scores", [[0.07], [-1.0] * 30, [0, float("nan"), None, float("inf"), 1e6, -1e6]])
def test_tiny_and_degenerate_pools_keep_every_good_pair(scores):
    sample = sample_for_labels(
        {"src": ["a"] * len(scores), "tgt": ["b"] * len(scores), "z": pl.Series(scores, dtype=float)}
    )
    result = evaluate_labels(sample.with_columns(label=pl.lit("good")))
    assert result.table.filter(note="suggested").select("kept", "recall").row(0) == pytest.approx((1, 1))


def test_a_partly_labelled_sample_needs_one_label_per_stratum():
    def label_first_rows(count):
        return SAMPLE.with_columns(label=pl.when(pl.int_range(pl.len()) < count).then("tgt"))

    assert evaluate_labels(label_first_rows(10)).label_counts["unlabelled"] == 10
    with pytest.raises(UserError, match=f"1 of the 10 strata.*{SAMPLE['item'][9]}"):
        evaluate_labels(label_first_rows(9))
    with pytest.raises(UserError, match="lacks some strata"):
        evaluate_labels(label_first_rows(9).drop_nulls("label"))


@pytest.mark.parametrize(
    ("scored", "options", "message"),
    [
        (POOL.clear(), {}, "nothing to label"),
        (POOL.cast({"z": pl.String}), {}, "must be numeric"),
        (POOL, {"size": 5}, "at least 10"),
        (POOL, {"seed": -1}, "non-negative"),
        (POOL, {"mix": "pool"}, "only to a run"),
        (POOL.with_columns(src_lang=pl.lit("en"), tgt_lang=pl.lit("sw")), {"languages": "Zulu"}, "No scored pair"),
        ("missing.parquet", {}, "missing.parquet"),
    ],
)
def test_invalid_sample_arguments_raise(scored, options, message):
    with pytest.raises(UserError, match=message):
        sample_for_labels(scored, **options)


def test_sheet_commands_round_trip_text_and_hide_the_scores(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    texts = ["=1+1", "+255 700", "007", "@user", "1/2", "#N/A", "-", "TRUE", "NA", "<b>&amp;</b>"]
    POOL.head(10).with_columns(src=pl.Series(texts)).write_parquet("scores.parquet")
    cli("label-sheet", "scores.parquet", "--out", "sheet.xlsx")
    with zipfile.ZipFile("sheet.xlsx") as archive:
        assert b"<f>" not in archive.read("xl/worksheets/sheet1.xml")
    workbook = load_workbook("sheet.xlsx")
    header, *rows = workbook.active.iter_rows(min_row=2)
    assert [cell.value for cell in header] == ["item", "from", "into", "source", "translation", "label", "comment"]
    assert {(row[3].value, row[3].data_type) for row in rows} == {(text, "s") for text in texts}
    for row, spellings in zip(
        rows, [(0, 1), (False, True), ("No ", "YES"), ("b", "g"), ("bad", "good")] * 2, strict=True
    ):
        row[5].value = spellings[row[4].value == "good"]
    workbook.save("sheet.xlsx")
    with pytest.raises(SystemExit, match="exists"):
        cli("label-sheet", "scores.parquet", "--out", "sheet.xlsx")
    assert json.loads(cli("labels", "sheet.xlsx", "--json"))["label_counts"] == dict(
        POOL["tgt"][:10].value_counts().rows()
    )
    assert "select:\n  threshold:" in cli("labels", "sheet.xlsx")


@pytest.mark.parametrize(
    ("name", "delimiter", "encoding"),
    [("a.csv", ",", "utf-8"), ("a.csv", ";", "utf-8-sig"), ("a.csv", ",", "cp1252"), ("a.txt", "\t", "utf-16")],
)
def test_labels_are_independent_of_file_format_and_row_order(name, delimiter, encoding, tmp_path):
    sample = SAMPLE.with_columns(src=pl.col("src") + ' é, "x";\ny')
    key = write_label_sheet(sample, tmp_path / "sheet.xlsx")
    title, header, *rows = load_workbook(tmp_path / "sheet.xlsx").active.values
    with (tmp_path / name).open("w", encoding=encoding, errors="replace", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [title, header, *([*row[:5], row[4], ""] for row in rows[::-1])]
        )
    assert read_labels(tmp_path / name, key).equals(sample.with_columns(label="tgt"))
    other_key = write_label_sheet(sample_for_labels(POOL, 20, seed=1), tmp_path / "other.xlsx")
    with pytest.raises(UserError, match="the key has no item"):
        read_labels(tmp_path / name, other_key)


def test_widgets_save_each_label_and_keep_those_of_another_widget(tmp_path):
    path = tmp_path / "labels.parquet"
    first, second = label_pairs(POOL, path, 10), label_pairs(POOL, path, 10)
    for name in ("good", "good", "previous", "bad"):
        first.buttons[name].click()
    for name in ("next", "next", "unsure"):
        second.buttons[name].click()
    assert read_labels(path)["label"].to_list() == ["good", "bad", "unsure", *[None] * 7]
    resumed = label_pairs(path=path)
    for name in ["good"] * 8:
        resumed.buttons[name].click()
    assert "too few labels" in resumed.content.value
    for name in ["previous"] * 8 + ["bad"]:
        resumed.buttons[name].click()
    assert resumed.content.value == evaluate_labels(path)._repr_html_()
    with pytest.raises(UserError, match="another sample"):
        label_pairs(POOL, path, 20)


def test_the_widget_escapes_text_and_reports_a_failed_write(tmp_path):
    labeller = label_pairs(POOL.with_columns(src=pl.lit("<i>1 < 2")), tmp_path / "labels.parquet")
    assert "&lt;i&gt;1 &lt; 2" in labeller.content.value
    labeller.path.write_text("truncated")
    labeller.buttons["good"].click()
    assert "not saved" in labeller.status.value and labeller.index == 0


@pytest.fixture(scope="module")
def sample_run(tmp_path_factory):
    overrides = ["select={strategy: mean, threshold: 0, rules: [{src: yor, threshold: -1}]}"]
    sample_plan = plan("sample", overrides, tmp_path_factory.mktemp("store"))
    run = record_run(sample_plan)
    build_stage(sample_plan.get_stage("mix"))
    return run, sample_plan.get_stage("select")


@pytest.mark.integration
def test_a_run_sample_has_the_scores_texts_and_selection_of_its_mix(sample_run, tmp_path, cli):
    run, _ = sample_run
    sample = sample_for_labels(run, 10_000, languages="Hausa")
    scores = run.sql("SELECT (z + z_reversed) / 2 AS z FROM scores WHERE src_lang = 'hau'")["z"]
    assert sample["z"].sort().to_list() == pytest.approx(scores.sort().to_list(), abs=1e-5)
    assert set(sample["src_lang"]) == {"eng", "hau"}
    selected = sample.join(run.sql("FROM mix"), on=["src_lang", "tgt_lang", "src", "tgt"], how="semi")
    assert (
        set(selected["item"]) == set(sample.filter("selected")["item"]) == set(sample.filter(pl.col("z") >= 0)["item"])
    )
    result = evaluate_labels(
        sample.with_columns(label=pl.when("selected").then(pl.lit("good")).otherwise(pl.lit("bad")))
    )
    assert result.table.filter(note="current selection").select("precision", "recall").row(0) == (1, 1)
    selection = Selection.model_validate(yaml.safe_load(result.recipe_snippet)["select"])
    assert selection.get_threshold("", "hau", "eng") == selection.get_threshold("", "eng", "hau") == result.threshold
    assert selection.get_threshold("", "eng", "swh") == "auto"
    assert "100 pairs" in cli("label-sheet", "--store", run.folder.parents[1], "--out", tmp_path / "sheet.xlsx")


@pytest.mark.integration
def test_report_samples_are_bounded_and_nearest_to_the_cut_of_each_direction(sample_run):
    run, select = sample_run
    tables = ArtifactTables([artifact for artifact in run.artifacts if artifact.mix_name == select.name])
    scores = run.sql("""
        SELECT src_lang || '→' || tgt_lang AS direction, (z + z_reversed) / 2 AS score,
               score >= if(src_lang = 'yor', -1, 0) AS selected FROM scores""")
    for is_selected, aggregate in ((True, pl.min), (False, pl.max)):
        rows = tables.sample_scored_pairs(is_selected, select.selection, select.scales, 16)
        expected = scores.filter(selected=is_selected).group_by("direction").agg(aggregate("score")).rows()
        assert dict(rows.filter(sample="nearest").select("direction", "z").rows()) == pytest.approx(
            dict(expected), abs=1e-3
        )
        assert rows.unique(["direction", "row"]).height == 16
    reasons = set(tables.sql("SELECT reason FROM rejected")["reason"])
    assert sorted(tables.sample_rejected_rows(100, row_limit=len(reasons))["reason"]) == sorted(reasons)
    assert tables.sample_rejected_rows(1000)["src"].str.len_chars().max() <= MAX_TEXT_LENGTH + 1
