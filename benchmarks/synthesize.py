"""The synthesize stage, compared with transformers and bare CTranslate2. `python -m benchmarks.synthesize [--quick]`

The model has NLLB-600M's shape and random weights. It never generates EOS, so every engine decodes the same number
of tokens for each, with beam 3. Loading is not timed. The stage's time covers reading its shard, tokenising, decoding,
failure-mode detection and writing. A peer takes sorted tokens and returns tokens. Bare CTranslate2 uses the faster of
two thread layouts. transformers runs in the checkpoint's float32, and also in bfloat16 where the CPU has it.
The engines are interleaved, and each is scored by its best round.

The ratio `adaptive` is not a timing: it is exhaustive work over adaptive work, from `benchmarks.synthesize_adaptive`.
"""

import copy
import json
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import ctranslate2
import polars as pl
import torch

from afrislm import progress
from afrislm.corpus.sources import Source
from afrislm.curate.api import Curation, plan_curation
from afrislm.store.stage import build_stage, run_stage_task
from afrislm.synthesize.planner import SynthesisConfig, plan_synthesis
from afrislm.translate.ct2 import get_or_convert_model
from afrislm.translate.models import save_model, silence_transformers
from afrislm.translate.untrained import build_random_nllb
from benchmarks.corpora import get_data_directory
from benchmarks.synthesize_adaptive import measure_adaptive

BEAM, TARGET, PRECISION = 3, "swh_Latn", "int8_float32"
FULL = {"vocabulary": 256_206, "width": 1024, "layers": 12, "sentences": 64, "tokens": 24, "rounds": 3}
QUICK = {"vocabulary": 20_000, "width": 64, "layers": 1, "sentences": 16, "tokens": 8, "rounds": 1}


def plan_stage(store, lines, sentences, **teacher):
    documents = store / "documents.txt"
    documents.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    sources = [Source(name="news", role="pool", src="eng", files=[str(documents)])]
    texts = plan_curation(store, sources, Curation(lid="none", near=None))
    build_stage(texts)
    settings = SynthesisConfig(
        teacher=teacher | {"use": "ctranslate2", "beam": BEAM}, languages=[TARGET], limit=sentences
    )
    return plan_synthesis(store, "synthetic", texts, sources, settings)


def run_stage(stage, names):
    """Build the stage under a new name and with an empty cache, so that only the loaded teacher is reused."""
    for name in ("synthesize", "translations"):
        shutil.rmtree(stage.store / name, ignore_errors=True)
    renamed = replace(stage, name=next(names))
    with progress.listen_to_progress(lambda *arguments: None):
        run_stage_task(renamed)
    return renamed.artifact.path


def run_ctranslate2(engine, rows, batch_size, tokens):
    options = {"beam_size": BEAM, "max_decoding_length": 1 + tokens, "max_batch_size": batch_size}
    results = engine.translate_batch(rows, [[TARGET]] * len(rows), **options)
    assert {len(result.hypotheses[0]) for result in results} == {1 + tokens}


def run_transformers(model, tokenizer, rows, batch_size, tokens):
    options = {"num_beams": BEAM, "forced_bos_token_id": tokenizer.convert_tokens_to_ids(TARGET)}
    for start in range(0, len(rows), batch_size):
        ids = list(map(tokenizer.convert_tokens_to_ids, rows[start : start + batch_size]))
        with torch.inference_mode():
            padded = tokenizer.pad({"input_ids": ids}, return_tensors="pt").to(model.device)
            outputs = model.generate(**padded, max_new_tokens=1 + tokens, **options)
        assert outputs.shape[1] == 2 + tokens and tokenizer.eos_token_id not in outputs[:, 1:]


def record_best_time(name, run, seconds):
    start = time.perf_counter()
    run()
    seconds[name] = min(elapsed := time.perf_counter() - start, seconds.get(name, elapsed))
    print(f"{name}: {elapsed:.2f} s", file=sys.stderr, flush=True)


def measure_rates(directory, vocabulary, width, layers, sentences, tokens, rounds):
    english = (
        (get_data_directory() / "flores200/dev/eng_Latn.dev").read_text(encoding="utf-8").removesuffix("\n").split("\n")
    )
    print("Building and converting the model", file=sys.stderr, flush=True)
    model, tokenizer = build_random_nllb(english, vocabulary, width, layers)
    save_model(model, tokenizer, directory / "nllb")
    path = str(get_or_convert_model(str(directory / "nllb"), PRECISION, directory))
    teacher = {"model": path, "tokenizer": str(directory / "nllb"), "precision": PRECISION, "max_new_tokens": tokens}
    stage = plan_stage(directory, english, sentences, **teacher)
    afrislm_run = partial(run_stage, stage, iter(map(str, range(1 + rounds))))
    outputs = pl.read_parquet(afrislm_run() / "rejected")  # this also loads the teacher
    assert outputs["reason"].to_list() == ["cut_off"] * sentences
    rows = sorted(map(tokenizer.convert_ids_to_tokens, tokenizer(outputs["src"].to_list()).input_ids), key=len)

    cores, runs, seconds = torch.get_num_threads(), {"afrislm": afrislm_run}, {}
    for workers in {1, cores}:
        threads = {"inter_threads": workers, "intra_threads": cores // workers}
        engine = ctranslate2.Translator(path, compute_type=PRECISION, **threads)
        run_ctranslate2(engine, rows[:workers], 1, 2)
        runs[f"ctranslate2, {workers} x {cores // workers} threads"] = partial(
            run_ctranslate2, engine, rows, min(32, sentences // workers), tokens
        )
    models = {"transformers": model}
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        models["transformers-bfloat16"] = copy.deepcopy(model).to(torch.bfloat16)
    for name, peer in models.items():
        run_transformers(peer, tokenizer, rows[:2], 2, 2)
        runs[name] = partial(run_transformers, peer, tokenizer, rows, 32, tokens)
    for _ in range(rounds):
        for name, run in runs.items():
            record_best_time(name, run, seconds)
    return {name: sentences / elapsed for name, elapsed in seconds.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, silence_transformers():
        speeds = measure_rates(Path(temporary), **(QUICK if "--quick" in sys.argv else FULL))
    print(json.dumps({"sentences a second": {name: round(speed, 2) for name, speed in speeds.items()}}))
    afrislm_rate, slowest_first = speeds.pop("afrislm"), sorted(speeds.items(), key=lambda item: item[1])
    ratios = {name.partition(",")[0]: round(afrislm_rate / speed, 2) for name, speed in slowest_first}
    print(json.dumps({"adaptive fan-out": (adaptive := measure_adaptive(get_data_directory()))}))
    print(json.dumps({"name": "synthesize", "ratios": ratios | {"adaptive": adaptive["ratio"]}}))
