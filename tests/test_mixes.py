"""Mixes, sweeps and the recipes that compose them."""

import json

import duckdb
import polars as pl
import pytest
from huggingface_hub import DatasetCard
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from recipes import make_estimators_override, make_plugin_spec
from tiny import save_tiny_llama

from afrislm.assets import SAMPLE
from afrislm.errors import UserError
from afrislm.mix.export import export_mix
from afrislm.mix.select import Selection, build_selection_sql, merge_selections
from afrislm.protocols import Scale
from afrislm.runs.plan import plan
from afrislm.runs.preview import preview
from afrislm.runs.record import publish_reports, record_run
from afrislm.runs.why import why
from afrislm.store.stage import build_stage

SCALES = [Scale("error", higher_is_better=False)]
NOISY_ESTIMATORS = make_estimators_override(
    make_plugin_spec("Noisy", name="near", cost=1), make_plugin_spec("Noisy", name="error", error=True, cost=5)
)
FAST_OVERRIDES = ["curate={lid: none, near: null}", make_estimators_override(make_plugin_spec("Noisy", name="noisy"))]

row_filters = st.fixed_dictionaries({}, optional={"src": st.sampled_from(["eng", "hau"]), "tgt": st.just("hau")})
sources = st.sampled_from(["a", "a/x", "it's"])
thresholds = st.sampled_from([-1.0, 0.0, 1.0])
rules = st.one_of(
    st.builds(lambda row_filter, top: row_filter | {"top": top}, row_filters, st.integers(1, 6)),
    st.builds(lambda row_filter, threshold: row_filter | {"threshold": threshold}, row_filters, thresholds),
    st.builds(
        lambda row_filter, source, threshold: row_filter | {"source": source, "threshold": threshold},
        row_filters,
        sources,
        thresholds,
    ),
)
selections = st.builds(
    Selection,
    by=st.just("error"),
    threshold=st.none() | thresholds,
    top=st.none() | st.integers(1, 6),
    tokens=st.none() | st.integers(1, 60),
    rules=st.lists(rules, max_size=3),
    only=row_filters | st.builds(dict, source=sources),
    bidirectional=st.booleans(),
)
pools = st.lists(
    st.tuples(st.sampled_from(["a/x", "a/y", "ab", "it's"]), st.booleans(), thresholds, thresholds, st.integers(1, 9)),
    min_size=1,
    max_size=14,
)


def build_scores(pool):
    rows = []
    for index, (source, is_forward, forward_error, reverse_error, tokens) in enumerate(pool):
        rows.append((f"{index:02}", "eng", "hau", source, is_forward, forward_error, tokens))
        rows.append((f"{index:02}", "hau", "eng", source, not is_forward, reverse_error, tokens + 1))
    return pl.DataFrame(rows, ["id", "src_lang", "tgt_lang", "source", "original", "error", "tokens"], orient="row")


def select_with_sql(rows, selection):
    with duckdb.connect() as connection:
        connection.register("scores", rows.drop("tokens"))
        connection.register("lengths", rows.select("id", "src_lang", "tgt_lang", "tokens"))
        return {row[:2] for row in connection.sql(build_selection_sql(selection, SCALES)).fetchall()}


def select_with_loop(rows, selection):
    selected, token_count, ranks = set(), 0, {}
    for id, src, tgt, source, original, error, tokens in rows.sort("error", "id", "src_lang").iter_rows():
        matching = [rule for rule in selection.rules if rule.matches(source, src, tgt)]
        threshold = next((rule.threshold for rule in matching if rule.threshold is not None), selection.threshold)
        if not (original or selection.bidirectional) or not selection.only.matches(source, src, tgt):
            continue
        if threshold is not None and error > threshold:
            continue
        ranks[src] = ranks.get(src, 0) + 1
        if ranks[src] > next((rule.top for rule in matching if rule.top), selection.top or len(rows)):
            continue
        if (token_count := token_count + tokens) > (selection.tokens or token_count):
            break
        selected.add((id, src))
    return selected


