"""Adaptive fan-out, replayed on NLLB's WMT25 metric scores. `python -m benchmarks.synthesize_adaptive`

332 English segments have scores in 28 languages. Each draw takes 19 of them, and the default number of probes among
those. A segment's z is the mean robust z of three metrics, calibrated on its own language's scores. The mix is each
language's top 5%. Segments are split into 10 folds, and each fold is routed by the cutoff that `fit_cutoff` fits on the
other nine, so no segment is measured with a cutoff that it helped to fit. Recall counts only the languages that are not
probes.

Work is the fraction of all pairs that is translated and scored. The routed fold represents a corpus, and the other
folds its sample. The sample's cost is added at its size in `paper-fast`, which sends 200,000 of the paper's 136M
English sentences to every language.
"""

import json
from pathlib import Path

import numpy as np
import polars as pl

from afrislm.mix.route import compute_priorities
from afrislm.mix.select import Selection
from afrislm.protocols import Scale
from afrislm.quality.scoring import add_z_scores, fit_calibration
from afrislm.synthesize.adaptive import fit_cutoff, is_forwarded
from afrislm.synthesize.planner import AdaptiveConfig
from benchmarks.corpora import get_data_directory

METRICS = ("CometKiwi-XL", "XCOMET-XL", "MetricX-24-Hybrid-XL")  # the data negates MetricX, so higher is better for all
LANGUAGE_COUNT, FOLD_COUNT, DRAW_COUNT, SAMPLE_FRACTION = 19, 10, 200, 200_000 / 136_482_000


def read_z_scores(data_directory: Path) -> np.ndarray:
    """A matrix of z, with one row for each English segment that has every score, and one column for each language."""
    schema = dict.fromkeys(("language_pair", "document_id"), pl.String)
    schema["metric_scores"] = pl.Struct(dict.fromkeys(METRICS, pl.List(pl.Float64)))
    documents = pl.read_ndjson(data_directory / "wmt25-metric-scores/NLLB.jsonl", schema=schema).unnest("metric_scores")
    documents = documents.filter(pl.col("language_pair").str.starts_with("en-")).drop_nulls()
    segments = documents.with_columns(segment=pl.int_ranges(pl.col(METRICS[0]).list.len())).explode(*METRICS, "segment")
    segments = segments.drop_nulls().with_columns(src_lang=pl.lit("eng"), tgt_lang="language_pair")
    scales = [Scale(metric) for metric in METRICS]
    scores = add_z_scores(segments, fit_calibration(segments, scales), scales)
    matrix = scores.pivot("tgt_lang", index=["document_id", "segment"], values="z", sort_columns=True).drop_nulls()
    return matrix.sort("document_id", "segment").drop("document_id", "segment").to_numpy()


def replay_draw(z_scores: np.ndarray, settings: AdaptiveConfig, top_fraction: float, seed: int) -> dict[str, float]:
    generator, probe_count, segment_count = np.random.default_rng(seed), settings.probes, len(z_scores)
    z_scores = z_scores[:, generator.permutation(z_scores.shape[1])[:LANGUAGE_COUNT]]
    selected_counts = (z_scores >= np.quantile(z_scores, 1 - top_fraction, axis=0))[:, probe_count:].sum(1)
    probes = pl.DataFrame({"row": np.arange(segment_count).repeat(probe_count), "z": z_scores[:, :probe_count].ravel()})
    probes = probes.with_columns(origin=pl.lit("wmt25"), z_reversed="z")  # the data has one direction
    priorities = compute_priorities(probes, [Selection()], [])
    folds, forwarded = generator.permutation(segment_count) % FOLD_COUNT, np.zeros(segment_count, bool)
    for fold in range(FOLD_COUNT):
        fitting = folds != fold
        cutoff = fit_cutoff(priorities["priority_z"].to_numpy()[fitting], selected_counts[fitting], settings.recall)
        forwarded[~fitting] = priorities.select(is_forwarded({"priority_z": cutoff})).to_series().to_numpy()[~fitting]
    work = (probe_count + (LANGUAGE_COUNT - probe_count) * forwarded.mean()) / LANGUAGE_COUNT
    return {
        "recall": selected_counts[forwarded].sum() / selected_counts.sum(),
        "forwarded": forwarded.mean(),
        "work": SAMPLE_FRACTION + (1 - SAMPLE_FRACTION) * work,
    }


def measure_adaptive(data_directory: Path, top_fraction: float = 0.05, draw_count: int = DRAW_COUNT) -> dict:
    """The mean and the 10th and 90th percentiles over the draws, and `ratio`: exhaustive work over adaptive work."""
    z_scores, settings = read_z_scores(data_directory), AdaptiveConfig()
    draws = pl.DataFrame([replay_draw(z_scores, settings, top_fraction, seed) for seed in range(draw_count)])
    result = {"segments": len(z_scores), "top": top_fraction, "probes": settings.probes, "target": settings.recall}
    for column in draws:
        statistics = {"mean": column.mean(), "p10": column.quantile(0.1), "p90": column.quantile(0.9)}
        result[column.name] = {name: round(value, 3) for name, value in statistics.items()}
    return result | {"ratio": round(1 / draws["work"].mean(), 2)}


if __name__ == "__main__":
    print(json.dumps(measure_adaptive(get_data_directory(), top_fraction=0.15)))
    print(json.dumps(measured := measure_adaptive(get_data_directory())))
    print(json.dumps({"name": "synthesize_adaptive", "ratios": {"adaptive": measured["ratio"]}}))
