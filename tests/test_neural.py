"""The neural estimator plug-ins: signatures, downloads, devices and input validation."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import sample_pairs

from afrislm.errors import UserError
from afrislm.progress import listen_to_progress
from afrislm.quality import neural
from afrislm.quality.neural import NEURAL, Comet, MetricX, label_related_rows
from afrislm.quality.untrained import untrained_comet, untrained_metricx
from afrislm.workers import split_into_chunks

PAIRS = pl.DataFrame({"src": ["Good morning.", "How are you?"], "tgt": ["Ẹ káàárọ̀.", "ደህና ነህ?"]})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(untrained_comet(tmp_path_factory.mktemp("comet"), "unified_metric"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A fake Hub: repositories by id. A download copies only the files that match its patterns."""
    repositories = {}

    def download_model(name, patterns):
        if name not in repositories:
            raise UserError(f"Cannot get the model {name}.")
        (cache := tmp_path / "cache" / name).mkdir(parents=True, exist_ok=True)
        for file in repositories[name].rglob("*.*"):
            if any(fnmatch(str(relative := file.relative_to(repositories[name])), pattern) for pattern in patterns):
                (cache / relative).parent.mkdir(exist_ok=True)
                shutil.copy(file, cache / relative)
        return cache

    monkeypatch.setattr(neural, "download_model", download_model)
    monkeypatch.setattr(neural, "resolve_revision", lambda name: f"the commit of {name}")
    return repositories


def test_creating_estimator_and_signature_does_not_import_torch(model):
    code = "import sys; from afrislm.quality.neural import NEURAL; "
    code += "[factory() for factory in NEURAL.values()]; NEURAL['africomet'](model=sys.argv[1]).signature(); "
    code += "print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, model], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize("name", NEURAL)
def test_each_estimator_declares_only_guaranteed_bounds(name):
    (scale,) = NEURAL[name]().scales
    expected = (False, 0, 25) if name == "metricx" else (True, -np.inf, np.inf)
    assert (scale.name, scale.higher_is_better, scale.low, scale.high) == (name, *expected)


def test_signature_depends_on_weights_and_not_on_path(model, tmp_path):
    copy, signature = shutil.copytree(model, tmp_path / "copy"), Comet(model).signature()
    assert json.loads(json.dumps(signature)) == Comet(str(copy), "other", devices=["cpu", "cpu"], cost=3).signature()
    for options in [{"precision": "bfloat16"}, {"backend": "unbabel"}, {"encoder": str(copy / "encoder")}]:
        assert Comet(model, **options).signature() != signature
    assert MetricX(model, model).signature() != MetricX(model, str(copy / "encoder")).signature()
    (copy / "hparams.yaml").write_text("layer_transformation: sparsemax_patch")
    assert Comet(str(copy)).signature() != signature


def test_ref_column_selects_reference_mode_even_if_empty(model):
    comet = Comet(model)
    assert comet.score(PAIRS).shape == (2, 1)
    assert not np.allclose(comet.score(PAIRS), comet.score(PAIRS.with_columns(ref=pl.lit(""))))
    assert Comet("never-loaded").score(PAIRS.clear()).shape == (0, 1)


def test_threads_share_one_loaded_model(model, monkeypatch):
    comet, loads, load = Comet(model), [], Comet._create_engine_factory
    monkeypatch.setattr(Comet, "_create_engine_factory", lambda self: loads.append(self) or load(self))
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(comet.score, [PAIRS] * 3)
    assert len(loads) == 1 and all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("metric", ["comet", "metricx"])
@pytest.mark.integration
def test_two_worker_processes_match_single_device(model, tmp_path, metric):
    build = partial(Comet, model) if metric == "comet" else partial(MetricX, untrained_metricx(tmp_path), tmp_path)
    pairs, estimator, reports = sample_pairs("test").select("src", "tgt"), build(devices=["cpu", "cpu"]), []
    with listen_to_progress(lambda *progress: reports.append(progress)):
        scores = estimator.score(pairs)
    assert reports[-1][1:] == (len(pairs),) * 2
    np.testing.assert_allclose(scores, build(devices=["cpu"]).score(pairs), atol=1e-4)
    with_reference = pairs.with_columns(ref=pl.col("tgt").reverse())
    np.testing.assert_allclose(estimator.score(with_reference), build().score(with_reference), atol=1e-4)
    workers = estimator._pool._workers[:]
    estimator.close()
    assert scores.std() > 0.01 and [worker.process.poll() is not None for worker in workers] == [True, True]


