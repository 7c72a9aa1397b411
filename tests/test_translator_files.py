"""Files from CAT tools, spreadsheets, WMT and archives: what is text, what is markup and what is a placeholder."""

import gzip
import io
import json
import tarfile
import warnings
import zipfile
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook
from sacrebleu.dataset.wmt_xml import WMTXMLDataset

from afrislm.corpus import streams
from afrislm.corpus.read import Layout, read_pairs, read_sentences, read_texts, resolve_placeholders
from afrislm.errors import UserError
from afrislm.evaluate.api import evaluate_files, evaluate_translations
from afrislm.evaluate.metrics import read_segments

PAIRS = [("Rain fell.", "An yi ruwa."), ("Come in.", "Shigo.")]
ENGLISH, HAUSA = ("".join(f"{text}\n" for text in side) for side in zip(*PAIRS, strict=True))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write_file(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def write_archive(name, members):
    members = {member: data.encode() if isinstance(data, str) else data for member, data in members.items()}
    if name.endswith(".zip"):
        with zipfile.ZipFile(name, "w") as archive:
            for member, data in members.items():
                archive.writestr(member, data)
        return name
    with tarfile.open(name, "w:" + name.rpartition(".")[2].replace("tgz", "gz").replace("tar", "")) as archive:
        for member, data in members.items():
            info = tarfile.TarInfo(member)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return name


def read_rows(*paths, langs=("en", "ha"), **layout):
    return [row for batch in read_pairs(paths, *langs, Layout(**layout)) for row in batch.select("src", "tgt").rows()]


def write_xliff(unit, header=""):
    languages = 'source-language="en" target-language="ha"'
    return write_file("a.xlf", f"<xliff><file {languages}>{header}<trans-unit>{unit}</trans-unit></file></xliff>")


def write_xliff2(unit):
    return write_file("a.xlf", f'<xliff srcLang="en" trgLang="ha"><file><unit>{unit}</unit></file></xliff>')


def mark_sentences(*texts):
    return " ".join(f'<mrk mtype="seg" mid="{mid}">{text}</mrk>' for mid, text in enumerate(texts, 1))


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("a<ph>&lt;BR /&gt;</ph>b", "a b"),
        ("a<ept>&lt;/li&gt;</ept>b", "a b"),
        ("a<ph>&lt;w:tab/&gt;</ph>b", "a b"),
        (r"a<ut>{\line }</ut>b", "a b"),
        (r"a<ph>\n</ph>b", "a b"),
        ('a<ph>&lt;mq:ch val="\t" /&gt;</ph>b', "a b"),
        ('a<ph>&lt;mq:rxt val="&amp;lt;br&amp;gt;"/&gt;</ph>b', "a b"),
        ('a<x ctype="x-html-br"/>b', "a b"),
        ('a<g ctype="x-html-p">b</g>c', "a b c"),
        ("a<ph>&amp;nbsp;</ph>b", "a\xa0b"),
        ("sa<ph>&amp;#x27;</ph>a", "sa'a"),
        (r"sa<ph>\rquote </ph>a", "sa’a"),
        (r"caf<ph>\'e9</ph>", "café"),
        ("a<bpt>&lt;b&gt;</bpt>b<ept>&lt;/b&gt;</ept>c", "abc"),
        (r"a<bpt>{\plain\i </bpt>b<ept>}</ept>c", "abc"),
        ('a<ph>&lt;link href="p"&gt;</ph>b', "ab"),
        ('a <mrk mtype="x-sdl-deleted">old<g>er</g><x ctype="lb"/></mrk><mrk mtype="x-sdl-added">new</mrk>', "a new"),
        ('<mrk mtype="x-mq-tc" mq:tctype="del">old</mrk><mrk mtype="x-mq-tc" mq:tctype="ins">new</mrk>', "new"),
        ('<mrk mtype="x-sdl-feedback-deleted">old</mrk><mrk mtype="x-sdl-comment">new</mrk>', "new"),
    ],
)
def test_inline_elements_give_the_displayed_text(markup, expected):
    assert read_rows(write_xliff(f"<source>x</source><target>{markup}</target>")) == [("x", expected)]
    tmx = f'<tmx><tu><tuv xml:lang="ha"><seg>{markup}</seg></tuv></tu></tmx>'
    assert read_sentences(write_file("a.tmx", tmx)).to_list() == [expected]


