"""Shared by the parts of the GPU benchmark: exclusive device access, timing, profiling and error collection."""

import gc
import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch


def synchronize_clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class Session:
    def __init__(self, name: str, is_tiny: bool, should_profile: bool) -> None:
        self.name, self.is_tiny, self.should_profile, self.start = name, is_tiny, should_profile, time.monotonic()
        self.device, self.errors = "cuda:0" if torch.cuda.is_available() else "cpu", {}

    def log_progress(self, text: str) -> None:
        print(f"[{time.monotonic() - self.start:4.0f} s] {self.name}: {text}", file=sys.stderr, flush=True)

    def wait_for_exclusive_access(self) -> None:
        """Return once no other part uses the machine."""
        release_memory()
        self.log_progress("ready")
        print(json.dumps({"message": {"is_ready": True}}), flush=True)
        if not sys.stdin.readline():
            sys.exit("The benchmark was stopped.")

    def send_result(self, result: dict) -> None:
        device = "CPU" if self.device == "cpu" else torch.cuda.get_device_name()
        device += ", tiny models: not a result" if self.is_tiny else ""
        print(json.dumps({"message": result | {"device": device, "errors": self.errors}}), flush=True)

    def run_trial(self, label: str, function: Callable[[], Any]) -> Any:
        """A peer's result, or None. Running out of memory only rules a setting out, and any other error is reported."""
        try:
            return function()
        except Exception as error:
            self.log_progress(f"{label} failed: {error!r:.200}")
            if "out of memory" not in str(error):
                traceback.print_exc()
                self.errors[f"{self.name}, {label}"] = f"{error!r:.200}"
            return None
        finally:
            release_memory()

    def measure_rate(self, label: str, function: Callable[[], Any], item_count: int, repeats: int = 2) -> float:
        """Items per second, in the fastest of `repeats` calls."""
        rates = []
        for _ in range(1 if self.is_tiny else repeats):
            start = synchronize_clock()
            function()
            rates.append(item_count / (synchronize_clock() - start))
        self.log_progress(f"{label}: {', '.join(f'{rate:,.0f}' for rate in rates)} per second")
        return max(rates)

    @cached_property
    def peak_flops(self) -> float:
        """The rate of one large bfloat16 matrix product on random data."""
        size, seconds = 64 if self.is_tiny else 8192, []
        matrix = torch.randn(size, size, dtype=torch.bfloat16, device=self.device)
        for _ in range(11):
            start = synchronize_clock()
            for _ in range(5):
                matrix @ matrix
            seconds.append(synchronize_clock() - start)
        return 10 * size**3 / statistics.median(seconds)

    def compute_utilisation(self, flops: float) -> float:
        """`flops`, the necessary operations per second, as a fraction of `peak_flops`."""
        self.log_progress(f"{flops / 1e12:.0f} of {self.peak_flops / 1e12:.0f} TFLOP/s")
        return round(flops / self.peak_flops, 3)

    def print_profile(self, label: str, function: Callable[[], Any]) -> None:
        """With --profile, the GPU kernels that take the most time in `function`."""
        if not self.should_profile or self.device == "cpu":
            return
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            start = synchronize_clock()
            function()
            seconds = synchronize_clock() - start
        kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
        busy_seconds = sum(kernel.self_device_time_total for kernel in kernels) / 1e6
        self.log_progress(f"{label}: the GPU was busy for {busy_seconds:.3f} of {seconds:.3f} s")
        for kernel in kernels[:32]:
            milliseconds = kernel.self_device_time_total / 1e3
            print(f"{milliseconds:9.1f} ms {kernel.count:6} × {kernel.key[:150]}", file=sys.stderr)
