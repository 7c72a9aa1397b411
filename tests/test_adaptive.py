"""Adaptive fan-out, checked against an exhaustive run of the same recipe."""

import json
import random
import shutil
from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recipes import make_plugin_spec

from afrislm.assets import SAMPLE
from afrislm.errors import UserError
from afrislm.figures.corpus_data import build_language_counts, build_quality_percentiles
from afrislm.figures.study import Study
from afrislm.runs.estimate import estimate_costs, load_assumptions
from afrislm.runs.labels import sample_for_labels
from afrislm.runs.plan import plan
from afrislm.runs.preview import preview
from afrislm.runs.record import publish_reports, record_run
from afrislm.runs.slurm import count_slurm_tasks
from afrislm.runs.why import why
from afrislm.store.stage import build_stage, finalize_stage, run_stage_task
from afrislm.synthesize.adaptive import fit_cutoff, measure_cutoff_recall

LANGUAGES, SENTENCE_COUNT, SWAHILI_COUNT = ["amh", "hau", "swh", "yor"], 3000, 200
ADAPTIVE = {"recall": 0.9, "probes": ["hau"], "sample": 1200}
SYNTHESIZE, KEY = "mixes.synthetic.synthesize", ["id", "src_lang", "tgt_lang"]


def write_sentences(path, count):
    generator = random.Random(path.name)
    words = [f"{first}{second}{third}" for first in "bdklmnst" for second in "aeiou" for third in "lmnrs"]
    lines = (" ".join(generator.choices(words, k=generator.randint(5, 35))).capitalize() + ".\n" for _ in range(count))
    path.write_text("".join(lines), encoding="utf-8")
    return str(path)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    directory = tmp_path_factory.mktemp("adaptive")
    counts = {"news": ("eng", 2000), "web": ("eng", SENTENCE_COUNT - 2000), "habari": ("swh", SWAHILI_COUNT)}
    documents = [
        {"name": name, "src": lang, "files": write_sentences(directory / f"{name}.txt", count)}
        for name, (lang, count) in counts.items()
    ]
    synthesis = {
        "teacher": make_plugin_spec("Reverser"),
        "languages": LANGUAGES,
        "shard_rows": 2500,
        "adaptive": ADAPTIVE,
    }
    human = {"name": "human", "role": "human", "src": "eng", "tgt": LANGUAGES, "files": str(SAMPLE / "human.tsv")}
    values = {
        "sources": [human],
        "curate": {"lid": "none", "near": None, "filters": []},
        "score": {
            "estimators": [
                make_plugin_spec("SharedDifficulty", name="a"),
                make_plugin_spec("SharedDifficulty", name="b", cost=2),
            ]
        },
        "mixes": {"synthetic": {"sources": documents, "synthesize": synthesis, "select": {"threshold": 1.0}}},
    }
    (path := directory / "adaptive.yaml").write_text(json.dumps(values), encoding="utf-8")
    return path


def run_recipe(recipe, name, *overrides):
    run_plan = plan(recipe, [f"name={name}", *overrides], recipe.with_name("store"))
    run = record_run(run_plan)
    build_stage(run_plan.get_stage("mix"))
    return run_plan, run


def select_with(**selection):
    return [f"mixes.synthetic.select.{key}={json.dumps(value)}" for key, value in selection.items()]


@pytest.fixture(scope="module")
def adaptive(recipe):
    """The first run in the store, so that its logs hold everything that it computed."""
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("TRANSLATED", "SCORED"):
            patch.setenv(variable, str(recipe.with_name(variable)))
        return run_recipe(recipe, "adaptive")


@pytest.fixture(scope="module")
def exhaustive(recipe, adaptive):
    return run_recipe(recipe, "exhaustive", f"{SYNTHESIZE}.adaptive=null")


