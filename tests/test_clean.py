import sys
import unicodedata

import ftfy
import polars as pl
import pytest
from ftfy.badness import MOJIBAKE_CATEGORIES
from hypothesis import given, settings
from hypothesis import strategies as st

from afrislm.curate.clean import MOJIBAKE, _get_repairs, clean_texts

WELL_FORMED_TEXTS = [
    "’ya’ya ƙasa ɗaya",
    "har'a, 'n, ng'ombe, ʼyan",
    "ọkọ ọkọ̀ oko",
    "ሰላም ነው፡፡ ደህና፡ነኝ።",
    "“Curly” ‘quotes’ « et » … – —",
    "你好，世界！（全角：ＡＢＣ１２３）",
    "می\u200cخواهم",
    "ශ්\u200dරී ලංකා",
    "👩\u200d👩\u200d👧 ❤\ufe0f",
    "ภาษา\u200bไทย",
    "\u200fمرحبا",
    "a < b > c",
    "if x<a and b>y",
    "1<2 and 3>2",
    "Dear <name>, see <title> and <|im_end|>",
    "<<Karibu>> <3",
    "a[i] and x[b] [sic]",
    "AT&T, R&D; this&that; &copy &notanentity;",
    "Amazon.com, juma@example.org, awww.so.cute",
    "x² ½ ™ № 007 NA null",
    "A placa diz “BOA MANHÃ” e «IRMÃ», ou ‘LÃ’.",
    "“SOU FÃ”, disse. A letra «Ã» é nasal.",
    "ATE AMANHÃ— disse ela. ROMÃ® e IRMÃ»",
    "“OLÉ”s e “minha irmã…”",
    "IRMÃO, São Tomé, œuvre, naïve",
    "",
]
REPAIR_CASES = [
    ("CafÃ©", "Café", "mojibake"),
    ("CafÃƒÂ©", "Café", "mojibake"),
    ("ƙasa ɗaya".encode().decode("latin-1"), "ƙasa ɗaya", "mojibake"),
    ("ሰላም".encode().decode("latin-1"), "ሰላም", "mojibake"),
    ("CÃ”TE", "CÔTE", "mojibake"),
    ("SÃ»r", "Sûr", "mojibake"),
    ("brÃ»e", "brûe", "mojibake"),
    ("O AVÃ” JOSÃ‰", "O AVÔ JOSÉ", "mojibake"),
    ("“IRMÃ” no cafÃ©", "“IRMÃ” no café", "mojibake"),
    ("«IRMÃ»".encode().decode("latin-1"), "«IRMÃ»", "mojibake"),
    ("it\x92s", "it’s", "mojibake"),
    ("\ufeffa\x00b\xadc\u200bd \x1b[31moﬁsi", "abcd ofisi", "artifacts"),
    ("&quot;ng&#x27;ombe&quot; &amp;amp;amp; &#233;", '"ng\'ombe" & é', "entities"),
    ("CafÃ&copy;", "Café", "mojibake,entities"),
    ("ki<b>ta</b>bu", "kitabu", "markup"),
    ("one<br/>two<BR>three", "one two three", "markup"),
    ('<a href="https://example.org/?a>b" download>link</a>', "link", "markup"),
    ('<seg id="1">Sannu', "Sannu", "markup"),
    ("<note><to>Musa</to></note> <name>", "Musa <name>", "markup"),
    ("a<script>if (x < 1) {}</script>b<!-- c -->d", "a b d", "markup"),
    ("[b]Ẹ ṣé[/b] a[i]", "Ẹ ṣé a[i]", "markup"),
    ("&lt;i&gt;x&lt;/i&gt;", "x", "entities,markup"),
    ("See https://example.org/a_(b)?c=1#d, then go.", "See, then go.", "urls"),
    ("Soma (www.example.co.ke) leo", "Soma leo", "urls"),
    ("Soma [hapa](https://example.org/a).", "Soma hapa.", "urls"),
    ("ይመልከቱ http://example.org/a።ሰላም", "ይመልከቱ።ሰላም", "urls"),
    ("HTTP://EXAMPLE.ORG/", "", "urls"),
    (" a\t\xa0b\x0c\u2028c\r\n", "a b c", "space"),
    ("o\u0300\u0323ro\u0323\u0300", "\u1ecd\u0300r\u1ecd\u0300", "nfc"),
    ("\u1112\u1161\u11ab \u212b", "한 Å", "nfc"),
]
FRAGMENTS = [
    *"<>&;/ab =\"'\n\xa0\xad\u200b\u0301\u0323ÃÂ©ẹe\x85",
    "amp;",
    "lt;",
    "<b>",
    "</x>",
    "<x>",
    "http://",
    "www.",
    "a.b",
]
CORRUPTED_TEXTS = st.lists(
    st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=14).map("".join), max_size=30
)


