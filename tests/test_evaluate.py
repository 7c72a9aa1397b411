"""The translate and evaluate stages: their scores, caching and validation."""

import json
import re
from collections import Counter
from types import SimpleNamespace

import polars as pl
import pytest
from fake_server import make_completion, run_fake_server
from recipes import make_plugin_spec

from afrislm.assets import SAMPLE
from afrislm.config import validate_config
from afrislm.corpus.ingest import Read
from afrislm.corpus.sources import Source
from afrislm.errors import UserError
from afrislm.evaluate import systems
from afrislm.evaluate.api import (
    EvaluationConfig,
    catalogue_benchmarks,
    evaluate_files,
    evaluate_models,
    evaluate_translations,
    plan_evaluation,
    run_results,
)
from afrislm.evaluate.metrics import compute_chrf
from afrislm.protocols import Translation
from afrislm.store.stage import build_stage, finalize_stage, run_stage_task
from afrislm.translate.translators import BUILT_IN_TRANSLATORS

TABLE = pl.read_csv(SAMPLE / "human.tsv", separator="\t", quote_char=None).head(40)
CALLS = []


class LookupTranslator:
    """Returns the sample's reference translation without its last `dropped_words` words."""

    def __init__(self, dropped_words=0, unsupported=None):
        self.dropped_words, self.unsupported = dropped_words, unsupported

    def signature(self):
        return vars(self)

    def knows(self, lang):
        return lang != self.unsupported

    def translate(self, texts, src_lang, tgt_lang):
        CALLS.append((src_lang, tgt_lang))
        translation_by_source = dict(TABLE.select(src_lang, tgt_lang).rows())
        return [
            Translation(
                " ".join(translation_by_source[text].split()[: -self.dropped_words or None]), bool(self.dropped_words)
            )
            for text in texts
        ]


@pytest.fixture(autouse=True)
def register_lookup_translator(monkeypatch):
    monkeypatch.setitem(BUILT_IN_TRANSLATORS, "lookup", LookupTranslator)
    CALLS.clear()


def write_source(lang, directory, table=TABLE, **values):
    table.select("eng", lang).write_ndjson(file := directory / f"{values.get('name', 'set')}.{lang}.jsonl")
    return Source(
        **{"name": f"set/{lang}", "role": "benchmark", "files": [str(file)], "src": "eng", "tgt": lang} | values
    )


@pytest.fixture
def sources(tmp_path):
    return tuple(write_source(lang, tmp_path) for lang in ("swh", "hau", "yor"))


PERFECT = {"perfect": {"use": "lookup"}}


def plan_stages(store, sources, **settings):
    evaluation = validate_config(EvaluationConfig, {"systems": PERFECT} | settings, "evaluate")
    return plan_evaluation(store, evaluation, Read(store=store, name="held-out", sources=sources), None)


def test_every_direction_is_scored_and_an_unsupported_language_is_listed(tmp_path, sources):
    results = evaluate_models(
        PERFECT | {"short": {"use": "lookup", "dropped_words": 1, "unsupported": "yor"}}, sources, tmp_path
    )
    scores = {
        key: set(frame["score"])
        for key, frame in results.metrics.partition_by("system", "metric", as_dict=True).items()
    }
    assert scores["perfect", "chrf++"] == scores["short", "cut_off"] == {100}
    assert all(scores["perfect", rate] == {0} for rate in ("empty", "copy", "loop", "cut_off", "wrong_language"))
    assert Counter(results.metrics.filter(metric="chrf++")["system"]) == {"perfect": 6, "short": 4}
    assert Counter(results.skipped.select("system", "metric", "reason").rows()) == {
        ("short", None, "it lacks Yoruba"): 2,
        ("short", "wrong_language", "most translations have under five words, which is too short to identify"): 1,
    }
    filters = {"system": "short", "tgt_lang": "hau"}
    rows, metric = results.translations.filter(**filters), results.metrics.filter(**filters, metric="chrf++")
    expected = compute_chrf(rows["hypothesis"].to_list(), TABLE["hau"].to_list())
    assert (metric["score"][0], metric["signature"][0]) == (expected.score, expected.signature)
    assert metric["sentence_mean"][0] == pytest.approx(
        results.sentence_scores.filter(**filters, metric="chrf++")["score"].mean()
    )
    assert results.tests("perfect", samples=100).select("directions", "better").rows() == [(4, "perfect")]


