"""Results of format 1 are served only where the current code would compute the same."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from recipes import make_plugin_spec
from test_tokenization import write_config, write_sentencepiece, write_tokenizer_json
from tiny import SMOLLM2, sample_pairs, save_tiny_llama
from tokenizers import Tokenizer, decoders, normalizers

from afrislm.languages import Language, declare_languages, language
from afrislm.plugins import Plugin
from afrislm.protocols import Translation
from afrislm.quality.estimators import load_estimators
from afrislm.quality.neural import MetricX
from afrislm.store import migration
from afrislm.store.artifact import PartitionOutput, write_record
from afrislm.store.caches import TranslationCache
from afrislm.store.files import write_json
from afrislm.store.migration import create_translation_check, matches_released, migrate_scores
from afrislm.translate.causal_lm import ChatModel
from afrislm.translate.ct2 import CTranslate2
from afrislm.translate.translators import load_translator
from afrislm.translate.untrained import train_nllb_tokenizer

TEXTS = ["the rain fell.", "The Rain Fell."]


def write_released_artifact(store, teacher, tgt_lang):
    output = PartitionOutput(store / "synthesize/synthetic-0123456789ab", "00000")
    rows = pl.DataFrame({"src_lang": "eng", "tgt_lang": tgt_lang, "src": list("abcde"), "tgt": ["A", "B", "C", "", ""]})
    output.write_table("rows", rows[:1])
    output.write_table("rejected", rows[1:].with_columns(reason=pl.Series(["cut_off", "loop", "empty", "too_long"])))
    parameters = {"teacher": teacher.signature(), "sources": [["x", repr(language("eng")), repr(language(tgt_lang))]]}
    manifest = {"stage": "synthesize", "parameters": parameters, "facts": [{"number": 0}]}
    write_record(output.directory / "manifest.json", manifest | {"files": output.files, "stamps": output.stamps})
    return output.directory


def translate_letters(store, teacher, tgt_lang="swh", **options):
    requests = pl.DataFrame({"src": list("abcde"), "src_lang": "eng", "tgt_lang": tgt_lang})
    cache = TranslationCache(store, teacher)
    return cache.translate(requests, lambda missing: [Translation("new")] * missing.height, **options)


def test_released_rows_keep_their_text_and_cut_off(tmp_path):
    artifact = write_released_artifact(tmp_path, teacher := load_translator(make_plugin_spec("Echo")), "swh")
    expected = [("A", False), ("B", True), ("C", False), ("", None), ("new", False)]
    assert translate_letters(tmp_path, teacher, needs_cut_off=False).rows() == expected
    assert set(translate_letters(tmp_path, load_translator(make_plugin_spec("Reverser")))["tgt"]) == {"new"}
    shutil.rmtree(artifact)
    assert translate_letters(tmp_path, teacher)["tgt"].to_list() == ["A", "B", "C", "new", "new"]


def test_a_corrupt_released_file_is_not_migrated(tmp_path):
    artifact = write_released_artifact(tmp_path, teacher := load_translator(make_plugin_spec("Echo")), "swh")
    (artifact / "rows/00000-00000.parquet").write_bytes(b"PAR1")
    assert translate_letters(tmp_path, teacher)["tgt"][:2].to_list() == ["new", "B"]


def test_released_rows_are_served_only_under_the_same_language_name(tmp_path):
    teacher = load_translator(make_plugin_spec("Echo"))
    try:
        declare_languages(Language("qaa", "Alpha"))
        write_released_artifact(tmp_path, teacher, "qaa")
        for name, expected in [("Beta", "new"), ("Alpha", "A")]:
            declare_languages(Language("qaa", name))
            assert translate_letters(tmp_path, teacher, "qaa")["tgt"][0] == expected
    finally:
        declare_languages()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [True, True]),
        ({"pre_tokenizer": None}, [False, False]),
        ({"decoder": decoders.Fuse()}, [False, False]),
    ],
)
def test_an_encoder_decoder_keeps_the_translations_that_its_tokenizer_leaves_unchanged(tmp_path, changes, expected):
    train_nllb_tokenizer([*TEXTS, "mvua ilinyesha"] * 5, subword_count=60).save_pretrained(tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    for name, component in changes.items():
        setattr(tokenizer, name, component)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert create_translation_check(CTranslate2(tmp_path, precision="float32"))(TEXTS, ("eng", "swh")) == expected


def test_a_chat_model_keeps_only_the_sentences_with_unchanged_tokens(tmp_path):
    model = save_tiny_llama(tmp_path)
    assert create_translation_check(ChatModel(model))(TEXTS, ("eng", "swh")) == [True, True]
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Replace("Rain", "rain")  # which the class Qwen2Tokenizer ignores
    tokenizer.save(str(model / "tokenizer.json"))
    config = json.loads((model / "tokenizer_config.json").read_text())
    write_json(model / "tokenizer_config.json", config | {"tokenizer_class": "Qwen2Tokenizer"})
    assert create_translation_check(ChatModel(model))(TEXTS, ("eng", "swh")) == [True, False]


@pytest.mark.parametrize("algorithm", ["unigram", "bpe", "json"])
def test_scores_from_a_wrong_tokenizer_are_invalidated_once(tmp_path, algorithm):
    if algorithm == "json":
        write_tokenizer_json(tmp_path, "bpe")
    else:
        write_sentencepiece(tmp_path / "spiece.model", algorithm, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    write_config(tmp_path, "T5")
    estimator, directory = Plugin("metricx", MetricX(str(tmp_path), str(tmp_path)), {}), tmp_path / "scores/metricx-0"
    write_json(directory / "eng-hau/released", 0)
    migrate_scores(directory, {}, estimator)
    (file,) = tmp_path.glob("scores/*/*/released")
    assert file.parents[1].name == ("metricx-0-format1" if algorithm == "bpe" else "metricx-0")
    write_json(directory / "eng-hau/current", 0)
    migrate_scores(directory, {}, estimator)
    assert (directory / "eng-hau/current").exists()


def test_light_matches_its_released_signature():
    """If an edit leaves its scores as they are, update the module's entry in `_VERIFIED_DIGESTS`."""
    (light,) = load_estimators("light")
    assert matches_released({"plugin": ["light", "c69e197b8d06d0b5", {}]}, light.signature(), light)


