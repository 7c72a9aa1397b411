"""Dry-run estimates of rows, disk space and hours."""

import json
import re
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from faults import record_and_build, write_curation_recipe
from mock_hub import serve_mock_hub
from recipes import make_estimators_override, make_plugin_spec
from tiny import save_tiny_llama

from afrislm.runs.estimate import estimate_costs, load_assumptions
from afrislm.runs.execute import preview
from afrislm.runs.plan import list_models, plan
from afrislm.runs.recipe import load_recipe
from afrislm.runs.settings import Settings
from afrislm.store.artifact import read_record, write_record
from afrislm.store.files import read_json
from afrislm.store.stage import Stage, build_stage, get_lineage
from afrislm.train.settings import Training


@dataclass(frozen=True, eq=False, kw_only=True)
class FakeMix(Stage):
    kind = "mix"
    rows: int

    def process_partition(self, partition_index, output):
        output.counts.append({"src_lang": "eng", "tgt_lang": "hau", "outcome": "kept", "rows": self.rows})


@dataclass(frozen=True, eq=False, kw_only=True)
class FakeTrain(Stage):
    kind = "train"
    mixes: tuple
    training: dict

    def get_resource_class(self):
        return "train"

    def list_model_names(self):
        return [dict(self.training)["model"]]

    def process_partition(self, partition_index, output):
        pass


@pytest.fixture(autouse=True)
def fixed_training_rate(monkeypatch):
    monkeypatch.setitem(
        load_assumptions()["gpu_rates"]["training"], "student", {"per_second": 400, "parameter_billions": 0.8}
    )


