"""The packaged recipes, planned at full size and run with `small: true`."""

import json
from collections import Counter

import polars as pl
import pytest
from recipes import make_plugin_spec
from tiny import save_tiny_qwen

from afrislm.assets import RECIPES
from afrislm.runs.plan import list_models, plan
from afrislm.runs.recipe import load_recipe
from afrislm.runs.record import publish_reports, record_run
from afrislm.store.stage import build_stage

PAPER_RECIPES = sorted(file.stem for file in RECIPES.glob("paper*.yaml"))


def make_small_overrides(model):
    return [f"small={json.dumps({'model': str(model), 'teacher': make_plugin_spec('Parrot')})}"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_qwen(tmp_path_factory.mktemp("tiny"))


def test_selection_sweep_has_the_37_variants_of_table_15():
    variants = load_recipe("paper-selections").variants
    assert len(variants) == 37 and variants["unfiltered"].mixes["open-source"].select.by == "none"
    selections = {
        name: [variant.mixes[mix].select for mix in variant.used_mix_names] for name, variant in variants.items()
    }
    assert len({repr(selection) for selection in selections.values()}) == 37
    for name, selection in selections.items():
        if name.startswith("combined"):
            assert selection == [selections[name.replace("combined", mix)][0] for mix in ("open-source", "synthetic")]
    assert selections["synthetic-bidirectional-1"] == [load_recipe("paper").mixes["synthetic"].select]


def test_paper_synthesis_has_fewer_than_10_000_shards():
    assert 136_482_000 * 19 / load_recipe("paper").mixes["synthetic"].synthesize.shard_rows < 10_000


def test_paper_is_exhaustive_and_paper_fast_differs_only_in_its_approximations():
    paper, fast_variants = (load_recipe(name).variants for name in ("paper", "paper-fast"))
    exhaustive, adaptive = (variants["2B"].mixes["synthetic"] for variants in (paper, fast_variants))
    assert (exhaustive.synthesize.adaptive, exhaustive.score.recall) == (None, None)
    assert (adaptive.synthesize.adaptive.recall, adaptive.score.recall) == (0.9, 0.99)
    assert adaptive.synthesize.teacher == {"use": "nllb", "engine": "torch", "precision": "float16"}
    assert (adaptive.select, adaptive.curate) == (exhaustive.select, exhaustive.curate)
    assert [variant.train for variant in fast_variants.values()] == [variant.train for variant in paper.values()]


def test_paper_recipe_lists_the_published_models():
    names = {model.partition("@")[0] for model in list_models(load_recipe("paper"))}
    assert {"Qwen/Qwen3.5-4B", "facebook/nllb-200-3.3B", "google/metricx-24-hybrid-xl-v2p6"} <= names
    assert {"McGill-NLP/ssa-comet-mtl", "Unbabel/wmt22-cometkiwi-da", "UBC-NLP/afrolid_1.5"} <= names


@pytest.mark.parametrize("recipe", ["paper-quality", "paper-baselines", "paper-teacher", "paper-sources", "one-gpu"])
def test_recipe_can_be_planned_at_full_size(recipe):
    assert list_models(load_recipe(recipe))


@pytest.mark.integration
def test_every_paper_recipe_runs_small_in_one_store(tmp_path, model, cli):
    runs = {}
    for recipe in [*PAPER_RECIPES, "one-gpu", "template"]:
        variant_names = [
            "unfiltered",
            *(f"{source}-top+bidirectional-1" for source in ("open-source", "synthetic", "combined")),
        ]
        only = [f"only={json.dumps([*variant_names, 'combined-threshold-3'])}"] if recipe == "paper-selections" else []
        recipe_plan = plan(recipe, [*make_small_overrides(model), *only], tmp_path)
        runs[recipe] = record_run(recipe_plan)
        build_stage(recipe_plan.stages[-1])
        publish_reports(recipe_plan)
        assert "shrunk" in runs[recipe].summary
        for run in runs[recipe].variants.values() if recipe_plan.recipe.evaluate else ():
            assert run.sql("SELECT count(*) FROM metrics WHERE metric = 'chrf++'").item() >= 2

    scored = Counter(directory.name.rpartition("-")[0] for directory in tmp_path.glob("score/*"))
    synthesized = Counter(directory.name.rpartition("-")[0] for directory in tmp_path.glob("synthesize/*"))
    assert scored["open-source"] == scored["synthetic.probe"] == synthesized["synthetic.probe"] == 1
    assert scored["synthetic"] == synthesized["synthetic"] == 2  # one for paper-fast, and one for all the others
    fast_run = runs["paper-fast"].variants["2B"]
    assert "Adaptive fan-out" in fast_run.summary and "Lazy scoring" in fast_run.summary
    tokens = runs["paper-selections"].sql("SELECT sum(tokens)::BIGINT AS tokens FROM tokens")
    union = tokens.filter(pl.col("variant").str.contains("top"))["tokens"]
    assert union[0] + union[1] == union[2]
    final = runs["paper"].variants["2B"]
    assert set(final.sql("FROM tokens")["mix"]) == {"synthetic", "afri-instruct", "general-instruct", "asia-europe"}

    cli("figures", *(f"--run={name}" for name in PAPER_RECIPES), "--store", tmp_path, "--out", tmp_path / "figures")
    drawn = {file.stem for file in (tmp_path / "figures").glob("*.pdf")}
    assert "Adaptive" not in (tmp_path / "figures/table_05.md").read_text(encoding="utf-8")  # `paper` takes precedence
    assert {f"figure_{number:02}" for number in (3, 4, 5, 10, 12)} <= drawn
