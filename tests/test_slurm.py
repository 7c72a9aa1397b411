"""The Slurm executor, on a real cluster of two one-core nodes."""

import os
import re
import subprocess

import pytest
import slurm
from faults import enable_fault_injection, record_and_build, write_curation_recipe
from polars.testing import assert_frame_equal
from slurm import hold_jobs, list_queue, read_stdout, wait_for_empty_queue, wait_until
from tiny import save_tiny_llama

from afrislm.assets import ROOT
from afrislm.errors import UserError
from afrislm.runs.execute import run
from afrislm.runs.plan import plan
from afrislm.runs.record import open_run
from afrislm.runs.settings import load_settings, override_environment
from afrislm.runs.slurm import make_sbatch_options
from afrislm.runs.status import cancel, status
from afrislm.runs.upkeep import prune
from afrislm.store.files import write_json
from afrislm.store.stage import build_stage
from afrislm.translate.ct2 import CTranslate2

SETTINGS_TEMPLATE = """[afrislm]
executor = slurm
[slurm]
cpus = 1
memory = 4G
tasks = 1
task_minutes = 0
{slurm}
[slurm.clean]
tasks = 8
{sections}
"""


@pytest.fixture(scope="module")
def slurm_daemons():
    with slurm.start_cluster():
        yield


@pytest.fixture
def cluster(slurm_daemons):
    yield
    slurm.cancel_all_jobs()


@pytest.fixture
def write_settings(tmp_path, monkeypatch):
    def write(slurm="", sections=""):
        (tmp_path / "settings.ini").write_text(SETTINGS_TEMPLATE.format(slurm=slurm, sections=sections))

    write()
    monkeypatch.setenv("AFRISLM_PLAN_DEVICE", "")
    monkeypatch.setenv("AFRISLM_SETTINGS", str(tmp_path / "settings.ini"))
    return write


def get_stage_states(store, name=None):
    return {stage.split()[0]: state for stage, state in status(name, store).stages.select("stage", "state").rows()}


def assert_same_rows(first, second):
    for view in ("pairs", "rejected"):
        assert_frame_equal(first.sql(f"FROM {view} ORDER BY ALL"), second.sql(f"FROM {view} ORDER BY ALL"))


def test_resource_sections_override_in_order_site_class_kind(write_settings):
    write_settings(
        "account = nlp  # ours", "[slurm.gpu]\npartition = h100\nnodes = 3\n[slurm.score]\ngpus = 2\nhours = 1.5"
    )
    settings = load_settings().slurm
    job_options = [
        make_sbatch_options(settings.get_resources(*arguments), "job", ())
        for arguments in (["cpu"], ["gpu"], ["gpu", "score"])
    ]
    assert [(job["account"], job["partition"], job["nodes"], job["gres"], job["time"]) for job in job_options] == [
        ("nlp", None, 1, None, 720),
        ("nlp", "h100", 1, "gpu:1", 720),
        ("nlp", "h100", 1, "gpu:2", 90),
    ]


def test_packaged_settings_and_their_example_load(tmp_path):
    text = (ROOT / "settings.ini").read_text()
    (tmp_path / "paper.ini").write_text(re.sub(r"(?m)^# (\w+ = )", r"\1", text))
    default, paper = (load_settings(file).slurm for file in (ROOT / "settings.ini", tmp_path / "paper.ini"))
    assert [default.get_resources(resource_class).gpus for resource_class in ("cpu", "gpu", "train")] == [0, 1, 1]
    options = make_sbatch_options(paper.get_resources("train", "train"), "job", ())
    assert (options["nodes"], options["gres"], options["ntasks_per_node"]) == (4, "gpu:h100:8", 1)


@pytest.mark.parametrize(
    ("section", "store", "message"),
    [
        ("[slurm.gpu]\npartition = a\n  touch pwned", "s", "partition"),
        ("[slurm.gpu]\nmemory = 64", "s", "memory"),
        ("[slurm.gpu]\ngpu = 2", "s", "Did you mean 'gpus'"),
        ("[slurm.gpu]\noptions = -N 2", "s", "long options"),
        ("[slurm.scroe]\ngpus = 2", "s", "Did you mean 'slurm.score'"),
        ("", "100%j", "path with '%'"),
        ("", "a\ntouch pwned", r"path with '\\n'"),
    ],
)
def test_invalid_settings_and_paths_are_rejected(tmp_path, write_settings, section, store, message):
    write_settings(sections=section)
    with pytest.raises(UserError, match=message):
        run(write_curation_recipe(tmp_path), store=tmp_path / store)


