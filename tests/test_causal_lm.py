"""Batched translation equals plain `generate`, one sentence at a time."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tiny import SMOLLM2, sample_pairs, save_tiny_llama, save_tiny_qwen
from transformers import AutoModelForCausalLM, AutoTokenizer

from afrislm.errors import UserError
from afrislm.hub import download_model
from afrislm.progress import listen_to_progress
from afrislm.prompts import build_prompt_messages
from afrislm.protocols import Translation
from afrislm.translate import causal_lm, decode
from afrislm.translate.causal_lm import ChatModel
from afrislm.translate.decode import decode_greedily, find_shared_prefix_length, optimize_for_inference

REQUESTS = sample_pairs("test").select("src", "src_lang", "tgt_lang").rows()[::17]


@pytest.fixture(scope="module", params=[save_tiny_llama, save_tiny_qwen])
def model_directory(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("model"))


def translate_with_transformers(model_directory, requests, max_new_tokens, extra_stop_ids=()):
    """Each request's new tokens and translation, using only the prompt wording from afrislm."""
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype="float32")
    stops = [*tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"]), *extra_stop_ids]
    tokens, translations = [], []
    for request in requests:
        inputs = tokenizer.apply_chat_template(
            build_prompt_messages(*request), add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
        )
        output_ids = model.generate(**inputs, do_sample=False, max_new_tokens=max_new_tokens, eos_token_id=stops)
        tokens.append(new_ids := output_ids[0, inputs["input_ids"].shape[1] :].tolist())
        text = tokenizer.decode([token for token in new_ids if token not in stops], skip_special_tokens=True)
        translations.append(Translation(text.strip(), new_ids[-1] not in stops))
    return tokens, translations


def test_batched_output_equals_unbatched_generate(model_directory, tmp_path):
    tokens, _ = translate_with_transformers(model_directory, REQUESTS[:1], 8)
    stop = tokens[0][3]  # a random model needs a stop token that it happens to produce
    _, expected = translate_with_transformers(model_directory, REQUESTS, 8, [stop])
    assert {translation.cut_off for translation in expected} == {True, False}
    assert len(set(expected)) > 3
    shutil.copytree(model_directory, tmp_path, dirs_exist_ok=True)
    sampling = {"eos_token_id": stop, "do_sample": True, "temperature": 5.0, "repetition_penalty": 9.0}
    (tmp_path / "generation_config.json").write_text(json.dumps(sampling))
    for batch_tokens in (1, 500, 8192):
        assert ChatModel(tmp_path, max_new_tokens=8, batch_tokens=batch_tokens).translate_mixed(REQUESTS) == expected
    length_with_stop = tokens[0].index(stop) + 1
    assert ChatModel(tmp_path, max_new_tokens=length_with_stop).translate_mixed(REQUESTS[:1]) == expected[:1]
    assert not expected[0].cut_off


TEXT_CONFIG = {
    **{"vocab_size": 40, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3},
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}
WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
RECURRENT = {
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "layer_types": ["linear_attention", "full_attention"],
}
VISION_CONFIG = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 16,
}
ARCHITECTURES = {
    **dict.fromkeys(("apertus", "hunyuan_v1_dense", "llama", "mistral", "qwen2", "qwen3"), TEXT_CONFIG),
    "gemma3_text": TEXT_CONFIG | WINDOWED,
    "gemma3": {"text_config": TEXT_CONFIG | WINDOWED, "vision_config": VISION_CONFIG, "mm_tokens_per_image": 1},
    "qwen3_5_text": TEXT_CONFIG | RECURRENT,
    "gpt2": {"vocab_size": 40, "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.3},
    "mamba": {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 1.0},
}
STOP_IDS = [3, 7, 11, 19]
tokens = st.lists(st.integers(0, 39), max_size=7)


def build_random_model(model_type):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **ARCHITECTURES[model_type], tie_word_embeddings=False)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def generate_individually(model, prompts, max_new_tokens):
    options = {"do_sample": False, "max_new_tokens": max_new_tokens, "eos_token_id": STOP_IDS, "pad_token_id": 0}
    rows = [torch.tensor([ids]) for ids in prompts]
    rows = [model.generate(row, attention_mask=torch.ones_like(row), **options)[0, row.shape[1] :] for row in rows]
    return dict(enumerate(row.tolist() for row in rows))


