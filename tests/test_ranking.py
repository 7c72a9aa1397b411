"""Tests of all pairs, significance clusters, and the table of a comparison."""

import csv
import json
import re
import shutil
import subprocess
from itertools import product

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from openpyxl import Workbook
from scipy import stats

import afrislm
from afrislm.errors import UserError
from afrislm.evaluate.bootstrap import adjust_p_values, bootstrap
from afrislm.evaluate.human import add_human_scores, read_human_scores
from afrislm.evaluate.ranking import assign_clusters, rank_systems

REFERENCES = [f"Nimenunua mayai {count} sokoni leo asubuhi na mapema." for count in range(40)]
NAMES = ["a_b & 100% <i>", r"=\input{x} $5$ Yorùbá", "007"]
OUTPUTS = {name: [text[:length] for text in REFERENCES] for name, length in zip(NAMES, (30, 45, 20), strict=True)}


def simulate_views(means, metric="comet22", tgt_langs=("swh",), sentence_count=100, seed=0):
    generator = np.random.default_rng(seed)
    keys = list(product(means, tgt_langs, range(sentence_count)))
    scores = pl.DataFrame(keys, ["system", "tgt_lang", "row"], orient="row").with_columns(
        benchmark=pl.lit("test"),
        src_lang=pl.lit("eng"),
        metric=pl.lit(metric),
        score=generator.normal([means[system] for system, _, _ in keys]),
    )
    groups = scores.group_by("system", "benchmark", "src_lang", "tgt_lang", "metric", maintain_order=True)
    return groups.agg(pl.mean("score"), sentences=pl.len(), signature=pl.lit("fake")), scores


@pytest.fixture
def evaluate_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=1").mkdir()
    for file, lines in zip(["ref", "0", "1", "lr=1/out"], [REFERENCES, *OUTPUTS.values()], strict=True):
        (tmp_path / file).write_text("\n".join(lines))
    return ["evaluate", "--ref", "ref", "--hyp", "base=0", "--hyp", "our model=1", "--hyp", "lr=1/out"]


@given(st.lists(st.none() | st.floats(0, 1), min_size=1, max_size=12))
def test_holm_correction_equals_its_definition(p_values):
    ordered = sorted(p for p in p_values if p is not None)
    expected = [
        p and min(1, max((len(ordered) - index) * other for index, other in enumerate(ordered) if other <= p))
        for p in p_values
    ]
    frame = pl.DataFrame({"p": p_values}, {"p": pl.Float64})
    assert frame.select(adjust_p_values(pl.col("p")).over(pl.lit(1)))["p"].to_list() == pytest.approx(expected)


def test_all_pairs_equal_the_paired_bootstrap():
    metrics, scores = simulate_views({"a": 0, "b": 0.2, "c": 1}, tgt_langs=("swh", "hau"))
    tests = rank_systems(metrics, scores, samples=500).tests
    expected = bootstrap(scores, tests.select("system", "baseline").rows(), samples=500)
    assert len(tests) == 3 and tests.select(expected.columns).equals(expected)


def test_equal_systems_rarely_have_a_winner():
    means = dict.fromkeys("abcdef", 0)
    families = [rank_systems(*simulate_views(means, seed=seed), samples=700).tests for seed in range(20)]
    assert sum(tests["better"].count() > 0 for tests in families) <= 3
    assert sum((tests["p"] < 0.05).any() for tests in families) > 3


def test_cluster_boundary_requires_wins_over_all_lower_systems():
    assert assign_clusters("abc", {("a", "b"), ("b", "c")})["cluster"].to_list() == [1, 1, 1]
    clusters = assign_clusters("abc", {("a", "c"), ("b", "c")})
    assert clusters.rows() == [("a", 1, 1, 2), ("b", 1, 1, 2), ("c", 2, 3, 3)]


def test_ranking_uses_shared_directions_and_metric_polarity():
    metrics, scores = simulate_views({"a": 5, "b": 3, "c": 7}, "metricx", ("swh", "hau", "fra"))
    is_translated = (pl.col("system") != "c") | (pl.col("tgt_lang") != "hau")
    result = rank_systems(metrics.filter(is_translated), scores.filter(is_translated), "a", 300)
    african = result.scores.filter(group="africa-iid")
    assert african.select("system", "directions", "against_baseline").rows() == [
        ("b", 1, "better"),
        ("a", 1, None),
        ("c", 1, "worse"),
    ]
    assert (result.scores["score"].is_between(result.scores["low"], result.scores["high"])).all()
    assert "(test, europe)" in repr(result)


def test_too_few_resamples_for_the_correction_warn():
    with pytest.warns(UserWarning, match="none of 10 pairs can be significant"):
        rank_systems(*simulate_views(dict.fromkeys("abcde", 0)), samples=100)


