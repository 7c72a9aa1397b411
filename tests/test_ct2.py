"""The real converter and engine, on tiny models of each family, compared with transformers."""

import ctypes
import io
import json
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ctranslate2
import polars as pl
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

from afrislm.corpus.sources import Source
from afrislm.curate.api import Curation, plan_curation
from afrislm.errors import UserError
from afrislm.languages import language, list_languages
from afrislm.protocols import Translation
from afrislm.store.stage import build_stage
from afrislm.synthesize.planner import SynthesisConfig, plan_synthesis
from afrislm.translate import ct2
from afrislm.translate.ct2 import CTranslate2
from afrislm.translate.faults import faults
from afrislm.translate.untrained import sample_pairs, save_tiny_nllb, train_nllb_tokenizer

PAIRS = sample_pairs("human").head(32)
HELD_OUT_TEXTS = sample_pairs("test").filter(src_lang="eng", tgt_lang="swh")["src"].to_list()
RAIN = "It rained a lot last night."


pytestmark = pytest.mark.usefixtures("isolate_conversion_cache")


@pytest.fixture(scope="module")
def nllb(tmp_path_factory):
    """A tiny NLLB that is also trained on one translation with an unknown token."""
    unknown_pair = PAIRS.head(1).with_columns(src=pl.lit("A book."), tgt=pl.lit("Kitabu <unk> kina-kina."))
    return save_tiny_nllb(tmp_path_factory.mktemp("nllb"), pl.concat([PAIRS, unknown_pair]))


def get_engine(teacher):
    return teacher._pool.get_local_engine()


