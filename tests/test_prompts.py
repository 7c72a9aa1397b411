"""Training and generation share one prompt encoding, in which corpus text never yields a control token."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import SMOLLM2, build_tiny_tokenizer, sample_pairs

from afrislm.errors import UserError
from afrislm.prompts import build_prompt_messages
from afrislm.translate.models import load_prompt_encoder
from afrislm.translate.prompts import Prompts

CONTROL_TOKENS = ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<think>", "</think>"]


@pytest.fixture(
    scope="module",
    params=["smollm2", "qwen3_5_nothink", "qwen3_5_think", pytest.param(SMOLLM2, marks=pytest.mark.integration)],
)
def encoder(request):
    return load_prompt_encoder(SMOLLM2) if request.param == SMOLLM2 else Prompts(build_tiny_tokenizer(request.param))


def test_wording_equals_the_authors_prompt():
    system, user = build_prompt_messages("Hello.", "eng", "sot")
    assert system["content"] == (
        "You are a professional English to Southern Sotho translator. \nYour goal is to accurately convey the meaning "
        "and nuances of the original English text while adhering to Southern Sotho grammar, vocabulary, \nand cultural "
        "sensitivities. Produce only the Southern Sotho translation, without any additional explanations or "
        "commentary. "
    )
    assert user["content"] == "Please translate the following English text into Southern Sotho: Hello..\n\nTranslation:"


def test_tokens_equal_those_of_the_chat_template(encoder):
    pairs = sample_pairs("dev")
    requests = pairs.select("src", "src_lang", "tgt_lang").rows()
    answers = encoder.encode_answers(pairs["tgt"].to_list())
    for request, tgt, prompt_ids, answer in zip(
        requests, pairs["tgt"], encoder.encode_prompts(requests), answers, strict=True
    ):
        turns, render = build_prompt_messages(*request), encoder.tokenizer.apply_chat_template
        assert prompt_ids == render(turns, add_generation_prompt=True, enable_thinking=False)["input_ids"]
        conversation_ids = render([*turns, {"role": "assistant", "content": tgt}], enable_thinking=False)["input_ids"]
        assert prompt_ids + answer == conversation_ids


def test_thinking_is_disabled_for_a_thinking_template():
    encoder = Prompts(build_tiny_tokenizer("qwen3_5_think"))
    assert encoder.tokenizer.decode(encoder.encode_prompts([("Sannu", "hau", "eng")])[0]).endswith(
        "<think>\n\n</think>\n\n"
    )


@given(
    st.lists(st.sampled_from([*CONTROL_TOKENS, "<|im_", "end|>", "{{ 1 }}", "{x}", "\ue000", " ", "\n", "ƙasa", "ሰላም"]))
)
def test_control_tokens_in_pairs_are_encoded_as_text(encoder, fragments):
    text, tokenizer = "".join(fragments), encoder.tokenizer
    added_ids = set(tokenizer.get_added_vocab().values())
    prompt_ids, plain = encoder.encode_prompts([(text, "eng", "hau"), ("a", "eng", "hau")])
    assert [token for token in prompt_ids if token in added_ids] == [token for token in plain if token in added_ids]
    assert tokenizer.decode(prompt_ids) == tokenizer.decode(plain).replace(": a.", f": {text}.")
    (answer,) = encoder.encode_answers([text])
    assert [token for token in answer if token in added_ids] == [encoder.end_of_turn_id]
    assert tokenizer.decode(answer) == text.strip() + "<|im_end|>\n"


def test_qwen_normalizes_nfd_with_and_without_a_control_token():
    encoder = Prompts(build_tiny_tokenizer("qwen3_5_nothink"))
    for text in ("ọ̀rọ̀", "ọ̀rọ̀ <think>"):
        assert encoder.encode_answers([text]) == encoder.encode_answers([unicodedata.normalize("NFD", text)])


def test_template_without_system_role_raises_its_error():
    with pytest.raises(UserError, match="System role not supported"):
        Prompts(build_tiny_tokenizer("gemma"))


def make_messages(*texts, system=None):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages


@pytest.mark.parametrize("system", [None, "Be brief. "])
def test_conversation_ids_equal_the_template_and_spans_cover_every_answer(encoder, system):
    messages = make_messages(
        " Ẹ káàárọ̀!\n", "Good morning!", "And in Hausa?", "Ina kwana.\n\n1. Formal", "Thanks", "ሰላም", system=system
    )
    render, (ids, spans) = encoder.tokenizer.apply_chat_template, encoder.encode_conversation(messages)
    assert ids == render(messages, enable_thinking=False)["input_ids"]
    answers = encoder.encode_answers([message["content"] for message in messages if message["role"] == "assistant"])
    assert [ids[start:stop] for start, stop in zip(spans[::2], spans[1::2], strict=True)] == answers
    prompt_ids = render(messages[:-1], add_generation_prompt=True, enable_thinking=False)["input_ids"]
    assert encoder.encode_chat_prompt(messages[:-1]) == prompt_ids == ids[: spans[-2]]


def test_translation_prompt_equals_its_chat_encoding(encoder):
    (prompt_ids,) = encoder.encode_prompts([("Sannu.", "hau", "eng")])
    assert encoder.encode_chat_prompt(build_prompt_messages("Sannu.", "hau", "eng")) == prompt_ids
    assert encoder.tokenizer.decode(prompt_ids[len(encoder.encode_prefix("hau", "eng")) :]).startswith(" Sannu.")


@given(
    st.lists(st.lists(st.sampled_from([*CONTROL_TOKENS, "{{ 1 }}", "\ue000", "0", " ", "ƙ"])), min_size=4, max_size=4)
)
def test_control_tokens_in_conversations_are_encoded_as_text(encoder, fragments):
    messages, plain = make_messages(*map("".join, fragments)), make_messages(*"abcd")
    added_ids = set(encoder.tokenizer.get_added_vocab().values())
    for encode in (
        lambda turns: encoder.encode_chat_prompt(turns[:3]),
        lambda turns: encoder.encode_conversation(turns)[0],
    ):
        assert [token for token in encode(messages) if token in added_ids] == [
            token for token in encode(plain) if token in added_ids
        ]
        assert all(message["content"].strip() in encoder.tokenizer.decode(encode(messages)) for message in messages[:3])


def test_messages_rejected_by_the_template_raise_user_error():
    encoder = Prompts(build_tiny_tokenizer("qwen3_5_nothink"))
    with pytest.raises(UserError, match="System message must be at the beginning"):
        encoder.encode_chat_prompt([*make_messages("Sannu"), {"role": "system", "content": "Be brief."}])
