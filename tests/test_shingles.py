import unicodedata

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from afrislm.curate.clean import build_dedup_key, clean_texts
from afrislm.curate.shingles import build_sets, decode_code_points, hash_shingles, hash_tokens
from afrislm.errors import UserError


def compute_key(text):
    return clean_texts(pl.Series([text])).select(build_dedup_key(pl.col("text"))).item()


def list_token_hashes(text, tokenizer=None):
    return hash_tokens(decode_code_points(pl.Series([text])), tokenizer).values.tolist()


@pytest.mark.parametrize(
    "texts",
    [
        [unicodedata.normalize(form, "ọ̀rọ̀") for form in ("NFC", "NFD")],
        ["'ya'ya ƙasa", "’ya’ya ƙasa", "ʼyaʼya ƙasa", "‘ya’ya  ƙasa "],
    ],
)
def test_equivalent_spellings_have_equal_keys_and_tokens(texts):
    assert len({compute_key(text) for text in texts}) == 1
    assert len({tuple(list_token_hashes(compute_key(text))) for text in texts}) == 1


@pytest.mark.parametrize(
    "texts",
    [["ọkọ", "ọkọ̀", "oko"], ["watu 12", "watu 13"], ["Musa", "musa"], ["ƙasa", "kasa"], ["ng'ombe", "ngombe"]],
)
def test_distinct_words_have_distinct_keys_and_tokens(texts):
    assert (
        len({tuple(list_token_hashes(compute_key(text))) for text in texts})
        == len({compute_key(text) for text in texts})
        == len(texts)
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ọ̀rọ̀ ẹ̀kọ́", ["ọ̀rọ̀", "ẹ̀kọ́"]),
        ("'n har'a, 12!", ["'n", "har'a", ",", "12", "!"]),
        ("ሰላም፡ነው።", ["ሰላም", "ነው", "።"]),
        ("我用GPU算。", ["我用", "GPU", "算", "。"]),
        ("น้ำดี", ["น้", "้ำ", "ำด", "ดี"]),
        ("नमस्ते दुनिया", ["नमस्ते", "दुनिया"]),
        (" ", []),
    ],
)
def test_default_tokenization_splits_words_symbols_and_bigrams(text, words):
    assert [[value] for value in list_token_hashes(text)] == [list_token_hashes(word) for word in words]


@given(st.lists(st.none() | st.text(), max_size=8), st.integers(0, 3))
def test_shingle_set_sizes_equal_those_of_python_sets(texts, skip):
    chars = decode_code_points(pl.Series(texts, dtype=pl.String)[skip:])
    texts = [text or "" for text in texts[skip:]]
    assert "".join(map(chr, chars.values)) == "".join(texts)
    values, offsets = hash_shingles(chars)
    sizes = np.diff(build_sets(values, offsets[:-1], offsets[1:]).offsets)
    assert sizes.tolist() == [len({text[i : i + 4] for i in range(max(len(text) - 3, 1))} - {""}) for text in texts]


def test_saved_truncation_and_padding_are_disabled(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    first, second, third = list_token_hashes("a b a", str(tmp_path))
    assert first == third != second


def test_directory_without_a_tokenizer_raises_user_error(tmp_path):
    with pytest.raises(UserError, match="Cannot read a tokenizer"):
        list_token_hashes("a", str(tmp_path))
