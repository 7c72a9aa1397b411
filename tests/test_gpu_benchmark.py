"""The GPU benchmark's scripts, on tiny models."""

import json
import subprocess
import sys

import pytest
from transformers import Qwen3_5TextConfig

from afrislm.assets import ROOT
from afrislm.translate import decode
from benchmarks.gpu.generate import run_engine, run_peer
from benchmarks.gpu.train import TINY
from benchmarks.train_steps import create_random_model


@pytest.mark.integration
def test_every_engine_is_measured_even_if_one_part_fails(monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--no-such-option")  # so that the part `tests` fails
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny"]
    process = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    *parts, summary = map(json.loads, process.stdout.splitlines())
    assert (process.returncode, list(summary["errors"])) == (1, ["tests"])
    assert {name.partition("-")[0] for name in summary["ratios"]} == {
        "comet",
        "metricx",
        "generate",
        "train",
        "synthesize",
    }
    assert min(summary["ratios"].values()) > 0 and len(summary["utilisation"]) == 6
    estimators = next(part["score"] for part in parts if "score" in part)["estimators"]
    assert all(estimator["mean_difference"] < 0.2 for estimator in estimators.values())


def test_generation_benchmark_runs_with_the_gpu_decoder(monkeypatch):
    monkeypatch.setitem(decode.STEP_COST_TOKENS, "cpu", decode.STEP_COST_TOKENS["cuda"])
    model = create_random_model(Qwen3_5TextConfig(**TINY)).eval()
    prompts = [list(range(1, length)) for length in (5, 9, 30)]
    assert run_engine(model, prompts, 3) == run_peer(model, prompts, 3, batch_size=1)
