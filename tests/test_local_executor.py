"""The local executor: leases, kernel reuse, status and interruption."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from faults import enable_fault_injection, record_and_build, write_curation_recipe
from polars.testing import assert_frame_equal
from slurm import wait_until

from afrislm.errors import UserError
from afrislm.runs import execute, notebook, tasks
from afrislm.runs.plan import plan
from afrislm.runs.record import open_run
from afrislm.runs.status import cancel, status
from afrislm.runs.tasks import Kernel, NotebookTask
from afrislm.store.files import LEASE_TIMEOUT_SECONDS, acquire_lease, expire_dead_leases, hold_lease, list_active_leases
from afrislm.store.stage import Stage, build_stage, find_missing_dependencies

AFRISLM = Path(sys.executable).with_name("afrislm")
PAIRS_QUERY = "FROM pairs ORDER BY ALL"


def test_concurrent_builders_process_each_partition_once(tmp_path):
    processed = []

    @dataclass(frozen=True, eq=False, kw_only=True)
    class SlowStage(Stage):
        kind = "slow"

        def count_partitions(self):
            return 2

        def process_partition(self, partition_index, output):
            processed.append(partition_index)
            time.sleep(0.05)

        def merge_partitions(self, output):
            processed.append("final")
            time.sleep(0.05)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: build_stage(SlowStage(store=tmp_path, name="x")).is_built, range(3)))
    assert processed == [0, 1, "final"]


def test_remote_lease_expires_and_its_duration_is_counted(tmp_path):
    (tmp_path / ".working").mkdir()
    now = int(time.time())
    (lease := tmp_path / f".working/00000.{now - 1000}.abcd1234.1.node7.example").touch()
    assert list_active_leases(tmp_path) == [lease] and not list_active_leases(tmp_path, "00001")
    os.utime(lease, (now - LEASE_TIMEOUT_SECONDS, now - LEASE_TIMEOUT_SECONDS))
    with acquire_lease(tmp_path, "00000") as elapsed_seconds:
        assert elapsed_seconds == 1000 - LEASE_TIMEOUT_SECONDS
    assert not lease.exists()


def test_lease_of_a_zombie_process_is_inactive(tmp_path):
    code = "import os, pathlib, sys; from afrislm.store.files import hold_lease\n"
    code += "with hold_lease(pathlib.Path(sys.argv[1]), 'task'): os.kill(os.getpid(), 9)"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path]) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert list(tmp_path.glob(".working/*")) and not list_active_leases(tmp_path)


def test_lease_is_not_kept_active_by_a_reused_pid(tmp_path):
    (tmp_path / ".working").mkdir()
    renewal_time = int(time.time()) - 30
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        (lease := tmp_path / f".working/00000.{renewal_time - 7}.abcd1234.{process.pid}.{socket.gethostname()}").touch()
        assert list_active_leases(tmp_path)
        os.utime(lease, (renewal_time, renewal_time))
        assert not list_active_leases(tmp_path)


def test_expired_lease_does_not_block_another_machine(tmp_path, monkeypatch):
    with subprocess.Popen(["true"]) as process, hold_lease(tmp_path, "00001") as active_lease:
        process.wait()
        (tmp_path / f".working/00000.{int(time.time()) - 50}.abcd1234.{process.pid}.{socket.gethostname()}").touch()
        expire_dead_leases(tmp_path)
        monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
        assert list_active_leases(tmp_path) == [active_lease]
        with acquire_lease(tmp_path, "00000") as elapsed_seconds:
            assert elapsed_seconds > 48


@pytest.mark.parametrize("change", ["directory", "variable", "devices", "gpu", "dtype", "threads"])
def test_kernel_with_changed_process_state_is_not_reused(tmp_path, monkeypatch, change):
    cuda = SimpleNamespace(is_initialized=lambda: False)
    torch = SimpleNamespace(cuda=cuda, float32=32, get_default_dtype=lambda: 32, get_num_threads=lambda: 3)
    torch.is_grad_enabled = lambda: True
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=1 << 28))
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(tasks, "_INITIAL_STATE", (Path.cwd(), dict(os.environ)))
    assert tasks.is_kernel_reusable()
    {
        "directory": lambda: monkeypatch.chdir(tmp_path),
        "variable": lambda: monkeypatch.setenv("PATH", ""),
        "devices": lambda: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ""),
        "gpu": lambda: setattr(cuda, "is_initialized", lambda: True),
        "dtype": lambda: setattr(torch, "get_default_dtype", lambda: 16),
        "threads": lambda: setattr(torch, "get_num_threads", lambda: 1),
    }[change]()
    assert not tasks.is_kernel_reusable()


def test_reset_of_a_killed_kernel_returns_false(tmp_path):
    parameters = {"recipe": str(write_curation_recipe(tmp_path)), "store": str(tmp_path / "store"), "name": "pool"}
    with closing(Kernel()) as kernel, ThreadPoolExecutor(1) as pool:
        NotebookTask("read", parameters, tmp_path / "read.ipynb").run(kernel)
        kernel.kill()
        assert pool.submit(kernel.reset).result(timeout=30) is False


def test_sigint_ends_a_command_that_waits_for_input():
    code = "import os; from afrislm.cli.main import app, main\n"
    code += "@app.command()\ndef wait(): import afrislm.runs.record; print(flush=True); os.read(0, 1)\nmain(['wait'])"
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        process.stdout.readline()
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        assert process.wait(30)


def test_a_task_never_builds_a_missing_input(tmp_path):
    recipe_plan = record_and_build(path := write_curation_recipe(tmp_path), tmp_path / "store", last_kind="dedup")
    recipe_plan.get_stage("read").artifact.list_files("rows")[0].write_bytes(b"truncated")
    read, curate = recipe_plan.get_stage("read"), recipe_plan.get_stage("curate")
    assert read.artifact.path in find_missing_dependencies(recipe_plan.stages)[curate.artifact.path]
    common = dict.fromkeys(notebook.PARAMETERS) | {"recipe": path, "overrides": [], "store": tmp_path / "store"}
    for parameters in ({"fingerprint": curate.fingerprint, "tasks": 1}, {"tasks": 2}):
        with pytest.raises(UserError, match="input `read pool` is missing or damaged"):
            notebook.open_stage("curate", common | parameters)
    assert status(store=tmp_path / "store").stages.filter(stage="read pool")["state"].item() == "damaged"


def test_large_plan_logs_built_stages_on_one_line(tmp_path, capsys):
    kind = type("Kind", (Stage,), {"kind": "select", "code_files": [], "get_parameters": lambda self: {"id": id(self)}})
    stages = [kind(store=tmp_path, name="pool") for _ in range(300)]
    log = execute._StageLog(stages, {stages[7].artifact.path})
    log.log_stage(stages[7].artifact.path, "built in 1 s")
    assert [line.split() for line in capsys.readouterr().err.splitlines()] == [
        ["[299/300]", "299", "stages", "already", "built"],
        ["[300/300]", "select", f"pool-{stages[7].fingerprint[:6]}", "built", "in", "1", "s"],
    ]


def test_reused_kernel_has_an_empty_namespace(tmp_path, monkeypatch):
    cells = [nbformat.v4.new_code_cell("import os; print(os.getpid(), 'stale' in globals(), len(In)); stale = 1")]
    cells[0].metadata.tags = ["finalize"]
    kernelspec = {"name": "python3", "language": "python", "display_name": "python3"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernelspec}), tmp_path / "a.ipynb")
    monkeypatch.setattr("afrislm.runs.tasks.STAGE_NOTEBOOKS", tmp_path)
    kernel, output = Kernel(), []
    for _ in range(2):
        NotebookTask("a", {}, tmp_path / "out.ipynb").run(kernel)
        output.append(nbformat.read(tmp_path / "out.ipynb", 4).cells[0].outputs[0].text.split())
        assert kernel.reset()
    kernel.close()
    assert output[0] == output[1] and output[0][1] == "False"
    with pytest.raises(ProcessLookupError):
        os.kill(int(output[0][0]), 0)


def test_full_disk_raises_one_error_and_keeps_finished_partitions(tmp_path, monkeypatch, cli):
    path, store = write_curation_recipe(tmp_path), tmp_path / "store"
    record_and_build(path, tmp_path / "reference")
    record_and_build(path, store, last_kind="dedup")
    (enable_fault_injection(tmp_path, monkeypatch) / "curate-2").write_text("full")
    with pytest.raises(SystemExit, match=r"`curate pool` failed. The disk is full.*afrislm prune"):
        cli("run", path, "--store", store)
    output = cli("status", "--store", store)
    assert "2/3" in output and "The disk is full" in output and "Run tiny: failed" in output
    assert not list(store.rglob("*.tmp"))
    record_and_build(path, store)
    assert_frame_equal(open_run(store=store).sql(PAIRS_QUERY), open_run(store=tmp_path / "reference").sql(PAIRS_QUERY))


@pytest.mark.integration
@pytest.mark.parametrize("stop_method", [signal.SIGINT, signal.SIGTERM, "cancelled"])
def test_local_run_stops_on_a_signal_or_cancel(tmp_path, monkeypatch, stop_method):
    curate = record_and_build(
        path := write_curation_recipe(tmp_path), store := tmp_path / "store", last_kind="dedup"
    ).get_stage("curate")
    (trigger := enable_fault_injection(tmp_path, monkeypatch) / "curate-1").write_text("hang")
    command = [AFRISLM, "run", path, "--store", store]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        wait_until(lambda: not trigger.exists() or process.poll(), "the write")
        run_status = status(store=store)
        if stop_method == "cancelled":
            cancel(store=store)
        else:
            os.killpg(process.pid, stop_method)
        stderr = process.communicate(timeout=120)[1]
    assert run_status.state == "in progress" and run_status.stages["state"].to_list()[-2:] == ["running", "waiting"]
    expected_message = stop_method if stop_method == "cancelled" else "Interrupted"
    assert process.returncode and expected_message in stderr.splitlines()[-1] and "Traceback" not in stderr
    assert status(store=store).state == "stopped" and not list_active_leases(curate.artifact.path)
    assert build_stage(plan(path, (), store).get_stage("curate")).is_built
