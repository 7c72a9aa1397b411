import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from text_files import read_lines

from afrislm.config import validate_config
from afrislm.curate.filters import fit_ratio_bounds
from afrislm.curate.screen import Screening, screen
from afrislm.errors import UserError
from afrislm.languages import language, list_languages

LONG_SENTENCE = "The committee will meet again on Thursday to discuss the budget for next year."
CASES = [
    ("hau", "Thank you.", "Na gode.", None),
    ("hau", "Yes.", "I", None),
    ("yor", "Words", "ọ̀rọ̀", None),
    ("amh", "Hello!", "ሰላም!", None),
    ("amh", "I use Microsoft Windows.", "Microsoft Windows እጠቀማለሁ።", None),
    ("zho", LONG_SENTENCE, "委员会周四再议明年预算。", None),
    ("jpn", "I drink coffee.", "コーヒーを飲みます。", None),
    ("kor", "Thank you.", "감사합니다.", None),
    ("tha", "Thank you very much indeed.", "ขอบคุณมากจริง ๆ นะครับทุกคน", None),
    ("zul", "I do not like it", "Angiyithandi", None),
    ("tir", "Thank you.", "የቐንየለይ።", None),
    ("hau", "The firm changed its privacy policy.", "Kamfanin ya sauya manufofinsa.", None),
    ("hau", "It cost $1,200,000 in 2019.", "Ya ci $1,200,000 a 2019.", None),
    ("hau", "Hello", None, "empty"),
    ("hau", "https://example.org", "Sannu", "empty"),
    ("hau", "word " * 2100, "kalma " * 2100, "too_long"),
    ("hau", "=======", "=======", "non_text"),
    ("hau", "Hello", "😀😀", "non_text"),
    ("hau", "Tel: 021 483 9713/21", "Waya: 021 483 9713/21", "non_text"),
    ("hau", "Country", "\ufffdasa", "damaged"),
    ("hau", "© 2020 Example. All Rights Reserved.", "Duk haƙƙoƙi na Example ne.", "boilerplate"),
    ("afr", "Home > Services > Health > Clinics", "Tuis > Dienste > Gesondheid > Klinieke", "boilerplate"),
    ("swh", "Read more...", "Soma zaidi...", "boilerplate"),
    ("hau", LONG_SENTENCE, LONG_SENTENCE, "copy"),
    ("hau", "“Good morning, Musa!”", "good morning musa", "copy"),
    ("amh", "Good morning.", "Habari za asubuhi.", "wrong_script"),
    ("hau", "Good morning.", "እንደምን አደርክ።", "wrong_script"),
    ("hau", LONG_SENTENCE, "To.", "length_ratio"),
    ("amh", "Yes.", "ኮሚቴው ሐሙስ ዕለት በድጋሚ ተሰብስቦ በበጀቱ ላይ ይወያያል ተብሏል።", "length_ratio"),
]


class KeywordIdentifier:
    """Supports English and Hausa, and returns probability 0 for texts that contain 'foreign' or '外'."""

    def knows(self, lang):
        return lang in ("eng", "hau")

    def probability(self, texts, lang):
        return np.where(texts.str.contains("foreign|外"), 0.0, 1.0)


def list_reasons(pairs, lang="hau", settings=None, **options):
    rows = pl.DataFrame(pairs, schema={"src": pl.String, "tgt": pl.String}, orient="row")
    return screen(rows, "eng", lang, settings or Screening(), **options)["reason"].to_list()


@pytest.mark.parametrize(("lang", "src", "tgt", "reason"), CASES, ids=range(len(CASES)))
def test_first_failing_filter_sets_the_reason(lang, src, tgt, reason):
    assert list_reasons([(src, tgt)], lang) == [reason]


def test_every_filter_except_empty_can_be_disabled():
    assert list_reasons([("a", "a"), ("a", "")], settings=Screening(filters=[])) == [None, "empty"]
    assert Screening(filters=["copy", "non_text"]) == Screening(filters=["non_text", "copy"])
    with pytest.raises(UserError, match="Did you mean 'length_ratio'"):
        validate_config(Screening, {"filters": ["length"]}, "recipe")


