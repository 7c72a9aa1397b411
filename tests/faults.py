"""A small recipe, and fault injection into the writes of its kernels."""

import errno
import json
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

from afrislm.assets import SAMPLE
from afrislm.runs.plan import plan
from afrislm.runs.record import record_run
from afrislm.store.artifact import PartitionOutput
from afrislm.store.stage import build_stage


def write_curation_recipe(directory, name="tiny", **curate):
    """Write a curation-only recipe with three sources, so that most stages have three partitions."""
    files = [
        ("eng", "hau", "pool.eng-hau.tsv"),
        ("eng", "amh", "pool.eng-amh.jsonl"),
        ("yor", "eng", "pool.yor-eng.jsonl"),
    ]
    sources = [
        {"name": file, "role": "pool", "src": src, "tgt": tgt, "files": str(SAMPLE / file)} for src, tgt, file in files
    ]
    text = json.dumps({"sources": sources, "score": None, "curate": {"lid": "none", "near": None, **curate}})
    (path := directory / f"{name}.yaml").write_text(text, encoding="utf-8")
    return path


def record_and_build(path, store, last_kind="curate"):
    """Record a run, and build it in this process up to the stage `last_kind`."""
    recipe_plan = plan(path, (), store)
    record_run(recipe_plan)
    build_stage(recipe_plan.get_stage(last_kind))
    return recipe_plan


def enable_fault_injection(directory, monkeypatch):
    """Return a directory in which a file `<kind>-<partition>` makes one write of a later kernel fail.

    The file's content is the fault: `kill`, `hang` or `full`. It is deleted when the fault is injected.
    """
    (startup := directory / "ipython/profile_default/startup").mkdir(parents=True)
    code = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import faults; faults.patch_writes()"
    (startup / "inject_faults.py").write_text(code)
    (trigger_directory := directory / "triggers").mkdir()
    monkeypatch.setenv("IPYTHONDIR", str(directory / "ipython"))
    monkeypatch.setenv("FAULT_TRIGGERS", str(trigger_directory))
    return trigger_directory


def patch_writes():
    original_create_file = PartitionOutput.create_file

    @contextmanager
    def create_file(self, name):
        with original_create_file(self, name) as path:
            yield path
            partition_index = int(self.partition_name.replace("final", "-1"))
            trigger = Path(os.environ["FAULT_TRIGGERS"], f"{self.directory.parent.name}-{partition_index}")
            if trigger.exists():
                fault = trigger.read_text()
                os.truncate(path, path.stat().st_size // 2)
                trigger.unlink()
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                if fault == "hang":
                    time.sleep(900)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    PartitionOutput.create_file = create_file