@pytest.fixture(params=[0, 1000], ids=["unpadded", "padded"])
def step_cost(request, monkeypatch):
    monkeypatch.setitem(decode.STEP_COST_TOKENS, "cpu", request.param)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_every_architecture_decodes_as_generate_does(model_type, step_cost):
    assert set(decode.TESTED_ARCHITECTURES) < set(ARCHITECTURES)
    rng, model = np.random.default_rng(0), build_random_model(model_type)
    prefixes = rng.integers(40, size=(2, 6)).tolist()
    prompts = [
        prefixes[row % 2] + rng.integers(40, size=size).tolist() for row, size in enumerate([3, 9, 4, 3, 6, 5, 80])
    ]
    expected = generate_individually(model, prompts, 8)
    assert len({len(output) for output in expected.values()}) > 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AFRISLM_CPU_BACKEND", "onednn")
        assert dict(decode_greedily(optimize_for_inference(model), prompts, 8, STOP_IDS)) == expected


@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_5_text"])
def test_any_prompts_decode_as_generate_does(model_type, step_cost):
    model = build_random_model(model_type)

    @settings(max_examples=20)
    @given(tokens, st.lists(tokens.filter(len), max_size=4), st.integers(1, 5))
    def check_prompts(prefix, suffixes, max_new_tokens):
        prompts = [prefix + suffix for suffix in suffixes]
        assert dict(decode_greedily(model, prompts, max_new_tokens, STOP_IDS)) == generate_individually(
            model, prompts, max_new_tokens
        )

    check_prompts()


@pytest.mark.parametrize(("row_count", "expected_step_count"), [(2, 4), (40, 34)])
def test_a_few_unequal_prompts_are_padded_and_many_are_not(row_count, expected_step_count):
    model, steps = build_random_model("llama"), []
    model.register_forward_pre_hook(lambda *arguments: steps.append(1))
    prompts = [[1] * 50, *[[2] * 20] * (row_count - 1)]
    assert [len(output) for _, output in decode_greedily(model, prompts, 4, [39])] == [4] * row_count
    assert len(steps) - expected_step_count in (0, 1)  # one extra step if a shared prefix is computed separately


def test_shared_prefix_is_computed_once_and_finished_rows_are_dropped():
    model, token_counts = build_random_model("llama"), []
    prompts = [[*range(20, 40), row, row] for row in range(8)]
    model.register_forward_pre_hook(
        lambda _, __, kwargs: token_counts.append(kwargs["input_ids"].numel()), with_kwargs=True
    )
    outputs = dict(decode_greedily(model, prompts, 12, STOP_IDS))
    assert len({len(output) for output in outputs.values()}) > 2
    assert sum(token_counts) == 20 + sum(2 + len(output) - 1 for output in outputs.values())


@given(st.lists(st.lists(st.integers(0, 1), min_size=5, max_size=5), min_size=1, max_size=6))
def test_shared_prefix_length_maximizes_saved_tokens(rows):
    saved = [
        prefix_length * (len(rows) - len({tuple(row[:prefix_length]) for row in rows})) for prefix_length in range(5)
    ]
    assert saved[find_shared_prefix_length(np.array(rows))] == max(saved)


def test_out_of_memory_retries_give_the_same_translations(model_directory, monkeypatch):
    expected, sizes = ChatModel(model_directory, max_new_tokens=4).translate_mixed(REQUESTS), []

    def decode_with_limited_memory(model, prompts, *rest):
        sizes.append(len(prompts))
        if len(prompts) > 3:
            raise torch.OutOfMemoryError
        return decode_greedily(model, prompts, *rest)

    monkeypatch.setattr(causal_lm, "decode_greedily", decode_with_limited_memory)
    assert ChatModel(model_directory, max_new_tokens=4).translate_mixed(REQUESTS) == expected
    assert max(sizes) > 3


