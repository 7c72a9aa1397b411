"""The padding-free pass that the GPU benchmark times has the gradient of one example at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_shared_prefix import load_model_and_examples
from tiny import save_tiny_llama, save_tiny_qwen

from afrislm.train import trainer
from afrislm.train.packing import Example
from benchmarks.packed import compute_packed_losses


@pytest.fixture(scope="module", params=[save_tiny_llama, save_tiny_qwen])
def model(request, tmp_path_factory):
    model, _ = load_model_and_examples(request.param(tmp_path_factory.mktemp("model")))
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.constant_(weight, -3)  # a long memory, so that the recurrent state matters
    return model


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from([0, 1, 2, 5, 70]), st.integers(2, 70)), min_size=1, max_size=4))
def test_gradient_equals_the_reference_for_any_prefix_and_length(model, shapes):
    generator, examples = np.random.default_rng(0), []
    for prefix, size in shapes:
        ids = np.r_[np.arange(prefix) + prefix, generator.integers(900, size=size)]
        examples.append(Example(ids, np.array([1, size]) + prefix, prefix))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "compute_shared_prefix_losses", compute_packed_losses)
        assert trainer.measure_gradient_error(model, examples, "float32", token_budget=200) < 1e-4
