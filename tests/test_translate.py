"""`afrislm translate` and `afrislm chat`: each input line has one output line, and no text is lost."""

import gzip
import io
import json
import re
import unicodedata
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from fake_server import make_completion, make_event_stream, run_fake_server
from hypothesis import given
from hypothesis import strategies as st

from afrislm.cli.main import main
from afrislm.errors import UserError
from afrislm.protocols import Translation
from afrislm.translate import api
from afrislm.translate.api import split_long_text, translate, translate_file, translate_texts
from afrislm.translate.chat import AUTHORS_SYSTEM_MESSAGE, Conversation
from afrislm.translate.translators import build_translator_spec, translate_requests
from afrislm.translate.untrained import save_tiny_llama, save_tiny_qwen

LANGUAGES = ("--src", "en", "--tgt", "Swahili")


class EchoTranslator:
    """Returns each text with a line break inserted, truncated to `max_length` characters."""

    def __init__(self, max_length=1000):
        self.max_length, self.inputs = max_length, []

    def translate(self, texts, src_lang, tgt_lang):
        self.inputs += texts
        return [
            Translation(text[: self.max_length].replace(" ", "\r\n", 1), len(text) > self.max_length) for text in texts
        ]


def reverse_source(body):
    text = re.search(r": (.*)\.\n\nTranslation:", body["messages"][-1]["content"])[1]
    return make_completion(f"{text[::-1]}\n", "length" if "long" in text else "stop")


@pytest.fixture
def url():
    with run_fake_server(reverse_source) as (url, _):
        yield url


@pytest.fixture
def stdin(monkeypatch):
    return lambda content: monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content), encoding="utf-8"))


FRAGMENTS = [
    "Ọ̀rọ̀ ",
    "maji",
    "ሰላም ነው፡፡",
    "你好",
    ". ",
    ", ",
    "? ",
    " ",
    "\t",
    "\n",
    "\r",
    "\f",
    "\u2028",
    "\x85",
    "42",
    '"',
]
texts = st.lists(st.sampled_from([*FRAGMENTS, "neno " * 90, "ẹ́" * 300]), max_size=12).map("".join)


@given(st.lists(texts, max_size=4), st.sampled_from([1000, 200]))
def test_all_text_newlines_and_tabs_are_preserved(sources, max_length):
    echo = EchoTranslator(max_length)
    frame = translate(sources, "yor", "swh", echo)
    assert frame["src"].to_list() == sources and "cut_off" not in frame["fault"]
    for src, tgt in zip(sources, frame["tgt"], strict=True):
        assert re.sub(r"[^\S\t\n]", "", unicodedata.normalize("NFC", src)) == tgt.replace(" ", "")
    assert all(len(text) <= api.MAX_SEGMENT_CHARACTERS + 2 for text in echo.inputs)


@given(texts, st.integers(10, 50))
def test_segments_never_start_with_a_combining_mark(text, max_length):
    assert not any(unicodedata.combining(segment[0]) for segment in split_long_text(text, max_length))


def test_paragraph_is_split_into_sentences_and_chinese_is_joined_without_spaces():
    echo = EchoTranslator()
    assert translate("Dr. Musa came. He left! Dr. Musa came.", "en", "zh", echo)["tgt"][0].count(".Dr") == 0
    assert echo.inputs == ["Dr. Musa came.", "He left!"]
    assert translate("Came. Left.", "en", "zh", echo)["tgt"][0] == "Came.Left."


@pytest.mark.parametrize(("lang", "sentence"), [("zu", "Ngibone uNksz. Cele izolo."), ("af", "Ek ken mev. Nel goed.")])
def test_sentence_with_an_inflected_title_is_translated_whole(lang, sentence):
    translate(sentence, lang, "en", echo := EchoTranslator())
    assert echo.inputs == [sentence]


def test_failure_modes_are_reported_and_loops_are_not_retried():
    class FailingTranslator(EchoTranslator):
        def translate(self, texts, *_):
            self.inputs += texts
            outputs = {"B": Translation(""), "C": Translation("na " * 80, True), "D": Translation("Sehemu", True)}
            return [outputs.get(text[0], Translation("Sawa.")) for text in texts]

    loop, failing = "Cats and dogs were seen walking down the long road together.", FailingTranslator()
    assert translate(["A.", "All. Bad.", loop, "Done."], "en", "sw", failing)["fault"].to_list() == [
        *(None, "empty", "cut_off", "cut_off")
    ]
    assert len(failing.inputs) == 5


