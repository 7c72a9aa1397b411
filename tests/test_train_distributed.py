"""Real DeepSpeed ZeRO-2 on two CPU ranks equals one rank. The rendezvous is on the loopback interface."""

import os
import signal
import subprocess
import sys
import time

import polars as pl
import psutil
import pytest
import torch
from polars.testing import assert_frame_equal
from safetensors.torch import load_file
from tiny import sample_pairs, save_tiny_llama, save_tiny_qwen

from afrislm.errors import UserError
from afrislm.mix.mix_stages import EXAMPLE_SCHEMA
from afrislm.progress import listen_to_progress
from afrislm.train.settings import Training
from afrislm.train.sft import fine_tune
from afrislm.train.worker import find_latest_checkpoint

pytestmark = pytest.mark.integration
DEV = sample_pairs("dev")[:5]


def make_mixed_examples():
    """Pairs and conversations. The conversations go to the first rank and most pairs to the second."""
    pairs = sample_pairs("human")[:24].to_dicts()
    roles = ["user", "assistant"] * 2
    chats = [
        {"id": pair["id"], "messages": [{"role": role, "content": pair["tgt"]} for role in roles]} for pair in pairs
    ]
    return pl.LazyFrame([*pairs, *chats[:12]], EXAMPLE_SCHEMA)


def make_settings(model, **changes):
    # With this clipping the gradients are near Adam's epsilon, so the update depends on their size too.
    defaults = {
        "learning_rate": 1e-3,
        "batch_sequences": 2,
        "max_length": 400,
        "micro_tokens": 128,
        "max_grad_norm": 1e-5,
    }
    return Training(**{"model": str(model), "precision": "float32", **defaults, **changes})


def assert_close(actual, expected, losses=1e-4, weights=2e-5):
    columns = ["step", "tokens", "loss", "dev_loss", "rate", "grad_norm"]
    assert_frame_equal(actual.curve.select(columns), expected.curve.select(columns), rel_tol=losses)
    torch.testing.assert_close(
        *(load_file(run.model / "model.safetensors") for run in (actual, expected)), rtol=0, atol=weights
    )


def interrupt_training(settings, output_directory, step):
    def raise_at_step(description, completed, total):
        if "tokens/s" in description and completed == step:
            raise KeyboardInterrupt

    with listen_to_progress(raise_at_step), pytest.raises(KeyboardInterrupt):
        fine_tune(make_mixed_examples(), DEV, settings, output_directory)


def test_two_ranks_with_different_prefixes_equal_one_rank(tmp_path):
    model, descriptions = save_tiny_qwen(tmp_path / "start"), []
    with listen_to_progress(lambda description, completed, total: descriptions.append(description)):
        two_ranks = fine_tune(
            make_mixed_examples(), DEV, make_settings(model, ranks=2, gradient_checkpointing="always"), tmp_path / "two"
        )
    assert (two_ranks.metadata["ranks"], two_ranks.metadata["path"]) == (2, "shared")
    assert any("tokens/s" in description for description in descriptions)
    assert_close(two_ranks, fine_tune(make_mixed_examples(), DEV, make_settings(model, path="trl"), tmp_path / "one"))


def test_two_nodes_on_stock_trl_resume_from_one_rank(tmp_path, monkeypatch):
    # A step of one short sequence often leaves a rank with no example at all.
    settings = make_settings(
        save_tiny_llama(tmp_path / "start"), path="trl", batch_sequences=1, max_length=200, checkpoint_minutes=0
    )
    uninterrupted = fine_tune(make_mixed_examples(), DEV, settings, tmp_path / "uninterrupted")
    interrupt_training(settings, tmp_path / "out", 3)
    srun = tmp_path / "srun"
    srun.write_text('#!/bin/sh\necho "$@" > "$0.called"\nwhile [ "${1#--}" != "$1" ]; do shift; done\nexec "$@"\n')
    srun.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    two_ranks = fine_tune(make_mixed_examples(), DEV, settings, tmp_path / "out")
    assert two_ranks.metadata["ranks"] == 2
    assert "--relative=1" in (tmp_path / "srun.called").read_text()
    assert_close(two_ranks, uninterrupted)


