"""Escape and false-removal rates of decontamination in 19 languages. `python -m benchmarks.leaks [tuning]`"""

import json
import random
import sys
import textwrap
import unicodedata
from pathlib import Path

import polars as pl
import regex

from afrislm.corpus.read import read_sentences
from afrislm.curate.clean import clean_texts
from afrislm.curate.decontaminate import BenchmarkIndex
from afrislm.languages import language
from afrislm.quality.api import read_frame
from benchmarks.corpora import get_data_directory

LANGUAGES = "afr amh hau ibo kin lin lug plt nya gaz sna som sot swh tsn wol xho yor zul".split()  # noqa: SIM905
CORPUS_CODES = {"plt": "mlg", "gaz": "orm", "swh": "swa"}
MIN_FRAGMENT_WORDS = 8
PLAIN_LETTERS = str.maketrans("ɓɗƙƴƁƊƘƳɛɔƐƆŋŊሐሠዐፀ", "bdkyBDKYeoEOnNሀሰአጸ")
HOMOGLYPHS = str.maketrans("\u0323ɛaeo'", "\u0329εаеο’")


def read_flores(data: Path, code: str, split: str) -> list[str]:
    return read_sentences(data / f"flores200/{split}/{language(code).nllb}.{split}").to_list()


def read_unrelated_text(data: Path, code: str, is_tuning: bool) -> pl.Series:
    """Return distinct human sentences that do not derive from Flores. The tuning and held-out corpora are disjoint."""
    corpus_code = CORPUS_CODES.get(code, code)
    if is_tuning:
        patterns = [f"mafand/text_files/*/[dt]e*.{corpus_code}", f"afrixnli/{corpus_code}/dev.csv"]
        texts = [read_sentences(file) for pattern in patterns for file in sorted(data.glob(pattern))]
    elif code in ("lin", "lug"):
        texts = [read_frame([data / f"tico19/TM/all.en-{language(code).iso1}.tmx"], "eng", code)["tgt"]]
    else:
        pattern = (
            "autshumato/autshumato_eval_set/sesotho.txt"
            if code == "sot"
            else f"ntrex128/newstest2019-*.{corpus_code}*.txt"
        )
        texts = [read_sentences(file) for file in data.glob(pattern)]
    return clean_texts(pl.concat([pl.Series("text", [], pl.String), *texts]))["text"].unique(maintain_order=True)


def remove_diacritics(text: str) -> str:
    return regex.sub(r"\p{M}", "", unicodedata.normalize("NFD", text)).translate(PLAIN_LETTERS)


def generate_leaks(sentences: list[str], seed: int = 0) -> dict[str, list[str]]:
    """Return the rows of each form of leak. Fragments have at least `MIN_FRAGMENT_WORDS` words."""
    rng, word_lists = random.Random(seed), [sentence.split() for sentence in sentences]
    vocabulary = [word for words in word_lists for word in words]

    def replace_word(words: list[str]) -> list[str]:
        index = rng.randrange(len(words))
        return [*words[:index], rng.choice(vocabulary), *words[index + 1 :]]

    def sample_window(words: list[str]) -> list[str]:
        start = rng.randint(0, max(0, len(words) - MIN_FRAGMENT_WORDS))
        return words[start : start + MIN_FRAGMENT_WORDS]

    wrapped = [line for sentence in sentences for line in textwrap.wrap(sentence, 80)]
    fragments = {
        "wrapped": wrapped,
        "wrapped_document": textwrap.wrap(" ".join(sentences), 80),
        "wrapped_without_diacritics": list(map(remove_diacritics, wrapped)),
        "truncated": [" ".join(words[:-3]) for words in word_lists],
        "eight_words": [" ".join(sample_window(words)) for words in word_lists],
    }
    context = "Please explain what {} means in this text"
    fragments["eight_words_embedded"] = [
        context.format(window) for window in fragments["eight_words"] if len(window.split()) == MIN_FRAGMENT_WORDS
    ]
    return {
        form: [row for row in rows if len(row.split()) >= MIN_FRAGMENT_WORDS] for form, rows in fragments.items()
    } | {
        "word_replaced": [" ".join(replace_word(words)) for words in word_lists],
        "without_diacritics": list(map(remove_diacritics, sentences)),
        "homoglyphs": [unicodedata.normalize("NFD", sentence).translate(HOMOGLYPHS) for sentence in sentences],
    }


def measure_language(data: Path, code: str, is_tuning: bool = False) -> dict[str, float]:
    """Return the percentage of each form of leak that escapes, and that of unrelated text that is removed."""
    sentences = read_flores(data, code, "dev" if is_tuning else "devtest")
    index, rates = BenchmarkIndex(pl.Series(sentences)), {}
    for form, rows in generate_leaks(sentences).items():
        rates[form] = 100 * index.match(clean_texts(pl.Series(rows))["text"]).null_count() / len(rows)
    if len(unrelated := read_unrelated_text(data, code, is_tuning)):
        rates["unrelated_removed"] = 100 * index.match(unrelated).count() / len(unrelated)
    return {name: round(rate, 2) for name, rate in rates.items()}


if __name__ == "__main__":
    results = {}
    for code in LANGUAGES:
        results[code] = measure_language(get_data_directory(), code, "tuning" in sys.argv[1:])
        print(json.dumps({code: results[code]}), flush=True)
    maxima = pl.DataFrame(list(results.values())).max().row(0, named=True)
    print(json.dumps({"name": "leaks", "maximum_percent": maxima, "ratios": {}}))