@pytest.mark.integration
def test_two_worker_processes_equal_one_device(tmp_path, capfd):
    model = ChatModel(save_tiny_llama(tmp_path), max_new_tokens=4, devices=["cpu", "cpu"])
    single_device, reports = ChatModel(tmp_path, max_new_tokens=4), []
    with listen_to_progress(lambda *progress: reports.append(progress)):
        assert model.translate_mixed(REQUESTS) == single_device.translate_mixed(REQUESTS)
        assert len(workers := model._pool._workers[:]) == 2 and reports[-1][1:] == (len(REQUESTS),) * 2
        messages = build_prompt_messages("Thank you.", "eng", "hau")
        assert model.generate_reply(messages, len) == single_device.generate_reply(messages, len)
        reports.clear()
        with pytest.raises(UserError, match="The text 'maji maji"):
            model.translate(["Habari", "maji " * 5000], "swh", "eng")
    assert not reports and all(worker.process.poll() is not None for worker in workers)
    assert capfd.readouterr() == ("", "")


def test_streamed_reply_equals_generate(model_directory):
    model, chunks, messages = (
        ChatModel(model_directory, max_new_tokens=12),
        [],
        build_prompt_messages("Thank you.", "eng", "hau"),
    )
    output = model.generate_reply(messages, chunks.append)
    assert [output] == translate_with_transformers(model_directory, [("Thank you.", "eng", "hau")], 12)[1]
    assert "".join(chunks) == output.text and len(chunks) > 3
    assert len({model.generate_reply(messages, len, temperature=2) for _ in range(3)}) > 1
    with pytest.raises(UserError, match="and the limit is"):
        model.generate_reply([{"role": "user", "content": "maji " * 40_000}], len)


def test_bfloat16_model_handles_blank_input_and_prints_nothing(model_directory, capfd):
    model = ChatModel(model_directory, "bfloat16", max_new_tokens=2)
    assert model.translate([], "eng", "swh") == []
    assert model.translate([" ", "Water"], "eng", "swh")[0] == Translation("")
    assert capfd.readouterr() == ("", "")


def test_output_limit_beyond_the_context_raises(model_directory):
    with pytest.raises(UserError, match=r"The text .Water.* with max_new_tokens 40000"):
        ChatModel(model_directory, max_new_tokens=40_000).translate(["Water"], "eng", "swh")


def test_missing_weights_raise(model_directory, tmp_path):
    shutil.copytree(model_directory, tmp_path, dirs_exist_ok=True)
    weights = load_file(model_directory / "model.safetensors")
    save_file({k: v for k, v in weights.items() if "1.mlp.up_proj" not in k}, tmp_path / "model.safetensors")
    assert ChatModel(tmp_path).signature() != ChatModel(model_directory).signature()
    with pytest.raises(UserError, match="lacks 1 of its weights"):
        ChatModel(tmp_path).translate(["Water"], "eng", "swh")


def test_directory_without_a_model_raises(tmp_path):
    with pytest.raises(UserError, match=str(tmp_path)):
        ChatModel(tmp_path).translate(["Water"], "eng", "swh")


def test_planning_needs_no_torch(tmp_path):
    code = (
        "import sys; from afrislm.translate.translators import load_translator;"
        "[load_translator({'use': use, 'model': sys.argv[1]}) for use in ('chat', 'gguf')];"
        "print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.integration
def test_smollm2_batched_output_equals_unbatched_generate():
    requests = REQUESTS[:6]
    assert (
        ChatModel(SMOLLM2, max_new_tokens=20).translate_mixed(requests)
        == translate_with_transformers(download_model(SMOLLM2), requests, 20)[1]
    )
