"""Figures, and the frames that are built for them from runs. All scores are fake."""

import json
import re
import shutil
from itertools import combinations

import papermill
import polars as pl
import pytest
from fake_runs import ASIA, EUROPE, IID, OOD, make_fake_run, make_fake_sweep, write_fake_artifact
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import font_manager
from matplotlib.text import Text
from recipes import make_plugin_spec

import afrislm
from afrislm.assets import ROOT, STAGE_NOTEBOOKS
from afrislm.errors import UserError
from afrislm.figures.api import PAPER_ITEMS, _render_differences, build_caption, frames, make_figures
from afrislm.figures.scatter import compute_pareto_frontier, figure_01, figure_04
from afrislm.figures.study import load_published
from afrislm.report.style import add_footnote, render_figure
from afrislm.runs.plan import plan
from afrislm.runs.record import Run, record_run
from afrislm.store.files import write_json
from afrislm.store.stage import build_stage

MINIMAL = {"languages": ["yor", "hau"], "benchmarks": ["dev"], "metrics": ["chrf++"]}


def build_frame(name, *runs, published=False):
    return frames(runs, published, [name]).get(name)


def get_values(rows, *keys, **constraints):
    rows = rows.filter(True, **constraints).select(*keys, pl.col("value").round(6))
    return {row[0] if len(keys) == 1 else row[:-1]: row[-1] for row in rows.iter_rows()}


def assert_no_text_overlaps(figure):
    add_footnote(figure, "A note. " * 30)
    figure.draw_without_rendering()
    texts = [text for axis in figure.axes for text in (*axis.texts, axis.title, axis.xaxis.label, axis.yaxis.label)]
    texts += figure.texts + [text for legend in figure.legends for text in legend.get_texts()]
    boxes = [(text.get_text(), Text.get_window_extent(text)) for text in texts if text.get_text()]
    assert len(boxes) > 5
    assert not [(a, b) for (a, box_a), (b, box_b) in combinations(boxes, 2) if box_a.padded(-0.5).overlaps(box_b)]


def test_committed_output_is_up_to_date_and_overwritable(tmp_path, cli):
    shutil.copytree(ROOT / "paper_figures", tmp_path, ignore=shutil.ignore_patterns("published"), dirs_exist_ok=True)
    stdout = cli("figures", "--published", "--out", tmp_path)
    assert "Made 24 of 30" in stdout and "`afrislm run paper-sources`" in stdout
    for file in tmp_path.glob("[!.]*"):
        committed = ROOT / "paper_figures" / file.name
        assert committed.exists() if file.suffix in (".pdf", ".png") else committed.read_bytes() == file.read_bytes()


def test_figure_1_labels_every_system_without_overlap():
    figure = figure_01(scores := load_published("figure_01"))
    assert {text.get_text() for text in figure.axes[0].texts} - {""} == set(scores["system"])
    assert_no_text_overlaps(figure)


def test_published_points_have_no_pareto_frontier():
    assert [line.get_linestyle() for line in figure_04(load_published("figure_04")).axes[0].lines] == ["None"] * 3


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1), st.sampled_from(["chrf++", "metricx"]))
def test_pareto_frontier_equals_brute_force(points, metric):
    polarity = -1 if metric == "metricx" else 1
    expected = {
        p for p in points if not any(q != p and q[0] <= p[0] and polarity * q[1] >= polarity * p[1] for q in points)
    }
    runs = pl.DataFrame(points, ["tokens", "value"], orient="row").with_columns(metric=pl.lit(metric))
    assert compute_pareto_frontier(runs).select("tokens", "value").rows() == sorted(expected)


@pytest.mark.filterwarnings("error")
def test_names_render_without_math_parsing_or_missing_glyphs():
    names = [r"$\frac$ _x", "ọ̀rọ̀ ƙasa", *["ሰላም"] * ("Noto Sans Ethiopic" in font_manager.get_font_names())]
    scores = pl.DataFrame({"system": names, "group": names, "value": range(len(names)), "origin": "fake"})
    scores = scores.with_columns(parameters=pl.lit(None, pl.Float64), benchmark="system", metric=pl.lit("bleu"))
    assert render_figure(figure_01(scores.with_columns(benchmark=pl.lit("$a^$"))), "pdf").startswith(b"%PDF")


