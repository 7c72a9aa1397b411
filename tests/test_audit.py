import random
import xml.etree.ElementTree as ET
import zipfile

import polars as pl
import pytest
from text_files import read_lines

from afrislm.curate import clean_stages
from afrislm.curate.clean_stages import audit_filters, check_audit
from afrislm.curate.ngram_lid import NgramIdentifier, fit_ngram_identifier
from afrislm.curate.screen import Screening
from afrislm.errors import UserError
from afrislm.languages import language


def make_pairs(src, tgt, src_lang="eng", tgt_lang="hau"):
    rows = pl.DataFrame({"src": src, "tgt": tgt}, schema={"src": pl.String, "tgt": pl.String})
    return rows.with_columns(src_lang=pl.lit(src_lang), tgt_lang=pl.lit(tgt_lang))


def count_rejections(table):
    return dict(table.filter(pl.col("rejected") > 0).select("filter", "rejected").rows())


def test_each_filter_is_applied_independently_to_cleaned_text():
    table = audit_filters(make_pairs(["<b>12</b>", "Hello", "", "Bye"], ["12", "Sannu", "Sannu", None]), Screening())
    assert count_rejections(table) == {"non_text": 1, "copy": 1}
    assert set(table["rows"]) == {2}
    assert table.filter(filter="copy")["example"].item() == "12 ⇥ 12"


def test_empty_input_or_filter_list_gives_an_empty_audit():
    assert audit_filters(make_pairs([], []), Screening()).is_empty()
    assert audit_filters(make_pairs(["a"], ["a"]), Screening(filters=[])).is_empty()
    check_audit(audit_filters(make_pairs([""], [""]), Screening()), Screening())


def test_sampling_of_a_large_direction_is_deterministic():
    src = [f"Room {i}" for i in range(20_000)]
    rows = pl.concat(
        [make_pairs(src, src[:2000] + ["Ɗaki"] * 18_000), make_pairs(["Hello"], ["Habari"], tgt_lang="swh")]
    )
    table = audit_filters(rows, Screening())
    assert table.equals(audit_filters(rows, Screening()))
    assert table.filter(filter="copy")["rows"].to_list() == [clean_stages.AUDIT_SAMPLE_SIZE, 1]
    assert count_rejections(table)["copy"] / clean_stages.AUDIT_SAMPLE_SIZE == pytest.approx(0.1, abs=0.02)


def test_excess_rejections_raise_an_error_that_names_the_settings():
    rows = make_pairs([f"Good morning {i}" for i in range(10)], ["Selam new"] * 10, tgt_lang="amh")
    with pytest.raises(UserError, match=r"wrong_script would reject 10 of 10 .*Amharic.*`filters`.*`tolerated_share`"):
        check_audit(audit_filters(rows, Screening()), Screening())
    for relaxed_settings in (Screening(filters=["copy"]), Screening(tolerated_share=1)):
        check_audit(audit_filters(rows, relaxed_settings), relaxed_settings)


def test_ngram_identifier_is_cross_validated(monkeypatch):
    rng, training_sets, scoring_calls = random.Random(0), [], []
    src, tgt = ([" ".join(rng.choices(words.split(), k=6)) for _ in range(80)] for words in ("the of and", "da na ya"))

    def record_fit(texts, **options):
        training_sets.append(set(pl.concat(texts.values())))
        return fit_ngram_identifier(texts, **options)

    def record_scoring(self, texts, lang, original=NgramIdentifier.probability):
        scoring_calls.append((self, set(texts)))
        return original(self, texts, lang)

    monkeypatch.setattr(clean_stages, "fit_ngram_identifier", record_fit)
    monkeypatch.setattr(NgramIdentifier, "probability", record_scoring)
    table = audit_filters(
        make_pairs(src, tgt),
        Screening(),
        NgramIdentifier(fit_ngram_identifier({"eng": pl.Series(src), "hau": pl.Series(tgt)})),
    )
    assert table.filter(filter="wrong_language").select("rows", "rejected").row(0) == (80, 0)
    models = list(dict.fromkeys(model for model, _ in scoring_calls))
    assert all(texts and not texts & training_sets[models.index(model)] for model, texts in scoring_calls)


