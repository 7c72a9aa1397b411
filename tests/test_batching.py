"""Batching under a token budget, and recovery from out-of-memory errors."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from afrislm import batching
from afrislm.batching import BatchRunner, batch_by_token_budget, deduplicate_inputs
from afrislm.errors import UserError
from afrislm.progress import listen_to_progress

TIMEOUT_SECONDS = 30


def compute_lengths(_, batch):
    return np.array([len(item) for item in batch])


def run_batches(runner, step, items, **options):
    return runner.map(step, items, np.full(len(items), -1), "work", **options).tolist()


@given(st.lists(st.integers(1, 60)), st.integers(1, 100))
def test_batches_hold_each_row_once_within_the_budget(lengths, budget):
    batches = batch_by_token_budget(lengths, budget)
    assert sorted(row for rows in batches for row in rows) == list(range(len(lengths)))
    assert all(len(rows) == 1 or len(rows) * max(lengths[row] for row in rows) <= budget for rows in batches)
    assert all((len(rows) + 1) * lengths[rows[0]] > budget for rows in batches[:-1])


@given(st.lists(st.tuples(st.text("aọ", max_size=2), st.text("aọ", max_size=2))))
def test_deduplication_is_invertible(inputs):
    ordered, indices = deduplicate_inputs(inputs)
    assert [ordered[index] for index in indices] == inputs
    assert len(ordered) == len(set(inputs))


@given(st.lists(st.integers(1, 30), max_size=60), st.integers(1, 20), st.integers(30, 200))
def test_results_keep_their_order_for_any_window_and_memory_limit(lengths, window, capacity):
    def run_step(model, batch):
        if sum(map(len, batch)) > capacity:
            raise torch.OutOfMemoryError
        return compute_lengths(model, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batching, "TOKENIZATION_WINDOW", window)
        assert run_batches(BatchRunner(str, "cpu"), run_step, ["a" * length for length in lengths]) == lengths


def test_the_next_window_is_tokenised_while_the_model_runs(monkeypatch):
    monkeypatch.setattr(batching, "TOKENIZATION_WINDOW", 1)
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def prepare_items(items):
        if items == ["second"]:
            barrier.wait()
        return items

    def run_step(model, batch):
        if batch == ["first"]:
            barrier.wait()
        return compute_lengths(model, batch)

    assert run_batches(BatchRunner(str, "cpu"), run_step, ["first", "second"], prepare=prepare_items) == [5, 6]


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_a_reduced_budget_persists(error):
    failed_sizes = []

    def run_step(model, batch):
        if len(batch) > 5:
            failed_sizes.append(len(batch))
            raise error
        return compute_lengths(model, batch)

    runner = BatchRunner(str, "cpu")
    for _ in range(2):
        assert run_batches(runner, run_step, ["a" * 100] * 100) == [100] * 100
    assert failed_sizes == [20, 10]


def test_another_error_is_not_retried_and_leaves_the_devices_usable():
    batch_sizes = []

    def run_step(_, batch):
        batch_sizes.append(len(batch))
        raise RuntimeError("shapes differ")

    runner = BatchRunner(str, "cpu")
    with pytest.raises(RuntimeError, match="shapes differ"):
        run_batches(runner, run_step, ["ab", "c"])
    assert batch_sizes == [2]
    assert run_batches(runner, compute_lengths, ["ab", "c"]) == [2, 1]


def test_out_of_memory_during_loading_raises_a_user_error():
    def build_model(_):
        raise torch.OutOfMemoryError

    with pytest.raises(UserError, match="too little free memory for the model"):
        BatchRunner(build_model, "cpu")


@pytest.mark.parametrize("name", ["gpu", "cuda:99"])
def test_an_unknown_device_raises(name):
    with pytest.raises(UserError, match=f"Unknown device '{name}'"):
        BatchRunner(str, name)


def test_progress_is_reported():
    reports = []
    with listen_to_progress(lambda *report: reports.append(report)):
        run_batches(BatchRunner(str, "cpu"), compute_lengths, ["a" * 1000] * 3)
    assert reports == [("work", 2, 3), ("work", 3, 3)]