def test_missing_slurm_commands_raise_user_error(tmp_path, write_settings, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="not on the PATH"):
        run(write_curation_recipe(tmp_path), store=tmp_path / "store")
    assert status(store=tmp_path / "store").state == "stopped"
    write_json(tmp_path / "store/jobs/runs/tiny/submitted.json", {})
    with pytest.raises(UserError, match=r"login node, or.* delete .*jobs"):
        prune(tmp_path / "store", remove=True)


@pytest.mark.parametrize(("value", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_these_tests_are_skipped_without_slurm_unless_it_is_required(monkeypatch, value, outcome):
    monkeypatch.setenv("CI_REQUIRE_TOOLS", value)
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(outcome, match=r"\.ci/slurm"), slurm.start_cluster():
        pass


def test_teacher_precision_follows_the_job_device(tmp_path, write_settings, monkeypatch):
    def get_precision(executor):
        with override_environment(plan(write_curation_recipe(tmp_path), (), tmp_path, executor).environment):
            return CTranslate2().precision

    monkeypatch.setattr("afrislm.translate.seq2seq.count_gpus", lambda library: 0)
    monkeypatch.setattr("afrislm.runs.settings._INHERITED_PLAN_DEVICE", None)
    assert list(map(get_precision, ["local", "slurm", "local"])) == ["int8_float32", "int8_float16", "int8_float32"]
    write_settings(sections="[slurm.gpu]\ngpus = 0")
    assert get_precision("slurm") == "int8_float32"
    os.environ["AFRISLM_PLAN_DEVICE"] = "cuda"  # as in a job, whatever the settings say by then
    monkeypatch.setattr("afrislm.runs.settings._INHERITED_PLAN_DEVICE", "cuda")
    assert get_precision("slurm") == get_precision("local") == "int8_float16"


@pytest.mark.integration
def test_run_resubmits_an_array_that_was_cancelled(cluster, write_settings, tmp_path):
    path, store = write_curation_recipe(tmp_path), tmp_path / "store"
    build_stage(record_and_build(path, store, last_kind="audit").get_stage("read"))
    with hold_jobs():
        run(path, store=store)
        jobs = dict(line.split() for line in list_queue("%F %j"))
        (array,) = (job for job, name in jobs.items() if ".tasks." in name)
        read_stdout("scancel", *jobs.keys() - {array})
        run(path, store=store)
        read_stdout("scancel", array)
    wait_until(lambda: any(".tasks." in name for name in list_queue()) or not list_queue(), "the next round")
    assert get_stage_states(store)["clean"] in ("queued", "running")


@pytest.mark.integration
def test_two_runs_share_a_store_and_recover_from_a_kill_during_a_write(
    cluster, write_settings, tmp_path, monkeypatch, cli
):
    store, (first, second) = (
        tmp_path / 'it\'s a "store"; $(touch pwned) #',
        (write_curation_recipe(tmp_path, name) for name in "ab"),
    )
    monkeypatch.chdir(tmp_path)
    local = run(first, store=tmp_path / "local", executor="local")
    clean = record_and_build(first, store, last_kind="audit").get_stage("clean")
    build_stage(plan(first, (), store).get_stage("read"))
    (enable_fault_injection(tmp_path, monkeypatch) / "clean-2").write_text("kill")
    with hold_jobs():
        assert "afrislm status" in cli("run", first, "--store", store)
        assert sum(".tasks." in name for name in list_queue()) == 2  # of three partitions, by MaxArraySize
    wait_for_empty_queue()
    assert list(get_stage_states(store).values())[-4:] == ["failed", "not started", "not started", "not started"]
    stdout = cli("status", "--store", store)
    assert "2/3" in stdout and "`clean pool` failed. Its kernel was killed" in stdout and "_0_0_log.out" in stdout
    assert len(list(clean.artifact.path.glob("*/.*.tmp"))) == 1
    shard_times = {file: file.stat().st_mtime_ns for file in clean.artifact.path.glob("*/*.parquet")}

    with hold_jobs():
        runs = [run(path, store=store) for path in (first, second, first)]
        assert (
            len(list_queue()) == 3 + 2 + 2 + 2
        )  # the array and its final job, two stages, two reports, two continuations
    wait_for_empty_queue()
    assert shard_times and shard_times == {file: file.stat().st_mtime_ns for file in shard_times}
    for result in runs[:2]:
        assert status(result.folder.name, store).state == "finished" and result.report.exists()
        assert_same_rows(result, local)
    assert len(list(store.glob("runs/a/notebooks/tasks/*.ipynb"))) == 2 and not list(tmp_path.rglob("pwned"))
    assert "Report:" in cli("run", first, "--store", store) and not list_queue()


@pytest.mark.integration
def test_a_job_is_requeued_at_its_time_limit_and_when_pre_empted(cluster, write_settings, tmp_path, monkeypatch):
    write_settings("max_queued = 3")
    path, store = write_curation_recipe(tmp_path), tmp_path / "store"
    record_and_build(path, tmp_path / "alone")
    record_and_build(path, store, last_kind="clean")
    (trigger := enable_fault_injection(tmp_path, monkeypatch) / "curate-1").write_text("hang")
    run(path, store=store)
    assert len(list_queue()) == 3 and get_stage_states(store)["report"] == "waiting"
    wait_until(lambda: not trigger.exists(), "the write")
    running = status(store=store).stages.filter(state="running").row(0, named=True)
    assert (running["stage"], running["done"], running["units"]) == ("curate pool", 1, 3)
    trigger.write_text("hang")
    subprocess.run(["scancel", "--batch", "--signal=USR2", running["jobs"]], check=True)  # as at the time limit
    wait_until(lambda: not trigger.exists(), "the second attempt")
    subprocess.run(["sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true"], check=True)
    wait_for_empty_queue()
    assert "Restarts=2" in read_stdout("scontrol", "show", "job", running["jobs"])
    assert status(store=store).state == "finished"
    assert_same_rows(open_run(store=store), open_run(store=tmp_path / "alone"))


@pytest.mark.integration
def test_cancel_keeps_jobs_that_another_run_needs(cluster, write_settings, tmp_path, monkeypatch):
    store, (first, second) = tmp_path / "store", (write_curation_recipe(tmp_path, name) for name in "ab")
    record_and_build(first, store, last_kind="dedup")
    (trigger := enable_fault_injection(tmp_path, monkeypatch) / "curate-0").write_text("hang")
    run(first, store=store), run(second, store=store)
    wait_until(lambda: not trigger.exists(), "the write")
    with pytest.raises(UserError, match="in progress"):
        prune(store, forget=["a"], remove=True)
    cancelled = cancel("a", store)
    assert (cancelled.jobs, cancelled.shared) == (2, 1) and get_stage_states(store, "b")["curate"] == "running"
    assert cancel("b", store).jobs == 3
    wait_for_empty_queue()
    assert status("b", store).state == "stopped" and get_stage_states(store, "b")["curate"] == "stopped"
    assert {lease.suffix for lease in store.glob("curate/*/.working/*")} == {".ended"}  # so no other node waits


@pytest.mark.integration
def test_queued_jobs_keep_their_inputs_when_their_record_is_replaced(cluster, write_settings, tmp_path):
    recipe_plan = record_and_build(
        path := write_curation_recipe(tmp_path), store := tmp_path / "store", last_kind="dedup"
    )
    with hold_jobs():
        run(path, store=store)
        record_and_build(write_curation_recipe(tmp_path, cap=7), store, last_kind="read")
        prune(store, remove=True, history=True)
        assert recipe_plan.get_stage("dedup").artifact.is_built
        assert cancel(store=store).jobs == 3
        wait_for_empty_queue()
    prune(store, remove=True, history=True)
    assert not recipe_plan.get_stage("dedup").artifact.is_built


@pytest.mark.integration
def test_multi_node_training_has_one_notebook_and_one_rank_per_node(cluster, write_settings, tmp_path, monkeypatch):
    write_settings(sections="[slurm.train]\nnodes = 2\nsetup = export MASTER_ADDR=127.0.0.1")
    overrides = [
        "curate.near=null",
        "curate.lid=none",
        "train.precision=float32",
        "train.batch_sequences=1",
        "train.max_length=1024",
        "train.max_tokens=2000",
    ]
    overrides.append(f"train.model={save_tiny_llama(tmp_path / 'tiny')}")
    train = plan("sample", overrides, store := tmp_path / "store").get_stage("train")
    for source in train.get_inputs():
        build_stage(source)
    with hold_jobs():
        run("sample", overrides, store)
        (job,) = status(store=store).stages.filter(stage=str(train))["jobs"]
        assert f"{job} 2 gres:gpu:1" in [line.replace("gres/", "gres:") for line in list_queue("%i %D %b")]
    wait_until(lambda: job not in list_queue("%i"), "the training")
    assert train.artifact.is_built, status(store=store).stages.filter(stage=str(train)).row(0)
    assert train.artifact.get_metadata()[0]["ranks"] == 2
    assert len(list(store.glob("runs/sample/notebooks/**/train-*.ipynb"))) == 1


@pytest.mark.integration
def test_rejected_job_reports_the_slurm_error(cluster, write_settings, tmp_path):
    write_settings("partition = nowhere")
    with pytest.raises(UserError, match=r"Slurm rejected .*invalid partition"):
        run(write_curation_recipe(tmp_path), store=tmp_path / "store")
