"""The sample corpus matches the description in its README."""

import json
import unicodedata
from itertools import combinations

import pytest

from afrislm.assets import SAMPLE

LANGS = ["eng", "swh", "hau", "amh", "yor"]


def read_lines(name):
    return (SAMPLE / name).read_text(encoding="utf-8").removesuffix("\n").split("\n")


def read_table(name):
    header, *rows = (line.split("\t") for line in read_lines(name))
    return [dict(zip(header, row, strict=True)) for row in rows]


def read_pool(lang):
    if lang == "swh":
        return list(zip(read_lines("pool.eng-swh.eng"), read_lines("pool.eng-swh.swh"), strict=True))
    if lang == "hau":
        rows = read_table("pool.eng-hau.tsv")
    else:
        name = {"amh": "pool.eng-amh.jsonl", "yor": "pool.yor-eng.jsonl"}[lang]
        rows = [json.loads(line)["translation"] for line in read_lines(name)]
    return [(row["eng"], row[lang]) for row in rows]


@pytest.mark.parametrize(("name", "size"), [("human.tsv", 160), ("dev.tsv", 16), ("test.tsv", 24)])
def test_clean_files_are_complete_nfc_and_in_the_right_script(name, size):
    rows = read_table(name)
    assert len(rows) == size
    for row in rows:
        assert list(row) == LANGS
        for lang, text in row.items():
            assert text == unicodedata.normalize("NFC", text.strip())
            scripts = {unicodedata.name(char).split()[0] for char in text if char.isalpha()}
            assert scripts == {"ETHIOPIC" if lang == "amh" else "LATIN"}, text


@pytest.mark.parametrize("lang", LANGS)
def test_clean_sentences_have_no_near_duplicates(lang):
    rows = read_table("human.tsv") + read_table("dev.tsv") + read_table("test.tsv")
    words = [set(row[lang].lower().split()) for row in rows]
    assert max(len(a & b) / len(a | b) for a, b in combinations(words, 2)) < 0.6


@pytest.mark.parametrize("lang", LANGS[1:])
def test_pools_hold_noise_and_leak_only_test_sentences(lang):
    pairs = read_pool(lang)
    assert len(pairs) == (235 if lang == "yor" else 232)
    assert len(pairs) - len(set(pairs)) == 5
    assert sum(src == tgt for src, tgt in pairs) == 3
    assert sum(not src or not tgt for src, tgt in pairs) == 2
    english = {src.lower().rstrip(".?") for src, _ in pairs}
    for name, leak_count in [("human.tsv", 0), ("dev.tsv", 0), ("test.tsv", 3)]:
        assert sum(row["eng"].lower().rstrip(".?") in english for row in read_table(name)) == leak_count
