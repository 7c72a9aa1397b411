"""A trained model is prompted with the language names that it was trained on, wherever it is used."""

import json
import shutil
from contextlib import closing

import polars as pl
import pytest
from test_gguf import (
    llama_cpp,  # noqa: F401 (a fixture)
    save_convertible_qwen,
)
from tiny import sample_pairs, save_tiny_llama
from worker_engine import Engine

from afrislm.languages import Language, declare_languages, language
from afrislm.store.files import read_json, write_json
from afrislm.train.settings import Training
from afrislm.train.sft import fine_tune
from afrislm.translate.api import translate
from afrislm.translate.export import export_gguf
from afrislm.translate.models import load_prompt_encoder
from afrislm.translate.openai_client import OpenAIClient
from afrislm.translate.prompts import LANGUAGES_KEY, Prompts
from afrislm.workers import DevicePool

DECLARATIONS = (Language("ach", "Acholi"), Language("qaa", "Sheng", "Latn"))


@pytest.fixture(autouse=True)
def reset_declarations():
    yield
    declare_languages()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("student")
    pairs = sample_pairs("human")[:3].with_columns(src_lang=pl.lit("eng"), tgt_lang=pl.Series(["ach", "qaa", "teo"]))
    settings = Training(model=str(save_tiny_llama(directory / "base")), precision="float32", max_length=512)
    declare_languages(*DECLARATIONS)
    trained = fine_tune(pairs.lazy(), pairs.clear(), settings, directory / "out")
    declare_languages()
    return shutil.copytree(trained.model, directory / "copy")


@pytest.fixture
def sent_prompts(monkeypatch):
    texts, encode = [], Prompts.encode_prompts

    def record_prompts(self, requests):
        texts.extend(self.tokenizer.batch_decode(ids := encode(self, requests)))
        return ids

    monkeypatch.setattr(Prompts, "encode_prompts", record_prompts)
    return texts


@pytest.mark.parametrize(("tgt", "name"), [("ach", "Acholi"), ("Acholi", "Acholi"), ("qaa", "Sheng"), ("ha", "Hausa")])
def test_model_directory_records_its_language_names(cli, model, sent_prompts, tgt, name):
    cli(
        "translate", "Water", "--src", "en", "--tgt", tgt, "--model", model, "--max-new-tokens", 1, "--allow-incomplete"
    )
    assert f"English text into {name}: Water" in sent_prompts[-1]
    assert language("ach").name == "Acoli"


def test_recorded_names_override_a_recipe_and_persist_in_further_training(model, sent_prompts):
    declare_languages(Language("teo", "Ateso"), Language("lgg", "Lugbarati"))
    (prompts := load_prompt_encoder(str(model))).encode_prompts([("Water", "teo", "lgg")])
    assert "Teso text into Lugbarati" in sent_prompts[-1]
    prompts.record_languages(["teo", "lgg"])
    assert [entry.name for entry in prompts.languages] == ["Acholi", "English", "Lugbarati", "Sheng", "Teso"]


def test_stored_model_without_recorded_names_uses_those_of_its_run(cli, model, tmp_path, sent_prompts):
    stored = shutil.copytree(model, tmp_path / "train/student-0123456789ab/model")
    config = read_json(stored / "tokenizer_config.json")
    del config[LANGUAGES_KEY]
    write_json(stored / "tokenizer_config.json", config)
    recipe = {"languages": [{"code": "ach", "name": "Acholi"}]}
    write_json(tmp_path / "runs/old/run.json", {"recipe": recipe, "artifacts": ["train/student-0123456789ab"]})
    cli(
        "translate",
        "Water",
        "--src",
        "en",
        "--tgt",
        "ach",
        "--model",
        stored,
        "--max-new-tokens",
        1,
        "--allow-incomplete",
    )
    assert "into Acholi: Water" in sent_prompts[-1]


def test_worker_processes_inherit_declared_languages():
    declare_languages(*DECLARATIONS)
    with closing(DevicePool(Engine, ["cpu", "cpu"], "ctranslate2")) as pool:
        assert pool.map(Engine.get_language_names, ["ach", "qaa"]) == ["Acholi", "Sheng"]


@pytest.mark.integration
@pytest.mark.usefixtures("llama_cpp")
def test_gguf_file_records_its_language_names(model, tmp_path, monkeypatch):
    checkpoint, prompts, complete = save_convertible_qwen(tmp_path / "student"), [], OpenAIClient.complete
    entries = read_json(model / "tokenizer_config.json")[LANGUAGES_KEY]
    write_json(file := checkpoint / "tokenizer_config.json", read_json(file) | {LANGUAGES_KEY: entries})
    exported = export_gguf(checkpoint, tmp_path / "out", ["Q8_0"])["file"][1]
    monkeypatch.setattr(
        OpenAIClient, "complete", lambda self, sent, *rest: prompts.extend(sent) or complete(self, sent, *rest)
    )
    translate("Water", "Sheng", "ach", exported, max_new_tokens=1, context=512, slots=1)
    assert "Sheng text into Acholi: Water" in json.dumps(prompts)
