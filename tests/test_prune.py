"""Pruning the store, and the names and history of runs."""

import os
import shutil

import pytest
from faults import record_and_build, write_curation_recipe

from afrislm.errors import UserError
from afrislm.runs.plan import plan
from afrislm.runs.record import open_run, publish_reports, record_run
from afrislm.runs.upkeep import prune
from afrislm.store.files import hold_lease, read_json, write_json
from afrislm.store.stage import build_stage


def snapshot_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prune")
    record_and_build(write_curation_recipe(directory, "old", cap=50), directory / "store")
    record_and_build(write_curation_recipe(directory, "new"), directory / "store")
    (directory / "store/scores/comet-0123456789abcdef/eng-hau").mkdir(parents=True)
    (directory / "store/scores/comet-0123456789abcdef/eng-hau/a.parquet").write_text("scores")
    return directory


@pytest.fixture
def store(project_directory, tmp_path):
    return shutil.copytree(project_directory / "store", tmp_path / "store")


def list_data_stages(project_directory, store, name):
    return [stage for stage in plan(project_directory / f"{name}.yaml", (), store).stages if stage.kind != "report"]


def test_prune_removes_only_unreferenced_artifacts_and_only_with_yes(project_directory, store, cli):
    before = snapshot_files(store)
    assert "Nothing can be removed" in cli("prune", "--store", store, "--yes")
    stdout = cli("prune", "--store", store, "--forget", "old")
    assert "Add --yes" in stdout and "NOTHING" in stdout and snapshot_files(store) == before
    inventory = prune(store, forget=["old"])
    assert inventory["bytes"].is_sorted(descending=True)
    assert inventory["bytes"].sum() == sum(len(data) for data in before.values() if data)
    assert "Removed" in cli("prune", "--store", store, "--forget", "old", "--yes")
    needed = {stage.artifact.path for stage in list_data_stages(project_directory, store, "new")}
    assert {file.parent for file in store.glob("*/*/manifest.json")} == needed
    assert all(stage.artifact.is_built for stage in list_data_stages(project_directory, store, "new"))
    assert [path.name for path in store.glob("runs/*")] == ["new"] and list(store.glob("scores/*/*/*"))


def test_score_cache_is_removed_only_by_name_and_in_an_idle_store(store):
    with hold_lease(store / "runs/new", "run"):
        prune(store, scores=["comet-0123456789abcdef"], remove=True)
    assert list(store.glob("scores/*"))
    prune(store, scores=["scores/comet-0123456789abcdef"], remove=True)
    assert not list(store.glob("scores/*"))


def test_unrecorded_running_stage_keeps_its_inputs(project_directory, store):
    old = list_data_stages(project_directory, store, "old")
    with hold_lease(old[-1].artifact.path, "task"):
        prune(store, forget=["old", "new"], remove=True)
    assert all(stage.artifact.is_built for stage in old)
    prune(store, remove=True)
    assert not list(store.glob("*/*/started.json"))


def test_symlink_targets_and_foreign_files_are_kept(project_directory, store, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (store / "dedup").symlink_to(shutil.move(store / "dedup", outside))
    (store / "curate/linked-0123456789ab").symlink_to(next((outside / "dedup").iterdir()))
    (list_data_stages(project_directory, store, "old")[-1].artifact.path / "link").symlink_to(outside)
    foreign_files = [store / "notes/draft-0123456789ab/manifest.json", store / "jobs/applications/2026/cv.txt"]
    for file in foreign_files:
        write_json(file, {})
    before = snapshot_files(outside)
    prune(store, forget=["old", "new"], remove=True)
    assert (
        snapshot_files(outside) == before
        and all(file.exists() for file in foreign_files)
        and not list(store.glob("clean/*"))
    )


def test_only_old_temporary_files_are_leftovers(project_directory, store):
    directory = list_data_stages(project_directory, store, "new")[0].artifact.path / "rows"
    old, fresh, other = (directory / name for name in (f".a.{'0' * 32}.tmp", f".b.{'0' * 32}.tmp", "mine.tmp"))
    for file in (old, fresh, other):
        file.write_text("half")
        os.utime(file, None if file == fresh else (0, 0))
    assert prune(store, remove=True).filter(what="leftover")["bytes"].to_list() == [4]
    assert [file.exists() for file in (old, fresh, other)] == [False, True, True]


def test_forgetting_a_sweep_forgets_its_variants(store):
    record = read_json(store / "runs/old/run.json")
    write_json(store / "runs/sweep/run.json", record | {"variants": {"a": "old"}})
    with pytest.raises(UserError, match="belongs to the sweep"):
        prune(store, forget=["old"])
    prune(store, forget=["sweep"], remove=True)
    assert [path.name for path in store.glob("runs/*")] == ["new"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "--forget old"),
        ({"forget": ["../clean"]}, "Unknown run"),
        ({"forget": ["old"], "scores": [".."]}, "Unknown cache"),
    ],
)
def test_corrupt_record_or_unknown_name_removes_nothing(store, arguments, message):
    (store / "runs/old/run.json").write_text('{"artif')
    before = snapshot_files(store)
    with pytest.raises(UserError, match=message):
        prune(store, remove=True, **arguments)
    assert snapshot_files(store) == before