def read_mafand(data):
    for directory in sorted(data.glob("mafand/text_files/*")):
        langs = directory.name.split("-")
        yield make_pairs(
            *(read_lines(directory / f"dev.{lang}") for lang in langs), *(language(lang).code for lang in langs)
        )


def read_ntrex(data):
    english = read_lines(data / "ntrex128/newstest2019-src.eng.txt")[:500]
    for path in sorted(data.glob("ntrex128/*-ref.*")):
        yield make_pairs(english, read_lines(path)[:500], "eng", language(path.name.split(".")[1]).code)


def read_tico(data):
    for path in sorted(data.glob("tico19/TM/*")):
        with (next(zipfile.Path(path).iterdir()) if path.suffix == ".zip" else path).open("rb") as file:
            segment_pairs = [[segment.text for segment in unit.iter("seg")] for unit in ET.parse(file).iter("tu")][::5]
        yield make_pairs(
            *zip(*segment_pairs, strict=True), *(language(lang).code for lang in path.name.split(".")[1].split("-"))
        )


@pytest.mark.parametrize("read_corpus", [read_mafand, read_ntrex, read_tico])
def test_public_human_corpora_pass_the_audit(data, read_corpus):
    rows = pl.concat(read_corpus(data))
    sides = [rows.select(lang=f"{side}_lang", text=side) for side in ("src", "tgt")]
    texts = {lang: group["text"][:100] for (lang,), group in pl.concat(sides).group_by("lang")}
    table = audit_filters(rows, Screening(), NgramIdentifier(fit_ngram_identifier(texts)))
    check_audit(table, Screening())
    assert (table["rejected"] / table["rows"]).max() < 0.1


def test_small_sample_falls_back_to_the_fitted_identifier():
    texts = {"eng": [f"the man and the dog {i}" for i in range(30)], "hau": [f"mutum da kare {i}" for i in range(30)]}
    identifier = NgramIdentifier(
        fit_ngram_identifier({lang: pl.Series(sentences) for lang, sentences in texts.items()})
    )
    rows = make_pairs(["the dog and the man"], ["the man and the dog and the man"])
    assert count_rejections(audit_filters(rows, Screening(), identifier)) == {"wrong_language": 1}
    with pytest.raises(UserError, match="does not support Swahili"):
        audit_filters(make_pairs(["Hello"], ["Habari"], tgt_lang="swh"), Screening(), identifier)


def make_monolingual(texts, lang):
    return make_pairs(texts, [None] * len(texts), lang).with_columns(tgt_lang=pl.lit(None, pl.String))


def test_monolingual_rows_are_audited_separately_from_pairs():
    texts, pairs = [f"Selam new {i}" for i in range(10)], make_pairs(["ሰላም"], ["Hello"], "amh", "eng")
    table = audit_filters(pl.concat([pairs, make_monolingual([*texts, "", None], "amh")]), Screening())
    assert table.drop_nulls("tgt_lang").equals(audit_filters(pairs, Screening()))
    assert table.filter(pl.col("rejected") > 0).rows() == [("amh", None, "wrong_script", 10, 10, texts[0])]
    with pytest.raises(UserError, match=r"10 of 10 human Amharic texts .* is in that language\. "):
        check_audit(table, Screening())
    check_audit(audit_filters(make_monolingual([""], "amh"), Screening()), Screening())


@pytest.mark.parametrize("name", ["amh_Ethi", "hau_Latn", "yor_Latn"])
@pytest.mark.parametrize("sentence_count", [1, 5])
def test_single_language_identifier_accepts_sentences_and_paragraphs(data, name, sentence_count):
    lines, lang = read_lines(data / f"flores200/dev/{name}.dev"), language(name).code
    texts = [" ".join(lines[i : i + sentence_count]) for i in range(0, len(lines), sentence_count)]
    table = audit_filters(
        make_monolingual(texts, lang), Screening(), NgramIdentifier(fit_ngram_identifier({lang: pl.Series(texts)}))
    )
    assert table.filter(filter="wrong_language")["rows"].item() == len(texts)
    assert (table["rejected"] / table["rows"]).max() < 0.03
