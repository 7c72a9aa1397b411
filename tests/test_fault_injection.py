"""A fault is injected into a seeded write of every kind of stage, or a file is corrupted. Reruns give the same rows."""

import errno
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from recipes import make_plugin_spec
from tiny import save_tiny_llama

from afrislm.assets import SAMPLE, STAGE_NOTEBOOKS
from afrislm.errors import UserError
from afrislm.runs.execute import preview
from afrislm.runs.plan import plan
from afrislm.store.artifact import Artifact
from afrislm.store.stage import build_stage, finalize_stage, run_stage_task

FAULTS = {
    "kill": SystemExit(137),
    "ctrl-c": KeyboardInterrupt(),
    "full": OSError(errno.ENOSPC, "No space left on device"),
}
MODEL_KINDS = {"tokenize", "train", "translate", "evaluate", "report"}
DATA_KINDS = {"read", "audit", "clean", "dedup", "sketch", "link", "confirm", "curate", "synthesize", "chats"}
DATA_KINDS |= {"calibrate", "negatives", "score", "sieve", "route", "measure", "select", "mix"}


def write_recipe(directory):
    def make_source(name, role, **options):
        return {"name": f"{role}/{name}", "role": role, "files": str(shutil.copy(SAMPLE / name, directory)), **options}

    languages = {"src": "eng", "tgt": ["hau", "yor"]}
    sources = [
        make_source("pool.eng-hau.tsv", "pool", src="eng", tgt="hau"),
        make_source("pool.yor-eng.jsonl", "pool", src="yor", tgt="eng"),
        make_source("human.tsv", "human", **languages),
        make_source("dev.tsv", "dev", limit=4, **languages),
        make_source("test.tsv", "benchmark", **languages),
    ]
    teacher = {"teacher": make_plugin_spec("Parrot"), "languages": ["hau", "yor"], "limit": 12, "shard_rows": 12}
    teacher["adaptive"] = {"probes": 1, "sample": 4}
    train = {"model": str(save_tiny_llama(directory / "tiny")), "precision": "float32", "batch_sequences": 1}
    recipe = {
        "sources": sources,
        "score": {
            "estimators": [make_plugin_spec("Noisy", name="a"), make_plugin_spec("Noisy", name="b", error=True, cost=4)]
        },
        "select": {"threshold": "auto", "tokens": 6000},
        "mixes": {
            "synthetic": {"sources": [make_source("mono.eng.txt", "pool", src="eng")], "synthesize": teacher}
            | {"curate": {"near": None}, "select": {"threshold": -2}},
            "conversations": {"sources": [make_source("chats.jsonl", "pool", chat=True)]},
        },
        "train": train | {"max_length": 512, "max_tokens": 1500, "max_dev_tokens": 600},
        "evaluate": {"sample": 2, "max_new_tokens": 4},
    }
    (path := directory / "faults.yaml").write_text(json.dumps(recipe), encoding="utf-8")
    return path


class StoreCopy:
    """A copy of a reference store that was built without faults."""

    def __init__(self, recipe, reference_store, store, kinds):
        self.recipe, self.reference_store, self.store = recipe, reference_store, store
        for stage in plan(recipe, (), reference_store).stages:
            if stage.kind in kinds:
                build_stage(stage)
        shutil.copytree(reference_store, store)
        self.stages = [stage for stage in self.plan_stages() if stage.kind in kinds]

    def plan_stages(self):
        return plan(self.recipe, (), self.store).stages

    def sample_one_stage_per_kind(self, rng):
        return list({stage.kind: stage for stage in rng.sample(self.stages, len(self.stages))}.values())

    def replan_stage(self, stage):
        """The same stage, without cached state."""
        return next(other for other in self.plan_stages() if other.artifact.path == stage.artifact.path)

    def assert_matches_reference(self, stage):
        actual, expected = (
            Artifact(stage.artifact.path),
            Artifact(self.reference_store / stage.artifact.path.relative_to(self.store)),
        )
        assert actual.is_built and actual.manifest["files"].keys() == expected.manifest["files"].keys(), stage
        assert_frame_equal(actual.get_counts(), expected.get_counts())
        for table in expected.tables:
            rows = (side.read_table(table).select(pl.exclude("tokens_per_second")) for side in (actual, expected))
            assert_frame_equal(*rows, check_row_order=stage.kind not in ("audit", "link"), check_exact=True)
        for name in (name for name in expected.manifest["files"] if name.endswith(".safetensors")):
            assert (actual.path / name).read_bytes() == (expected.path / name).read_bytes()


