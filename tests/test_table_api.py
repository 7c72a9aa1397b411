"""`score`, `select_pairs` and `export_mix` on in-memory tables."""

import json

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from recipes import make_estimators_override, make_plugin_spec
from tiny import save_tiny_llama
lazy import datasets

from afrislm.assets import SAMPLE
from afrislm.errors import UserError
from afrislm.mix.export import export_mix
from afrislm.mix.select import select_pairs
from afrislm.quality.api import read_frame, score
from afrislm.runs.plan import plan
from afrislm.store.stage import build_stage

POOL, HUMAN = SAMPLE / "pool.eng-hau.tsv", SAMPLE / "human.tsv"
ESTIMATORS = [make_plugin_spec("Noisy", name="quality"), make_plugin_spec("Noisy", name="metricx", error=True)]
KEY = ["src_lang", "tgt_lang", "src", "tgt"]
CONVERTERS = {
    "lazy": pl.DataFrame.lazy,
    "pandas": pl.DataFrame.to_pandas,
    "arrow": pl.DataFrame.to_arrow,
    "datasets": lambda frame: datasets.Dataset.from_dict(frame.to_dict(as_series=False)),
}


def plan_recipe(store, selection):
    sources = [
        {"name": name, "role": role, "src": "en", "tgt": "ha", "files": str(path)}
        for name, role, path in [("web", "pool", POOL), ("human", "human", HUMAN)]
    ]
    overrides = ["curate={lid: none, near: null}", "score.lazy=false", make_estimators_override(*ESTIMATORS)]
    return plan("sample", [*overrides, f"sources={json.dumps(sources)}", f"select={json.dumps(selection)}"], store)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def curated(store):
    """The pool and the human pairs after a recipe's curation."""
    stage = plan_recipe(store, {}).get_stage("score")
    return [
        build_stage(step).read_table("kept").select(*KEY, "source") for step in (stage.pool, stage.calibration.human)
    ]


@pytest.fixture(scope="module")
def scored(curated):
    return score(*curated, ESTIMATORS, bidirectional=True)


@pytest.mark.parametrize(
    "selection",
    [
        {},
        {"threshold": 0, "strategy": "mean", "top": 15},
        {"by": "metricx", "threshold": 4, "strategy": "reversed"},
        {
            "by": "z_quality",
            "threshold": 0.68,
            "rules": [{"source": "web", "src": "en", "threshold": -0.5}, {"tgt": "en", "top": 3}],
        },
        {"by": "none", "top": 9, "seed": 3, "only": {"src": "Hausa"}},
        {"threshold": None, "tokens": 5000},
    ],
)
def test_select_pairs_equals_recipe_selection(store, scored, tmp_path, selection):
    if "tokens" in selection:
        selection = selection | {"tokenizer": str(save_tiny_llama(tmp_path / "student"))}
    expected = build_stage(plan_recipe(store, selection).get_stage("mix")).read_table("examples")
    assert 0 < expected.height < scored.height
    assert_frame_equal(select_pairs(scored, **selection).select(KEY), expected.select(KEY), check_row_order=False)


@pytest.mark.parametrize("table_type", CONVERTERS)
def test_results_do_not_depend_on_table_type(curated, scored, tmp_path, table_type):
    convert = CONVERTERS[table_type]
    assert_frame_equal(score(*map(convert, curated), ESTIMATORS, bidirectional=True), scored)
    assert_frame_equal(select_pairs(convert(scored), 0.2).select(KEY), scored.filter(pl.col("z") >= 0.2).select(KEY))
    export_mix(convert(scored), tmp_path / "out")
    exported = pl.read_parquet(tmp_path / "out/train.parquet")
    assert_frame_equal(exported.select(*KEY, "source", z="score"), scored.select(*KEY, "source", "z"))


def test_score_takes_languages_from_parameters():
    pairs, human = (read_frame(path, "en", "ha") for path in (POOL, HUMAN))
    actual = score(pairs.select("src", "tgt"), human.select("src", "tgt"), ESTIMATORS, src="English", tgt="ha")
    assert actual["z"].equals(score(pairs, human, ESTIMATORS)["z"])
    with pytest.raises(UserError, match="`human` has no column `src_lang`"):
        score(pairs, human.select("src", "tgt"))
    with pytest.raises(UserError, match="`tgt` of `pairs` must have strings"):
        score(pairs.with_columns(tgt=1), human)
    with pytest.raises(UserError, match="0 usable human pairs"):
        score(pairs, human.clear())


def test_select_pairs_counts_repeated_rows_and_skips_missing_scores():
    table = {"src": list("aaabcd"), "tgt": list("xxxyzw"), "z": [1.0, 1.0, 1.0, float("nan"), None, 0.0]}
    assert select_pairs(table, None)["src"].to_list() == list("aaad")
    assert select_pairs(table, None, top=2)["src"].to_list() == list("aa")
    assert select_pairs(table, 5).is_empty() and select_pairs(pl.DataFrame(table).clear()).is_empty()


@pytest.mark.parametrize(("higher_is_better", "expected"), [(True, ["b", "c"]), (False, ["a", "b"])])
def test_raw_score_uses_polarity_and_inclusive_threshold(higher_is_better, expected):
    table = {"src": list("abc"), "tgt": list("xyz"), "custom": [0.1, 0.7, 0.9]}
    assert select_pairs(table, 0.7, by="custom", higher_is_better=higher_is_better)["src"].to_list() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "mean"}, "bidirectional=True"),
        ({"strategy": "best"}, "at strategy"),
        ({"by": "quality", "threshold": 0.5}, "Pass `higher_is_better`"),
        ({"by": "metricx"}, "`threshold` on its own scale"),
        ({"by": "z_missing"}, "lacks the columns"),
        ({"by": "source", "threshold": 1, "higher_is_better": True}, "must be numeric"),
        ({"higher_is_better": False}, "only to a raw score"),
        ({"threshold": float("nan")}, "at threshold"),
        ({"tokens": 100}, "needs a `tokenizer`"),
        ({"only": {"tgt": "yo"}}, "No source or direction"),
    ],
)
def test_select_pairs_rejects_invalid_options(scored, options, message):
    with pytest.raises(UserError, match=message):
        select_pairs(scored.filter(src_lang="eng"), **options)


@pytest.mark.parametrize("format", ["parquet", "jsonl", "moses", "hub"])
def test_table_export_equals_run_export(store, scored, tmp_path, format):
    mix = build_stage(plan_recipe(store, {}).get_stage("mix"))
    files = export_mix([mix], tmp_path / "run", format)["file"]
    assert export_mix(mix.read_table("examples"), tmp_path / "table", format)["file"].equals(files)
    for name in files.filter(files != "README.md"):
        read = pl.read_parquet if name.endswith(".parquet") else lambda path: pl.Series([path.read_bytes()])
        assert read(tmp_path / "table" / name).equals(read(tmp_path / "run" / name))
    assert "not stated" in (tmp_path / "table/README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("tgt", "message"), [("Ina\nkwana", "line breaks"), (None, "a string in every row")])
def test_table_export_rejects_text_that_would_misalign_files(tmp_path, tgt, message):
    with pytest.raises(UserError, match=message):
        export_mix([{"src_lang": "en", "tgt_lang": "ha", "src": "Hello", "tgt": tgt}], tmp_path / "out", "moses")
    assert not list(tmp_path.iterdir())
