"""The automatic threshold: its estimate, and its use in tables, files and recipes."""

import json

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from recipes import make_estimators_override, make_plugin_spec

from afrislm.assets import SAMPLE
from afrislm.errors import UserError
from afrislm.mix.select import select_pairs
from afrislm.quality import api
from afrislm.quality.api import read_frame, score, score_files
from afrislm.quality.threshold import estimate_threshold
from afrislm.runs.plan import plan
from afrislm.runs.record import record_run
from afrislm.runs.why import why
from afrislm.store.stage import build_stage

HUMAN = SAMPLE / "human.tsv"
ESTIMATORS = [make_plugin_spec("Matching", name="match", cost=1), make_plugin_spec("Matching", name="error", cost=9)]
KEY = ["src_lang", "tgt_lang", "src", "tgt"]


def make_pool(pair_count=150, noise_count=50):
    """Pairs whose sides have the same number, after `noise_count` pairs with different numbers."""
    numbers = np.arange(1000, 1000 + pair_count)
    target_numbers = np.where(np.arange(pair_count) < noise_count, numbers + 5000, numbers)
    return pl.DataFrame(
        {
            "src_lang": "eng",
            "tgt_lang": "hau",
            "src": [f"The market has {number} stalls." for number in numbers],
            "tgt": [f"Kasuwar tana da rumfuna {number}." for number in target_numbers],
            "is_true": numbers == target_numbers,
        }
    )


def plan_recipe(directory, *overrides):
    make_pool().select(eng="src", hau="tgt").write_csv(pool_file := directory / "pool.tsv", separator="\t")
    sources = [
        {"name": name, "role": role, "src": "en", "tgt": "ha", "files": str(path)}
        for name, role, path in [("web", "pool", pool_file), ("human", "human", HUMAN)]
    ]
    recipe = {"name": "auto", "sources": sources, "curate": {"lid": "none", "near": None, "filters": []}}
    return plan(recipe, [make_estimators_override(*ESTIMATORS), *overrides], directory / "store")


@pytest.fixture(scope="module")
def human():
    return read_frame(HUMAN, "en", "ha")


@pytest.fixture(scope="module")
def scored(human):
    return score(make_pool(), human, ESTIMATORS, bidirectional=True)


@pytest.mark.parametrize("noise_fraction", [0, 1 / 3, 0.8])
@pytest.mark.parametrize("seed", range(3))
def test_estimate_separates_a_pool_from_another_domain(noise_fraction, seed):
    rng = np.random.default_rng(seed)
    noise = rng.normal(-3.6, 0.3, round(3000 * noise_fraction))
    true = rng.gamma(4, 0.5, 3000 - len(noise)) - 3.5  # mostly below the human median, and overlapping the noise
    negatives, human = pl.Series(rng.normal(-3.5, 0.3, 1000)), pl.Series(rng.normal(0, 1, 1000))
    estimate = estimate_threshold(pl.Series([*true, *noise]), negatives, human)
    assert np.mean(true >= estimate.threshold) >= 0.93 and np.sum(noise >= estimate.threshold) <= 0.07 * len(noise)
    assert estimate.noise_fraction == pytest.approx(noise_fraction, abs=0.07)


def test_estimate_rejects_a_pool_of_noise_and_handles_tied_scores():
    rng = np.random.default_rng(0)
    pool, negatives, human = (pl.Series(rng.normal(mean, 1, 1000)) for mean in (-5, -5, 0))
    assert (pool >= estimate_threshold(pool, negatives, human).threshold).mean() <= 0.08
    estimate = estimate_threshold(pl.Series([0, 0, 0, 2, 3] * 20), pl.Series([0] * 400), pl.Series([2, 3, 4] * 40))
    assert 0 < estimate.threshold <= 2 and estimate.noise_fraction == pytest.approx(0.6)


def test_estimator_that_cannot_detect_misalignment_falls_back_to_human_scores(human):
    scored = score(make_pool(), human, make_plugin_spec("Noisy", name="quality"))
    assert scored["noise_fraction"].is_null().all() and select_pairs(scored).height > 0.85 * scored.height


@pytest.mark.parametrize("strategy", ["aligned", "reversed", "mean"])
def test_default_selects_the_true_pairs_after_a_round_trip(scored, tmp_path, strategy):
    scored.to_pandas().to_parquet(tmp_path / "scored.parquet")
    selected = select_pairs(pl.read_parquet(tmp_path / "scored.parquet"), strategy=strategy)
    assert_frame_equal(selected.select(KEY), scored.filter("is_true").select(KEY))
    assert scored["noise_fraction"].to_numpy() == pytest.approx(1 / 3, abs=0.1)


@pytest.mark.parametrize(("pair_count", "noise_count"), [(1, 0), (1, 1), (5, 2)])
def test_tiny_pool_keeps_its_true_pairs(human, pair_count, noise_count):
    scored = score(make_pool(pair_count, noise_count), human, ESTIMATORS)
    assert_frame_equal(select_pairs(scored), scored.filter("is_true"))


