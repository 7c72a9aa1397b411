"""The calibrate, score, sieve and select stages, and `afrislm score`."""

import json
from collections import Counter
from dataclasses import replace

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from recipes import NO_MODELS, make_estimators_override, make_plugin_spec

from afrislm.assets import SAMPLE
from afrislm.errors import UserError
from afrislm.mix import mix_stages
from afrislm.quality import estimators
from afrislm.quality.api import read_frame, score
from afrislm.report.summaries import build_funnel
from afrislm.runs.plan import plan
from afrislm.store.stage import build_stage, get_lineage
from afrislm.store.views import query_artifacts
lazy from afrislm.quality.untrained import untrained_comet, untrained_metricx

EXPENSIVE_ESTIMATORS = make_estimators_override(
    make_plugin_spec("Noisy", name="expensive", error=True, cost=9), make_plugin_spec("Noisy", name="cheap", cost=1)
)
POOL, HUMAN = SAMPLE / "pool.eng-hau.tsv", SAMPLE / "human.tsv"


@pytest.fixture
def pop_scored_rows(tmp_path, monkeypatch):
    """A function that returns the rows that the test plug-ins have scored since its previous call."""
    monkeypatch.setenv("SCORED", str(log := tmp_path / "scored"))

    def pop_rows():
        log.touch()
        lines = log.read_text(encoding="utf-8").splitlines()
        log.unlink()
        return lines

    return pop_rows


def build_selection(store, *overrides, stage_kind="select"):
    stage = plan("demo", [*NO_MODELS, *overrides], store).get_stage(stage_kind)
    build_stage(stage)
    return stage


def query_lineage(stage, text):
    return query_artifacts([step.artifact for step in get_lineage(stage)], text)


@pytest.mark.parametrize(
    "selection",
    [
        "{threshold: 0.9}",
        "{threshold: 0.5, strategy: mean, bidirectional: false}",
        "{threshold: null, top: 10, strategy: reversed}",
        "{by: expensive, threshold: 3}",
    ],
)
def test_lazy_scoring_selects_same_rows_with_fewer_scores(tmp_path, pop_scored_rows, selection):
    lazy = build_selection(tmp_path, EXPENSIVE_ESTIMATORS, "score.sample=50", f"select={selection}")
    first = pop_scored_rows()
    full = build_selection(tmp_path, EXPENSIVE_ESTIMATORS, "score.lazy=false", f"select={selection}")
    remaining = pop_scored_rows()
    assert lazy.artifact.read_table("chosen").height
    assert_frame_equal(lazy.artifact.read_table("chosen"), full.artifact.read_table("chosen"))
    assert remaining and max(Counter(first + remaining).values()) == 1


def test_changed_threshold_computes_only_uncached_scores(tmp_path, pop_scored_rows):
    def select_at(threshold, *overrides):
        return build_selection(
            tmp_path, EXPENSIVE_ESTIMATORS, "score.sample=20", f"select.threshold={threshold}", *overrides
        )

    first = select_at(0.8)
    assert query_lineage(first, "SELECT count(*) FROM scores WHERE z IS NULL").item()
    assert not query_lineage(first, "SELECT count(*) FROM score_sample WHERE z IS NULL").item()
    pop_scored_rows()
    select_at(1.0)
    assert not pop_scored_rows()
    less_strict = select_at(0.2)
    assert {line.split("\t")[0] for line in pop_scored_rows()} == {"expensive"}
    assert_frame_equal(
        less_strict.artifact.read_table("chosen"), select_at(0.2, "score.lazy=false").artifact.read_table("chosen")
    )


def test_overestimated_top_threshold_does_not_change_selection(tmp_path, monkeypatch):
    monkeypatch.setattr(
        mix_stages,
        "estimate_top_thresholds",
        lambda cascade, *_: replace(cascade, direction_thresholds={"eng-hau": 1.2}),
    )
    settings = [EXPENSIVE_ESTIMATORS, "score.sample=20", "select={threshold: null, top: 90}"]
    lazy, full = build_selection(tmp_path, *settings), build_selection(tmp_path, *settings, "score.lazy=false")
    assert lazy.scores.artifact.is_built
    assert_frame_equal(lazy.artifact.read_table("chosen"), full.artifact.read_table("chosen"))


def test_recall_with_top_counts_selected_rows(tmp_path):
    stage = build_selection(tmp_path, EXPENSIVE_ESTIMATORS, "score.recall=0.9", "select={threshold: null, top: 3}")
    assert stage.scores.artifact.get_metadata()[-1]["held_back"]["found"] == sum(
        id[8] >= "8" for id in stage.artifact.read_table("chosen")["id"]
    )


