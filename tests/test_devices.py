"""A GPU that cannot be initialised is one error, whichever stage chooses the device."""

import json
import os
import shutil
import subprocess
import sys

import polars as pl
import pytest
import torch

from afrislm import devices
from afrislm.devices import Driver, count_gpus, initialize_device, read_driver, select_devices
from afrislm.errors import UserError
from afrislm.quality.neural import Comet, MetricX
from afrislm.quality.untrained import untrained_comet
from afrislm.train.sft import launch_job
from afrislm.translate.causal_lm import ChatModel
from afrislm.translate.ct2 import CTranslate2

PAIRS = pl.DataFrame({"src": ["Water"], "tgt": ["Maji"]})
# A stub of the two libraries of driver 470, which supports CUDA 11.4.
OLD_DRIVER_SOURCE = """
#include <string.h>
int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 8; return 0; }
int nvmlSystemGetDriverVersion(char *version, unsigned size) { strncpy(version, "470.82.01", size); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 11040; return 0; }
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 11040; return 0; }
"""
QUERY_SCRIPT = """
import json, torch
from afrislm.devices import count_gpus
messages = []
for library in ("torch", "ctranslate2"):
    try:
        count_gpus(library)
    except ValueError as error:
        messages.append(str(error))
print(json.dumps([torch.cuda.device_count(), *messages]))
"""


@pytest.fixture(autouse=True)
def clear_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "CUDA_VISIBLE", "AFRISLM_PLAN"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def old_driver(monkeypatch):
    monkeypatch.setattr(devices, "_query_library", lambda library: 0)
    monkeypatch.setattr(devices, "_query_nvml", lambda: Driver(8, "470.82.01", "11.4"))


@pytest.mark.skipif(not (shutil.which("cc") and torch.version.cuda), reason="needs a C compiler and a CUDA build")
def test_the_real_libraries_raise_on_an_old_driver(tmp_path):
    (tmp_path / "driver.c").write_text(OLD_DRIVER_SOURCE)
    for name in ("libnvidia-ml.so.1", "libcuda.so.1"):
        subprocess.run(["cc", "-shared", "-fPIC", "-o", name, "driver.c"], cwd=tmp_path, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    process = subprocess.run([sys.executable, "-c", QUERY_SCRIPT], env=environment, capture_output=True, check=True)
    nvml_count, torch_message, ctranslate2_message = json.loads(process.stdout)
    assert nvml_count == 8 and not process.stderr
    assert f"built for CUDA {torch.version.cuda}" in torch_message and "too old" in torch_message
    assert "CTranslate2" in ctranslate2_message and "Upgrade the driver to 525" in ctranslate2_message
    assert all("driver 470.82.01 (CUDA up to 11.4)" in message for message in (torch_message, ctranslate2_message))


@pytest.mark.parametrize(
    "stage",
    [
        lambda model: Comet(model).score(PAIRS),
        lambda model: Comet(model, backend="unbabel").score(PAIRS),
        lambda model: MetricX(model).score(PAIRS),
        lambda model: ChatModel(model).translate(["Water"], "eng", "swh"),
        lambda model: CTranslate2(model).translate(["Water"], "eng", "swh"),
        lambda model: launch_job(None),
    ],
    ids=["comet", "unbabel", "metricx", "chat", "ctranslate2", "training"],
)
def test_no_stage_falls_back_to_the_cpu(old_driver, tmp_path, stage):
    with pytest.raises(UserError, match=r"cannot initialise the GPU with NVIDIA driver 470\.82\.01.*CUDA_VISIBLE"):
        stage(str(tmp_path))


@pytest.mark.parametrize(
    ("environment", "is_hidden"),
    [
        ({"CUDA_VISIBLE_DEVICES": ""}, True),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, True),
        ({"CUDA_VISIBLE_DEVICES": "NoDevFiles", "SLURM_JOB_ID": "1"}, True),
        ({"SLURM_JOB_ID": "1"}, True),
        ({"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "0"}, False),
        ({"SLURM_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": "0,1"}, False),
        ({"CUDA_VISIBLE_DEVICES": "GPU-8932f937"}, False),
    ],
)
def test_hidden_gpus_select_the_cpu_without_an_error(old_driver, monkeypatch, environment, is_hidden):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if is_hidden:
        assert select_devices() == ["cpu"]
    else:
        with pytest.raises(UserError, match="cannot initialise"):
            select_devices()


def test_an_explicit_cpu_device_ignores_the_driver(old_driver, tmp_path):
    assert Comet(untrained_comet(tmp_path), devices=["cpu"]).score(PAIRS).shape == (1, 1)


@pytest.mark.parametrize(
    ("build_cuda", "driver", "remedy"),
    [
        ("13.2", "550.54.15", "Upgrade the driver to 580 or later"),
        (None, "580.65.06", "built without CUDA.*Install a CUDA build"),
        ("13.2", "580.65.06", "Check that `nvidia-smi` works.*CUDA_VISIBLE_DEVICES is '9', of 2 GPUs"),
    ],
)
def test_the_error_suggests_the_remedy_for_its_cause(old_driver, monkeypatch, build_cuda, driver, remedy):
    monkeypatch.setattr(torch.version, "cuda", build_cuda)
    monkeypatch.setattr(devices, "_query_nvml", lambda: Driver(2, driver))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "9")
    with pytest.raises(UserError, match=remedy):
        count_gpus()


def test_without_nvml_the_kernel_modules_files_are_read(old_driver, monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_query_nvml", lambda: None)
    monkeypatch.setattr(devices, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(devices, "DRIVER_VERSION_FILE", tmp_path / "version")
    assert read_driver() == Driver(0) and select_devices() == ["cpu"]
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat Aug 19 2023")
    for name in ("nvidia0", "nvidia1", "nvidiactl"):
        (tmp_path / name).touch()
    assert read_driver() == Driver(2, "535.104.05")

    def deny_access(path, flags):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", deny_access)
        assert select_devices() == ["cpu"]


def test_every_visible_gpu_is_selected(monkeypatch):
    monkeypatch.setattr(devices, "_query_library", lambda library: 2)
    assert select_devices() == ["cuda:0", "cuda:1"]
    assert select_devices("cuda") == ["cuda:0"] and select_devices(["cuda:1", "cpu"]) == ["cuda:1", "cpu"]
    with pytest.raises(UserError, match="Unknown device 'cuda:2'"):
        select_devices(["cuda:2"])


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        ("no kernel image is available", "driver 470.*: CUDA error: no kernel image"),
        ("out of memory", "no free memory"),
    ],
)
def test_a_failed_test_kernel_raises_a_user_error(old_driver, monkeypatch, cause, message):
    def fail_kernel(*arguments, **options):
        raise RuntimeError(f"CUDA error: {cause}\nA page of advice.")

    monkeypatch.setattr(torch, "ones", fail_kernel)
    with pytest.raises(UserError, match=message):
        initialize_device("cuda:0")
