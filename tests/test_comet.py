"""The COMET engine against the reference implementation, and its checkpoint validation."""

import json
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle.neural_peers import EDGE_CASE_ROWS, REFERENCELESS, REGRESSION, UNIFIED, to_columns

from afrislm import batching
from afrislm.errors import UserError
from afrislm.quality import comet
from afrislm.quality.comet import CometEngine
from afrislm.quality.reference import ReferenceComet
from afrislm.quality.untrained import untrained_comet
from afrislm.quality.weights import read_comet_checkpoint

ROWS = [
    ("Good morning.", "Ẹ káàárọ̀.", "Ẹ kú àárọ̀."),
    ("Ẹ káàárọ̀.", "Good morning.", "Morning!"),
    ("The children are at home.", "’Ya’ya suna gida.", "Yara suna gida."),
    ("How are you?", "ደህና ነህ?", "እንዴት ነህ?"),
    ("Good morning.", "Habari za asubuhi.", "Habari ya asubuhi."),
]


def create_engine(directory, **options):
    return CometEngine(read_comet_checkpoint(directory), directory / "encoder", **{"device": "cpu"} | options)


def edit_checkpoint(directory, change):
    saved = torch.load(file := directory / "checkpoints/model.ckpt", weights_only=True)
    change(saved)
    torch.save(saved, file)
    return directory


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    return {kind: untrained_comet(tmp_path_factory.mktemp(kind), kind) for kind in (REGRESSION, REFERENCELESS, UNIFIED)}


@pytest.fixture(scope="module")
def engines(model_directories):
    return {
        kind: (create_engine(directory), ReferenceComet(directory)) for kind, directory in model_directories.items()
    }


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (REGRESSION, {"layer_transformation": "sparsemax", "layer_norm": False}),
        (REGRESSION, {"pool": "cls", "layer": 0}),
        (REFERENCELESS, {}),
        (REFERENCELESS, {"pool": "max", "layer": 2}),
        (REFERENCELESS, {"pool": "default", "hidden_sizes": [8], "final_activation": "sigmoid"}),
        (UNIFIED, {}),
        (UNIFIED, {"layer_transformation": "sparsemax_patch", "layer_norm": False}),
        (UNIFIED, {"sent_layer": 1}),
    ],
)
def test_scores_equal_unbatched_reference(tmp_path, kind, settings):
    directory = untrained_comet(tmp_path, kind, **settings)
    engine, reference, rows = create_engine(directory), ReferenceComet(directory), ROWS + EDGE_CASE_ROWS
    for inputs in [rows] if kind == REGRESSION else [rows, [row[:2] for row in rows]]:
        expected = reference.predict(inputs)
        np.testing.assert_allclose(engine.score(*to_columns(inputs)), expected, atol=1e-5)
        assert expected.std() > 0.01 or settings.get("layer") == 0  # the first embedding is the same for any text


@given(
    st.sampled_from([REGRESSION, REFERENCELESS, UNIFIED]),
    st.lists(st.tuples(*[st.text("aọ ሰ", max_size=5)] * 3), min_size=1, max_size=6),
)
def test_score_is_independent_of_other_rows(engines, kind, rows):
    engine, reference = engines[kind]
    np.testing.assert_allclose(engine.score(*to_columns(rows)), reference.predict(rows, batch_size=6), atol=1e-5)


def test_each_distinct_sentence_is_encoded_once(engines, monkeypatch):
    encoded, embed = [], comet._CometModel.embed
    monkeypatch.setattr(comet._CometModel, "embed", lambda model, ids: encoded.extend(ids) or embed(model, ids))
    src, mt, _ = to_columns(ROWS)
    engines[REFERENCELESS][0].score(src + mt, mt + src)
    assert len(encoded) == len({*src, *mt})


@pytest.mark.parametrize("kind", [REGRESSION, UNIFIED])
def test_scores_are_invariant_to_block_size_and_out_of_memory_retries(model_directories, engines, monkeypatch, kind):
    expected, embed, failed_batch_sizes = engines[kind][0].score(*to_columns(ROWS * 2)), comet._CometModel.embed, []

    def embed_with_memory_limit(model, ids):
        if len(ids) > 2:
            failed_batch_sizes.append(len(ids))
            raise torch.OutOfMemoryError
        return embed(model, ids)

    monkeypatch.setattr(comet._CometModel, "embed", embed_with_memory_limit)
    monkeypatch.setattr(comet, "BLOCK_ROWS", 3)
    monkeypatch.setattr(batching, "TOKENIZATION_WINDOW", 4)
    np.testing.assert_allclose(create_engine(model_directories[kind]).score(*to_columns(ROWS * 2)), expected, atol=1e-5)
    assert failed_batch_sizes