@pytest.fixture(scope="module")
def make_store_copy(tmp_path_factory):
    recipe = write_recipe(directory := tmp_path_factory.mktemp("faults"))
    return lambda kinds=DATA_KINDS: StoreCopy(
        recipe, directory / "reference", tmp_path_factory.mktemp("trial") / "store", kinds
    )


@pytest.fixture(scope="module")
def dead_pid():
    with subprocess.Popen(["true"]) as process:
        return process.pid


def delete_artifact(stage):
    shutil.rmtree(stage.artifact.path)
    if stage.kind in ("calibrate", "negatives", "score", "sieve"):
        shutil.rmtree(stage.store / "scores", ignore_errors=True)


def build_and_count_renames(stage, before_rename=lambda number, source: None):
    """Build `stage`, and count its renames into the store. `before_rename` is called before each."""
    count = 0

    def wrap_rename(original):
        def counted_rename(source, target):
            nonlocal count
            if Path(target).is_relative_to(stage.store):
                count += 1
                before_rename(count, source)
            return original(source, target)

        return counted_rename

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename"):
            patch.setattr(Path, name, wrap_rename(getattr(Path, name)))
        build_stage(stage)
    return count


def inject_fault(stage, fault, index, dead_pid):
    """A killed process does no cleanup, so for `kill` the directory is restored to its state at the fault."""
    snapshot = stage.store.with_name("snapshot")

    def before_rename(number, source):
        if number == index:
            if source.is_file():
                os.truncate(source, source.stat().st_size // 2)
            shutil.copytree(stage.artifact.path, snapshot)
            raise FAULTS[fault]

    with pytest.raises((type(FAULTS[fault]), UserError)):
        build_and_count_renames(stage, before_rename)
    if fault == "kill":
        shutil.rmtree(stage.artifact.path)
        snapshot.rename(stage.artifact.path)
        for lease in list(stage.artifact.path.glob(".working/*")):
            lease.rename(lease.with_name(lease.name.replace(f".{os.getpid()}.", f".{dead_pid}.")))
    else:
        shutil.rmtree(snapshot)
        assert not [*stage.artifact.path.rglob(".*.tmp"), *stage.artifact.path.glob(".working/*")]


def get_completion_times(store):
    return {file: file.stat().st_mtime_ns for file in store.glob("*/*/receipts/*.json")}


def check_fault_recovery(store_copy, seed, fault_count, dead_pid):
    rng = random.Random(seed)
    for stage in store_copy.sample_one_stage_per_kind(rng):
        delete_artifact(stage)
        write_count = build_and_count_renames(store_copy.replan_stage(stage))
        for fault in rng.sample(list(FAULTS), fault_count):
            delete_artifact(stage)
            inject_fault(store_copy.replan_stage(stage), fault, rng.randint(1, write_count), dead_pid)
            finished = get_completion_times(store_copy.store)
            assert not stage.artifact.is_built
            build_stage(store_copy.replan_stage(stage))
            assert finished.items() <= get_completion_times(store_copy.store).items(), (
                f"{stage} repeated a finished partition"
            )
            store_copy.assert_matches_reference(stage)


def corrupt_file(file, corruption, rng):
    data = bytearray(file.read_bytes())
    if corruption == "truncate":
        del data[rng.randrange(len(data) - 1) :]
    elif file.suffix == ".json":  # another digit, so that it still parses
        index = rng.choice([i for i in range(1, len(data)) if data[i - 1 : i + 1].isdigit()] or [0])
        data[index] ^= 1
    else:
        data[rng.randrange(len(data))] ^= 0x10
    file.write_bytes(data)


def check_corruption_recovery(store_copy, seed, case_count):
    rng = random.Random(seed)
    cases = [
        (target, corruption)
        for target in ("shard", "completion_record", "manifest")
        for corruption in ("truncate", "flip_bit")
    ]
    for stage in store_copy.sample_one_stage_per_kind(rng):
        for target, corruption in rng.sample(cases, case_count):
            names = sorted(Artifact(stage.artifact.path).manifest["files"])
            shards = [name for name in names if name.endswith(".safetensors")] or names
            if (
                target == "completion_record" or not shards
            ):  # completion records are read only while there is no manifest
                corrupt_file(rng.choice(sorted(stage.artifact.path.glob("receipts/*.json"))), corruption, rng)
                (stage.artifact.path / "manifest.json").unlink()
            else:
                corrupt_file(
                    stage.artifact.path / (rng.choice(shards) if target == "shard" else "manifest.json"),
                    corruption,
                    rng,
                )
            before = get_completion_times(store_copy.store)
            assert not stage.artifact.is_built, (stage, target, corruption)
            build_stage(stage)
            assert len(before.items() - get_completion_times(store_copy.store).items()) <= 1
            store_copy.assert_matches_reference(stage)


def test_recipe_covers_every_stage_kind(make_store_copy):
    standalone_notebooks = {"agreement", "figures"}  # which belong to no recipe
    notebooks = {file.stem for file in STAGE_NOTEBOOKS.glob("*.ipynb")} - standalone_notebooks
    assert {stage.kind for stage in make_store_copy().plan_stages()} == DATA_KINDS | MODEL_KINDS == notebooks


def test_every_stage_kind_is_estimated_from_a_built_store(make_store_copy):
    store_copy = make_store_copy()
    estimates = preview(store_copy.recipe, ["curate.seed=1"], store_copy.store)
    assert {basis.split()[0] for basis in estimates["basis"]} == {"built", "measured", "assumed"}
    rows = dict(estimates.select("stage", "rows").rows())
    assert rows["chats conversations"] == rows["read conversations"] < rows["read held-out"]
    assert (
        estimates.filter(stage="clean synthetic.texts")["basis"].item()
        == f"measured on {rows['read synthetic.texts']} rows"
    )


def test_data_stage_recovers_from_a_failed_write(make_store_copy, dead_pid):
    check_fault_recovery(make_store_copy(), 0, 1, dead_pid)


def test_corrupt_data_stage_is_rebuilt(make_store_copy):
    check_corruption_recovery(make_store_copy(), 0, 2)


def test_two_tasks_produce_the_same_rows_as_one(make_store_copy):
    shutil.rmtree((store_copy := make_store_copy()).store)
    for stage, other in zip(
        store_copy.stages,
        (candidate for candidate in store_copy.plan_stages() if candidate.kind in DATA_KINDS),
        strict=True,
    ):
        run_stage_task(other, 1, 2, thread_count=2)
        run_stage_task(stage, 0, 2, thread_count=2)
        finalize_stage(stage)
        store_copy.assert_matches_reference(stage)


def test_copied_store_is_valid_and_is_hashed_only_once(make_store_copy, monkeypatch):
    store_copy = make_store_copy()
    for file in store_copy.store.rglob("*.parquet"):
        file.touch()
    assert all(stage.artifact.is_built for stage in store_copy.stages)
    monkeypatch.setattr("afrislm.store.artifact._compute_checksum", lambda path: pytest.fail(f"{path} was read again"))
    assert all(stage.artifact.is_built for stage in store_copy.stages)


def test_an_edited_input_is_never_stored_under_the_old_fingerprint(make_store_copy):
    store_copy = make_store_copy()
    file, read = (
        store_copy.recipe.with_name("pool.eng-hau.tsv"),
        next(candidate for candidate in store_copy.stages if str(candidate) == "read pool"),
    )
    text, times = file.read_bytes(), file.stat()
    try:
        file.write_bytes(text.replace(b" the ", b" teh "))  # the same size
        os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
        edited = plan(store_copy.recipe, (), store_copy.store)
        assert {stage.name for stage in edited.stages if stage.kind in DATA_KINDS and not stage.artifact.is_built} == {
            "pool"
        }
        assert all(stage.artifact.is_built for stage in store_copy.stages)
        with pytest.raises(UserError, match="changed after the run was planned"):
            edited.get_stage("read", "pool", read.fingerprint)
        delete_artifact(read)
        with pytest.raises(UserError, match="changed while it was in use"):
            build_stage(read)
    finally:
        file.write_bytes(text)
    build_stage(read)
    store_copy.assert_matches_reference(read)


@pytest.mark.integration
@pytest.mark.parametrize("kinds", [DATA_KINDS, MODEL_KINDS], ids=["data", "models"])
def test_every_stage_recovers_from_every_fault(make_store_copy, dead_pid, kinds):
    check_fault_recovery(store_copy := make_store_copy(kinds), 1, 3, dead_pid)
    check_corruption_recovery(store_copy, 1, 6)
