"""Parity with unbabel-comet 2.2.7 and with MetricX's computation under transformers 4, in the COMET environment."""

import json
import shutil
from itertools import product

import numpy as np
import polars as pl
import pytest
import torch
from oracle import neural_peers as peers
from oracle.neural_peers import REFERENCELESS, REGRESSION, UNIFIED

from afrislm.errors import UserError
from afrislm.hub import download_model
from afrislm.quality.neural import Comet, MetricX
from afrislm.quality.unbabel import find_comet_python

pytestmark = pytest.mark.integration

EDGE_CASE_PAIRS = {row[:2] for row in peers.EDGE_CASE_ROWS}
MATRIX = {
    f"{kind.split('_')[0]}-{transformation}-{'norm' if norm else 'plain'}-{pool}": {
        "kind": kind,
        "settings": {"layer_transformation": transformation, "layer_norm": norm}
        | ({} if kind == UNIFIED else {"pool": pool}),
    }
    for kind, transformation, norm in product(
        [REGRESSION, REFERENCELESS, UNIFIED], ["softmax", "sparsemax"], [True, False]
    )
    for pool in (["cls"] if kind == UNIFIED else ["avg", "max", "cls", "default"])
}
CASES = MATRIX | {
    "one-layer": {"kind": REFERENCELESS, "settings": {"layer": 2}},
    "embeddings-only": {"kind": REGRESSION, "settings": {"layer": 0}},
    "one-sent-layer": {"kind": UNIFIED, "settings": {"sent_layer": 3}},
    "unused-top-layers": {"kind": UNIFIED, "settings": {"layer_norm": False}, "scalars": [0.4, -2, 0.6, -2, -2]},
    "other-head": {
        "kind": REFERENCELESS,
        "settings": {"hidden_sizes": [24, 16, 8], "activations": "softplus", "final_activation": "Sigmoid"},
    },
    "as-cometkiwi": {
        "kind": UNIFIED,
        "settings": {"input_segments": ["mt", "src"], "layer_norm": False},
        "hparams_overrides": {"layer_transformation": "sparsemax_patch"},
    },
    "reference-only": {"kind": UNIFIED, "settings": {"input_segments": ["mt", "ref"]}},
    "word-level": {"kind": UNIFIED, "settings": {"word_level_training": True, "word_layer": 4}},
    "yaml-disagrees": {
        "kind": REFERENCELESS,
        "settings": {},
        "hparams_overrides": {"pool": "max", "pretrained_model": "other"},
    },
}
UNBABEL_ONLY_CASES = {
    "ranking": {"kind": "ranking_metric", "settings": {}},
    "xcomet": {"kind": "xcomet_metric", "settings": {"encoder_model": "XLM-RoBERTa", "word_layer": 4}},
}


@pytest.fixture(scope="module")
def single_thread():
    """Use one thread: most of these models are too small to benefit from more, and oversubscription costs minutes."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(previous_count)


@pytest.fixture(scope="module")
def rows(data, single_thread):
    try:
        find_comet_python()
    except UserError:
        pytest.skip("needs unbabel-comet in .venv-comet or AFRISLM_COMET_PYTHON (see docs/neural-estimators.md)")
    return peers.read_real_rows(data, 5)


def to_frame(rows):
    return pl.DataFrame(rows, schema=["src", "tgt", "ref"][: len(rows[0])], orient="row")


def list_input_modes(rows, needs_reference=False):
    return [rows] if needs_reference else [rows, [row[:2] for row in rows]]


def assert_matches(estimator, inputs, expected, min_std):
    for rows, scores in zip(inputs, expected, strict=True):
        real = [score for row, score in zip(rows, scores, strict=True) if row[:2] not in EDGE_CASE_PAIRS]
        assert np.std(real) > min_std, "almost constant scores would hide any error"
        np.testing.assert_allclose(estimator.score(to_frame(rows))[:, 0], scores, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def tiny_models(rows, tmp_path_factory):
    """For each case: its directory, the inputs, and unbabel-comet's scores."""
    root, calls, inputs = tmp_path_factory.mktemp("comet"), [], {}
    for name, case in (CASES | UNBABEL_ONLY_CASES).items():
        head = {} if name == "ranking" else {"hidden_sizes": [32, 16]}
        defaults = {"pretrained_model": root / "encoder", "nr_frozen_epochs": 0, "learning_rate": 1e-3, **head}
        inputs[name] = list_input_modes(
            rows + peers.EDGE_CASE_ROWS, case["kind"] == REGRESSION or name in ("reference-only", "ranking")
        )
        calls.append(
            ("train_model", case | {"directory": root / name, "rows": rows, "settings": defaults | case["settings"]})
        )
        calls.append(("predict_scores", {"directory": root / name, "inputs": inputs[name]}))
    replies = peers.call_peer(
        "comet_peer.py",
        ("write_tiny_encoder", {"directory": root / "encoder", "xlmr": download_model(peers.XLMR)}),
        *calls,
    )
    return {name: (str(root / name), inputs[name], scores) for name, scores in zip(inputs, replies[2::2], strict=True)}


