"""The PyTorch engine gives CTranslate2's translations in float32, at any batch size."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from test_ct2 import HELD_OUT_TEXTS, PAIRS, RAIN, generate_with_transformers, get_engine, save_m2m100, save_marian

from afrislm.errors import UserError
from afrislm.languages import language
from afrislm.protocols import Translation
from afrislm.translate import beam_search
from afrislm.translate.beam_search import VOCABULARY_BLOCK, select_top_tokens
from afrislm.translate.ct2 import CTranslate2, get_or_convert_model
from afrislm.translate.nllb import TorchNllb
from afrislm.translate.translators import load_translator, translate_requests
from afrislm.translate.untrained import build_random_nllb, save_tiny_nllb, train_nllb_tokenizer

TARGETS = ["swh", "hau", "yor", "amh"]
TEXTS = [*PAIRS.filter(src_lang="eng", tgt_lang="swh")["src"], *HELD_OUT_TEXTS[:12]]


pytestmark = pytest.mark.usefixtures("isolate_conversion_cache")


@pytest.fixture(scope="module")
def nllb(tmp_path_factory):
    """Trained so briefly that beams disagree and end at different steps."""
    return save_tiny_nllb(tmp_path_factory.mktemp("nllb"), PAIRS, steps=40)


def create_engine(model, **options):
    return TorchNllb(model, **{"precision": "float32", "max_new_tokens": 30} | options)


@pytest.mark.parametrize(("beam", "max_new_tokens"), [(1, 30), (2, 30), (3, 30), (3, 8), (5, 30), (3, 1)])
def test_float32_equals_ctranslate2(nllb, beam, max_new_tokens):
    options = {"beam": beam, "precision": "float32", "max_new_tokens": max_new_tokens}
    actual = TorchNllb(nllb, **options).translate_many(TEXTS, "eng", TARGETS)
    reference = CTranslate2(nllb, **options, devices=["cpu"])
    assert actual == {target: reference.translate(TEXTS, "eng", target) for target in TARGETS}
    outputs = {translation for translations in actual.values() for translation in translations}
    assert max_new_tokens != 8 or {translation.cut_off for translation in outputs} == {False, True}


def save_random_model(directory, end_weight):
    """A model whose output depends on its whole context. With an `end_weight` of 0 it never ends a sentence."""
    model, tokenizer = build_random_nllb(HELD_OUT_TEXTS, vocabulary_size=640, width=32, layer_count=2)
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(12 if weight.ndim == 2 and weight is not model.lm_head.weight else 1)
        model.model.decoder.layer_norm.weight.fill_(15)
        model.lm_head.weight[tokenizer.eos_token_id] = torch.randn(32) * end_weight
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


@pytest.mark.parametrize("beam", [2, 4])
def test_hypotheses_of_many_lengths_are_ranked_as_in_ctranslate2(tmp_path, beam):
    save_random_model(tmp_path / "model", end_weight=0.08)
    options = {"beam": beam, "precision": "float32", "max_new_tokens": 20}
    actual = TorchNllb(tmp_path / "model", **options).translate_many(HELD_OUT_TEXTS, "eng", TARGETS)
    assert actual == CTranslate2(tmp_path / "model", **options, devices=["cpu"]).translate_many(
        HELD_OUT_TEXTS, "eng", TARGETS
    )
    lengths = {len(row.text) for translations in actual.values() for row in translations if not row.cut_off}
    assert len(lengths) > 5


def test_the_beam_changes_translations_and_greedy_equals_transformers(nllb):
    greedy = create_engine(nllb, beam=1).translate(TEXTS, "eng", "swh")
    assert greedy == generate_with_transformers(nllb, TEXTS, 30, "eng_Latn", language("swh").nllb)
    assert greedy != create_engine(nllb, beam=3).translate(TEXTS, "eng", "swh")


@pytest.mark.filterwarnings("ignore:Recommended")
def test_m2m100_with_several_layers_equals_ctranslate2(tmp_path):
    tokenizer, config, _, _ = save_m2m100(tmp_path)
    config.encoder_layers = config.decoder_layers = 3
    torch.manual_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(directory := tmp_path / "model")
    tokenizer.save_pretrained(directory)
    actual = create_engine(directory, max_new_tokens=4).translate(HELD_OUT_TEXTS, "eng", "swh")
    expected = CTranslate2(directory, precision="float32", max_new_tokens=4).translate(HELD_OUT_TEXTS, "eng", "swh")
    rows = [row for row, translation in enumerate(expected) if "madeupword" not in translation.text]
    assert [actual[row] for row in rows] == [expected[row] for row in rows] and len({actual[row] for row in rows}) > 3


@pytest.fixture(scope="module")
def engine_and_expected(nllb):
    engine = create_engine(nllb)
    requests = [(text, "eng", target) for text in TEXTS for target in TARGETS] + PAIRS[1::8].select(
        "src", "src_lang", "tgt_lang"
    ).rows()
    return engine, dict(zip(requests, engine.translate_mixed(requests), strict=True))


@settings(max_examples=10)
@given(st.randoms(use_true_random=False), st.integers(1, 300))
def test_a_translation_does_not_depend_on_its_batch(engine_and_expected, random, batch_tokens):
    engine, expected = engine_and_expected
    get_engine(engine).beam_search.batch_tokens = batch_tokens
    requests = random.choices(list(expected), k=12)
    assert translate_requests(engine, requests) == [expected[request] for request in requests]


def test_full_cache_requeues_groups_and_never_grows(tmp_path, monkeypatch):
    save_random_model(tmp_path, end_weight=0)
    requests = [(text[:30], "eng", target) for text in HELD_OUT_TEXTS[:8] for target in TARGETS]
    expected = create_engine(tmp_path, max_new_tokens=60, batch_tokens=100_000).translate_mixed(requests)
    run_step, steps = beam_search._run_step, []

    def record_step(search):
        steps.append((search.caches.shape[1], len(search.queue), search.groups.step.tolist()))
        return run_step(search)

    monkeypatch.setattr(beam_search, "_run_step", record_step)
    assert create_engine(tmp_path, max_new_tokens=60, batch_tokens=200).translate_mixed(requests) == expected
    page_counts, queue_lengths, positions = zip(*steps, strict=True)
    assert set(page_counts) == {401}
    assert list(queue_lengths) != sorted(queue_lengths, reverse=True)  # groups were requeued
    assert any(len(set(row)) > 1 for row in positions)  # and joined a batch in progress


def test_a_sentence_is_encoded_once_and_finished_rows_are_dropped(nllb):
    engine, encoded_rows, decoded_rows = create_engine(nllb, batch_tokens=100_000), [], []
    search = get_engine(engine).beam_search
    search.encoder.layers[0].fc1.register_forward_pre_hook(lambda _, inputs: encoded_rows.append(len(inputs[0])))
    search.decoder.layers[0].fc1.register_forward_pre_hook(lambda _, inputs: decoded_rows.append(len(inputs[0])))
    engine.translate_many(TEXTS, "eng", TARGETS[:1])
    decoded_rows.clear()
    engine.translate_many(TEXTS, "eng", TARGETS)
    assert encoded_rows[0] == encoded_rows[1] and len(encoded_rows) == 2
    assert decoded_rows[0] == 3 * len(TEXTS) * len(TARGETS) > 2 * decoded_rows[-1]


def test_blank_and_overlong_inputs_are_not_decoded(nllb):
    engine = create_engine(nllb)
    blank, long, short = engine.translate([" ", "night " * 511, RAIN], "eng", "swh")
    assert (blank, long, [short]) == (Translation(""), Translation("", True), engine.translate([RAIN], "eng", "swh"))
    assert engine.translate([], "eng", "swh") == [] and engine.translate(["night " * 511], "eng", "swh") == [long]


@given(st.integers(1, 9), st.integers(1, 12), st.integers(0, 100))
def test_the_top_tokens_are_those_of_a_full_search(block_count, count, seed):
    logits = torch.randn(4, block_count * VOCABULARY_BLOCK, generator=torch.Generator().manual_seed(seed)) * 5
    log_probabilities, token_ids = select_top_tokens(logits, count)
    assert token_ids.sort().values.equal(logits.topk(count).indices.sort().values)
    torch.testing.assert_close(log_probabilities, logits.log_softmax(1).gather(1, token_ids))


@pytest.mark.parametrize("translator_class", [TorchNllb, CTranslate2])
@pytest.mark.integration
def test_a_process_for_each_device_gives_the_same_translations(nllb, translator_class):
    single, double = (
        translator_class(nllb, precision="float32", max_new_tokens=30, devices=["cpu"] * count) for count in (1, 2)
    )
    assert double.translate_many(TEXTS, "eng", TARGETS) == single.translate_many(TEXTS, "eng", TARGETS)
    double.close()


def test_the_engine_is_in_the_signature(nllb):
    specs = [
        {"use": "nllb", "model": str(nllb), "precision": "float32", "engine": name} for name in ("torch", "ctranslate2")
    ]
    assert [load_translator(spec).signature()["engine"] for spec in specs] == ["torch", "ctranslate2"]
    with pytest.raises(UserError, match=r"Unknown engine 'pytorch'\. Did you mean 'torch'"):
        load_translator({"use": "nllb", "engine": "pytorch"})


@pytest.mark.filterwarnings("ignore:Recommended")
def test_unusable_models_raise(nllb, tmp_path):
    def translate_with(model, **options):
        return create_engine(model, **options).translate([RAIN], "eng", "swh")

    def copy_with_weights(name, change):
        shutil.copytree(nllb, tmp_path / name)
        save_file(change(load_file(nllb / "model.safetensors")), tmp_path / name / "model.safetensors")
        return tmp_path / name

    with pytest.raises(UserError, match="engine: ctranslate2"):
        translate_with(get_or_convert_model(str(nllb), "float32", tmp_path), tokenizer=nllb)
    save_marian(tmp_path)[0].save_pretrained(tmp_path / "marian")
    with pytest.raises(UserError, match="engine: ctranslate2"):
        translate_with(tmp_path / "marian")
    train_nllb_tokenizer(HELD_OUT_TEXTS, 100).save_pretrained(tmp_path / "other")
    with pytest.raises(UserError, match="as `tokenizer`"):
        translate_with(nllb, tokenizer=tmp_path / "other")
    with pytest.raises(UserError, match="lacks 4 of its weights"):
        translate_with(
            copy_with_weights("partial", lambda state: {key: state[key] for key in state if "fc1" not in key})
        )
    with pytest.raises(UserError, match="not finite"):
        translate_with(copy_with_weights("overflowing", lambda state: {key: state[key] * 1e30 for key in state}))


INTERPRET_KERNEL = """
import itertools, torch
from afrislm.translate.attention_kernel import attend_with_triton
from afrislm.translate.beam_search import PageTable, attend_with_torch

