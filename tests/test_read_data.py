"""Every public corpus is read completely: it has its published size, and matches a standard-library parser."""

import csv
import gzip
import json
import re

import polars as pl
import pytest

from afrislm.corpus.read import Layout, read_pairs, read_sentences, read_texts

pytestmark = pytest.mark.integration


def read_pair_frame(files, src, tgt, **layout):
    return pl.concat(read_pairs(files, src, tgt, Layout(**layout)))


def read_text_list(file, lang, **layout):
    return [text for batch in read_texts(file, lang, Layout(**layout)) for text in batch["src"]]


def read_reference_lines(file):
    content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    return content.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n").split("\n")


def read_reference_table(file, **dialect):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        rows = [[cell.replace("\r\n", "\n") for cell in row] for row in csv.reader(stream, **dialect)]
    return [row for row in rows if "".join(row).strip()]


def verify_moses_files(directory, pattern):
    groups = {}
    for file in sorted(directory.glob(pattern)):
        stem, _, lang = str(file).removesuffix(".gz").rpartition(".")
        groups.setdefault(stem, []).append((file, lang))
    total = 0
    for (first, src), (second, tgt) in groups.values():
        frame = read_pair_frame([first, second], src, tgt)
        for side, file in {"src": first, "tgt": second}.items():
            lines = read_reference_lines(file)  # MAFAND's fr-mos has two spreadsheet error values
            assert frame[side].to_list() == ["" if line in ("#VALUE!", "#ERROR!") else line for line in lines]
        total += len(frame)
    return total


@pytest.mark.parametrize(
    ("pattern", "rows"),
    [
        ("mafand/text_files/*/*", 117_639),
        ("autshumato/en_*/*", 532_989),
        ("webcrawl-african/African_English*/*", 53_426),
        ("webcrawl-african/African_African*/*", 225_045),
        ("tatoeba/*/*", 1_374 + 387 + 10_964),
        ("tico19/moses/*/*", 2_100),
    ],
)
def test_moses_corpora_match_the_reference(data, pattern, rows):
    assert verify_moses_files(data, pattern) == rows


@pytest.mark.parametrize(
    ("pattern", "sizes"),
    [
        ("flores200*/dev/*", {997}),
        ("flores200*/devtest/*", {1012}),
        ("ntrex128/*.txt", {1997}),
        ("autshumato/*eval_set/*", {8208}),
        ("mafand-system-outputs/*/*", {1500, 1835, 1558, 998, 1012}),
        ("afrimte/*", {240, 157, 247, 239, 202, 250, 212, 187}),
        ("wmt21-hausa/txt/*/*", {1000, 997}),
        ("wmt22-qe/gold/*/*", {1010, 1000, 992}),
    ],
)
def test_plain_lines_match_the_reference(data, pattern, sizes):
    texts_by_file = {file: read_text_list(file, "en", other_languages="keep") for file in data.glob(pattern)}
    assert {len(rows) for rows in texts_by_file.values()} == sizes
    assert all(rows == read_reference_lines(file) for file, rows in texts_by_file.items())


@pytest.mark.parametrize(("pattern", "rows"), [("mafand/tsv_files/en-zul/dev.tsv", 1239), ("menyo20k/*.tsv", 20_100)])
def test_quoted_tsv_files_have_their_published_sizes(data, pattern, rows):
    assert sum(len(read_pair_frame([f], "en", "zu" if "zul" in pattern else "yo")) for f in data.glob(pattern)) == rows


def test_mafand_tables_match_the_csv_module(data):
    files = sorted(data.glob("mafand/*tsv*/*/*.tsv"))
    for file in files:
        is_unquoted = "doc_level" in str(file) and file.parent.name != "eng-yor"
        expected = read_reference_table(
            file, delimiter="\t", quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
        )[1:]
        assert read_pair_frame([file], *file.parent.name.split("-")).select("src", "tgt").rows() == list(
            map(tuple, expected)
        )
    assert len(files) == 21


