"""The synthesize stage: sampling, teacher calls, caching and resuming."""

import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from afrislm.assets import SAMPLE
from afrislm.config import validate_config
from afrislm.corpus.sources import Source
from afrislm.curate.api import Curation, plan_curation
from afrislm.errors import UserError
from afrislm.languages import Language, declare_languages, list_languages
from afrislm.runs.estimate import _load_measurements
from afrislm.store.artifact import PartitionOutput, write_record
from afrislm.store.stage import build_stage, finalize_stage, run_stage_task
from afrislm.synthesize.planner import SynthesisConfig, plan_synthesis
from afrislm.synthesize.stage import MAX_SAMPLE_KEY, compute_sample_keys, find_key_thresholds

TEACHER = """
from afrislm.protocols import Translation

class Teacher:
    licence = "CC-BY-NC-4.0"

    def __init__(self, failure_mode=None):
        self.failure_mode, self.calls, self.interrupt_after = failure_mode, [], None

    def knows(self, lang):
        return lang != "pcm"

    def translate(self, texts, src_lang, tgt_lang):
        if len(self.calls) == self.interrupt_after:
            raise KeyboardInterrupt
        self.calls.append(list(texts))
        if self.failure_mode == "short":
            return []
        return [self.translate_text(text, tgt_lang) for text in texts]

    def translate_text(self, text, lang):
        if self.failure_mode == "copy" or lang == "zul" or "nurse" in text:
            return Translation(text)
        if "honey" in text:
            return Translation("asali " * 9)
        return Translation(f"{lang} {text[::-1]}", cut_off="bridge" in text)

class MultiTargetTeacher(Teacher):
    def translate_many(self, texts, src_lang, tgt_langs):
        self.calls.append((list(texts), src_lang, list(tgt_langs)))
        languages = tgt_langs[1:] if self.failure_mode == "missing_key" else tgt_langs
        return {lang: [self.translate_text(text, lang) for text in texts] for lang in languages}
"""
DOCUMENTS = [
    Source(name=f"web/{lang}", role="pool", src=lang, files=[str(SAMPLE / f"mono.{lang}.txt")], licence="ODC-By-1.0")
    for lang in ("eng", "swh")
]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """The sample's documents, curated in shards of two."""
    store = tmp_path_factory.mktemp("texts")
    (store / "teacher.py").write_text(TEACHER)
    curate = plan_curation(store, DOCUMENTS, Curation(lid="none", near=None))
    clean = replace(curate.dedup.clean, read=replace(curate.dedup.clean.read, shard_rows=2))
    build_stage(stage := replace(curate, dedup=replace(curate.dedup, clean=clean)))
    return stage


@pytest.fixture
def plan_stage(texts):
    def plan_with_teacher(name="synthetic", sources=DOCUMENTS, failure_mode=None, teacher_class="Teacher", **settings):
        teacher = {"use": f"{texts.store}/teacher.py:{teacher_class}", "failure_mode": failure_mode}
        return plan_synthesis(texts.store, name, texts, sources, SynthesisConfig(teacher=teacher, **settings))

    yield plan_with_teacher
    for name in ("synthesize", "translations"):
        shutil.rmtree(texts.store / name, ignore_errors=True)


def read_all_rows(artifact):
    return pl.concat([artifact.read_table("rows"), artifact.read_table("rejected")], how="diagonal").sort(
        "source", "row"
    )


def list_pairs(stage):
    """Build `stage`, and return its (sentence, target language) pairs."""
    return set(read_all_rows(build_stage(stage)).select("src", "tgt_lang").rows())


LANGUAGES = ["amh", "hau", "ibo", "swh", "yor", "zul"]


def make_ids(count):
    return pl.Series([xxhash.xxh3_128_hexdigest(str(index).encode()) for index in range(count)])