def test_fitted_ratio_bounds_are_applied():
    human = pl.DataFrame({"src": ["a" * 90] * 50, "tgt": ["b" * 30] * 50})
    ratio = json.loads(json.dumps(fit_ratio_bounds(human)))
    assert ratio == pytest.approx([1 / 6, 2 / 3], abs=1e-3)
    assert fit_ratio_bounds(human[:49]) is None
    pairs = [("a" * 90, "b" * size) for size in (10, 12, 80, 81)]
    assert list_reasons(pairs, ratio=ratio) == ["length_ratio", None, None, "length_ratio"]


def test_other_columns_and_row_order_are_preserved():
    rows = pl.DataFrame({"row": [7, 8], "src": [" <b>a</b>", "b"], "tgt": ["c &amp;  d", "e"], "note": ["x", None]})
    screened = screen(rows, "eng", "hau", Screening())
    assert screened.columns == ["row", "src", "tgt", "note", "changes", "reason", "part"]
    assert screened.rows() == [
        (7, "a", "c & d", "x", "markup,space,entities", None, 0),
        (8, "b", "e", None, None, None, 0),
    ]
    assert screen(rows[:0], "eng", "hau", Screening(), KeywordIdentifier()).schema == screened.schema
    assert screened["part"].dtype == pl.UInt32


def test_documents_are_identified_by_paragraph_and_split_into_sentences():
    foreign = "This is all foreign text here. It is not split."
    rows = pl.DataFrame(
        {"row": [1, 2, 3, 4], "src": [f"<p>One. Two.</p>\n\n{foreign}\n<br>\nThree.", None, " \n", "Four."]}
    )
    screened = screen(rows, "eng", None, Screening(), KeywordIdentifier())
    assert screened.select("row", "part", "src", "reason").rows() == [
        (1, 0, "One.", None),
        (1, 1, "Two.", None),
        (1, 2, foreign, "wrong_language"),
        (1, 3, "", "empty"),
        (1, 4, "Three.", None),
        (2, 0, "", "empty"),
        (3, 0, "", "empty"),
        (4, 0, "Four.", None),
    ]
    assert screen(rows[:0], "eng", None, Screening(), KeywordIdentifier()).schema == screened.schema


def test_short_text_is_not_identified():
    texts = ["foreign", "four foreign words 1 2 here", "these are five foreign words"]
    assert list_reasons([(text, "Sannu da zuwa") for text in texts], identifier=KeywordIdentifier()) == [
        None,
        None,
        "wrong_language",
    ]
    spaceless_pairs = [("Hi", "外国"), ("Hi", "外国" * 6)]
    assert list_reasons(spaceless_pairs, settings=Screening(filters=[]), identifier=KeywordIdentifier()) == [
        None,
        "wrong_language",
    ]


def test_unsupported_language_raises_user_error():
    with pytest.raises(UserError, match=r"does not support Wolof \(wol\)"):
        list_reasons([], "wol", identifier=KeywordIdentifier())


@pytest.mark.parametrize("probabilities", [[np.nan], [7.0], [0.5, 0.5]])
def test_invalid_probabilities_raise_user_error(probabilities):
    identifier = KeywordIdentifier()
    identifier.probability = lambda texts, lang: np.array(probabilities)
    with pytest.raises(UserError, match="probability from 0 to 1"):
        list_reasons([("one two three four five", "ɗaya biyu")], identifier=identifier)


def test_screening_is_thread_safe():
    pairs = [(src, tgt) for lang, src, tgt, _ in CASES if lang == "hau"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(list_reasons, [pairs] * 4)) == [list_reasons(pairs)] * 4


def test_flores_and_ntrex_are_kept_in_every_language(data):
    flores = {language(path.stem).code: path for path in data.glob("flores200/devtest/*.devtest")}
    ntrex = {language(path.name.split(".")[1]).code: path for path in data.glob("ntrex128/newstest*")}
    assert {entry.code for entry in list_languages("africa-iid")} <= set(flores)
    for corpus in (flores, ntrex):
        english = read_lines(corpus.pop("eng"))
        for lang, path in corpus.items():
            pairs = pl.DataFrame({"src": english, "tgt": read_lines(path)})
            for ratio in (None, fit_ratio_bounds(pairs[:200])):
                assert screen(pairs, "eng", lang, Screening(), ratio=ratio)["reason"].is_null().mean() >= 0.99, (
                    path.name
                )