def test_means_use_the_paper_languages_and_are_compared_with_published_values(tmp_path):
    def get_student_quality(language):
        return 0.6 + 0.19 * (language == "yor") if language in IID else 0.1

    run = make_fake_run(
        tmp_path, "paper.2B", {"before": 0.3, "after": get_student_quality}, {"size": "2B"}, languages=IID + OOD
    )
    baseline_run = make_fake_run(tmp_path, "others", {"qwen3.5-2b": 0.3, "nllb-3.3b": 0.5})
    combined = build_frame("figure_01", run, baseline_run, published=True)
    assert get_values(combined, "system", origin="measured") == {"Qwen3.5-2B": 0.3, "NLLB-3.3B": 0.5, "paper.2B": 0.61}
    differences = {"Qwen3.5-2B": -0.0049, "NLLB-3.3B": -0.1178, "paper.2B": -0.0222}
    assert get_values(combined, "system", origin="difference") == differences
    assert get_values(build_frame("figure_06", run), "language") == dict.fromkeys(OOD, 0.1)
    assert get_values(build_frame("table_14", run), "benchmark", language="Directions")["Smol"] == 16
    tests = build_frame("table_16", run, baseline_run, published=True).filter(
        metric="ssacomet", benchmark="BOUQuET", system="paper.2B"
    )
    assert tests.select("baseline", "origin", "quantity", "bound", pl.col("value").round(6)).rows() == [
        ("NLLB-3.3B", "measured", "delta", None, 0.11),
        ("NLLB-3.3B", "measured", "p", "<", 0.001),
        ("NLLB-3.3B", "difference", "delta", None, 0.0863),
    ]
    assert_no_text_overlaps(PAPER_ITEMS["figure_10"].draw(build_frame("figure_10", run)))


@pytest.mark.parametrize(
    "difference", [{"languages": IID[:18]}, {"sample": 2}, {"small": {"model": "m"}}, {"benchmarks": ["dev"]}]
)
def test_incomparable_means_have_no_difference_rows(tmp_path, difference):
    origins = set(
        build_frame("table_03", make_fake_run(tmp_path, "run", {"nllb-3.3b": 0.5}, **difference), published=True)[
            "origin"
        ]
    )
    assert origins == {"published", "shrunken run" if "small" in difference else "measured"}


def test_shrunken_runs_are_labelled_and_cannot_be_mixed_with_full_runs(tmp_path):
    small = {"small": {"model": "m"}, "model": "me/tiny", **MINIMAL}
    runs = [
        make_fake_run(tmp_path, f"e.{name}", {"after": 0.4}, {"estimator": name}, **small) for name in ("z", "metricx")
    ]
    runs.append(make_fake_run(tmp_path, "final", {"before": 0.2, "after": 0.3}, {"size": "2B"}, **small))
    assert set(build_frame("table_01", *runs)["estimator"]) == {"z", "stand-in for MetricX"}
    assert build_frame("table_06", *runs) is None and build_frame("table_17", *runs) is None
    axis = figure_01(scores := build_frame("figure_01", *runs)).axes[0]
    assert (axis.get_title(), axis.get_ylabel()) == ("dev (shrunken run)", "chrF++ ↑")
    assert set(scores["system"]) == {"tiny", "final"} and "Shrunken run" in build_caption("figure_01", scores)
    with pytest.raises(UserError, match="final is a shrunken run and full is not"):
        frames([*runs, make_fake_run(tmp_path, "full", {"after": 0.3}, **MINIMAL)])


def test_systems_with_the_same_name_get_a_run_suffix(tmp_path):
    def make_run(name, level, **overrides):
        return make_fake_run(tmp_path, name, {"mine": level}, systems={"mine": {"model": name}}, **MINIMAL | overrides)

    first, second = make_run("a", 0.3), make_run("b", 0.5, languages=["yor", "hau", "ibo"])
    scores = build_frame("table_03", first, second, first)
    assert (
        get_values(scores, "system") == {"mine (a)": 20, "mine (b)": 40} and "4 shared directions" in scores["basis"][0]
    )
    with pytest.raises(UserError, match="cannot be compared"):
        build_frame("table_03", first, make_run("c", 0.4, sample=1))


def test_custom_sweep_labels_map_to_figure_4_styles(tmp_path):
    def make_run(n, top, **overrides):
        quality = {"after": lambda language: 0.5 + n / 10 + 0.2 * (language == "tir") - 0.4 * (language == "fra")}
        options = MINIMAL | {"languages": ["yor", "tir", "fra"], "tokens": top / (n + 1)} | overrides
        return make_fake_run(tmp_path, f"mine.{n}-{top}", quality, {"threshold": n, "top": top}, **options)

    sweep = make_fake_sweep(
        tmp_path, "mine", [make_run(0, 600), make_run(1, 600), make_run(1, 60), make_run(0, 60, finished=False)]
    )
    runs = build_frame("figure_04", sweep)
    assert get_values(runs, "source", "configuration", "tokens") == {
        ("threshold 0", "top 600", 600): 50,
        ("threshold 1", "top 600", 300): 60,
        ("threshold 1", "top 60", 30): 60,
    }
    assert "Unfinished runs omitted: 1" in build_caption("figure_04", runs)
    assert_no_text_overlaps(figure_04(runs))