def sample_pairs(ids, tgt_langs, fan_out, limit, seed, batch_count=3):
    keys = compute_sample_keys(ids, tgt_langs, fan_out, seed)
    thresholds = [MAX_SAMPLE_KEY] * len(tgt_langs)
    if limit:
        thresholds = find_key_thresholds(lambda: np.array_split(keys, batch_count), len(tgt_langs), limit)
    return {(ids[row], tgt_langs[column]) for row, column in np.argwhere(keys <= np.array(thresholds, "u8")).tolist()}


@pytest.mark.parametrize(("fan_out", "seed"), [(1, 0), (2, 1), (5, 2), (6, 3), (9, 4), (None, 5)])
def test_fan_out_assigns_each_sentence_exactly_and_balances_the_languages(fan_out, seed):
    pairs, expected_count = sample_pairs(make_ids(6000), LANGUAGES, fan_out, None, seed), min(fan_out or 6, 6)
    assert Counter(Counter(sentence_id for sentence_id, _ in pairs).values()) == {expected_count: 6000}
    standard_deviation = (6000 * expected_count / 6 * (1 - expected_count / 6)) ** 0.5
    language_counts = Counter(lang for _, lang in pairs)
    assert all(abs(language_counts[lang] - 1000 * expected_count) <= 4 * standard_deviation for lang in LANGUAGES)


@given(st.integers(1, 60), st.integers(1, 6), st.integers(1, 40), st.integers(0, 40), st.integers(0, 2**40))
def test_a_limit_is_exact_and_samples_are_nested(sentence_count, fan_out, limit, increment, seed):
    ids = make_ids(sentence_count)
    smaller, larger, assigned = (
        sample_pairs(ids, LANGUAGES, fan_out, size, seed) for size in (limit, limit + increment, None)
    )
    assert smaller <= larger <= assigned <= sample_pairs(ids, LANGUAGES, fan_out + 1, None, seed)
    assigned_counts = Counter(lang for _, lang in assigned)
    assert Counter(lang for _, lang in smaller) == {lang: min(count, limit) for lang, count in assigned_counts.items()}


@pytest.mark.parametrize("limit", [1, 777, 50_000, 100_000])
def test_key_thresholds_equal_those_of_a_full_sort(limit):
    keys = compute_sample_keys(make_ids(100_000), LANGUAGES[:3], 2, 0)
    expected = np.minimum(np.sort(keys, axis=0)[limit - 1], MAX_SAMPLE_KEY).tolist()
    assert find_key_thresholds(lambda: np.array_split(keys, 9), 3, limit) == expected


@given(st.sampled_from([None, 1, 3]), st.sampled_from([None, 20]), st.integers(0, 99), st.integers(0, 99))
def test_removing_a_sentence_adds_at_most_one_pair_for_each_removed_pair(fan_out, limit, removed_index, seed):
    ids = make_ids(100)
    remaining_ids = ids.filter(ids != ids[removed_index]).reverse()
    before, after = (sample_pairs(values, LANGUAGES, fan_out, limit, seed) for values in (ids, remaining_ids))
    assert all(sentence_id == ids[removed_index] for sentence_id, _ in before - after)
    assert len(after - before) <= (len(before - after) if limit else 0)


@given(st.sampled_from([(None, None), (None, 20), (1, None), (3, None)]), st.integers(0, 5), st.integers(0, 99))
def test_a_new_language_adds_only_its_own_pairs(settings, index, seed):
    ids, previous_langs = make_ids(100), LANGUAGES[:index] + LANGUAGES[index + 1 :]
    before, after = (sample_pairs(ids, langs, *settings, seed) for langs in (previous_langs, LANGUAGES))
    assert {lang for _, lang in after - before} == {LANGUAGES[index]}


