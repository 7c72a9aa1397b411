"""The `embedding` estimator: parity with sentence-transformers, model validation, languages, and each interface."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from fnmatch import fnmatch

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import sample_pairs

import afrislm
from afrislm.assets import SAMPLE
from afrislm.errors import UserError
from afrislm.hub import allow_unresolved
from afrislm.languages import list_languages
from afrislm.quality import embedding
from afrislm.quality.embedding import Embedding, ReferenceEmbedding, download_embedding_model, read_card_languages
from afrislm.quality.untrained import untrained_embedding
from afrislm.runs.check import check_estimator
from afrislm.runs.execute import preview
from afrislm.runs.plan import plan
from afrislm.store.stage import build_stage

UNUSUAL_ROWS = [("", "Maji"), (" ", " "), ("a  b\tc\n", "<s> </s> [SEP]"), ("word " * 400, "ቃል"), ("a.jpg", "b.wav")]
ROWS = [*sample_pairs("test").select("src", "tgt").head(40).rows(), *UNUSUAL_ROWS]
PAIRS = pl.DataFrame(ROWS, ["src", "tgt"], orient="row")
HUMAN = sample_pairs("human").filter(src_lang="eng", tgt_lang="hau").drop("id").head(120)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = untrained_embedding(tmp_path_factory.mktemp("embedding"))
    (directory / "README.md").write_text("---\nlanguage: [multilingual, en, ha, sw]\n---\n")
    return directory


@pytest.fixture
def model_copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


@pytest.fixture
def encoded_texts(monkeypatch):
    """Every text that a model encodes, in order."""
    texts, encode_batch = [], embedding._encode_batch

    def record_batch(prompt, model, batch):
        texts.extend(text for text, _ in batch)
        return encode_batch(prompt, model, batch)

    monkeypatch.setattr(embedding, "_encode_batch", record_batch)
    return texts


def append_module(directory, module_type, config):
    modules = json.loads((directory / "modules.json").read_text())
    (directory / "modules.json").write_text(json.dumps([*modules, {"name": "2", "path": "2", "type": module_type}]))
    (directory / "2").mkdir()
    (directory / "2/config.json").write_text(json.dumps(config))


def append_dense_layer(directory, activation="torch.nn.modules.activation.Tanh"):
    config = {"in_features": 32, "out_features": 8, "bias": False, "activation_function": activation}
    append_module(directory, "sentence_transformers.models.Dense", config)
    weight = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
    torch.save({"linear.weight": weight}, directory / "2/pytorch_model.bin")


@pytest.mark.parametrize(("prompt", "use_onednn"), [(None, False), ("query: ", torch.backends.mkldnn.is_available())])
def test_scores_match_sentence_transformers(model_copy, monkeypatch, prompt, use_onednn):
    append_dense_layer(model_copy)
    monkeypatch.setattr(embedding, "should_use_onednn", lambda *_: use_onednn)
    expected = ReferenceEmbedding(model_copy, prompt).predict(ROWS)
    scores = Embedding(str(model_copy), prompt=prompt, devices=["cpu"]).score(PAIRS.with_columns(ref=None))
    assert expected.std() > 0.01 and scores.max() <= 1
    np.testing.assert_allclose(scores[:, 0], expected, atol=1e-5)


def test_static_embedding_model_matches_sentence_transformers(model_copy):
    module = {"name": "0", "path": "", "type": "sentence_transformers.models.StaticEmbedding"}
    (model_copy / "modules.json").write_text(json.dumps([module]))
    weights = load_file(model_copy / "model.safetensors")["embeddings.word_embeddings.weight"].clone()
    save_file({"embedding.weight": weights}, model_copy / "model.safetensors")
    scores = Embedding(str(model_copy), devices=["cpu"]).score(PAIRS)[:, 0]
    np.testing.assert_allclose(scores, ReferenceEmbedding(model_copy).predict(ROWS), atol=1e-5)


def test_bfloat16_changes_scores_slightly(model):
    exact, rounded = (Embedding(str(model), precision=name).score(PAIRS) for name in ("float32", "bfloat16"))
    assert 0 < np.abs(exact - rounded).max() < 0.02


def test_each_distinct_sentence_is_encoded_once_across_calls(model, encoded_texts, monkeypatch):
    monkeypatch.setattr(embedding, "BLOCK_ROWS", 7)
    estimator = Embedding(str(model), devices=["cpu"])
    assert np.array_equal(estimator.score(PAIRS), estimator.score(PAIRS.select(src="tgt", tgt="src")))
    assert sorted(encoded_texts) == sorted(set().union(*ROWS))


def test_eviction_bounds_memory_and_does_not_change_scores(model, monkeypatch):
    monkeypatch.setattr(embedding, "BLOCK_ROWS", 7)
    monkeypatch.setattr(embedding, "MAX_CACHED_SENTENCES", 3)
    engine = embedding.EmbeddingEngine(model, device="cpu")
    scores = engine.score(*zip(*ROWS, strict=True))
    np.testing.assert_allclose(scores, ReferenceEmbedding(model).predict(ROWS), atol=1e-5)
    assert len(engine._vectors) == 3


def test_signature_covers_weights_precision_and_prompt(model, model_copy):
    signature = Embedding(str(model)).signature()
    assert Embedding(str(model_copy), cost=5, devices=["cpu"], extra_languages=["lug"]).signature() == signature
    append_dense_layer(model_copy)
    for options in ({"model": str(model_copy)}, {"precision": "bfloat16"}, {"prompt": "query: "}):
        assert Embedding(**{"model": str(model)} | options).signature() != signature


def test_planning_does_not_import_torch(model):
    code = "import sys; from afrislm.quality.embedding import Embedding; estimator = Embedding(sys.argv[1]); "
    code += "estimator.signature(); estimator.check_languages(['hau']); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, model], check=True)


def remove_weight(directory):
    weights = {name: weight.clone() for name, weight in load_file(directory / "model.safetensors").items()}
    del weights["encoder.layer.1.output.dense.weight"]
    save_file(weights, directory / "model.safetensors")


def write_file(name, text):
    return lambda directory: (directory / name).write_text(text)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda directory: (directory / "modules.json").unlink(), "has no modules.json"),
        (write_file("modules.json", "[{"), "not valid JSON"),
        (write_file("config_sentence_transformers.json", '{"model_type": "CrossEncoder"}'), "is a CrossEncoder"),
        (write_file("model.safetensors", "truncated"), "Cannot load the model"),
        (remove_weight, "lacks the weight encoder.layer.1"),
        (lambda directory: (directory / "tokenizer.json").unlink(), "no tokenizer vocabulary"),
        (lambda directory: append_dense_layer(directory, "custom.Layer"), "custom code custom.Layer"),
        (lambda directory: append_module(directory, "custom.Layer", {}), "custom code custom.Layer"),
        (write_file("config.json", '{"model_type": "own", "auto_map": {"AutoConfig": "custom.Layer"}}'), "custom code"),
    ],
)
def test_invalid_model_is_rejected_without_running_its_code(model_copy, tmp_path, corrupt, message):
    (model_copy / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    corrupt(model_copy)
    with pytest.raises(UserError, match=message):
        Embedding(str(model_copy)).score(PAIRS)
    assert not (tmp_path / "executed").exists()


def test_pytorch_files_are_downloaded_only_without_safetensors(model_copy, tmp_path, monkeypatch):
    def copy_files(name, patterns):
        for path in (file.relative_to(model_copy) for file in model_copy.rglob("*.*")):
            if any(fnmatch(str(path), pattern) for pattern in patterns):
                (cache / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(model_copy / path, cache / path)
        return cache

    cache = tmp_path / "cache"
    append_dense_layer(model_copy)
    (model_copy / "pytorch_model.bin").touch()
    monkeypatch.setattr(embedding, "download_model", copy_files)
    assert list(download_embedding_model("lab/model").rglob("*.bin")) == [cache / "2/pytorch_model.bin"]


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("---\r\nlanguage:\r\n- no\r\n- mg\r\n- zh-cn\r\n---\r\n", {"nor", "nob", "plt", "zho"}),
        ("---\nlanguage: en\n---\n", {"eng"}),
        ("---\nlanguage: multilingual\n---\n", set()),
        ("---\nlicense: mit\n---\n", set()),
        ("# A title\n", set()),
    ],
)
def test_languages_are_read_from_model_card(tmp_path, card, expected):
    (tmp_path / "README.md").write_text(card)
    assert read_card_languages(tmp_path) == expected
    assert Embedding(str(tmp_path)).knows("lug") == (not expected)


def test_missing_language_is_rejected_even_if_scores_are_cached(model, tmp_path):
    pairs, spec = HUMAN.with_columns(tgt_lang=pl.lit("lug")), {"use": "embedding", "model": str(model)}
    assert afrislm.score(pairs, pairs, spec | {"extra_languages": ["Luganda"]}, tmp_path)["z"].is_finite().all()
    with pytest.raises(UserError, match=r"does not list Luganda \(lug\).*extra_languages: \[lug\]"):
        afrislm.score(pairs, pairs, spec, tmp_path)
    assert not Embedding(str(model)).knows("hau_Arab")


def test_dry_run_accepts_languages_without_model_card():
    with allow_unresolved(resolve=False):
        assert Embedding("lab/absent").knows("lug")


def test_command_adds_embedding_to_z_and_caches_it(model, tmp_path, cli, encoded_texts):
    HUMAN.select("src", "tgt").write_parquet(pairs_file := tmp_path / "pairs.parquet")
    arguments = [
        "score",
        pairs_file,
        "--src",
        "en",
        "--tgt",
        "ha",
        "--human",
        pairs_file,
        "--store",
        tmp_path / "store",
    ]
    arguments += ["--estimators", json.dumps(["light", {"use": "embedding", "model": str(model)}])]
    for name in ("first", "second"):
        cli(*arguments, "--out", tmp_path / f"{name}.parquet")
        assert len(encoded_texts) == len({*HUMAN["src"], *HUMAN["tgt"]})
    scored = pl.read_parquet(tmp_path / "second.parquet")
    z_scores = scored.select("^z_.*$")
    assert z_scores.width == 4 and "z_embedding" in z_scores.columns
    np.testing.assert_allclose(scored["z"], z_scores.mean_horizontal(), atol=1e-9)


def write_recipe(directory, estimators, tgt="hau", **scoring):
    sources = [
        {"name": "web", "role": "pool", "src": "eng", "tgt": tgt, "files": str(SAMPLE / f"pool.eng-{tgt}.tsv")},
        {"name": "clean", "role": "human", "src": "eng", "tgt": tgt, "files": str(SAMPLE / "human.tsv")},
    ]
    recipe = {"sources": sources, "curate": {"lid": "none", "near": None}, "select": {"threshold": 0.0}}
    (directory / "recipe.yaml").write_text(json.dumps(recipe | {"score": {"estimators": estimators, **scoring}}))
    return directory / "recipe.yaml"


def test_recipe_with_missing_language_fails_during_planning(model_copy, tmp_path):
    (model_copy / "README.md").write_text("---\nlanguage: en\n---\n")
    with pytest.raises(UserError, match="does not list Hausa"):
        plan(write_recipe(tmp_path, [{"use": "embedding", "model": str(model_copy)}]), (), tmp_path / "store")


def test_lazy_scoring_selects_the_same_pairs(model, tmp_path):
    selections = []
    for lazy in (False, True):
        recipe = write_recipe(tmp_path, ["light", {"use": "embedding", "model": str(model)}], lazy=lazy)
        build_stage(stage := plan(recipe, (), tmp_path / "store").get_stage("select"))
        selections.append(stage.artifact.get_counts().sort(pl.all()))
    assert selections[0]["rows"].sum() > 0 and selections[0].equals(selections[1])


def test_dry_run_estimate_on_cpu_is_proportional_to_cost(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hours = []
    for name in ("embedding", "africomet"):
        with allow_unresolved(resolve=False):
            frame = preview(write_recipe(tmp_path, [name]), (), tmp_path / "store")
        hours.append(frame.filter(pl.col("stage").str.starts_with("calibrate"))["core_hours"].sum())
    assert hours[0] == pytest.approx(Embedding().cost * hours[1]) and hours[0] > 0


def test_doctor_scores_only_supported_languages(model):
    rows = sample_pairs("test").with_columns(messages=None)
    expected_count = rows.filter(pl.all_horizontal(pl.col("^.*_lang$").is_in(["eng", "hau", "swh"]))).height
    assert expected_count < rows.height
    assert check_estimator({"use": "embedding", "model": str(model)}, rows).startswith(f"{expected_count} pairs")


@pytest.mark.integration
def test_worker_processes_match_one_device(model):
    with closing(Embedding(str(model), devices=["cpu", "cpu"])) as estimator:
        np.testing.assert_allclose(estimator.score(PAIRS)[:, 0], ReferenceEmbedding(model).predict(ROWS), atol=1e-5)


@pytest.mark.integration
def test_labse_matches_sentence_transformers_and_detects_swapped_targets():
    pairs = sample_pairs("test").filter(src_lang="eng").unique("tgt_lang", keep="first", maintain_order=True)
    pairs = pl.concat([pairs, pairs.with_columns(src=pl.lit("The invoice was paid by bank transfer."))])
    estimator = Embedding(devices=["cpu"])
    scores = estimator.score(pairs)[:, 0]
    expected = ReferenceEmbedding(download_embedding_model(estimator.model)).predict(pairs.select("src", "tgt").rows())
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    translated, swapped = np.split(scores, 2)
    assert translated.min() > swapped.max()
    missing = {entry.code for entry in list_languages("africa-iid") if not estimator.knows(entry.code)}
    assert missing == {"gaz", "lin", "lug", "tsn"}
