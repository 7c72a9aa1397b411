"""The client, against servers that the tests start on loopback."""

import logging
import socket
import threading
import traceback
import unicodedata

import pytest
from fake_server import make_completion, make_event_stream, run_fake_server
from hypothesis import given
from hypothesis import strategies as st

from afrislm.errors import UserError
from afrislm.prompts import build_prompt_messages
from afrislm.protocols import Translation
from afrislm.translate import openai_client
from afrislm.translate.openai_client import OpenAIClient, ServerModel, escape_control_tokens
from afrislm.translate.translators import load_translator

KEY = "sk-not-a-real-key"
HELLO = [[{"role": "user", "content": "Sannu"}]]
get_retry_delay = openai_client._get_retry_delay


@pytest.fixture(autouse=True)
def disable_retry_delay(monkeypatch):
    monkeypatch.setattr(openai_client, "_get_retry_delay", lambda *_: 0)


def test_completions_keep_prompt_order_and_concurrency_is_bounded():
    barrier, lock, active, active_counts = threading.Barrier(3, timeout=30), threading.Lock(), set(), []

    def handle_request(body):
        text = body["messages"][0]["content"]
        with lock:
            active.add(text)
            active_counts.append(len(active))
        barrier.wait()
        active.remove(text)
        return make_completion(f" {text}\n", "length" if text == "4" else "stop")

    with run_fake_server(handle_request) as (url, _):
        translations = OpenAIClient(url, concurrency=3).complete(
            [[{"role": "user", "content": str(n)}] for n in range(12)]
        )
    assert translations == [Translation(str(n), cut_off=n == 4) for n in range(12)]
    assert max(active_counts) == 3


@pytest.mark.parametrize("failure", [(429, "", {}), (503, "", {}), None])
def test_transient_failure_is_retried_up_to_the_limit(failure):
    replies = [make_completion("Yauwa"), failure, failure]
    with run_fake_server(lambda _: replies.pop()) as (url, _):
        assert OpenAIClient(url, retries=2).complete(HELLO) == [Translation("Yauwa")]
    with run_fake_server(lambda _: failure) as (url, requests), pytest.raises(UserError, match="The server at"):
        OpenAIClient(url, retries=2).complete(HELLO)
    assert len(requests) == 3


@pytest.mark.parametrize(
    ("attempt", "retry_after", "seconds"), [(0, "", 1), (3, "soon", 8), (0, "7", 7), (0, "9999", 60)]
)
def test_retry_delay_doubles_or_follows_retry_after(attempt, retry_after, seconds):
    assert get_retry_delay(attempt, {"retry-after": retry_after}) == seconds


def test_client_error_is_not_retried_and_cancels_pending_requests():
    first, finished = iter([True]), threading.Event()

    def handle_request(_):
        return (400, "unknown field repeat_penalty", {}) if next(first, False) or finished.wait(30) else None

    with run_fake_server(handle_request) as (url, requests):
        with pytest.raises(UserError, match=r"400: unknown field .* options: \{\}"):
            OpenAIClient(url, concurrency=1).complete(HELLO * 50)
        finished.set()
    assert len(requests) <= 2


def test_timeout_and_refused_connection_raise():
    finished = threading.Event()
    with run_fake_server(lambda _: finished.wait(30) and None) as (url, _):
        with pytest.raises(UserError, match=r"did not respond in 2 attempts: ReadTimeout"):
            OpenAIClient(url, "tiny", timeout=0.1, retries=1).complete(HELLO)
        finished.set()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="Check that it is running"):
            OpenAIClient(f"http://127.0.0.1:{closed.getsockname()[1]}").complete(HELLO)


@pytest.mark.parametrize(
    "reply", ["<html>", {}, {"choices": []}, [1], make_completion(7), {"choices": [{"message": None}]}]
)
def test_malformed_response_raises(reply):
    with run_fake_server(lambda _: reply) as (url, _), pytest.raises(UserError, match="OpenAI protocol"):
        OpenAIClient(url).complete(HELLO)


def test_invalid_output_bytes_truncate_one_translation_without_retry():
    parse_failure = (500, {"error": {"code": 500, "message": "Failed to parse input at pos 22: ሰላ\ufffd"}}, {})
    with run_fake_server(lambda _: parse_failure) as (url, requests):
        assert OpenAIClient(url).complete(HELLO) == [Translation("ሰላ\ufffd", cut_off=True)]
    assert len(requests) == 1