def test_small_inputs_have_no_tests():
    few = afrislm.compare_translations({name: texts[:5] for name, texts in OUTPUTS.items()}, REFERENCES[:5])
    assert few.tests["better"].count() == 0 and "at least 30" in few.caption and "Cluster" not in repr(few)
    single = afrislm.compare_translations(OUTPUTS["007"], REFERENCES)
    assert single.tests.is_empty() and "95% CI" in repr(single)


def test_names_stay_text_in_every_format(tmp_path):
    comparison = afrislm.compare_translations(OUTPUTS, REFERENCES, metrics="chrf++,bleu,empty")
    texts = {suffix: comparison.write(tmp_path / f"t.{suffix}").read_text() for suffix in ("csv", "md", "html", "tex")}
    rows = list(csv.DictReader(texts["csv"].splitlines()))
    assert [row["system"] for row in rows[:3]] == [f"'{NAMES[1]}", NAMES[0], "007"]
    assert [float(row["score"]) for row in rows] == comparison.scores["score"].to_list()
    for page in (texts["html"], MarkdownIt().enable("table").render(texts["md"])):
        assert ">a_b &amp; 100% &lt;i&gt;<" in page and "|nw:2|" in page and "†" in page and "‡" in page
    assert r"a\_b \& 100\%" in texts["tex"] and "nw:2" in texts["tex"]


@pytest.mark.integration
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_table_compiles_without_overfull_lines(tmp_path):
    afrislm.compare_translations(OUTPUTS, REFERENCES, metrics="chrf++,bleu,empty").write(tmp_path / "my_table.tex")
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
    (tmp_path / "main.tex").write_text(preamble + r"\begin{document}\input{my_table}\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "main"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
    assert process.returncode == 0 and "Overfull" not in process.stdout, process.stdout


def test_command_names_systems_and_overwrites_only_with_force(evaluate_arguments, cli, tmp_path):
    output = cli(*evaluate_arguments, "--out", "table.md", "--all-pairs")
    assert "All pairs." in output and re.search(r"our model +\*†[\d.]+ +\[", output)
    assert re.findall(r"\n\| (\w[\w ]*) \|", (tmp_path / "table.md").read_text()) == ["our model", "base", "out"]
    (tmp_path / "table.md").write_text("Edited.")
    with pytest.raises(SystemExit, match="--force"):
        cli(*evaluate_arguments, "--out", "table.md")
    assert (tmp_path / "table.md").read_text() == "Edited."
    cli(*evaluate_arguments[:5], "--out", "table.md", "--force")
    assert "| base |" in (tmp_path / "table.md").read_text()
    assert "chrf++" in cli(*evaluate_arguments[:5])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--hyp", "base=ref"], "have the name 'base'"), (["--hyp", "=ref"], "NAME=FILE"), (["--out", "t.pdf"], "suffix")],
)
def test_invalid_arguments_raise(evaluate_arguments, cli, arguments, message):
    with pytest.raises(SystemExit, match=message):
        cli(*evaluate_arguments, *arguments)


def test_unknown_baseline_raises():
    with pytest.raises(UserError, match="Unknown system 'z'"):
        rank_systems(*simulate_views({"a": 0, "b": 0}), baseline="z")


def test_seed_interval_equals_welch_and_widens_with_sentence_variance():
    metrics, scores = simulate_views({"a0": 0, "a1": 0.5, "a2": 0.2, "b0": 1, "b1": 2, "b2": 1.2, "fixed": 0})
    result = rank_systems(metrics, scores, "a0", 500, seeds={"a": "a?", "b": ["b0", "b1", "b2"]})
    test = result.tests.filter(system="b", baseline="a").row(0, named=True)
    welch = stats.ttest_ind(metrics["score"][3:6], metrics["score"][:3], equal_var=False).confidence_interval()
    assert (test["seeds_low"], test["seeds_high"]) == pytest.approx(tuple(welch))
    assert test["delta"] == pytest.approx(metrics["score"][3:6].mean() - metrics["score"][:3].mean())
    assert result.baseline == "a" and dict(result.scores["system", "seeds"].rows()) == {"a": 3, "b": 3, "fixed": 1}


def test_interval_over_seeds_and_sentences_covers_the_true_difference():
    generator, covered_count, seeds_alone_count = np.random.default_rng(0), 0, 0
    metrics, scores = simulate_views(dict.fromkeys(["a0", "a1", "a2", "b0", "b1", "b2"], 0), sentence_count=40)
    for _ in range(40):
        sentence_effects = generator.normal(0, 3, (2, 1, 40))  # shared by the seeds of a variant
        values = sentence_effects + generator.normal(0, 0.2, (2, 3, 1)) + generator.normal(0, 0.5, (2, 3, 40))
        rows = scores.with_columns(score=values.ravel())
        test = rank_systems(metrics, rows, samples=100, seeds={"a": "a*", "b": "b*"}).tests.row(0, named=True)
        covered_count += test["low"] < 0 < test["high"]
        seeds_alone_count += test["seeds_low"] < 0 < test["seeds_high"]
    assert covered_count >= 35 > seeds_alone_count


