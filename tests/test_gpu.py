"""What only a GPU can show. The other tests use one too where it is visible, since the product does."""

import copy

import numpy as np
import pytest
import torch
from oracle.neural_peers import EDGE_CASE_ROWS, REFERENCELESS, REGRESSION, UNIFIED, to_columns
from tiny import sample_pairs, save_tiny_llama
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

from afrislm.acceleration import get_compiler_status
from afrislm.quality.comet import CometEngine
from afrislm.quality.metricx import MetricXEngine
from afrislm.quality.untrained import untrained_comet, untrained_metricx
from afrislm.quality.weights import read_comet_checkpoint
from afrislm.train.packing import to_examples
from afrislm.train.shared_prefix import (
    compute_reference_loss,
    compute_shared_prefix_losses,
    describe_kernels,
    use_precision,
)
from afrislm.train.tokenize import filter_kept_examples, tokenize_rows
from afrislm.train.trainer import TF32_TOLERANCE, TOLERANCE, measure_gradient_error
from afrislm.translate.beam_search import PageTable, attend_to_pages, attend_with_torch
from afrislm.translate.ct2 import CTranslate2
from afrislm.translate.decode import decode_greedily
from afrislm.translate.models import load_model, load_prompt_encoder
from afrislm.translate.nllb import TorchNllb
from afrislm.translate.untrained import save_tiny_nllb
from benchmarks.packed import compute_packed_losses

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ROWS = [
    *EDGE_CASE_ROWS,
    *((src, tgt, src) for src, tgt in sample_pairs("human").select("src", "tgt").head(300).iter_rows()),
]


def make_engine_factory(directory, kind, **settings):
    if kind == "metricx":
        untrained_metricx(directory)
        return lambda *options: MetricXEngine(directory, directory, *options)
    untrained_comet(directory, kind, **settings)
    return lambda *options: CometEngine(read_comet_checkpoint(directory), directory / "encoder", *options)


def test_the_compiler_works():
    assert get_compiler_status("cuda").is_enabled


@pytest.mark.parametrize(
    ("kind", "layer_norm"),
    [(REGRESSION, False), (REFERENCELESS, True), (UNIFIED, False), (UNIFIED, True), ("metricx", False)],
)
def test_a_gpu_gives_the_scores_of_a_cpu(tmp_path, kind, layer_norm):
    engine = make_engine_factory(tmp_path, kind, layer_norm=layer_norm)
    expected = engine("float32", "cpu").score(*to_columns(ROWS))
    np.testing.assert_allclose(engine("float32", "cuda:0").score(*to_columns(ROWS)), expected, atol=1e-4)
    assert np.abs(engine("bfloat16", "cuda:0").score(*to_columns(ROWS)) - expected).mean() < 0.1 * expected.std()


def test_a_gpu_that_runs_out_of_memory_gives_the_same_scores(tmp_path):
    shape = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 4096}
    engine = make_engine_factory(tmp_path, UNIFIED, shape=shape)("float32", "cuda:0")
    expected = engine.score(*to_columns(ROWS))
    torch.cuda.empty_cache()
    failures = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2e8) / torch.cuda.mem_get_info()[1])
    try:
        np.testing.assert_allclose(engine.score(*to_columns(ROWS)), expected, atol=1e-4)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures


@pytest.fixture(scope="module")
def llama_and_examples(tmp_path_factory):
    prompts = load_prompt_encoder(directory := str(save_tiny_llama(tmp_path_factory.mktemp("llama"))))
    examples = to_examples(filter_kept_examples(tokenize_rows(sample_pairs("dev")[:24], prompts, 2048)))
    return load_model(directory, prompts).cuda().train(), [*examples, examples[0]._replace(prefix=0)]


def build_qwen():
    """Two layers with the heads of the 0.8B model."""
    sizes = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 256}
    heads = {
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    }
    torch.manual_seed(0)
    model = Qwen3_5ForCausalLM(Qwen3_5TextConfig(**sizes, **heads, layer_types=["linear_attention", "full_attention"]))
    model.model.layers[0].linear_attn.A_log.data.fill_(-3)  # a long memory, so that the recurrent state matters
    return model


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_llama_gradient_equals_the_reference(llama_and_examples, precision):
    assert measure_gradient_error(*llama_and_examples, precision) < TOLERANCE[precision]


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", TF32_TOLERANCE), ("bfloat16", 0.05)])
@pytest.mark.parametrize("compute_losses", [compute_shared_prefix_losses, compute_packed_losses])
def test_qwen_gradient_equals_the_cpu_reference(llama_and_examples, compute_losses, precision, tolerance):
    model, examples = build_qwen(), llama_and_examples[1][-9:]
    expected = torch.autograd.grad(
        sum(compute_reference_loss(model, example) for example in examples), list(model.parameters())
    )
    with use_precision(model.cuda(), precision):
        compute_losses(model, examples, 4096, torch.Tensor.backward)
    assert describe_kernels(model.config, model.device)["delta_rule"] == "fla"
    for (name, weight), gradient in zip(model.named_parameters(), expected, strict=True):
        assert (weight.grad.cpu() - gradient).norm() < tolerance * gradient.norm(), name


def test_greedy_decoding_equals_the_cpu(llama_and_examples):
    model, examples = llama_and_examples
    prompts = [example.ids[: example.spans[0]].tolist() for example in examples]
    assert dict(decode_greedily(model, prompts, 8, [-1])) == dict(
        decode_greedily(copy.deepcopy(model).cpu(), prompts, 8, [-1])
    )


@pytest.mark.parametrize("has_ancestry", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 5e-3)])
def test_the_attention_kernel_equals_pytorch(dtype, tolerance, has_ancestry):
    torch.manual_seed(0)
    with torch.device("cuda"):
        query, cache = torch.randn(150, 2048, dtype=dtype), torch.randn(2000, 3, 2, 16, 128, dtype=dtype)
        ancestry = torch.randint(3, (50, 3, 40), dtype=torch.uint8) if has_ancestry else None
        table = PageTable(torch.randperm(2000).view(50, 40), 3 * torch.randint(1, 41, (50,)), ancestry)
    expected = attend_with_torch(query.float(), cache.float(), table)
    torch.testing.assert_close(attend_to_pages(query, cache, table).float(), expected, atol=tolerance, rtol=0)


def test_both_nllb_engines_equal_ctranslate2_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    model = save_tiny_nllb(tmp_path / "model", pairs := sample_pairs("human").head(32))
    training_requests = pairs.select("src", "src_lang", "tgt_lang").rows()
    requests = training_requests + sample_pairs("test").select("src", "src_lang", "tgt_lang").rows()
    expected = CTranslate2(model, 3, "float32", 30, devices=["cpu"]).translate_mixed(requests)
    assert TorchNllb(model, 3, "float32", 30, batch_tokens=1000).translate_mixed(requests) == expected
    for engine in (TorchNllb(model, 3, "float16", 30), CTranslate2(model, 3, "int8_float16", 30)):
        assert engine.translate_mixed(training_requests) == expected[: len(training_requests)]
