"""A line over the length limit makes every kind of evaluation raise `UserError`, before any model or metric runs."""

import polars as pl
import pytest

from afrislm.corpus.sources import Source
from afrislm.errors import UserError
from afrislm.evaluate.api import evaluate_files, evaluate_models
from afrislm.evaluate.metrics import MAX_SEGMENT_CHARACTERS, compute_chrf, compute_lexical_score
from afrislm.evaluate.results import MetricEvaluator, load_metrics
from afrislm.translate.translators import BUILT_IN_TRANSLATORS

LONG_LINE = "ọ" * (MAX_SEGMENT_CHARACTERS + 1)
MESSAGE = "Line 2 of .* has 100,001 characters, over the limit of 100,000"


@pytest.fixture
def files(tmp_path):
    paths = {name: tmp_path / f"{name}.txt" for name in ("short", "long")}
    paths["short"].write_text("Habari.\nAsante.\n", encoding="utf-8")
    paths["long"].write_text(f"Habari.\n{LONG_LINE}\n", encoding="utf-8")
    return paths


def test_a_line_at_the_limit_is_scored():
    assert compute_chrf([LONG_LINE[1:]], [LONG_LINE[1:]]).score == 100


@pytest.mark.parametrize("metrics", ["chrf++", "bleu,loop"])
@pytest.mark.parametrize("long_input", ["hyp", "ref", "source"])
def test_the_command_and_evaluate_files_reject_a_long_line(cli, files, long_input, metrics):
    paths = dict.fromkeys(("hyp", "ref", "source"), files["short"]) | {long_input: files["long"]}
    with pytest.raises(SystemExit, match=MESSAGE):
        cli("evaluate", *(f"--{name}={path}" for name, path in paths.items()), "--metrics", metrics)
    with pytest.raises(UserError, match=MESSAGE):
        evaluate_files(*paths.values(), metrics)


@pytest.mark.parametrize("column", ["src", "hypothesis", "reference"])
def test_metrics_reject_a_long_segment(column):
    texts = dict.fromkeys(("src", "hypothesis", "reference"), ("a", "b")) | {column: ("a", LONG_LINE)}
    with pytest.raises(UserError, match=MESSAGE):
        next(MetricEvaluator(load_metrics("loop"), []).compute_scores(pl.DataFrame(texts)))
    if column != "src":
        with pytest.raises(UserError, match=MESSAGE):
            compute_lexical_score("bleu", texts["hypothesis"], texts["reference"])


@pytest.mark.parametrize("names", [("short", "long"), ("long", "short")])
def test_a_benchmark_with_a_long_line_is_rejected_before_translation(tmp_path, monkeypatch, files, names):
    class FailingTranslator:
        def signature(self):
            return {}

        def translate(self, texts, src_lang, tgt_lang):
            pytest.fail("The translator was called.")

    monkeypatch.setitem(BUILT_IN_TRANSLATORS, "failing", FailingTranslator)
    source = Source(name="set", role="benchmark", files=[str(files[name]) for name in names], src="eng", tgt="swh")
    with pytest.raises(UserError, match=MESSAGE):
        evaluate_models({"system": {"use": "failing"}}, [source], tmp_path / "store")
