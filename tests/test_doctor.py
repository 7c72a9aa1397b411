"""`afrislm doctor` passes on a healthy machine, and finds each fault that is injected."""

import os
import signal
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import yaml

from afrislm import devices
from afrislm.assets import SAMPLE
from afrislm.devices import Driver
from afrislm.errors import UserError
from afrislm.quality import comet, embedding, metricx
from afrislm.quality.untrained import untrained_comet
from afrislm.runs import check, doctor
from afrislm.runs.check import CheckWarning, sample_sources
from afrislm.runs.doctor import IsolatedRunner, diagnose, run_check
from afrislm.runs.recipe import load_recipe
from afrislm.translate import decode
from afrislm.translate.ct2 import CTranslate2
from afrislm.translate.untrained import sample_pairs, save_tiny_llama, save_tiny_nllb
from afrislm.workers import get_worker_environment

PLUGIN_SOURCE = """
import numpy as np

class Identifier:
    def __init__(self, probability):
        self.value = probability
    def knows(self, lang):
        return True
    def probability(self, texts, lang):
        return np.full(len(texts), self.value)
"""


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("AFRISLM_PLAN_DEVICE", "cpu")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))


def write_recipe(directory):
    """A recipe with a tiny model in each role, one estimator that does not exist and one source that does not."""
    chat_model, estimator = str(save_tiny_llama(directory / "chat")), str(untrained_comet(directory / "comet"))
    teacher = save_tiny_nllb(directory / "nllb", sample_pairs("human").head(8), steps=30)
    (directory / "identifier.py").write_text(PLUGIN_SOURCE)
    pair = {"src": "eng", "tgt": "hau"}
    recipe = {
        "sources": [
            {"name": "web", "role": "pool", **pair, "files": str(SAMPLE / "pool.eng-hau.tsv")},
            {"name": "missing", "role": "pool", **pair, "files": "missing.tsv"},
            {"name": "clean", "role": "human", **pair, "files": str(SAMPLE / "human.tsv")},
            {"name": "test", "role": "benchmark", **pair, "files": str(SAMPLE / "test.tsv")},
        ],
        "curate": {
            "lid": {"use": "identifier.py:Identifier", "probability": 0.1},
            "near": {"unit": "tokens", "tokenizer": chat_model},
        },
        "score": {"estimators": [{"use": "metricx", "model": "./absent"}, {"use": "africomet", "model": estimator}]},
        "mixes": {
            "synthetic": {
                "sources": [{"name": "news", "src": "eng", "files": str(SAMPLE / "mono.eng.txt")}],
                "synthesize": {"teacher": {"use": "nllb", "model": str(teacher)}, "languages": ["hau"]},
            },
            "chats": {"sources": [{"name": "chats", "chat": True, "files": str(SAMPLE / "chats.jsonl")}]},
        },
        "train": {"model": chat_model},
        "evaluate": {"systems": [chat_model], "metrics": [{"use": "comet22", "model": estimator}]},
    }
    (directory / "recipe.yaml").write_text(yaml.safe_dump(recipe))


@pytest.mark.integration
def test_healthy_machine_without_a_gpu_passes_offline(cli, tmp_path):
    *lines, summary = cli("doctor", "--store", "store").splitlines()
    assert summary.startswith(f"All {len(lines)} checks passed") and "There is no GPU" in summary
    for name in doctor.list_device_checks():
        assert sum(line.split(None, 2)[:2] == ["ok", "cpu"] and f" {name}  " in line for line in lines) >= 1
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


@pytest.mark.integration
def test_recipe_models_are_checked_and_a_failure_does_not_skip_other_checks(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "list_device_checks", dict)
    write_recipe(tmp_path)
    table = diagnose("recipe.yaml", ["train.precision=float32"])
    results = {name.replace(f"{tmp_path}/", ""): (status, detail) for name, _, status, detail in table.iter_rows()}
    assert {name for name, (status, _) in results.items() if status == "failed"} == {
        "source missing",
        "estimator ./absent",
    }
    assert results["identifier identifier.py:Identifier"][0] == "warning"
    assert results["estimator comet"][1].startswith("12 pairs score") and results["metric comet"][0] == "ok"
    assert results["teacher nllb"][1].startswith("4 translations") and results["system chat"][0] == "ok"
    assert "on 4 examples" in results["student chat"][1] and "in float32" in results["student chat"][1]
    assert results["tokenizer chat"][1].startswith("16 texts")


def test_every_model_of_the_paper_has_a_check():
    names = [name for name, _, _ in check.list_model_checks(load_recipe("paper"))]
    expected = {"identifier paper", "teacher nllb", "estimator metricx", "metric comet22", "student Qwen/Qwen3.5-4B"}
    assert expected <= set(names) and len(names) == len(set(names))


def test_corpus_samples_cover_each_language():
    _, rows = sample_sources(load_recipe("sample"))
    assert rows.filter(source="web").select("src_lang", "tgt_lang").n_unique() == 4
    assert rows["source"].value_counts()["count"].to_list() == [8] * 4


def test_an_old_driver_fails_the_command_and_the_other_checks_still_run(cli, monkeypatch, capsys):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setattr(devices, "_query_library", lambda library: 0)
    monkeypatch.setattr(devices, "_query_nvml", lambda: Driver(8, "470.82.01", "11.4"))
    monkeypatch.setattr(doctor, "list_device_checks", dict)
    with pytest.raises(SystemExit, match="2 of 5 checks failed: driver, PyTorch; driver, CTranslate2"):
        cli("doctor")
    output = capsys.readouterr().out
    assert "Upgrade the driver" in output and "disk, Hub cache" in output


