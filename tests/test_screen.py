import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from afrislm.curate.clean import clean_texts
from afrislm.curate.screen import Screening, screen


def screen_documents(*documents):
    rows = screen(pl.DataFrame({"src": documents}, schema={"src": pl.String}), "hau", None, Screening(filters=[]))
    return rows.filter(pl.col("reason").is_null())


MULTILINE_MARKUP = [
    "<script>\nvar x = 1;\n</script>",
    "<STYLE type='text/css'>\r\np { color: red }\r\n</STYLE>",
    "<!--\nold menu\n-->",
    '<a\n  href="x"\n  class="y z">\n</a>',
    "<article>\n</article>",
    "<title>\n</title>",
    "[quote]\n[/quote]",
    '<!DOCTYPE html\nPUBLIC "x">',
    "&lt;script&gt;\nvar x = 1;\n&lt;/script&gt;",
    "&amp;lt;!--\nold menu\n--&amp;gt;",
]


@pytest.mark.parametrize("markup", MULTILINE_MARKUP)
def test_multiline_markup_is_removed(markup):
    rows = screen_documents(None, f"Sannu da zuwa\n{markup}\nNa gode")
    assert rows["src"].to_list() == ["Sannu da zuwa", "Na gode"]
    assert rows["changes"].is_null().all()


def test_changes_are_recorded_only_on_modified_lines():
    rows = screen_documents("Ka<b>no</b>\nSannu <name>\nNa <!-- a\nb --> gode", "a &lt; b\nc > d")
    assert rows.select("src", "changes").rows() == [
        ("Kano", "markup"),
        ("Sannu <name>", None),
        ("Na gode", "markup,space"),
        ("a < b", "entities"),
        ("c > d", None),
    ]


@given(
    st.lists(st.sampled_from([*MULTILINE_MARKUP, "Kano", "\n", " ", "<i>", "<p>", "<name>", " a < b "]), max_size=12)
)
def test_cleaning_by_line_equals_cleaning_the_whole_document(fragments):
    document = "".join(fragments)
    assert " ".join(screen_documents(document)["src"]) == clean_texts(pl.Series([document]))["text"].item()