def test_sample_is_weighted_and_separate_from_scores_view(tmp_path):
    sample = build_selection(tmp_path, EXPENSIVE_ESTIMATORS, "score.sample=50").scores.sample
    assert query_lineage(sample, "SELECT sum(weight) FROM score_sample").item() == pytest.approx(
        sum(sample.pair_counts.values()), rel=0.25
    )
    with pytest.raises(UserError, match="scores does not exist"):
        query_lineage(sample, "FROM scores")


def test_fully_rejected_pool_reports_rejection_reasons(tmp_path):
    (file := tmp_path / "copies.tsv").write_text("eng\thau\nGood morning\tGood morning\n")
    sources = [
        {"name": role, "role": role, "src": "en", "tgt": "ha", "files": str(path)}
        for role, path in [("pool", file), ("human", HUMAN)]
    ]
    with pytest.raises(UserError, match=r"rejected every row of the mix `pool` \(copy\)"):
        build_selection(tmp_path, f"sources={json.dumps(sources)}")
    stages = plan("demo", [*NO_MODELS, f"sources={json.dumps(sources)}", "score=null"], tmp_path)
    assert build_funnel(stages.get_stage("dedup", "pool").artifact).height == 1
    assert "copy" in (build_stage(stages.get_stage("report")).path / "summary.txt").read_text()


def test_recall_with_prefilter_is_measured_on_held_out_rows(tmp_path):
    approximate = build_selection(
        tmp_path, EXPENSIVE_ESTIMATORS, "score.recall=0.9", "score.sieve=light", "select.threshold=0.3"
    )
    full = build_selection(tmp_path, EXPENSIVE_ESTIMATORS, "score.lazy=false", "select.threshold=0.3")
    actual, expected = (set(stage.artifact.read_table("chosen").rows()) for stage in (approximate, full))
    held_out_counts = approximate.scores.artifact.get_metadata()[-1]["held_back"]
    assert actual < expected
    assert held_out_counts == {
        "found": sum(id[8] >= "8" for id, *_ in actual),
        "selected": sum(id[8] >= "8" for id, *_ in expected),
    }


def test_failed_job_loses_at_most_one_batch(tmp_path, pop_scored_rows, monkeypatch):
    fragile = make_estimators_override(make_plugin_spec("Fragile", name="fragile"))
    build_stage(plan("demo", [*NO_MODELS, fragile], tmp_path).get_stage("calibrate"))
    monkeypatch.setattr(estimators, "SCORE_BATCH_ROWS", 100)
    monkeypatch.setenv("RAISE", "1")
    monkeypatch.setenv("FAULT_COUNTDOWN", str(fuse := tmp_path / "countdown"))
    fuse.write_text("3")
    pop_scored_rows()
    with pytest.raises(ZeroDivisionError):
        build_selection(tmp_path, fragile)
    fuse.unlink()
    before, stage = pop_scored_rows(), build_selection(tmp_path, fragile)
    assert len(before) == 300
    assert len(pop_scored_rows()) == stage.scores.artifact.read_table("scores").height - 300


def test_imported_scores_give_same_selection(tmp_path):
    computed = build_selection(
        tmp_path / "a", make_estimators_override(make_plugin_spec("Noisy", name="metricx", error=True))
    )
    rows = query_lineage(
        computed,
        """SELECT DISTINCT s.src_lang, s.tgt_lang, metricx,
                  if(s.src_lang = p.src_lang, src, tgt) AS src, if(s.src_lang = p.src_lang, tgt, src) AS tgt
           FROM (FROM scores UNION ALL BY NAME FROM human_scores) s JOIN pairs p USING (id)""",
    )

    def select_with_imported_scores(frame):
        frame.write_parquet(file := tmp_path / "scores.parquet")
        return build_selection(
            tmp_path / "b", make_estimators_override({"use": "imported", "file": str(file), "name": "metricx"})
        )

    assert_frame_equal(
        select_with_imported_scores(rows).artifact.read_table("chosen"), computed.artifact.read_table("chosen")
    )
    with pytest.raises(UserError, match="from 0 to 25"):
        select_with_imported_scores(rows.with_columns(-pl.col("metricx")))
    with pytest.raises(UserError, match="has no metricx score"):
        select_with_imported_scores(rows.filter(pl.col("src_lang") != "hau"))