def test_native_codes_are_resolved_by_reference():
    codes = '<originalData><data id="a">&lt;p&gt;</data><data id="b">&amp;apos;</data></originalData>'
    segment = '<source>a<pc dataRefStart="a">b</pc>c</source><target>sa<ph dataRef="b"/>a</target>'
    assert read_rows(write_xliff2(f"{codes}<segment>{segment}</segment>")) == [("a b c", "sa'a")]
    header = '<tag-defs><tag id="1"><ph>&lt;br/&gt;</ph></tag><tag id="2"><bpt>&lt;i&gt;</bpt></tag></tag-defs>'
    assert read_rows(write_xliff('<source>a<x id="1"/>b<g id="2">c</g></source>', header)) == [("a bc", "")]


@pytest.mark.parametrize(
    ("attributes", "is_kept"),
    [
        ("", True),
        ('state="new"', True),
        ('state="needs-review-translation"', True),
        ('state="translated" state-qualifier="fuzzy-match"', True),
        ('state="needs-translation"', False),
        ('state="needs-adaptation"', False),
        ('state="needs-l10n"', False),
        ('state="needs-review-translation" state-qualifier="fuzzy-match"', False),
    ],
)
def test_stale_targets_are_empty_except_in_test_sets(attributes, is_kept):
    file = write_xliff(f"<source>Come in.</source><target {attributes}>Shigo.</target>")
    assert read_rows(file) == [("Come in.", "Shigo." if is_kept else "")]
    assert pl.concat(read_texts(file, "ha"))["src"].to_list() == ["Shigo." if is_kept else ""]
    assert "Shigo." in read_sentences(file)


def test_stale_xliff2_segment_is_empty():
    segment = '<segment state="initial" subState="poedit:fuzzy"><source>a</source><target>b</target></segment>'
    assert read_rows(write_xliff2(segment)) == [("a", "")]


def test_segmented_paragraph_gives_one_row_per_sentence():
    source = f"<source>A. B. C.</source><seg-source>{mark_sentences('A.', 'B.', 'C.')}</seg-source>"
    status = '<sdl:seg-defs><sdl:seg id="3" conf="Draft" origin="tm" percent="80"/></sdl:seg-defs>'
    file = write_xliff(f"{source}<target>{mark_sentences('X.', '', 'Z.')}</target>{status}")
    assert read_rows(file) == [("A.", "X."), ("B.", ""), ("C.", "")]
    assert {"A. B. C.", "B.", "Z."} <= set(read_sentences(file))
    file = write_xliff(f"{source}<target>{mark_sentences('X.')}</target>")
    assert read_rows(file) == [("A.", "X."), ("B.", ""), ("C.", "")]
    assert read_rows(write_xliff(f"{source}<target>X. Y. Z.</target>")) == [("A. B. C.", "X. Y. Z.")]


LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 77\n"


@pytest.mark.parametrize("name", ["a.ha", "a.csv", "a.json", "a.parquet", "a.xlsx", "a.tmx", "a.po", "a.gz", "a.tgz"])
def test_lfs_pointer_is_rejected_in_every_format(name):
    write_file(name, LFS_POINTER)
    for read in (read_rows, read_sentences):
        with pytest.raises(UserError, match=f"{name}: is a Git LFS pointer.*git lfs pull"):
            read(name)


def test_lfs_pointer_is_rejected_on_every_route(working_directory):
    write_file("a.ha", LFS_POINTER)
    write_archive("clone.zip", {"a.en": ENGLISH, "a.ha": LFS_POINTER})
    (working_directory / "clone").mkdir()
    write_file("clone/test.csv", LFS_POINTER)
    for read in (
        lambda: read_rows(write_file("a.en", "a\nb\nc\n"), "a.ha"),
        lambda: read_rows("clone.zip"),
        lambda: read_rows(write_file("a.zip", LFS_POINTER)),
        lambda: read_sentences("clone.zip"),
        lambda: read_sentences("clone"),
        lambda: evaluate_files("a.en", "a.ha"),
    ):
        with pytest.raises(UserError, match="Git LFS pointer"):
            read()