@pytest.mark.parametrize(
    ("seeds", "message"),
    [({"v": "a"}, "at least two"), ({"v": "z*"}, "Unknown"), ({"v": ["a", "a"]}, "twice"), ({"c": "[ab]"}, "name of")],
)
def test_invalid_seeds_raise(seeds, message):
    with pytest.raises(UserError, match=message):
        rank_systems(*simulate_views(dict.fromkeys("abc", 0)), seeds=seeds)


def test_command_averages_seeds_and_imports_human_scores(evaluate_arguments, cli, tmp_path):
    assert "old (2 seeds)" in cli(*evaluate_arguments, "--seeds", "old=base,out")
    means = {"base": 50, "our model": 80, "out": 20}
    lines = [f"{name},{row},{mean + row % 7}" for name, mean in means.items() for row in range(1, 41)]
    (tmp_path / "human.csv").write_text("\n".join(["system,segment,score", *lines]))
    result = json.loads(cli(*evaluate_arguments, "--human", "human.csv", "--json", "--out", "table.csv"))
    assert [(row["system"], row["cluster"]) for row in result["scores"][:3]] == [
        ("our model", 1),
        ("base", 2),
        ("out", 3),
    ]
    assert result["correlations"][0]["kendall"] == 1 == pl.read_csv(tmp_path / "table.csv")["kendall_system"].max()


def test_human_scores_are_read_from_every_format(tmp_path):
    rows = [("007", 1, 0.5), ("007", 3, -1.0), ("b", 1, 2.0)]
    frame = pl.DataFrame(rows, ["system", "segment", "score"], orient="row")
    frame.write_parquet(tmp_path / "a.parquet")
    frame.select("score", "system", "segment", rater=pl.lit("x")).write_csv(tmp_path / "a.tsv", separator="\t")
    (tmp_path / "a.seg.score").write_text("007\t0.5\n007\tNone\n007\t-1\nb\t2\n")
    workbook = Workbook()
    for row in [frame.columns, *rows]:
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    for name in ("a.parquet", "a.tsv", "a.seg.score", "a.xlsx"):
        assert read_human_scores(tmp_path / name).rows() == rows


def test_human_scores_follow_metric_polarity_and_report_mismatches():
    metrics, scores = simulate_views({"a": 0, "b": 1, "c": 2, "unrated": 3}, "metricx")
    scores = scores.with_columns(pl.col("row") + 1)
    human = scores.filter(pl.col("system") != "unrated").select("system", segment="row", score=-pl.col("score"))
    comparison = rank_systems(metrics, scores, samples=300)
    with pytest.warns(UserWarning, match="omit unrated"):
        result = add_human_scores(comparison, scores, human)
    assert result.correlations["pearson"].to_list() == pytest.approx([1, 1]) and "unrated" in repr(result)
    with pytest.raises(UserError, match="None of the systems"):
        add_human_scores(comparison, scores, human.with_columns(system=pl.lit("z")))
    with pytest.raises(UserError, match="segment 101"):
        add_human_scores(comparison, scores, scores.select("system", "score", segment=pl.col("row") + 1))


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:.*(tokenized|segment-level|NFC)")
def test_wmt21_hausa_ranking_and_clusters_are_reproduced(data):
    directory = data / "wmt21-hausa"
    outputs = sorted(directory.glob("txt/system-outputs/*.ha-en.hyp.*"))
    results = afrislm.evaluate_files(outputs, next(directory.glob("txt/references/*.ha-en.*")), metrics="chrf++,bleu")
    human = directory / "humaneval/newstest2021-toen/ad-seg-scores-ha-en.csv"
    comparison = results.compare(human=human, wmt_test=True)
    actual = comparison.scores.filter(metric="human")
    expected = pl.read_csv(human.with_name("ad-sys-scores-ha-en.csv"), separator=" ").sort("Z.SCR", descending=True)
    assert [name.split(".")[3] for name in actual["system"]] == [name.split(".")[0] for name in expected["SYS"]]
    assert actual["score"].to_list() == pytest.approx(expected["Z.SCR"].to_list())
    assert actual["cluster"].to_list() == [1, *[2] * 12, 3]  # as in the organisers' clusters.csv
    assert (14 - actual["worst_rank"]).to_list() == [13, 10, 7, 8, 8, 5, 5, 4, 4, 3, 2, 1, 1, 0]  # its column WINS
    assert comparison.correlations.filter(level="system")["spearman"].min() > 0.9