def test_a_run_keeps_an_artifact_that_its_recipe_names_by_path(project_directory, store):
    earlier, record = (
        list_data_stages(project_directory, store, "old")[-1].artifact,
        read_json(store / "runs/new/run.json"),
    )
    write_json(store / "runs/new/run.json", record | {"recipe": {"train": {"model": str(earlier.path / "model")}}})
    prune(store, forget=["old"], remove=True)
    assert earlier.is_built


def test_a_run_keeps_an_artifact_that_it_reads_as_a_source(project_directory, store, tmp_path):
    earlier = list_data_stages(project_directory, store, "old")[-1].artifact
    source = {"name": "kept", "role": "pool", "src": "eng", "tgt": "hau", "files": str(earlier.list_files("kept")[0])}
    source["layout"] = {"columns": ["src", "tgt"]}
    write_json(path := tmp_path / "later.yaml", {"sources": [source], "score": None, "curate": {"lid": "none"}})
    record_and_build(path, store, last_kind="read")
    prune(store, forget=["old"], remove=True)
    assert earlier.is_built


def test_run_that_starts_after_the_listing_keeps_its_artifacts(project_directory, store):
    def start_run(inventory):
        assert inventory["kept_by"].null_count() and snapshot_files(store) == before
        record_run(plan(project_directory / "old.yaml", (), store))

    shutil.rmtree(store / "runs/old")
    before = snapshot_files(store)
    assert not prune(store, remove=True, show=start_run)["kept_by"].null_count()
    assert all(stage.artifact.is_built for stage in list_data_stages(project_directory, store, "old"))


def add_artifact(store, path, run=None, resource_class="cpu"):
    """Create a minimal artifact with a 1000-byte file, and list it in the record of `run`."""
    write_json(store / path / "started.json", {})
    write_json(store / path / "manifest.json", {"cost": {"needs": resource_class}})
    (store / path / "data").write_bytes(bytes(1000))
    if run:
        values = read_json(file := store / "runs" / run / "run.json")
        write_json(file, values | {"artifacts": [*values["artifacts"], path]})
    return store / path


def create_projects(directory, *names):
    for name in names:
        (directory / name).mkdir()
    return [write_curation_recipe(directory / name, "recipe", cap=50 + index) for index, name in enumerate(names)]


def test_different_recipe_files_get_separate_runs(tmp_path, monkeypatch, caplog):
    store, (first, second) = tmp_path / "store", create_projects(tmp_path, "first", "second")
    record_run(plan(first, (), store))
    model = add_artifact(store, "train/student-0123456789ab", "recipe")
    expected = snapshot_files(store / "runs/recipe")
    assert [record_run(plan(second, (), store)).folder.name for _ in range(2)] == ["recipe-2"] * 2
    assert "so this run is recipe-2" in caplog.text and snapshot_files(store / "runs/recipe") == expected
    assert prune(store, remove=True).filter(what="artifact")["kept_by"].to_list() == ["recipe"] and model.exists()
    assert open_run("recipe", store).folder.name == "recipe" and f"recipe-2 ({second})" in caplog.text
    for path, name in [(first, "recipe"), (second, "recipe-2")]:
        monkeypatch.chdir(path.parent)
        assert open_run("recipe", store).folder.name == name
    with pytest.raises(UserError, match="this directory's is recipe-2"):
        prune(store, forget=["recipe"], remove=True)
    monkeypatch.chdir(first.parent)
    prune(store, forget=["recipe"], remove=True)
    assert record_run(plan(second, (), store)).folder.name == "recipe-2"


def test_a_moved_recipe_keeps_its_name_and_another_does_not_inherit_it(tmp_path):
    store, (first, second) = tmp_path / "store", create_projects(tmp_path, "first", "second")
    record_run(plan(first, (), store))
    moved = first.parent.rename(tmp_path / "moved") / first.name
    assert [record_run(plan(path, (), store)).folder.name for path in (second, moved)] == ["recipe-2", "recipe"]


