"""Catalogue declarations on the authors' own releases, compared with standard-library parsers."""

import ast
import csv
import json

import polars as pl
import pytest

from afrislm.corpus.catalogue import expand_source
from afrislm.corpus.ingest import Read
from afrislm.corpus.sources import Source
from afrislm.store.stage import build_stage


@pytest.fixture
def read_dataset(data, tmp_path):
    def read_rows(use, directory, **keys):
        sources = tuple(
            Source(**values) for values in expand_source({"use": use, "role": "pool", "copy": data / directory} | keys)
        )
        artifact = build_stage(Read(store=tmp_path, name="test", sources=sources))
        return artifact.read_table("chats").sort("source", "row") if sources[0].chat else artifact.read_table("rows")

    return read_rows


def read_lines(path):
    return path.read_bytes().decode().replace("\r\n", "\n").removesuffix("\n").split("\n")


def test_flores_matches_its_text_files(read_dataset, data):
    rows = read_dataset("flores-200", "flores200", role="benchmark")
    assert rows["source"].value_counts()["count"].to_list() == [1012] * 19
    oromo = read_dataset("flores-200", "flores200", role="dev", src="yor", languages="om")
    assert oromo["row"].to_list() == list(range(1, 998))
    for side, code in (("src", "yor_Latn"), ("tgt", "gaz_Latn")):
        assert oromo[side].to_list() == read_lines(data / f"flores200/dev/{code}.dev")
    assert read_dataset("flores-200", "flores200", role="benchmark", evaluate=False).height == 37 * (997 + 1012)


def test_ntrex_matches_its_text_files(read_dataset, data):
    rows = read_dataset("ntrex", "ntrex128", role="benchmark")
    assert rows.height == 16 * 1997
    assert rows.filter(tgt_lang="sna")["tgt"].to_list() == read_lines(data / "ntrex128/newstest2019-ref.sna-Latn.txt")
    assert rows.filter(tgt_lang="plt")["src"].to_list() == read_lines(data / "ntrex128/newstest2019-src.eng.txt")


@pytest.mark.parametrize(
    ("use", "file", "user", "assistant"),
    [
        ("afrisenti", "orm/dev.tsv", "{tweet}", "{label}"),
        ("masakhanews", "xho/dev.tsv", "{text}", "{headline}"),
        ("afrixnli", "wol/dev.csv", "Premise: {premise}\nHypothesis: {hypothesis}", "{label}"),
    ],
)
def test_task_conversations_match_the_csv_module(read_dataset, data, use, file, user, assistant):
    rows = read_dataset(use, use, split="dev", languages=["amh", "hau", "yor", file[:3]])
    assert rows["reason"].is_not_null().mean() < 0.01
    with (data / use / file).open(encoding="utf-8", newline="") as stream:
        records = list(csv.DictReader(stream, delimiter="," if use == "afrixnli" else "\t"))
    conversations = rows.filter(pl.col("source").str.ends_with(file[:3].replace("orm", "gaz")))["messages"].to_list()
    expected = [[user.format(**record), assistant.format(**record)] for record in records]
    assert [[turn["content"] for turn in turns[1:]] for turns in conversations] == expected


def parse_answers(text):
    try:
        return ast.literal_eval(text)
    except SyntaxError:  # such as ['Catherine d'Aragon'], which the authors drop too
        return []


def test_afriqa_gives_six_examples_per_valid_row(read_dataset, data):
    rows = read_dataset("afriqa", "afriqa", split="dev")
    records = map(json.loads, read_lines(data / "afriqa/queries/wol/queries.afriqa.wol.fr.dev.json"))
    sides = [[parse_answers(record[key]) for key in ("answers", "translated_answer")] for record in records]
    valid_count = sum(all(len(side) == 1 and side[0].strip() for side in row_answers) for row_answers in sides)
    wolof = rows.filter(source="afriqa-dev/wol")
    assert valid_count > 100 and wolof["reason"].null_count() == 6 * valid_count
    assert wolof.height == len(sides) + 5 * valid_count
    assert set(wolof["src_lang"].drop_nulls()) == {"wol", "fra"} and rows["source"].n_unique() == 7
