"""The blind sample, the judge over HTTP on loopback, and ratings in the formats that spreadsheet programs write."""

import csv
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import polars as pl
import pytest
from openpyxl import load_workbook
from scipy import stats

from afrislm.errors import UserError
from afrislm.evaluate.judge import judge
from afrislm.evaluate.preferences import blind_sample, compute_sign_test, preferences
from afrislm.evaluate.ratings import read_ratings, write_sheet
from afrislm.protocols import Translation

SPECIAL_TEXTS = ["=HYPERLINK(A1)", "+1", "007", "@sum", "#N/A", 'he said "no", twice', "two\nlines", "ọ̀rọ̀ ሰላም"]


def make_translations(langs=("swh",), rows=20):
    texts = {"tuned": lambda row: f"good {row}", "untuned": lambda row: SPECIAL_TEXTS[row % len(SPECIAL_TEXTS)]}
    values = [
        (system, "set", "eng", lang, row, f"source {row}", f"reference {row}", text(row))
        for system, text in texts.items()
        for lang in langs
        for row in range(rows)
    ]
    names = ["system", "benchmark", "src_lang", "tgt_lang", "row", "src", "reference", "hypothesis"]
    return pl.DataFrame(values, names, orient="row")


SAMPLE = blind_sample(make_translations(), "tuned", "untuned")


def test_blind_sample_is_stratified_balanced_and_deterministic():
    rows = make_translations(("swh", "hau", "yor"), 100)
    sample = blind_sample(rows, "tuned", "untuned", 60)
    assert set(sample.group_by("tgt_lang", "system_is").len()["len"]) == {10}
    assert sample["a"].str.starts_with("good").equals(sample["system_is"] == "a")
    assert sample["system_is"].gather_every(2).n_unique() == 2  # no pattern to follow
    assert sample.equals(blind_sample(rows.reverse(), "tuned", "untuned", 60))
    assert not set(sample["item"]) & set(blind_sample(rows, "tuned", "untuned", 60, seed=1)["item"])
    with pytest.raises(UserError, match="no sentence in common"):
        blind_sample(rows.with_columns(src="system"), "tuned", "untuned")


@pytest.mark.parametrize(("wins", "losses"), [(1, 0), (7, 7), (30, 12), (900, 1100)])
def test_the_sign_test_equals_scipys(wins, losses):
    assert compute_sign_test(wins, losses) == pytest.approx(stats.binomtest(wins, wins + losses).pvalue)


class MockClient:
    def __init__(self, answer):
        self.answer = answer

    def complete(self, prompts, max_tokens):
        return [self.answer(json.loads(turns[1]["content"])) for turns in prompts]


def test_position_bias_produces_only_ties():
    result = preferences(judge(SAMPLE, MockClient(lambda _: Translation("Clearly.\n\n**Verdict:** A"))))
    assert result.select("ties", "p", "chose_a", "agreement").row(0) == (20, 1, 1, 0)


def test_answers_without_a_verdict_are_unrated():
    def answer_in_one_order(item):
        return Translation("Verdict: A" if item["A"].startswith("good") else "Verdict: A or B", item["A"] == "good 3")

    same = SAMPLE.head(1).with_columns(item=pl.lit("same"), b="a")
    assert preferences(judge(pl.concat([SAMPLE, same]), MockClient(answer_in_one_order))).select(
        "wins", "ties", "unrated"
    ).row(0) == (
        0,
        1,
        20,
    )
    with pytest.raises(UserError, match=r"no verdict\. Raise --max-tokens"):
        judge(SAMPLE, MockClient(lambda _: Translation("Verdict: A", cut_off=True)))


@pytest.fixture
def server():
    request_bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request_bodies.append(body := self.rfile.read(int(self.headers["content-length"])).decode())
            item = json.loads(json.loads(body)["messages"][1]["content"])
            content = f"Verdict: {'A' if item['A'].startswith('good') else 'B'}"
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": content}}]}).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{http_server.server_port}", request_bodies
        http_server.shutdown()