@pytest.mark.parametrize("settings", [{"limit": 4}, {"fan_out": 1}, {"fan_out": 2, "limit": 4}])
def test_a_new_test_set_replaces_only_the_pairs_of_the_removed_sentence(plan_stage, texts, tmp_path, settings):
    settings = settings | {"teacher_class": "MultiTargetTeacher", "languages": ["sw", "ha", "yo"]}
    before = list_pairs(stage := plan_stage(**settings))
    removed = max((text for text, lang in before if lang != "eng"), key=lambda text: (len(text), text))
    (file := tmp_path / "test.tsv").write_text(f"eng\tswh\n{removed}\tHii ni sentensi ya jaribio tu.\n", "utf-8")
    test_set = Source(name="test", role="benchmark", src="eng", tgt="swh", files=[str(file)])
    decontaminated = plan_curation(texts.store, [*DOCUMENTS, test_set], Curation(lid="none", near=None))
    after = list_pairs(stage := replace(plan_stage(**settings), texts=decontaminated))  # in other shards, too
    assert {text for text, _ in before - after} == {removed}
    assert list_requests(stage) == sorted(after - before)
    assert len(after - before) <= (len(before - after) if "limit" in settings else 0)


def write_released_synthesis(stage, name, rows):
    """Write `rows` as a format 1 artifact with the parameters of `stage`."""
    output = PartitionOutput(stage.store / f"synthesize/{name}-0123456789ab", "00000")
    for index, source_rows in enumerate(rows.partition_by("source")):
        output.write_table("rows", source_rows.filter(pl.col("reason").is_null()).drop("reason"), index)
        output.write_table("rejected", source_rows.drop_nulls("reason"), index)
    manifest = {"stage": "synthesize", "parameters": stage.get_parameters(), "facts": [{"number": 0}], "inputs": []}
    write_record(output.directory / "manifest.json", manifest | {"files": output.files, "stamps": output.stamps})


@pytest.mark.parametrize("settings", [{"limit": 4}, {"fan_out": 1}, {"fan_out": 2, "limit": 4}])
def test_the_selection_of_a_released_artifact_is_kept(plan_stage, caplog, settings):
    settings = settings | {"teacher_class": "MultiTargetTeacher", "languages": ["sw", "ha", "yo"], "shard_rows": 3}
    rows, other_rows = (read_all_rows(build_stage(plan_stage(**settings, seed=seed))) for seed in (1, 2))
    hash_pairs, released_pairs = list_pairs(stage := plan_stage(**settings)), set(rows["src", "tgt_lang"].rows())
    assert hash_pairs != released_pairs
    for name in ("synthesize", "translations"):
        shutil.rmtree(stage.store / name)
    write_released_synthesis(stage, "same", rows)
    write_released_synthesis(replace(stage, limit=5), "other-limit", other_rows)
    write_released_synthesis(replace(stage, seed=2), "other-seed", other_rows)

    stage = plan_stage(**settings)
    assert list_pairs(stage) == released_pairs and list_requests(stage) == []
    assert stage.artifact.get_metadata()[0]["released_selection"] == "same-0123456789ab"
    assert "same-0123456789ab" in caplog.text
    shutil.rmtree(stage.store / "synthesize/other-limit-0123456789ab")
    assert released_pairs <= list_pairs(plan_stage(**settings | {"limit": 50}))
    assert "released_selection" not in build_stage(plan_stage(**settings, seed=3)).get_metadata()[0]


def convert_to_released(stage, plan_stage, **settings):
    """Replace the store's synthesis by a format 1 artifact of `stage` with another seed's sample. Return its pairs."""
    rows = read_all_rows(build_stage(plan_stage(**settings, seed=1)))
    shutil.rmtree(stage.store / "synthesize")
    write_released_synthesis(stage, "old", rows)
    return set(rows["src", "tgt_lang"].rows())


@pytest.mark.parametrize("fan_out", [1, 2])
def test_a_language_added_to_a_released_selection_gets_its_sentences(plan_stage, fan_out):
    old_settings, new_settings = ({"fan_out": fan_out, "languages": ["sw", "ha", *added]} for added in ([], ["yo"]))
    expected = list_pairs(plan_stage(**new_settings))
    released_pairs = convert_to_released(plan_stage(**old_settings), plan_stage, **old_settings)
    pairs = list_pairs(plan_stage(**new_settings))
    assert pairs - released_pairs == {pair for pair in expected if pair[1] == "yor"} != set()
    assert len(pairs) == len(expected)