@pytest.mark.parametrize("name", CASES)
def test_comet_matches_unbabel_comet_for_each_setting(tiny_models, name):
    directory, inputs, expected = tiny_models[name]
    assert_matches(Comet(directory), inputs, expected, min_std=0.02)


def test_comet_matches_unbabel_comet_on_xlm_roberta_base(rows, tmp_path):
    """Also tests loading the encoder by Hub id, and the real tokenizer."""
    directory = tmp_path / "model"
    inputs = [
        [row[:2] for row in rows[::2] + peers.EDGE_CASE_ROWS[:7]],
        rows[1::4] + peers.EDGE_CASE_ROWS[:5] + peers.EDGE_CASE_ROWS[7:],
    ]
    settings = {"pretrained_model": peers.XLMR, "nr_frozen_epochs": 1, "hidden_sizes": [256, 64]}
    train = {"directory": directory, "kind": UNIFIED, "settings": settings, "rows": rows[::4]}
    _, expected = peers.call_peer(
        "comet_peer.py", ("train_model", train), ("predict_scores", {"directory": directory, "inputs": inputs})
    )
    assert_matches(Comet(str(directory)), inputs, expected, min_std=0.02)
    shutil.rmtree(directory)


@pytest.mark.parametrize("name", ["as-cometkiwi", *UNBABEL_ONLY_CASES])
def test_unbabel_backend_matches_unbabel_comet(tiny_models, name):
    directory, inputs, expected = tiny_models[name]
    assert_matches(Comet(directory, backend="unbabel"), inputs, expected, min_std=0.002)
    if name in UNBABEL_ONLY_CASES:
        with pytest.raises(UserError, match="backend='unbabel'"):
            Comet(directory).score(to_frame(inputs[0]))


class CreatesFileOnLoad:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def copy_and_edit_checkpoint(directory, output_directory, edit):
    file = shutil.copytree(directory, output_directory) / "checkpoints/model.ckpt"
    saved = torch.load(file, weights_only=True)
    edit(saved)
    torch.save(saved, file)
    return str(output_directory)


def test_unbabel_backend_skips_pickled_code_and_supports_bfloat16_on_two_devices(tiny_models, tmp_path):
    directory, (rows,), (expected,) = tiny_models["regression-softmax-plain-avg"]
    directory = copy_and_edit_checkpoint(
        directory, tmp_path / "model", lambda saved: saved.update(callback=CreatesFileOnLoad(tmp_path / "ran"))
    )
    comet = Comet(directory, precision="bfloat16", backend="unbabel", devices=["cpu", "cpu"])
    assert 1e-4 < np.abs(comet.score(to_frame(rows))[:, 0] - expected).max() < 0.1
    assert not (tmp_path / "ran").exists()
    with pytest.raises(UserError, match="needs a reference"):
        comet.score(to_frame(rows).drop("ref"))


def test_unbabel_backend_rejects_missing_weight(tiny_models, tmp_path):
    directory, inputs, _ = tiny_models["one-layer"]
    directory = copy_and_edit_checkpoint(
        directory, tmp_path / "model", lambda saved: saved["state_dict"].pop("estimator.ff.3.bias")
    )
    with pytest.raises(UserError, match=r"lacks the weight estimator\.ff\.3\.bias"):
        Comet(directory, backend="unbabel").score(to_frame(inputs[0]))


def check_metricx(directory, tokenizer, rows, **build):
    inputs, paths = list_input_modes(rows + peers.EDGE_CASE_ROWS), {"directory": directory, "tokenizer": tokenizer}
    calls = ("build_model", paths | build | {"rows": rows}), ("predict_scores", paths | {"inputs": inputs})
    _, expected = peers.call_peer("metricx_peer.py", *calls)
    assert_matches(MetricX(str(directory), str(tokenizer)), inputs, expected, min_std=1)
    shutil.rmtree(directory)


def test_metricx_on_a_random_mt5_in_pytorch_shards(rows, tmp_path):
    tokenizer = peers.write_multilingual_t5_tokenizer(download_model(peers.XLMR), tmp_path / "tokenizer")
    shape = {"d_model": 48, "d_kv": 8, "num_heads": 4, "d_ff": 80, "num_layers": 3, "num_decoder_layers": 2}
    check_metricx(tmp_path / "model", tokenizer, rows, shape=shape, safe_serialization=False, max_shard_size="30MB")


def test_metricx_on_trained_t5_weights_with_a_sentencepiece_tokenizer(rows, tmp_path):
    """google/mt5-xl has no tokenizer.json, so this tokenizer has none either."""
    shutil.copy(download_model(peers.FLAN) / "spiece.model", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mt5", "tokenizer_class": "T5Tokenizer"}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"extra_ids": 0}))
    check_metricx(tmp_path / "model", tmp_path, rows, trained=download_model(peers.FLAN))