def test_translate_stage_is_rebuilt_only_for_new_sentences_or_systems(tmp_path, sources):
    build_stage(plan_stages(tmp_path, sources, metrics="chrf++")[-1])
    assert len(CALLS) == 6
    extra_sources = (
        write_source("amh", tmp_path, name="dev", role="dev"),
        write_source("amh", tmp_path, name="out", evaluate=False),
    )
    assert plan_stages(tmp_path, extra_sources + sources, metrics="chrf++")[-1].artifact.is_built
    assert set(
        build_stage(plan_stages(tmp_path, extra_sources + sources, metrics="bleu", seed=3)[-1]).read_table("metrics")[
            "metric"
        ]
    ) == {"bleu"}
    assert len(CALLS) == 6
    for settings in (
        {"sample": 5},
        {"languages": "sw"},
        {"systems": {"perfect": {"use": "lookup", "dropped_words": 1}}},
    ):
        assert not plan_stages(tmp_path, sources, **settings)[0].artifact.is_built
    assert not plan_stages(tmp_path, (write_source("swh", tmp_path, TABLE[1:]), *sources[1:]))[0].artifact.is_built


def test_adding_a_language_translates_only_that_language(tmp_path, sources, monkeypatch):
    monkeypatch.setattr(systems, "BLOCK_SENTENCES", 40)
    build_stage(plan_stages(tmp_path, sources[:2])[0])
    CALLS.clear()
    rows = build_stage(plan_stages(tmp_path, sources)[0]).read_table("translations")
    assert CALLS == [("eng", "yor"), ("yor", "eng")]
    assert rows.equals(build_stage(plan_stages(tmp_path / "empty_store", sources)[0]).read_table("translations"))
    changed = build_stage(plan_stages(tmp_path, sources, systems={"perfect": {"use": "lookup", "dropped_words": 1}})[0])
    assert changed.read_table("translations")["cut_off"].all()


def test_a_sentence_is_translated_once_whatever_the_sample_and_the_systems_name(tmp_path, sources, monkeypatch):
    texts, translate = [], LookupTranslator.translate
    monkeypatch.setattr(LookupTranslator, "translate", lambda *args: texts.extend(args[1]) or translate(*args))
    for name, sample in [("first", 5), ("second", 12), ("third", 9)]:
        stage = plan_stages(tmp_path, sources, directions="en-sw", sample=sample, systems={name: {"use": "lookup"}})[0]
        rows = build_stage(stage).read_table("translations")
        assert rows.height == sample and rows["hypothesis"].equals(rows["reference"])
    assert len(texts) == len(set(texts)) == 12


def test_the_catalogues_benchmarks_cover_the_papers_languages(tmp_path):
    held_out = Read(
        store=tmp_path,
        name="catalogue",
        sources=tuple(catalogue_benchmarks("flores-200", "bouquet", "smolsent", languages="all")),
    )

    def count_directions(group):
        return Counter(
            direction.benchmark
            for direction in systems.plan_directions(held_out, systems.EvaluationScope(groups=group))
        )

    assert count_directions("africa-iid") == {"flores-200": 38, "bouquet": 38, "smolsent": 38}
    assert count_directions("africa-ood") == {"flores-200": 10, "bouquet": 12, "smolsent": 16}  # Table 14


def test_a_catalogue_benchmark_is_read_from_a_mirror(tmp_path, cli, monkeypatch):
    (directory := tmp_path / "copies" / "flores-200" / "devtest").mkdir(parents=True)
    for lang in ("eng", "swh", "hau"):
        (directory / f"{lang}_Latn.devtest").write_text("\n".join(TABLE[lang]), encoding="utf-8")
    monkeypatch.setenv("AFRISLM_MIRROR", str(tmp_path / "copies"))

    def evaluate_directions(*flags):
        stdout = cli("evaluate", "--model", "{use: lookup}", "--benchmark", "flores-200", "--store", tmp_path, *flags)
        assert json.loads(stdout)["chrf++"]["score"] == 100
        return {(entry["src_lang"], entry["tgt_lang"]) for entry in json.loads(stdout)["chrf++"].get("directions", ())}

    assert evaluate_directions("--json", "--language", "Hausa") == {("eng", "hau"), ("hau", "eng")}
    assert evaluate_directions("--json", "--group", "zero-shot", "--language", "sw,ha") == {
        ("swh", "hau"),
        ("hau", "swh"),
    }
    assert not evaluate_directions("--json", "--src", "sw", "--tgt", "ha") and CALLS[-1] == ("swh", "hau")
    assert not evaluate_directions("--json", "--src", "sw", "--tgt", "en") and CALLS[-1] == ("swh", "eng")