@given(st.integers(1, 30), st.integers(1, 19), st.integers(2, 8), st.randoms())
def test_rows_sharing_a_sentence_are_assigned_to_one_device(source_count, target_count, device_count, random):
    rows = [(f"{source}", f"{source}/{target}") for source in range(source_count) for target in range(target_count)]
    rows += [row[::-1] for row in rows]
    random.shuffle(rows)
    chunks = split_into_chunks(label_related_rows(rows), device_count)
    assert len(chunks) == min(device_count, source_count)
    assert sum(len({text for index in chunk for text in rows[index]}) for chunk in chunks) == len(set().union(*rows))


def test_comet_and_encoder_are_downloaded_from_hub(hub, tmp_path):
    hub["lab/comet"] = directory = untrained_comet(tmp_path / "model", pretrained_model="lab/encoder")
    with pytest.raises(UserError, match=r"lab/encoder.*encoder of lab/comet"):
        Comet("lab/comet").score(PAIRS)
    hub["lab/copy"] = directory / "encoder"
    expected = Comet("lab/comet", encoder="lab/copy").score(PAIRS)
    hub["lab/encoder"] = directory / "encoder"
    (directory / "encoder/model.safetensors").touch()
    assert np.array_equal(Comet("lab/comet").score(PAIRS), expected)
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_metricx_and_tokenizer_are_downloaded_from_hub(hub, tmp_path):
    hub["google/metricx-24-hybrid-xl-v2p6"] = hub["google/mt5-xl"] = untrained_metricx(tmp_path / "model")
    scores = MetricX().score(PAIRS)
    assert ((scores > 0) & (scores < 25)).all()
    assert not list((tmp_path / "cache/google/mt5-xl").glob("*.bin"))


@pytest.mark.parametrize("options", [{"precision": "auto"}, {"precision": None}, {"backend": "comet"}])
def test_invalid_argument_is_rejected_by_constructor(options):
    with pytest.raises(UserError, match="Unknown"):
        Comet("never-loaded", **options)


@pytest.mark.parametrize("ref", [["Sannu", None], [1, 2]])
def test_non_string_column_is_rejected(ref):
    with pytest.raises(UserError, match="every row of the column `ref`"):
        Comet("never-loaded").score(PAIRS.with_columns(ref=pl.Series(ref)))


def test_nan_score_raises_error(tmp_path):
    saved = torch.load(file := untrained_comet(tmp_path) / "checkpoints/model.ckpt", weights_only=True)
    saved["state_dict"]["estimator.ff.6.bias"].fill_(torch.nan)
    torch.save(saved, file)
    with pytest.raises(UserError, match="no finite score for 2 of 2"):
        Comet(str(tmp_path)).score(PAIRS)


def test_float32_ignores_global_matmul_precision(tmp_path):
    pairs = pl.DataFrame({"src": ["Good morning to you all."] * 2, "tgt": ["Habari za asubuhi.", "Ina kwana."]})
    estimator = Comet(str(untrained_comet(tmp_path)))
    exact = estimator.score(pairs)
    matmul_backend = torch.backends.mkldnn.matmul
    previous_precision, matmul_backend.fp32_precision = matmul_backend.fp32_precision, "bf16"
    try:
        assert (estimator.score(pairs) == exact).all()
        assert matmul_backend.fp32_precision == "bf16"
    finally:
        matmul_backend.fp32_precision = previous_precision


def test_weights_modified_after_signature_are_rejected(tmp_path):
    estimator = Comet(str(untrained_comet(tmp_path)))
    signature = estimator.signature()
    (tmp_path / "hparams.yaml").write_text((tmp_path / "hparams.yaml").read_text() + "\n")
    with pytest.raises(UserError, match="changed after"):
        estimator.score(pl.DataFrame({"src": ["Yes"], "tgt": ["Ndiyo"]}))
    assert estimator.signature() == signature != Comet(str(tmp_path)).signature()


def test_other_metricx_release_is_rejected():
    with pytest.raises(UserError, match="not MetricX-24"):
        MetricX("google/metricx-23-qe-xl-v2p0")