def test_plugin_with_wrong_output_count_or_unknown_language_raises():
    class NoOutputTranslator(EchoTranslator):
        def translate(self, *_):
            return []

        def knows(self, lang):
            return lang != "wol"

    with pytest.raises(UserError, match=r"one afrislm\.protocols\.Translation for each"):
        translate_requests(NoOutputTranslator(), [("Water", "eng", "swh")])
    with pytest.raises(UserError, match="does not know Wolof"):
        translate_requests(NoOutputTranslator(), [("Water", "eng", "swh"), ("Water", "eng", "wol")])


@pytest.mark.parametrize("container", [list, tuple, pl.Series, np.array])
def test_translate_texts_returns_a_list_for_any_sequence(container, url, caplog):
    assert translate_texts(container(["Tea", "", "Water"]), src="en", tgt="sw", model=url) == ["aeT", "", "retaW"]
    assert not caplog.records


def test_translate_texts_warns_about_failure_modes(url, caplog):
    assert translate_texts(["Tea", "Too long", "So long"], "en", "sw", url) == ["aeT", "gnol ooT", "gnol oS"]
    assert caplog.messages == ["Failure modes in 3 translations: 2 cut_off."]


def test_translate_texts_accepts_a_path_or_a_fine_tune_result(tmp_path):
    directory = save_tiny_llama(tmp_path)
    expected = translate("Water", "en", "sw", str(directory), max_new_tokens=3)["tgt"].to_list()
    for model in (directory, SimpleNamespace(model=directory)):
        assert translate_texts(["Water"], "en", "sw", model, max_new_tokens=3) == expected != [""]


@pytest.mark.parametrize(
    ("sources", "model", "message"),
    [
        ("Tea", "nllb", "`texts` must be a list"),
        (["Tea", None], "nllb", r"`texts\[1\]`"),
        (["Tea"], 7, "`model` must be"),
    ],
)
def test_translate_texts_rejects_invalid_arguments(sources, model, message):
    with pytest.raises(UserError, match=message):
        translate_texts(sources, "en", "sw", model)


def test_file_is_validated_then_translated_in_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(api, "LINES_PER_BATCH", 2)
    (file := tmp_path / "in.txt.gz").write_bytes(gzip.compress(b"a\n\nb\nc\n\n"))
    frames = list(translate_file(file, "en", "sw", EchoTranslator()))
    assert len(frames) == 3 and pl.concat(frames).select("line", "tgt").rows() == list(
        enumerate(["a", "", *"bc", ""], 1)
    )
    monkeypatch.setattr("afrislm.corpus.streams.BLOCK_BYTES", 4)
    file.write_bytes(gzip.compress(b"a\n" * 9 + b"\xe9\n"))
    with pytest.raises(UserError, match="line 10: is not UTF-8"):
        next(translate_file(file, "en", "sw", EchoTranslator()))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"Water\n\nTea\n", "retaW\n\naeT\n"),
        (b"\xef\xbb\xbfWater\r\n \r\nTea", "retaW\n\naeT\n"),
        ("Hot\u2028tea\fnow\n7\tTea\n".encode(), "won aet toH\n7\taeT\n"),
        (b"\x1b[32mTea\x1b[0m\x00\n", "aeT\n"),
        (b"\n", "\n"),
        (b"", ""),
    ],
)
def test_file_and_standard_input_give_the_same_output(cli, url, stdin, tmp_path, content, expected):
    (file := tmp_path / "in").write_bytes(content)
    stdin(content)
    assert (
        cli("translate", *LANGUAGES, "--model", url) == cli("translate", file, *LANGUAGES, "--model", url) == expected
    )


@pytest.mark.parametrize(("flags", "status"), [((), 3), (("--allow-incomplete",), 0)])
def test_truncated_lines_are_listed_and_set_the_exit_status(url, capsys, tmp_path, flags, status):
    text = "Tea\n" + "Too long\n" * 25 + "Water"
    with pytest.raises(SystemExit) as stop:
        main(["translate", text, *LANGUAGES, "--model", url, "--out", str(tmp_path / "out"), *flags])
    out, err = capsys.readouterr()
    assert (stop.value.code, out, "Error: 25 of the lines" in err) == (status, "", bool(status))
    assert (tmp_path / "out").read_text() == "aeT\n" + "gnol ooT\n" * 25 + "retaW\n"
    assert re.match(r"Warning: lines 2, 3, .* 25, 26: cut off", err)


def test_a_copied_sentence_does_not_hide_a_later_one_that_was_cut_off():
    copied, long = "The tea that we drank was very good.", "Water is better than all the rest of the drinks."

    class CopyingTranslator:
        def translate(self, texts, *_):
            return [Translation(text) if text == copied else Translation("Maji", True) for text in texts]

    frame = translate([copied, f"{copied} {long}", f"{copied}\t{long}"], "en", "sw", CopyingTranslator())
    assert frame["fault"].to_list() == ["copy", "cut_off", "cut_off"]