@given(pools, selections)
def test_rules_top_and_budget_equal_reference_loop(pool, selection):
    assert select_with_sql(build_scores(pool), selection) == select_with_loop(build_scores(pool), selection)


@given(pools, st.lists(selections, min_size=1, max_size=3))
def test_merged_selection_is_superset_of_each_selection(pool, variants):
    rows = build_scores(pool)
    assert set().union(*(select_with_loop(rows, variant) for variant in variants)) <= select_with_loop(
        rows, merge_selections(variants, SCALES)
    )


def build_run(recipe, overrides, store):
    run_plan = plan(recipe, overrides, store)
    run = record_run(run_plan)
    build_stage(run_plan.stages[-1])
    publish_reports(run_plan)
    return run


@pytest.mark.integration
def test_sweep_scores_once_and_matches_individual_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("SCORED", str(log := tmp_path / "scored"))
    shared_overrides, grid = (
        [FAST_OVERRIDES[0], NOISY_ESTIMATORS, "score.sample=20"],
        "grid={select.threshold: [0.3, 1]}",
    )
    sweep_plan = plan("sample", [*shared_overrides, grid], tmp_path / "a")
    kinds = [stage.kind for stage in sweep_plan.stages if stage.name == "pool"]
    assert [kinds.count(kind) for kind in ("curate", "sieve", "select")] == [1, 1, 2]
    for stage in sweep_plan.stages:
        if stage.kind == "mix":
            build_stage(stage)
    lines = log.read_text(encoding="utf-8").splitlines()
    assert len(lines) == len(set(lines))
    combined = record_run(sweep_plan).sql("SELECT id, src_lang, score FROM mix ORDER BY ALL")
    for threshold in (0.3, 1):
        single_plan = plan(
            "sample", [*shared_overrides, "score.lazy=false", f"select.threshold={threshold}"], tmp_path / "b"
        )
        expected = build_stage(single_plan.get_stage("mix")).read_table("examples").select("id", "src_lang", "score")
        assert_frame_equal(combined.filter(variant=f"threshold={threshold}").drop("variant"), expected)
    extended_plan = plan("sample", [*shared_overrides, "grid={select.threshold: [-1, 0.3, 1]}"], tmp_path / "a")
    assert [stage.artifact.is_built for stage in extended_plan.stages if stage.kind == "mix"] == [False, True, True]


def test_lazy_scoring_does_not_change_top_funnel(tmp_path):
    shared_overrides = [FAST_OVERRIDES[0], NOISY_ESTIMATORS, "select={threshold: -5, top: 5}"]
    stages = [
        plan("sample", [*shared_overrides, f"score.lazy={lazy}"], tmp_path / lazy).get_stage("select")
        for lazy in ("true", "false")
    ]
    lazy, full = (build_stage(stage).get_counts() for stage in stages)
    assert stages[0].scores.artifact.read_table("scores")["z"].has_nulls()
    assert_frame_equal(lazy, full)


