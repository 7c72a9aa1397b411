"""Accuracy and speed of the default language identifier. `python -m benchmarks.identify [SENTENCES_PER_WRONG_LANGUAGE]`

The rules were tuned on the dev splits of Flores-200, MAFAND, AfriXNLI and SALT. Those supply only the human data here.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl

from afrislm.curate.auto_lid import AutoIdentifier, fit_language_profiles
from afrislm.curate.clean import clean_texts
from afrislm.curate.filters import FilterContext
from afrislm.curate.ngram_lid import NgramIdentifier, fit_ngram_identifier
from afrislm.curate.screen import Screening, detect_wrong_language, is_identifiable
from afrislm.languages import language, list_languages
from benchmarks.corpora import get_data_directory

Corpus = dict[str, pl.Series]
AFRICAN_LANGUAGES = [entry.code for entry in list_languages("africa-iid")]
RELATIVES = [{"xho", "zul"}, {"sot", "tsn"}, {"nya", "sna"}]  # always measured on the whole corpus


def read_sentences(path: Path) -> pl.Series:
    return clean_texts(pl.Series(path.read_text().rstrip("\n").split("\n")))["text"]


def read_flores(data: Path, split: str) -> Corpus:
    return {
        language(path.stem).code: read_sentences(path) for path in sorted(data.glob(f"flores200/{split}/*_*.{split}"))
    }


def read_ntrex(data: Path) -> Corpus:
    return {language(path.name.split(".")[1]).code: read_sentences(path) for path in data.glob("ntrex128/newstest*")}


def read_salt(data: Path, split: str) -> Corpus:
    return pl.read_ndjson(data / f"salt/salt-{split}-v1.2.jsonl").unnest("text").to_dict()


def fit_identifier(human: Corpus, lang: str) -> AutoIdentifier:
    """Fit the identifier to the human text in English and `lang` only."""
    texts = {code: human[code] for code in ("eng", lang)}
    return AutoIdentifier(NgramIdentifier(fit_ngram_identifier(texts)), fit_language_profiles(texts))


def compute_kept_fraction(identifier: AutoIdentifier, corpus: Corpus, lang: str) -> float:
    """Return the fraction of pairs with English in which neither side is rejected."""
    pairs = pl.DataFrame({"src": corpus["eng"], "tgt": corpus[lang]})
    return 1 - np.mean(detect_wrong_language(pairs, FilterContext("eng", lang), Screening(), identifier).to_numpy())


def compute_caught_fractions(identifier: AutoIdentifier, texts: pl.Series, lang: str) -> tuple[float, float]:
    """Return the fraction of `texts` rejected as `lang`: of all rows, and of those with five or more words."""
    is_rejected = detect_wrong_language(texts.to_frame("src"), FilterContext(lang), Screening(), identifier)
    return is_rejected.mean(), is_rejected.filter(is_identifiable(texts)).mean()


def measure_pairs(identifiers: dict[str, AutoIdentifier], corpus: Corpus, sample_size: int) -> dict:
    langs = [lang for lang in AFRICAN_LANGUAGES if lang in corpus]
    kept = {lang: round(compute_kept_fraction(identifiers[lang], corpus, lang), 3) for lang in langs}
    records = []
    for declared in langs:
        for actual in sorted(set(langs) - {declared}):
            texts = corpus[actual]
            if {declared, actual} not in RELATIVES:
                texts = texts.gather_every(max(1, len(texts) // sample_size))
            records.append((actual, declared, *compute_caught_fractions(identifiers[declared], texts, declared)))
    caught = pl.DataFrame(records, ["actual", "declared", "all", "long"], orient="row")
    caught = caught.with_columns(pl.col("all", "long").round(3))
    is_nguni = pl.all_horizontal(pl.col("actual", "declared").is_in(["xho", "zul"]))
    others = caught.filter(~is_nguni)
    return {
        "lowest_kept": sorted(kept.items(), key=lambda item: item[1])[:4],
        "xhosa_zulu": caught.filter(is_nguni).rows(),
        "mean_caught": round(others["all"].mean(), 3),
        "pairs_under_95_percent": others.filter(pl.col("all") < 0.95).height,
        "lowest_caught": others.sort("all").head(3).rows(),
        "lowest_caught_of_long": others.sort("long").head(3).rows(),
    }


def measure_other_languages(human: Corpus, corpus: Corpus, langs: list[str]) -> dict:
    return {
        lang: {
            "kept_without_human": round(compute_kept_fraction(AutoIdentifier(), corpus, lang), 3),
            "kept_with_human": round(compute_kept_fraction(identifier := fit_identifier(human, lang), corpus, lang), 3),
            "limitation": identifier.get_limitation(lang),
        }
        for lang in langs
    }


def measure_short_texts(data: Path) -> dict:
    """Return the fraction kept of Tatoeba's short sentences and GATITOS's words and phrases."""
    corpora = {}
    for name, lang in (("afr", "afr"), ("swa", "swh")):
        [path] = data.glob(f"tatoeba/*/*.{name}")
        corpora["tatoeba", lang] = {"eng": read_sentences(path.with_suffix(".eng")), lang: read_sentences(path)}
    for name in ("ak", "lg", "ln", "nso", "om", "tn", "wo"):
        path = data / f"gatitos/en_{name}.tsv"
        rows, lang = pl.read_csv(path, separator="\t", has_header=False, quote_char=None), language(name).code
        corpora["gatitos", lang] = {"eng": rows[:, 0], lang: rows[:, 1]}
    return {
        f"{name}/{lang}": round(compute_kept_fraction(AutoIdentifier(), corpus, lang), 3)
        for (name, lang), corpus in corpora.items()
    }


def measure_throughput(identifier: AutoIdentifier, texts: pl.Series, lang: str) -> int:
    """Return the number of texts identified per CPU second."""
    start = time.process_time()
    identifier.probability(texts, lang)
    return round(len(texts) / (time.process_time() - start))


if __name__ == "__main__":
    data, sample_size = get_data_directory(), int(sys.argv[1]) if sys.argv[1:] else 100
    human, corpora = read_flores(data, "dev"), {"flores": read_flores(data, "devtest"), "ntrex": read_ntrex(data)}
    setups = {
        "no_human": dict.fromkeys(AFRICAN_LANGUAGES, AutoIdentifier()),
        "one_language": {lang: fit_identifier(human, lang) for lang in AFRICAN_LANGUAGES},
    }
    for setup, identifiers in setups.items():
        for name, corpus in corpora.items():
            print(json.dumps({f"{setup}/{name}": measure_pairs(identifiers, corpus, sample_size)}), flush=True)
        rates = {lang: measure_throughput(identifiers["hau"], corpora["ntrex"][lang], "hau") for lang in ("hau", "swh")}
        print(json.dumps({f"{setup}/texts_per_second_as_hau": rates}))
    salt = measure_other_languages(read_salt(data, "dev"), read_salt(data, "test"), ["ach", "lgg", "nyn", "teo"])
    flores = measure_other_languages(human, corpora["flores"], ["aka", "bam", "kon", "mos", "nso", "tzm"])
    print(json.dumps({"other_languages": salt | flores}))
    print(json.dumps({"short_texts_kept_without_human": measure_short_texts(data)}))
    print(json.dumps({"name": "identify", "ratios": {}}))