@pytest.mark.parametrize("settings", [{"limit": 6}, {"fan_out": 1, "limit": 4}])
def test_a_source_added_to_a_released_selection_is_sampled(plan_stage, texts, tmp_path, settings):
    settings = settings | {"languages": ["sw", "ha"]}
    sentences = [f"The library opens room number {number} to all students." for number in range(30)]
    (file := tmp_path / "added.txt").write_text("\n".join(sentences))
    sources = [*DOCUMENTS, Source(name="added", role="pool", src="eng", files=[str(file)])]
    curate = plan_curation(texts.store, sources, Curation(lid="none", near=None))
    old_stage = plan_stage(**settings)
    config = SynthesisConfig(teacher={"use": f"{texts.store}/teacher.py:Teacher", "failure_mode": None}, **settings)
    expected = list_pairs(plan_synthesis(old_stage.store, "new", curate, sources, config))
    released_pairs = convert_to_released(old_stage, plan_stage, **settings)
    pairs = list_pairs(plan_synthesis(old_stage.store, "new", curate, sources, config))
    assert pairs - released_pairs == {pair for pair in expected if pair[0] in sentences} != set()
    assert Counter(lang for _, lang in pairs) == Counter(lang for _, lang in expected)


def test_each_column_can_have_its_own_limit():
    keys = compute_sample_keys(make_ids(50), LANGUAGES[:4], None, 0)
    thresholds = find_key_thresholds(lambda: [keys], 4, np.array([0, 1, 50, 51]))
    assert (keys <= np.array(thresholds, np.uint64)).sum(axis=0).tolist() == [0, 1, 50, 50]


def test_every_sentence_is_kept_or_rejected_with_its_document_line(plan_stage, texts):
    stage = plan_stage(languages=["sw", "ha"], max_characters=50, shard_rows=4)
    rows, sentences = read_all_rows(artifact := build_stage(stage)), texts.artifact.read_table("kept")
    for source, origin in zip(stage.sources, stage.origins, strict=True):
        source_rows, lines = (
            rows.filter(source=source.name),
            Path(source.files[0]).read_text(encoding="utf-8").split("\n"),
        )
        assert source_rows["src"].to_list() == sentences.filter(source=origin)["src"].to_list()
        assert source_rows["row"].to_list() == list(range(1, len(source_rows) + 1))
        assert all(text in lines[line - 1] for text, line in source_rows.select("src", "line").rows())
    assert [(source.src, source.tgt) for source in stage.sources] == [("eng", "hau"), ("eng", "swh"), ("swh", "eng")]
    reasons = Counter(rows["reason"].fill_null("kept"))
    assert reasons == dict(artifact.get_counts().group_by("outcome").agg(pl.sum("rows")).rows())
    assert (reasons["copy"], reasons["loop"], reasons["cut_off"]) == (2, 2, 2) and reasons["too_long"]
    assert max(len(text) for call in stage.teacher.instance.calls for text in call) <= 50
    assert artifact.manifest["licences"] == ["CC-BY-NC-4.0", "ODC-By-1.0"] and stage.get_resource_class() == "gpu"


def test_curation_accepts_output_with_empty_partitions(plan_stage, texts):
    stage = plan_stage(languages=["sw", "zu"], shard_rows=3)
    clean = replace(texts.dedup.clean, name="synthetic", read=stage, audit=None)
    artifact = build_stage(replace(texts, name="synthetic", dedup=replace(texts.dedup, name="synthetic", clean=clean)))
    assert len(stage.shards) < stage.count_partitions()
    assert (
        artifact.read_table("kept")["place"].n_unique()
        == len(stage.artifact.read_table("rows"))
        == sum(shard.row_count for shard in stage.shards)
    )
    assert "CC-BY-NC-4.0" in artifact.manifest["licences"]