def test_spreadsheet_errors_are_empty_and_hashtags_are_text():
    errors, texts = ["#N/A", "#NAME?", "#DIV/0!", " #VALEUR! ", "Err:508"], ["#EndSARS!", "#NAME", "#N/A means none"]
    workbook = Workbook()
    for row in [("en", "ha"), *(("x", text) for text in errors + texts)]:
        workbook.active.append(row)
    workbook.save("a.xlsx")
    assert [tgt for _, tgt in read_rows("a.xlsx")] == [""] * len(errors) + texts
    assert read_rows(write_file("a.en", "#REF!\n"), write_file("a.ha", "To\n")) == [("", "To")]


def test_nan_side_is_empty():
    records = [{"en": "Rain", "ha": "Ruwa"}, {"en": "Sun", "ha": float("nan")}]
    assert read_rows(write_file("a.jsonl", "\n".join(map(json.dumps, records)))) == [("Rain", "Ruwa"), ("Sun", "")]
    assert read_rows(write_file("a.json", json.dumps(records))) == [("Rain", "Ruwa"), ("Sun", "")]
    pl.DataFrame({"en": ["NaN"], "ha": [float("nan")]}).write_parquet("a.parquet")
    assert read_rows("a.parquet") == [("NaN", "")]


def test_overlapping_verse_ranges_are_joined():
    english, hausa = "A\nB C\n<range>\nD\nE\n\n", "a b\n<range>\nc\nd\ne f\n<range>\n"
    expected = [("A B C", "a b c"), ("", ""), ("", ""), ("D", "d"), ("", "e f"), ("", "")]
    assert read_rows(write_file("a.en", english), write_file("a.ha", hausa)) == expected
    assert "<range>" not in pl.concat(read_texts("a.ha", "ha"))["src"]


@given(st.lists(st.tuples(*[st.sampled_from(["a", " ", "<range>", "#N/A"])] * 2), min_size=1, max_size=6))
def test_placeholders_do_not_depend_on_block_boundaries(rows):
    frame = pl.DataFrame(rows, ["src", "tgt"], orient="row")
    whole = pl.concat(resolve_placeholders([frame]))
    assert whole.equals(pl.concat(resolve_placeholders(frame.iter_slices(1))))
    assert len(whole) == len(rows)
    assert not any("<" in text or "#" in text for row in whole.rows() for text in row)


PO_FILE = r"""# A comment
msgid ""
msgstr ""
"Language: ha_NG\n"
"PO-Revision-Date: last week\n"
"Plural-Forms: nplurals=2; plural=n != 1;\n"

msgctxt "door"
msgid "Come "
"\"in\"."
msgstr "Shigo."

#, fuzzy
msgid "Go out."
msgstr "Zauna."

msgid "A day"
msgid_plural "Days"
msgstr[0] "Kwana"
msgstr[1] "Kwanaki"

#~ msgid "Old"
#~ msgstr "Tsoho"
"""


@pytest.mark.parametrize("name", ["a.po", "messages.txt"])
def test_po_entries_are_read(name):
    expected = [('Come "in".', "Shigo."), ("Go out.", ""), ("A day", "Kwana"), ("Days", "Kwanaki")]
    assert read_rows(write_file(name, PO_FILE)) == expected
    assert read_rows(name, langs=("ha", "en")) == [row[::-1] for row in expected]
    for side, lang in enumerate(("en", "ha")):
        assert pl.concat(read_texts(name, lang))["src"].to_list() == [row[side] for row in expected]
    assert set(read_sentences(name)) == {text for row in expected for text in row if text} | {"Zauna."}
    with pytest.raises(UserError, match="labelled"):
        read_rows(name, langs=("en", "yo"))