def make_training_stage(store, rows, model="Qwen/Qwen3.5-2B", **settings):
    mixes = tuple(FakeMix(store=store, name=name, rows=rows // 2) for name in "ab")
    for mix in mixes:
        build_stage(mix)
    return FakeTrain(store=store, name="student", mixes=mixes, training={"model": model, **settings})


def estimate_stage(stage, executor="slurm"):
    fake_plan = SimpleNamespace(stages=get_lineage(stage), settings=Settings(store=stage.store, executor=executor))
    return estimate_costs(fake_plan).row(-1, named=True)


def build_with_cost(stage, **cost):
    manifest = read_record(path := build_stage(stage).path / "manifest.json")
    write_record(path, manifest | {"cost": manifest["cost"] | cost})


def test_assumed_cost_scales_with_model_size_and_token_limit(tmp_path):
    estimate = estimate_stage(make_training_stage(tmp_path, 1_000_000))
    assert (estimate["rows"], estimate["rows_basis"], estimate["basis"]) == (1_000_000, "counted", "assumed")
    assert estimate["gpu_hours"] == pytest.approx(1e6 / 400 * 2 / 0.8 / 3600) and estimate["core_hours"] == 0
    assert (
        estimate_stage(make_training_stage(tmp_path, 1_000_000, "Qwen/Qwen3.5-4B"))["gpu_hours"]
        == 2 * estimate["gpu_hours"]
    )
    capped = estimate_stage(make_training_stage(tmp_path, 1_000_000, max_tokens=100_000))
    assert (capped["rows"], capped["rows_basis"]) == (760, "assumed")


def test_model_size_is_parsed_from_the_model_name(tmp_path):
    def estimate_model(name):
        (directory := tmp_path / name).mkdir()
        (directory / "config.json").write_text("{}")
        mix = FakeMix(store=tmp_path, name="a", rows=1000)
        build_stage(mix)
        return estimate_stage(
            FakeTrain(store=tmp_path, name="student", mixes=(mix,), training=Training(model=str(directory)))
        )

    assert estimate_model("Qwen3.5-4B")["gpu_hours"] == pytest.approx(5 * estimate_model("Qwen3.5-0.8B")["gpu_hours"])


def test_measurement_applies_only_to_the_same_model_and_device(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    build_with_cost(make_training_stage(tmp_path, 1000), gpu_seconds=360, core_seconds=2880)
    estimate = estimate_stage(larger := make_training_stage(tmp_path, 50_000))
    assert (estimate["gpu_hours"], estimate["basis"]) == (5, "measured on 1k rows")
    assert estimate_stage(larger, "local")["basis"] == "assumed"
    assert estimate_stage(make_training_stage(tmp_path, 50_000, "Qwen/Qwen3.5-4B"))["basis"] == "assumed"


def test_short_measurement_is_not_extrapolated_beyond_ten_times_its_rows(tmp_path):
    build_with_cost(make_training_stage(tmp_path, 1000), gpu_seconds=5)
    assert estimate_stage(make_training_stage(tmp_path, 10_000))["basis"].startswith("measured")
    assert estimate_stage(make_training_stage(tmp_path, 20_000))["basis"] == "assumed"


def test_dry_run_writes_nothing_and_uses_measurements_from_the_store(tmp_path, cli):
    path, store = write_curation_recipe(tmp_path), tmp_path / "store"
    stdout = cli("run", path, "--store", store, "--dry-run", "--executor", "slurm")
    assert "0 of 6 stages are built" in stdout and "core-hours" in stdout and not store.exists()
    assert set(preview(path, store=store)["basis"]) == {"assumed"}

    clean = record_and_build(path, store).get_stage("clean").artifact
    partition_seconds = [read_json(file)["cost"]["core_seconds"] for file in sorted(clean.path.glob("receipts/*"))]
    assert min(partition_seconds) > 0 and clean.manifest["cost"]["core_seconds"] == pytest.approx(
        sum(partition_seconds)
    )
    built, unbuilt = (
        preview(path, overrides, store).filter(stage="clean pool").row(0, named=True)
        for overrides in ([], ["curate.cap=99999"])
    )
    assert (built["basis"], built["rows"]) == ("built", clean.get_counts()["rows"].sum())
    assert not unbuilt["built"] and unbuilt["basis"].startswith("measured") and unbuilt["rows_basis"] == "counted"
    assert unbuilt["bytes"] == built["bytes"] == sum(file.stat().st_size for file in clean.path.rglob("*.parquet"))


def estimate_rows(overrides, store):
    estimate = preview(
        "sample", [make_estimators_override(make_plugin_spec("Noisy", name="a")), "curate.near=null", *overrides], store
    )
    return {stage: (count, basis) for stage, count, basis in estimate.select("stage", "rows", "rows_basis").rows()}


def test_assumed_rows_respect_recipe_limits(tmp_path):
    assert estimate_rows(["curate.cap=10"], tmp_path)["curate pool"] == (4 * 10, "assumed")
    assert estimate_rows(["select.top=2"], tmp_path)["mix pool"] == (8 * 2, "assumed")
    systems = f"evaluate.systems={json.dumps({'echo': make_plugin_spec('Echo')})}"
    assert estimate_rows([systems, "evaluate.sample=3"], tmp_path)["translate echo"] == (8 * 3, "assumed")
    assert estimate_stage(make_training_stage(tmp_path, 1000, epochs=3))["rows"] == 3000
    model = tmp_path / "model"
    model.mkdir()
    (model / "tokenizer.json").write_text("{}")
    assert estimate_rows(["select.tokens=1000", f"select.tokenizer={model}"], tmp_path)["mix pool"] == (8, "assumed")


def test_output_ratio_is_not_measured_from_another_threshold_or_a_capped_stage(tmp_path):
    common = [make_estimators_override(make_plugin_spec("Noisy", name="a")), "curate.near=null", "curate.lid=none"]
    build_stage(plan("sample", [*common, "curate.cap=10"], tmp_path).get_stage("clean", "pool"))
    assert estimate_rows(common, tmp_path)["dedup pool"][1] == "assumed"
    build_stage(plan("sample", common, tmp_path).get_stage("mix"))
    assert estimate_rows([*common, "curate.seed=1"], tmp_path)["mix pool"][1] == "measured"
    assert estimate_rows([*common, "select.threshold=2"], tmp_path)["mix pool"][1] == "assumed"


def test_a_dry_run_of_the_paper_downloads_no_data_and_no_weights(tmp_path, monkeypatch, cli):
    with serve_mock_hub(monkeypatch, tmp_path) as hub:
        paper = load_recipe("paper")
        names = list_models(paper) + re.findall(
            r"'([\w.-]+/[\w.-]+)'", repr([source.origin for source in paper.list_sources()])
        )
        for name in dict.fromkeys(names):
            repository, _, revision = name.partition("@")
            hub.add(
                repository,
                dict.fromkeys(("config.json", "tokenizer.json", "model.safetensors", "a.parquet"), b"{}"),
                revision or "main",
            )
            hub.add(repository, {}, "refs/convert/parquet")
        stdout = cli("run", "paper", "--store", tmp_path / "store", "--dry-run", "--executor", "slurm")
    assert stdout.count("train student") == 3 and "measured" not in stdout and not (tmp_path / "store").exists()
    assert not any("/resolve/" in path and not path.endswith(".json") for path in hub.requests)


def test_local_model_is_estimated_from_its_parameter_count(tmp_path):
    rows = estimate_costs(plan("demo", [f"train.model={save_tiny_llama(tmp_path / 'student')}"], tmp_path / "store"))
    weights = (tmp_path / "student/model.safetensors").stat().st_size / 4
    assert rows.filter(needs="train")["bytes"].item() == pytest.approx(16 * weights, rel=0.05)


def test_paper_fast_saves_translation_but_not_the_training_mix(tmp_path, monkeypatch):
    teacher_rates = {"ctranslate2": {"per_second": 100}, "torch": {"per_second": 500, "measured": True}}
    monkeypatch.setitem(load_assumptions()["gpu_rates"], "teacher", teacher_rates)
    with serve_mock_hub(monkeypatch, tmp_path):
        frames = [preview(name, ["only=2B"], tmp_path / "store", "slurm") for name in ("paper", "paper-fast")]
    exhaustive, adaptive = (frame.filter(frame["stage"].str.starts_with("synthesize")) for frame in frames)
    assert exhaustive["gpu_hours"].item() == pytest.approx(exhaustive["rows"].item() / 100 / 3600)
    assert adaptive["gpu_hours"].sum() == pytest.approx(adaptive["rows"].sum() / 500 / 3600)
    assert (exhaustive["basis"].to_list(), adaptive["basis"].to_list()) == (["assumed"], ["benchmark"] * 2)
    assert 0.4 < adaptive["rows"].sum() / exhaustive["rows"].item() < 0.5
    paper_rows, fast_rows = (frame.filter(stage="mix synthetic")["rows"].item() for frame in frames)
    assert 0.9 < fast_rows / paper_rows < 1