def compute_true_recall(adaptive_run, exhaustive_run):
    """Of the exhaustive mix's rows from English sentences outside the probe, the fraction in the adaptive mix."""
    expected = exhaustive_run.sql("FROM mix WHERE source NOT LIKE '%/to-hau' AND source NOT LIKE '%/to-eng'")
    return expected.join(adaptive_run.sql("FROM mix"), on=KEY, how="semi").height / expected.height


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 3)), max_size=200), st.floats(0.5, 0.99))
def test_the_cutoff_is_the_highest_that_meets_the_corrected_recall(sentences, recall):
    priorities, counts = np.array(sentences * 5, float).reshape(-1, 2).T
    size = max(counts.sum() ** 2 / max((counts**2).sum(), 1), 1)
    required = (recall + max(recall / size, 0.6745 * (recall * (1 - recall) / size) ** 0.5)) * counts.sum()
    valid = [
        cutoff
        for cutoff in priorities
        if counts[priorities >= cutoff].sum() >= required and size >= max(20, np.ceil(recall / (1 - recall)))
    ]
    assert fit_cutoff(priorities, counts, recall) == max(valid, default=None)


def test_sentences_without_a_priority_count_as_forwarded():
    priorities = np.append(np.arange(80.0), [np.nan] * 20)
    assert fit_cutoff(priorities, np.ones(100), 0.9) == 7  # 93 of 100, for 0.9 + 0.6745 * 0.03
    assert fit_cutoff(np.full(100, np.nan), np.ones(100), 0.9) is None


@pytest.mark.parametrize("sentence_count", [400, 4000])
def test_recall_is_met_on_average_and_the_interval_covers_it(sentence_count):
    generator = np.random.default_rng(0)
    scores = 1.2 * generator.normal(size=(100_000, 1)) + generator.normal(size=(100_000, 19))
    priorities, counts = scores[:, :2].mean(1), (scores[:, 2:] > np.quantile(scores, 0.95)).sum(1)
    recalls, covered = [], []
    for _ in range(200):
        fitting, held_out = generator.integers(0, len(scores), (2, sentence_count))
        cutoff = fit_cutoff(priorities[fitting], counts[fitting], 0.9)
        forwarded = priorities >= (-np.inf if cutoff is None else cutoff)
        recalls.append(counts[forwarded].sum() / counts.sum())
        measured = measure_cutoff_recall(forwarded[held_out], counts[held_out])
        covered.append(measured["low"] <= recalls[-1] <= measured["high"] + 1e-12)
    assert np.quantile(recalls, 0.3) >= 0.9 and np.mean(recalls) < 0.94 and np.mean(covered) >= 0.93


def test_the_mix_is_the_exhaustive_one_without_the_skipped_sentences(adaptive, exhaustive):
    (run_plan, run), (_, exhaustive_run) = adaptive, exhaustive
    skipped = run.sql("SELECT source || '/to-' || unnest(['amh', 'swh', 'yor']) AS source, row FROM teacher_skipped")
    expected = exhaustive_run.sql("FROM mix").join(skipped.cast({"row": pl.Int64}), on=["source", "row"], how="anti")
    assert run.sql("FROM mix").sort(KEY).equals(expected.sort(KEY))
    assert skipped.height > 0.5 * 3 * (SENTENCE_COUNT - ADAPTIVE["sample"])
    assert run_plan.get_stage("synthesize").count_partitions() > 1


def test_the_reported_recall_is_that_of_the_held_out_sentences(adaptive, exhaustive):
    (run_plan, run), (_, exhaustive_run) = adaptive, exhaustive
    cutoff = run_plan.get_stage("route").artifact.get_metadata()[-1]["cuts"]["priority_z"]
    held_out = run.sql(
        "SELECT origin, row::BIGINT AS row, coalesce(priority_z >= ?, true) AS found "
        "FROM synthesize_sample LEFT JOIN route_priorities USING (origin, row) WHERE held_out",
        [cutoff],
    )
    selected = exhaustive_run.sql("SELECT source.split('/to-')[1] AS origin, source[-3:] AS language, row FROM mix")
    expected = selected.join(held_out, on=["origin", "row"]).filter(~pl.col("language").is_in(["hau", "eng"]))
    reported = run.sql("SELECT language, found, selected FROM adaptive_recall WHERE language != 'all'")
    assert reported.rows() == sorted(expected.group_by("language").agg(pl.sum("found"), pl.len()).rows())
    assert compute_true_recall(run, exhaustive_run) >= 0.9 and run_plan.get_stage("route").count_partitions() > 1


