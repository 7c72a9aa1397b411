import ast
import pkgutil
import re

import datasets
import pytest

import afrislm
from afrislm.assets import ROOT, SAMPLE
from afrislm.translate.untrained import save_tiny_llama

# Shown by a released manual or tutorial, so programs may import them from these modules.
RELEASED_NAMES = {
    "assets": "SAMPLE",
    "corpus.read": "Layout read_pairs",
    "curate.api": "curate",
    "curate.decontaminate": "BenchmarkIndex Decontamination",
    "curate.near": "Near near_duplicates",
    "curate.screen": "Screening screen",
    "evaluate.api": "catalogue_benchmarks evaluate_files evaluate_models",
    "evaluate.results": "summary",
    "figures.api": "frames make_figures",
    "figures.scatter": "figure_04",
    "figures.training": "training_curves",
    "mix.export": "export_mix",
    "protocols": "Scale Translation",
    "quality.api": "read_frame score",
    "quality.neural": "NEURAL",
    "quality.trials": "clean_corpora",
    "runs.check": "check download",
    "runs.execute": "run",
    "runs.plan": "plan",
    "runs.preview": "preview",
    "runs.record": "open_run sql",
    "runs.settings": "load_settings",
    "runs.student": "dev_pairs mix_sample trained_model",
    "runs.why": "why",
    "train.blank": "blank_model",
    "train.settings": "Training",
    "train.sft": "fine_tune",
    "translate.api": "translate translate_file",
    "translate.chat": "Conversation",
    "translate.export": "export_gguf",
    "translate.faults": "faults",
    "translate.prompts": "Prompts",
    "translate.translators": "translator_of",
    "translate.untrained": "sample_pairs",
}


@pytest.mark.parametrize("module", RELEASED_NAMES)
def test_released_names_stay_in_their_modules(module):
    for name in RELEASED_NAMES[module].split():
        assert pkgutil.resolve_name(f"afrislm.{module}:{name}") is not None


@pytest.mark.parametrize("name", afrislm.__all__)
def test_public_names_have_docstrings(name):
    assert getattr(afrislm, name).__doc__


@pytest.mark.parametrize("page", sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_names_in_the_manual_resolve(page):
    text = page.read_text(encoding="utf-8")
    names = set(re.findall(r"(?<![\w/.-])afrislm(?:\.\w+)+", text))
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        imports = (node for node in ast.walk(ast.parse(block)) if isinstance(node, ast.ImportFrom))
        names |= {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
    for name in names:
        assert pkgutil.resolve_name(name) is not None


@pytest.mark.integration
def test_the_whole_method_runs_on_in_memory_tables(tmp_path, monkeypatch):
    model_directory = save_tiny_llama(tmp_path / "model")
    (working_directory := tmp_path / "work").mkdir()
    monkeypatch.chdir(working_directory)
    pool, human, test = (
        afrislm.read_frame(SAMPLE / name, "eng", "hau").select("src", "tgt")
        for name in ("pool.eng-hau.tsv", "human.tsv", "test.tsv")
    )
    curated = afrislm.curate_pairs(pool.to_pandas(), "en", "Hausa", human=human.to_arrow(), test_sets=[test])
    scored = afrislm.score(datasets.Dataset(curated.kept.to_arrow()), human.lazy(), src="en", tgt="Hausa")
    selected = afrislm.select_pairs(scored.to_pandas(), top=20, threshold=None)
    assert len(selected) == 20 and selected["z"].min() == scored["z"].top_k(20).min()

    settings = afrislm.Training(model=str(model_directory), max_tokens=2000, precision="float32")
    model = afrislm.fine_tune(selected, settings=settings)
    hypotheses = afrislm.translate_texts(test["src"], "en", "Hausa", model=model, max_new_tokens=4)
    scores = afrislm.evaluate_translations({"model": hypotheses, "reference": test["tgt"]}, test["tgt"])
    chrf = dict(scores.filter(metric="chrf++").select("system", "score").rows())
    assert chrf["model"] < chrf["reference"] == 100
    assert list(working_directory.iterdir()) == [working_directory / "models"]