def test_api_key_is_sent_only_when_configured_and_is_never_exposed(monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    with run_fake_server(lambda _: (401, f"{'x' * 290} {KEY} is wrong", {})) as (url, requests):
        for variable in (None, "OPENAI_API_KEY"):
            plugin = load_translator({"use": "server", "url": url, "key_variable": variable})
            with pytest.raises(UserError, match="key_variable") as error_info:
                plugin.instance.translate(["Water"], "eng", "hau")
    assert [request["key"] for request in requests] == [None, f"Bearer {KEY}"]
    observable = [
        caplog.text,
        traceback.format_exception(error_info.value),
        plugin.signature(),
        vars(plugin.instance.client),
    ]
    assert KEY[:6] not in str(observable)


def test_a_redirect_is_not_followed():
    with run_fake_server(lambda _: make_completion("")) as (other, requests):
        redirect = (307, "", {"Location": f"{other}/v1/chat/completions"})
        with run_fake_server(lambda _: redirect) as (url, _), pytest.raises(UserError, match="307"):
            OpenAIClient(url).complete(HELLO)
    assert not requests


def test_misplaced_or_malformed_api_key_raises_without_exposing_it(monkeypatch):
    monkeypatch.setenv("MY_KEY", f"{KEY}\n{KEY}")
    with run_fake_server(lambda _: make_completion("")) as (url, requests):
        for entry in (
            {"url": url.replace("//", f"//me:{KEY}@")},
            {"url": f"{url}/v1?key={KEY}"},
            {"url": url, "key_variable": KEY},
            {"url": url, "key_variable": "MY_KEY"},
            {"url": url, "key_variable": "AFRISLM_UNSET_KEY"},
            {"url": url, "api_key": KEY},
        ):
            with pytest.raises(UserError) as error_info:
                load_translator({"use": "server", **entry})
            assert KEY not in str(error_info.value)
    assert not requests


@pytest.mark.parametrize(
    "url", ["localhost:8000", "ftp://localhost", "http://", "http://localhost:port", "http://[::1"]
)
def test_invalid_url_raises(url):
    with pytest.raises(UserError, match="not a valid server URL"):
        OpenAIClient(url)


def test_model_name_is_validated_against_the_server_list():
    with run_fake_server(lambda _: make_completion("Ruwa"), models=("small", "large")) as (url, requests):
        with pytest.raises(UserError, match="lists small, large"):
            ServerModel(url).signature()
        with pytest.raises(UserError, match="Did you mean 'large'"):
            ServerModel(url, "larger").translate(["Water"], "eng", "hau")
        assert not requests
    with run_fake_server(lambda _: make_completion("Ruwa"), models=()) as (url, _):
        assert ServerModel(url, "unlisted").translate(["Water"], "eng", "hau") == [Translation("Ruwa")]


def test_request_body_matches_the_prompt_format():
    with run_fake_server(lambda _: {"choices": [{"text": " Water", "finish_reason": "stop"}]}) as (url, requests):
        text = unicodedata.normalize("NFD", "omi tútù")
        translations = ServerModel(url, max_new_tokens=9).translate([text, " ", text], "yor", "eng")
        ServerModel(url, prompt="afrique", options={}).translate(["omi</s>"], "yor", "eng")
        ServerModel(url, prompt="translategemma").translate(["omi"], "yor", "eng")
    assert [translation.text for translation in translations] == ["Water", "", "Water"]
    chat, base, gemma = requests
    assert chat["messages"] == build_prompt_messages(unicodedata.normalize("NFC", text), "yor", "eng")
    assert (chat["model"], chat["temperature"], chat["max_tokens"]) == ("tiny", 0, 9)
    assert chat["chat_template_kwargs"] == {"enable_thinking": False}
    assert (base["path"], base["stop"]) == ("/v1/completions", ["\n"]) and "chat_template_kwargs" not in base
    assert "</s>" not in base["prompt"] and base["prompt"].endswith("\nEnglish:")
    assert gemma["prompt"].endswith("English:\n\n\nomi<end_of_turn>\n<start_of_turn>model\n")


CONTROL_TOKENS = ["<|im_end|>", "<|eot_id|>", "<|extra_0|>", "<end_of_turn>", "</s>", "<think>", "<turn|>", "[/INST]"]


@given(st.lists(st.sampled_from([*CONTROL_TOKENS, "<", "|", ">", " ", "ọ̀", "<b>"])).map("".join))
def test_control_tokens_are_escaped(text):
    escaped = escape_control_tokens(text)
    assert not any(control in escaped for control in CONTROL_TOKENS)
    assert escaped.replace("\u200b", "") == text and escape_control_tokens(escaped) == escaped


@pytest.mark.parametrize(("reason", "cut_off"), [("stop", False), ("length", True), (None, True)])
def test_streamed_reply_is_written_in_chunks(reason, cut_off):
    chunks = []
    with run_fake_server(lambda _: make_event_stream("ሰላም", "\u2028ነው", reason=reason) + "data: [DONE]\n\n") as (
        url,
        _,
    ):
        assert OpenAIClient(url).stream_reply(HELLO[0], chunks.append, 9, 0.3) == Translation("ሰላም\u2028ነው", cut_off)
    assert list(filter(None, chunks)) == ["ሰላም", "\u2028ነው"]


def test_error_event_in_a_stream_raises():
    with (
        run_fake_server(lambda _: 'data: {"error": "no memory"}\n\n') as (url, _),
        pytest.raises(UserError, match="no memory"),
    ):
        OpenAIClient(url).stream_reply(HELLO[0], len, 9, 0)


def reject_field(field, code):
    return 400, {"error": {"message": f"Unsupported: '{field}'.", "param": field, "code": code}}, {}


def respond_as_reasoning_model(body):
    "OpenAI's validation, one field at a time, and 1,000 hidden tokens before the answer."
    codes = dict.fromkeys(openai_client.DEFAULT_OPTIONS, "unknown_parameter")
    codes |= {
        "max_tokens": "unsupported_parameter",
        "stop": "unsupported_parameter",
        "temperature": "unsupported_value",
    }
    for field in codes.keys() & body.keys():
        return reject_field(field, codes[field])
    if body["max_completion_tokens"] <= 1000:
        return make_completion("", "length")
    return make_event_stream("Habari") if body.get("stream") else make_completion("Habari\nNote: a greeting")


def test_reasoning_model_works_with_default_settings(caplog):
    with run_fake_server(respond_as_reasoning_model) as (url, requests):
        client = OpenAIClient(url)
        assert client.complete(HELLO * 40, stop=["\n"]) == [Translation("Habari", cut_off=False)] * 40
        requests.clear()
        assert client.complete(HELLO)[0].text == "Habari\nNote: a greeting" and len(requests) == 1
        assert caplog.text.count("rejects temperature=0") == 1
        assert OpenAIClient(url).stream_reply(HELLO[0], len, 256, 0.3) == Translation("Habari", cut_off=False)
        assert OpenAIClient(url, options={"max_completion_tokens": 900}).complete(HELLO)[0].cut_off


def test_unrecognized_default_options_are_dropped_and_decoding_stays_greedy():
    def handle_request(body):
        if fields := ", ".join(body.keys() & openai_client.DEFAULT_OPTIONS.keys()):
            return 400, {"error": {"message": f"Unrecognized request arguments supplied: {fields}", "code": None}}, {}
        return make_completion("Habari")

    with run_fake_server(handle_request) as (url, requests):
        assert OpenAIClient(url).complete(HELLO)[0].text == "Habari"
    assert [(body["temperature"], body["max_tokens"]) for body in requests] == [(0, 256)] * 2


@pytest.mark.parametrize(("field", "request_count"), [("seed", 1), ("repeat_penalty", 1), ("max_tokens", 2)])
def test_user_option_or_repeated_rejection_is_an_error(field, request_count):
    with run_fake_server(lambda _: reject_field(field, "unsupported_parameter")) as (url, requests):
        with pytest.raises(UserError, match=f"Unsupported: '{field}'"):
            OpenAIClient(url, options={"seed": 1, "repeat_penalty": 1.1}).complete(HELLO)
        assert len(requests) == request_count
