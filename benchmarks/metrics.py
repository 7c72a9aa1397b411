"""Corpus chrF++ and BLEU beside the `sacrebleu` command, by the CPU time of the whole process.

    python -m benchmarks.metrics [--lines 100000]

The rows are real outputs and references from WMT21 Hausa and MAFAND-MT. There are fewer than 100,000, so each is
numbered: sacrebleu caches the tokens of a repeated line, which a test set does not have.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

from afrislm.evaluate.metrics import read_segments
from benchmarks.corpora import get_data_directory

SACREBLEU_FLAGS = {"chrf++": ["-m", "chrf", "--chrf-word-order", "2"], "bleu": ["-m", "bleu"]}


def read_rows(data_directory: Path) -> list[tuple[str, str]]:
    wmt, files = data_directory / "wmt21-hausa/txt", []
    for direction in ("en-ha", "ha-en"):
        (reference,) = wmt.glob(f"references/*.{direction}.*")
        files += [(output, reference) for output in sorted(wmt.glob(f"system-outputs/*.{direction}.*"))]
    for code in ("hau", "swa", "yor", "zul"):
        directory = data_directory / "mafand-system-outputs" / code
        outputs = [file for file in sorted(directory.glob("*_en_*")) if "flores" not in file.name]
        files += [(output, directory / f"test.{code}") for output in outputs if f"_en_{code[:2]}" in output.name]
    return [row for pair in files for row in zip(*map(read_segments, pair), strict=True)]


def time_command(directory: Path, program: str, *arguments: str) -> tuple[float, dict]:
    """The CPU seconds of a command, and its JSON output."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [Path(sys.executable).with_name(program), *arguments]
    output = subprocess.run(command, cwd=directory, check=True, capture_output=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, json.loads(output)


def measure_metric(directory: Path, metric: str) -> dict[str, float]:
    flags = ["evaluate", "--hyp", "hyp", "--ref", "ref", "--json", "--metrics", metric]
    seconds, result = time_command(directory, "afrislm", *flags)
    peer_flags = ["ref", "-i", "hyp", "-w", "10", *SACREBLEU_FLAGS[metric]]
    peer_seconds, peer_result = time_command(directory, "sacrebleu", *peer_flags)
    if abs(result[metric]["score"] - peer_result["score"]) > 1e-9:
        sys.exit(f"{metric} differs: {result[metric]['score']} and sacrebleu's {peer_result['score']}.")
    ratio = peer_seconds / seconds
    return {"seconds": round(seconds, 2), "sacrebleu_seconds": round(peer_seconds, 2), "ratio": round(ratio, 2)}


def measure_size(rows: list[tuple[str, str]], line_count: int) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for file, texts in zip(("hyp", "ref"), zip(*islice(cycle(rows), line_count), strict=True), strict=True):
            lines = (f"{number} {text}\n" for number, text in enumerate(texts))
            (directory / file).write_text("".join(lines), encoding="utf-8")
        results = {metric: measure_metric(directory, metric) for metric in SACREBLEU_FLAGS}
    print(f"{line_count:,} lines: {results}", file=sys.stderr)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lines", type=int, default=100_000)
    line_count, rows = parser.parse_args().lines, read_rows(get_data_directory())
    small, large = measure_size(rows, 1000), measure_size(rows, line_count)
    ratios = {f"sacrebleu {metric}": result["ratio"] for metric, result in large.items()}
    print(json.dumps({"name": "metrics", "ratios": ratios, "lines": line_count, "large": large, "small": small}))
