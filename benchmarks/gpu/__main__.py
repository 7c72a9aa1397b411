"""The GPU tests, and all four engines beside their best peers. `make bench-gpu`, or `python -m benchmarks.gpu [PART]…`

Needs one GPU with 80 GB, 64 GB of host memory and 30 GB of temporary disk, and downloads nothing: the weights are
random, at the real shapes. Each part is a separate process, so a failure or hang affects no other. They all build
their models and compile at once, beside the tests, and are then timed one at a time. The last line is the result.
"""

import argparse
import importlib
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ENGINES = ("score", "generate", "synthesize", "train")  # the last two need the memory that the others hold
PREPARATION_TIMEOUT, TIMING_TIMEOUT, TOTAL_TIMEOUT = 300, 150, 580  # seconds
ROOT = Path(__file__).parents[2]


class PartProcess:
    """One engine's benchmark, or the tests."""

    def __init__(self, name: str, flags: list[str]) -> None:
        arguments = ["benchmarks.gpu", "--worker", name, *flags]
        arguments = ["pytest", "-q", "-n", "4", "tests/test_gpu.py"] if name == "tests" else arguments
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.name = name
        self.process = subprocess.Popen([sys.executable, "-m", *arguments], **pipes, text=True, cwd=ROOT)

    def read_message(self, timeout: float) -> dict:
        """The next JSON line, or an error. For the tests, pytest's summary."""
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(self._read_until_message)
            try:
                return future.result(timeout)
            except TimeoutError:
                self.stop()
                return {"error": "timed out"}

    def _read_until_message(self) -> dict:
        line = ""
        for line in self.process.stdout:
            if line.startswith('{"message": '):
                return json.loads(line)["message"]
            print(line, end="", file=sys.stderr, flush=True)
        if exit_code := self.process.wait():
            return {"error": f"exited with code {exit_code}. {line}".strip()}
        return {"summary": line.strip()}

    def stop(self) -> None:
        import psutil

        if self.process.poll() is None:
            for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                process.kill()
        self.process.wait()


def run_parts(names: list[str], flags: list[str]) -> dict[str, dict]:
    parts, start = [PartProcess(name, flags) for name in names], time.monotonic()

    def get_seconds_left(timeout: float) -> float:
        return max(0.5, start + timeout - time.monotonic())

    try:
        results = {part.name: part.read_message(get_seconds_left(PREPARATION_TIMEOUT)) for part in parts}
        for part in parts:
            if results[part.name].get("is_ready"):
                print(file=part.process.stdin, flush=True)
                results[part.name] = part.read_message(min(TIMING_TIMEOUT, get_seconds_left(TOTAL_TIMEOUT)))
                part.stop()
            print(json.dumps({part.name: results[part.name]}), flush=True)
    finally:
        for part in parts:
            part.stop()
    return results


def summarize_results(results: dict[str, dict]) -> dict:
    def merge_field(key: str) -> dict:
        return {name: value for result in results.values() for name, value in result.get(key, {}).items()}

    errors = {name: result["error"] for name, result in results.items() if "error" in result}
    return {
        "name": "gpu",
        "device": next((result["device"] for result in results.values() if "device" in result), None),
        "ratios": merge_field("ratios"),
        "utilisation": merge_field("utilisation"),
        "tests": results.get("tests", {}).get("summary"),
        "errors": errors | merge_field("errors"),
    }


def run_worker(name: str, is_tiny: bool, should_profile: bool) -> None:
    from afrislm.translate.models import silence_transformers
    from benchmarks.gpu.session import Session

    session = Session(name, is_tiny, should_profile)
    with silence_transformers():
        session.send_result(importlib.import_module(f"benchmarks.gpu.{name}").measure_engine(session))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"tests, {', '.join(ENGINES)}; by default all")
    parser.add_argument("--tiny", action="store_true", help="only check the scripts, with tiny models, on any device")
    parser.add_argument("--profile", action="store_true", help="also print where our engines spend their time")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        sys.exit(run_worker(options.worker, options.tiny, options.profile))
    if unknown := set(options.parts) - {"tests", *ENGINES}:
        parser.error(f"unknown part {min(unknown)!r}")

    from afrislm.devices import count_gpus

    if not options.tiny and count_gpus() != 1:
        sys.exit("Exactly one GPU must be visible: set CUDA_VISIBLE_DEVICES. To check only the scripts, add --tiny.")
    start, flags = time.monotonic(), [flag for flag in ("--tiny", "--profile") if flag in sys.argv]
    summary = summarize_results(run_parts(options.parts or ["tests", *ENGINES], flags))
    print(json.dumps(summary | {"seconds": round(time.monotonic() - start)}))
    sys.exit(bool(summary["errors"]))
