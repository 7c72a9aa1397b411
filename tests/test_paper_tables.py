"""Tables as CSV, Markdown and LaTeX."""

import csv
import io
import shutil
import subprocess

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from afrislm.assets import ROOT
from afrislm.errors import UserError
from afrislm.evaluate.tables import format_csv, format_latex, format_markdown
from afrislm.figures.paper_tables import build_count_table, build_system_table, pivot_table
from afrislm.figures.study import combine_with_published, load_published

NAMES = [r"\input{x} 100% #1 a_b", "[web] ~^ $5$ & co", "*star* <b>|</b> `c`", "a--b Mooré", "=1+1", "two\nlines"]


def make_table(names):
    cells = pl.DataFrame({"Name": names, "head": names[0], "section": names[-1], "value": 1.0, "origin": "fake"})
    return pivot_table(cells, ["Name"], ["head"])


@given(
    st.lists(
        st.text("\\`*_[]()<>|&~$#!-=+@;:/ abọ̀ሰ", min_size=1).filter(str.strip), min_size=1, max_size=3, unique=True
    )
)
def test_names_are_escaped_in_markdown_and_csv(names):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(format_markdown(make_table(names), "Caption."))
    cells = [token.children for token in tokens if token.type == "inline"][4:-1:2]
    assert [[(token.type, token.content) for token in cell] for cell in cells] == [
        [("text", " ".join(name.split()))] for name in names
    ]
    parsed = [row[1] for row in csv.reader(io.StringIO(format_csv(make_table(names))))][1:]
    assert [text.removeprefix("'") for text in parsed] == names
    assert not [text for text in parsed if text.strip()[0] in "=+-@"]


def test_duplicate_values_for_a_cell_raise_an_error():
    with pytest.raises(UserError, match="Two values for Apertus-8B"):
        build_system_table(pl.concat([load_published("table_03")] * 2))


def test_measured_and_difference_rows_follow_the_published_row():
    paper = load_published("table_03")
    run = paper.filter(system="NLLB-3.3B").with_columns(pl.col("value") + 0.1, origin=pl.lit("measured"))
    text = format_markdown(build_system_table(combine_with_published(paper, run)), "")
    assert "| NLLB-3.3B | published | 0.5944 | 0.6178 | 0.4909 |\n|  | measured | 0.6944 | 0.7178 | 0.5909 |\n" in text
    assert "|  | difference | +0.1000 | +0.1000 | +0.1000 |" in text and "**0.6391**" in text


def test_small_counts_are_not_rounded_to_thousands():
    paper = load_published("table_04")
    run = paper.filter(language="yor").with_columns(value=12.0, origin=pl.lit("shrunken run"))
    assert build_count_table(paper).headers[0] == ("Lines, in thousands", "Raw")
    assert "Yoruba,shrunken run,12,12," in format_csv(build_count_table(combine_with_published(paper, run)))


@pytest.mark.integration
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX Live and Poppler")
def test_latex_compiles_and_fits_the_page(tmp_path):
    paper = load_published("table_17")
    long_table = format_latex(
        build_system_table(combine_with_published(paper, paper.with_columns(origin=pl.lit("measured")))),
        "Long.",
        "long",
    )
    floats = [file.read_text(encoding="utf-8") for file in sorted((ROOT / "paper_figures").glob("table_*.tex"))]
    assert len(floats) == 18 and "Continued" in long_table
    floats += [long_table, format_latex(make_table(NAMES), NAMES[0], "names")]
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    body = "\\clearpage\n".join(floats)
    (tmp_path / "all.tex").write_text(f"{preamble}\\begin{{document}}\n{body}\\end{{document}}", encoding="utf-8")
    log = subprocess.check_output(["pdflatex", "-halt-on-error", "all.tex"], cwd=tmp_path, stdin=subprocess.DEVNULL)
    assert b"Overfull" not in log and b"too large" not in log
    text = subprocess.check_output(["pdftotext", "-layout", "all.pdf", "-"], cwd=tmp_path).decode()
    for expected in (r"\input{x} 100% #1", "[web]", "$5$ & co", "*star* <b>|</b>", "a--b", "two lines", "−12.0%"):
        assert expected in text