def test_json_lines_match_the_json_module(data):
    files = sorted(data.glob("mafand/json_files/*/*"))
    for file in files:
        src, tgt = file.parent.name.split("-")
        expected = [json.loads(line)["translation"] for line in read_reference_lines(file)]
        assert read_pair_frame([file], tgt, src).select("tgt", "src").rows() == [
            (row[src], row[tgt]) for row in expected
        ]
    assert len(files) == 11
    assert [len(read_pair_frame([file], "ach", "lg")) for file in data.glob("salt/*")] == [500, 500]
    for file in data.glob("salt/*"):
        assert {text for line in read_reference_lines(file) for text in json.loads(line)["text"].values()} <= set(
            read_sentences(file)
        )


def test_afriqa_has_its_published_size(data):
    queries = [(file, *file.name.split(".")[2:4]) for file in data.glob("afriqa/queries/*/*")]
    assert sum(len(read_pair_frame([f], a, b, columns="question,translated_question")) for f, a, b in queries) == 3385
    assert sum(len(read_text_list(file, "en", columns="context")) for file in data.glob("afriqa/gold*/*/*")) == 469


def test_tmx_and_xliff_files_have_their_published_sizes(data):
    sizes = [len(read_pair_frame([file], *file.name.split(".")[1].split("-"))) for file in data.glob("tico19/TM/*")]
    assert sizes == [3071] * 10
    for lang, translated in [("af", 38), ("am", 253)]:
        frame = read_pair_frame([data / "firefox-focus-xliff" / lang / "focus-ios.xliff"], "en", lang)
        assert (len(frame), (frame["tgt"] != "").sum()) == (258, translated)


def test_term_lists_have_their_published_sizes(data):
    files = sorted(data.glob("tico19/terminologies/*"))
    for file in files:
        frame, expected = read_pair_frame([file], re.split("[_.-]", file.name)[2], "en"), read_reference_table(file)
        assert 304 <= len(frame) <= 328
        assert frame["tgt"].to_list() == [row[expected[0].index("sourceString")] for row in expected[1:]]
    assert len(files) == 28
    assert sum(len(read_pair_frame([file], "en", "yo")) for file in data.glob("menyo20k/verified/*")) == 1105
    assert sum(len(read_pair_frame([f], "en", re.split("[_.-]", f.name)[1])) for f in data.glob("gatitos/*")) == 57_571


def test_paracrawl_columns_are_selected_by_position(data):
    frames = {f: read_pair_frame([f], "en", f.name[-2:], columns="3,4") for f in data.glob("paracrawl-human-eval/*/*")}
    assert sum(map(len, frames.values())) == 12_000
    assert all(
        frame["src"].to_list() == [line.split("\t")[2] for line in read_reference_lines(f)]
        for f, frame in frames.items()
    )


@pytest.mark.parametrize(
    ("pattern", "layout", "rows"),
    [
        ("masakhanews/*/*", {}, 6718),
        ("afrisenti/*/*", {}, 11_450),
        ("afrixnli/*/*", {"columns": "premise"}, 16 * 450),
    ],
)
def test_monolingual_tables_have_their_published_sizes(data, pattern, layout, rows):
    assert sum(len(read_text_list(file, file.parent.name, **layout)) for file in data.glob(pattern)) == rows


def test_a_language_with_a_script_subtag_is_read(data):
    file = data / "gatitos/en_ber-Latn.tsv"
    assert len(read_pair_frame([file], "en", "ber-Latn")) == len(read_reference_lines(file))


def test_every_flores_sentence_is_extracted_from_a_one_column_csv(data, tmp_path):
    sentences = read_reference_lines(data / "flores200/dev/eng_Latn.dev")
    (tmp_path / "test.csv").write_text("\n".join(sentences), encoding="utf-8")
    assert set(sentences) <= set(read_sentences(tmp_path / "test.csv"))
