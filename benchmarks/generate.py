"""Translation with SmolLM2 against transformers' batched `generate` and llama.cpp. `python -m benchmarks.generate`

All sides decode the paper's prompt greedily for the same Flores sentences, with the same threads. Loading is not timed,
tokenising is. transformers runs in float32 like ours, on batches sorted by length, and must give the same translations.
Its batch sizes are first tried from the largest down, while that is faster. Then the sides alternate, and a ratio is
the median over the rounds.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from afrislm.hub import download_model
from afrislm.prompts import TranslationRequest, build_prompt_messages
from afrislm.runs.settings import load_settings
from afrislm.terminal import show_progress
from afrislm.translate.causal_lm import ChatModel
from afrislm.translate.export import convert_to_gguf, quantize_gguf
from afrislm.translate.gguf import GGUFModel, find_llama_program
from afrislm.translate.models import silence_transformers
from benchmarks.corpora import get_data_directory
from benchmarks.interleave import Run, compute_speedup, describe_machine, time_call, time_interleaved

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DIRECTIONS = [pair for lang in ("swh_Latn", "hau_Latn") for pair in (("eng_Latn", lang), (lang, "eng_Latn"))]
WARM_UP = [("Good morning.", "eng", "fra"), ("Good night.", "eng", "fra")]


def sample_flores_requests(data: Path, size: int) -> list[TranslationRequest]:
    """`size` different sentences, divided equally among the directions."""
    lines = {src: (data / f"flores200/devtest/{src}.devtest").read_text("utf-8").split("\n") for src, _ in DIRECTIONS}
    rows = np.random.default_rng(0).permutation(1012)[:size]
    return [(lines[src][row], src, tgt) for row, (src, tgt) in zip(rows, DIRECTIONS * size, strict=False)]


def time_with_log(name: str, function: Callable[[], Any]) -> tuple[float, Any]:
    print(f"{name}…", file=sys.stderr, flush=True)
    start = time.perf_counter()
    with show_progress():
        result = function()
    seconds = time.perf_counter() - start
    outcome = "timed out after" if result is None else "finished in"
    print(f"{name}: {outcome} {seconds:.1f} s", file=sys.stderr, flush=True)
    return seconds, result


def translate_with_transformers(
    model: Any, tokenizer: Any, requests: list[TranslationRequest], size: int, max_new_tokens: int, seconds: float
) -> list[str] | None:
    """The translations by `generate` in batches of `size`, or None if they take over `seconds`."""
    deadline, translations = time.perf_counter() + seconds, {}
    prompts = tokenizer.apply_chat_template(
        [build_prompt_messages(*request) for request in requests], add_generation_prompt=True
    )["input_ids"]
    order = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
    for rows in (order[start : start + size] for start in range(0, len(order), size)):
        batch = tokenizer.pad({"input_ids": [prompts[row] for row in rows]}, padding_side="left", return_tensors="pt")
        with torch.inference_mode():
            output_ids = model.generate(
                **batch, do_sample=False, max_new_tokens=max_new_tokens, max_time=deadline - time.perf_counter()
            )
        if time.perf_counter() > deadline:
            return None
        texts = tokenizer.batch_decode(output_ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        translations.update(zip(rows, map(str.strip, texts), strict=True))
    return [translations[row] for row in range(len(prompts))]


def prepare_transformers(
    requests: list[TranslationRequest], max_new_tokens: int, batch_sizes: list[int]
) -> tuple[Run, int]:
    """A run of transformers at the fastest of `batch_sizes`, and that size."""
    model = AutoModelForCausalLM.from_pretrained(download_model(MODEL), dtype=torch.float32)
    run = partial(translate_with_transformers, model, AutoTokenizer.from_pretrained(download_model(MODEL)))
    run(WARM_UP, 2, 4, 1e9)
    best_seconds, best_size = 1e9, 0
    for size in batch_sizes:
        seconds, texts = time_with_log(
            f"transformers, batches of {size}", partial(run, requests, size, max_new_tokens, best_seconds)
        )
        if texts is None:
            break
        best_seconds, best_size = seconds, size
    return partial(time_call, run, requests, best_size, max_new_tokens, 1e9), best_size


def translate_to_strings(model: ChatModel | GGUFModel, requests: list[TranslationRequest]) -> list[str]:
    return [translation.text for translation in model.translate_mixed(requests)]


def prepare_llama_cpp(requests: list[TranslationRequest], max_new_tokens: int, directory: Path) -> Run:
    """A run of llama-server with a slot for every sentence, in Q8_0, as the authors ship their models."""
    convert_to_gguf(MODEL, directory / "full.gguf", "model")
    quantize_gguf(directory / "full.gguf", file := directory / "model.gguf", "Q8_0", None)

    def run_server() -> tuple[float, list[str]]:  # a new one each round, with an empty prompt cache
        with closing(GGUFModel(file, max_new_tokens=max_new_tokens, context=512, slots=len(requests))) as model:
            model.client.complete([build_prompt_messages(*request) for request in WARM_UP], 4)
            return time_call(translate_to_strings, model, requests)

    return run_server


def measure_generation(
    data: Path, size: int, max_new_tokens: int, batch_sizes: list[int], repeats: int, with_llama_cpp: bool
) -> dict:
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # for llama.cpp
    machine, requests = describe_machine("generation"), sample_flores_requests(data, size)
    model = ChatModel(MODEL, max_new_tokens=max_new_tokens, devices=["cpu"])
    runs: dict[str, Run] = {"afrislm": partial(time_call, translate_to_strings, model, requests)}
    with tempfile.TemporaryDirectory() as directory:
        if with_llama_cpp:
            find_llama_program("llama-server")
            runs["llama.cpp"] = prepare_llama_cpp(requests, max_new_tokens, Path(directory))
        model.translate_mixed(WARM_UP)
        runs["transformers"], batch_size = prepare_transformers(requests, max_new_tokens, batch_sizes)
        seconds, texts = time_interleaved(runs, repeats)
    peers = [name for name in runs if name != "afrislm"]
    identical = {name: sum(map(str.__eq__, texts["afrislm"], texts[name], strict=True)) for name in peers}
    if identical["transformers"] < size - 1:  # two tokens can tie in float32
        sys.exit(f"{size - identical['transformers']} of {size} translations differ from those of transformers.")
    speedups = {name: compute_speedup(seconds["afrislm"], seconds[name]) for name in peers}
    figures = machine | {
        "sentences": size,
        "max_new_tokens": max_new_tokens,
        "transformers_batch_size": batch_size,
        "seconds": {name: np.round(values, 2).tolist() for name, values in seconds.items()},
        "ratio_ranges": {name: speedup["ratio_range"] for name, speedup in speedups.items()},
        "characters": {name: sum(map(len, outputs)) for name, outputs in texts.items()},
        "identical": identical,
    }
    return {"figures": figures, "ratios": {name: speedup["ratio"] for name, speedup in speedups.items()}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    parser.add_argument("--max-new-tokens", type=int, default=64, help="this model often loops until the limit")
    parser.add_argument("--skip-llama-cpp", action="store_true", help="compare only with transformers")
    arguments = parser.parse_args()
    sizes = (4, 8, [4, 1], 2) if arguments.quick else (48, arguments.max_new_tokens, [48, 24, 12], 3)
    load_settings().apply()
    with silence_transformers():
        result = measure_generation(get_data_directory(), *sizes, not arguments.skip_llama_cpp)
    print(json.dumps(result["figures"]))
    print(json.dumps({"name": "generate", "ratios": result["ratios"]}))