def test_po_without_a_language_has_english_ids_and_errors_give_the_line():
    assert read_rows(write_file("a.po", 'msgid "Rain"\nmsgstr "Ruwa"\n'), langs=("ha", "en")) == [("Ruwa", "Rain")]
    for line in ("Ruwa", 'msgstr "Ruwa', 'msgstr "Ruwa" ne', 'msgtext "Ruwa"'):
        with pytest.raises(UserError, match="line 2: is not a valid PO file"):
            read_rows(write_file("a.po", f'msgid "Rain"\n{line}\n'))


WMT_XML = """<?xml version="1.0"?><dataset id="t"><collection id="general">
<doc id="d1" origlang="en"><src lang="en"><p><seg id="1">Salt &amp; oil</seg><seg id="2">Skipped</seg></p></src>
<ref lang="ha" translator="A"><p><seg id="1">Gishiri da mai</seg></p></ref>
<hyp lang="ha" system="S"><p><seg id="1">Gishiri</seg><seg id="2">Babu</seg></p></hyp></doc>
<doc id="d2" origlang="en"><src lang="en"><p><seg id="1">Come in.</seg></p></src>
<ref lang="ha" translator="A"><p><seg id="1">Shigo.</seg></p></ref>
<hyp lang="ha" system="S"><p><seg id="1">Shigo.</seg></p></hyp></doc>
<doc id="d3" origlang="en" testsuite="x"><src lang="en"><p><seg id="1">Suite</seg></p></src></doc>
</collection></dataset>"""


def test_wmt_xml_equals_sacrebleu():
    expected = WMTXMLDataset._unwrap_wmt21_or_later(write_file("t.xml", WMT_XML))
    assert read_rows("t.xml") == list(zip(expected["src"], expected["ref:A"], strict=True))
    assert read_rows("t.xml", langs=("ha", "en")) == list(zip(expected["ref:A"], expected["src"], strict=True))
    for role, key in {"src": "src", "ref": "ref:A", "hyp": "S"}.items():
        assert read_segments("t.xml", role=role) == expected[key]
    assert set(read_sentences("t.xml")) == {*expected["src"], *expected["ref:A"], "Skipped", "Suite"}
    expected_score = evaluate_translations(expected["S"], expected["ref:A"])["score"][0]
    assert evaluate_files("t.xml", "t.xml", "t.xml").metrics["score"][0] == expected_score


def test_wmt_xml_with_two_references_warns_unless_one_is_selected():
    second = '<ref lang="ha" translator="B"><seg id="1">Ka shigo.</seg></ref>'
    write_file("t.xml", WMT_XML.replace('</doc>\n<doc id="d3"', f'{second}</doc><doc id="d3"'))
    with pytest.warns(UserWarning, match="Only ref:A is read"):
        assert read_rows("t.xml")[1] == ("Come in.", "Shigo.")
    assert read_rows("t.xml", columns="src,ref:B") == [("Salt & oil", ""), ("Come in.", "Ka shigo.")]


def test_wmt_sgml_files_are_joined_by_id():
    def write_sgml(name, element, texts):
        documents = "".join(f'<DOC sysid="ref" docid="{key}">\n<seg id=1>{text}</seg>\n</DOC>\n' for key, text in texts)
        return write_file(name, f'<{element} setid="t" srclang="any" trglang="ha">\n{documents}</{element}>\n')

    source = write_sgml("src.sgm", "srcset", [("a", "Salt & oil <2"), ("b", "Come in.")])
    reference = write_sgml("ref.sgm", "refset", [("b", "Shigo."), ("a", "Gishiri")])
    assert read_rows(reference, source) == [("Salt & oil <2", "Gishiri"), ("Come in.", "Shigo.")]
    assert read_sentences(source).to_list() == ["Salt & oil <2", "Come in."]
    assert read_segments(reference, role="ref") == ["Shigo.", "Gishiri"]
    with pytest.raises(UserError, match="has no reference segments"):
        read_segments(source, role="ref")
    with pytest.raises(UserError, match="line 2: a <seg> element is not closed"):
        read_sentences(write_file("cut.sgm", '<srcset>\n<seg id="1">a\n<seg id="2">b</seg>'))


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tgz", "a.tar.xz"])
def test_opus_archive_is_a_corpus_and_a_test_set(name):
    members = {"README": b"caf\xe9", "LICENSE": "CC0", "d/X.en-ha.xml": '<?xml version="1.0"?>\n<cesAlign></cesAlign>'}
    members |= {"d/X.en-ha.ha.gz": gzip.compress(HAUSA.encode()), "d/X.en-ha.en": ENGLISH, "d/._X.ha": "x", "empty": ""}
    assert read_rows(write_archive(name, members)) == PAIRS
    assert read_segments(f"{name}/d/X.en-ha.en") == ENGLISH.splitlines()
    assert set(read_sentences(name)) == {text for pair in PAIRS for text in pair}