def test_plugin_prints_do_not_reach_standard_output(cli, tmp_path):
    (tmp_path / "noisy.py").write_text(
        "from afrislm.protocols import Translation\n"
        "print('[WARNING] importing')\n"
        "class Noisy:\n"
        "    def translate(self, texts, *_):\n"
        "        print('[WARNING] loading')\n"
        "        return [Translation('Chai')] * len(texts)\n"
    )
    (pairs := tmp_path / "my test.tsv").write_text("en\tsw\nTea\tChai\n")
    model = (*LANGUAGES, "--model", f"{tmp_path}/noisy.py:Noisy", "--store", tmp_path)
    assert cli("translate", "Tea", *model) == "Chai\n"
    assert json.loads(cli("evaluate", *model, "--benchmark", pairs, "--json"))["chrf++"]["score"] == 100


def test_output_file_is_atomic_and_overwritten_only_on_request(cli, url, tmp_path):
    out = tmp_path / "out.txt"
    assert cli("translate", "Tea", *LANGUAGES, "--model", url, "--out", out) == ""
    with pytest.raises(SystemExit, match="exists"):
        cli("translate", "Water", *LANGUAGES, "--model", url, "--out", out)
    with run_fake_server(lambda _: (400, "no", {})) as (failing, _), pytest.raises(SystemExit, match="400"):
        cli("translate", "Water", *LANGUAGES, "--model", failing, "--out", out, "--overwrite")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["aeT\n"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["notes.txt"], "There is no file notes.txt"),
        (["data/news.en"], "There is no file"),
        (["-"], "Standard input, line 2: is not UTF-8"),
        (["caf\udce9"], "not UTF-8"),
        (["Tea", "--set", "model=large"], "Unknown model at"),
        (["Tea", "--tgt", "en"], "both English"),
        (["Tea", "--tgt", "Swahilli"], "Did you mean 'Swahili'"),
        (["Tea", "--run", "demo"], "not both"),
        (["Tea", "--set", "timeuot=3"], "Did you mean 'timeout'"),
        (["Tea", "--set", "prompt=gemma"], "Unknown prompt format"),
        (["Tea", "--model", "./absent.gguf"], "There is no file"),
        (["Tea", "--model", "./absent"], "There is no"),
        (["Tea", "--model", "localhost:8000"], "http://"),
    ],
)
def test_invalid_arguments_raise(cli, url, stdin, arguments, message):
    stdin(b"Tea\ncaf\xe9\n")
    with pytest.raises(SystemExit, match=message):
        cli("translate", *LANGUAGES, "--model", url, *arguments)


def test_directory_contents_select_the_backend(tmp_path):
    (tmp_path / "a.gguf").touch()
    assert build_translator_spec(tmp_path)["use"] == "gguf"
    for model_type, use in {
        "llama": "chat",
        "m2m_100": "ctranslate2",
        "marian": "ctranslate2",
        "t5": "ctranslate2",
    }.items():
        (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
        assert build_translator_spec(tmp_path)["use"] == use


def test_chat_keeps_its_history_until_reset(cli, stdin):
    stdin("Sannu\n\nƙasa\n/reset\nIna?\n/exit\nNever sent\n".encode())
    with run_fake_server(lambda body: make_event_stream("\x1b", "Turn ", str(len(body["messages"])))) as (
        url,
        requests,
    ):
        assert cli("chat", "--model", url, "--system", "Be brief.") == "Turn 2\nTurn 4\nTurn 2\n"
    assert [turn["role"] for turn in requests[1]["messages"]] == ["system", "user", "assistant", "user"]
    assert requests[1]["messages"][-1]["content"] == "ƙasa" and requests[1]["temperature"] == 0.3


def test_failed_turn_is_discarded_and_only_the_authors_model_gets_their_system_message(tmp_path):
    with run_fake_server(lambda _: (400, "too long", {})) as (url, _):
        conversation = Conversation(url)
        with pytest.raises(UserError, match="too long"):
            conversation.say("Sannu")
    assert (conversation.messages, conversation.system) == ([], None)
    (directory := tmp_path / "TranslatePsy-AfriSLM-2B").mkdir()
    assert Conversation(directory).system == AUTHORS_SYSTEM_MESSAGE


def test_cli_translates_and_chats_with_a_local_model(cli, stdin, tmp_path):
    model = ("--model", save_tiny_qwen(tmp_path), "--max-new-tokens", 4)
    lines = cli("translate", "Good morning. Thank you.\n\nWater", *LANGUAGES, *model, "--allow-incomplete").split("\n")
    assert [bool(line) for line in lines] == [True, False, True, False]
    stdin(b"Sannu\nIna kwana?\n")
    assert cli("chat", *model, "--temperature", 0).strip()
