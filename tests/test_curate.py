"""End-to-end tests of the curation stages, `curate_pairs`, `afrislm curate` and `afrislm why`."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from recipes import NO_MODELS, make_plugin_spec

from afrislm.assets import SAMPLE
from afrislm.corpus.ingest import Read
from afrislm.corpus.read import Layout
from afrislm.corpus.sources import Source
from afrislm.curate import dedup_stages
from afrislm.curate.api import Curation, curate, curate_pairs, plan_curation
from afrislm.errors import UserError
from afrislm.quality.api import read_frame
from afrislm.runs.plan import plan
from afrislm.runs.record import record_run
from afrislm.runs.why import why
from afrislm.store.stage import build_stage

HUMAN_PATH, TEST_PATH = SAMPLE / "human.tsv", SAMPLE / "test.tsv"
HUMAN_TEXTS = pl.read_csv(HUMAN_PATH, separator="\t", quote_char=None)


def write_moses(directory, name, pairs):
    files = [directory / f"{name}.{side}" for side in "ab"]
    for file, lines in zip(files, zip(*pairs, strict=True), strict=True):
        file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return list(map(str, files))


def generate_noisy_pairs(seed, count):
    rng, human_pairs, pairs = random.Random(seed), HUMAN_TEXTS.select("eng", "swh").rows(), []
    while len(pairs) < count:
        src, tgt = (" ".join(side) for side in zip(*rng.sample(human_pairs, 2), strict=True))
        if pairs and rng.random() < 0.3:
            src, tgt = rng.choice(pairs)
            src = rng.choice([src, f"{src}!", ""]) if src else src
        pairs.append((src, tgt))
    return pairs


def reject_by_brute_force(pairs):
    first_rows, kept, rejections = {}, [], []
    for row, (src, tgt) in enumerate(pairs, 1):
        text = f"{src} ||| {tgt}"
        shingles = {text[start : start + 4] for start in range(len(text) - 3)}
        if not src:
            rejections.append((row, "empty"))
        elif first_rows.setdefault((src, tgt), row) != row:
            rejections.append((row, "duplicate"))
        elif any(len(shingles & other) / len(shingles | other) >= 0.8 for other in kept):
            rejections.append((row, "near_duplicate"))
        else:
            kept.append(shingles)
    return rejections


@pytest.mark.parametrize("seed", range(3))
def test_stages_equal_brute_force_for_any_partitioning(tmp_path, monkeypatch, seed):
    pairs = generate_noisy_pairs(seed, 400)
    sources = [Source(name="web", role="pool", files=write_moses(tmp_path, "web", pairs), src="en", tgt="sw")]
    settings = Curation(lid="none", filters=())
    unpartitioned = build_stage(plan_curation(tmp_path / "a", sources, settings))
    assert unpartitioned.read_table("rejected").select("row", "reason").rows() == reject_by_brute_force(pairs)

    monkeypatch.setitem(Read.__init__.__kwdefaults__, "shard_rows", 37)
    monkeypatch.setattr(dedup_stages, "PARTITION_ROWS", 50)
    monkeypatch.setattr(dedup_stages, "get_partition_count", lambda *_: 5)
    partitioned = build_stage(plan_curation(tmp_path / "b", sources, settings), thread_count=2)
    assert len(partitioned.list_files("kept")) == 11
    for table in ("kept", "rejected"):
        assert_frame_equal(partitioned.read_table(table).sort("row"), unpartitioned.read_table(table).sort("row"))


@pytest.mark.parametrize(("exact", "cross_language_count"), [("pair", 0), ("global", 1)])
def test_duplicates_are_detected_across_sources_directions_and_languages(tmp_path, exact, cross_language_count):
    (first_pair, second_pair, third_pair) = HUMAN_TEXTS.select("eng", "swh").rows()[:3]
    reversed_pairs = [first_pair[::-1], (second_pair[1], second_pair[0] + "!"), third_pair[::-1]]
    sources = [
        Source(
            name="first", role="pool", files=write_moses(tmp_path, "1", [first_pair, second_pair]), src="en", tgt="sw"
        ),
        Source(name="backwards", role="pool", files=write_moses(tmp_path, "2", reversed_pairs), src="sw", tgt="en"),
        Source(name="mislabelled", role="pool", files=write_moses(tmp_path, "3", [first_pair]), src="en", tgt="zu"),
    ]
    artifact = build_stage(plan_curation(tmp_path, sources, Curation(lid="none", exact=exact)))
    rejections = (
        artifact.read_table("rejected")
        .select("source", "row", "reason", "duplicate_of_source", "duplicate_of_row")
        .rows()
    )
    expected = [("backwards", 1, "duplicate", "first", 1), ("backwards", 2, "near_duplicate", "first", 2)]
    assert rejections == expected + [("mislabelled", 1, "duplicate", "first", 1)] * cross_language_count
    assert artifact.read_table("kept").filter("both_ways").select("source", "row").rows() == [("first", 1)]


def test_cap_is_an_exact_seeded_sample_across_sources(tmp_path):
    sources = [
        Source(
            name=name,
            role="pool",
            files=write_moses(tmp_path, name, generate_noisy_pairs(size, size)),
            src=src,
            tgt=tgt,
        )
        for name, size, src, tgt in [("a", 300, "en", "sw"), ("b", 100, "sw", "en"), ("c", 50, "en", "zu")]
    ]

    def list_capped_rows(seed):
        rejected = build_stage(plan_curation(tmp_path, sources, Curation(lid="none", cap=100, seed=seed))).read_table(
            "rejected"
        )
        return rejected.filter(reason="cap").select("source", "row")

    assert dict(list_capped_rows(0)["source"].value_counts().rows()) == {"a": 225, "b": 75}
    assert not list_capped_rows(0).equals(list_capped_rows(1))


def test_cap_can_reject_a_whole_shard(tmp_path):
    sources = [
        Source(
            name=str(index),
            role="pool",
            files=write_moses(tmp_path, index, generate_noisy_pairs(index, 3)),
            src="en",
            tgt="sw",
        )
        for index in range(4)
    ]
    counts = build_stage(plan_curation(tmp_path, sources, Curation(lid="none", cap=1))).get_counts()
    assert counts.filter(outcome="cap")["rows"].item() == 11


def test_command_writes_every_row_to_kept_or_rejected(tmp_path, cli):
    pool = [SAMPLE / "pool.eng-swh.eng", SAMPLE / "pool.eng-swh.swh"]
    human = write_moses(tmp_path, "human", HUMAN_TEXTS.select("eng", "swh").rows())
    stdout = cli(
        "curate",
        *pool,
        "--src",
        "en",
        "--tgt",
        "Swahili",
        "--human",
        *human,
        "--test-set",
        TEST_PATH,
        "--out",
        tmp_path / "out",
    )
    kept, rejected = (pl.read_parquet(tmp_path / "out" / f"{name}.parquet") for name in ("kept", "rejected"))
    assert sorted([*kept["row"], *rejected["row"]]) == list(range(1, pool[0].read_bytes().count(b"\n") + 1))
    assert kept["row"].is_sorted() and kept.columns[:3] == ["row", "src", "tgt"]
    assert {"duplicate", "near_duplicate", "empty", "copy", "test_set", "wrong_language"} <= set(rejected["reason"])
    duplicates = rejected.filter(pl.col("reason").str.ends_with("duplicate"))
    assert (duplicates["duplicate_of"] < duplicates["row"]).all() and not duplicates["duplicate_of"].has_nulls()
    assert "wrong_language" in stdout
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["kept.parquet", "rejected.parquet"]


def test_test_set_flags_accumulate_and_human_layout_applies_to_human_files(tmp_path, cli):
    pairs = HUMAN_TEXTS.select("eng", "swh").rows()[:3]
    (tmp_path / "tests/.git").mkdir(parents=True)
    (tmp_path / "tests/.git/index").write_bytes(b"\xff")
    for file, (text, _) in zip(("tests/a.txt", "b.txt"), pairs, strict=False):
        (tmp_path / file).write_text(text)
    HUMAN_TEXTS.select(one="swh", other="eng", third="hau").write_csv(human := tmp_path / "human.csv")
    command = [
        "curate",
        *write_moses(tmp_path, "web", pairs),
        "--src",
        "en",
        "--tgt",
        "sw",
        "--out",
        tmp_path,
        "--human",
        human,
    ]
    command += ["--test-set", tmp_path / "tests", "--set", f"test_sets={tmp_path}/b.txt"]
    with pytest.raises(SystemExit, match="--human-layout"):
        cli(*command)
    cli(*command, "--human-layout", "columns=other,one")
    assert pl.read_parquet(tmp_path / "kept.parquet")["row"].to_list() == [3]


def test_documents_are_split_into_sentences(tmp_path):
    (file := tmp_path / "news.jsonl").write_text(
        '{"text": "ሰላም ነው፡፡ ደህና ነኝ፡፡\\nሰላም ነው፡፡"}\n{"text": "=== 12 ==="}\n{"text": "ገበያው ዛሬ ጠዋት ተከፈተ።"}\n',
        encoding="utf-8",
    )
    (test_path := tmp_path / "test.txt").write_text("ገበያው ዛሬ ጠዋት ተከፈተ።\n", encoding="utf-8")
    result = curate([file], "am", None, tmp_path, test_sets=[test_path], lid="none")
    assert pl.read_parquet(result.kept).select("row", "src").rows() == [(1, "ሰላም ነው፡፡"), (1, "ደህና ነኝ፡፡")]
    assert pl.read_parquet(result.rejected)["reason"].to_list() == ["duplicate", "non_text", "test_set"]


def test_monolingual_text_is_identified_and_audited_from_human_text(tmp_path):
    pool = pl.read_csv(TEST_PATH, separator="\t", quote_char=None).filter(
        pl.col("swh", "hau").str.count_matches(" ").ge(4).pipe(pl.all_horizontal)
    )
    (file := tmp_path / "lines.txt").write_text("\n".join([*pool["swh"], *pool["hau"]]), encoding="utf-8")
    result = curate(file, "sw", None, tmp_path, human=HUMAN_PATH)
    rejected = pl.read_parquet(result.rejected)
    assert set(rejected["reason"]) == {"wrong_language"} and set(rejected["src"]) <= set(pool["hau"])
    assert result.audit.filter(filter="wrong_language")["rows"].item() == 160


def test_undeclared_script_warns_and_declared_script_is_accepted(tmp_path):
    files = write_moses(tmp_path, "latin", HUMAN_TEXTS.select("eng", "swh").rows())
    with pytest.warns(UserWarning, match="Most rows were rejected as wrong_script"):
        curate(files, "en", "ber", tmp_path, lid="none")
    assert curate(files, "en", "ber-Latn", tmp_path, lid="none", force=True).counts.rows() == [("kept", 160)]


def test_fully_rejected_corpus_writes_an_empty_kept_file(tmp_path):
    result = curate(
        write_moses(tmp_path, "bad", [("", "x"), ("same", "same")]),
        "en",
        "sw",
        tmp_path,
        test_sets=[TEST_PATH],
        lid="none",
    )
    assert (pl.read_parquet(result.kept).height, pl.read_parquet(result.rejected).height) == (0, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lid": "learned"}, "needs human translations"),
        ({"lid": make_plugin_spec("OnlyEnglish")}, r"does not support Hausa"),
        ({"lid": "glotid"}, "Did you mean 'glotlid'"),
        ({"lid": "none", "test_sets": ["missing.txt"]}, "missing.txt"),
        ({"lid": "none", "neer": None}, "Did you mean 'near'"),
        ({"lid": "none", "layout": Layout(columns=("eng", "nope"))}, "nope"),
    ],
)
def test_invalid_options_preserve_existing_output(tmp_path, options, message):
    (existing_output := tmp_path / "kept.parquet").write_text("earlier")
    with pytest.raises(UserError, match=message):
        curate([SAMPLE / "pool.eng-hau.tsv"], "en", "ha", tmp_path, force=True, **options)
    assert list(tmp_path.iterdir()) == [existing_output] and existing_output.read_text() == "earlier"


def test_failed_audit_raises_user_error(tmp_path):
    latin_files = write_moses(tmp_path, "human", HUMAN_TEXTS.select("eng", "swh").rows())
    with pytest.raises(UserError, match="wrong_script would reject 160 of 160"):
        curate([SAMPLE / "pool.eng-amh.jsonl"], "en", "am", tmp_path, human=latin_files, lid="none")


def test_output_path_equal_to_an_input_raises(tmp_path):
    result = curate([SAMPLE / "pool.eng-hau.tsv"], "en", "ha", tmp_path, lid="none")
    with pytest.raises(UserError, match="replace an input"):
        curate([result.kept], "en", "ha", tmp_path, lid="none")


def test_curate_pairs_equals_the_command(tmp_path, cli):
    pool = [SAMPLE / "pool.eng-swh.eng", SAMPLE / "pool.eng-swh.swh"]
    flags = ["--src", "en", "--tgt", "sw", "--human", HUMAN_PATH, "--test-set", TEST_PATH, "--set", "cap=200"]
    cli("curate", *pool, *flags, "--out", tmp_path)
    pairs, human, test_set = (read_frame(files, "en", "sw") for files in (pool, HUMAN_PATH, TEST_PATH))
    result = curate_pairs(pairs, src="en", tgt="sw", human=human, test_sets=[test_set], cap=200)
    assert {"cap", "duplicate", "near_duplicate", "test_set", "wrong_language"} <= set(result.rejected["reason"])
    for name, rows in {"kept": result.kept, "rejected": result.rejected}.items():
        expected = pl.read_parquet(tmp_path / f"{name}.parquet").drop("line")
        assert_frame_equal(rows.drop("src_lang", "tgt_lang"), expected)
        assert set(rows.select("src_lang", "tgt_lang").rows()) == {("eng", "swh")}


PAIRS = HUMAN_TEXTS.select(src="eng", tgt="swh")
FAST_SETTINGS = {"lid": "none", "near": None}


def to_dataset(frame):
    from datasets import Dataset

    return Dataset.from_dict(frame.to_dict(as_series=False))


@pytest.mark.parametrize(
    "convert",
    [pl.DataFrame.lazy, pl.DataFrame.to_pandas, pl.DataFrame.to_arrow, pl.DataFrame.to_dicts, to_dataset],
)
def test_curate_pairs_accepts_each_table_type(convert):
    pairs = pl.concat([PAIRS[:3], PAIRS[:1], pl.DataFrame({"src": "Hello", "tgt": None})], how="vertical_relaxed")
    result = curate_pairs(
        convert(pairs), "en", "sw", human=convert(PAIRS), test_sets=convert(PAIRS[1]), **FAST_SETTINGS
    )
    assert result.rejected.select("row", "reason").rows() == [(2, "test_set"), (4, "duplicate"), (5, "empty")]
    assert set(result.audit["rows"]) == {len(PAIRS)}


def test_curate_pairs_accepts_sentence_lists_and_paths(tmp_path):
    first_files, second_files = (write_moses(tmp_path, index, PAIRS[index].rows()) for index in (0, 1))
    test_sets = [first_files[0], second_files, [PAIRS["tgt"][2]], pd.Series([PAIRS["src"][3]])]
    human_files = write_moses(tmp_path, "human", PAIRS.rows())
    for human in (HUMAN_PATH, human_files, [PAIRS["src"].to_list(), PAIRS["tgt"]]):
        result = curate_pairs(PAIRS[:5], "en", "sw", human=human, test_sets=test_sets, **FAST_SETTINGS)
        assert result.kept["row"].to_list() == [5] and set(result.audit["rows"]) == {len(PAIRS)}


def test_curate_pairs_orients_labelled_rows_and_keeps_other_columns():
    english, swahili = PAIRS[:2].to_dict(as_series=False).values()
    pairs = {"src": [english[0], swahili[1], ""], "tgt": [swahili[0], english[1], "a"], "id": [7, 8, 9]}
    pairs |= {"src_lang": ["en", "Swahili", "en"], "tgt_lang": ["sw", "eng", "sw"], "line": [*"abc"]}
    human = pl.concat(read_frame(HUMAN_PATH, "en", tgt) for tgt in ("ha", "sw"))
    result = curate_pairs(pairs, "sw", "en", human=human, **FAST_SETTINGS)
    expected = [("swh", swahili[0], english[0], 7, "a"), ("swh", swahili[1], english[1], 8, "b")]
    assert result.kept.select("src_lang", "src", "tgt", "id_input", "line").rows() == expected
    assert result.rejected["id_input"].to_list() == [9] and set(result.audit["rows"]) == {len(PAIRS)}
    assert curate_pairs(result.kept, "sw", "en", **FAST_SETTINGS).kept["id_input"].to_list() == [7, 8]


def test_curate_pairs_splits_a_list_of_documents():
    documents = ["Mvua ilinyesha. Mto ulifurika.", "Mto ulifurika."]
    result = curate_pairs(documents, "sw", None, human=PAIRS["tgt"].to_list(), **FAST_SETTINGS)
    assert result.kept.select("row", "src").rows() == [(1, "Mvua ilinyesha."), (1, "Mto ulifurika.")]
    assert result.rejected.select("row", "reason").rows() == [(2, "duplicate")]
    assert set(result.audit["rows"]) == {len(PAIRS)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pairs": PAIRS.drop("tgt")}, r"`pairs` lacks the columns \['tgt'\]"),
        ({"pairs": PAIRS[:0]}, "`pairs` has no rows"),
        ({"pairs": PAIRS.with_columns(pl.concat_list("src"))}, "`src` of `pairs` must contain strings"),
        ({"pairs": PAIRS.with_columns(tgt_lang=pl.lit("ha"))}, "`pairs` has rows in .*hau"),
        ({"human": PAIRS.with_columns(tgt_lang=pl.lit("ha"))}, "`human` has no rows in eng and swh"),
        ({"human": [["a", "b"], ["c"]]}, "`human`"),
        ({"human": "missing.tsv"}, "missing.tsv"),
        ({"test_sets": ["missing.txt"]}, "missing.txt"),
        ({"test_sets": ["The river rose."]}, r"test_sets=\[sentences\]"),
        ({"test_sets": [[]]}, "test_sets"),
        ({"out": "curated"}, "Unknown key 'out'"),
    ],
)
def test_curate_pairs_raises_user_error_on_invalid_arguments(arguments, message):
    with pytest.raises(UserError, match=message):
        curate_pairs(**{"pairs": PAIRS, "src": "en", "tgt": "sw"} | FAST_SETTINGS | arguments)


def test_results_have_short_text_and_html_representations(tmp_path):
    pairs = pl.concat([PAIRS[:3], PAIRS[:1]])
    from_frame = curate_pairs(pairs, "en", "sw", **FAST_SETTINGS)
    from_files = curate(write_moses(tmp_path, "web", pairs.rows()), "en", "sw", tmp_path / "<out>", **FAST_SETTINGS)
    assert " ".join(repr(from_frame).split()) == "Kept 3 of 4 rows kept 3 75.0% duplicate 1 25.0%"
    assert "<td>duplicate</td><td>1</td><td>25.0%</td>" in from_frame._repr_html_()
    assert str(from_files.kept) in repr(from_files) and "&lt;out&gt;" in from_files._repr_html_()


@pytest.mark.integration
def test_why_traces_a_row_from_its_source_line_to_its_mixes(tmp_path, cli):
    for threshold in (-9, -0.5):
        run_plan = plan("demo", [*NO_MODELS, f"select.threshold={threshold}"], tmp_path)
        run = record_run(run_plan)
        build_stage(run_plan.get_stage("mix"))
    row = run.sql("FROM mix WHERE source = 'web/hau' AND src_lang = 'hau' ORDER BY id").row(0, named=True)
    (trace,) = why(row["id"][:12], store=tmp_path)
    assert trace.raw == tuple((SAMPLE / "pool.eng-hau.tsv").read_text().split("\n")[trace.row["line"] - 1].split("\t"))
    assert trace.scores.filter(src_lang="hau")["z"].item() == row["score"]
    assert sorted("this run" in mix for mix in trace.mixes) == [False, True]
    assert f"pool.eng-hau.tsv, line {row['line']}" in cli("why", row["src"].upper(), "--store", tmp_path)

    duplicate = run.sql("FROM rejected WHERE reason = 'near_duplicate' ORDER BY id").row(0, named=True)
    expected = f"near_duplicate of {duplicate['duplicate_of_source']}, row {duplicate['duplicate_of_row']}"
    assert expected in cli("why", duplicate["id"], "--store", tmp_path)
    with pytest.raises(SystemExit, match="No row"):
        cli("why", "'; DROP TABLE pairs; -- %", "--store", tmp_path)


def test_output_is_utf8_in_any_locale(tmp_path):
    record_run(plan("demo", NO_MODELS, tmp_path))
    command = [Path(sys.executable).with_name("afrislm"), "sql", "SELECT chr(4608) AS letter", "--store", tmp_path]
    assert "ሀ" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}).decode()
