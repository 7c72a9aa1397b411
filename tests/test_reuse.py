"""Reuse by content: a stage is reused exactly when nothing that it reads has changed."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, fields
from pathlib import Path

import polars as pl
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from recipes import make_plugin_spec
from tiny import save_tiny_llama

from afrislm.assets import MANIFESTS, PACKAGE, RECIPES, SAMPLE
from afrislm.hashing import _is_infrastructure
from afrislm.progress import listen_to_progress
from afrislm.runs import slurm
from afrislm.runs.execute import preview, run
from afrislm.runs.plan import plan
from afrislm.store import reuse
from afrislm.store.artifact import Artifact, PartitionOutput, read_record, write_record
from afrislm.store.files import hold_lease
from afrislm.store.reuse import list_settings, predict_reuse
from afrislm.store.stage import (
    Stage,
    build_stage,
    finalize_stage,
    get_lineage,
    reuse_artifact,
    reuse_ready_stages,
    run_stage_task,
)
from afrislm.train import sft
from afrislm.train.tokenize import digest_tokens
from afrislm.translate.causal_lm import ChatModel


@dataclass(frozen=True, eq=False, kw_only=True)
class Constant(Stage):
    kind = "constant"
    value: int = 1
    label: str = ""
    licence: str = "MIT"

    def get_licences(self):
        return {self.licence}

    def process_partition(self, partition_index, output):
        output.write_table("rows", pl.DataFrame({"value": [self.value]}))
        output.write_table("notes", pl.DataFrame({"label": [self.label]}))


class OpaqueConstant(Constant):
    public_files = ("rows/",)


class DerivedConstant(OpaqueConstant):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class Concatenate(Stage):
    kind = "concatenate"
    reads_public_files_only = True
    parts: tuple[Stage, ...]

    def count_partitions(self):
        return len(self.parts)

    def process_partition(self, partition_index, output):
        output.write_table("rows", self.parts[partition_index].artifact.read_table("rows"))


def plan_chain(store, constant_class=OpaqueConstant, **settings):
    first, second = constant_class(store=store, name="a", **settings), OpaqueConstant(store=store, name="b", value=9)
    return Concatenate(store=store, name="joined", parts=(first, second))


def is_reused(stage):
    return bool(Artifact(stage.artifact.path).manifest["reused_from"])


def test_equal_rows_are_reused_by_hard_link_and_survive_deleting_the_source(tmp_path):
    previous = build_stage(plan_chain(tmp_path))
    reused = build_stage(stage := plan_chain(tmp_path, label="other", licence="CC0"))
    assert reused.manifest["reused_from"] == f"concatenate/{previous.path.name}" and reused != previous
    assert reused.list_files("rows")[0].samefile(previous.list_files("rows")[0])
    assert reused.manifest["licences"] == ["CC0", "MIT"] and reused.manifest["fingerprint"] == stage.fingerprint
    shutil.rmtree(previous.path)
    assert reused.is_built and reused.read_table("rows")["value"].to_list() == [1, 9]
    intact_inode = reused.list_files("rows")[1].stat().st_ino
    reused.list_files("rows")[0].unlink()
    repaired = build_stage(plan_chain(tmp_path, label="other", licence="CC0"))
    assert repaired.list_files("rows")[1].stat().st_ino == intact_inode


def test_other_rows_another_order_and_an_undeclared_input_prevent_reuse(tmp_path):
    for constant_class in (Constant, DerivedConstant):
        build_stage(plan_chain(tmp_path / constant_class.__name__, constant_class))
        build_stage(stage := plan_chain(tmp_path / constant_class.__name__, constant_class, label="other"))
        assert not is_reused(stage)
    build_stage(original := plan_chain(tmp_path))
    assert build_stage(plan_chain(tmp_path, value=2)).read_table("rows")["value"].to_list() == [2, 9]
    swapped = Concatenate(store=tmp_path, name="joined", parts=original.parts[::-1])
    assert build_stage(swapped).read_table("rows")["value"].to_list() == [9, 1]


def test_a_custom_stage_may_read_any_table_of_its_input(tmp_path):
    class CopyNotes(Concatenate):
        def process_partition(self, partition_index, output):
            output.write_table("rows", self.parts[partition_index].artifact.read_table("notes"))

    for label in ("first", "second"):
        source = OpaqueConstant(store=tmp_path, name="a", label=label)
        assert build_stage(CopyNotes(store=tmp_path, name="notes", parts=(source,))).read_table("rows").item() == label


def test_a_grandparent_is_part_of_the_key(tmp_path):
    def plan_grandchild(label):
        return Concatenate(store=tmp_path, name="last", parts=(plan_chain(tmp_path, Constant, label=label),))

    build_stage(plan_grandchild("a"))
    build_stage(stage := plan_grandchild("b"))
    assert not is_reused(stage)


def test_a_corrupt_artifact_and_one_without_a_key_are_not_reused(tmp_path):
    build_stage(plan_chain(tmp_path)).list_files("rows")[0].write_bytes(b"truncated")
    rebuilt = build_stage(plan_chain(tmp_path, label="b"))
    assert not rebuilt.manifest["reused_from"] and rebuilt.read_table("rows")["value"].to_list() == [1, 9]
    manifest = read_record(path := rebuilt.path / "manifest.json")
    write_record(path, {key: manifest[key] for key in manifest.keys() - {"reuse_key", "dependencies", "reused_from"}})
    assert Artifact(rebuilt.path).is_built and not build_stage(plan_chain(tmp_path, label="c")).manifest["reused_from"]


def test_files_are_copied_if_hard_links_fail(tmp_path, monkeypatch):
    def deny_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    previous = build_stage(plan_chain(tmp_path))
    monkeypatch.setattr(Path, "hardlink_to", deny_link)
    reused = build_stage(plan_chain(tmp_path, label="b"))
    assert reused.is_built and reused.manifest["reused_from"]
    assert not reused.list_files("rows")[0].samefile(previous.list_files("rows")[0])


def test_a_stage_with_a_running_task_or_a_queued_job_is_not_reused(tmp_path):
    build_stage(plan_chain(tmp_path))
    stages = get_lineage(stage := plan_chain(tmp_path, licence="CC0"))
    reusable, reasons = predict_reuse(stages)
    assert list(reusable) == [stages[0], stage] and not reasons
    assert not reuse_ready_stages(stages, excluded={stages[0].artifact.path})
    with hold_lease(stage.artifact.path, "task"):
        assert reuse_ready_stages(stages) == [stages[0]]
    assert reuse_artifact(stage)


def test_the_tasks_of_a_job_array_reuse_at_run_time(tmp_path):
    previous, stage = build_stage(plan_chain(tmp_path)), plan_chain(tmp_path, label="other")
    build_stage(stage.parts[0])
    for task in (1, 0):
        run_stage_task(stage, task, task_count=2)
    assert all(map(Path.samefile, finalize_stage(stage).list_files("rows"), previous.list_files("rows"), strict=True))
    assert is_reused(stage)


JSON_VALUES = st.recursive(
    st.none() | st.integers(0, 1) | st.sampled_from(["", "0"]),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(st.sampled_from(["0", "a", "a.0"]), values),
    max_leaves=4,
)


@given(JSON_VALUES, JSON_VALUES)
def test_settings_are_equal_only_for_equal_parameters(first, second):
    assert (list_settings({"x": first}) == list_settings({"x": second})) == (first == second)


def test_the_token_digest_covers_examples_order_and_row_groups_only(tmp_path):
    def compute_digest(rows, **options):
        rows.write_parquet(path := tmp_path / "tokens.parquet", **options)
        return digest_tokens(path)

    rows = pl.DataFrame({"id": ["a", "b"], "input_ids": [[1, 2], [3]], "spans": [[1, 2], [0, 1]], "prefix": 0})
    rows = rows.with_columns(src_lang=pl.lit("eng"), tgt_lang=pl.lit("hau"))
    assert compute_digest(rows) == compute_digest(rows.with_columns(id=pl.lit("c")), compression="uncompressed")
    variants = [
        rows,
        rows.reverse(),
        rows.with_columns(prefix=1),
        rows.with_columns(input_ids=pl.Series([[1], [2, 3]])),
    ]
    variants += [rows.with_columns(pl.col("spans").reverse()), rows.clear(), rows.with_columns(tgt_lang=pl.lit("yor"))]
    assert len({*map(compute_digest, variants), compute_digest(rows, row_group_size=1, use_pyarrow=True)}) == 8


@dataclass
class Project:
    """The demo recipe on a copy of the sample corpus, with a tiny student and a teacher that needs no model."""

    directory: Path

    @property
    def recipe_path(self):
        return self.directory / "recipe.yaml"

    @property
    def store(self):
        return self.directory / "store"

    def plan_stages(self, overrides=(), store=None):
        return get_lineage(plan(self.recipe_path, overrides, store or self.store).get_stage("evaluate"))

    def build_stages(self, overrides=(), store=None):
        """All stages by name, and the names of those that were computed and not reused."""
        stages = self.plan_stages(overrides, store)
        unbuilt = [stage for stage in stages if not stage.artifact.is_built]
        build_stage(stages[-1])
        computed = {str(stage) for stage in unbuilt if not is_reused(stage)}
        return {str(stage): stage.artifact for stage in stages}, computed

    def get_reasons(self, overrides=()):
        return dict(preview(self.recipe_path, overrides, self.store).select("stage", "reason").drop_nulls().rows())

    def edit_lines(self, name, edit):
        path = self.directory / "data" / name
        path.write_text("".join(edit(path.read_text(encoding="utf-8").splitlines(keepends=True))), encoding="utf-8")


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    shutil.copytree(SAMPLE, project.directory / "data")
    sample, demo = (
        yaml.safe_load((RECIPES / f"{name}.yaml").read_text(encoding="utf-8").replace("{sample}", "data"))
        for name in ("sample", "demo")
    )
    recipe = sample | {key: value for key, value in demo.items() if key != "extends"}
    recipe["mixes"]["synthetic"]["synthesize"]["teacher"] = make_plugin_spec("Parrot")
    recipe["train"] |= {
        "model": str(save_tiny_llama(tmp_path_factory.mktemp("model"))),
        "max_tokens": 4000,
        "dev_every": 2,
    }
    recipe["evaluate"] = {"sample": 2, "max_new_tokens": 4, "metrics": ["chrf++"]}
    project.recipe_path.write_text(yaml.safe_dump(recipe), encoding="utf-8")
    project.build_stages()
    return project


@pytest.fixture
def project(built_project, tmp_path):
    return Project(shutil.copytree(built_project.directory, tmp_path / "project"))


@pytest.fixture
def model_calls(monkeypatch):
    """The list `launch` of training jobs, and the list `translate` of requests to a chat model."""
    calls, launch, translate_mixed = {"launch": [], "translate": []}, sft.launch_job, ChatModel.translate_mixed

    def record_translation(self, requests, *arguments, **options):
        calls["translate"] += requests
        return translate_mixed(self, requests, *arguments, **options)

    monkeypatch.setattr(sft, "launch_job", lambda job: (calls["launch"].append(job), launch(job)))
    monkeypatch.setattr(ChatModel, "translate_mixed", record_translation)
    return calls


def simulate_edit(monkeypatch, module):
    hash_code = reuse.hash_code
    monkeypatch.setattr(reuse, "hash_code", lambda files: "edited" if files == [PACKAGE / module] else hash_code(files))


def read_losses(artifacts):
    return artifacts["train student"].read_table("history").drop("tokens_per_second")


NO_CALLS = {"launch": [], "translate": []}
CURATIONS = {"curate pool", "curate calibration", "curate synthetic.texts", "curate synthetic"}
READS = {"read pool", "read calibration", "read held-out", "read synthetic.texts"}


def test_an_edited_reader_reruns_only_the_stages_that_parse_files(project, monkeypatch, model_calls):
    simulate_edit(monkeypatch, "corpus/xml_formats.py")
    reasons = project.get_reasons()
    assert reasons["read pool"] == "changed: module corpus/xml_formats.py"
    assert reasons["train student"] == "may be reused, depending on tokenised examples"
    computed = project.build_stages()[1]
    assert computed - {"evaluate systems"} == READS | CURATIONS and model_calls == NO_CALLS


def test_a_new_licence_computes_nothing_and_reaches_the_card(project, model_calls):
    previous = project.build_stages()[0]
    overrides = [f"sources.{index}.licence=CC-BY-NC-4.0" for index in (1, 6)]
    overrides.append("mixes.synthetic.synthesize.licence=Teacher-1.0")
    assert project.get_reasons(overrides) == {"report run": "describes this run"}
    before, after = (preview(project.recipe_path, variant, project.store) for variant in ([], overrides))
    assert after["rows"].equals(before["rows"]) and not after.filter("reused")["core_hours"].sum()
    artifacts, computed = project.build_stages(overrides)
    assert not computed and model_calls == NO_CALLS
    assert artifacts["mix pool"].manifest["licences"] == ["Apache-2.0", "CC-BY-NC-4.0"]
    old_model, new_model = (variant["train student"].path / "model" for variant in (previous, artifacts))
    assert "- CC-BY-NC-4.0\n- Teacher-1.0" in (new_model / "README.md").read_text(encoding="utf-8")
    assert previous["train student"].is_built and "NC" not in (old_model / "README.md").read_text(encoding="utf-8")
    assert (new_model / "model.safetensors").samefile(old_model / "model.safetensors")
    assert_frame_equal(read_losses(artifacts), read_losses(previous))
    assert list(new_model.with_name("tensorboard").glob("events.*"))


def test_corrupt_weights_cause_retraining_and_an_edited_card_does_not(project, model_calls):
    model = project.build_stages()[0]["train student"].path / "model"
    card = (model / "README.md").read_text(encoding="utf-8")
    (model / "README.md").write_text("Edited by hand.")
    assert not project.build_stages(["sources.0.licence=CC0"])[1]
    shutil.rmtree(next(path for path in model.parents[1].iterdir() if path != model.parent))
    assert project.build_stages()[0]["train student"].is_built and model_calls == NO_CALLS
    assert (model / "README.md").read_text(encoding="utf-8") == card
    (weights := model / "model.safetensors").write_bytes(bytes(weights.stat().st_size))
    assert "train student" in project.build_stages(["sources.0.licence=CC0"])[1] and len(model_calls["launch"]) == 1


def test_slurm_gets_no_job_for_a_stage_that_is_reused_at_submission(project, monkeypatch, capsys):
    job_kinds = []
    monkeypatch.setenv("AFRISLM_PLAN_DEVICE", "cpu")
    monkeypatch.setattr(slurm, "list_queued_jobs", lambda store: {})
    monkeypatch.setattr(slurm, "_get_max_array_size", lambda: 10)
    monkeypatch.setattr(slurm, "submit_jobs", lambda directory, *_: job_kinds.append(directory.parent.name) or "1")
    run(project.recipe_path, ["sources.0.licence=CC0"], project.store, "slurm")
    assert set(job_kinds) == {"train", "translate", "evaluate", "report", "runs"}
    assert re.search(r"\d+ reused, 4 submitted", capsys.readouterr().err)


def test_a_blank_line_in_the_dev_file_reruns_only_decontamination(project, model_calls):
    previous_losses = read_losses(project.build_stages()[0])
    project.edit_lines("dev.tsv", lambda lines: [*lines[:3], "\n", *lines[3:]])
    assert project.get_reasons()["read held-out"].startswith("changed: setting sources.0.content.0")
    artifacts, computed = project.build_stages()
    assert computed - CURATIONS == {"read held-out"} and model_calls == NO_CALLS
    assert_frame_equal(read_losses(artifacts), previous_losses)


def test_an_added_test_set_retrains_only_if_it_removes_a_training_row(project, model_calls):
    (path := project.directory / "extra.txt").write_text("No sentence of the corpus mentions quasars or pulsars.\n")
    overrides = [f"curate.test_sets=[{path}]"]
    artifacts, computed = project.build_stages(overrides)
    assert computed == CURATIONS and model_calls == NO_CALLS
    leaked = max(artifacts["mix pool"].read_table("examples").filter(src_lang="eng")["src"], key=len)
    path.write_text(f"{leaked}\n", encoding="utf-8")
    artifacts, computed = project.build_stages(overrides)
    assert {"mix pool", "train student"} <= computed and "synthesize synthetic" not in computed
    assert leaked not in artifacts["mix pool"].read_table("examples")["src"] and len(model_calls["launch"]) == 1


def test_an_added_benchmark_translates_only_its_own_sentences(project, model_calls):
    (project.directory / "extra.tsv").write_text("eng\thau\nQuasars outshine galaxies.\tKwasar sun fi taurari haske.\n")
    recipe = yaml.safe_load(project.recipe_path.read_text(encoding="utf-8"))
    recipe["sources"].append({"name": "extra", "role": "benchmark", "src": "eng", "tgt": "hau", "files": "extra.tsv"})
    recipe["sources"][0]["licence"] = "CC0"  # the model card changes too
    project.recipe_path.write_text(yaml.safe_dump(recipe), encoding="utf-8")
    computed = project.build_stages()[1]
    assert computed - CURATIONS == {"read held-out", "translate before", "translate after", "evaluate systems"}
    assert not model_calls["launch"] and len(model_calls["translate"]) == 2 * 2  # systems × directions


def test_an_edited_filter_or_loss_rebuilds_what_it_affects(project, monkeypatch, model_calls):
    simulate_edit(monkeypatch, "curate/filters.py")
    computed = project.build_stages()[1]
    assert {"audit pool", "clean pool"} <= computed
    assert not {"dedup pool", "confirm pool", "tokenize pool", "train student"} & computed
    simulate_edit(monkeypatch, "train/sft.py")
    assert "train student" not in project.build_stages()[1] and model_calls == NO_CALLS
    code_hashes = sft.hash_training_code() | {"train/shared_prefix.py": "edited"}
    monkeypatch.setattr(sft, "hash_training_code", lambda: code_hashes)
    simulate_edit(monkeypatch, "train/shared_prefix.py")
    assert project.get_reasons()["train student"] == "changed: module train/shared_prefix.py"
    assert "train student" in project.build_stages()[1] and len(model_calls["launch"]) == 1
    assert project.get_reasons(["train.seed=1"])["train student"] == "changed: setting training.seed"


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ([], 1e-5),
        (["train.lora=2", "train.path=trl"], 1e-5),
        pytest.param(["train.ranks=2", "train.precision=bfloat16"], 2e-3, marks=pytest.mark.integration),
    ],
)
def test_new_dev_data_gives_the_losses_of_a_fresh_training_without_one(project, model_calls, settings, tolerance):
    previous = read_losses(project.build_stages(settings)[0])
    project.edit_lines("dev.tsv", lambda lines: [lines[0], *lines[9:]])
    for calls in model_calls.values():
        calls.clear()
    artifacts = project.build_stages(settings)[0]
    losses = read_losses(artifacts)
    assert model_calls == NO_CALLS and previous["dev_loss"].count() > 2
    assert losses.drop_nulls("dev_loss")["step"].to_list() == [0, losses.height - 1]
    assert losses["by_direction"].count() == 2 and losses["dev_loss"][0] != previous["dev_loss"][0]
    card = (artifacts["train student"].path / "model/README.md").read_text(encoding="utf-8")
    assert f"{losses['dev_loss'][0]:.3f} → {losses['dev_loss'][-1]:.3f}" in card
    shutil.rmtree(project.store / "train")
    assert_frame_equal(read_losses(project.build_stages(settings)[0])[[0, -1]], losses[[0, -1]], rel_tol=tolerance)
    assert len(model_calls["launch"]) == 1


def test_training_resumes_from_the_checkpoint_of_another_artifact(project):
    def interrupt_training(description, completed_count, total):
        if "tokens/s" in description and completed_count == 3:
            raise KeyboardInterrupt

    overrides, first_steps = ["train.seed=1", "train.checkpoint_minutes=0"], []
    with listen_to_progress(interrupt_training), pytest.raises(KeyboardInterrupt):
        project.build_stages(overrides)
    project.edit_lines("dev.tsv", lambda lines: [lines[0], *lines[9:]])
    with listen_to_progress(
        lambda description, completed_count, total: (
            first_steps.append(completed_count) if description == "training" else None
        )
    ):
        artifacts = project.build_stages(overrides)[0]
    losses, weights = read_losses(artifacts), (artifacts["train student"].path / "model/model.safetensors").read_bytes()
    assert first_steps == [3] and losses["dev_loss"][2] is None
    shutil.rmtree(project.store / "train")
    artifacts = project.build_stages(overrides)[0]
    assert (artifacts["train student"].path / "model/model.safetensors").read_bytes() == weights
    assert_frame_equal(read_losses(artifacts).filter(pl.col("step") != 2), losses.filter(pl.col("step") != 2))


def list_visible_stages(stage):
    """The stages whose settings and code a key covers, and the opaque ones at which it stops."""
    transparent, opaque, pending = {stage}, set(), stage.get_inputs()
    while pending:
        if vars(type(source := pending.pop())).get("public_files") is None:
            transparent.add(source)
            pending += source.get_inputs()
        else:
            opaque.add(source)
            pending += [getattr(source, name) for name in source.public_inputs]
    return transparent, opaque


PLANNED_PROPERTIES = {"artifact", "code_files", "fingerprint", "module_hashes", "frozen_parameters"}
TRACED_RECIPES = {
    "demo": [],
    "lazy scores, a budget and late near duplicates": [
        f"score={json.dumps({'estimators': [make_plugin_spec('Noisy', name=name) for name in 'ab'], 'recall': 0.9})}",
        "near=[{unit: tokens}]",
        "mixes.synthetic.select={threshold: null, top: null, tokens: 500}",
    ],
    "adaptive fan-out and conversations": [
        "mixes.synthetic.synthesize.languages=[swh, hau]",
        "mixes.synthetic.synthesize.adaptive={probes: 1, sample: 4}",
        f"mixes.chats.sources=[{{name: chats, chat: true, files: {SAMPLE / 'chats.jsonl'}}}]",
    ],
}


@pytest.mark.parametrize("overrides", TRACED_RECIPES.values(), ids=TRACED_RECIPES)
def test_a_stage_reads_and_runs_only_what_its_key_covers(project, monkeypatch, tmp_path, overrides):
    project.build_stages([*overrides, "train.max_tokens=1000"])
    accessed_fields, accessed_tables, executed_files = set(), set(), set()
    list_files = Artifact.list_files

    def trace_field(self, name):
        accessed_fields.add((self, name))
        return object.__getattribute__(self, name)

    def trace_table(self, table):
        accessed_tables.add((self.path, f"{table}/"))
        return list_files(self, table)

    def trace_call(frame, event, argument):
        if event == "call" and frame.f_code.co_name not in ("<module>", "describe_public_state"):  # that is a digest
            executed_files.add(frame.f_code.co_filename)

    stages = project.plan_stages([*overrides, "train.max_tokens=1000"])
    paths = {stage: stage.artifact.path for stage in stages}
    for stage in (stage for stage in stages if stage.reuse_mode == "auto"):
        for other in stages:  # a cached property would hide its accesses from later stages
            for name in vars(other).keys() - {field.name for field in fields(other)} - PLANNED_PROPERTIES:
                del vars(other)[name]
        for traced in (accessed_fields, accessed_tables, executed_files):
            traced.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Stage, "__getattribute__", trace_field)
            patch.setattr(Artifact, "list_files", trace_table)
            sys.setprofile(trace_call)
            try:
                stage.process_partition(stage.count_partitions() - 1, PartitionOutput(tmp_path / "scratch", "00000"))
                stage.count_input_rows()
            finally:
                sys.setprofile(None)
        transparent, opaque = list_visible_stages(stage)
        for owner, name in accessed_fields:
            if owner not in transparent and name in {field.name for field in fields(owner)[2:]}:
                assert owner in opaque and name in {*owner.public_inputs, *["sources"] * (owner.kind == "read")}, stage
        for owner in (owner for owner in stages if owner not in transparent):
            for table in (table for path, table in accessed_tables if path == paths[owner]):
                assert owner in opaque and table.startswith(owner.public_files), (stage, owner)
        covered = {file for owner in transparent for file in owner.code_files} | {PACKAGE / "corpus/ingest.py"}
        executed = {file for file in map(Path, executed_files) if file.is_relative_to(PACKAGE)}
        assert not {file for file in executed - covered if not _is_infrastructure(file)}, stage


@pytest.mark.integration
def test_the_command_line_reuses_stages_after_an_error_message_changes(project, tmp_path):
    for directory in (PACKAGE, MANIFESTS, RECIPES, PACKAGE.parent / "nbs/stages"):
        shutil.copytree(directory, tmp_path / "checkout" / directory.relative_to(PACKAGE.parent))
    for name in ("pyproject.toml", "settings.ini"):
        shutil.copy(PACKAGE.parent / name, tmp_path / "checkout")
    module = tmp_path / "checkout/afrislm/corpus/xml_formats.py"
    edited, count = re.subn(r'(raise \S+\(\s*f?")', r"\1reworded ", module.read_text(encoding="utf-8"), count=1)
    module.write_text(edited, encoding="utf-8")

    def run_command(*options):
        command = [sys.executable, "-P", "-c", "from afrislm.cli.main import main; main()", "run", project.recipe_path]
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "checkout")}
        options = [*command, "--store", project.store, *options]
        return subprocess.run(options, env=environment, cwd=tmp_path, capture_output=True, text=True, check=True)

    assert count == 1
    assert re.search(r"read pool +changed: module corpus/xml_formats.py", run_command("--dry-run").stdout)
    outcomes = dict(re.findall(r"^\[.*?\] (.*?) +(built|reused|already)", run_command().stderr, re.MULTILINE))
    computed = {name for name, outcome in outcomes.items() if outcome != "reused"}
    assert computed - {"evaluate systems"} == READS | CURATIONS | {"report run"}
    assert outcomes["synthesize synthetic"] == outcomes["train student"] == outcomes["translate after"] == "reused"
