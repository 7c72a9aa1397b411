"""One optimiser step on real pairs, against stock TRL with the paper's settings and at its best.

    python -m benchmarks.train [--quick]

Every trainer gets the same 256 examples, 32 in each of 8 directions, in a process of its own. The models are
SmolLM2-135M and a small Qwen3.5 with random weights. Stock packing cannot run Qwen3.5 on a CPU, so that has no
`trl-paper`. On a processor without bfloat16 instructions, where that precision is emulated, all train in float32.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import torch
from transformers import AutoConfig, Qwen3_5TextConfig

from afrislm.corpus.pairs import add_reverse_pairs
from afrislm.hub import download_model
from afrislm.quality.api import read_frame
from afrislm.train.packing import Example, to_examples
from afrislm.train.tokenize import filter_kept_examples, tokenize_rows
from afrislm.translate.models import load_model, load_prompt_encoder, silence_transformers
from benchmarks.corpora import CORPUS_FILES, get_data_directory
from benchmarks.train_steps import (
    PAPER,
    UNPACKED,
    compute_speed_ratios,
    create_random_model,
    log_throughput,
    train_with_afrislm,
    train_with_trl,
    tune_options,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LANGUAGES = ("hau", "nso", "swa", "zul")
# A quarter of Qwen3.5-0.8B's width and a sixth of its depth, with about its fraction of weights in the vocabulary.
QWEN = {"vocab_size": 12288, "hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 4, "head_dim": 256}
QWEN |= {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 4, "linear_num_value_heads": 4}


def sample_real_batch(pair_count: int) -> list[Example]:
    """A seeded sample of `pair_count` pairs for every direction, whatever their lengths."""
    frames = []
    for code in LANGUAGES:
        pairs = read_frame([get_data_directory() / file for file in CORPUS_FILES[code]], "eng", code)
        pairs = pairs.filter(pl.all_horizontal(pl.col("src", "tgt").str.strip_chars() != "")).sample(pair_count, seed=0)
        frames.append(
            add_reverse_pairs(pairs.select("src", "tgt", id="src", src_lang=pl.lit("eng"), tgt_lang=pl.lit(code)))
        )
    return to_examples(filter_kept_examples(tokenize_rows(pl.concat(frames), load_prompt_encoder(SMOLLM2), 2048)))


def time_step(trainer: Any, config: Any, batch: list[Example], **options: Any) -> dict:
    """With the real SmolLM2 if there is no `config`. A smaller vocabulary takes the ids modulo its size."""
    encoder = load_prompt_encoder(SMOLLM2)
    model = create_random_model(config) if config else load_model(SMOLLM2, encoder)
    batch = [example._replace(ids=example.ids % model.config.vocab_size) for example in batch]
    result = trainer(model, encoder.tokenizer, batch, **options)
    return result | {"peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 2)}


def run_in_subprocess(function: Any, *arguments: Any, **options: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments, **options).result()


def compare_trainers(
    name: str, config: Any, tuning_config: Any, batch: list[Example], supports_packing: bool, quick: bool
) -> dict[str, dict]:
    """The peer is tuned on `tuning_config`, a shallower model or the same one, with a spread of the batch's lengths."""
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    candidates = [*(UNPACKED if has_bfloat16 else ()), {"weights": "float32", "bf16": False}]
    candidates.append(candidates[0] | {"train_sampling_strategy": "batch_rebalance"})
    if supports_packing:
        candidates.append(candidates[0] | {"padding_free": True})
    tuning_batch = sorted(batch, key=lambda example: len(example.ids))[len(batch) * 3 // 8 : len(batch) * 5 // 8 : 2]
    best = run_in_subprocess(
        tune_options,
        partial(time_step, train_with_trl, tuning_config, tuning_batch),
        candidates,
        (4, 2) if quick else (4, 1, 2, 8, 16, 32),
    )
    precision = "bfloat16" if best["bf16"] or best["weights"] == "bfloat16" else "float32"
    runs = {"ours": (train_with_afrislm, {"precision": precision}), "trl-tuned": (train_with_trl, best)}
    if supports_packing:
        if (
            precision == "float32" and has_bfloat16
        ):  # the paper's settings are bfloat16, so they are compared with ours in it
            runs["ours-bfloat16"] = (train_with_afrislm, {"precision": "bfloat16"})
        runs["trl-paper"] = (train_with_trl, {"rows": 1} | PAPER | candidates[0])
    results = {}
    for label, (trainer, options) in runs.items():
        result = run_in_subprocess(time_step, trainer, config, batch, **options)
        results[label] = log_throughput(f"{name}, {label}", result) | {"settings": options}
    return results


def measure_training(quick: bool = False) -> dict:
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as in a stage's kernel, and for the peers too
    multiprocessing.set_forkserver_preload(["benchmarks.train_steps", "benchmarks.corpora", "deepspeed"])
    with silence_transformers():
        shallow = AutoConfig.from_pretrained(download_model(SMOLLM2))
    shallow.num_hidden_layers, shallow.vocab_size = 3, shallow.vocab_size // 10
    batch, qwen = sample_real_batch(2 if quick else 32), Qwen3_5TextConfig(**QWEN, tie_word_embeddings=True)
    lengths = [(len(example.ids), example.prefix, example.count_answer_tokens()) for example in batch]
    sizes = np.mean(lengths, 0).round(1).tolist()
    batch_statistics = {"examples": len(batch), **dict(zip(("tokens", "prefix", "answer_tokens"), sizes, strict=True))}
    print(f"The batch, with mean lengths: {batch_statistics}", file=sys.stderr)
    models = {
        "SmolLM2-135M": compare_trainers("SmolLM2", shallow if quick else None, shallow, batch, True, quick),
        "small Qwen3.5": compare_trainers("Qwen3.5", qwen, qwen, batch, False, quick),
    }
    ratios = compute_speed_ratios(models["SmolLM2-135M"]) | compute_speed_ratios(models["small Qwen3.5"], "-qwen3.5")
    return {"name": "train-quick" if quick else "train", "ratios": ratios, "batch": batch_statistics, "models": models}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="check the script, with a small batch and shallow models")
    print(json.dumps(measure_training(parser.parse_args().quick)))