def test_the_cutoff_is_fitted_to_the_exhaustive_mix_on_the_other_half(adaptive, exhaustive):
    (run_plan, run), (_, exhaustive_run) = adaptive, exhaustive
    counts = exhaustive_run.sql(
        "SELECT source.split('/to-')[1] AS origin, row, count(*) AS selected FROM mix "
        "WHERE source[-3:] NOT IN ('hau', 'eng') GROUP BY ALL"
    )
    sentences = run.sql(
        "SELECT origin, row::BIGINT AS row, priority_z FROM synthesize_sample "
        "LEFT JOIN route_priorities USING (origin, row) WHERE NOT held_out AND origin != 'habari'"
    ).join(counts, on=["origin", "row"], how="left")
    expected = fit_cutoff(sentences["priority_z"].to_numpy(), sentences["selected"].fill_null(0).to_numpy(), 0.9)
    assert run_plan.get_stage("route").artifact.get_metadata()[-1]["cuts"] == {"priority_z": expected}


def test_nothing_is_translated_or_scored_twice(adaptive, recipe):
    logs = {name: Counter(recipe.with_name(name).read_text().splitlines()) for name in ("TRANSLATED", "SCORED")}
    assert [set(log.values()) for log in logs.values()] == [{1}, {1}]
    funnel = adaptive[1].funnel().filter(step="synthesize")
    assert len(logs["TRANSLATED"]) == funnel.filter(pl.col("outcome") != "skipped")["rows"].sum()


def test_the_funnel_and_the_views_count_every_pair_once(adaptive, exhaustive):
    run, by_direction = adaptive[1], ["src_lang", "tgt_lang"]
    funnel, expected = run.funnel(), exhaustive[1].funnel()
    assert set(funnel["step"]) == set(expected["step"])
    totals = [
        frame.filter(step="synthesize").group_by(by_direction).agg(pl.sum("rows")).sort(by_direction)
        for frame in (funnel, expected)
    ]
    assert totals[0].equals(totals[1]) and totals[0]["rows"].sum() == 4 * SENTENCE_COUNT + SWAHILI_COUNT
    outcomes = dict(funnel.filter(step="synthesize").group_by("outcome").agg(pl.sum("rows")).rows())
    views = {"kept": "pairs WHERE tgt IS NOT NULL AND role = 'pool'", "cut_off": "teacher_rejected"}
    counts = {outcome: run.sql(f"SELECT count(*) FROM {view}").item() for outcome, view in views.items()}
    assert outcomes == counts | {"skipped": 3 * run.sql("FROM teacher_skipped").height}
    assert run.sql("SELECT count(*) FROM scores").item() == 2 * outcomes["kept"]


def test_why_explains_a_skipped_sentence(adaptive, recipe):
    run, store = adaptive[1], recipe.with_name("store")
    text = run.sql("SELECT src FROM teacher_skipped JOIN pairs USING (id) ORDER BY id")[0, 0]
    sentence, probe = map(str, why(text, "adaptive", store))
    assert "skipped  amh, swh, yor: priority_z" in sentence and "is below the cut" in sentence
    assert "/to-hau (synthetic)" in probe


def test_a_sentence_whose_probe_was_rejected_is_forwarded(adaptive, recipe):
    text = adaptive[1].sql("SELECT src FROM teacher_rejected WHERE tgt_lang = 'hau' ORDER BY length(src) DESC")[0, 0]
    sentence, *translations = why(text, "adaptive", recipe.with_name("store"))
    assert sentence.skipped is None and sorted(trace.row["tgt_lang"] for trace in translations) == LANGUAGES
    assert not adaptive[1].sql("FROM teacher_skipped")["priority_z"].has_nulls()


def test_figures_and_previews_describe_the_exhaustive_pool(adaptive, exhaustive):
    (_, run), (_, exhaustive_run) = adaptive, exhaustive
    medians = [
        build_quality_percentiles(Study([source_run]))
        .filter(pl.col("source") == "news\n(synthetic)", score="mean z ↑")["p50"]
        .item()
        for source_run in (run, exhaustive_run)
    ]
    biased = run.sql("SELECT median(z) FROM score_sample WHERE source LIKE 'news/%'").item()
    assert abs(medians[0] - medians[1]) < abs(biased - medians[1]) / 3
    totals = [preview(source_run, 1.0).kept["of"].sum() for source_run in (run, exhaustive_run)]
    assert totals[0] == pytest.approx(totals[1], rel=0.05)
    assert "Adaptive fan-out skips" in build_language_counts(Study([run]), "synthetic")["basis"][0]
    assert not build_language_counts(Study([run]), "synthetic")["comparable"].any()
    assert "run exhaustive." in build_language_counts(Study([run, exhaustive_run]), "synthetic")["basis"][0]


