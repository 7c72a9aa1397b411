import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_files import read_lines

from afrislm.curate import clean
from afrislm.curate.clean import split_paragraphs, split_sentences

CASES = [
    ("amh", "ሰላም ነው፡፡ |ደህና ነኝ፡፡"),
    ("amh", "ሰላም ነው።|ደህና ነኝ።"),
    ("amh", "ሰላም ነው:: |ደህና ነህ? |አዎ፧ |እሺ"),
    ("amh", "ሰላም ነው ፡ ፡ |ደህና ነኝ"),
    ("amh", "ሰላም፡ነው፡ደህና፡ነኝ።"),
    ("amh", '"ደህና ነህ?" ብላ ጠየቀች።'),
    ("amh", "«ደህና ነኝ።» አለች። |ሄደች።"),
    ("amh", "በ2012 ዓ.ም. ተወለደ። |ዶ/ር አበበ 4.5 ብር ከፈለ።"),
    ("hau", "’Yan wasa sun zo. |‘Yan kallo ma sun zo. |Ba ’ya’ya ba ne."),
    ("afr", "Dit is 'n hond. |Mnr. Botha het 'n kat. |'n Muis ook."),
    ("afr", "Ons het mev. Venter en ds. Nel gesien. |Vra vir me. Adams, bv. oor nr. 7. |Dit is min. |Sy kom."),
    ("zul", "UMnu. Khoza ubonge uNksz. Cele. |Imoto kaDkt. Mkhize no-Prof. Ntuli ifikile. |Kusho uP. Zondi."),
    ("zul", "Sibonge umnu. Khoza. |UDKT. CELE UFIKILE. |Uvela eNdiya. |Yebo."),
    ("xho", "Indlu kaMnuz. Jali ise-St. Albans. |Ndibone uGq. Sigcau noNksk. Mda."),
    ("sna", "Imba yaDr. Moyo iri paSt. Giles. |Yakanaka."),
    ("eng", "Banda et al. [12] disagree, cf. [3]. |It drew 5 kW. |They gave it to me. |We use IoT. |It works."),
    ("swh", "Dkt. Juma alifika. |Bw. Ali hakufika!"),
    ("yor", "Ẹ káàbọ̀. |Ọjọ́ dára. |Ṣé àlàáfíà ni?"),
    ("eng", "Dr. Smith paid $3.50 in the U.S. on Monday. |He left."),
    ("eng", '"Who is it?" she asked. |"Me." |Then silence.'),
    ("eng", "Bring a) bread, b) milk; and c) tea."),
    ("eng", "A ♨ sign ∯ here. |And ȸ there."),
    ("fra", "« Bonjour ! » dit-il. |Il est parti."),
    ("arb", "ذهب، ثم عاد: هل رأيته؟ |نعم."),
    ("hin", "वह आया। |मैं गया।"),
    ("ben", "সে এল। |আমি গেলাম।"),
    ("zho", "他来了。|你好吗？|很好！"),
    ("ewe", "Ŋdi na mi. |Efɔa?"),
]


def split_text(text, lang="eng"):
    return split_sentences(pl.Series([text]), lang)[0].to_list()


@pytest.mark.parametrize(("lang", "marked"), CASES)
def test_sentences_are_split_at_the_marked_boundaries(lang, marked):
    assert split_text(marked.replace("|", ""), lang) == [sentence.strip() for sentence in marked.split("|")]


def test_paragraphs_are_the_non_blank_lines():
    texts = pl.Series(["a\n\n b\r\nc\u2028d\x85e", " \n", None])
    assert split_paragraphs(texts).to_list() == [["a", " b", "c", "d\x85e"], [], []]


def test_row_order_is_preserved():
    sentences = split_sentences(pl.Series(["One. Two.", "Three.", None, " ", "Four. Five.", "Six"]), "eng")
    assert sentences.to_list() == [["One.", "Two."], ["Three."], [], [], ["Four.", "Five."], ["Six"]]
    assert split_sentences(pl.Series([], dtype=pl.String), "eng").dtype == pl.List(pl.String)


FRAGMENTS = [
    *".!?\"'()[]“”«» \n\x1c\\*፡።。∯ȸ",
    "Mr. ",
    "a) ",
    "1. ",
    "ii. ",
    "&ᓴ&",
    "...",
    "Word",
    " word",
    "ሰላም",
    ". A",
    "e.g.",
]


@given(
    st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=40).map("".join), max_size=6),
    st.sampled_from(["eng", "amh", "zho", "jpn", "deu", "rus", "slk", "kaz"]),
)
def test_no_text_is_lost_or_altered(texts, lang):
    for text, sentences in zip(texts, split_sentences(pl.Series(texts, dtype=pl.String), lang).to_list(), strict=True):
        assert "".join("".join(sentences).split()) == "".join(text.split())
        assert all(sentence and sentence in text for sentence in sentences)


def test_a_long_quotation_is_split():
    speech = ["We have worked on this road for many years and it is not finished."] * 6
    assert split_text(f'"{" ".join(speech)}" Then he left.') == [
        '"' + speech[0],
        *speech[1:5],
        speech[5] + '"',
        "Then he left.",
    ]


@pytest.fixture
def pysbd_input_lengths(monkeypatch):
    """Record the length of each text that is passed to pySBD."""
    lengths, find_starts = [], clean._find_sentence_starts
    monkeypatch.setattr(
        clean,
        "_find_sentence_starts",
        lambda text, segmenter: lengths.append(len(text)) or find_starts(text, segmenter),
    )
    return lengths


def test_single_sentence_bypasses_pysbd(pysbd_input_lengths):
    assert split_text("It cost 3.50 dollars.") == ["It cost 3.50 dollars."]
    assert pysbd_input_lengths == []


def test_long_paragraph_is_segmented_in_windows(pysbd_input_lengths):
    expected = [f"Dr. Musa counted {n} goats (and a few hens) on the farm." for n in range(1000)]
    text = " ".join(expected)
    assert split_text(text) == expected
    assert max(pysbd_input_lengths) <= clean.WINDOW_LENGTH and sum(pysbd_input_lengths) < 2 * len(text)


def test_segmentation_terminates_on_a_long_reference_list():
    assert split_text("It is so.[" + "111 " * 40 + "x. It is.")[-1] == "It is."


@pytest.mark.parametrize(("lang", "name"), [("amh", "amh_Ethi"), ("hau", "hau_Latn"), ("yor", "yor_Latn")])
def test_concatenated_flores_sentences_are_recovered(data, lang, name):
    lines = (data / f"flores200/dev/{name}.dev").read_text().split("\n")[:200]
    sentences = split_sentences(
        pl.Series([" ".join(lines[start : start + 5]) for start in range(0, 200, 5)]), lang
    ).explode()
    expected = split_sentences(pl.Series(lines), lang).explode()
    assert expected.is_in(sentences.implode()).mean() > 0.9


@pytest.mark.parametrize("lang", ["afr", "xho", "zul"])
def test_no_ntrex_sentence_is_split_after_a_title(data, lang):
    lines = pl.Series(read_lines(data / f"ntrex128/newstest2019-ref.{lang}.txt"))
    title = r"(?i)(?:mnr|mnu|mev|dkt|nksz|nksk|dr|prof)\."
    sentences = split_sentences(lines.filter(lines.str.contains(f"{title} ")), lang).explode()
    assert len(sentences) > 20 and sentences.filter(sentences.str.contains(f"{title}$")).to_list() == []
