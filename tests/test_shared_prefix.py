"""The shared prefix gives the gradient of one example at a time, and the self-check detects when it does not."""

import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import SMOLLM2, sample_pairs, save_tiny_llama, save_tiny_qwen

from afrislm import acceleration
from afrislm.errors import UserError
from afrislm.train import shared_prefix
from afrislm.train.packing import Example, to_examples
from afrislm.train.settings import Training
from afrislm.train.shared_prefix import (
    chunked_cross_entropy,
    compute_reference_loss,
    compute_shared_prefix_losses,
    describe_kernels,
)
from afrislm.train.tokenize import filter_kept_examples, tokenize_rows
from afrislm.train.trainer import (
    TOLERANCE,
    check_gradient,
    keep_cache_when_checkpointing,
    measure_gradient_error,
    uses_shared_prefix,
)
from afrislm.translate.models import load_model, load_prompt_encoder

CHAT = [{"role": role, "content": "Ina kwana?"} for role in ("user", "assistant") * 2]


def load_model_and_examples(model):
    encoder = load_prompt_encoder(str(model))
    examples = to_examples(filter_kept_examples(tokenize_rows(sample_pairs("dev")[:24], encoder, 2048)))
    conversation = Example(*map(np.array, encoder.encode_conversation(CHAT)))
    return load_model(str(model), encoder).train(), [*examples, conversation]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    model, examples = load_model_and_examples(save_tiny_qwen(tmp_path_factory.mktemp("qwen")))
    model.model.layers[0].linear_attn.A_log.data.fill_(-3)  # a long memory, so that the recurrent state matters
    return model, examples


@pytest.fixture(scope="module", params=["llama", "qwen"])
def student(request, tmp_path_factory):
    if request.param == "qwen":
        return request.getfixturevalue("qwen")
    return load_model_and_examples(save_tiny_llama(tmp_path_factory.mktemp("llama")))


@pytest.mark.parametrize("token_budget", [100, 100_000])
def test_gradient_equals_the_reference_for_every_weight(student, token_budget):
    model, examples = student
    losses = torch.stack([compute_reference_loss(model, example) for example in examples])
    expected = torch.autograd.grad(losses.sum() / 7, list(model.parameters()))
    model.zero_grad()
    actual = compute_shared_prefix_losses(model, examples, token_budget, torch.Tensor.backward, scale=1 / 7)
    torch.testing.assert_close(actual, losses.detach(), rtol=1e-5, atol=0)
    for (name, weight), gradient in zip(model.named_parameters(), expected, strict=True):
        assert (weight.grad - gradient).norm() < 1e-4 * gradient.norm(), name


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from([0, 1, 2, 5, 70]), st.integers(2, 70)), min_size=1, max_size=4))
def test_gradient_equals_the_reference_for_any_prefix_and_length(student, shapes):
    generator = np.random.default_rng(0)
    examples = [
        Example(
            np.r_[np.arange(prefix) + prefix, generator.integers(900, size=size)], np.array([1, size]) + prefix, prefix
        )
        for prefix, size in shapes
    ]
    assert measure_gradient_error(student[0], examples, "float32", token_budget=128) < 1e-4


@pytest.mark.parametrize("uses_prefix", [True, False])
def test_examples_do_not_attend_to_each_other(student, uses_prefix):
    model, examples = student
    examples = examples if uses_prefix else [example._replace(prefix=0) for example in examples]
    perturbed = [
        example._replace(ids=np.r_[example.ids[: example.prefix], example.ids[example.prefix :][::-1]])
        for example in examples
    ]
    perturbed[5] = examples[5]
    with torch.no_grad():
        before, after = (compute_shared_prefix_losses(model, batch, 100_000) for batch in (examples, perturbed))
    assert torch.isclose(before, after, rtol=1e-6).tolist() == [index == 5 for index in range(len(examples))]


def test_each_prefix_is_computed_once(student):
    model, examples = student
    token_counts = []
    hook = model.get_input_embeddings().register_forward_hook(lambda _, ids, out: token_counts.append(ids[0].numel()))
    with torch.no_grad():
        compute_shared_prefix_losses(model, examples * 8, 2048)
    hook.remove()
    assert sum(token_counts) < 0.5 * 8 * sum(len(example.ids) for example in examples)


def test_chunked_cross_entropy_supports_frozen_weights():
    torch.manual_seed(0)
    hidden, weight, labels = torch.randn(40, 8, requires_grad=True), torch.randn(20_000, 8), torch.arange(40)
    reference = torch.nn.functional.cross_entropy(hidden @ weight.T, labels, reduction="sum")
    chunked, _ = chunked_cross_entropy(hidden, weight, labels, max_logits=600_000)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, hidden) for loss in (chunked, reference)), rtol=1e-4, atol=1e-5
    )