def test_the_label_sample_represents_the_exhaustive_pool(adaptive, exhaustive):
    samples = [sample_for_labels(run, 100_000) for _, run in (adaptive, exhaustive)]
    fractions = [sample.filter("selected")["weight"].sum() / sample["weight"].sum() for sample in samples]
    assert fractions[0] == pytest.approx(fractions[1], abs=0.02)
    assert samples[0]["weight"].sum() == pytest.approx(samples[1]["weight"].sum(), rel=0.1)


def test_the_report_gives_recall_and_the_shift_in_length(adaptive):
    run_plan, run = adaptive
    build_stage(run_plan.stages[-1])
    publish_reports(run_plan)
    assert all(text in run.summary for text in ("possible pairs", "skipped", "held-out sentences", "Sentence length"))
    assert "random sample that was translated into every language" in run.report.read_text(encoding="utf-8")
    means = dict(run.sql("SELECT population, mean FROM route_lengths").rows())
    assert means["forwarded sentences"] < 0.7 * means["all sentences"]


@pytest.mark.parametrize(
    "selection",
    [
        {"threshold": None, "top": 600, "strategy": "mean"},
        {"by": "b", "threshold": -0.3, "strategy": "reversed", "bidirectional": False},
        {"threshold": 1.0, "rules": [{"tgt": "yor", "threshold": -1.0}, {"src": "amh", "top": 20}]},
    ],
    ids=["top", "raw score", "rules"],
)
def test_the_cutoff_follows_the_selection(recipe, exhaustive, selection):
    run_plan, run = run_recipe(recipe, "selection", *select_with(**selection))
    _, exhaustive_run = run_recipe(
        recipe, "selection-exhaustive", *select_with(**selection), f"{SYNTHESIZE}.adaptive=null"
    )
    assert compute_true_recall(run, exhaustive_run) >= 0.9
    assert run_plan.get_stage("route").artifact.get_metadata()[-1]["forwarded_fraction"] < 0.7


