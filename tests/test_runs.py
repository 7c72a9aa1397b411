"""End-to-end runs with papermill."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import papermill
import polars as pl
import pytest
import yaml
from polars.testing import assert_frame_equal
from recipes import NO_MODELS, make_estimators_override, make_plugin_spec, make_set_flags
from sacrebleu.metrics import CHRF
from scipy.stats import ttest_1samp
from tiny import save_tiny_llama

from afrislm.assets import RECIPES, ROOT, STAGE_NOTEBOOKS
from afrislm.errors import UserError
from afrislm.report.summaries import ArtifactTables
from afrislm.runs.execute import run
from afrislm.runs.plan import Plan, plan
from afrislm.runs.record import open_run, record_run, sql
from afrislm.runs.tasks import NotebookTask
from afrislm.runs.why import why
from afrislm.store.stage import build_stage

AFRISLM = Path(sys.executable).with_name("afrislm")
MIX_QUERY = "FROM mix ORDER BY ALL"


def build_in_process(overrides, store, recipe="demo", last_kind="report"):
    recipe_plan = plan(recipe, overrides, store)
    build_stage(recipe_plan.get_stage(last_kind))
    return record_run(recipe_plan)


def parse_outcomes(output):
    return dict(re.findall(r"^\[.*?\] (.*?) +(built|already)", output, re.MULTILINE))


@pytest.mark.integration
def test_full_run_and_the_stages_that_a_new_threshold_rebuilds(tmp_path, capsys, cli):
    overrides = [
        f"train.model={save_tiny_llama(tmp_path / 'tiny')}",
        "train.max_tokens=6000",
        "evaluate.max_new_tokens=8",
    ]
    overrides.append(f"mixes.synthetic.synthesize.teacher={json.dumps(make_plugin_spec('Parrot'))}")
    overrides.append(f"evaluate.systems.echo={json.dumps(make_plugin_spec('Echo'))}")
    result = run("demo", overrides, store := tmp_path / "store")
    stages = parse_outcomes(capsys.readouterr().err)
    assert set(stages.values()) == {"built"}
    notebooks = [nbformat.read(file, 4) for file in (result.folder / "notebooks").glob("*.ipynb")]
    assert len(notebooks) == len(stages)
    outputs = [output for notebook in notebooks for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not [output for output in outputs if output.get("name") == "stderr"]
    html = result.report.read_text(encoding="utf-8")
    assert html.count("<img") == 4 and all(f"<h2>{title}" in html for title in ("Funnel", "Training", "Translations"))
    assert (result.folder / "figure_03.pdf").read_bytes().startswith(b"%PDF")

    echoed = result.sql("FROM translations WHERE system = 'echo' AND tgt_lang = 'hau'")
    score = CHRF(word_order=2).corpus_score(echoed["src"].to_list(), [echoed["reference"].to_list()]).score
    query = "SELECT score FROM metrics WHERE system = 'echo' AND tgt_lang = 'hau' AND metric = 'chrf++'"
    stdout = cli("sql", query, "--store", store, "--json")
    assert json.loads(stdout) == {"score": score}
    assert set(sql("FROM metrics", store=store)["system"]) == {"before", "after", "echo"}
    assert result.sql("SELECT count(*) FROM mix SEMI JOIN translations USING (src)").item() == 0

    run("demo", overrides, store)
    assert set(parse_outcomes(capsys.readouterr().err).values()) == {"already"}
    rebuilt = {
        stage.kind
        for stage in plan("demo", [*overrides, "select.threshold=0.1"], store).stages
        if not stage.artifact.is_built
    }
    assert rebuilt == {"select", "mix", "tokenize", "train", "translate", "evaluate", "report"}


@pytest.mark.integration
def test_parallel_tasks_produce_the_same_rows_as_one(tmp_path, monkeypatch):
    single_task = build_in_process(NO_MODELS, tmp_path / "a")
    monkeypatch.setattr(
        Plan, "count_tasks", lambda _, stage: 2 if str(stage) in ("clean pool", "calibrate calibration") else 1
    )
    for stage in plan("demo", NO_MODELS, tmp_path / "b").stages[:3]:
        build_stage(stage)
    shutil.copytree(
        tmp_path / "a",
        tmp_path / "b",
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("clean", "calibrate", "scores"),
    )
    parallel = run("demo", NO_MODELS, tmp_path / "b")
    assert len(list((parallel.folder / "notebooks/tasks").iterdir())) == 4
    for view in ("clean_rows", "calibration", "scores", "mix"):
        assert_frame_equal(parallel.sql(f"FROM {view} ORDER BY ALL"), single_task.sql(f"FROM {view} ORDER BY ALL"))


@pytest.mark.integration
def test_failed_and_killed_stages_are_reported_and_resume(tmp_path, monkeypatch):
    overrides = [*NO_MODELS, make_estimators_override(make_plugin_spec("Fragile", name="fragile"))]
    reference = build_in_process(overrides, tmp_path / "a")
    for name in ("pool", "calibration"):
        build_stage(plan("demo", overrides, tmp_path).get_stage("curate", name))
    (trigger := tmp_path / "countdown").write_text("1")
    monkeypatch.setenv("FAULT_COUNTDOWN", str(trigger))
    with pytest.raises(UserError, match=r"`calibrate calibration` failed. Its kernel was killed"):
        run("demo", overrides, tmp_path)
    monkeypatch.setenv("RAISE", "1")
    with pytest.raises(UserError, match="ZeroDivisionError: injected fault") as failure:
        run("demo", overrides, tmp_path)
    assert "injected fault" in Path(str(failure.value).rpartition("notebook is ")[2]).read_text(encoding="utf-8")
    trigger.unlink()
    assert_frame_equal(run("demo", overrides, tmp_path).sql(MIX_QUERY), reference.sql(MIX_QUERY))


def test_unknown_parameter_and_stale_plan_fail_a_notebook(tmp_path):
    for parameters, message in [({"recipie": "cpu"}, "Did you mean 'recipe'"), ({"fingerprint": "0"}, "changed after")]:
        with pytest.raises(UserError, match=message):
            NotebookTask(
                "read", {"store": str(tmp_path), "overrides": NO_MODELS} | parameters, tmp_path / "out.ipynb"
            ).run()


def test_corpus_text_is_escaped_in_the_report_and_in_traces(tmp_path):
    (file := tmp_path / "pool.tsv").write_text("eng\thau\n1 < 2 & {{ 7 * 7 }} <zap onload=x>\t\n", encoding="utf-8")
    overrides = [
        *NO_MODELS,
        "score=null",
        "curate.lid=none",
        f"sources=[{{name: <i>, role: pool, src: en, tgt: ha, files: {file}}}]",
    ]
    result = build_in_process(overrides, tmp_path)
    traces = why("1 < 2", result)
    assert repr(traces) == str(traces[0]) and "1 < 2" in repr(traces)
    for html in ((result.artifacts[-1].path / "report.html").read_text(encoding="utf-8"), traces._repr_html_()):
        assert "1 &lt; 2 &amp; {{ 7 * 7 }}" in html and "<i>" not in html and "<zap" not in html


def test_dict_recipe_runs_in_a_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ọ̀rọ̀.tsv").write_text("eng\thau\nGood morning to you.\tIna kwana, abokina.\n", encoding="utf-8")
    source = {"name": "web", "role": "pool", "src": "eng", "tgt": "hau", "files": Path("ọ̀rọ̀.tsv")}
    recipe = {"sources": [source], "score": None, "select": {"by": "none"}, "curate": {"lid": "none", "near": None}}
    build_stage(plan(recipe, store="store").get_stage("select"))
    result = run(recipe, store="store")
    assert sql("SELECT count(*) FROM mix", run=result).item() == 2
    assert "pool: 2 examples" in repr(result) and str(result.report) in result._repr_html_()


@pytest.mark.integration
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_repeatedly_killed_run_produces_the_same_rows(tmp_path, signal_number):
    command = [AFRISLM, "run", "demo", "--store", tmp_path / "b", *make_set_flags(NO_MODELS)]
    for stage in ("clean", "curate", "scores"):
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        while not (tmp_path / "b" / stage).exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode
    subprocess.run(command, check=True)
    assert_frame_equal(
        open_run(store=tmp_path / "b").sql(MIX_QUERY), build_in_process(NO_MODELS, tmp_path / "a").sql(MIX_QUERY)
    )


@pytest.mark.integration
def test_an_edited_filter_reruns_curation_and_scores_only_the_new_pairs(tmp_path):
    for name in ("afrislm", "nbs", "data_manifests", "papermill_runs"):
        shutil.copytree(
            ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("store") if "runs" in name else None
        )
    store, filters = tmp_path / "s", tmp_path / "afrislm/curate/filters.py"
    original = filters.read_text(encoding="utf-8")

    def run_with_filter_code(code):
        filters.write_text(original + code, encoding="utf-8")
        command = [AFRISLM, "run", "sample", "--store", store, "--set", "curate.tolerated_share=1"]
        command += ["--set", "score.adapt=false"]  # otherwise `light` is refitted to the changed pool
        output = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True, check=True
        )
        cached_count = pl.scan_parquet(sorted(store.glob("scores/*/*/*.parquet"))).collect().height
        return parse_outcomes(output.stderr), cached_count, sql("SELECT count(*) FROM scores", store=store).item()

    strict = "\nFILTERS['copy'] = lambda sides: pl.col('src').str.contains('w')\n"
    _, cached_before, scored_before = run_with_filter_code(strict)
    assert set(run_with_filter_code(f"{strict}# only a comment\n")[0].values()) == {"already"}
    stages, cached_count, scored = run_with_filter_code("")
    assert (stages["read pool"], stages["clean pool"], stages["select pool"]) == ("already", "built", "built")
    ids = [set(pl.read_parquet(directory / "scores")["id"]) for directory in store.glob("score/*")]
    assert scored > scored_before and cached_count - cached_before == 2 * len(ids[0] | ids[1]) - scored_before


@pytest.mark.integration
def test_each_stage_notebook_runs_standalone_with_its_defaults(tmp_path, monkeypatch):
    """Together they are the whole demo, on SmolLM2."""
    (tmp_path / "settings.ini").write_text("[afrislm]\nstore = store\n")
    monkeypatch.setenv("PATH", f"{AFRISLM.parent}{os.pathsep}{os.environ['PATH']}")
    for notebook in sorted(STAGE_NOTEBOOKS.glob("*.ipynb")):
        if "open_stage" in notebook.read_text(encoding="utf-8"):
            papermill.execute_notebook(notebook, tmp_path / notebook.name, cwd=tmp_path, progress_bar=False)
    demo = run("demo", store=tmp_path / "store")
    assert not (demo.folder / "notebooks").exists()
    losses = demo.sql("SELECT dev_loss FROM losses WHERE dev_loss NOTNULL ORDER BY step")["dev_loss"]
    assert losses[-1] < losses[0]


@pytest.mark.integration
def test_cpu_recipe_builds_its_mix(data, tmp_path):
    sources = yaml.safe_load((RECIPES / "cpu.yaml").read_bytes())["sources"]
    limits = [f"sources.{index}.limit=600" for index, source in enumerate(sources) if source["role"] == "human"]
    result = build_in_process([f"data={data}", "score.adapt=false", *limits, *NO_MODELS], tmp_path, "cpu")
    counts = dict(result.sql("SELECT source[1:3], count(*) FROM occurrences WHERE role = 'pool' GROUP BY 1").rows())
    assert counts == {"Web": 53_426, "Aut": 532_989}
    assert result.sql("SELECT count(DISTINCT (src_lang, tgt_lang)) FROM mix").item() == 22
    assert (
        result.sql("SELECT count(*) FROM mix SEMI JOIN (FROM read_rows WHERE role = 'benchmark') USING (src)").item()
        == 0
    )


@pytest.mark.integration
def test_the_tutorial_runs(tmp_path, monkeypatch):
    (tmp_path / "settings.ini").write_text("[afrislm]\nstore = store\n")
    monkeypatch.setenv("PATH", f"{AFRISLM.parent}{os.pathsep}{os.environ['PATH']}")
    tutorial = ROOT / "nbs/tutorial/tutorial.ipynb"
    executed = papermill.execute_notebook(tutorial, tmp_path / "out.ipynb", cwd=tmp_path, progress_bar=False)
    displayed = json.dumps(executed.metadata["widgets"])
    assert " pairs" in displayed and "traceback" not in displayed
    assert "z_length_gap" in open_run("custom", tmp_path / "store").sql("FROM scores").columns


@pytest.mark.integration
def test_a_sweep_averages_its_seeds_in_the_directions_that_it_scores(tmp_path):
    overrides = [
        f"train.model={save_tiny_llama(tmp_path / 'tiny')}",
        "train.max_tokens=3000",
        "train.max_dev_tokens=3000",
    ]
    overrides += [
        "mixes=null",
        "evaluate.max_new_tokens=2",
        "evaluate.directions=[eng-hau]",
        "grid={train.seed: [0, 1]}",
    ]
    recipe_plan = plan("demo", overrides, tmp_path / "store")
    summary = (build_stage(recipe_plan.get_stage("report", "sweep")).path / "summary.txt").read_text(encoding="utf-8")
    query = "SELECT after FROM held_out_losses WHERE src_lang = 'eng' AND tgt_lang = 'hau'"
    losses = [
        ArtifactTables([stage.artifact]).sql(query).item() for stage in recipe_plan.stages if stage.kind == "train"
    ]
    displayed = re.search(r"seed=0 +in the directions scored +2 +(\S+) +(\S+) +(\S+)", summary).groups()
    expected = [sum(losses) / 2, *ttest_1samp(losses, 0).confidence_interval()]
    assert list(map(float, displayed)) == pytest.approx(expected, abs=1e-4)
