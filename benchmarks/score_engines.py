"""Compares the estimators with unbabel-comet and unbatched MetricX on the CPU, and measures the effect of bfloat16.

    python -m benchmarks.score_engines DATA [PART ...]

Both sides use float32 and the same number of threads. Loading is not timed, tokenising is. The sides alternate,
and a ratio is the median over the rounds.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from oracle import neural_peers as peers

from afrislm.corpus.pairs import add_reverse_pairs
from afrislm.hub import download_model
from afrislm.quality.comet import CometEngine
from afrislm.quality.light import Light
from afrislm.quality.neural import PRECISIONS, Comet, MetricX
from afrislm.quality.weights import CometCheckpoint, StateDict
from benchmarks.interleave import Run, compute_speedup, describe_machine, time_call, time_interleaved

LANGUAGES = ("amh_Ethi", "hau_Latn", "ibo_Latn", "som_Latn", "swh_Latn", "xho_Latn", "yor_Latn", "zul_Latn")
AFRIMTE_PAIRS = ("eng-hau", "eng-kik", "eng-swh", "eng-twi", "eng-yor", "yor-eng")
REPEATS = 3
MT5_BASE = {"d_model": 768, "d_kv": 64, "num_heads": 12, "d_ff": 2048, "num_layers": 12}


def read_flores_rows(data: Path, pair_count: int) -> list[tuple[str, str]]:
    """Return both directions of `pair_count` pairs. No English sentence repeats, since that would favour afrislm."""
    english, *others = (
        peers.read_lines(data / f"flores200/devtest/{code}.devtest") for code in ("eng_Latn", *LANGUAGES)
    )
    indices = np.random.default_rng(0).permutation(len(english))[:pair_count]
    return peers.add_reverse_rows(
        (english[line], others[index % len(others)][line]) for index, line in enumerate(indices)
    )


def to_frame(rows: Sequence[tuple[str, str]]) -> pl.DataFrame:
    return pl.DataFrame(rows, schema=["src", "tgt"], orient="row")


def compare_with_peer(estimator: Comet | MetricX, rows: list[tuple[str, str]], run_peer: Run) -> dict:
    """Time `estimator` and the peer on `rows`, and require the same scores."""
    estimator.score(to_frame(rows[:4]))
    runs = {"afrislm": partial(time_call, estimator.score, to_frame(rows)), "peer": run_peer}
    seconds, scores = time_interleaved(runs, REPEATS)
    np.testing.assert_allclose(scores["afrislm"][:, 0], scores["peer"], atol=1e-4, rtol=0)
    return compute_speedup(seconds["afrislm"], seconds["peer"]) | {
        "rows": len(rows),
        "rows_per_second": len(rows) / statistics.median(seconds["afrislm"]),
        "peer_rows_per_second": len(rows) / statistics.median(seconds["peer"]),
        "largest_difference": float(np.abs(scores["afrislm"][:, 0] - scores["peer"]).max()),
        "score_spread": float(np.std(scores["peer"])),
    }


def measure_comet(kind: str, data: Path, directory: Path) -> dict:
    """A softmax mix uses every layer, so afrislm cannot skip any."""
    rows = read_flores_rows(data, 32)
    settings = {
        "pretrained_model": peers.XLMR,
        "nr_frozen_epochs": 1,
        "layer_transformation": "softmax",
        "layer_norm": False,
    }
    train = {"directory": directory, "kind": kind, "settings": settings, "rows": [(*row, row[1]) for row in rows[:6]]}
    with peers.start_peer("comet_peer.py") as call:
        call("train_model", train)
        batch_size = call("find_batch_size", arguments := {"directory": directory, "rows": rows})
        run_peer = partial(call, "time_prediction", arguments | {"batch_size": batch_size})
        figures = compare_with_peer(Comet(str(directory), devices=["cpu"]), rows, run_peer)
    return figures | {"peer_batch_size": batch_size}


def measure_metricx(data: Path, directory: Path) -> dict:
    rows = read_flores_rows(data, 16)
    tokenizer = peers.write_multilingual_t5_tokenizer(download_model(peers.XLMR), directory / "tokenizer")
    paths = {"directory": directory, "tokenizer": tokenizer}
    with peers.start_peer("metricx_peer.py") as call:
        call("build_model", paths | {"rows": rows[:6], "shape": MT5_BASE})
        call("time_prediction", paths | {"rows": rows[:2]})
        run_peer = partial(call, "time_prediction", paths | {"rows": rows})
        figures = compare_with_peer(MetricX(str(directory), str(tokenizer), devices=["cpu"]), rows, run_peer)
        output_fraction = call("time_output_matrix", paths) * figures["peer_rows_per_second"]
    return figures | {"peer_output_matrix_fraction": output_fraction}


def measure_light(data: Path, _: Path) -> dict:
    """Fit to Flores and score MAFAND's distinct pairs in both directions, with one shard per thread."""

    def read_corpus(english: Path, swahili: Path) -> pl.DataFrame:
        pairs = to_frame(list(zip(peers.read_lines(english), peers.read_lines(swahili), strict=True))).unique(
            maintain_order=True
        )
        return pairs.with_columns(src_lang=pl.lit("eng"), tgt_lang=pl.lit("swh"))

    estimator, threads = Light(), torch.get_num_threads()
    weights = estimator.learn(read_corpus(data / "flores200/dev/eng_Latn.dev", data / "flores200/dev/swh_Latn.dev"))
    pool = read_corpus(*(data / f"mafand/text_files/en-swa/train.{side}" for side in ("en", "swa")))
    shards = [add_reverse_pairs(shard) for shard in pool.iter_slices(math.ceil(len(pool) / threads))]
    with ThreadPoolExecutor(threads) as workers:
        seconds, _ = peers.time_function(
            lambda: list(workers.map(partial(estimator.score, weights=weights), shards)), repeats=3
        )
    return {"rows": 2 * len(pool), "rows_per_second": 2 * len(pool) / seconds}