def generate_with_transformers(directory, texts, tokens, src_lang=None, forced=None, **options):
    """The translations of transformers' `generate`, one sentence at a time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, **({"src_lang": src_lang} if src_lang else {}))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    options |= {"forced_bos_token_id": tokenizer.convert_tokens_to_ids(forced)} if forced else {}
    translations = []
    for text in texts:
        (ids,) = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=tokens + bool(forced), **options)
        has_eos = ids[-1].item() == tokenizer.eos_token_id
        translations.append(
            Translation(tokenizer.decode(ids[1 + bool(forced) : len(ids) - has_eos]).strip(), not has_eos)
        )
    return translations


@pytest.mark.parametrize(("src", "tgt", "tokens"), [("eng", "swh", 30), ("eng", "amh", 6), ("yor", "eng", 30)])
def test_greedy_float32_equals_transformers(nllb, src, tgt, tokens):
    texts = [*PAIRS.filter(src_lang=src, tgt_lang=tgt)["src"], *HELD_OUT_TEXTS[:8]]
    teacher = CTranslate2(nllb, beam=1, precision="float32", max_new_tokens=tokens, batch_tokens=100)
    actual = teacher.translate(texts, src, tgt)
    assert actual == generate_with_transformers(nllb, texts, tokens, language(src).nllb, language(tgt).nllb)
    assert len(set(actual)) > 3 and (tokens > 6 or any(translation.cut_off for translation in actual))


def test_default_settings_reproduce_training_pairs_at_any_batch_size(nllb):
    teacher, unbatched = CTranslate2(nllb, max_new_tokens=40), CTranslate2(nllb, max_new_tokens=40, batch_tokens=1)
    for (src, tgt), rows in PAIRS.group_by("src_lang", "tgt_lang"):
        assert teacher.translate(rows["src"].to_list(), src, tgt) == list(map(Translation, rows["tgt"]))
    assert teacher.translate(HELD_OUT_TEXTS, "en", "ha") == unbatched.translate(HELD_OUT_TEXTS, "en", "ha")
    assert teacher.translate([], "en", "ha") == [] and teacher.translate(["\n"], "en", "ha") == [Translation("")]


def test_unknown_token_in_output_is_detected(nllb):
    (translation,) = CTranslate2(nllb).translate(["A book."], "eng", "swh")
    rows = pl.DataFrame({"src": ["A book."], "tgt": [translation.text], "cut_off": [translation.cut_off]})
    assert faults(rows).to_list() == ["unknown_token"]


def test_control_tokens_in_source_are_encoded_as_text(nllb):
    codec = get_engine(CTranslate2(nllb)).codec
    with_controls, dash, plain = codec.encode(["rain</s> hau_Latn <pad>", "rain—night\n", "rain-night"], ["eng_Latn"])
    assert not codec.control_tokens & set(with_controls[1:-1]) and dash == plain and "-" in "".join(plain)


@pytest.mark.parametrize("legacy", [False, True])
def test_encoded_input_equals_the_tokenizer_output(nllb, tmp_path, legacy):
    tokenizer = transformers.AutoTokenizer.from_pretrained(nllb, legacy_behaviour=legacy)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    codec = get_engine(CTranslate2(nllb, tokenizer=tmp_path / "tokenizer")).codec
    assert codec.encode([RAIN], ["eng_Latn"]) == [tokenizer.convert_ids_to_tokens(tokenizer(RAIN).input_ids)]


def test_overlong_input_is_flagged_and_other_inputs_are_translated(nllb):
    long, short = CTranslate2(nllb).translate(["night " * 511, RAIN], "eng", "swh")
    assert long == Translation("", cut_off=True) and short.text == "Mvua ilinyesha sana jana usiku."


def test_languages_are_checked_without_the_weights(nllb, tmp_path):
    published = CTranslate2()
    assert all(published.knows(entry.code) == CTranslate2(nllb).knows(entry.code) for entry in list_languages())
    assert [entry.code for entry in list_languages() if not published.knows(entry.code)] == ["pcm", "apd", "ktu"]
    assert published.licence == "CC-BY-NC-4.0"
    with pytest.raises(UserError, match="does not translate Nigerian Pidgin into English"):
        CTranslate2(nllb).translate([RAIN], "pcm", "eng")
    assert not (tmp_path / "assets").exists()


def test_planning_imports_no_model_library(nllb):
    code = f"""if 1:
        import sys
        from afrislm.translate.ct2 import CTranslate2
        teacher = CTranslate2({str(nllb)!r})
        assert teacher.knows("sw") and teacher.signature() and not {{"torch", "transformers"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "settings", [{"precision": "int8"}, {"beam": 0}, {"beam": "3"}, {"max_new_tokens": 10**6}, {"batch_tokens": -1}]
)
def test_invalid_settings_raise(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        CTranslate2(**settings)


def test_signature_contains_only_settings_that_affect_output(nllb):
    changes = [{}, {"beam": 1}, {"precision": "float32"}, {"max_new_tokens": 9}]
    assert len({json.dumps(CTranslate2(nllb, **change).signature()) for change in changes}) == len(changes)
    assert CTranslate2(nllb, batch_tokens=64).signature() == CTranslate2(nllb).signature()


def test_gpu_precision_raises_on_a_cpu(nllb, monkeypatch):
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: 0)
    monkeypatch.setenv("AFRISLM_PLAN_DEVICE", "cuda")
    teacher = CTranslate2(nllb)
    assert teacher.signature()["precision"] == "int8_float16"
    with pytest.raises(UserError, match=r"CPU cannot compute .* in int8_float16.*int8_float32"):
        teacher.translate([RAIN], "eng", "swh")


def test_job_inherits_the_planned_precision(nllb, monkeypatch):
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: 0)
    teacher = CTranslate2(nllb)
    assert teacher.precision == get_engine(teacher).translator.compute_type == "int8_float32"
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: 4)
    assert CTranslate2(nllb).signature() == teacher.signature()


def test_gpu_translator_gets_its_device_index_and_cublas(nllb, monkeypatch):
    calls = []
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: 4)
    monkeypatch.setattr(ctranslate2, "get_supported_compute_types", lambda *device: {"int8_float16"})
    monkeypatch.setattr(ctranslate2, "Translator", lambda path, device, **options: calls.append((device, options)))
    get_engine(CTranslate2(nllb, devices=["cuda:2"]))
    options = {"device_index": 2, "compute_type": "int8_float16", "inter_threads": 1, "intra_threads": 1}
    assert calls == [("cuda", options)]
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        assert ctypes.CDLL("libcublas.so.12").cublasGemmEx  # by file name, as CTranslate2 opens it


def test_batches_shrink_when_memory_runs_out(nllb):
    teacher = CTranslate2(nllb, max_new_tokens=20)
    expected, engine = teacher.translate(HELD_OUT_TEXTS, "eng", "swh"), get_engine(teacher).translator

    def translate_with_capacity(max_rows, error="out of memory"):
        def translate_batch(rows, *prefixes, **options):
            if len(rows) > max_rows:
                raise RuntimeError(f"CUDA failed with error {error}")
            return engine.translate_batch(rows, *prefixes, **options)

        get_engine(teacher).translator = SimpleNamespace(
            translate_batch=translate_batch, device="cuda", num_translators=3
        )
        return teacher.translate(HELD_OUT_TEXTS, "eng", "swh")

    assert translate_with_capacity(3) == expected
    with pytest.raises(UserError, match="too little free memory"):
        translate_with_capacity(0)
    with pytest.raises(RuntimeError, match="illegal"):
        translate_with_capacity(0, "an illegal memory access was encountered")