INJECTED_FAULTS = {
    "no gradient through the prefix": (
        shared_prefix._PrefixBatch,
        "compute_surrogate_loss",
        lambda self: torch.zeros((), requires_grad=True),
    ),
    "the recurrent state is lost": (shared_prefix.ContinuationCache, "get_recurrent_state", lambda *_, **__: None),
    "the convolution state is lost": (
        shared_prefix.ContinuationCache,
        "update_conv_state",
        lambda self, new, *_, **__: new,
    ),
    "a kernel raises": (shared_prefix.ContinuationCache, "update", lambda *_, **__: 1 / 0),
}


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("fault", INJECTED_FAULTS)
def test_self_check_detects_an_injected_fault(qwen, precision, fault, monkeypatch):
    assert check_gradient(*qwen, precision) < TOLERANCE[precision] / 2
    monkeypatch.setattr(*INJECTED_FAULTS[fault])
    with pytest.raises(UserError, match=r"failed its self-check.*train\.path=trl"):
        check_gradient(*qwen, precision)


@pytest.fixture
def checkpointed_student(tmp_path):
    model, examples = load_model_and_examples(save_tiny_qwen(tmp_path))
    model.activation_checkpointing_enable({"use_reentrant": False})
    keep_cache_when_checkpointing(model)
    return model, examples


def test_a_checkpointed_layer_is_recomputed_with_the_same_attention_backends(checkpointed_student):
    model, cudnn_flags = checkpointed_student[0], []
    attention = model.model.layers[1].self_attn
    attention.register_forward_pre_hook(lambda *_: cudnn_flags.append(torch.backends.cuda.cudnn_sdp_enabled()))
    check_gradient(*checkpointed_student, "float32")
    assert set(cudnn_flags) == {False}


def test_prefix_cache_ignores_recomputed_states(checkpointed_student):
    model, cache = checkpointed_student[0], shared_prefix.PrefixCache()
    model.model(torch.arange(8)[None], cache=cache)
    first = dict(cache.states)
    sum(state.sum() for state in first.values()).backward()
    assert len(first) == 4
    assert all(cache.states[key] is state for key, state in first.items())
    reference = weakref.ref(cache)
    del cache, first
    gc.collect()
    assert reference() is None


@pytest.fixture
def compiled_on_cpu(monkeypatch):
    monkeypatch.setattr(acceleration, "COMPILED_DEVICE_TYPES", {"cpu"})
    acceleration._probe_compiler.cache_clear()
    yield
    acceleration._probe_compiler.cache_clear()


def test_missing_compiler_falls_back_to_eager_with_a_warning(qwen, compiled_on_cpu, monkeypatch):
    def fail_to_compile(*_, **__):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(torch, "compile", fail_to_compile)
    with pytest.warns(UserWarning, match="run eagerly.*Failed to find C compiler"):
        assert check_gradient(*qwen, "float32") < 1e-4
    description = describe_kernels(qwen[0].config, torch.device("cpu"))
    assert description["token_wise"] == "eager (the compiler failed: Failed to find C compiler.)"


@pytest.mark.integration
def test_the_self_check_covers_the_compiled_path_and_new_shapes_do_not_recompile(qwen, compiled_on_cpu, monkeypatch):
    model, examples = qwen
    graphs, compile_function = [], torch.compile

    def compile_and_count(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    options = {"backend": compile_and_count, "fullgraph": True}
    monkeypatch.setattr(torch, "compile", lambda function, **keywords: compile_function(function, **keywords | options))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torch.compile does not work")
        assert check_gradient(model, examples, "float32") < 1e-4
    assert len(graphs) >= 5  # the probe, three kinds of module, and the loss
    assert measure_gradient_error(model, examples, "float32", token_budget=700) < 1e-4
    graph_count = len(graphs)  # the probe's row counts may have equalled a width, which specialises a graph
    assert measure_gradient_error(model, examples[3:], "float32", token_budget=450) < 1e-4
    assert len(graphs) == graph_count
    assert not any("forward" in vars(module) for module in model.modules())
    monkeypatch.setattr(
        shared_prefix, "_call_forward", lambda module, *inputs: 1.1 * type(module).forward(module, *inputs)
    )
    with pytest.raises(UserError, match="failed its self-check"):
        check_gradient(model, examples, "float32")


def test_shared_path_is_the_default_only_for_supported_models(student, monkeypatch):
    model, _ = student
    choices = [uses_shared_prefix(model, Training(path=path)) for path in ("auto", "shared", "trl")]
    assert choices == [True, True, False]
    monkeypatch.setattr(model.config, "attention_dropout", 0.1)
    assert not uses_shared_prefix(model, Training())
    with pytest.raises(UserError, match=r"train\.path=trl"):
        uses_shared_prefix(model, Training(path="shared"))


@pytest.mark.integration
def test_smollm2_gradient_equals_the_reference():
    model, examples = load_model_and_examples(SMOLLM2)
    direction = [example for example in examples if example.get_prefix_key() == examples[0].get_prefix_key()]
    assert measure_gradient_error(model, [*direction[:2], *examples[-2:]], "float32") < 1e-4


@pytest.mark.integration
@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="emulated bfloat16 would take minutes")
def test_smollm2_bfloat16_error_is_under_half_the_tolerance():
    model, examples = load_model_and_examples(SMOLLM2)
    assert check_gradient(model, examples, "bfloat16") < TOLERANCE["bfloat16"] / 2
    assert check_gradient(model.bfloat16(), examples, "bfloat16") < TOLERANCE["bfloat16"] / 2