def test_rows_do_not_depend_on_partitions_or_tasks(plan_stage):
    settings = {"languages": ["sw", "ha", "yo"], "fan_out": 2, "limit": 7}
    rows, partitioned = read_all_rows(build_stage(plan_stage(**settings))), plan_stage(**settings, shard_rows=1)
    for task in (2, 0, 1):
        run_stage_task(partitioned, task, 3)
    assert (
        read_all_rows(finalize_stage(partitioned)).equals(rows) and rows["source"].unique_counts().to_list() == [7] * 4
    )
    assert not read_all_rows(build_stage(plan_stage(**settings, seed=1))).equals(rows)


@pytest.mark.parametrize("settings", [{}, {"fan_out": 2}, {"fan_out": 2, "limit": 7}, {"max_characters": 50}])
def test_all_languages_of_a_sentence_share_one_call(plan_stage, settings):
    settings = settings | {"languages": ["sw", "ha", "yo"], "shard_rows": 12}
    single, multiple = plan_stage(**settings), plan_stage(**settings, teacher_class="MultiTargetTeacher")
    expected = read_all_rows(build_stage(single))
    assert read_all_rows(build_stage(multiple)).equals(expected)
    calls = [(text, tgt_langs) for texts, _, tgt_langs in multiple.teacher.instance.calls for text in texts]
    requests = expected.filter(pl.col("reason").ne_missing("too_long")).group_by("src").agg("tgt_lang")
    assert sorted(calls) == sorted(requests.rows())
    assert max(metadata["translated"] for metadata in multiple.artifact.get_metadata()) <= 12 + 3


def test_a_teacher_without_translate_many_gets_one_call_for_each_language(plan_stage):
    build_stage(stage := plan_stage(sources=DOCUMENTS[:1], languages=["sw", "ha", "yo"], fan_out=2))
    assert len(stage.teacher.instance.calls) == 3 * stage.count_partitions()


def test_files_and_shards_do_not_multiply_with_the_languages(plan_stage):
    artifact = build_stage(
        stage := plan_stage(sources=DOCUMENTS[:1], languages=["sw", "ha", "yo", "ig"], shard_rows=16)
    )
    assert (
        len(artifact.list_files("rows")) == stage.count_partitions()
        and len(stage.shards) <= stage.count_partitions() + 4
    )
    rows = pl.concat(shard.read_rows() for shard in stage.shards)
    assert rows.equals(artifact.read_table("rows").sort("source", "row"))
    assert all(shard.row_count == shard.read_rows().height <= 16 for shard in stage.shards)


def test_an_interrupted_stage_resumes(plan_stage):
    expected, interrupted, resumed = (
        build_stage(plan_stage("uninterrupted", shard_rows=3)),
        plan_stage(shard_rows=3),
        plan_stage(shard_rows=3),
    )
    shutil.rmtree(interrupted.store / "translations")
    interrupted.teacher.instance.interrupt_after = 4
    with pytest.raises(KeyboardInterrupt):
        build_stage(interrupted)
    (interrupted.artifact.path / "rows/00001-00000.parquet").write_bytes(b"PAR1")
    assert read_all_rows(build_stage(resumed)).equals(read_all_rows(expected))
    assert (
        len(resumed.teacher.instance.calls) == resumed.count_partitions() - 4
    )  # the corrupt partition comes from the cache


def list_requests(stage):
    """Build `stage`, and return the sorted (text, target language) pairs that its multi-target teacher got."""
    build_stage(stage)
    calls = stage.teacher.instance.calls
    assert len(texts := [text for texts, _, _ in calls for text in texts]) == len(set(texts))  # one call for each
    return sorted((text, lang) for texts, _, tgt_langs in calls for text in texts for lang in tgt_langs)


def test_only_new_requests_reach_the_teacher(plan_stage):
    settings, translated = {"teacher_class": "MultiTargetTeacher", "languages": ["sw"], "limit": 3}, set()
    changes = [{"limit": 9}, {"languages": ["sw", "ha", "yo"]}, {"limit": None}]
    for change in [{}, *changes, {"shard_rows": 5, "name": "other", "licence": "MIT"}]:
        requests = list_requests(stage := plan_stage(**(settings := settings | change)))
        expected = set((rows := read_all_rows(stage.artifact)).select("src", "tgt_lang").rows())
        assert translated <= expected and requests == sorted(expected - translated)
        assert stage.artifact.manifest["cost"]["cached_rows"] == len(translated)
        translated = expected
    shutil.rmtree(stage.store / "translations")
    assert read_all_rows(build_stage(plan_stage(**settings | {"name": "uncached"}))).equals(rows)
    assert list_requests(plan_stage(**settings, failure_mode="other signature")) == sorted(expected)