@pytest.mark.integration
def test_a_sample_that_is_too_small_skips_nothing_and_is_reported(recipe, exhaustive):
    run_plan, run = run_recipe(recipe, "small", f"{SYNTHESIZE}.adaptive.sample=30")
    assert run.sql("FROM mix").sort(KEY).equals(exhaustive[1].sql("FROM mix").sort(KEY))
    assert "No pruning" in (build_stage(run_plan.stages[-1]).path / "summary.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("sample", [1, 10**6])
def test_an_extreme_sample_size_under_a_limit_gives_the_exhaustive_mix(recipe, adaptive, sample):
    limit = f"{SYNTHESIZE}.limit=50"
    run_plan, run = run_recipe(recipe, "extreme", limit, f"{SYNTHESIZE}.adaptive.sample={sample}")
    _, exhaustive_run = run_recipe(recipe, "extreme-exhaustive", limit, f"{SYNTHESIZE}.adaptive=null")
    assert run.sql("FROM mix").sort(KEY).equals(exhaustive_run.sql("FROM mix").sort(KEY))
    assert build_stage(run_plan.stages[-1]).is_built


def test_sweep_variants_share_one_synthesis_with_the_lowest_cutoff(recipe, adaptive):
    run_plan = plan(recipe, ["grid={mixes.synthetic.select.threshold: [1.0, -0.5]}"], recipe.with_name("store"))
    assert Counter(stage.kind for stage in run_plan.stages if stage.kind in ("synthesize", "route", "select")) == {
        "synthesize": 2,
        "route": 1,
        "select": 2,
    }
    assert run_plan.get_stage("synthesize", "synthetic.probe").artifact.is_built  # independent of the selection
    single_plan = plan(recipe, select_with(threshold=-0.5), recipe.with_name("store"))
    shared, loose, strict = (
        build_stage(variant.get_stage("route")).get_metadata()[-1]["cuts"]
        for variant in (run_plan, single_plan, adaptive[0])
    )
    assert shared == loose and loose["priority_z"] < strict["priority_z"]


def test_the_result_is_independent_of_tasks_interruptions_and_partition_size(recipe, adaptive, tmp_path):
    run_plan = plan(recipe, [f"{SYNTHESIZE}.shard_rows=900"], tmp_path)
    for stage in run_plan.stages[: run_plan.stages.index(run_plan.get_stage("synthesize")) + 1]:
        for task in (2, 0, 1):
            run_stage_task(stage, task, 3)
        if stage.kind in ("synthesize", "route"):
            shutil.rmtree(stage.artifact.path / {"synthesize": "rejected", "route": "priorities"}[stage.kind])
            run_stage_task(stage)
        finalize_stage(stage)
    for kind, table in (("route", "recall"), ("synthesize", "rows"), ("synthesize", "skipped")):
        actual, expected = (
            variant.get_stage(kind).artifact.read_table(table).sort(pl.all()) for variant in (run_plan, adaptive[0])
        )
        assert actual.equals(expected)


def test_the_estimate_counts_the_pairs_of_both_stages(recipe, adaptive, tmp_path, monkeypatch):
    def estimate_rows(run_plan):
        rows = dict(estimate_costs(run_plan).select("stage", "rows").rows())
        return rows["synthesize synthetic.probe"], rows["synthesize synthetic"], rows["clean synthetic"]

    actual = estimate_rows(adaptive[0])
    assert sum(actual[:2]) == len(recipe.with_name("TRANSLATED").read_text().splitlines())
    forwarded = adaptive[0].get_stage("route").artifact.get_metadata()[-1]["forwarded_fraction"]
    monkeypatch.setitem(load_assumptions(), "forwarded_fraction", forwarded)
    build_stage((run_plan := plan(recipe, (), tmp_path)).get_stage("curate", "synthetic.texts"))
    estimated = estimate_rows(run_plan)
    assert estimated[:2] == pytest.approx(actual[:2], rel=0.1)
    assert estimated[2] == pytest.approx(sum(estimated[:2]), abs=1)


def test_sizing_a_job_array_does_not_draw_the_sample(recipe, adaptive):
    run_plan = plan(recipe, [f"{SYNTHESIZE}.limit=77", f"{SYNTHESIZE}.adaptive=null"], recipe.with_name("store"))
    stage, estimates = run_plan.get_stage("synthesize"), estimate_costs(run_plan).with_columns(gpu_hours=1000.0)
    assert stage.texts.artifact.is_built
    assert count_slurm_tasks(run_plan, estimates)[run_plan.stages.index(stage)] > 1
    assert not stage.artifact.path.exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"{SYNTHESIZE}.fan_out=2"], "`adaptive` and `fan_out`"),
        ([f"{SYNTHESIZE}.adaptive.probes=4"], "has only 4 targets"),
        ([f"{SYNTHESIZE}.adaptive.probes=[zul]"], "has zul, which"),
        ([f"{SYNTHESIZE}.adaptive.probes=[]"], "at least one language"),
        ([f"{SYNTHESIZE}.adaptive.probes=0"], "adaptive.probes"),
        ([f"{SYNTHESIZE}.adaptive.recall=1"], "less than 1"),
        ([f"{SYNTHESIZE}.adaptive=true"], "adaptive"),
        (["mixes.synthetic.score=null"], "needs scores"),
        (select_with(by="none", threshold=None), "needs scores"),
        (select_with(by="c", threshold=0), "score to select by"),
        (select_with(tokens=1000), "select.tokens"),
        (select_with(threshold=None), "keeps every row"),
        (select_with(threshold="auto"), "needs a number as `select.threshold`"),
        (["score.calibrate=false"], "undefined with `calibrate: false`"),
        (
            [
                "mixes.synthetic.sources=[{name: a, src: sw, files: '{sample}/mono.swh.txt'}]",
                f"{SYNTHESIZE}.languages=sw",
            ],
            "applies to English documents",
        ),
    ],
)
def test_invalid_combinations_raise_during_planning(recipe, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        plan(recipe, overrides, tmp_path)
