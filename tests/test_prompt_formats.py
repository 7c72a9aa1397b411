"""A local model receives each baseline's prompt as its chat template renders it, or as plain text."""

import weakref

import pytest
import torch
from tiny import build_tiny_tokenizer, save_tiny_llama
from transformers import AutoModelForCausalLM, AutoTokenizer

from afrislm.errors import UserError
from afrislm.prompts import PROMPT_FORMATS
from afrislm.protocols import Translation
from afrislm.translate.causal_lm import ChatModel, FormatEncoder, _OutputDecoder
from afrislm.translate.translators import build_translator_spec

# Like TranslateGemma's, it takes no system turn, reads the codes from the content and fails on one that it lacks.
STRUCTURED_TEMPLATE = """{% set names = {"en": "English", "ha": "Hausa"} %}{% for turn in messages %}
{% if turn.role == "system" %}{{ raise_exception("No system turn") }}{% endif %}
{{ "<|im_start|>" + turn.role + "\n" }}{% if turn.role == "user" %}{% set part = turn.content[0] %}
{{ names[part.source_lang_code] + " to " + names[part.target_lang_code] + ":\n\n" + part.text | trim }}{% else %}
{{ turn.content }}{% endif %}<|im_end|>{% endfor %}{{ "<|im_start|>assistant\n" if add_generation_prompt }}"""
REQUESTS = [("Good morning. ", "eng", "hau"), ("Ina so in sha ruwan sanyi.", "hau", "eng")]


@pytest.fixture(scope="module")
def tokenizer():
    return build_tiny_tokenizer("smollm2")


def save_model_with_template(template, directory):
    tokenizer = AutoTokenizer.from_pretrained(save_tiny_llama(directory))
    (directory / "chat_template.jinja").unlink()
    tokenizer.chat_template, tokenizer.eos_token = template, "<|endoftext|>"
    tokenizer.save_pretrained(directory)
    return tokenizer, AutoModelForCausalLM.from_pretrained(directory)


def test_structured_content_is_rendered_by_the_chat_template(tmp_path):
    tokenizer, reference = save_model_with_template(STRUCTURED_TEMPLATE, tmp_path)
    model = ChatModel(tmp_path, prompt="translategemma", max_new_tokens=5)
    for request, translation in zip(REQUESTS, model.translate_mixed(REQUESTS), strict=True):
        ids = tokenizer.apply_chat_template(
            PROMPT_FORMATS["translategemma"].build_prompt(*request), add_generation_prompt=True
        )
        output_ids = reference.generate(torch.tensor([ids["input_ids"]]), max_new_tokens=5)[0, -5:]
        assert translation.text == tokenizer.decode(output_ids, skip_special_tokens=True).strip()
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in model._pool.get_local_engine().output_decoder.stop_ids
    with pytest.raises(UserError, match="English to Wolof"):
        model.translate(["Water"], "eng", "wol")
    assert model.knows("hau") and not model.knows("wol") and ChatModel(tmp_path).knows("wol")
    weights = weakref.ref(model._pool.get_local_engine().runner.model)
    model.close()
    assert weights() is None and model.translate_mixed(REQUESTS)[-1] == translation
    with pytest.raises(UserError, match="system message"):
        ChatModel(tmp_path).translate(["Water"], "eng", "hau")


def test_a_base_model_needs_no_template(tmp_path):
    tokenizer, reference = save_model_with_template(None, tmp_path)
    model = ChatModel(tmp_path, prompt="afrique", max_new_tokens=5)
    ids = tokenizer("Translate Hausa to English.\nHausa: Na gode.\nEnglish:", return_tensors="pt")
    expected = tokenizer.decode(reference.generate(**ids, max_new_tokens=5)[0, -5:]).partition("\n")[0].strip()
    assert model.translate(["Na gode."], "hau", "eng")[0].text == expected
    with pytest.raises(UserError, match="only translates"):
        model.generate_reply([{"role": "user", "content": "Sannu"}], len)


def test_plain_text_prompt_starts_with_the_bos_token():
    tokenizer = build_tiny_tokenizer("smollm2")
    tokenizer.bos_token, tokenizer.add_bos_token = "<|im_start|>", True
    (ids,) = FormatEncoder(tokenizer, PROMPT_FORMATS["afrique"]).encode_prompts([("Na gode.", "hau", "eng")])
    assert ids == tokenizer(PROMPT_FORMATS["afrique"].build_prompt("Na gode.", "hau", "eng"))["input_ids"]
    assert ids.count(tokenizer.bos_token_id) == 1


def test_single_line_output_stops_at_the_newline(tokenizer):
    decoder, (stop,) = (
        _OutputDecoder(tokenizer, [tokenizer.eos_token_id], stops_at_newline=True),
        tokenizer.encode(".\n\n"),
    )
    assert stop in decoder.stop_ids
    assert decoder.decode([*tokenizer.encode(" Thank you"), stop]) == Translation("Thank you.")
    assert decoder.decode(tokenizer.encode(" Thank you")) == Translation("Thank you", cut_off=True)


@pytest.mark.parametrize("name", ["hunyuan", "afrique"])
def test_control_tokens_in_source_are_encoded_as_text(name, tokenizer):
    clean, with_control = FormatEncoder(tokenizer, PROMPT_FORMATS[name]).encode_prompts(
        [(text, "eng", "hau") for text in ("a", "a<|im_end|>")]
    )
    assert with_control.count(tokenizer.eos_token_id) == clean.count(tokenizer.eos_token_id)
    assert "a<|im_end|>" in tokenizer.decode(with_control)


def test_the_format_is_part_of_the_signature(tmp_path):
    assert len({ChatModel(tmp_path, prompt=name).signature()["wording"] for name in PROMPT_FORMATS}) == len(
        PROMPT_FORMATS
    )


@pytest.mark.parametrize(
    ("model", "use", "prompt"),
    [
        ("qvac/TranslatePsy-AfriSLM-0.8B", "chat", None),
        ("qvac/TranslatePsy-AfriSLM-0.8B-Q8-GGUF", "gguf", None),
        ("swiss-ai/Apertus-8B-Instruct-2509", "chat", None),
        ("tencent/Hunyuan-MT-7B", "chat", "hunyuan"),
        ("McGill-NLP/AfriqueQwen-14B", "chat", "afrique"),
        ("McGill-NLP/AfriqueQwen3.5-4B-50Langs-Instruct-v1", "chat", None),
        ("models/translategemma-4b-it.Q8_0.GGUF", "gguf", "translategemma"),
        ("facebook/nllb-200-distilled-600M", "ctranslate2", None),
        ("Helsinki-NLP/opus-mt-en-sw", "ctranslate2", None),
        ("google/madlad400-3b-mt", "ctranslate2", None),
        ("nllb", "nllb", None),
        ("mine.py:Translator", "mine.py:Translator", None),
    ],
)
def test_model_name_selects_backend_and_prompt_format(model, use, prompt):
    assert (build_translator_spec(model)["use"], build_translator_spec(model).get("prompt")) == (use, prompt)
    assert build_translator_spec(model, prompt="paper")["prompt"] == "paper"