def test_figure_1_shows_only_the_best_student_of_a_large_sweep(tmp_path):
    runs = [make_fake_run(tmp_path, f"run{n}", {"before": 0.3, "after": 0.4 + n / 100}, **MINIMAL) for n in range(9)]
    assert get_values(scores := build_frame("figure_01", *runs), "system") == {"Qwen3.5-2B": 20, "run8": 38}
    assert "8 students are omitted" in build_caption("figure_01", scores)


def test_higher_metricx_is_a_negative_change(tmp_path):
    options = {"benchmarks": ["bouquet"], "metrics": ["ssacomet", "metricx"]}
    levels = {"aligned": 0.5, "reversed": 0.4}  # MetricX 9 and 12.2
    runs = [
        make_fake_run(tmp_path, key, {"after": level}, {"strategy": key}, **options) for key, level in levels.items()
    ]
    assert get_values(build_frame("table_02", *runs), "metric", strategy="reversed") == {
        "ssacomet": -20,
        "metricx": -35.555556,
    }
    assert build_frame("table_02", runs[1]) is None
    options["languages"] = [ASIA[0], EUROPE[0], "yor"]
    quality = {"before": 0.5, "after": lambda language: {ASIA[0]: 0.3, EUROPE[0]: 0.4, "yor": 0.6}[language]}
    run = make_fake_run(tmp_path, "without", quality, {"asia_europe": "without"}, **options)
    assert get_values(build_frame("figure_07", run), "metric") == {"ssacomet": -30, "metricx": -53.333333}
    changes = build_frame("figure_09", run, published=True)
    assert get_values(changes, "languages", metric="ssacomet") == {"Asia": -40, "Europe": -20, "Africa-IID": 20}
    assert "difference" not in changes["origin"]
    assert_no_text_overlaps(PAPER_ITEMS["figure_09"].draw(changes))


def test_figure_5_has_one_row_for_the_shared_base_model(tmp_path):
    levels = {"human": 0.4, "synthetic": 0.6}
    runs = [
        make_fake_run(tmp_path, key, {"before": 0.3, "after": level}, {"source": key}) for key, level in levels.items()
    ]
    assert get_values(scores := build_frame("figure_05", *runs), "source") == {None: 0.3, **levels}
    assert set(scores["benchmark"]) == {"BOUQuET"}


def test_combined_threshold_is_weighted_over_mixes_and_directions(tmp_path):
    def write_selection(mix, targets, scores):
        rows = pl.DataFrame({"src_lang": "eng", "tgt_lang": targets, "score": scores})
        return write_fake_artifact(tmp_path, "select", mix, chosen=rows)

    artifacts = [
        write_selection("open-source", ["yor", "yor", "hau"], [-0.5, 2.0, 0.0]),
        write_selection("synthetic", ["yor"] * 2, [1.0, 3.0]),
    ]
    recipe = {"labels": {"source": "combined", "configuration": "top", "level": 1}}
    write_json(tmp_path / "runs/one/run.json", {"recipe": recipe, "variants": {}, "artifacts": artifacts})
    combined = build_frame("table_15", Run(tmp_path / "runs/one"), published=True).filter(
        pl.col("origin") != "published"
    )
    assert get_values(combined, "origin") == {"measured": (2 * -0.5 + 0 + 2 * 1) / 5, "difference": -0.35}


def test_stale_output_is_deleted_and_user_files_are_preserved(tmp_path):
    output_directory, names = tmp_path / "out", ["table_02", "table_03", "table_08"]
    make_figures(output_directory, only=names)
    (output_directory / "table_08.tex").write_text("edited")
    (output_directory / "notes.txt").write_text("mine")
    runs = [make_fake_run(tmp_path, "run", {"nllb-3.3b": 0.5}, **MINIMAL)]
    with pytest.raises(UserError, match=r"table_03\.csv was made from other inputs"):
        make_figures(output_directory, runs, only=names)
    assert (output_directory / "table_02.csv").exists()
    make_figures(output_directory, runs, only=names, force=True)
    make_figures(output_directory, runs, only=names)
    remaining_names = {file.name for file in output_directory.glob("[!.]*")}
    assert remaining_names == {"notes.txt", "table_08.tex", "table_03.csv", "table_03.md", "table_03.tex"}
    with pytest.raises(UserError, match=r"table_08\.tex was edited"):
        make_figures(output_directory, only=["table_08"])
    assert "published" not in (output_directory / "table_03.csv").read_text(encoding="utf-8")
    make_figures(output_directory, only=names, force=True)
    assert "352,582" in (output_directory / "table_08.tex").read_text(encoding="utf-8")