def test_tasks_partition_the_directions_and_an_interrupted_stage_resumes(tmp_path, sources, monkeypatch):
    expected = build_stage(plan_stages(tmp_path / "single_task", sources, metrics="chrf++")[-1])
    monkeypatch.setattr(systems, "BLOCK_SENTENCES", 40)
    translate, evaluate = plan_stages(tmp_path, sources, metrics="chrf++")
    build_stage(translate.held_out)
    CALLS.clear()
    run_stage_task(translate, task_index=1, task_count=2)
    with pytest.raises(UserError, match="3 of 6 partitions"):
        finalize_stage(translate)
    assert build_stage(evaluate).read_table("sentence_scores").equals(expected.read_table("sentence_scores"))
    assert len(CALLS) == len(set(CALLS)) == 6
    assert (translate.get_resource_class(), evaluate.get_resource_class()) == ("gpu", "cpu")


def test_zero_shot_pairs_require_equal_english_sides(tmp_path):
    edited = TABLE.with_columns(TABLE["eng"].clone().scatter(3, "Something else."), TABLE["hau"].clone().scatter(5, ""))
    sources = (
        write_source("swh", tmp_path),
        write_source("hau", tmp_path, edited[:-1]),
        write_source("yor", tmp_path, TABLE.reverse()),
    )
    artifact = build_stage(plan_stages(tmp_path, sources, groups="zero-shot")[0])
    rows = artifact.read_table("translations")
    assert set(CALLS) == {("swh", "hau"), ("hau", "swh")} and rows["hypothesis"].equals(rows["reference"])
    counts = artifact.get_counts().filter(src_lang="swh", tgt_lang="hau")
    assert dict(counts["outcome", "rows"].rows()) == {"kept": 37, "empty": 1, "not_multi_way": 2}
    assert artifact.read_table("skipped")["reason"].str.contains("not multi-way").sum() == 4
    with pytest.raises(UserError, match="not multi-way"):
        build_stage(plan_stages(tmp_path, sources, directions="sw-yo")[-1])


def test_a_sample_has_the_same_sentences_in_every_direction(tmp_path, sources):
    def sample_row_ids(**settings):
        result = build_stage(plan_stages(tmp_path, sources, groups="africa-iid,zero-shot", **settings)[0]).read_table(
            "translations"
        )
        (row_ids,) = {frozenset(frame["row"]) for frame in result.partition_by("src_lang", "tgt_lang")}
        return row_ids

    assert (
        len(five := sample_row_ids(sample=5)) == 5
        and five < sample_row_ids(sample=9)
        and five != sample_row_ids(sample=5, seed=1)
    )


def test_files_of_translations_are_a_system(tmp_path, sources):
    (directory := tmp_path / "outputs").mkdir()
    (file := directory / "set.en-sw.txt").write_text("\r\n".join(TABLE["swh"]), encoding="utf-8")
    file_systems = {"external": {"use": "files", "files": str(directory)}}
    results = evaluate_models(file_systems, sources, tmp_path, sample=7, metrics="chrf++,cut_off")
    assert results.metrics.select("tgt_lang", "score", "sentences", "cut_off").rows() == [("swh", 100, 7, None)]
    assert Counter(results.skipped["metric"]) == {None: 5, "cut_off": 1}
    assert plan_stages(tmp_path, sources, systems=file_systems)[0].get_resource_class() == "cpu"
    file.write_text("\n".join(TABLE["swh"][1:]), encoding="utf-8")
    with pytest.raises(UserError, match="has 39 lines, but set has 40"):
        evaluate_models(file_systems, sources, tmp_path)
    file.rename(directory / "sett.en-sw.txt")
    with pytest.raises(UserError, match="none of the benchmarks' directions"):
        evaluate_models(file_systems, sources, tmp_path)


def test_a_tab_separated_hypothesis_file_raises(tmp_path):
    (reference := tmp_path / "ref").write_text("Chai\tnzuri\nMaji\t\nSawa\t\n")
    (numbered := tmp_path / "out.txt").write_text("1\tChai nzuri\n2\tMaji\n3\t\n")
    assert evaluate_files(reference, reference).metrics["score"][0] == 100
    with pytest.raises(UserError, match="has columns"):
        evaluate_files(numbered, reference)