torch.manual_seed(0)
for beam_size, head_dim, has_ancestry in itertools.product((1, 3, 20), (16, 64), (False, True)):
    steps, cache = torch.tensor([1, 7, 12]), torch.randn(40, beam_size, 2, 2, head_dim)
    cache[0] = torch.nan
    pages = (torch.randperm(39)[:36] + 1).view(3, 12) * (torch.arange(12) < steps[:, None])
    slot_counts = steps * beam_size - (0 if has_ancestry else beam_size // 2)
    ancestry = torch.randint(beam_size, (3, beam_size, 12), dtype=torch.uint8)
    fields = pages, slot_counts, ancestry if has_ancestry else None
    query = torch.randn(3 * beam_size, 6 * head_dim)[:, : 2 * head_dim]
    expected = attend_with_torch(query, cache, PageTable(*fields))
    torch.testing.assert_close(attend_with_triton(query, cache, *fields), expected)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")
def test_the_triton_kernel_equals_pytorch_under_the_interpreter():
    subprocess.run([sys.executable, "-c", INTERPRET_KERNEL], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize(("dtype", "has_ancestry"), [("fp16", True), ("bf16", False), ("fp32", True)])
def test_the_triton_kernel_compiles_for_an_h100(dtype, has_ancestry, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from afrislm.translate.attention_kernel import LAUNCH_OPTIONS, paged_attention_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    options = {name: LAUNCH_OPTIONS[name] for name in ("num_warps", "num_stages")}
    constants = {"BEAM_SIZE": 3, "HEAD_COUNT": 16, "HEAD_DIM": 128, "ROW_BLOCK": 16, "HAS_ANCESTRY": has_ancestry}
    constants["SLOT_BLOCK"] = LAUNCH_OPTIONS["SLOT_BLOCK"]
    types = [f"*{dtype}", f"*{dtype}", "*i64", "*i64", "*u8", f"*{dtype}", "i32", "i32", "fp32", *["constexpr"] * 6]
    signature = dict(zip(paged_attention_kernel.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(paged_attention_kernel, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    assert "sm_90" in compiled.asm["ptx"] and compiled.asm["cubin"]