def test_tar_links_are_ignored_and_a_rewritten_archive_is_listed_again():
    with tarfile.open("a.tar", "w") as archive:
        link = tarfile.TarInfo("a.tsv")
        link.type, link.linkname = tarfile.SYMTYPE, write_file("other.tsv", "a\tb\n")
        archive.addfile(link)
    with pytest.raises(UserError, match="no such file in the archive"):
        read_rows("a.tar")
    assert read_rows(write_archive("a.tar", {"./b.tsv": "c\td\n", ".padding": " " * 20_000})) == [("c", "d")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\r"])
def test_carriage_returns_end_lines_in_a_file_without_line_feeds(encoding, ending):
    table = "\r".join(map("\t".join, PAIRS)) + ending
    assert read_rows(write_file("a.txt", table.encode(encoding))) == PAIRS
    assert read_segments(write_file("b.txt", f"a\rb{ending}".encode(encoding))) == ["a", "b"]


def test_crlf_across_chunks_is_one_line_end_in_a_cr_file():
    request = streams.ReadRequest(write_file("a.txt", "a\rb\r\nc\r"))
    assert "".join(streams.read_text_chunks(request, 4)) == "a\nb\nc\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "en,fr\nCoffee,Café\n"),
        ("a.jsonl", '{"en": "Coffee", "fr": "Café"}'),
        ("a.po", 'msgid "Coffee"\nmsgstr "Café"\n'),
        ("a.xlf", "<xliff><trans-unit><source>Coffee</source><target>Café</target></trans-unit></xliff>"),
    ],
)
@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "utf-16-be"])
def test_encoding_option_decodes_every_text_format(name, content, encoding):
    assert read_rows(write_file(name, content.encode(encoding)), langs=("en", "fr"), encoding=encoding) == [
        ("Coffee", "Café")
    ]


def test_encoding_errors_name_the_flag_only_where_it_applies(cli):
    write_file("ref", "Un café\n".encode("cp1252"))
    with pytest.raises(SystemExit, match=r"ref, line 1: is not UTF-8.*--encoding"):
        cli("evaluate", "--hyp", "ref", "--ref", "ref")
    cli("evaluate", "--hyp", "ref", "--ref", "ref", "--encoding", "cp1252")
    with pytest.raises(UserError, match="hyp: is UTF-8, but the encoding is set to cp1252"):
        evaluate_files(write_file("hyp", "Un café\n"), "ref", encoding="cp1252")
    with pytest.raises(UserError, match=r"Save it as UTF-8\.$"):
        read_sentences("ref")
    with pytest.raises(UserError, match="must be a text encoding"):
        read_segments("ref", encoding="hex")


@pytest.mark.parametrize("hypothesis", ["We did not go .", "We did n@@ ot go.", "▁We ▁did ▁not ▁go."])
def test_tokenized_hypotheses_warn(hypothesis, cli):
    write_file("ref", "We did not go.\n")
    with pytest.warns(UserWarning, match="lines of hyp look tokenized"):
        cli("evaluate", "--hyp", write_file("hyp", hypothesis), "--ref", "ref")
    with pytest.warns(UserWarning, match="look tokenized"):
        evaluate_translations([hypothesis], ["We did not go."])
    with warnings.catch_warnings(action="error"):
        evaluate_translations(["We did not go.", "Wait . . .", "Go!"], ["We did not go."] * 3)