def test_a_language_that_cannot_be_identified_has_no_rate(tmp_path, sources):
    plugin_results = evaluate_models(
        PERFECT, sources, tmp_path, metrics="wrong_language", lid=make_plugin_spec("OnlyEnglish")
    )
    assert (
        set(plugin_results.metrics["tgt_lang"]) == {"eng"}
        and "lid:OnlyEnglish" in plugin_results.metrics["signature"][0]
    )
    assert plugin_results.skipped["reason"].to_list() == ["the identifier lacks the language"] * 3
    small_results = evaluate_models(PERFECT, [write_source("swh", tmp_path, TABLE[:5])], tmp_path, lid="learned")
    assert "wrong_language" not in small_results.metrics["metric"] and set(small_results.skipped["metric"]) == {
        "wrong_language"
    }


def test_neural_metrics_use_the_reference_and_cache_their_scores(tmp_path, sources, monkeypatch):
    from afrislm.quality import neural
    from afrislm.quality.untrained import untrained_comet, untrained_metricx

    comet, metricx = untrained_comet(tmp_path / "comet", "regression_metric"), untrained_metricx(tmp_path / "metricx")
    unified = untrained_comet(tmp_path / "unified", "unified_metric", input_segments=["mt", "src", "ref"])
    metrics = [
        {"use": "COMET-22", "model": str(comet)},
        {"use": "ssacomet", "model": str(unified)},
        {"use": "metricx", "model": str(metricx), "tokenizer": str(metricx)},
    ]
    short, settings = {"short": {"use": "lookup", "dropped_words": 2}}, {"metrics": metrics, "directions": "en-sw"}
    results = evaluate_models(short, sources, tmp_path, sample=4, **settings)
    rows = results.translations.select("src", tgt="hypothesis", ref="reference")
    engines = neural.Comet(str(comet)), neural.Comet(str(unified)), neural.MetricX(str(metricx), str(metricx))
    for engine, frame in zip(engines, results.sentence_scores.partition_by("metric"), strict=True):
        assert frame["score"].to_list() == pytest.approx(engine.score(rows)[:, 0], abs=1e-5)
    assert results.metrics["signature"].n_unique() == 3 and str(tmp_path) not in "".join(results.metrics["signature"])

    two_references = evaluate_translations(rows["tgt"], [rows["ref"], rows["src"]], rows["src"], metrics[:1])
    expected = [engines[0].score(frame).mean() for frame in (rows, rows.with_columns(ref="src"))]
    assert two_references["score"][0] == pytest.approx(sum(expected) / 2, abs=1e-6)
    assert two_references["signature"][0].endswith("nrefs:2")

    scored, score = [], neural.NeuralEstimator.score
    monkeypatch.setattr(
        neural.NeuralEstimator, "score", lambda self, pairs: scored.append(len(pairs)) or score(self, pairs)
    )
    larger = evaluate_models(short | {"same": short["short"]}, sources, tmp_path, sample=6, **settings)
    assert (
        scored == [2, 2, 2]
        and results.sentence_scores.join(larger.sentence_scores, on=["metric", "row", "score"], how="anti").is_empty()
    )
    assert plan_stages(tmp_path, sources, **settings)[-1].get_resource_class() == "gpu"
    for name in rows.columns:
        (tmp_path / name).write_text("\n".join(rows[name]), encoding="utf-8")
    result = evaluate_files(tmp_path / "tgt", tmp_path / "ref", tmp_path / "src", metrics[0])
    assert result.metrics["score"][0] == pytest.approx(results.metrics["score"][0], abs=1e-5)


def test_a_server_is_translated_again_after_its_weights_change(tmp_path, sources, cli, monkeypatch):
    translation_by_source, thinking = dict(TABLE.select("eng", "swh").rows()), "Swahili, then.</think>"

    def answer_request(body):
        text = re.search(r": (.*)\.\n\nTranslation:", body["messages"][-1]["content"])[1]
        return make_completion(thinking + translation_by_source.get(text, str(len(translation_by_source))))

    monkeypatch.setenv("MY_KEY", "sk-secret")
    with run_fake_server(answer_request) as (url, requests):
        flags = ("evaluate", "--benchmark", sources[0].files[0], "--src", "en", "--tgt", "sw", "--json", "--store")
        flags += (store := tmp_path / "store", "--model", f"{{use: server, url: '{url}', key_variable: MY_KEY}}")
        assert [json.loads(cli(*flags))["chrf++"]["score"] for _ in range(2)] == [100, 100]
        assert sum(request["max_tokens"] == 256 for request in requests) == len(TABLE)
        translation_by_source.clear()
        assert json.loads(cli(*flags))["chrf++"]["score"] < 1
    assert {request["key"] for request in requests} == {"Bearer sk-secret"}
    assert not any(b"sk-secret" in file.read_bytes() for file in store.rglob("*") if file.is_file())

    labelled = [{"served": {"use": "server", "url": url, "model": "tiny", "weights": label}} for label in (1, 2)]
    first, second = (plan_stages(store, sources, systems=specs)[0] for specs in labelled)
    assert first.fingerprint != second.fingerprint and first.get_resource_class() == "cpu"


