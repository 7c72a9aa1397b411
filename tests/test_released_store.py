"""A store that the released code (format 1) wrote opens, and none of its model output is computed again."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import polars as pl
import pytest
import yaml
from test_installed_plugins import install_distribution
from tiny import save_tiny_llama

from afrislm.assets import ROOT, SAMPLE
from afrislm.evaluate.api import evaluate_models
from afrislm.quality import light, neural
from afrislm.quality.untrained import untrained_comet
from afrislm.runs.plan import plan
from afrislm.runs.record import record_run
from afrislm.store.stage import build_stage
from afrislm.train import sft
from afrislm.translate import causal_lm, seq2seq
from afrislm.translate.prompts import LANGUAGES_KEY
from afrislm.translate.untrained import save_tiny_nllb

pytestmark = pytest.mark.integration

RELEASED_COMMIT = "e589a19"
PLUGINS = """
import os, zlib
import numpy as np
import polars as pl
from afrislm.assets import SAMPLE
from afrislm.languages import language
from afrislm.protocols import Scale, Translation

def log_call(name):
    with open(os.environ["CALL_LOG"], "a") as file:
        file.write(name + "\\n")

class Teacher:
    def translate(self, texts, src_lang, tgt_lang):
        log_call("Teacher")
        references = pl.read_csv(SAMPLE / "human.tsv", separator="\\t", quote_char=None)[language(tgt_lang).code]
        outputs = [min(references, key=lambda reference: abs(len(reference) - len(text))) for text in texts]
        return [Translation("" if "honey" in a else b, "bridge" in a) for a, b in zip(texts, outputs)]

class Estimator:
    def __init__(self, name):
        self.scales = (Scale(name),)

    def score(self, pairs):
        log_call(self.scales[0].name)
        return np.array([zlib.crc32(repr(row).encode()) / 2**32 for row in pairs.iter_rows()])
"""
# Runs on the released code, with its names. Builds the stages in one process, and then runs each command.
RELEASED_SCRIPT = """
import contextlib, io, json, sys
import afrislm
from afrislm.cli.main import main
from afrislm.runs.plan import plan
from afrislm.store.stage import build

source_directory, recipe, store, commands, output_file = sys.argv[1:]
assert afrislm.__file__.startswith(source_directory), afrislm.__file__
build(plan(recipe, [], store).stage("report"))
outputs = []
for command in [["run", recipe], *json.loads(commands)]:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            main([*command, "--store", store])
        except SystemExit as stop:
            assert not stop.code, (command, stop.code)
    outputs.append(output.getvalue())
with open(output_file, "w") as file:
    json.dump(outputs[1:], file)