def make_series(texts):
    return pl.Series(texts, dtype=pl.String)


def clean_by_brute_force(text):
    """Apply every repair, ignoring its trigger pattern, until `text` stops changing."""
    texts, previous = make_series([text]), None
    while texts[0] != previous:
        previous = texts[0]
        for repair in _get_repairs().values():
            texts = repair.apply(texts)
    return previous


@pytest.mark.parametrize("text", WELL_FORMED_TEXTS)
def test_well_formed_text_is_unchanged(text):
    assert clean_texts(make_series([text])).row(0) == (text, None)


@pytest.mark.parametrize(("text", "expected", "changes"), REPAIR_CASES)
def test_corrupted_text_is_repaired(text, expected, changes):
    assert clean_texts(make_series([text])).row(0) == (expected, changes)


def test_empty_and_null_inputs_are_handled_and_the_input_is_not_mutated():
    assert clean_texts(make_series([])).schema == {"text": pl.String, "changes": pl.String}
    assert clean_texts(pl.Series([None])).rows() == [("", None)]
    texts = make_series([" a", "b"])
    assert clean_texts(texts)["text"].to_list() == ["a", "b"]
    assert texts.to_list() == [" a", "b"]


@given(CORRUPTED_TEXTS)
def test_cleaning_equals_brute_force_and_is_idempotent(texts):
    cleaned = clean_texts(make_series(texts))
    assert cleaned["text"].to_list() == [clean_by_brute_force(text) for text in texts]
    assert cleaned["changes"].is_null().to_list() == (cleaned["text"] == make_series(texts)).to_list()
    assert clean_texts(cleaned["text"])["changes"].is_null().all()


@settings(max_examples=100)
@given(st.lists(st.text("".join(MOJIBAKE_CATEGORIES.values()) + "ÃÂ×√≈‚ÄвЂВГβā az\n\x1c_", max_size=5), max_size=40))
def test_mojibake_trigger_matches_every_text_that_ftfy_flags(texts):
    is_triggered = make_series(texts).str.contains(MOJIBAKE.trigger_pattern)
    assert all(triggered for text, triggered in zip(texts, is_triggered, strict=True) if ftfy.badness.is_bad(text))


def test_nfc_trigger_matches_every_non_nfc_character():
    characters = [chr(code) for code in range(sys.maxunicode) if unicodedata.decomposition(chr(code))] + ["한"]
    texts = characters + [unicodedata.normalize("NFD", char) for char in characters]
    texts += [
        base + tone + suffix for base in "ẹọẸỌɛɔeo" for tone in "\u0300\u0301" for suffix in ("", "\u0323", "\u0301")
    ]
    untriggered = make_series(texts).filter(~make_series(texts).str.contains(_get_repairs()["nfc"].trigger_pattern))
    assert [text for text in untriggered if not unicodedata.is_normalized("NFC", text)] == []


@pytest.mark.parametrize("fragment", ["<a b=c d", "<!--", "&amp;", "[b=", "http://a.b/(", "<script>"])
def test_long_malformed_row_is_cleaned(fragment):
    assert clean_texts(make_series(["Sannu " + fragment * 20_000]))["text"][0].startswith("Sannu")


def test_ftfy_changes_no_corpus_text_without_a_trigger_match(data):
    paths = [*data.glob("mafand/text_files/*/dev.*"), *data.glob("webcrawl-african/*English*/*.eng")]
    texts = make_series([line for path in paths for line in path.read_bytes().decode().split("\n")]).unique()
    is_triggered = texts.str.contains(MOJIBAKE.trigger_pattern)
    assert is_triggered.any()
    assert all(ftfy.fix_encoding(text) == text for text in texts.filter(~is_triggered))


def test_flores_changes_only_in_normal_form_and_whitespace(data):
    for path in data.glob("flores200/devtest/*.devtest"):
        texts = [line for line in path.read_bytes().decode().split("\n") if "\u200b" not in line and "<b>" not in line]
        expected = [unicodedata.normalize("NFC", " ".join(text.split())) for text in texts]
        assert clean_texts(make_series(texts))["text"].to_list() == expected, path.name
