"""Interleaved timing of several engines, so that a change in the machine's speed affects them equally."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from afrislm.acceleration import Workload, get_processor_name, measure_onednn_speedup, select_cpu_backend

Run = Callable[[], tuple[float, Any]]  # returns the measured seconds, and a result


def time_call(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def time_interleaved(runs: Mapping[str, Run], repeats: int) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """The seconds of each run in each of `repeats` rounds, and its last result. Odd rounds go in reverse order."""
    seconds, results = {name: [] for name in runs}, {}
    for repeat in range(repeats):
        for name in reversed(runs) if repeat % 2 else runs:
            elapsed, results[name] = runs[name]()
            seconds[name].append(elapsed)
            print(f"round {repeat + 1} of {repeats}, {name}: {elapsed:.1f} s", file=sys.stderr, flush=True)
    return seconds, results


def compute_speedup(seconds: list[float], peer_seconds: list[float]) -> dict[str, Any]:
    """The median and the range, over the rounds, of our throughput divided by the peer's."""
    ratios = [round(peer / elapsed, 2) for elapsed, peer in zip(seconds, peer_seconds, strict=True)]
    return {"ratio": round(statistics.median(ratios), 2), "ratio_range": [min(ratios), max(ratios)]}


def describe_machine(workload: Workload) -> dict[str, Any]:
    """The processor, the threads, and the CPU back end chosen for `workload`. Also printed on standard error."""
    thread_count = torch.get_num_threads()
    machine = {"processor": get_processor_name(), "threads": thread_count, "backend": select_cpu_backend(workload)}
    if torch.backends.mkldnn.is_available():
        machine["onednn_speedup"] = round(measure_onednn_speedup(workload, thread_count), 2)
    print(", ".join(f"{key}: {value}" for key, value in machine.items()), file=sys.stderr, flush=True)
    return machine
