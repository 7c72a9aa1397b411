"""Loading, validating and planning recipes."""

import os
import shutil
from contextlib import suppress

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from recipes import NO_MODELS, make_set_flags

from afrislm.assets import RECIPES, SAMPLE
from afrislm.corpus.read import Layout
from afrislm.errors import UserError
from afrislm.runs.plan import plan
from afrislm.runs.recipe import load_recipe
from afrislm.runs.recipe_loader import parse_yaml
from afrislm.runs.record import record_run
from afrislm.store.stage import build_stage
from afrislm.train.settings import Training

CUSTOM_RECIPE = """
languages: [{code: qaa, name: Our Language, script: Latn}]
sources:
  - {name: web, role: pool, src: en, tgt: Our Language, files: [texts/pool.eng-swh.eng, texts/pool.eng-swh.swh]}
  - {name: good, role: human, src: en, tgt: qaa, files: texts/human.tsv, layout: {columns: [eng, swh]}}
"""


@pytest.fixture
def custom_recipe(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "project/texts")
    (recipe := tmp_path / "project/own.yaml").write_text(CUSTOM_RECIPE)
    return recipe


def get_fingerprints(*arguments):
    return {str(stage): stage.fingerprint for stage in plan(*arguments).stages}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("selct.threshold=1", "Did you mean 'select'"),
        ("curate.near.treshold=0.9", "at curate.near: Unknown key 'treshold'. Did you mean 'threshold'"),
        ("sources.0.layout.quotes=none", "Did you mean 'quoting'"),
        ("languages=[{code: ach, name: Acholi, scrip: Latn}]", "Did you mean 'script'"),
        ("select.threshold=high", "at select.threshold"),
        ("select.threshold=nan", "finite"),
        ("select.threshold=false", "give null"),
        ("select.top=0", "greater than 0"),
        ("select.strategy=both", "'aligned', 'reversed' or 'mean'"),
        ("select={by: z_lexicl}", "Did you mean 'z_lexical'"),
        ("select.threshold", "key=value"),
        ("score.estimators=papr", "Unknown estimator"),
        ("score.sieve=light", "requires `recall`"),
        ("sources.0.tgt=zul", "eng→zul has 0 usable human pairs"),
        ("sources.0.tgt=English", "`src` and `tgt` must differ"),
        ("sources.1.name=web/swh", "2 sources are called"),
        ("sources.1.files={sample}/test.tsv", "read the same data"),
        ("sources.1.files=nowhere.tsv", "nowhere.tsv"),
        ("select=null", "at select"),
        ("name=../up", "at name"),
        ("evaluate={}", "nothing to evaluate"),
        ("train.model=/no/such/model", "Cannot get the model /no/such/model"),
    ],
)
def test_invalid_override_raises_one_error_before_any_work(tmp_path, cli, override, message):
    with pytest.raises(SystemExit, match=message):
        cli("run", "demo", "--store", tmp_path, *make_set_flags([*NO_MODELS, override]))
    assert not list(tmp_path.iterdir())


def test_selecting_by_a_raw_score_never_inherits_the_threshold_of_z(tmp_path):
    with pytest.raises(UserError, match="a threshold on its own scale"):
        plan("demo", [*NO_MODELS, "select.by=lexical"], tmp_path)
    assert (
        plan("demo", [*NO_MODELS, "select.threshold=-2", "select.by=lexical"], tmp_path).recipe.select.threshold == -2
    )


def test_declared_language_reaches_the_selection(custom_recipe, tmp_path):
    counts = build_stage(plan(custom_recipe, store=tmp_path).get_stage("select")).get_counts()
    assert set(counts["tgt_lang"]) == {"eng", "qaa"}


def test_fingerprints_depend_on_content_and_not_on_paths(custom_recipe, tmp_path):
    first = get_fingerprints(custom_recipe, [], tmp_path / "a")
    moved = custom_recipe.parent.rename(tmp_path / "elsewhere") / custom_recipe.name
    assert get_fingerprints(moved, [], tmp_path / "b") == first
    file = moved.parent / "texts/pool.eng-swh.swh"
    file.write_bytes(file.read_bytes().replace(b"a", b"e", 1))
    unchanged = {name for name, value in get_fingerprints(moved, [], tmp_path).items() if value == first[name]}
    assert unchanged == {
        "read calibration",
        "audit pool",
        "clean calibration",
        "dedup calibration",
        "curate calibration",
    }  # `light` adapts to the pool, so its calibration changes too