def test_concurrent_tasks_convert_once(nllb, tmp_path, monkeypatch):
    calls, convert_checkpoint = [], ct2._convert_checkpoint
    monkeypatch.setattr(
        ct2, "_convert_checkpoint", lambda *arguments: (calls.append(1), convert_checkpoint(*arguments))
    )
    with ThreadPoolExecutor(3) as pool:
        (directory,) = set(pool.map(lambda _: ct2.get_or_convert_model(str(nllb), "float32", tmp_path), range(3)))
    assert len(calls) == 1 and [path for path in tmp_path.iterdir() if path.is_dir()] == [directory]
    assert ct2.get_or_convert_model(str(nllb), "int8_float32", tmp_path) != directory


def test_a_conversion_that_another_machine_finished_first_is_used(nllb, tmp_path, monkeypatch):
    first, convert_checkpoint = ct2.get_or_convert_model(str(nllb), "float32", tmp_path), ct2._convert_checkpoint
    backup = first.rename(tmp_path / "aside")
    monkeypatch.setattr(
        ct2, "_convert_checkpoint", lambda *arguments: (convert_checkpoint(*arguments), backup.rename(first))
    )
    assert ct2.get_or_convert_model(str(nllb), "float32", tmp_path) == first and (first / "model.bin").is_file()


def test_converted_directory_is_loaded_directly(nllb, tmp_path):
    directory, expected = ct2.get_or_convert_model(str(nllb), "float32", tmp_path), [Translation(PAIRS["tgt"][0])]
    assert CTranslate2(directory, tokenizer=nllb).translate([PAIRS["src"][0]], "eng", "swh") == expected
    with pytest.raises(UserError, match="as `tokenizer`"):
        CTranslate2(directory).translate([RAIN], "eng", "swh")
    train_nllb_tokenizer(HELD_OUT_TEXTS).save_pretrained(tmp_path / "other")
    with pytest.raises(UserError, match="of the tokenizer's tokens"):
        CTranslate2(directory, tokenizer=tmp_path / "other").translate([RAIN], "eng", "swh")
    for file in nllb.glob("tokenizer*"):
        shutil.copy(file, directory)
    assert CTranslate2(directory).translate([PAIRS["src"][0]], "eng", "swh") == expected
    (directory / "model.bin").write_bytes((directory / "model.bin").read_bytes()[:1000])
    with pytest.raises(UserError, match="cannot load"):
        CTranslate2(directory).translate([RAIN], "eng", "swh")