"""
DATA_VIEWS = ["pairs", "rejected", "scores", "human_scores", "calibration", "mix", "teacher_rejected"]
VIEWS = [*DATA_VIEWS, "occurrences", "audit", "translations", "metrics"]


def write_recipe(directory, table):
    (plugins := directory / "released_plugins.py").write_text(PLUGINS)
    # Format 1 hashed the library too, so the code hash of this estimator has moved.
    install_distribution(directory / "site-packages", "released_library", {"released_library.py": "LIMIT = 1"})
    files = {"released_estimator.py": f"import released_library\n{PLUGINS}"}
    install_distribution(directory / "site-packages", "released_estimator", files)
    pairs = table[:4].select(src_lang=pl.lit("eng"), tgt_lang=pl.lit("swh"), src="eng", tgt="swh")
    nllb = {"use": "nllb", "model": str(save_tiny_nllb(directory / "nllb", pairs, steps=60)), "max_new_tokens": 60}
    documents = [
        {"name": f"text/{lang}", "src": lang, "files": f"{{sample}}/mono.{lang}.txt"} for lang in ("eng", "swh")
    ]
    sampling = {"teacher": f"{plugins}:Teacher", "languages": ["sw", "ha", "yo"], "fan_out": 2, "limit": 6}
    shared = {"curate": {"near": None, "lid": "learned"}, "select": {"threshold": None, "top": 1}}
    recipe = {
        "extends": "sample",
        "curate": {"lid": "learned"},  # the released default with human data; `auto` now rejects two more rows
        "score": {
            "estimators": [
                "light",
                {"use": f"{plugins}:Estimator", "name": "from_file"},
                {"use": "released_estimator:Estimator", "name": "installed"},
                {"use": "africomet", "model": str(untrained_comet(directory / "comet"))},
            ]
        },
        "mixes": {
            "plugin": {"sources": documents, "synthesize": {"teacher": f"{plugins}:Teacher", "languages": ["sw", "ha"]}}
            | shared,
            "sampled": {"sources": documents, "synthesize": sampling} | shared,
            "nllb": {"sources": documents[:1], "synthesize": {"teacher": nllb, "languages": ["sw"], "limit": 9}}
            | shared,
        },
        "train": {"model": str(save_tiny_llama(directory / "llama")), "precision": "float32", "max_tokens": 3000},
        "evaluate": {
            "sample": 3,
            "directions": "en-sw,en-ha",
            "max_new_tokens": 8,
            "systems": {"plugin": f"{plugins}:Teacher", "nllb": nllb},
        },
    }
    (file := directory / "released.yaml").write_text(yaml.safe_dump(recipe))
    return file


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The released code's store, and what its commands printed."""
    directory = tmp_path_factory.mktemp("released")
    (source_directory := directory / "source").mkdir()
    archive = subprocess.run(["git", "archive", RELEASED_COMMIT], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x"], input=archive, cwd=source_directory, check=True)
    table = pl.read_csv(SAMPLE / "human.tsv", separator="\t", quote_char=None)
    (text_file := directory / "input.txt").write_text(table["eng"][0], encoding="utf-8")
    commands = [["sql", f"FROM {view} ORDER BY ALL", "--json"] for view in VIEWS]
    commands += [["why", text, "--limit", "200"] for text in (table["eng"][0], "honey", "bridge")]
    commands.append(["translate", str(text_file), "--src", "en", "--tgt", "sw", "--run", "released"])
    figures = ["figures", "--run", "released", "--out", str(directory / "figures")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CALL_LOG", str(log := directory / "calls.log"))
        patch.setenv("AFRISLM_PLAN_DEVICE", "cpu")
        patch.setenv("HF_ASSETS_CACHE", str(directory / "assets"))
        recipe, store, output_file = write_recipe(directory, table), directory / "store", directory / "outputs.json"
        patch.syspath_prepend(directory / "site-packages")
        arguments = [source_directory, recipe, store, json.dumps([*commands, figures]), output_file]
        environment = os.environ | {"PYTHONPATH": f"{source_directory}{os.pathsep}{directory / 'site-packages'}"}
        subprocess.run([sys.executable, "-c", RELEASED_SCRIPT, *arguments], cwd=directory, env=environment, check=True)
        outputs = list(zip(commands, json.loads(output_file.read_text())[:-1], strict=True))
        yield SimpleNamespace(directory=directory, recipe=str(recipe), store=store, outputs=outputs, log=log)


def test_commands_print_what_the_released_code_printed(released, cli):
    for command, expected in released.outputs:
        output = cli(*command, "--store", released.store)
        if command[0] == "why":  # it now lists a sentence before its translations
            output, expected = (sorted(text.strip().split("\n\n")) for text in (output, expected))
        assert all(expected) and expected and output == expected, command


def test_figures_are_those_of_the_released_code(released, cli, tmp_path):
    cli("figures", "--run", "released", "--out", tmp_path, "--store", released.store)
    expected = {file.name: file for file in (released.directory / "figures").glob("*_[0-9][0-9].*")}
    assert {file.name for file in tmp_path.glob("*_[0-9][0-9].*")} == expected.keys()
    assert {".csv", ".png"} <= {file.suffix for file in expected.values()}
    assert [name for name, file in expected.items() if file.read_bytes() != (tmp_path / name).read_bytes()] == []


def fail_on_call(self, *_):
    raise AssertionError(f"{type(self).__name__} was called")


def test_a_rerun_calls_no_teacher_estimator_or_trainer(released, monkeypatch):
    assert set(released.log.read_text().split()) == {"Teacher", "from_file", "installed"}
    released.log.write_text("")
    for owner, name in [
        (seq2seq.Seq2SeqTranslator, "translate_mixed"),
        (neural.NeuralEstimator, "score"),
        (light.Light, "score"),
    ]:
        monkeypatch.setattr(owner, name, fail_on_call)
    (model,) = released.store.glob("train/*/model")
    run_plan = plan(released.recipe, ["score.adapt=false"], released.store)
    assert not any(
        stage.artifact.is_built for stage in run_plan.stages if stage.kind in ("synthesize", "score", "translate")
    )
    with monkeypatch.context() as patch:
        patch.setattr(causal_lm.ChatModel, "_translate_distinct", fail_on_call)
        build_stage(before := run_plan.get_stage("translate", "before"))
        student = {"use": "chat", "model": str(model), "max_new_tokens": 8}
        evaluate_models({"old": student}, before.held_out.sources, released.store, sample=3, directions="en-sw,en-ha")
    monkeypatch.setattr(sft, "launch_job", fail_on_call)
    build_stage(run_plan.get_stage("report"))
    reused_model = run_plan.get_stage("train").artifact.path / "model"
    assert reused_model != model and (reused_model / "model.safetensors").samefile(model / "model.safetensors")
    for directory, has_languages in {reused_model: True, model: False}.items():
        assert (LANGUAGES_KEY in json.loads((directory / "tokenizer_config.json").read_bytes())) == has_languages
    assert released.log.read_text() == ""
    for name in ("nllb", "sampled"):
        assert run_plan.get_stage("synthesize", name).artifact.get_metadata()[0]["released_selection"].startswith(name)

    run, outputs = record_run(run_plan), {command[1]: output for command, output in released.outputs}
    for query in (f"FROM {view} ORDER BY ALL" for view in DATA_VIEWS):
        assert run.sql(query).write_ndjson() == outputs[query], query
    expected = pl.read_ndjson(outputs["FROM translations ORDER BY ALL"].encode())
    assert run.sql("FROM translations ORDER BY ALL").rows() == expected.rows()


def test_a_rerun_that_adapts_light_calls_no_teacher_or_other_estimator(released, monkeypatch):
    released.log.write_text("")
    monkeypatch.setattr(seq2seq.Seq2SeqTranslator, "translate_mixed", fail_on_call)
    monkeypatch.setattr(neural.NeuralEstimator, "score", fail_on_call)
    light_caches = set(released.store.glob("scores/lexical-*"))
    mixes = [stage for stage in plan(released.recipe, [], released.store).stages if stage.kind == "mix"]
    for mix in mixes:
        build_stage(mix)
    assert len(mixes) == 4 and released.log.read_text() == ""
    assert set(released.store.glob("scores/lexical-*")) > light_caches