def test_nllb_is_evaluated_on_its_languages_and_translates_a_file(tmp_path, sources, cli, monkeypatch):
    from huggingface_hub import constants

    from afrislm.translate.untrained import save_tiny_nllb

    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("AFRISLM_PLAN_DEVICE", "")
    monkeypatch.setattr(
        systems, "BLOCK_SENTENCES", 4
    )  # as at full size, an unsupported direction is an empty partition
    pairs = TABLE[:4].select(src_lang=pl.lit("eng"), tgt_lang=pl.lit("swh"), src="eng", tgt="swh")
    model = str(save_tiny_nllb(tmp_path / "teacher", pairs, steps=60))
    pidgin = write_source("pcm", tmp_path, TABLE[:4].with_columns(pcm="hau"))
    benchmark_sources = [write_source("swh", tmp_path, TABLE[:4]), pidgin]
    results = evaluate_models([model], benchmark_sources, tmp_path, directions="en-sw,en-pcm", metrics="chrf++,cut_off")
    assert results.metrics.select("tgt_lang", "score").rows() == [("swh", 100), ("swh", 0)]
    assert results.skipped["reason"].to_list() == ["it lacks Nigerian Pidgin"]
    short = evaluate_models(
        [model], benchmark_sources, tmp_path, directions="en-sw", metrics="cut_off", max_new_tokens=2
    )
    assert short.metrics["score"].to_list() == [100]

    (file := tmp_path / "in.txt").write_text(f"{pairs['src'][0]} {pairs['src'][1]}\r\n\r\n{pairs['src'][2]}")
    stdout = cli("translate", file, "--src", "en", "--tgt", "sw", "--model", model)
    assert stdout == f"{pairs['tgt'][0]} {pairs['tgt'][1]}\n\n{pairs['tgt'][2]}\n"


def test_a_one_way_system_is_scored_one_way_and_each_is_closed_before_the_next(tmp_path, sources, monkeypatch):
    monkeypatch.setattr(LookupTranslator, "translates", lambda _, src, tgt: src == "eng", raising=False)
    monkeypatch.setattr(LookupTranslator, "close", lambda _: CALLS.append("closed"), raising=False)
    results = evaluate_models(PERFECT | {"short": {"use": "lookup", "dropped_words": 1}}, sources[:1], tmp_path)
    assert CALLS == [("eng", "swh"), "closed"] * 2
    skipped_directions = results.skipped.filter(pl.col("metric").is_null())
    assert skipped_directions.select("src_lang", "reason").rows() == [("swh", "it lacks this direction")] * 2


def test_a_directory_with_a_baseline_name_is_ambiguous(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("Qwen3-4B", "qwen3-8b"):
        (tmp_path / name).mkdir()
    with pytest.raises(UserError, match="both a baseline and a directory"):
        systems.resolve_system("Qwen3-4B")
    assert systems.resolve_system("./Qwen3-4B")["model"] == "./Qwen3-4B"
    assert EvaluationConfig(systems="all").systems["qwen3-8b"]["model"] == "Qwen/Qwen3-8B"


def test_every_baseline_resolves_to_a_translator():
    assert list(EvaluationConfig(systems="all").systems) == list(systems.load_baselines())
    for name, baseline in systems.load_baselines().items():
        spec = dict(systems.resolve_system(name))
        assert name == baseline.name.lower() and BUILT_IN_TRANSLATORS[spec.pop("use")](**spec)
    served = {"baseline": "hunyuan-mt-7b", "use": "server", "url": "http://localhost:1"}
    signature = systems.load_system(served, 99).signature()
    assert signature["model"] == "tencent/Hunyuan-MT-7B" and {"hunyuan", 99} <= set(
        filter(lambda value: isinstance(value, str | int), signature.values())
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"systems": {}}, "nothing to evaluate"),
        ({"systems": ["nllb-3b"]}, "Did you mean 'nllb-3.3b'"),
        ({"systems": {"after": "nllb-3.3b"}}, "cannot be called"),
        ({"systems": {"external": {"use": "files", "files": {"swh": "x"}}}}, "names no direction"),
        ({"systems": {"external": {"use": "files", "files": {"set.en-sw": "absent"}}}}, "absent"),
        ({"systems": {"external": {"use": "files", "files": 3}}}, "must be a directory"),
        ({"metrics": []}, "at least one metric"),
        ({"metrics": ["rouge"]}, "Unknown metric"),
        ({"metrics": [{"use": "bleu", "model": "x"}]}, "has no settings"),
        ({"metrics": [{"use": "comet22", "modle": "x"}]}, "Did you mean 'model'"),
        ({"groups": ["africa"]}, "Unknown language group"),
        ({"groups": ["africa-iid", "africa-ood"]}, "a direction for africa-ood"),
        ({"benchmarks": ["sets"]}, "Did you mean 'set'"),
        ({"directions": ["swh"]}, "such as eng-swh"),
        ({"lid": "nobody"}, "Unknown identifier"),
    ],
)
def test_invalid_settings_raise_at_planning(settings, message, tmp_path, sources):
    with pytest.raises(UserError, match=message):
        plan_stages(tmp_path, sources, **settings)