@pytest.mark.parametrize(
    ("value", "message"), [("nan", "constant is nan"), ("inf", "must be finite"), ("1", "MAD is 0")]
)
def test_scores_with_undefined_z_raise_error(tmp_path, value, message):
    with pytest.raises(UserError, match=message):
        build_selection(tmp_path, make_estimators_override(make_plugin_spec("Constant", value=value)))


def test_mix_text_is_in_training_direction(tmp_path):
    stage = build_selection(tmp_path, "select={threshold: null, bidirectional: false}", stage_kind="mix")
    mix = query_lineage(stage, "FROM mix")
    assert {("eng", "hau"), ("yor", "eng")} <= set(mix.select("src_lang", "tgt_lang").rows())
    assert mix.filter(src_lang="hau").is_empty()
    both = query_lineage(build_selection(tmp_path, "select.threshold=null", stage_kind="mix"), "FROM mix")
    assert both.height == 2 * mix.height
    assert both.filter(src_lang="amh")["src"].str.contains(r"\p{Ethiopic}").all()


def test_score_command_keeps_all_rows_and_is_order_independent(tmp_path, cli):
    cli("score", POOL, "--src", "English", "--tgt", "ha", "--human", HUMAN, "--out", out := tmp_path / "z.parquet")
    written, pairs = pl.read_parquet(out), read_frame([POOL], "en", "ha")
    assert_frame_equal(written.select("row", "src", "tgt"), pairs.select("row", "src", "tgt"))
    assert written["z"].is_finite().all() and not written["z"].has_nulls()
    shuffled = score(pairs.sample(fraction=1.0, shuffle=True, seed=1), read_frame([HUMAN], "en", "ha"))
    assert shuffled["z"].to_list() == written[shuffled["row"] - 1]["z"].to_list()
    assert written.filter(reason="copy")["z"].max() < written["z"].median()


def test_copies_are_not_scored_without_judges_copies():
    rows = score(
        read_frame([POOL], "en", "ha"), read_frame([HUMAN], "en", "ha"), [make_plugin_spec("Noisy", name="any")]
    )
    assert set(rows["reason"].drop_nulls()) == {"copy", "empty"}
    assert (rows["z"].is_null() == rows["reason"].is_not_null()).all()


def test_score_command_rejects_invalid_input(tmp_path, cli):
    small_files = [tmp_path / name for name in ("small.en", "small.ha")]
    for file in small_files:
        file.write_text("".join(f"{file.suffix} {number}\n" for number in range(30)))
    arguments = ["score", POOL, "--src", "en", "--tgt", "ha"]
    with pytest.raises(SystemExit, match="has 30 usable human pairs"):
        cli(*arguments, "--human", *small_files, "--out", tmp_path / "z.parquet")
    with pytest.raises(SystemExit, match="an input file"):
        cli(*arguments, "--human", *small_files, "--out", small_files[0])
    assert sorted(tmp_path.iterdir()) == small_files


def test_neural_estimators_run_lazily_from_recipe(tmp_path, cli):
    metricx = str(untrained_metricx(tmp_path / "metricx"))
    specs = [
        {"use": "metricx", "model": metricx, "tokenizer": metricx},
        {"use": "ssa_comet", "model": str(untrained_comet(tmp_path / "unified", "unified_metric"))},
        {"use": "africomet", "model": str(untrained_comet(tmp_path / "referenceless"))},
    ]
    sources = [
        {"name": role, "role": role, "src": "en", "tgt": "ha", "files": str(path)}
        for role, path in [("pool", POOL), ("human", HUMAN)]
    ]
    settings = [
        make_estimators_override(*specs),
        f"sources={json.dumps(sources)}",
        "score.sample=20",
        "select={threshold: 0.5, bidirectional: false}",
    ]
    lazy, full = build_selection(tmp_path, *settings), build_selection(tmp_path, *settings, "score.lazy=false")
    metadata = lazy.scores.artifact.get_metadata()[-1]
    assert metadata["scored"]["metricx"] <= metadata["scored"]["africomet"] == metadata["rows"] / 2
    assert lazy.artifact.read_table("chosen").height
    assert_frame_equal(lazy.artifact.read_table("chosen"), full.artifact.read_table("chosen"))

    out = tmp_path / "z.parquet"
    cli("score", POOL, "--src", "en", "--tgt", "ha", "--human", HUMAN, "--estimators", json.dumps(specs), "--out", out)
    staged = query_lineage(full, "SELECT row, z FROM scores JOIN pairs USING (id, src_lang) ORDER BY row")
    assert pl.read_parquet(out)[staged["row"] - 1]["z"].to_list() == pytest.approx(staged["z"].to_list(), abs=1e-3)