def test_an_edited_light_does_not_match_its_released_signature(monkeypatch):
    (light,), read_bytes = load_estimators("light"), Path.read_bytes
    signature = light.signature()
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + b"\nEDITED = 1" * (path.name == "light.py"))
    assert not matches_released({"plugin": ["light", "c69e197b8d06d0b5", {}]}, signature, light)


@pytest.mark.parametrize(
    ("statement", "expected"), [("from helpers import rules", True), ("import helpers.rules", False)]
)
def test_a_released_hash_counts_only_if_it_covers_all_of_the_unchanged_code(tmp_path, statement, expected):
    (tmp_path / "helpers").mkdir()
    for name in ("__init__", "rules"):
        (tmp_path / f"helpers/{name}.py").write_text("LIMIT = 1")
    (file := tmp_path / "teacher.py").write_text(f"{statement}\nclass Teacher:\n    def translate(self): pass")
    released = {"plugin": ["Teacher", migration._compute_released_hash(file, ""), {}]}
    teacher = load_translator(f"{file}:Teacher")
    moved = {"plugin": ["Teacher", "another hash", {}]}
    assert (released["plugin"][1] is not None) == expected
    if expected:
        assert matches_released(released, moved, teacher)
        (tmp_path / "helpers/rules.py").write_text("LIMIT = 2")
        assert not matches_released(released, moved, teacher)


@pytest.mark.integration
def test_a_published_chat_model_keeps_its_translations():
    texts = sample_pairs("human").filter(src_lang="eng")["src"].to_list()
    assert all(create_translation_check(ChatModel(SMOLLM2))(texts, ("eng", "swh")))
