"""The file readers, on common file variants, special characters and corrupt input."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import random
import zipfile
from datetime import datetime, time
from types import SimpleNamespace
from xml.sax.saxutils import escape

import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from afrislm.corpus import read, records, streams, xml_formats
from afrislm.corpus.read import Layout, read_pairs, read_sentences, read_texts, source_digest
from afrislm.corpus.streams import ColumnError, ReadOptionError, ReadRequest
from afrislm.errors import UserError
from afrislm.quality.api import read_frame

GREETINGS = [("Hi", "Sannu"), ("Bye", "Sai anjima")]
GREETINGS_TSV = "Hi\tSannu\nBye\tSai anjima\n"


@pytest.fixture(scope="module")
def write_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("read")

    def write(name, content):
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return directory / name

    return write


def read_rows(*paths, langs=("en", "ha"), **layout):
    return [row for batch in read_pairs(paths, *langs, Layout(**layout)) for row in batch.select("src", "tgt").rows()]


def make_zip(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return buffer.getvalue()


def encode_csv(rows, sep=","):
    text = io.StringIO()
    csv.writer(text, delimiter=sep).writerows([("en", "ha"), *rows])
    return text.getvalue().encode()


def encode_jsonl(rows):
    return "".join(json.dumps({"translation": {"ha": b, "en": a}}, ensure_ascii=False) + "\n" for a, b in rows).encode()


def encode_parquet(rows):
    buffer = io.BytesIO()
    pl.DataFrame(rows, ["en", "ha"], orient="row").write_parquet(buffer, compression="uncompressed")
    return buffer.getvalue()


def escape_xml_rows(rows):
    return [[escape(text, {"\r": "&#13;"}) for text in row] for row in rows]


def encode_tmx(rows):
    unit = '<tu><tuv xml:lang="en"><seg>{}</seg></tuv><tuv xml:lang="ha"><seg>{}</seg></tuv></tu>\n'
    return f"<tmx><body>\n{''.join(unit.format(*row) for row in escape_xml_rows(rows))}</body></tmx>".encode()


def encode_xliff(rows):
    units = "".join(
        f"<trans-unit><source>{a}</source><target>{b}</target></trans-unit>" for a, b in escape_xml_rows(rows)
    )
    return f'<xliff><file source-language="en" target-language="ha"><body>{units}</body></file></xliff>'.encode()


def encode_xlsx(rows, style=None):
    workbook, buffer = Workbook(), io.BytesIO()
    for row in [("English", "Hausa"), *rows]:
        workbook.active.append(row)
    if style:
        workbook.active["A2"].number_format = style
    workbook.save(buffer)
    return buffer.getvalue()


ENCODERS = {
    "csv": encode_csv,
    "tsv": lambda rows: encode_csv(rows, "\t"),
    "jsonl": encode_jsonl,
    "parquet": encode_parquet,
    "tmx": encode_tmx,
    "xliff": encode_xliff,
    "xlsx": encode_xlsx,
}
COMPRESSORS = {
    "gz": lambda data: gzip.compress(data, mtime=0),
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}

EQUIVALENT_FILES = [
    ("a.tsv", GREETINGS_TSV, {}),
    ("a.TSV", "\ufeffen\tha\r\nHi\tSannu\r\n\r\n \r\n\t\r\nBye\tSai anjima", {}),
    ("a.tsv", "Greetings\n\nHAUSA \tEnglish\tnote\nSannu\tHi\tok\nSai anjima\tBye\n", {}),
    ("a.tsv", "en\tha\t\nHi\tSannu\t\nBye\tSai anjima\t\n", {}),
    ("a.tsv", "Hi\tSannu\t\nBye\tSai anjima\t\n", {}),
    ("a.tsv", '"en"\t"ha"\n"Hi"\t"Sannu"\n"Bye"\t"Sai anjima"\n', {}),
    ("a.tsv", '"Hi"\t"Sannu"\n"Bye"\t"Sai anjima"\n', {"quoting": "csv"}),
    ("a.tsv", "en,ha\nHi,Sannu\nBye,Sai anjima\n", {}),
    ("a.tsv", "Source Text\tTarget Text\n" + GREETINGS_TSV, {}),
    ("a.csv", "Hausa Word,English Meaning\nSannu,Hi\nSai anjima,Bye\n", {}),
    ("a.tsv", "ha_sent\tenSent\nSannu\tHi\nSai anjima\tBye\n", {}),
    ("a.csv", "en,ha,ha_words\nHi,Sannu,1\nBye,Sai anjima,2\n", {}),
    ("a.tsv", "English\tTranslation\n" + GREETINGS_TSV, {}),
    ("a.tsv", "sentence_eng_Latn\tsentence_hau_Latn\n" + GREETINGS_TSV, {}),
    ("a.tsv", "Turanci\tHarshenmu\n" + GREETINGS_TSV, {"header": 1, "columns": "turanci,2"}),
    ("a.tsv", "Source\tTarget\nha\ten\nSannu\tHi\nSai anjima\tBye\n", {}),
    ("a.tsv", "en\tha\tHi\tSannu\nen\tha\tBye\tSai anjima\n", {"columns": "3,4"}),
    ("a.csv", "sl,tl,src,trg\nen,hau1,Hi,Sannu\nha,en,Sai anjima,Bye\n", {"other_languages": "keep"}),
    ("a.tsv", "Made\tMay\nen\tha\n" + GREETINGS_TSV, {"header": 2}),
    ("a.txt", "1\tSannu\tHi\tx\n2\tSai anjima\tBye\n", {"columns": [3, 2]}),
    ("a.csv", "sep=;\ntgt;src\nSannu;Hi\n;\nSai anjima;Bye\n", {}),
    ("a.csv", "Hi;Sannu\nBye;Sai anjima\n", {}),
    ("a.csv", 'en, ha\nHi, "Sannu"\nBye, "Sai anjima"\n', {}),
    ("a.csv", "Exported,May,\nid,en,ha\n1,Hi,Sannu\n2,Bye,Sai anjima\n", {}),
    ("a.csv", "sourceLang,targetLang,source,target\nen,ha_NG,Hi,Sannu\nha,en,Sai anjima,Bye\n", {}),
    (
        "a.csv",
        "sl,tl,src,trg\nen,ha,Hi,Sannu\nen,zu,Hi,Sawubona\nen,ha,Bye,Sai anjima\n",
        {"other_languages": "skip"},
    ),
    ("a.json", encode_jsonl(GREETINGS), {}),
    ("a.txt", encode_jsonl(GREETINGS), {}),
    ("a.json", json.dumps([{"HA": b, "EN": a} for a, b in GREETINGS], indent=2), {}),
    ("a.json", json.dumps(GREETINGS), {}),
    ("a.jsonl", '["Hi", "Sannu"]\n["Bye", "Sai anjima"]\n', {}),
    ("a.jsonl", '{"srcs": ["Hi", "Bye"], "trgs": ["Sannu", "Sai anjima"], "sl": "en", "tl": "ha"}', {}),
    ("a.jsonl", "\n".join(json.dumps({"q": {"x": a, "y": b}}) for a, b in GREETINGS), {"columns": "q.x,q.y"}),
    ("a.xml", encode_tmx(GREETINGS), {}),
    ("a.tmx", encode_tmx(GREETINGS).decode().encode("utf-16"), {}),
    ("a.zip", make_zip({"b.tmx": encode_tmx(GREETINGS), "__MACOSX/._b.tmx": "x"}), {}),
    ("a.zip", make_zip({"README": "x", "X.en-ha.ha": "Sannu\nSai anjima\n", "X.en-ha.en": "Hi\nBye\n"}), {}),
    *[
        (f"a.{file_format}.{suffix}", compress(write(GREETINGS)), {})
        for file_format, write in ENCODERS.items()
        for suffix, compress in COMPRESSORS.items()
    ],
]


@pytest.mark.parametrize(
    ("name", "content", "layout"), EQUIVALENT_FILES, ids=[f"{i}-{case[0]}" for i, case in enumerate(EQUIVALENT_FILES)]
)
def test_equivalent_files_give_the_same_pairs(write_file, name, content, layout):
    assert read_rows(write_file(name, content), **layout) == GREETINGS
    assert {text for pair in GREETINGS for text in pair} <= set(
        read_sentences(write_file(name, content), Layout(**layout))
    )


VERBATIM_CASES = [
    ("a.tsv", '"Hi\tSannu\nBye\tSai anjima\n', [('"Hi', "Sannu"), GREETINGS[1]]),
    ("a.tsv", '"Hi\tSannu\nBye\tSai anjima"\n', [('"Hi', "Sannu"), ("Bye", 'Sai anjima"')]),
    ("a.tsv", '"Hi"\tYa ce "sannu"\n', [('"Hi"', 'Ya ce "sannu"')]),
    ("a.tsv", 'en\tha\n"Hi\nall"\tSannu\n', [("Hi\nall", "Sannu")]),
    ("a.tsv", "na\tso\nNA\tnull\nNone\t007\n", [("na", "so"), ("NA", "null"), ("None", "007")]),
    ("a.tsv", "it is\tso ne\n", [("it is", "so ne")]),
    ("a.tsv", "Hausa people\tMutanen Hausa\n", [("Hausa people", "Mutanen Hausa")]),
    ("a.tsv", "a, b\tc\nEnglish, Hausa, Igbo, Zulu\td\n", [("a, b", "c"), ("English, Hausa, Igbo, Zulu", "d")]),
    ("a.tsv", "No\tKo\n", [("No", "Ko")]),
    ("a.tsv", "text\trubutu\nsource\ttushe\n", [("text", "rubutu"), ("source", "tushe")]),
    ("a.tsv", "Hi\tSannu\nBye\t\n\tTo\n", [GREETINGS[0], ("Bye", ""), ("", "To")]),
    ("a.tsv", "en\tha\n", []),
    ("a.csv", "en,ha\na\rb,c\x0cd\u2028e\n", [("a\rb", "c\x0cd\u2028e")]),
    ("a.csv", 'en,ha\nWell, yes,To\n"a, b", "c, d"\n', [("Well, yes", "To"), ("a, b", "c, d")]),
    ("a.jsonl", '{"en": 1.50, "ha": null}\n{"en": "2020-01-01"}\n', [("1.50", ""), ("2020-01-01", "")]),
    (
        "a.tmx",
        '<tmx><tu><tuv lang="EN-GB"><seg>a<ph>{<sub>note</sub>}</ph> <hi>b<it>x</it></hi>\nc</seg></tuv></tu>'
        '<tu><tuv xml:lang="ha"><prop>p</prop><seg><![CDATA[<d>]]></seg></tuv></tu></tmx>',
        [("a b\nc", ""), ("", "<d>")],
    ),
    (
        "a.xlf",
        '<xliff><file source-language="ha" target-language="en"><trans-unit><source>a<x/><x equiv-text=" "/>'
        "<g>b</g></source>"
        "<seg-source>s</seg-source><target><bpt>[</bpt><mrk>c</mrk></target><alt-trans><target>no</target></alt-trans>"
        "</trans-unit><trans-unit><source>d</source></trans-unit></file></xliff>",
        [("c", "a b"), ("", "d")],
    ),
    (
        "a.xlf",
        '<xliff srcLang="en" trgLang="ha"><file><unit><m:match><source>no</source></m:match><segment><source><pc>a</pc>'
        '<cp hex="0001"/></source><target>b<ph/></target></segment><ignorable><source> </source></ignorable></unit>'
        "</file></xliff>",
        [("a\x01", "b")],
    ),
]


@pytest.mark.parametrize(("name", "content", "expected"), VERBATIM_CASES, ids=range(len(VERBATIM_CASES)))
def test_text_is_read_verbatim(write_file, name, content, expected):
    assert read_rows(write_file(name, content)) == expected


INVALID_FILES = [
    ("a.tsv", "", {}, "is empty"),
    ("a.tsv", b"en\tha\nHi\tSannu\ncaf\xe9\tx\n", {}, "line 3: is not UTF-8"),
    ("a.tsv", GREETINGS_TSV.encode("utf-32"), {}, "line 1: is not UTF-8"),
    ("a.tsv", GREETINGS_TSV.encode() + "ሰ".encode()[:2], {}, "line 3: is not UTF-8"),
    ("a.tsv", GREETINGS_TSV.encode("utf-16")[:-1], {}, "line 2: is not UTF-8"),
    ("a.json", b'[\n{"en": "caf\xe9", "ha": "x"}]', {}, "line 2: is not UTF-8"),
    ("a.tsv", GREETINGS_TSV.encode("utf-16-le"), {}, "line 1: is not UTF-8"),
    ("a.tsv", GREETINGS_TSV + '"Yes"\tI\n', {}, "line 3: .*--quoting"),
    ("a.tsv", '"Hi\tSannu\nBye"\tSai anjima\n', {}, "line 1: .*--quoting"),
    ("a.tsv", GREETINGS_TSV + "a\tb\tc\n", {}, "line 3: has more cells"),
    ("a.tsv", "a\tb\tc\n" + GREETINGS_TSV, {}, "line 1: has more cells"),
    ("a.tsv", GREETINGS_TSV + "Good\nday\tIna kwana\n", {}, "line 3: has too few cells"),
    ("a.tsv", "en\tha\tHi\tSannu\nen\tha\tBye\tSai anjima\n", {}, "4 columns.*--columns"),
    ("a.tsv", "1\tHi\tSannu\n", {}, "3 columns.*--columns"),
    ("a.tsv", "en\tzu\n" + GREETINGS_TSV, {}, "no column for Hausa"),
    ("a.tsv", "en\tha\tHausa\n", {}, "several columns could be Hausa"),
    ("a.tsv", "Made\tMay\nen\tha\n" + GREETINGS_TSV, {}, "line 2: .*--header 2"),
    ("a.tsv", "Harshenmu\tEnglish\nSannu\tHi\n", {}, "--header 1"),
    ("a.tsv", "en\tha\n" + GREETINGS_TSV, {"columns": "ha,en"}, "target language first"),
    ("a.tsv", "en\tha\n" + GREETINGS_TSV, {"columns": "2,1"}, "target language first"),
    ("a.tsv", GREETINGS_TSV, {"columns": "x,y"}, "no row has the column names"),
    ("a.tsv", GREETINGS_TSV, {"columns": "1,5"}, "no column for '5'"),
    ("a.tsv", GREETINGS_TSV, {"header": 9}, "no line 9"),
    ("en_yo.tsv", GREETINGS_TSV, {}, "Yoruba, not Hausa.*--other-languages keep"),
    ("news_French-Hausa.tsv", GREETINGS_TSV, {}, "French and Hausa, not English"),
    ("ha_to_en.tsv", GREETINGS_TSV, {}, "its name puts Hausa first"),
    ("a.tsv", "Hausa gloss\tPlain English\n" + GREETINGS_TSV, {}, "--header 1 and --columns"),
    ("a.tsv", "en_raw\tyo_raw\n" + GREETINGS_TSV, {}, "--header 1 and --columns"),
    ("a.tsv", "English Word\tYoruba Meaning\n" + GREETINGS_TSV, {}, "no column for Hausa"),
    ("a.tsv", "id\ttext\n1\tHi\n", {}, r"id \| text"),
    ("a.tsv", "English\tlabel\nHi\tgood\n", {}, r"English \| label"),
    ("a.jsonl", '{"id": "1", "en": "Hi"}', {}, "no column for Hausa"),
    ("ha-en.tsv", GREETINGS_TSV, {}, "its name puts Hausa first"),
    ("a.en", "Hi, you\nBye, you\n", {}, "two line-aligned files"),
    ("a.csv", "a,b;c\nd,e;f\n", {}, "--separator"),
    ("a.csv", 'en,ha\nHi,Sannu\n"Bye,Sai anjima\n', {}, "line 3: a quoted cell is not closed"),
    ("a.csv", "en,ha\nHi,Sannu\n1,000,dubu\n", {}, "line 3: has more cells"),
    ("a.csv", "sl,tl,src,trg\nen,ha,Hi,Sannu\nen,zu,Hi,Sawubona\n", {}, "line 3: .*--other-languages skip"),
    ("a.csv", "sl,tl,src,trg\nen,zu,Hi,Sawubona\n", {"other_languages": "skip"}, "no row is labelled"),
    ("a.jsonl", encode_jsonl(GREETINGS * 600) + b'{"translation": \n', {}, "line 1201: is not valid JSON"),
    ("a.jsonl", encode_jsonl(GREETINGS) + b'{"translation": "Hi"}\n', {}, "line 3: "),
    ("a.jsonl", encode_jsonl(GREETINGS) + b'{"translation": {"EN": "Hi", "HA": "Sannu"}}\n', {}, "several columns"),
    ("a.jsonl", '{"en": "a", "ha": "b"}\n{"en": "\\udc00", "ha": "b"}', {}, "line 2: has an unpaired surrogate"),
    ("a.jsonl", '{"en": "a", "en": "b", "ha": "c"}', {}, "occurs twice"),
    ("a.jsonl", '{"en": ["a", "b"], "ha": ["c"]}', {}, "line 1: .*different lengths"),
    ("a.jsonl", '{"en": ' + "[" * 100_000, {}, "line 1: is not valid JSON"),
    ("a.tmx", encode_tmx(GREETINGS)[:-9], {}, "line 4: is not well-formed"),
    ("a.tmx", '<!DOCTYPE tmx [<!ENTITY e SYSTEM "a.tsv">]><tmx>&e;</tmx>', {}, "entity 'e'"),
    ("a.tmx", '<!DOCTYPE tmx SYSTEM "a.dtd"><tmx>&nbsp;</tmx>', {}, "entity 'nbsp'"),
    ("a.tmx", "<tmx>" + "<hi>" * 1000, {}, "nested"),
    ("a.xml", "<html/>", {}, "neither TMX nor XLIFF"),
    ("a.xliff", encode_xliff(GREETINGS).replace(b'"ha"', b'"zu"'), {}, "labelled 'en' and 'zu'"),
    ("a.zip", make_zip({"a.tsv": GREETINGS_TSV, "b.tsv": GREETINGS_TSV}), {}, "holds several files"),
    ("a.zip", make_zip({"a.tsv": GREETINGS_TSV}, zipfile.ZIP_BZIP2), {}, "other than deflate"),
    ("a.xlsx", make_zip({"x.xml": '<!DOCTYPE a [<!ENTITY e "e">]><a>&e;</a>'}), {}, "entity 'e'"),
    ("a.xlsx", encode_xlsx(GREETINGS), {"sheet": "Terms"}, "no sheet 'Terms'"),
    ("a.7z", b"", {}, "Extract it"),
    ("a.tar.gz", b"x", {}, "cannot be read"),
    ("a.csv", "english,translation,source\nHi,Sannu,bible\n", {}, "could be English: 'english', 'source'"),
    ("a.csv", "en,ha,split\nHi,Sannu,train\n", {"split": "test"}, "--split is only for hf"),
    ("a.jsonl", '{"en": "Hi", "ha": "Sannu"}', {"sheet": "2"}, "--sheet is only for xlsx"),
    *[
        (f"a.tsv.{suffix}", compress(GREETINGS_TSV.encode())[:-6], {}, "cannot be read")
        for suffix, compress in COMPRESSORS.items()
    ],
]


@pytest.mark.parametrize(("name", "content", "layout", "message"), INVALID_FILES, ids=range(len(INVALID_FILES)))
def test_errors_name_the_file_and_the_cause(write_file, name, content, layout, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_rows(write_file(name, content), **layout)


@pytest.mark.parametrize("header", ["english,translation,language", "src,tgt,lang", "english,text,tgt_lang"])
@pytest.mark.parametrize(
    ("label", "other_label"), [("ha", "yo"), ("Hausa", "Yoruba"), ("en-ha", "en-yo"), ("ha-NG", "ha-Arab")]
)
def test_one_label_for_both_sides_is_checked(write_file, header, label, other_label):
    file = write_file("many.csv", f"{header}\nHi,Sannu,{label}\nHi,Bawo,{other_label}\nBye,Sai anjima,\n")
    assert read_rows(file, other_languages="skip") == GREETINGS
    with pytest.raises(UserError, match=f"line 3: a row is labelled '{other_label}'"):
        read_rows(file)


def test_header_option_is_rejected_for_plain_lines(write_file):
    with pytest.raises(UserError, match="--header is only for"):
        read_rows(write_file("b.en", "English\nHi\n"), write_file("b.ha", "Hausa\nSannu\n"), header=1)


def test_moses_files_are_split_only_at_line_feeds(write_file):
    english, hausa = write_file("m.en", "\ufeffa\x0cb\u2028c\r\n\r\nd\te\x85f\rg"), write_file("m.ha", "1\n2\n3\n")
    expected = [(1, 1, "a\x0cb\u2028c", "1"), (2, 2, "", "2"), (3, 3, "d\te\x85f\rg", "3")]
    for order in ([english, hausa], [hausa, english]):
        [batch] = read_pairs(order, "en", "ha")
        assert batch.rows() == expected
        assert batch.schema == {"row": pl.UInt32, "line": pl.UInt32, "src": pl.String, "tgt": pl.String}
    with pytest.raises(UserError, match=r"m\.en has 3 lines and .*n\.ha has 4"):
        read_rows(english, write_file("n.ha", "1\n2\n3\n4\n"))


def test_zip_members_are_addressed_by_path(write_file):
    archive = write_file("m.zip", make_zip({"x/left": "Hi\nBye\n", "x/right": "Sannu\nSai anjima\n"}))
    assert read_rows(archive / "x/left", archive / "x/right") == GREETINGS
    assert source_digest(archive / "x/left") != source_digest(archive / "x/right")
    with pytest.raises(UserError, match="no such file in the archive"):
        read_rows(archive / "../m.zip/other")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "a, b\tc\n\ntext\n", [(1, "a, b\tc"), (2, ""), (3, "text")]),
        ("a.csv", 'id,Text\n1,"a\n\nb"\n2,c\n', [(2, "a\n\nb"), (5, "c")]),
        ("a.csv", "text\nSannu, aboki\nTo, na gode\n", [(2, "Sannu, aboki"), (3, "To, na gode")]),
        ("a.tsv", "en\tha\n" + GREETINGS_TSV, [(2, "Sannu"), (3, "Sai anjima")]),
        ("a.jsonl", '{"url": "u", "text": "a\\nb"}\n\n{"text": "c"}', [(1, "a\nb"), (3, "c")]),
        ("a.xliff", encode_xliff(GREETINGS), [(1, "Sannu"), (1, "Sai anjima")]),
        ("a.parquet", encode_parquet(GREETINGS), [(None, "Sannu"), (None, "Sai anjima")]),
    ],
    ids=range(7),
)
def test_monolingual_text_is_read_with_line_numbers(write_file, name, content, expected):
    assert pl.concat(read_texts(write_file(name, content), "ha")).select("line", "src").rows() == expected


@pytest.mark.parametrize(
    ("value", "style", "text"),
    [
        (12.0, None, "12"),
        (20240101123, None, "20240101123"),
        (7, "000", "007"),
        (0.125, "0.0%", "12.5%"),
        (2.5, "0", "3"),
        (0.125, "0%", "13%"),
        (1234567, "#,##0", "1,234,567"),
        (True, None, "TRUE"),
        (datetime(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
        (datetime(2024, 2, 1, 9, 30), None, "2024-02-01 09:30"),
        (time(9, 30), None, "09:30"),
    ],
)
def test_xlsx_values_are_formatted_as_displayed(write_file, value, style, text):
    assert read_rows(write_file("a.xlsx", encode_xlsx([(value, "x")], style))) == [(text, "x")]


def test_a_single_column_sheet_is_skipped(tmp_path):
    workbook = Workbook()
    workbook.active.append(["Read me first"])
    table = workbook.create_sheet("Pairs")
    for row in GREETINGS:
        table.append(row)
    workbook.save(tmp_path / "a.xlsx")
    assert read_rows(tmp_path / "a.xlsx") == GREETINGS


def test_size_limits_are_enforced(write_file, monkeypatch):
    oversized_line = b"x" * (streams.MAX_RECORD_BYTES + 2 * streams.BLOCK_BYTES)
    for name, start, message in [
        ("a.tsv", GREETINGS_TSV, "line 3: the line"),
        ("a.tmx", "<tmx><tu>", "line 1: a unit"),
    ]:
        with pytest.raises(UserError, match=f"{message} is longer than the limit"):
            read_rows(write_file(f"{name}.zst", COMPRESSORS["zst"](start.encode() + oversized_line)))
    limits = [(xml_formats, "MAX_XML_ELEMENTS"), (xml_formats, "MAX_WORKBOOK_BYTES"), (read, "MAX_TEST_SET_BYTES")]
    for module, limit in limits:
        with monkeypatch.context() as patch, pytest.raises(UserError, match="more than the limit"):
            patch.setattr(module, limit, 20)
            read_sentences(write_file("a.xlsx", encode_xlsx(GREETINGS)))


@pytest.mark.parametrize("file_format", ENCODERS)
def test_batch_boundaries_do_not_depend_on_the_format(write_file, monkeypatch, file_format):
    monkeypatch.setattr(read, "BATCH_BYTES", 100)
    monkeypatch.setattr(streams, "BLOCK_BYTES", 64)
    rows = [("x" * (95 if i == 5 else 4), f"{i:02}") for i in range(12)]
    batches = list(read_pairs([write_file(f"a.{file_format}", ENCODERS[file_format](rows))], "en", "ha", batch_rows=4))
    assert [len(batch) for batch in batches] == [4, 2, 4, 2]
    assert pl.concat(batches).drop("line").rows() == [(i, *row) for i, row in enumerate(rows, 1)]


def test_hugging_face_data_sets_are_read_from_disk_and_by_commit(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setenv("AFRISLM_MIRROR", str(tmp_path / "mirror"))
    train = datasets.Dataset.from_list([{"translation": {"en": a, "ha": b}} for a, b in GREETINGS])
    datasets.DatasetDict(train=train, test=train.select([1])).save_to_disk(tmp_path / "saved")
    assert read_rows(tmp_path / "saved", split="train") == GREETINGS
    assert len(read_sentences(tmp_path / "saved")) == 6
    assert len({source_digest(tmp_path / "saved", Layout(split=name)) for name in ("train", "test")}) == 2
    with pytest.raises(UserError, match="--split"):
        read_rows(tmp_path / "saved")

    repo, words = tmp_path / "repo", [("NA", "007"), ("null", "1.50")]
    repo.mkdir()
    (repo / "words.csv").write_bytes(encode_csv(words))
    (repo / "README.md").write_text("---\nconfigs:\n- config_name: words\n  data_files: words.csv\n---\n")
    assert read_rows(repo, config="words") == words

    calls, builder = [], datasets.load_dataset_builder

    def load_local_builder(name, config, revision, **options):
        calls.append((name, revision))
        return builder(str(repo), config, **options)

    monkeypatch.setattr(datasets, "load_dataset_builder", load_local_builder)
    monkeypatch.setattr("huggingface_hub.HfApi.dataset_info", lambda *_, revision: SimpleNamespace(sha=revision * 20))
    assert read_rows("hf://datasets/org/set@ab", config="words", split="train") == words
    assert calls == [("org/set", source_digest("hf://datasets/org/set@ab"))] == [("org/set", "ab" * 20)]


TEXT_FRAGMENTS = [*"aọ̀ሰ😀 \t\n\r\",;|\\<&'\x85\u2028\ufeff", '""', "NA", "null", "007", "]]>"]
cells = st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=6).map("".join).filter(lambda text: "\r\n" not in text)
tables = st.lists(st.tuples(cells, cells).filter(lambda row: "".join(row).strip()), min_size=1, max_size=8)


@pytest.mark.parametrize("file_format", ENCODERS)
@given(rows=tables, block_bytes=st.sampled_from([7, 1 << 20]))
def test_special_characters_round_trip(write_file, file_format, rows, block_bytes):
    if file_format == "xlsx":
        rows = [(a.replace("\r", ""), b.replace("\r", "")) for a, b in rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "BLOCK_BYTES", block_bytes)
        patch.setattr(xml_formats, "BLOCK_BYTES", block_bytes)
        assert (
            read_rows(
                write_file(f"a.{file_format}", ENCODERS[file_format](rows)),
                quoting="csv" if file_format == "tsv" else None,
            )
            == rows
        )


@given(rows=tables)
def test_quoted_tsv_round_trips_or_raises(write_file, rows):
    try:
        assert read_rows(write_file("a.tsv", encode_csv(rows, "\t"))) == rows
    except UserError as error:
        assert "--quoting" in str(error)


@given(rows=tables, block_bytes=st.sampled_from([3, 1 << 20]))
def test_moses_lines_round_trip(write_file, rows, block_bytes):
    rows = [("x", "y")] + [tuple(text.replace("\n", "").rstrip("\r") for text in row) for row in rows]
    paths = [write_file(f"side{i}", "".join(f"{row[i]}\n" for row in rows)) for i in (0, 1)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "BLOCK_BYTES", block_bytes)
        assert read_rows(*paths) == rows


@given(rows=tables)
def test_json_fast_path_equals_the_reference_path(write_file, rows):
    path = write_file("a.jsonl", encode_jsonl(rows).replace(b"}}\n", b"}}\n\n", 1))
    fast = pl.concat(read_pairs([path], "en", "ha"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_parse_with_arrow", lambda *_: None)
        assert pl.concat(read_pairs([path], "en", "ha")).equals(fast)


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(len(data) + 1)
        data[offset : offset + rng.choice([0, 1, 1, 1, 5, 10_000])] = rng.choice(
            [rng.randbytes(1), *b'" \n \t , [ { <'.split(b" ")]
        )
    return bytes(data)


@pytest.mark.parametrize("file_format", [*ENCODERS, "zip", *(f"tsv.{suffix}" for suffix in COMPRESSORS)])
def test_corrupt_files_give_rows_or_a_user_error(write_file, file_format, iteration_count=40):
    base, _, suffix = file_format.partition(".")
    data = (
        make_zip({"a.csv": encode_csv(GREETINGS)})
        if file_format == "zip"
        else ENCODERS[base]([*GREETINGS, ('"a"', "b\nc")])
    )
    data, rng = COMPRESSORS[suffix](data) if suffix else data, random.Random(file_format)
    for _ in range(iteration_count):
        path = write_file(f"a.{file_format}", mutate_bytes(data, rng))
        try:
            assert all(isinstance(text, str) for row in read_rows(path) for text in row)
            assert not read_sentences(path).null_count()
        except UserError as error:
            assert path.name in str(error)


PROSE = [("When rain came, 1,000 farmers left.", "Da ruwa ya zo, manoma sun tafi."), ("It rose, fast.", "Ya cika.")]
SENTENCES = {text for row in PROSE for text in row}


def format_prose(form):
    return "".join(form.format(*row) + "\n" for row in PROSE)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", format_prose("{}\n{}")),
        ("a.csv", "text\n" + format_prose("{}\n{}") + '"Go," he said.\n"Never closed\n'),
        ("a.csv", format_prose("{},{}")),
        ("a.csv", "en,ha,note\n" + format_prose("{},{}")),
        ("a.csv", format_prose("{};{}")),
        ("a.csv", 'en,ha\n"Open,x\n' + format_prose('"{}","{}"')),
        ("a.tsv", format_prose('"{}"\t{}')),
        ("a.tsv", format_prose("{}\t{}") + "English\tHausa\tNotes\n"),
        ("a.tsv", format_prose("{}\t{}") + "English, Hausa, Yoruba, Igbo, Zulu\tHarsuna\n"),
        ("a.tsv", "id\tlabel\n" + format_prose("{}\t{}")),
        ("a.txt", format_prose("{} ||| {}")),
        ("a.parquet", encode_parquet([(a.encode(), b.encode()) for a, b in PROSE])),
    ],
    ids=range(12),
)
def test_every_sentence_of_a_test_set_is_extracted(write_file, name, content):
    assert set(read_sentences(write_file(name, content))) >= SENTENCES


@pytest.mark.parametrize("file_format", ["csv", "tsv"])
@given(rows=tables, block_bytes=st.sampled_from([7, 1 << 20]))
def test_test_sentences_with_special_characters_are_extracted(write_file, file_format, rows, block_bytes):
    rows = [(f"x{a}", f"{b}y") for a, b in rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "BLOCK_BYTES", block_bytes)
        sentences = set(read_sentences(write_file(f"a.{file_format}", ENCODERS[file_format](rows))))
    assert {text for row in rows for text in row} <= sentences


def test_metadata_is_excluded_from_test_sentences(tmp_path):
    frame = pl.DataFrame({"id": "a7", "en": "Hi", "ha": "Sannu", "line": "Bye", "domain": "news", "URL": "x.org/a"})
    frame.write_csv(tmp_path / "a.csv")
    frame.write_csv(tmp_path / "a.txt", separator="\t")
    frame.write_ndjson(tmp_path / "a.jsonl")
    frame.with_columns(sound=pl.lit(b"\xff\x00")).write_parquet(tmp_path / "a.parquet")
    workbook = Workbook()
    hidden = workbook.create_sheet("Old")
    hidden.sheet_state = "hidden"
    for row in (frame.columns, frame.row(0)):
        hidden.append(row)
    workbook.save(tmp_path / "a.xlsx")
    for path in tmp_path.iterdir():
        assert set(read_sentences(path)) & {*frame.row(0), "en", "ha", "domain"} == {"Hi", "Sannu", "Bye"}, path


@pytest.mark.parametrize(("name", "content"), [("a.tsv", "en\tha\n"), ("a.txt", "\n \n"), ("a.jsonl", '{"id": 1}')])
def test_a_test_set_without_sentences_raises(write_file, name, content):
    with pytest.raises(UserError, match="holds no sentence"):
        read_sentences(write_file(name, content))


def write_two_files(directory, names):
    for name, text in zip(names.split(), ("first", "second"), strict=True):
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)
    return [directory / name for name in names.split()]


@pytest.mark.parametrize(
    ("names", "swapped"),
    [
        ("c_ha.txt c_en.txt", True),
        ("ha/train.txt en/train.txt", True),
        ("newsHausa.txt all-english.txt", True),
        ("en_ha_ha.txt en_ha_en.txt", True),
        ("ha-en.src ha-en.ref", True),
        ("ha-en.ref ha-en.src", False),
        ("ha/train.en en/train.ha", False),
        ("hausa.src hausa.tgt", False),
        ("a.txt src.txt", False),
        ("to/new_test.txt so/my_data.txt", False),
        ("ben/a.txt dan/a.txt", False),
        ("train.en train_fin.txt", False),
        ("tmp_ha_x1/a.txt tmpq_so_z/b.txt", False),
    ],
)
def test_file_names_determine_the_order_of_two_files(tmp_path, names, swapped):
    paths = write_two_files(tmp_path, names)
    assert read_rows(*paths) == [("second", "first") if swapped else ("first", "second")]
    assert read_rows(*paths, columns="1,2") == [("first", "second")]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a.tgt a.src", "target first.*--columns 2,1"),
        ("eng_Latn.dev yor_Latn.dev", "Yoruba, not Hausa.*--other-languages keep"),
        ("en/a.txt yo/a.txt", "Yoruba, not Hausa"),
        ("en-yo.src en-yo.tgt", "Yoruba, not Hausa"),
        ("a.en b.en", "English, not Hausa"),
    ],
)
def test_file_names_that_contradict_the_languages_raise(tmp_path, names, message):
    paths = write_two_files(tmp_path, names)
    with pytest.raises(UserError, match=message):
        read_rows(*paths)
    assert read_rows(*paths, columns="2,1") == [("second", "first")]


@pytest.mark.parametrize(
    "name", ["my_data", "new_test", "so_it_is", "news_en_fin", "en_ha_yo", "ha_NG", "ha_et", "to_ha", "en_to_ha", "src"]
)
def test_ambiguous_file_names_are_ignored(write_file, name):
    assert read_rows(write_file(f"{name}.tsv", GREETINGS_TSV)) == GREETINGS
    assert len(pl.concat(read_texts(write_file(f"{name}.txt", GREETINGS_TSV), "ha"))) == 2


def test_the_file_name_check_can_be_overridden(write_file):
    table, english, yoruba = (
        write_file("en_yo.tsv", GREETINGS_TSV),
        write_file("o.en", "Hi"),
        write_file("o.yo", "Sannu"),
    )
    assert read_rows(table, other_languages="keep") == read_rows(table, columns="1,2") == GREETINGS
    assert (
        read_rows(table, langs=("en", "ijc"))
        == read_rows(write_file("en_ber-Latn.tsv", GREETINGS_TSV), langs=("en", "ber-Latn"))
        == GREETINGS
    )
    assert (
        read_rows(yoruba, english, other_languages="keep")
        == read_rows(english, yoruba, langs=("en", "ijc"))
        == GREETINGS[:1]
    )
    with pytest.raises(UserError, match="Yoruba, not Hausa"):
        list(read_texts(yoruba, "ha"))
    assert len(next(read_texts(yoruba, "ha", Layout(other_languages="keep")))) == 1


def test_an_ambiguous_nested_text_column_raises(write_file):
    with pytest.raises(UserError, match=r"It has: 'answer\.text', 'context'.*--columns"):
        list(read_texts(write_file("a.jsonl", '{"answer": {"text": ["a"]}, "context": "b"}'), "zu"))
    for record in ('{"answer": {"text": "a"}, "content": "b"}', '{"id": 1, "data": {"text": "b", "by": "a"}}'):
        assert next(read_texts(write_file("a.jsonl", record), "zu"))["src"].to_list() == ["b"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_selects_the_encoding(write_file, encoding):
    rows = [("Peace 😀", "ሊ ƙasa"), *GREETINGS]
    json_array = json.dumps([{"en": src, "ha": tgt} for src, tgt in rows], ensure_ascii=False).encode()
    contents = {"a.tsv": encode_csv(rows, "\t"), "a.txt": encode_jsonl(rows), "a.json": json_array}
    for name, content in contents.items():
        text = content.decode()
        path = write_file(name, f"\ufeff{text}".encode(encoding))
        assert read_rows(path) == rows
        for chunk_bytes in (1, 2, 5):
            assert "".join(streams.read_text_chunks(ReadRequest(str(path)), chunk_bytes)) == text


@pytest.mark.parametrize(
    ("content", "error_type"),
    [("en\tzu\nHi\tSawubona\n", ColumnError), ('"Hi"\t"Sannu"\n', ReadOptionError), ("", UserError)],
)
def test_the_error_type_tells_whether_an_option_can_resolve_it(write_file, content, error_type):
    path = write_file("a.tsv", content)
    with pytest.raises(UserError) as raised:
        read_rows(path)
    error = pickle.loads(pickle.dumps(raised.value))  # errors cross process boundaries
    assert type(error) is error_type and str(error) == str(raised.value)
    if isinstance(error, ReadOptionError):
        assert error.file == str(path) and "--" not in error.problem and "--" in str(error)


def test_read_frame_equals_the_concatenated_batches(write_file):
    path, layout = write_file("a.csv", "1,Sannu,Hi\n2,Sai anjima,Bye\n"), Layout(columns="3,2")
    frame = read_frame(path, "English", "ha", layout)
    assert frame.select("src_lang", "tgt_lang", "src", "tgt").rows() == [("eng", "hau", *row) for row in GREETINGS]
    assert frame.drop("src_lang", "tgt_lang").equals(pl.concat(read_pairs(path, "en", "ha", layout, 1)).drop("line"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"files": pl.DataFrame({"src": ["Hi"], "tgt": ["Sannu"]})}, "`files` must be a path.*got DataFrame"),
        ({"files": None}, "`files` must be a path.*got NoneType"),
        ({"files": []}, "got 0 files"),
        ({"layout": {"columns": "1,2"}}, "`layout` must be a `Layout`"),
        ({"batch_rows": 0}, "`batch_rows` must be a positive integer, got 0"),
    ],
)
def test_invalid_arguments_name_the_parameter(write_file, arguments, message):
    with pytest.raises(UserError, match=message):
        list(read_pairs(**{"files": write_file("a.tsv", GREETINGS_TSV), "src": "en", "tgt": "ha"} | arguments))