def test_a_cached_stage_is_excluded_from_cost_measurements(plan_stage):
    first, second = plan_stage("first"), plan_stage("second", shard_rows=5)
    assert build_stage(second).read_table("rows").height == build_stage(first).read_table("rows").height
    assert [node.manifest["name"] for node in _load_measurements(first.store) if node.kind == "synthesize"] == [
        "second"
    ]


def test_a_renamed_language_is_translated_again(plan_stage):
    try:
        for name, expected in [("Alpha", {"qaa", "swh", "eng"}), ("Beta", {"qaa"})]:
            declare_languages(Language("qaa", name, "Latn"))
            stage = plan_stage(teacher_class="MultiTargetTeacher", languages=["qaa", "sw"])
            assert {lang for _, lang in list_requests(stage)} == expected
    finally:
        declare_languages()


def test_the_fingerprint_covers_the_settings_and_no_other_translator(plan_stage):
    changes = [
        {},
        {"languages": ["ha"]},
        {"fan_out": 1},
        {"limit": 3},
        {"seed": 1},
        {"failure_mode": "copy"},
        {"licence": "MIT"},
    ]
    assert len({plan_stage(**change).fingerprint for change in changes}) == len(changes)
    assert plan_stage(languages=["Swahili", "en", "sw"]).fingerprint == plan_stage().fingerprint
    assert {file.stem for file in plan_stage().code_files if file.parent.name == "translate"} == {"faults"}


def test_the_default_teacher_matches_the_paper(texts, monkeypatch):
    monkeypatch.setenv("AFRISLM_PLAN_DEVICE", "cuda")
    monkeypatch.setattr("afrislm.translate.seq2seq.resolve_revision", str)
    stage = plan_synthesis(texts.store, "paper", texts, DOCUMENTS, SynthesisConfig(languages="africa-iid"))
    paper = {"weights": "facebook/nllb-200-3.3B", "beam": 3, "precision": "int8_float16"}
    assert paper.items() <= stage.teacher.signature().items() and len(stage.sources) == 19 + 1
    assert "CC-BY-NC-4.0" in stage.get_licences()


def test_a_group_name_expands_to_its_languages():
    assert set(SynthesisConfig(languages="africa-iid").languages) == {
        entry.code for entry in list_languages("africa-iid")
    }
    with pytest.raises(UserError, match=r"at languages.*Swahili"):
        validate_config(SynthesisConfig, {"languages": ["Swahilli"]}, "synthesize")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"languages": ["pcm"]}, "does not translate English into Nigerian Pidgin"),
        ({"sources": []}, "needs monolingual documents"),
        ({"sources": [DOCUMENTS[0].model_copy(update={"role": "human"})]}, "needs monolingual documents"),
        ({"sources": DOCUMENTS[:1]}, "Set `synthesize.languages`"),
        ({"sources": DOCUMENTS[1:], "languages": ["ha"]}, "no English documents"),
        (
            {"sources": [*DOCUMENTS, DOCUMENTS[1].model_copy(update={"name": "other", "src": "hau"})]},
            "no sentence of other",
        ),
        ({"failure_mode": "short"}, "one afrislm.protocols.Translation for each"),
        ({"failure_mode": "missing_key", "teacher_class": "MultiTargetTeacher"}, "must return a dict with the keys"),
        ({"failure_mode": "copy"}, "Every translation of the teacher"),
    ],
)
def test_invalid_settings_raise_user_errors(plan_stage, settings, message):
    with pytest.raises(UserError, match=message):
        build_stage(plan_stage(**settings))
