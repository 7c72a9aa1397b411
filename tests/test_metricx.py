"""The MetricX engine against the reference implementation, and its checkpoint validation."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle.neural_peers import EDGE_CASE_ROWS, to_columns
from safetensors.torch import save_file
from transformers.models.mt5.modeling_mt5 import MT5Attention

from afrislm.errors import UserError
from afrislm.quality import metricx
from afrislm.quality.metricx import SCORE_TOKEN, MetricXEngine, compute_position_buckets
from afrislm.quality.reference import ReferenceMetricX
from afrislm.quality.untrained import untrained_metricx
from afrislm.quality.weights import read_model_config, read_state_dict

ROWS = [("Good morning.", "Ẹ káàárọ̀.", "Ẹ kú àárọ̀."), ("How are you?", "ደህና ነህ?", "እንዴት ነህ?"), *EDGE_CASE_ROWS[:5]]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return untrained_metricx(tmp_path_factory.mktemp("metricx"))


@pytest.fixture(scope="module")
def engine(directory):
    return MetricXEngine(directory, directory, device="cpu")


@pytest.fixture(scope="module")
def reference(directory):
    return ReferenceMetricX(directory)


def create_modified_engine(directory, output_directory, change=lambda state: None, **config):
    """Return an engine for a modified copy of the model, saved as two safetensors shards."""
    state = {name: weight.clone() for name, weight in read_state_dict(directory).items() if "embed_tokens" not in name}
    change(state)
    for shard in (0, 1):
        save_file(dict(list(state.items())[shard::2]), output_directory / f"model-{shard}.safetensors")
    (output_directory / "config.json").write_text(json.dumps(read_model_config(directory) | config))
    return MetricXEngine(output_directory, directory, device="cpu")


@pytest.mark.parametrize("width", [2, 3])
def test_scores_equal_unbatched_reference(engine, reference, width):
    rows = [row[:width] for row in ROWS + EDGE_CASE_ROWS[-2:]]
    expected = reference.predict(rows)
    assert expected.min() > 0 and expected.max() < 25 and expected.std() > 0.1
    np.testing.assert_allclose(engine.score(*to_columns(rows)), expected, atol=1e-4)


@given(st.lists(st.tuples(*[st.text("aọ ሰ", max_size=8)] * 2), min_size=1, max_size=4))
def test_score_is_independent_of_other_rows(engine, reference, rows):
    np.testing.assert_allclose(engine.score(*to_columns(rows)), reference.predict(rows), atol=1e-4)


@pytest.mark.parametrize(("bucket_count", "max_distance"), [(32, 128), (64, 256)])
def test_position_buckets_equal_transformers(bucket_count, max_distance):
    distance = torch.arange(-1535, 1536)
    expected = MT5Attention._relative_position_bucket(distance, True, bucket_count, max_distance)
    assert torch.equal(compute_position_buckets(distance, bucket_count, max_distance), expected)


@pytest.mark.parametrize(("factor", "limit"), [(100, 25), (-1, 0)])
def test_scores_are_clamped(directory, tmp_path, factor, limit):
    engine = create_modified_engine(
        directory, tmp_path, lambda state: state["lm_head.weight"][SCORE_TOKEN].mul_(factor)
    )
    assert engine.score(*to_columns(ROWS)).tolist() == [limit] * len(ROWS)


def test_bfloat16_is_close_and_has_a_float32_logit(directory, engine):
    scores = MetricXEngine(directory, directory, "bfloat16", "cpu").score(*to_columns(ROWS))
    assert 1e-4 < np.abs(scores - engine.score(*to_columns(ROWS))).max() < 0.3
    assert (torch.tensor(scores).bfloat16().float().numpy() != scores).all()


def test_scores_are_invariant_to_out_of_memory_retries(directory, engine, monkeypatch):
    expected, score, failed_batch_sizes = engine.score(*to_columns(ROWS)), metricx._MetricXModel.score, []

    def score_with_memory_limit(model, ids):
        if len(ids) > 2:
            failed_batch_sizes.append(len(ids))
            raise torch.OutOfMemoryError
        return score(model, ids)

    monkeypatch.setattr(metricx._MetricXModel, "score", score_with_memory_limit)
    np.testing.assert_allclose(
        MetricXEngine(directory, directory, device="cpu").score(*to_columns(ROWS)), expected, atol=1e-4
    )
    assert failed_batch_sizes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"change": lambda state: state.pop("lm_head.weight")}, "lacks the weight lm_head.weight"),
        ({"change": lambda state: state.pop("decoder.block.1.layer.1.EncDecAttention.k.weight")}, "lacks the weight"),
        ({"change": lambda state: state["lm_head.weight"].copy_(state["shared.weight"])}, "ties its output matrix"),
        ({"tie_word_embeddings": True}, "ties its output matrix"),
        ({"num_layers": 1}, "its settings omit"),
        ({"model_type": "t5"}, "not a MetricX model"),
    ],
)
def test_invalid_checkpoint_is_rejected(directory, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        create_modified_engine(directory, tmp_path, **changes)