def test_lora_resumes_under_zero_2(tmp_path):
    settings = make_settings(save_tiny_qwen(tmp_path / "start"), lora=2, checkpoint_minutes=0)
    uninterrupted = fine_tune(make_mixed_examples(), DEV, settings, tmp_path / "uninterrupted")
    interrupt_training(settings, tmp_path / "out", 2)
    saved_row = find_latest_checkpoint(next(tmp_path.glob("out/unfinished/*/checkpoints")))["history"][-1]
    two_ranks = fine_tune(make_mixed_examples(), DEV, settings.model_copy(update={"ranks": 2}), tmp_path / "out")
    assert (two_ranks.metadata["ranks"], two_ranks.curve["tokens_per_second"][2]) == (2, saved_row["tokens_per_second"])
    assert_close(two_ranks, uninterrupted)


def test_a_killed_bfloat16_run_terminates_its_ranks_and_resumes_exactly(tmp_path):
    code = """
import pathlib, sys, polars as pl
from afrislm.train.settings import Training
from afrislm.train.sft import fine_tune
out = pathlib.Path(sys.argv[2])
fine_tune(pl.scan_parquet(out / "mix"), pl.read_parquet(out / "dev"), Training.model_validate_json(sys.argv[1]), out)
"""
    changes = {"precision": "bfloat16", "learning_rate": 1.25e-5, "max_grad_norm": 1.0, "epochs": 4}
    settings, output_directory = make_settings(save_tiny_qwen(tmp_path / "start"), ranks=2, **changes), tmp_path / "out"
    output_directory.mkdir()
    make_mixed_examples().sink_parquet(output_directory / "mix")
    DEV.write_parquet(output_directory / "dev")
    settings_json = settings.model_copy(update={"checkpoint_minutes": 0}).model_dump_json()
    with subprocess.Popen([sys.executable, "-c", code, settings_json, output_directory]) as launcher:
        while launcher.poll() is None and not list(output_directory.glob("unfinished/*/checkpoints/*/state.json")):
            time.sleep(0.02)
        children = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(signal.SIGKILL)
    while any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children):
        time.sleep(0.1)
    assert not list(output_directory.glob("unfinished/*/model"))
    saved_row = find_latest_checkpoint(next(output_directory.glob("unfinished/*/checkpoints")))["history"][-1]
    resumed, uninterrupted = (
        fine_tune(make_mixed_examples(), DEV, settings, directory)
        for directory in (output_directory, tmp_path / "uninterrupted")
    )
    # A repeated step would have another throughput.
    assert resumed.curve["tokens_per_second"][saved_row["step"]] == saved_row["tokens_per_second"]
    assert_close(resumed, uninterrupted, losses=0, weights=0)
    single_rank = fine_tune(make_mixed_examples(), DEV, settings.model_copy(update={"ranks": 1}), tmp_path / "one")
    assert resumed.curve["loss"][1:].to_list() == pytest.approx(single_rank.curve["loss"][1:].to_list(), rel=0.01)
    assert (resumed.metadata["weights"], single_rank.metadata["weights"]) == ("bfloat16", "float32")
    name = "model.layers.0.linear_attn.norm.weight"  # it starts at 1, where bfloat16 would lose every step
    updates = [load_file(run.model / "model.safetensors")[name] - 1 for run in (resumed, single_rank)]
    assert (updates[0] - updates[1]).norm() < 0.5 * updates[1].norm()


def test_a_nan_loss_stops_every_rank(tmp_path):
    settings = make_settings(
        save_tiny_llama(tmp_path / "start"), ranks=2, lora=2, learning_rate=1e30, max_grad_norm=1.0
    )
    with pytest.raises(UserError, match=r"Training stopped at step \d"):
        fine_tune(make_mixed_examples(), DEV, settings, tmp_path / "out")
    assert not (tmp_path / "out/model").exists()
