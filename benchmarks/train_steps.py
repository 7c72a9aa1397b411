"""Timed optimiser steps of our trainer and of stock TRL, on the same tokens. The training benchmarks share this."""

import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, disable_progress_bars
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback
from trl import SFTConfig, pack_dataset

from afrislm.train.packing import Example
from afrislm.train.settings import Training
from afrislm.train.trainer import OfflineSFTTrainer, StepLoader, create_trainer
from afrislm.translate.models import silence_transformers

# DeepSpeed trains bfloat16 weights with a float32 master copy. The peer is timed without that copy.
PAPER = {"packing": True, "activation_checkpointing": True, "weights": "bfloat16", "bf16": False}
UNPACKED = [{"weights": "bfloat16", "bf16": False}, {"weights": "float32", "bf16": True}]


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def read_clock(self) -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start_time = self.read_clock()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(self.read_clock() - self.start_time)


def time_training(trainer: Any, example_count: int) -> dict[str, float]:
    """The speed of the last step, and the loss of the first, which every correct trainer must agree on."""
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(timer := StepTimer())
    trainer.train()
    return {"examples_per_second": example_count / timer.seconds[-1], "loss": trainer.state.log_history[0]["loss"]}


def train_with_afrislm(
    model: Any, tokenizer: Any, batch: Sequence[Example], steps: int = 1, **settings: Any
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory, silence_transformers():
        trainer = create_trainer(
            model, tokenizer, StepLoader([batch] * steps, steps), Training(**settings), Path(directory)
        )
        return time_training(trainer, len(batch))


def train_with_trl(
    model: Any, tokenizer: Any, batch: Sequence[Example], rows: int, steps: int = 1, **options: Any
) -> dict:
    """`SFTTrainer` with `rows` rows in a pass. Unpacked, it gets the batch sorted by length, which pads least."""
    disable_progress_bars()
    for weight in model.parameters():
        weight.data = weight.data.to(getattr(torch, options["weights"]))
    del options["weights"]
    batch = sorted(batch, key=lambda example: -len(example.ids))
    data = Dataset.from_list([{"input_ids": row.ids.tolist(), "labels": row.get_labels().tolist()} for row in batch])
    packing, has_gpu = options.get("packing", False), torch.cuda.is_available()
    length = len(pack_dataset(data, 2048, "bfd") if packing else data)
    with tempfile.TemporaryDirectory() as directory, silence_transformers():
        defaults = {
            "max_steps": steps,
            "learning_rate": Training().learning_rate,
            "optim": "adamw_torch_fused",
            "per_device_train_batch_size": rows,
            "gradient_accumulation_steps": -(-length // rows),
            "train_sampling_strategy": "sequential",
            "max_length": 2048 if packing else None,
            "activation_checkpointing": False,
            "use_cpu": not has_gpu,
            "dataloader_pin_memory": has_gpu,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        arguments = SFTConfig(directory, **defaults | options)
        return time_training(
            OfflineSFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer), len(batch)
        )


def create_random_model(config: Any) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def log_throughput(description: str, result: dict) -> dict:
    print(f"{description}: {result['examples_per_second']:.2f} examples/s", file=sys.stderr, flush=True)
    return result


def tune_options(run: Callable[..., dict], candidates: Sequence[dict], row_counts: Sequence[int]) -> dict:
    """The fastest options: each of `candidates` at the first of `row_counts`, then the best one at the others."""
    trials: list[tuple[float, dict]] = []

    def find_fastest(option_sets: Sequence[dict]) -> dict:
        for options in option_sets:
            trials.append((log_throughput(f"  trying {options}", run(**options))["examples_per_second"], options))
        return max(trials, key=lambda trial: trial[0])[1]

    run(rows=row_counts[0], **candidates[0])  # a warm-up, which would otherwise slow the first trial
    best_options = find_fastest([{"rows": row_counts[0], **options} for options in candidates])
    return find_fastest([best_options | {"rows": count} for count in row_counts[1:]])


def compute_speed_ratios(results: dict[str, dict], suffix: str = "") -> dict[str, float]:
    """Our throughput over each peer's. A different loss means different work, such as attention across examples."""
    peers = {name: result for name, result in results.items() if not name.startswith("ours")}
    for name, peer in peers.items():
        if "loss" not in peer:
            sys.exit(f"{name} ran out of memory at every setting.")
        if not abs(peer["loss"] / results["ours"]["loss"] - 1) < 0.01:
            sys.exit(f"{name} has a loss of {peer['loss']}, and ours {results['ours']['loss']}.")
    baselines = {
        name: results.get("ours-bfloat16" if name == "trl-paper" else "ours", results["ours"]) for name in peers
    }
    speed = "examples_per_second"
    return {name + suffix: round(baselines[name][speed] / peer[speed], 2) for name, peer in peers.items()}