@pytest.mark.parametrize("kind", [REFERENCELESS, UNIFIED])
def test_bfloat16_is_close_and_has_a_float32_head(model_directories, engines, kind):
    scores = create_engine(model_directories[kind], precision="bfloat16").score(*to_columns(ROWS))
    assert 1e-5 < np.abs(scores - engines[kind][0].score(*to_columns(ROWS))).max() < 0.05
    assert (torch.tensor(scores).bfloat16().float().numpy() != scores).all()
    assert engines[kind][0].score([], []).shape == (0,)


def test_scores_are_the_same_on_either_cpu_backend(model_directories, engines, monkeypatch):
    expected = engines[UNIFIED][0].score(*to_columns(ROWS))
    monkeypatch.setenv("AFRISLM_CPU_BACKEND", "onednn")
    np.testing.assert_allclose(create_engine(model_directories[UNIFIED]).score(*to_columns(ROWS)), expected, atol=1e-5)


def test_model_uses_only_its_input_segments(tmp_path):
    src, mt, ref = to_columns(ROWS)
    source_only = create_engine(untrained_comet(tmp_path / "source_only", UNIFIED, input_segments=["mt", "src"]))
    assert np.array_equal(source_only.score(src, mt, ref), source_only.score(src, mt))
    reference_only = create_engine(untrained_comet(tmp_path / "reference_only", UNIFIED, input_segments=["mt", "ref"]))
    assert np.array_equal(reference_only.score(src, mt, ref), source_only.score(ref, mt))
    with pytest.raises(UserError, match="needs a reference"):
        reference_only.score(src, mt)


def test_every_weight_is_required(model_directories):
    checkpoint = read_comet_checkpoint(model_directories[UNIFIED])
    for name in list(checkpoint.state):
        weight = checkpoint.state.pop(name)
        with pytest.raises(UserError, match=f"lacks the weight {name}"):
            CometEngine(checkpoint, model_directories[UNIFIED] / "encoder")
        checkpoint.state[name] = weight


@pytest.mark.parametrize(
    "settings",
    [
        {"class_identifier": "xcomet_metric"},
        {"encoder_model": "RemBERT"},
        {"pool": "sum"},
        {"layer": 9},
        {"activations": "Linear"},
    ],
)
def test_unsupported_checkpoint_error_suggests_unbabel_backend(tmp_path, settings):
    with pytest.raises(UserError, match="backend='unbabel'"):
        create_engine(untrained_comet(tmp_path, **settings))


@pytest.mark.parametrize(
    ("field", "message"), [({"num_hidden_layers": 2}, "its settings omit"), ({"vocab_size": 9}, "do not match")]
)
def test_mismatched_encoder_is_rejected(tmp_path, field, message):
    file = untrained_comet(tmp_path) / "encoder/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | field))
    with pytest.raises(UserError, match=message):
        create_engine(tmp_path)


class AttributeDict(dict):
    pass


class CreatesFileOnLoad:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_pickled_classes_are_not_executed(tmp_path, engines):
    def add_lightning_objects(saved):
        saved["hyper_parameters"] = AttributeDict(saved["hyper_parameters"], train_data=[Path("train.csv")])
        saved["callbacks"] = [
            CreatesFileOnLoad(tmp_path / "ran"),
            Namespace(seed=1),
            np.float64(0.5),
            defaultdict(list, a=[1]),
        ]

    scores = create_engine(edit_checkpoint(untrained_comet(tmp_path), add_lightning_objects)).score(*to_columns(ROWS))
    assert np.array_equal(scores, engines[REFERENCELESS][0].score(*to_columns(ROWS)))
    assert not (tmp_path / "ran").exists()


def test_legacy_checkpoint_with_code_is_rejected(tmp_path):
    file = untrained_comet(tmp_path) / "checkpoints/model.ckpt"
    torch.save({"callback": CreatesFileOnLoad(tmp_path / "ran")}, file, _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match="never runs"):
        create_engine(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("checkpoints/model.ckpt", "missing or corrupt"),
        ("hparams.yaml", "class_identifier"),
        ("encoder/config.json", "no readable config.json"),
        ("encoder/tokenizer.json", "Cannot read the tokenizer"),
    ],
)
def test_truncated_file_raises_user_error(tmp_path, name, message):
    file = untrained_comet(tmp_path) / name
    file.write_bytes(file.read_bytes()[:10])
    with pytest.raises(UserError, match=message):
        create_engine(tmp_path)