def test_a_record_without_a_recipe_file_belongs_to_the_recipe_of_its_notebooks(tmp_path):
    store, (first, second) = tmp_path / "store", create_projects(tmp_path, "first", "second")
    file = record_run(plan(first, (), store)).folder / "run.json"
    write_json(file, {key: read_json(file)[key] for key in ("format", "recipe", "variants", "artifacts")})
    write_json(
        file.parent / "notebooks/read.ipynb", {"metadata": {"papermill": {"parameters": {"recipe": str(first)}}}}
    )
    assert open_run("recipe", store).recipe["curate"]["cap"] == 50
    assert [record_run(plan(path, (), store)).folder.name for path in (second, first)] == ["recipe-2", "recipe"]


def test_a_rerun_archives_the_record_that_it_changes(project_directory, store, cli):
    record_run(recipe_plan := plan(project_directory / "new.yaml", (), store))
    build_stage(recipe_plan.get_stage("report"))
    publish_reports(recipe_plan)
    assert not list(store.glob("runs/*@*"))
    pairs, summary = open_run("new", store).sql("FROM pairs ORDER BY id"), open_run("new", store).summary
    record_run(plan(project_directory / "new.yaml", ["curate.cap=50"], store))
    assert "--history" in cli("prune", "--store", store, "--yes")
    archived = open_run("new@1", store)
    assert archived.sql("FROM pairs ORDER BY id").equals(pairs) and archived.summary == summary
    assert open_run(store=store).folder.name == "new" and open_run("new", store).sql("FROM pairs").height < len(pairs)
    cli("prune", "--store", store, "--history", "--yes")
    assert not list(store.glob("runs/*@*")) and not recipe_plan.get_stage("curate").artifact.path.exists()


def test_a_sweep_is_renamed_archived_and_forgotten_with_its_variants(tmp_path):
    store, (first, second) = tmp_path / "store", create_projects(tmp_path, "first", "second")
    record_run(plan(first, ["sweep={a: {}}"], store))
    for seeds in ("[0, 1]", "[1, 2]", "[3]"):
        record_run(plan(second, [f"grid={{curate.seed: {seeds}}}"], store))
    variants = open_run("recipe-2@2", store).variants.values()
    assert [(run.folder.name, run.recipe["curate"]["seed"]) for run in variants] == [
        ("recipe-2.seed=1@2", 1),
        ("recipe-2.seed=2@2", 2),
    ]
    prune(store, forget=["recipe-2"], remove=True)
    assert sorted(path.name for path in store.glob("runs/*")) == ["recipe", "recipe.a"]


MODEL_OUTPUT = [f"{kind}/a-0123456789ab" for kind in ("train", "synthesize", "translate", "evaluate")]
CACHES = [f"{kind}/a-0123456789abcdef" for kind in ("scores", "translations", "identifications")]


def test_model_output_is_removed_only_when_named(store, cli):
    for path in MODEL_OUTPUT:
        add_artifact(store, path, "old", "gpu" if path.startswith("evaluate") else "cpu")
    for path in CACHES:
        write_json(store / path / "signature.json", {})
    with pytest.raises(UserError, match="still needed by: old"):
        prune(store, delete=MODEL_OUTPUT[:1], remove=True)
    for path in ("runs/new", "train", "../store/" + CACHES[0]):
        with pytest.raises(UserError, match="Unknown cache or artifact"):
            prune(store, delete=[path], remove=True)
    with hold_lease(store / "runs/new", "run"):
        prune(store, delete=CACHES, remove=True)
    prune(store, forget=["old", "new"], remove=True)
    remaining = [*MODEL_OUTPUT, *CACHES]
    while remaining:
        assert all((store / path).exists() for path in remaining)
        cli("prune", "--store", store, "--delete", path := remaining.pop(), "--yes")
        assert not (store / path).exists()


def test_hard_linked_file_is_counted_for_the_kept_artifact(store):
    kept, unreferenced = add_artifact(store, "mix/b-0123456789ab", "new"), add_artifact(store, "mix/a-0123456789ab")
    (unreferenced / "data").unlink()
    (unreferenced / "data").hardlink_to(kept / "data")
    sizes = dict(prune(store, remove=True).select("path", "bytes").rows())
    assert sizes["mix/b-0123456789ab"] - sizes["mix/a-0123456789ab"] == 1000 == (kept / "data").stat().st_size