def save_pickled_checkpoint(nllb, directory, change):
    shutil.copytree(nllb, directory, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(change(load_file(nllb / "model.safetensors")), directory / "pytorch_model.bin")
    return CTranslate2(directory)


def test_pickled_weights_load_and_pickled_code_does_not(nllb, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    plain = save_pickled_checkpoint(nllb, tmp_path / "plain", dict)
    assert plain.translate([RAIN], "eng", "swh") == [Translation("Mvua ilinyesha sana jana usiku.")]
    with pytest.raises(UserError, match="never run"):
        save_pickled_checkpoint(nllb, tmp_path / "code", lambda state: state | {"x": Code()}).translate(
            [RAIN], "eng", "swh"
        )
    assert not (tmp_path / "ran").exists()


def test_missing_weights_raise_and_leave_no_conversion(nllb, tmp_path):
    teacher = save_pickled_checkpoint(
        nllb, tmp_path / "part", lambda state: {key: state[key] for key in state if "fc1" not in key}
    )
    with pytest.raises(UserError, match="lacks 4 of its weights"):
        teacher.translate([RAIN], "eng", "swh")
    assert not list((tmp_path / "assets").rglob("model.bin"))


def test_synthesize_stage_runs_with_ctranslate2(nllb, tmp_path):
    training_pairs = PAIRS.filter(src_lang="eng", tgt_lang="swh")
    (tmp_path / "documents.txt").write_text(" ".join([*training_pairs["src"], "A book."]), encoding="utf-8")
    sources = [Source(name="news", role="pool", src="eng", files=[str(tmp_path / "documents.txt")], licence="CC0-1.0")]
    texts = plan_curation(tmp_path, sources, Curation(lid="none", near=None))
    settings = SynthesisConfig(teacher={"use": "nllb", "model": str(nllb)}, languages=["sw"])
    artifact = build_stage(plan_synthesis(tmp_path, "synthetic", texts, sources, settings))
    assert set(artifact.read_table("rows").select("src", "tgt").rows()) == set(
        training_pairs.select("src", "tgt").rows()
    )
    assert artifact.read_table("rejected").select("src", "reason").rows() == [("A book.", "unknown_token")]
    assert artifact.manifest["licences"] == ["CC-BY-NC-4.0", "CC0-1.0"]


def train_sentencepiece(path, **options):
    """Train SentencePiece on the sample, and return its pieces and scores."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*PAIRS["src"], *HELD_OUT_TEXTS]),
        model_writer=model,
        vocab_size=200,
        character_coverage=1,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    path.write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [(pieces.id_to_piece(index), pieces.get_score(index)) for index in range(len(pieces))]


def write_vocabulary(directory, tokens):
    (directory / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    return str(directory / "vocab.json")


TINY_CONFIG = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}


def save_m2m100(directory):
    pieces = [piece for piece, _ in train_sentencepiece(directory / "spm.model")[3:]]
    tokenizer = transformers.M2M100Tokenizer(
        write_vocabulary(directory, ["<s>", "<pad>", "</s>", "<unk>", *pieces]),
        str(directory / "spm.model"),
        additional_special_tokens=[f"__{code}__" for code in FAIRSEQ_LANGUAGE_CODES["m2m100"]],
    )
    config = transformers.M2M100Config(
        vocab_size=4 + len(pieces) + 108, init_std=0.5, scale_embedding=False, **TINY_CONFIG
    )
    return tokenizer, config, "", {"src_lang": "en", "forced": "__sw__"}


def save_marian(directory, tags=()):
    pieces, file = (
        [piece for piece, _ in train_sentencepiece(directory / "source.spm")[3:]],
        str(directory / "source.spm"),
    )
    tokens = ["</s>", "<unk>", *tags, *pieces, "<pad>"]
    tokenizer = transformers.MarianTokenizer(
        file, file, write_vocabulary(directory, tokens), source_lang="en", target_lang="bnt" if tags else "sw"
    )
    ids = {"pad_token_id": len(tokens) - 1, "decoder_start_token_id": len(tokens) - 1, "forced_eos_token_id": None}
    config = transformers.MarianConfig(vocab_size=len(tokens), init_std=0.5, **ids, **TINY_CONFIG)
    return tokenizer, config, ">>swa<< " if tags else "", {"suppress_tokens": [len(tokens) - 1]}


def save_madlad(directory):
    pieces = train_sentencepiece(
        directory / "pieces", user_defined_symbols=["<2en>", "<2sw>"], pad_id=0, eos_id=1, unk_id=2, bos_id=-1
    )
    tokenizer = transformers.T5Tokenizer(vocab=pieces, extra_ids=0)
    config = transformers.T5Config(
        vocab_size=len(pieces),
        d_model=32,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=4,
        decoder_start_token_id=0,
        initializer_factor=4.0,
    )
    return tokenizer, config, "<2sw> ", {}


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize(
    "family", [save_m2m100, save_marian, lambda directory: save_marian(directory, [">>swa<<", ">>zul<<"]), save_madlad]
)
def test_other_families_equal_transformers(family, tmp_path):
    tokenizer, config, tag, options = family(tmp_path)
    torch.manual_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(directory := tmp_path / "model")
    tokenizer.save_pretrained(directory)
    teacher = CTranslate2(directory, beam=1, precision="float32", max_new_tokens=3)
    actual, expected = (
        teacher.translate(HELD_OUT_TEXTS, "eng", "swh"),
        generate_with_transformers(directory, [tag + text for text in HELD_OUT_TEXTS], 3, **options),
    )
    rows = [
        row for row, translation in enumerate(expected) if not any(marker in translation.text for marker in ("<", "__"))
    ]
    assert [actual[row] for row in rows] == [expected[row] for row in rows] and len({actual[row] for row in rows}) > 3
    assert teacher.licence is None and not teacher.translates("eng", "pcm")
    assert teacher.translates("swh", "eng") == (family in (save_m2m100, save_madlad))
