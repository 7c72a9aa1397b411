import polars as pl
import pytest
from real_recipe import write_real_recipe

from afrislm.runs.record import open_run


@pytest.mark.integration
def test_real_corpora_run_through_adaptive_synthesis_and_training_to_the_report(data, tmp_path, cli):
    store = tmp_path / "store"
    cli("run", write_real_recipe(data, tmp_path / "recipe"), "--store", store)
    run = open_run("real", store)

    funnel = run.funnel().filter(mix="synthetic")
    sentence_count = funnel.filter(step="curate.texts", outcome="kept")["rows"].sum()
    outcomes = dict(funnel.filter(step="synthesize").group_by("outcome").agg(pl.sum("rows")).rows())
    assert sum(outcomes.values()) == 4 * sentence_count and outcomes["skipped"] > 0
    recall = run.sql("FROM adaptive_recall WHERE language = 'all'").row(0, named=True)
    assert recall["selected"] >= 50 and recall["recall"] > 0.7  # 0.9, minus the sampling error of both halves

    assert set(run.sql("FROM tokens WHERE examples > 0")["mix"]) == {"pool", "synthetic"}
    losses = run.sql("FROM losses WHERE dev_loss IS NOT NULL ORDER BY step")["dev_loss"]
    assert losses[-1] < losses[0]
    report = run.report.read_text(encoding="utf-8")
    assert all(title in report for title in ("Adaptive fan-out", "Sentence length", "Training", "Scores by direction"))
