"""`DevicePool`, with real worker processes."""

import gc
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import nbformat
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nbclient import NotebookClient
from worker_engine import Engine

from afrislm import devices, workers
from afrislm.errors import UserError
from afrislm.progress import listen_to_progress
from afrislm.workers import DevicePool, get_worker_environment, split_into_chunks

TWO_CPUS = ["cpu", "cpu"]
PREAMBLE = f"""
import sys
from pathlib import Path
sys.path.append({str(Path(__file__).parent)!r})
from worker_engine import Engine
from afrislm.workers import DevicePool
pool = DevicePool(Engine, ["cpu", "cpu"])
"""


@pytest.fixture(scope="module")
def pool():
    yield (pool := DevicePool(Engine, TWO_CPUS, "ctranslate2"))
    pool.close()


def get_pids(pool):
    return {pid for pid, _, _ in pool.map(Engine.describe_process, range(2))}


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(predicate, timeout=60):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@given(st.lists(st.integers(0, 20), max_size=200), st.integers(1, 8))
def test_chunks_partition_the_inputs_and_keep_groups_whole(labels, chunk_count):
    groups = np.array(labels, dtype=int)
    chunks = split_into_chunks(groups, chunk_count)
    assert sorted(index for chunk in chunks for index in chunk) == list(range(len(labels)))
    assert len(chunks) <= chunk_count and all(map(len, chunks))
    for label in set(labels):
        assert sum(label in groups[chunk] for chunk in chunks) == 1 or labels.count(label) > workers.MINIMUM_GROUP_LIMIT


def test_one_huge_group_still_fills_every_device():
    sizes = [len(chunk) for chunk in split_into_chunks(np.minimum(np.arange(10_000), 2000), 8)]
    assert len(sizes) == 8 and max(sizes) < 1.3 * 10_000 / 8


@given(st.lists(st.integers(0, 9), max_size=30), st.integers(1, 20), st.booleans())
def test_results_keep_their_order_and_progress_never_decreases(pool, numbers, chunk_size, grouped):
    reports, groups = [], np.array(numbers, dtype=int) if grouped else None
    with listen_to_progress(lambda *progress: reports.append(progress)):
        assert pool.map(Engine.compute_squares, numbers, "squaring", groups, chunk_size) == [
            number**2 for number in numbers
        ]
    assert reports == sorted(reports) and reports[-1] == ("squaring", len(numbers), len(numbers))
    assert len({count for _, count, _ in reports}) >= len(numbers)  # within chunks too


def test_one_device_stays_in_process():
    assert get_pids(DevicePool(Engine, ["cpu"])) == {os.getpid()}


def test_each_worker_sees_only_its_own_gpu(monkeypatch, capfd):
    monkeypatch.setattr(devices, "_query_library", lambda library: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-abc,2")
    pool = DevicePool(Engine, library="ctranslate2")
    pids, names, visible = zip(*pool.map(Engine.describe_process, range(3)), strict=True)
    assert names == ("cuda:0",) * 3 and visible == ("5", "GPU-abc", "2") and len(set(pids) - {os.getpid()}) == 3
    assert capfd.readouterr().out == ""
    del pool
    gc.collect()
    assert not any(map(is_running, pids))


def test_workers_divide_the_threads(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "16")
    assert get_worker_environment("cuda:3", 4).items() >= {"CUDA_VISIBLE_DEVICES": "3", "OMP_NUM_THREADS": "4"}.items()
    assert get_worker_environment("cpu", 32).items() >= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}.items()


@pytest.mark.parametrize(
    ("command", "error", "message"),
    [
        ("user error", UserError, r"^Bad input\.$"),
        ("bug", KeyError, r"(?s)missing.*In the worker process.*worker_engine.py"),
        ("unpicklable", RuntimeError, "UnpicklableError: 1 and 2"),
        ("kill", UserError, "worker process for cpu was killed by signal 9. .* host memory"),
        ("exit", UserError, "worker process for cpu exited with code 3"),
    ],
)
def test_a_failure_stops_the_busy_workers_and_the_next_call_restarts_them(pool, command, error, message):
    pids = get_pids(pool)
    with pytest.raises(error, match=message):
        pool.map(Engine.execute_commands, ["sleep", command])
    assert not any(map(is_running, pids))
    assert pool.map(Engine.compute_squares, [2, 3]) == [4, 9]


def test_a_worker_killed_while_idle_is_reported(pool):
    os.kill(pid := min(get_pids(pool)), signal.SIGTERM)
    wait_until(lambda: not is_running(pid))
    with pytest.raises(UserError, match="killed by signal 15"):
        pool.map(Engine.compute_squares, [2, 3])


def test_a_failed_build_names_the_parents_device(monkeypatch):
    monkeypatch.setattr(devices, "_query_library", lambda library: 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    pool = DevicePool(partial(Engine, fail=True), ["cuda:2", "cuda:3"], "ctranslate2")
    with pytest.raises(UserError, match=r"No model fits on cuda:[23]"):
        pool.map(Engine.compute_squares, [2, 3])
    assert not pool.is_loaded


def test_close_stops_the_workers(pool):
    pids = get_pids(pool)
    pool.close()
    assert len(pids) == 2 and not any(map(is_running, pids))


def test_an_unguarded_script_runs_once_and_leaves_no_worker(tmp_path):
    (script := tmp_path / "script.py").write_text(
        f"{PREAMBLE}print(*(row[0] for row in pool.map(Engine.describe_process, [1, 2])))"
    )
    pids = list(map(int, subprocess.check_output([sys.executable, script], timeout=60).split()))
    assert len(set(pids)) == len(pids) == 2 and not any(map(is_running, pids))


def test_a_notebook_kernel_can_use_workers():
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(f"{PREAMBLE}pool.map(Engine.compute_squares, [2, 3])")]
    )
    NotebookClient(notebook, timeout=60).execute()
    assert notebook.cells[0].outputs[-1].data["text/plain"] == "[4, 9]"


@pytest.mark.parametrize("interrupt", [True, False], ids=["ctrl-c", "sigkill"])
def test_busy_workers_do_not_outlive_their_parent(tmp_path, interrupt):
    restore_handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [
        sys.executable,
        "-c",
        f"{restore_handler}{PREAMBLE}pool.map(Engine.execute_commands, [Path(sys.argv[1])] * 2)",
    ]
    with subprocess.Popen([*command, tmp_path], start_new_session=True, stderr=subprocess.PIPE, text=True) as parent:
        try:
            wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
        finally:
            if interrupt:
                os.killpg(parent.pid, signal.SIGINT)
            else:
                parent.kill()
        wait_until(lambda: not any(is_running(int(file.name)) for file in tmp_path.iterdir()), timeout=10)
        assert parent.stderr.read().count("KeyboardInterrupt") == interrupt  # the parent's, and no worker's