def test_make_figures_accepts_run_names_and_single_values(tmp_path):
    run = make_fake_run(tmp_path, "baseline", {"nllb-3.3b": 0.5}, **MINIMAL)
    for index, runs in enumerate(["baseline", ["baseline"], run, (run,)]):
        status = afrislm.make_figures(tmp_path / str(index), runs, only="table_03", store=tmp_path)
        assert status.rows() == [("table_03", "measured", "")]
        assert "NLLB-3.3B,measured,40" in (tmp_path / f"{index}/table_03.csv").read_text(encoding="utf-8")
    with pytest.raises(UserError, match=r"`runs` must be a Run.*got \[1\]"):
        make_figures(tmp_path, [1])


def test_differences_file_lists_published_and_measured_values(tmp_path):
    study_frames = frames(make_fake_run(tmp_path, "baseline", {"nllb-3.3b": 0.5}), published=True, only="table_03")
    rows = pl.read_csv(_render_differences(study_frames)).filter(about="NLLB-3.3B, BOUQuET, ssacomet")
    assert rows.select("Origin", "published", "run", "difference").rows() == [("measured", 0.6178, 0.5, -0.1178)]


def test_invalid_options_raise_user_errors(tmp_path, cli):
    make_fake_run(tmp_path, "mine", {"nllb-3.3b": 0.5}, **MINIMAL)
    for arguments, message in [
        (["--out", tmp_path], "Give --published"),
        (["--run", "min", "--store", tmp_path, "--out", tmp_path], "Did you mean 'mine'"),
        (["--published", "--only", "fig_1", "--out", tmp_path], "Unknown figure or table"),
        (["--published", "--only", "table_02", "--out", tmp_path / "runs/mine/run.json"], "is a file"),
    ]:
        with pytest.raises(SystemExit, match=message):
            cli("figures", *arguments)


@pytest.mark.integration
def test_table_counts_equal_the_row_counts_of_real_stages(tmp_path, cli):
    small = f"small={json.dumps({'teacher': make_plugin_spec('Parrot')})}"
    mixes = "train_on=[open-source, synthetic, human, afri-instruct, asia-europe]"
    quality_plan = plan("paper-quality", [small, mixes], tmp_path)
    run = record_run(quality_plan)
    for stage in quality_plan.stages:
        if stage.kind == "mix":
            build_stage(stage)
    item_frames = frames([run])

    def count_rows(view, mix, predicate="true"):
        return run.sql(f"SELECT count(*) FROM {view} WHERE mix = ? AND {predicate}", [mix]).item()

    total = get_values(item_frames["table_04"], "step", language="Total")
    assert total["raw"] == count_rows("occurrences", "open-source") > total["clean"] > total["preprocessed"]
    assert total["preprocessed"] == count_rows("pairs", "open-source")
    is_original = "(id, src_lang) IN (SELECT (id, src_lang) FROM scores WHERE original AND mix = 'open-source')"
    assert (
        0 < total["eng→xx"] + total["xx→eng"] == count_rows("mix", "open-source", is_original) < total["bidirectional"]
    )
    assert get_values(item_frames["table_05"], "step", language="Total")["bidirectional"] == count_rows(
        "mix", "synthetic"
    )
    assert get_values(item_frames["table_09"], "dataset")["Total"] == count_rows("mix", "afri-instruct")
    for name, mix in (("table_08", "human"), ("table_11", "asia-europe")):
        assert item_frames[name].filter(quantity="kept")["value"].tail(2).to_list() == [count_rows("mix", mix)] * 2
    assert get_values(item_frames["figure_02"], "step", lane="parallel")["selected"] == total["bidirectional"]
    assert item_frames["figure_03"]["score"].unique(maintain_order=True)[-1] == "mean z ↑"

    cli("figures", "--run", "paper-quality", "--published", "--store", tmp_path, "--out", tmp_path / "out")
    differences = pl.read_csv(tmp_path / "out/differences.csv").filter(item="table_04", about="Total, raw")
    assert differences.select("Origin", "published", "run").row(0) == ("shrunken run", 427_187_000, total["raw"])


@pytest.mark.integration
def test_stage_notebook_displays_outputs_and_missing_items(tmp_path):
    parameters = {"store": str(tmp_path), "only": ["figure_05", "figure_07", "table_03"]}
    notebook = papermill.execute_notebook(STAGE_NOTEBOOKS / "figures.ipynb", None, parameters, progress_bar=False)
    outputs = [output["data"] for output in notebook.cells[-1]["outputs"]]
    assert sum("image/png" in output for output in outputs) == 1
    assert all(text in str(outputs) for text in ("paper-sources", "**0.6391**"))
    assert (tmp_path / "figures/table_03.tex").exists()


@pytest.mark.parametrize(
    "page", ["docs/paper.md", "docs/figures.md", "paper_figures/README.md", "paper_figures/figures.md"]
)
def test_documentation_links_resolve(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", (ROOT / page).read_text(encoding="utf-8"))
    assert links and not [link for link in links if not ((ROOT / page).parent / link).exists()]