def test_two_sources_of_one_direction_raise(tmp_path, sources):
    with pytest.raises(UserError, match="scored as one"):
        plan_stages(tmp_path, (*sources, sources[0].model_copy(update={"name": "set/again"})))


def test_evaluate_command_translates_a_custom_benchmark(tmp_path, sources, cli):
    flags = ("evaluate", "--benchmark", sources[0].files[0], "--src", "en", "--tgt", "sw", "--store", tmp_path)
    result = json.loads(cli(*flags, "--model", "{use: lookup}", "--json"))
    assert (
        list(result) == ["chrf++"]
        and list(result["chrf++"]) == ["score", "signature"]
        and result["chrf++"]["score"] == 100
    )
    assert cli(*flags, "--model", "{use: lookup}", "--metrics", "bleu").split()[:2] == ["bleu", "100.00"]
    assert CALLS == [("eng", "swh")]
    two_models = ("--model", "{use: lookup}", "--model", "{use: lookup, dropped_words: 1}", "--both-ways")
    short = json.loads(cli(*flags, *two_models, "--json"))["lookup-2"]["chrf++"]
    assert short["score"] == pytest.approx(sum(entry["score"] for entry in short["directions"]) / 2)
    assert short["tests"][0]["delta"] == pytest.approx(short["score"] - 100)


def make_run(**variants):
    runs = {name: SimpleNamespace(artifacts=list(map(build_stage, stages))) for name, stages in variants.items()}
    return SimpleNamespace(variants=runs)


def test_compare_command_covers_runs_and_sweeps(tmp_path, sources, cli, monkeypatch):
    from afrislm.runs import record

    def plan_two_systems(dropped_words):
        two_systems = PERFECT | {"short": {"use": "lookup", "dropped_words": dropped_words, "unsupported": "yor"}}
        return plan_stages(tmp_path, sources, systems=two_systems, metrics="chrf++,bleu,empty")

    monkeypatch.setattr(record, "open_run", lambda *_: make_run(only=plan_two_systems(1)))
    overview = cli("compare")
    assert all(
        phrase in overview for phrase in ("directions that the systems share", "Rank correlation", "it lacks Yoruba")
    )
    comparison = cli(
        "compare", "perfect", "short", "--by-language", "--sentences", 2, "--metrics", "bleu,chrf++", "--language", "sw"
    )
    assert comparison.count(" bleu for short.") == 2 and "two-sided" in comparison and "hau" not in comparison.split()
    assert "sentence mean" in cli("compare", "perfect", "short", "--paper")
    cli("compare", "--out", tmp_path / "systems.csv")
    assert set(pl.read_csv(tmp_path / "systems.csv")["system"]) == {"perfect", "short"}
    for flags, message in {
        "perfect": "at least one other",
        "perfect shrot": "Did you mean",
        "--group asia": "No score",
    }.items():
        with pytest.raises(SystemExit, match=message):
            cli("compare", *flags.split())
    run = make_run(one=plan_two_systems(1), two=plan_two_systems(2))
    monkeypatch.setattr(record, "open_run", lambda *_: run)
    assert "short (2 seeds)" in cli("compare", "one:perfect", "--seeds", "short=*:short")
    sweep = run_results(run, ["one:short", "two:short"])
    assert set(sweep.tests("two:short", samples=100)["better"]) == {"one:short"}