def test_empty_mix_is_reported_and_exported(tmp_path, monkeypatch):
    monkeypatch.setattr("afrislm.report.builder.MAX_PANELS", 2)
    run = build_run("sample", [*FAST_OVERRIDES, "select.threshold=1000", "near=[{}]"], tmp_path)
    assert "2 of 8 directions are shown" in run.report.read_text(encoding="utf-8")
    export_mix(run.artifacts, tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out/train.parquet").is_empty()


def test_students_with_same_tokenizer_share_budget_selection(tmp_path):
    first, second = save_tiny_llama(tmp_path / "first"), save_tiny_llama(tmp_path / "second")
    (second / "model.safetensors").write_bytes(b"other weights")
    mixes = [plan("sample", ["select.tokens=1000", f"train.model={model}"], tmp_path) for model in (first, second)]
    assert mixes[0].get_stage("mix").fingerprint == mixes[1].get_stage("mix").fingerprint


def test_export_rejects_mixes_of_sweep(tmp_path):
    sweep_plan = plan("sample", ["select={by: none}", "grid={select.top: [3, 7]}"], tmp_path)
    with pytest.raises(UserError, match="mixes of a sweep"):
        export_mix([build_stage(stage) for stage in sweep_plan.stages if stage.kind == "mix"], tmp_path / "out")


def test_token_budget_matches_training_token_count(tmp_path):
    model = save_tiny_llama(tmp_path / "tiny")
    overrides = [*FAST_OVERRIDES, "select={by: none, tokens: 30000}", f"train={{model: {model}}}"]
    run_plan = plan("sample", overrides, tmp_path)
    assert not {"calibrate", "score"} & {stage.kind for stage in run_plan.stages}
    build_stage(run_plan.get_stage("tokenize"))
    run = record_run(run_plan)
    assert 29_000 < run.sql("SELECT sum(tokens)::BIGINT FROM tokens").item() <= 30_000
    counts = run.funnel().filter(step="select")
    assert counts["rows"].sum() == 2 * run.sql("SELECT count(*) FROM pairs").item()
    other = build_stage(plan("sample", [*overrides, "select.seed=1"], tmp_path).get_stage("select")).read_table(
        "chosen"
    )
    assert set(other["id"]) != set(run_plan.get_stage("select").artifact.read_table("chosen")["id"])


def write_african_mix(tmp_path):
    pl.read_csv(SAMPLE / "human.tsv", separator="\t", quote_char=None).head(30).write_parquet(tmp_path / "own.parquet")
    return f"mixes.own.sources=[{{name: own, src: hau, tgt: yor, files: {tmp_path / 'own.parquet'}}}]"


def test_direction_without_human_pairs_requires_fallback(tmp_path):
    overrides = [*FAST_OVERRIDES, write_african_mix(tmp_path), "train_on=[own]"]
    with pytest.raises(UserError, match="set a fallback direction"):
        plan("sample", overrides, tmp_path)
    with pytest.raises(UserError, match="nor its fallback direction eng→zul"):
        plan("sample", [*overrides, "score.borrow=eng-zul"], tmp_path)
    stage = plan("sample", [*overrides, "score.borrow=eng-{tgt}"], tmp_path).get_stage("score")
    rows = build_stage(stage).read_table("scores").filter(src_lang="hau")
    median, mad = (
        stage.calibration.artifact.read_table("statistics").filter(tgt_lang="yor").select("median", "mad").row(0)
    )
    assert rows.height and rows["z"].to_list() == pytest.approx(
        (0.6745 * (rows["noisy"] - median) / mad).to_list(), abs=1e-5
    )


def test_light_calibrates_direction_without_human_pairs_through_english(tmp_path):
    overrides = [*FAST_OVERRIDES, write_african_mix(tmp_path), "train_on=[own]", "score={estimators: [light]}"]
    stage = plan("sample", [*overrides, "select.threshold=auto"], tmp_path).get_stage("select")
    build_stage(stage)
    calibration = stage.scores.calibration
    assert [pool.name for pool in calibration.pools] == ["own"]  # an unused mix is not read
    human_scores = calibration.artifact.read_table("scores").filter(src_lang="hau", tgt_lang="yor")
    assert set(human_scores["source"]) == {"joined on English"}
    z = stage.scores.artifact.read_table("scores")["z"]
    assert z.is_finite().all() and abs(z.median()) < 1


def test_raw_score_selection_needs_no_human_data(tmp_path):
    overrides = ["mixes.own.score={calibrate: false}", "mixes.own.select={by: noisy, strategy: mean, threshold: 0.6}"]
    run = build_run("sample", [*FAST_OVERRIDES, write_african_mix(tmp_path), "train_on=[own]", *overrides], tmp_path)
    passing = run.sql("SELECT count(*) FROM scores WHERE noisy + noisy_reversed >= 1.2").item()
    assert 0 < passing == run.sql("SELECT count(*) FROM mix").item() < 60
    assert "z" not in run.sql("FROM scores").columns
    with pytest.raises(UserError, match="has no z"):
        preview(run, 0)


def test_near_deduplication_of_mix_considers_only_selected_pairs(tmp_path):
    english = "The old farmer sold all of his goats at the market in the town last Saturday morning"
    swahili = "Mkulima mzee aliuza mbuzi wake wote sokoni mjini Jumamosi iliyopita asubuhi"
    for name, ends in {"first": ["."], "second": ["!", "?"]}.items():
        (tmp_path / f"{name}.tsv").write_text("eng\tswh\n" + "".join(f"{english}{end}\t{swahili}\n" for end in ends))
    files = [
        {"name": name, "src": "eng", "tgt": "swh", "files": str(tmp_path / f"{name}.tsv")}
        for name in ("first", "second")
    ]
    mix = {"sources": files, "select": {"by": "none", "only": {"source": "second"}}, "near": [{}, {"unit": "tokens"}]}
    run = build_run("sample", [*FAST_OVERRIDES, f"mixes.own={json.dumps(mix)}", "train_on=[own]"], tmp_path)
    assert run.sql("SELECT DISTINCT source, row FROM mix").rows() == [("second", 1)]
    assert run.funnel().filter(step="mix", outcome="near_duplicate_chars")["rows"].sum() == 2
    assert "then dropped from own" in str(why(f"{english}?", store=tmp_path)[0])


@pytest.fixture(scope="module")
def union_run(tmp_path_factory):
    """Pairs, a teacher's pairs and conversations, with test sentences inserted into each."""
    store = tmp_path_factory.mktemp("union")
    documents = [
        {"name": f"docs/{code}", "src": code, "files": f"{{sample}}/mono.{code}.txt"} for code in ("eng", "swh")
    ]
    teacher = {"teacher": make_plugin_spec("Parrot", leak=True), "licence": "CC BY-NC 4.0"}
    mixes = {
        "synthetic": {"sources": documents, "synthesize": teacher, "select": {"threshold": None}},
        "talk": {
            "sources": [{"name": "chats", "chat": True, "files": "{sample}/chats.jsonl", "licence": "<b>MIT</b>"}]
        },
    }
    return build_run("sample", [*FAST_OVERRIDES, "curate.filters=[]", f"mixes={json.dumps(mixes)}"], store)


def test_no_mix_contains_test_sentence(union_run):
    leaks = union_run.funnel().filter(outcome="test_set")
    assert set(leaks["mix"]) == {"pool", "synthetic", "talk"}
    assert set(union_run.sql("SELECT DISTINCT mix FROM mix")["mix"]) == {"pool", "synthetic", "talk"}
    leak_count = union_run.sql("""SELECT count(*) FROM mix,
                             (SELECT unnest([src, tgt]) AS text FROM read_rows WHERE role = 'benchmark')
                         WHERE text IN (src, tgt) OR contains(CAST(messages AS VARCHAR), text)""")
    assert leak_count.item() == 0


def test_synthetic_pair_is_traced_to_its_document(union_run):
    text = union_run.sql("SELECT tgt FROM mix WHERE source = 'docs/eng/to-swh' AND tgt_lang = 'swh' LIMIT 1").item()
    trace = str(why(text, store=union_run.folder.parents[1])[-1])
    assert "mono.eng.txt, line" in trace and "(this run)" in trace


@pytest.mark.parametrize("format", ["parquet", "jsonl", "hub"])
def test_export_contains_all_examples_and_lists_non_commercial_licence_first(union_run, cli, tmp_path, format):
    cli("export", "mix", "--format", format, "--out", tmp_path / "out", "--store", union_run.folder.parents[1])
    exported = (
        pl.read_ndjson(tmp_path / "out/train.jsonl", infer_schema_length=None)
        if format == "jsonl"
        else pl.read_parquet(tmp_path / "out/**/*.parquet")
    )
    assert exported.height == union_run.sql("SELECT count(*) FROM mix").item()
    assert format == "parquet" or set(exported["messages"].list.last().struct.field("role")) == {"assistant"}
    card = DatasetCard.load(tmp_path / "out/README.md")
    assert "swh" in card.data.language and "<b>" not in card.text
    assert card.text.index("CC BY-NC 4.0 (non-commercial)") < card.text.index("Apache")


def test_moses_export_is_aligned_and_rejects_conversations(union_run, cli, tmp_path):
    command = ["export", "mix", "--format", "moses", "--out", tmp_path / "out", "--store", union_run.folder.parents[1]]
    with pytest.raises(SystemExit, match="talk contains conversations"):
        cli(*command)
    assert not list(tmp_path.iterdir())
    cli(*command, "--mix", "pool")
    sides = [(tmp_path / f"out/train.eng-yor.{code}").read_bytes().decode().split("\n")[:-1] for code in ("eng", "yor")]
    assert sorted(zip(*sides, strict=True)) == sorted(
        union_run.sql("SELECT src, tgt FROM mix WHERE tgt_lang = 'yor'").rows()
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["mixes=[synthetik]"], "Did you mean 'synthetic'"),
        (["train_on=[poll]"], "Did you mean 'pool'"),
        (["select.rules=[{source: wbe, threshold: 1}]"], "No source or direction"),
        (["select.rules=[{source: web, top: 1}]"], "cannot set `source`"),
        (["select.tokens=100"], "needs a `tokenizer`"),
        (["select={by: none, threshold: 0}"], "`threshold` must be null"),
        (["score.calibrate=false"], "always calibrated"),
        (["score=null", "train={}"], "Training needs a selection"),
        (["mixes.x.sources=[{name: t, src: en, tgt: sw, files: '{sample}/test.tsv'}]"], "read the same data"),
        (["mixes.x.sources=[{use: flores-200}]"], "(?i)test set|benchmark"),
        (["mixes.x.sources=[{name: t, src: en, files: '{sample}/mono.eng.txt'}]"], "`synthesize` section"),
        (
            ["mixes.x={sources: [{name: t, chat: true, files: '{sample}/chats.jsonl'}], select: {top: 1}}"],
            "no `select`",
        ),
        (["grid={select.threshold: 1}"], "a list of plain values"),
        (["sweep={a: {selct: {}}}"], "Did you mean 'select'"),
        (["sweep={a/b: {}}"], "at name"),
        (["sweep={a: 1}"], "should be a mapping"),
        (["only=a"], "Unknown variant"),
    ],
)
def test_invalid_mix_or_sweep_is_rejected_during_planning(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        plan("sample", overrides, tmp_path)


@pytest.mark.parametrize(
    ("teacher", "executor", "precision"),
    [("nllb", "slurm", "int8_float16"), ("nllb", "local", "int8_float32"), (None, "local", "int8_float16")],
)
def test_teacher_precision_is_planned_for_executor(tmp_path, monkeypatch, teacher, executor, precision):
    monkeypatch.setenv("AFRISLM_PLAN_DEVICE", "")
    monkeypatch.setattr("afrislm.translate.seq2seq.count_gpus", lambda library: 0)
    monkeypatch.setattr("afrislm.translate.seq2seq.resolve_revision", str)
    mix = {"use": "synthetic", "sources": [{"name": "docs", "src": "swh", "files": "{sample}/mono.swh.txt"}]}
    mix |= {"synthesize": {"teacher": teacher}} if teacher else {}
    stage = plan("sample", [f"mixes.own={json.dumps(mix)}"], tmp_path, executor).get_stage("synthesize")
    assert stage.teacher.instance.precision == precision


def test_cyclic_extends_is_rejected(tmp_path):
    (tmp_path / "a.yaml").write_text("extends: b.yaml")
    (tmp_path / "b.yaml").write_text("extends: a.yaml")
    with pytest.raises(UserError, match="extends itself"):
        plan(tmp_path / "a.yaml", store=tmp_path)


def test_empty_mix_prevents_training(tmp_path):
    overrides = ["mixes.own.score={calibrate: false}", "mixes.own.select={by: noisy, threshold: 9}"]
    student = f"train={{model: {save_tiny_llama(tmp_path / 'tiny')}}}"
    with pytest.raises(UserError, match="The mix own is empty"):
        build_stage(
            plan("sample", [*FAST_OVERRIDES, write_african_mix(tmp_path), *overrides, student], tmp_path).get_stage(
                "train"
            )
        )