def test_input_change_after_planning_is_detected(custom_recipe, tmp_path):
    stage = plan(custom_recipe, store=tmp_path).get_stage("read", "pool")
    file = custom_recipe.parent / "texts/pool.eng-swh.swh"
    file.write_bytes(file.read_bytes().replace(b"a", b"e", 1))
    with pytest.raises(UserError, match="changed while it was in use"):
        build_stage(stage)


def test_exponential_anchor_expansion_is_rejected():
    lines = ["a0: &a0 [x, x, x, x, x, x, x, x]", *(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 8}]" for n in range(12))]
    with pytest.raises(UserError, match="too large"):
        parse_yaml("\n".join(lines), "bomb.yaml")


@settings(max_examples=150)
@given(st.integers(0, 1400), st.integers(0, 12), st.text("{}[]:,&*!-#'\"\n\t 01aé", max_size=4))
def test_mutated_recipe_loads_or_raises_user_error(tmp_path_factory, start, length, text):
    valid_text = (
        RECIPES / "sample.yaml"
    ).read_text() + "mixes: [human]\ngrid: {select.top: [1, 2]}\nsweep: {a: {small: true}}\n"
    (file := tmp_path_factory.getbasetemp() / "mangled.yaml").write_text(
        valid_text[:start] + text + valid_text[start + length :]
    )
    with suppress(UserError):
        assert load_recipe(file).sources


@pytest.mark.parametrize("command", ["curate", "score", "blank"])
def test_every_layout_field_is_a_flag(cli, command):
    assert {f"--{name.replace('_', '-')}" for name in Layout.model_fields} <= set(cli(command, "--help").split())


def test_dict_recipe_has_the_fingerprints_of_the_same_file(custom_recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(custom_recipe.parent)
    values = yaml.safe_load(CUSTOM_RECIPE) | {"name": custom_recipe.stem, "select": {"threshold": np.float32(0.5)}}
    expected = get_fingerprints(custom_recipe, "select.threshold=0.5", tmp_path)
    assert get_fingerprints(values, (), tmp_path) == expected
    assert values["sources"][1]["files"] == "texts/human.tsv"


def test_dict_recipe_accepts_paths_and_settings_objects(tmp_path):
    recipe = load_recipe({"extends": RECIPES / "sample.yaml", "data": tmp_path, "train": Training(epochs=3)})
    assert (recipe.name, recipe.data, recipe.train) == ("recipe", str(tmp_path), Training(epochs=3))


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ({"extends": "sample", "score": {"estimators": [object()]}}, (), "type object"),
        ({"extends": "sample", "selct": {}}, (), "Did you mean 'select'"),
        ({}, (), "at sources"),
        (["sample"], (), "a name, a path or a dict, got list"),
        ("sample", {"select.threshold": 0}, "`overrides` must be a list"),
    ],
)
def test_invalid_python_arguments_raise_user_error(tmp_path, recipe, overrides, message):
    with pytest.raises(UserError, match=message):
        plan(recipe, overrides, tmp_path)


def test_edited_dict_recipe_replaces_its_own_run_and_not_that_of_a_file(tmp_path):
    record_run(plan("sample", (), tmp_path))
    for top in (1, 2):
        record_run(plan({"extends": "sample", "name": "sample", "select": {"top": top}}, (), tmp_path))
    assert sorted(path.name for path in tmp_path.glob("runs/*")) == ["sample", "sample-2", "sample-2@1"]


def test_planning_leaves_the_environment_unchanged(tmp_path, monkeypatch):
    (tmp_path / "settings.ini").write_text("[afrislm]\nmirror = mirror\nexecutor = slurm")
    monkeypatch.setenv("AFRISLM_SETTINGS", str(tmp_path / "settings.ini"))
    monkeypatch.delenv("AFRISLM_MIRROR", raising=False)
    before = dict(os.environ)
    assert plan("sample", (), tmp_path).environment["AFRISLM_MIRROR"] == str(tmp_path / "mirror")
    assert dict(os.environ) == before


def test_plans_and_runs_have_short_escaped_representations(tmp_path):
    sweep = plan("sample", ["description=<script>", f"grid={{select.top: {list(range(1, 21))}}}"], tmp_path)
    for result in (sweep, record_run(sweep)):
        text, html = repr(result), result._repr_html_()
        assert f"0 of {len(sweep.stages)} stages are built" in text and "<script>" in text and len(text) < 700
        assert "&lt;script&gt;" in html and "<script>" not in html
