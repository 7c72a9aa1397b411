"""Runs with fake scores in the store's format, for testing figures at the paper's size without training."""

import zlib

import numpy as np
import polars as pl

from afrislm.evaluate.systems import load_baselines
from afrislm.languages import list_languages
from afrislm.runs.record import Run
from afrislm.store.artifact import write_record
from afrislm.store.files import write_json

IID, OOD, ASIA, EUROPE = (
    [language.code for language in list_languages(group)] for group in ("africa-iid", "africa-ood", "asia", "europe")
)
BENCHMARKS = ("flores-200", "bouquet", "smolsent")
# The intercept and slope of each metric as a function of quality.
METRICS = {"comet22": (0.15, 1.0), "ssacomet": (0.0, 1.0), "metricx": (25.0, -32.0), "chrf++": (-10.0, 100.0)}


def write_fake_artifact(store, kind, name, **tables):
    directory, files = store / kind / name, {}
    for table, rows in tables.items():
        (directory / table).mkdir(parents=True)
        rows.write_parquet(path := directory / table / "0.parquet")
        files[f"{table}/0.parquet"] = path.stat().st_size
    write_record(directory / "manifest.json", {"format": 1, "stage": kind, "name": name, "files": files})
    return f"{kind}/{name}"


def make_sentence_scores(seed, quality, languages, benchmarks, metrics, noise):
    """`quality` maps each system to a number or to a function of the language. Each metric is linear in it."""
    rows = [
        (system, benchmark, *direction, row, level(language) if callable(level) else level)
        for system, level in quality.items()
        for benchmark in benchmarks
        for language in languages
        for direction in (("eng", language), (language, "eng"))
        for row in (1, 2)
    ]
    rows = pl.DataFrame(rows, ["system", "benchmark", "src_lang", "tgt_lang", "row", "score"], orient="row")
    rows = rows.with_columns(
        pl.col("score") + np.random.default_rng(zlib.crc32(seed.encode())).normal(0, noise, len(rows))
    )
    return pl.concat(
        rows.with_columns(
            score=METRICS[name][0] + METRICS[name][1] * pl.col("score"), metric=pl.lit(name), statistics=None
        )
        for name in metrics
    )


def make_fake_run(
    store, name, quality, labels=None, *, languages=IID, benchmarks=BENCHMARKS, metrics=tuple(METRICS), noise=0.0,
    model="Qwen/Qwen3.5-2B", tokens=10**9, systems=None, small=None, sample=None, finished=True,
):  # fmt: skip
    sentences = make_sentence_scores(name, quality, languages, benchmarks, metrics, noise)
    keys = ("system", "benchmark", "src_lang", "tgt_lang", "metric")
    means = sentences.group_by(keys, maintain_order=True).agg(
        pl.mean("score"), sentences=pl.lit(sample or 2), signature=pl.lit("fake")
    )
    artifacts = [
        write_fake_artifact(store, "evaluate", name, metrics=means, sentence_scores=sentences)
        if finished
        else "evaluate/absent"
    ]
    if "after" in quality:
        artifacts.append(write_fake_artifact(store, "train", name, history=pl.DataFrame({"tokens": [0, int(tokens)]})))
    systems = {key: load_baselines()[key].translator for key in quality if key in load_baselines()} | (systems or {})
    evaluate = {"systems": systems, "sample": sample, "languages": [], "benchmarks": []}
    recipe = {"labels": labels or {}, "small": small, "train": {"model": model}, "evaluate": evaluate}
    write_json(store / "runs" / name / "run.json", {"recipe": recipe, "variants": {}, "artifacts": artifacts})
    return Run(store / "runs" / name)


def make_fake_sweep(store, name, runs):
    variants = {run.folder.name.partition(".")[2]: run.folder.name for run in runs}
    write_json(store / "runs" / name / "run.json", {"recipe": {"labels": {}}, "variants": variants, "artifacts": []})
    return Run(store / "runs" / name)
