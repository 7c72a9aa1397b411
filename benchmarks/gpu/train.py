"""Training at Qwen3.5-0.8B's shape, beside TRL with flash-linear-attention, with and without Liger's kernels.

The batch is random tokens in 16 directions of 128 examples, with a prefix of about 66 tokens in examples of about 131.
The last of several optimiser steps is timed. TRL has bfloat16 weights, without the float32 master copy that
ours updates, and counts at its best batch size, with examples sorted by length. Its packing needs causal-conv1d, which
has to be compiled, and is tried if that is installed. `benchmarks.packed` is timed in our trainer too.
"""

from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import Qwen3_5TextConfig

from afrislm.train.packing import Example
from afrislm.train.shared_prefix import describe_kernels
from afrislm.train.trainer import check_gradient
from afrislm.translate.untrained import build_tiny_tokenizer
from benchmarks import train_steps
from benchmarks.gpu.session import Session, release_memory
from benchmarks.packed import compute_packed_losses

SHAPE = {"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "head_dim": 256}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
TINY = SHAPE | {"vocab_size": 1024, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "head_dim": 16}
TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 8, "linear_value_head_dim": 8}


def generate_examples(direction_count: int, example_count: int, vocabulary_size: int) -> list[Example]:
    generator, examples = np.random.default_rng(0), []
    for _ in range(direction_count):
        prefix = generator.integers(vocabulary_size, size=generator.integers(63, 70))
        for length in generator.lognormal(3.15, 0.5, example_count).astype(int) + 1:  # of the source, and of the answer
            ids = np.r_[prefix, generator.integers(vocabulary_size, size=2 * length + 12)]
            examples.append(Example(ids, np.array([len(ids) - length - 2, len(ids)]), len(prefix)))
    return examples


def count_flops(config: Any, examples: list[Example]) -> float:
    """Six operations for each weight and each token that must be run, for one example."""
    head_size = config.vocab_size * config.hidden_size
    body_size = train_steps.create_random_model(config).num_parameters() - head_size
    token_count = sum(len(example.ids) - example.prefix - 1 for example in examples)
    token_count += sum({example.get_prefix_key(): example.prefix for example in examples}.values())
    answer_count = sum(example.count_answer_tokens() for example in examples)
    return 6 * (body_size * token_count + head_size * answer_count) / len(examples)


def train_packed(*arguments: Any, **options: Any) -> dict:
    with patch("afrislm.train.trainer.compute_shared_prefix_losses", compute_packed_losses):
        return train_steps.train_with_afrislm(*arguments, **options, micro_tokens=16384, gradient_checkpointing="never")


def list_peers(session: Session) -> dict[str, dict]:
    """Liger comes last, since it patches transformers for the rest of the process."""
    if session.device == "cpu":
        return {"trl, 2 rows": train_steps.UNPACKED[0] | {"rows": 2}}
    layouts = {f"{rows} rows": train_steps.UNPACKED[0] | {"rows": rows} for rows in (64, 128)}
    if find_spec("causal_conv1d"):
        layouts["packed"] = train_steps.PAPER | {"activation_checkpointing": False, "rows": 8}
    kernels = {"trl": {}, "trl-liger": {"use_liger_kernel": True}}
    return {f"{name}, {layout}": layouts[layout] | kernels[name] for name in kernels for layout in layouts}


def measure_engine(session: Session) -> dict:
    config = Qwen3_5TextConfig(**(TINY if session.is_tiny else SHAPE), tie_word_embeddings=True)
    examples = generate_examples(*((2, 3) if session.is_tiny else (16, 128)), config.vocab_size)
    tokenizer = build_tiny_tokenizer("qwen3_5_nothink")

    def time_trainer(label: str, trainer: Any, batch: list[Example], **options: Any) -> dict:
        release_memory()
        if is_gpu := session.device != "cpu":
            torch.cuda.reset_peak_memory_stats()
        result = trainer(train_steps.create_random_model(config), tokenizer, batch, **options)
        session.log_progress(f"{label}: {result['examples_per_second']:,.0f} examples/s")
        return result | {"peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 1) if is_gpu else None}

    gradient_error = check_gradient(train_steps.create_random_model(config).train(), examples, "bfloat16")
    time_trainer("warm-up", train_steps.train_with_afrislm, examples[::64], steps=1)
    session.run_trial("packed", partial(time_trainer, "warm-up", train_packed, examples[::64], steps=1))
    session.wait_for_exclusive_access()

    ours = time_trainer("ours", train_steps.train_with_afrislm, examples, steps=3)
    session.print_profile(
        "one step", partial(time_trainer, "profiled", train_steps.train_with_afrislm, examples, steps=1)
    )

    def time_peer(label: str, trainer: Any, **options: Any) -> dict:
        peer = time_trainer(label, trainer, examples, **options)
        if not abs(peer["loss"] / ours["loss"] - 1) < 0.01:
            raise ValueError(f"The loss of {label} is {peer['loss']} and ours is {ours['loss']}, so the work differs.")
        return peer | {"ratio": round(ours["examples_per_second"] / peer["examples_per_second"], 2)}

    packed = session.run_trial("packed", partial(time_peer, "packed", train_packed, steps=3))
    peers, ratios = {}, {}
    for label, options in list_peers(session).items():
        if peer := session.run_trial(label, partial(time_peer, label, train_steps.train_with_trl, steps=2, **options)):
            peers[label], name = peer, f"train-{label.partition(',')[0]}"
            ratios[name] = min(peer["ratio"], ratios.get(name, np.inf))
    flops = ours["examples_per_second"] * count_flops(config, examples)
    return {
        "trainers": {"ours": ours, "packed": packed, **peers},
        "packed_over_cache": packed and round(packed["examples_per_second"] / ours["examples_per_second"], 2),
        "kernels": describe_kernels(config, torch.device(session.device)),
        "self_check": gradient_error,
        "ratios": ratios,
        "utilisation": {"train": session.compute_utilisation(flops)},
    }