def test_set_requires_a_recipe(cli):
    with pytest.raises(SystemExit, match="--set changes a recipe"):
        cli("doctor", "--set", "train.epochs=2")


def inject_fault(fault, device, directory):
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "warning":
        raise CheckWarning("Slow.")
    time.sleep(600 if fault == "hang" else 0)
    return f"{os.getpid()} {os.environ['CUDA_VISIBLE_DEVICES']}"


@pytest.mark.integration
def test_a_crash_or_a_hang_fails_only_its_own_check():
    runner = IsolatedRunner(["cpu"])
    try:
        timeouts = {"crash": 120, "warning": 120, "hang": 0.5}
        crash, warning, hang = (
            next(runner.run(name, partial(inject_fault, name), timeouts[name])) for name in timeouts
        )
    finally:
        runner.close()
    assert (crash.status, warning.status, hang.status) == ("failed", "warning", "failed")
    assert "killed by signal 9" in crash.detail and "timed out" in hang.detail


def reverse_results(function):
    return lambda *arguments, **options: function(*arguments, **options)[::-1].copy()


@pytest.mark.parametrize(
    ("check", "target", "name", "wrap"),
    [
        (doctor.check_comet, comet.CometEngine, "score", reverse_results),
        (doctor.check_metricx, metricx.MetricXEngine, "score", reverse_results),
        (doctor.check_embedding, embedding.EmbeddingEngine, "score", reverse_results),
        (
            doctor.check_generation,
            decode,
            "_expand_cache",
            lambda expand: lambda cache, rows, capacity: expand(cache, rows.flip(0), capacity),
        ),
        (partial(doctor.check_nllb, engine_type=CTranslate2), CTranslate2, "translate_mixed", reverse_results),
    ],
    ids=["comet", "metricx", "embedding", "generation", "nllb"],
)
def test_incorrect_engine_output_fails_its_check(tmp_path, monkeypatch, check, target, name, wrap):
    monkeypatch.setattr(target, name, wrap(getattr(target, name)))
    with pytest.raises(UserError, match="Do not trust this engine"):
        check("cpu", tmp_path)


@pytest.mark.parametrize(("torch_speed", "expected"), [(900.0, "torch"), (100.0, "ctranslate2")])
def test_the_faster_nllb_engine_is_recommended(tmp_path, monkeypatch, torch_speed, expected):
    monkeypatch.setattr(doctor, "compare_engines", lambda device: {"torch": torch_speed, "ctranslate2": 400.0})
    monkeypatch.setattr(doctor, "COMPARISON_DISK_BYTES", 0)
    assert f"engine: {expected}}}" in doctor.recommend_nllb_engine("cuda:0", tmp_path)
    monkeypatch.setattr(doctor, "COMPARISON_DISK_BYTES", 1e30)
    with pytest.raises(CheckWarning, match="Set TMPDIR"):
        doctor.recommend_nllb_engine("cuda:0", tmp_path)


def test_each_gpu_is_checked_alone_and_then_all_together(monkeypatch):
    def describe_worker(runner, name, function):
        environments = (get_worker_environment(device, 1) for device in runner.devices)
        return [(name, environment["CUDA_VISIBLE_DEVICES"]) for environment in environments]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setattr(IsolatedRunner, "run", describe_worker)
    assert list(doctor._check_devices(["cuda:0", "cuda:1"])) == [
        *((name, gpu) for name in doctor.list_device_checks() for gpu in "46"),
        *[("worker processes", "4,6"), ("distributed training", "4,6"), ("NLLB speed", "4")],
    ]


@pytest.mark.integration
def test_multi_device_checks_pass(tmp_path):
    assert "relative error" in doctor.check_workers(["cpu", "cpu"], tmp_path / "workers")
    assert doctor.check_training("cpu", tmp_path / "training", rank_count=2).endswith("ranks: 2")


@pytest.mark.parametrize(
    ("cgroups", "limit_file"),
    [("0::/slurm/job/step", "slurm/job/memory.max"), ("3:cpu:/\n2:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_memory_is_limited_by_the_cgroup(tmp_path, monkeypatch, cgroups, limit_file):
    monkeypatch.setattr(doctor, "CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(doctor, "CGROUP_DIRECTORY", tmp_path)
    (tmp_path / limit_file).parent.mkdir(parents=True)
    for name, text in {"cgroup": cgroups, "memory.max": "max\n", limit_file: "500000000\n"}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=r"of 500 MB \(the cgroup's limit\)"):
        doctor.check_memory()


@pytest.mark.parametrize(
    ("free_bytes", "may_be_read_only", "status"),
    [(1e12, False, "ok"), (1e10, False, "warning"), (1e8, False, "failed"), (1e8, True, "warning")],
)
def test_disk_space_is_checked_without_creating_the_directory(
    tmp_path, monkeypatch, free_bytes, may_be_read_only, status
):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=free_bytes))
    check = partial(doctor.check_disk, tmp_path / "new/store", "--store", may_be_read_only)
    assert run_check("disk", None, check).status == status and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("free_bytes", "status"), [(84e9, "ok"), (20e9, "warning")])
def test_a_gpu_that_another_process_uses_is_a_warning(monkeypatch, free_bytes, status):
    monkeypatch.setattr(doctor, "initialize_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes, 85e9))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA H100")
    result = run_check("device", "cuda:0", partial(doctor.check_device, "cuda:0"))
    assert result.status == status and result.detail.startswith("NVIDIA H100, sm_90")
