"""The choice between oneDNN and plain PyTorch for linear layers on a CPU."""

import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from afrislm import acceleration
from afrislm.acceleration import OneDnnLinear, measure_onednn_speedup, select_cpu_backend
from afrislm.errors import UserError
from afrislm.quality.encoders import FrozenLinear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 70), st.booleans())
def test_onednn_equals_float64_within_rounding(row_count, in_features, out_features, has_bias):
    torch.manual_seed(0)
    x, weight = torch.randn(in_features, row_count).T, torch.randn(out_features, in_features)
    bias = torch.randn(out_features) if has_bias else None
    expected = x.double() @ weight.double().T + (bias if has_bias else 0)
    torch.testing.assert_close(OneDnnLinear(weight, bias)(x), expected.float(), atol=3e-5, rtol=0)


@pytest.mark.parametrize("workload", ["scoring", "generation"])
@pytest.mark.parametrize(("slowed", "expected"), [("pytorch", "onednn"), ("onednn", "pytorch")])
def test_the_measurement_finds_the_faster_backend(monkeypatch, workload, slowed, expected):
    def busy_wait(*arguments, **options):
        deadline = time.thread_time() + 0.002
        while time.thread_time() < deadline:
            pass

    targets = {"pytorch": (torch.nn.functional, "linear"), "onednn": (OneDnnLinear, "forward")}
    monkeypatch.setattr(*targets[slowed], busy_wait)
    monkeypatch.setattr(*targets[expected], lambda *arguments, **options: None)
    monkeypatch.setattr(acceleration, "measure_onednn_speedup", measure_onednn_speedup.__wrapped__)
    random_state = torch.get_rng_state()
    assert select_cpu_backend(workload) == expected
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(("speedup", "expected"), [(0.8, False), (1.05, True), (1.8, True)])
def test_only_large_float32_layers_follow_the_measurement(monkeypatch, speedup, expected):
    monkeypatch.setattr(acceleration, "measure_onednn_speedup", lambda *key: speedup)

    def uses_onednn(width, dtype):
        return FrozenLinear(torch.ones(width, width), None, torch.device("cpu"), dtype).onednn is not None

    assert uses_onednn(256, torch.float32) == expected
    assert not uses_onednn(16, torch.float32) and not uses_onednn(256, torch.bfloat16)


def test_an_environment_variable_overrides_the_backend(monkeypatch):
    monkeypatch.setattr(acceleration, "measure_onednn_speedup", None)
    for name in acceleration.CPU_BACKENDS:
        monkeypatch.setenv("AFRISLM_CPU_BACKEND", name)
        assert select_cpu_backend("scoring") == name
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert select_cpu_backend("scoring") == "pytorch"
    monkeypatch.setenv("AFRISLM_CPU_BACKEND", "mkl")
    with pytest.raises(UserError, match="Unknown AFRISLM_CPU_BACKEND 'mkl'"):
        select_cpu_backend("scoring")