def test_judge_and_sheet_commands_draw_the_same_blind_sample(tmp_path, monkeypatch, server, cli):
    monkeypatch.chdir(tmp_path)
    for name, word in {"english": "source", "tuned": "good", "untuned": "bad"}.items():
        (tmp_path / name).write_text("".join(f"{word} {row}\n" for row in range(30)))
    flags = ("untuned", "tuned", "--source", "english", "--src", "en", "--tgt", "sw", "--sample", 12)
    judge_command = ("judge", *flags, "--url", server[0], "--model", "judge", "--out", "answers.parquet", "--json")
    result = json.loads(cli(*judge_command))
    assert (result["system"], result["directions"][0]["wins"], result["directions"][0]["p"]) == ("tuned", 12, 2**-11)
    assert len(server[1]) == 24 and not any(name in "".join(server[1]) for name in ("tuned", "untuned"))
    with pytest.raises(SystemExit, match="exists"):
        cli(*judge_command)
    cli("sheet", *flags, "--out", "sheet.xlsx")
    with zipfile.ZipFile("sheet.xlsx") as archive:
        assert not any(b"untuned" in archive.read(name) for name in archive.namelist())
    rows = list((book := load_workbook("sheet.xlsx")).active.iter_rows(min_row=3))
    assert {row[0].value for row in rows} == set(pl.read_parquet("answers.parquet")["item"])
    for row in rows:
        row[6].value = "AB"[row[5].value.startswith("good")]
    book.save("sheet.xlsx")
    assert json.loads(cli("ratings", "sheet.xlsx", "--json"))["directions"][0]["wins"] == 12


@pytest.fixture
def rated_sheet(tmp_path):
    """The key, and the rows of a sheet in which the first 15 items are rated in favour of `tuned`."""
    key = write_sheet(SAMPLE, tmp_path / "sheet.xlsx")
    rows = [[cell or "" for cell in row] for row in load_workbook(tmp_path / "sheet.xlsx").active.values]
    for row in rows[2:17]:
        row[6] = "AB"[row[5].startswith("good")]
    return key, rows


def write_csv(path, rows, delimiter=",", encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


def test_sheet_cells_are_formatted_as_text(tmp_path):
    write_sheet(SAMPLE.with_columns(src=pl.lit("bell\x07")), tmp_path / "sheet.xlsx")
    cells = [cell for row in load_workbook(tmp_path / "sheet.xlsx").active["D3:F22"] for cell in row]
    assert {cell.data_type for cell in cells} == {"s"} and {*SPECIAL_TEXTS, "bell\ufffd"} <= {
        cell.value for cell in cells
    }


@pytest.mark.parametrize(
    ("name", "transform", "options"),
    [
        ("plain.csv", lambda rows: rows, {}),
        ("excel.csv", lambda rows: rows, {"delimiter": ";", "encoding": "utf-8-sig"}),
        ("tabs.tsv", lambda rows: rows, {"delimiter": "\t"}),
        ("untitled.csv", lambda rows: rows[1:], {}),
        ("sorted.csv", lambda rows: [*rows[:2], [""] * 8, *rows[:1:-1], []], {}),
        ("uppercase.csv", lambda rows: [[f"{cell.upper()} " for cell in row] for row in rows], {}),
        ("two-columns.csv", lambda rows: [[row[6].lower(), row[0]] for row in rows[1:17]], {}),
    ],
)
def test_ratings_are_independent_of_file_format_and_row_order(name, transform, options, rated_sheet, tmp_path):
    ratings = read_ratings([write_csv(tmp_path / name, transform(rated_sheet[1]), **options)], rated_sheet[0])
    assert preferences(ratings).select("wins", "ties", "losses", "unrated").row(0) == (15, 0, 0, 5)


def test_an_item_with_several_raters_counts_once(rated_sheet, tmp_path):
    key, rows = rated_sheet
    files = [write_csv(tmp_path / "one.csv", rows)]
    rows[2][6] = {"A": "B", "B": "A"}[rows[2][6]]
    result = preferences(read_ratings([*files, write_csv(tmp_path / "two.csv", rows)], key))
    assert result.select("wins", "ties", "agreement").row(0) == (14, 1, pytest.approx(14 / 15))
    with pytest.raises(UserError, match="each file once"):
        read_ratings(files * 2, key)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda rows: [*rows[:2], [rows[2][0], *[""] * 5, "maybe A", ""]], "line 3: 'maybe A' is not a rating"),
        (lambda rows: [*rows, ["item-0", *[""] * 5, "A", ""]], "the key has no item"),
        (lambda rows: [*rows, [rows[2][0], *[""] * 5, "tie", ""]], "rated twice"),
        (lambda rows: rows[:2] + rows[17:], "has no rating"),
        (lambda rows: [row[:6] for row in rows], "column names item, better"),
    ],
)
def test_ambiguous_ratings_raise(transform, message, rated_sheet, tmp_path):
    with pytest.raises(UserError, match=message):
        read_ratings([write_csv(tmp_path / "rated.csv", transform(rated_sheet[1]))], rated_sheet[0])


def test_a_missing_or_invalid_key_raises(rated_sheet, tmp_path):
    file = write_csv(tmp_path / "rated.csv", rated_sheet[1])
    for key, message in {None: "There is no key", file: "cannot be read"}.items():
        with pytest.raises(UserError, match=message):
            read_ratings([file], key)