def compare_precisions(exact: np.ndarray, rounded: np.ndarray) -> dict:
    """Measure how the scores and the top-ranked sets differ between the two precisions."""
    error, best = np.abs(exact - rounded), [np.argsort(-scores, kind="stable") for scores in (exact, rounded)]
    sizes = {f"top_{percent}_percent": round(len(exact) * percent / 100) for percent in (5, 15, 30)}
    return {
        "rows": len(exact),
        "score_spread": float(exact.std()),
        "mean_difference": float(error.mean()),
        "largest_difference": float(error.max()),
        "still_selected": {name: [len(np.intersect1d(best[0][:n], best[1][:n])), n] for name, n in sizes.items()},
    }


def read_judgements(data: Path) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return AfriMTE's translations and human scores, in two halves that share no source sentence."""
    parts = {"src": "src", "tgt": "hyp-1", "human": "score"}
    table = pl.concat(
        pl.DataFrame(
            {
                name: peers.read_lines(data / f"afrimte/AfriMTE-ade-devtest-v2.{pair}.{part}.txt")
                for name, part in parts.items()
            }
        )
        for pair in AFRIMTE_PAIRS
    ).cast({"human": pl.Float32})
    is_odd = pl.col("src").rank("dense") % 2 == 1
    return table.filter(is_odd), table.filter(~is_odd)


def measure_comet_bfloat16(data: Path, _: Path) -> dict:
    """Use a substitute for the released COMET models: xlm-roberta-base, with a head trained on human scores."""
    (train, test), encoder = read_judgements(data), download_model(peers.XLMR)
    state = {
        name.replace("roberta.", "encoder.model."): weight
        for name, weight in load_file(encoder / "model.safetensors").items()
    }
    state |= {f"layerwise_attention.scalar_parameters.{i}": torch.zeros(1) for i in range(13)}
    state["layerwise_attention.gamma"] = torch.ones(1)
    torch.manual_seed(0)
    head = torch.nn.Sequential(
        torch.nn.Linear(4 * 768, 256), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(256, 1)
    )

    def create_engine(precision: str) -> CometEngine:
        weights = StateDict(state | head.state_dict(prefix="estimator.ff."), encoder)
        checkpoint = CometCheckpoint(peers.REFERENCELESS, {"hidden_sizes": [256], "layer_norm": False}, weights)
        return CometEngine(checkpoint, encoder, precision, "cpu")

    mt, src = torch.tensor(create_engine("bfloat16").embed([(text,) for text in [*train["tgt"], *train["src"]]])).chunk(
        2
    )
    features, target = torch.cat([mt, src, mt * src, (mt - src).abs()], 1), torch.tensor(train["human"].to_numpy())
    centre, optimizer = features.mean(0), torch.optim.AdamW(head.parameters(), 1e-3)
    for _step in range(30):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(head(features - centre)[:, 0], target).backward()
        optimizer.step()
    head[0].bias.data -= head[0].weight.data @ centre
    scores = {
        precision: create_engine(precision).score(list(test["src"]), list(test["tgt"])) for precision in PRECISIONS
    }
    pearson = {precision: float(np.corrcoef(values, test["human"])[0, 1]) for precision, values in scores.items()}
    return compare_precisions(*scores.values()) | {"pearson_with_humans": pearson}


def measure_metricx_bfloat16(data: Path, directory: Path) -> dict:
    """flan-t5-small has mT5's layers and the large activations of a trained model. Its score row is random."""
    (train, test), t5 = read_judgements(data), download_model(peers.FLAN)
    build = {
        "directory": directory,
        "tokenizer": t5,
        "trained": t5,
        "rows": train.select("src", "tgt").gather_every(20).rows(),
    }
    peers.call_peer("metricx_peer.py", ("build_model", build))
    return compare_precisions(
        *(
            -MetricX(str(directory), str(t5), precision=precision, devices=["cpu"]).score(test)[:, 0]
            for precision in PRECISIONS
        )
    )


PARTS: dict[str, Callable[[Path, Path], dict]] = {
    "comet-referenceless": partial(measure_comet, peers.REFERENCELESS),
    "comet-unified": partial(measure_comet, peers.UNIFIED),
    "metricx": measure_metricx,
    "light": measure_light,
    "comet-bfloat16": measure_comet_bfloat16,
    "metricx-bfloat16": measure_metricx_bfloat16,
}


def measure(data: Path, parts: Sequence[str] = tuple(PARTS)) -> dict:
    """Return `ratios` of afrislm's throughput to each peer's, and all measurements as `figures`."""
    machine, figures = describe_machine("scoring"), {}
    for name in parts:
        print(f"{name}…", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory() as directory:
            figures[name] = PARTS[name](data, Path(directory))
    ratios = {name: part.pop("ratio") for name, part in figures.items() if "ratio" in part}
    if {"light", "comet-referenceless"} <= figures.keys():
        ratios["light"] = figures["light"]["rows_per_second"] / figures["comet-referenceless"]["peer_rows_per_second"]
    return {"name": "score-engines", "ratios": ratios, **machine, "figures": figures}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory of public corpora that docs/data.md describes")
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {', '.join(PARTS)}; by default all")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)!r}")
    print(json.dumps(measure(arguments.data, arguments.parts or tuple(PARTS))))
