"""Curation against other tools, and at 1M and 10M pairs. `python -m benchmarks.curate [peers] [near] [scale]`"""

import json
import resource
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import polars as pl

from afrislm.corpus.sources import Source
from afrislm.curate.api import Curation, plan_curation
from afrislm.languages import language
from afrislm.runs.settings import count_cores
from afrislm.store.stage import build_stage, get_lineage
from benchmarks import corpora, curate_peers, near

PAPER_PAIRS = 427_187_000


def time_call(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def run_curation(directory, sources, settings):
    return build_stage(plan_curation(Path(tempfile.mkdtemp(dir=directory)), sources, settings), count_cores())


def count_agreement(our_result, peer_result):
    return {
        "kept_by_both": len(our_result & peer_result),
        "only_by_us": len(our_result - peer_result),
        "only_by_peer": len(peer_result - our_result),
    }


def measure_peers(data, directory):
    """Time each tool from Moses files to kept rows on the same cores, without language identification or imports."""
    frames = corpora.read_corpora(data)
    sources = [corpora.write_source(directory, code, [frame]) for code, frame in frames.items()]
    test_sets = [str(data / f"flores200/devtest/{language(code).nllb}.devtest") for code in ("eng", *frames)]
    full_settings, exact_only_settings = Curation(lid="none", test_sets=test_sets), Curation(lid="none", near=None)
    run_curation(directory, sources[:1], full_settings)  # compiles the kernels
    with curate_peers.start_workers(count_cores()) as pool:
        our_result, our_seconds = time_call(run_curation, directory, sources, full_settings)
        peer_result, datasketch_seconds = time_call(curate_peers.run_datasketch, pool, sources, test_sets)
        exact_only_result, exact_only_seconds = time_call(run_curation, directory, sources, exact_only_settings)
        files, opus_seconds = time_call(curate_peers.run_opusfilter, pool, sources)
    opus_pairs = {pair for paths in files for pair in zip(*map(curate_peers.read_lines, paths), strict=True)}
    pair_count = sum(map(len, frames.values()))
    our_rows = set(our_result.read_table("kept").select("source", "row").rows())
    our_pairs = set(exact_only_result.read_table("kept").select("src", "tgt").rows())
    comparisons = {
        "datasketch": (our_seconds, datasketch_seconds, count_agreement(our_rows, peer_result)),
        "opusfilter": (exact_only_seconds, opus_seconds, count_agreement(our_pairs, opus_pairs)),
    }
    results, ratios = {}, {}
    for peer, (seconds, peer_seconds, agreement) in comparisons.items():
        rates = {"ours_per_second": round(pair_count / seconds), "peer_per_second": round(pair_count / peer_seconds)}
        results[peer] = {"pairs": pair_count} | rates | agreement
        ratios[peer] = round(peer_seconds / seconds, 1)
    return results | {"ratios": ratios}


def measure_near_duplicates(data, directory):
    sources = [corpora.write_source(directory, code, [frame]) for code, frame in corpora.read_corpora(data).items()]
    kept = run_curation(directory, sources, Curation(lid="none", near=None)).read_table("kept")
    return near.compare_tools(kept.sort("place").head(100_000))


def _measure_stages(store, sources, settings):
    final_stage, seconds = plan_curation(store, sources, settings), Counter()
    for stage in get_lineage(final_stage):
        seconds[stage.kind] += time_call(build_stage, stage, count_cores())[1]
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak_line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return {
        "seconds": round(seconds.total(), 1),
        "by_stage": {kind: round(value, 1) for kind, value in seconds.items()},
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime),
        "peak_gb": round(int(peak_line.split()[1]) * 1024 / 1e9, 2),
        "input_gb": round(sum(Path(file).stat().st_size for source in sources for file in source.files) / 1e9, 2),
        "store_gb": round(sum(file.stat().st_size for file in store.rglob("*")) / 1e9, 2),
        "outcomes": dict(
            final_stage.artifact.get_counts().group_by("outcome").agg(pl.sum("rows")).sort("outcome").rows()
        ),
    }


def measure_size(data, directory, row_count):
    """Measure the default curation in a new process, with human data and all of Flores as test sets."""
    frames = corpora.read_corpora(data)
    total_count = sum(map(len, frames.values()))
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        sources, preceding_count = [], 0
        for seed, (code, frame) in enumerate(frames.items()):
            source_count = (
                row_count * (preceding_count + len(frame)) // total_count - row_count * preceding_count // total_count
            )
            preceding_count += len(frame)
            human = [str(data / f"flores200/dev/{language(side).nllb}.dev") for side in ("eng", code)]
            sources.append(
                corpora.write_source(
                    Path(temporary_directory), code, corpora.recombine_pairs(frame, source_count, seed)
                )
            )
            sources.append(Source(name=f"flores/{code}", role="human", files=human, src="eng", tgt=code))
        settings = Curation(test_sets=[str(data / "flores200" / split) for split in ("dev", "devtest")])
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            return executor.submit(_measure_stages, Path(temporary_directory, "store"), sources, settings).result()


def measure_scaling(data, directory):
    measure_size(data, directory, 20_000)  # compiles the kernels
    small, large = (measure_size(data, directory, row_count) for row_count in (1_000_000, 10_000_000))
    scale_factor = PAPER_PAIRS / 10_000_000
    paper_estimate = {
        "core_hours": round(scale_factor * large["seconds"] * count_cores() / 3600, 1),
        "store_gb": round(scale_factor * large["store_gb"]),
    }
    return {
        "1M": small,
        "10M": large,
        "time_ratio": round(large["seconds"] / small["seconds"], 1),
        "427M_estimate": paper_estimate,
    }


BENCHMARKS = {"peers": measure_peers, "near": measure_near_duplicates, "scale": measure_scaling}

if __name__ == "__main__":
    ratios = {}
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"Measuring {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as temporary_directory:
            result = BENCHMARKS[name](corpora.get_data_directory(), Path(temporary_directory))
        ratios |= result.pop("ratios", {})
        print(json.dumps({name: result}), flush=True)
    print(json.dumps({"name": "curate", "ratios": ratios}))