def test_pool_of_copies_selects_nothing(human):
    assert select_pairs(score(make_pool().with_columns(tgt="src"), human, ESTIMATORS)).is_empty()


def test_table_without_a_usable_threshold_raises(scored):
    with pytest.raises(UserError, match="lacks the numeric column `auto_threshold`"):
        select_pairs(scored.drop("auto_threshold"))
    with pytest.raises(UserError, match="300 rows of `scored` have no `auto_threshold`"):
        select_pairs(scored.with_columns(auto_threshold=float("nan")))
    with pytest.raises(UserError, match="Pass a number as `threshold` for z_match"):
        select_pairs(scored, by="z_match")
    with pytest.raises(UserError, match="a finite number, `auto` or null"):
        select_pairs(scored, "automatic")


def test_threshold_of_a_file_does_not_depend_on_batches_or_row_order(scored, tmp_path, monkeypatch):
    monkeypatch.setattr(
        api,
        "read_pairs",
        lambda *arguments, read=api.read_pairs: (
            batch for frame in read(*arguments) for batch in frame.iter_slices(60)
        ),
    )
    make_pool().reverse().select(eng="src", hau="tgt").write_csv(file := tmp_path / "pool.tsv", separator="\t")
    written = score_files([file], "en", "ha", [HUMAN], tmp_path / "z.parquet", ESTIMATORS).collect()
    assert written["auto_threshold"].unique().to_list() == [scored["auto_threshold"][0]]
    assert select_pairs(written).height == 100


@pytest.mark.integration
def test_recipe_stores_and_reports_the_thresholds(tmp_path):
    run_plan = plan_recipe(tmp_path, "select.rules=[{src: hau, threshold: 0}]")
    summary = (build_stage(run_plan.get_stage("report")).path / "summary.txt").read_text(encoding="utf-8")
    run = record_run(run_plan)
    automatic, explicit = run.sql("FROM thresholds ORDER BY src_lang").to_dicts()
    assert automatic["method"] == "negatives" and automatic["noise_fraction"] == pytest.approx(1 / 3, abs=0.1)
    assert automatic["human_pass_fraction"] > 0.95 and f"{automatic['threshold']:g}" in summary
    assert explicit["method"] == "explicit" and explicit["human_pass_fraction"] == pytest.approx(0.5, abs=0.05)
    assert set(run.sql("FROM mix WHERE src_lang = 'eng'")["src"]) == set(make_pool().filter("is_true")["src"])
    trace = repr(why("The market has 1000 stalls.", run))
    assert f"eng→hau: automatic threshold {automatic['threshold']:g} on aligned z" in trace
    assert "hau→eng: explicit threshold 0 on aligned z" in trace


@pytest.mark.parametrize(
    "selection",
    [{"top": 20}, {"by": "error", "threshold": "auto", "strategy": "mean"}, {"rules": [{"src": "ha", "threshold": 1}]}],
)
def test_lazy_scoring_selects_the_same_rows(tmp_path, selection):
    chosen = []
    for lazy in ("true", "false"):
        (directory := tmp_path / lazy).mkdir()
        run_plan = plan_recipe(directory, f"select={json.dumps(selection)}", f"score.lazy={lazy}", "score.sample=40")
        chosen.append(build_stage(run_plan.get_stage("select")).read_table("chosen"))
        assert ("sieve" in {stage.kind for stage in run_plan.stages}) == (lazy == "true")
    assert_frame_equal(*chosen)
    assert chosen[0].filter(src_lang="eng").height == selection.get("top", 100)


def test_imported_scores_use_the_human_method(human, tmp_path):
    pairs = pl.concat([make_pool().drop("is_true"), human.drop("row")])
    score(pairs, human, ESTIMATORS[0], bidirectional=True).write_parquet(file := tmp_path / "scores.parquet")
    imported = {"use": "imported", "file": str(file), "name": "match", "higher_is_better": True}
    select = build_stage(plan_recipe(tmp_path, make_estimators_override(imported)).get_stage("select"))
    thresholds = select.read_table("thresholds").filter(src_lang="eng").row(0, named=True)
    assert (thresholds["method"], thresholds["noise_fraction"]) == ("human", None)
    assert thresholds["human_pass_fraction"] == pytest.approx(0.95, abs=0.01)
    selected = select_pairs(score(make_pool(), human, imported))
    assert selected["is_true"].all() and selected.height > 85


def test_only_an_automatic_threshold_scores_negatives_and_needs_calibration(tmp_path):
    assert "negatives" not in {stage.kind for stage in plan_recipe(tmp_path, "select.threshold=0.68").stages}
    with pytest.raises(UserError, match="must be a number or null"):
        plan_recipe(tmp_path, "score.calibrate=false", "select={by: match, threshold: auto}")
