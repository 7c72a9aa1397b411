"""Language lookup, scripts and declarations."""

import polars as pl
import pycountry
import pytest

from afrislm.corpus.pairs import compute_pair_ids
from afrislm.errors import UserError
from afrislm.languages import Language, declare_languages, language, list_languages
from afrislm.quality.api import read_frame


@pytest.mark.parametrize(
    ("spellings", "code", "name"),
    [
        ("om orm gaz gaz_Latn om_KE OROMO", "gaz", "Oromo"),
        ("mg mlg plt plt_Latn", "plt", "Malagasy"),
        ("ny nya Chichewa", "nya", "Nyanja"),
        ("st Sesotho sot_Latn", "sot", "Southern Sotho"),
        ("sn sna-Latn", "sna", "Shona"),
        ("ak aka twi twi_Latn", "aka", "Akan"),
        ("ber tzm_Tfng", "tzm", "Tamazight"),
        ("zh zho-CN cmn_Hans zh-Hans-CN", "zho", "Chinese"),
        ("ar ara arb_Arab", "arb", "Arabic"),
        ("ko kor_Hang kor_Kore", "kor", "Korean"),
        ("ee ewe Ewe ewe_Latn", "ewe", "Ewe"),
        ("hau_Arab ha-arab-NG", "hau_Arab", "Hausa (Arabic script)"),
        ("teo TEO", "teo", "Teso"),
        ("ti tir_Ethi ti-Ethi-ER", "tir", "Tigrinya"),
        ("ti-Latn", "tir_Latn", "Tigrinya (Latin script)"),
        ("shi-Latn shi_latn_MA", "shi_Latn", "Tachelhit (Latin script)"),
        ("ff ff-Latn", "ful", "Fulah"),
        ("ff-Adlm ful_Adlm", "ful_Adlm", "Fulah (Adlam script)"),
        ("sr-Cyrl srp_Cyrl", "srp_Cyrl", "Serbian (Cyrillic script)"),
    ],
)
def test_equivalent_spellings_resolve_to_one_language(spellings, code, name):
    assert {(language(text).code, language(text).name) for text in spellings.split()} == {(code, name)}


@pytest.mark.parametrize("spelling", ["", "xx", "zzz", "Klingonese", "eng-", "hau_Abcd", "ewe_Abcd"])
def test_unknown_spellings_raise(spelling):
    with pytest.raises(UserError, match="Unknown"):
        language(spelling)


def test_every_code_in_the_table_resolves_to_its_language():
    for entry in list_languages():
        codes = [entry.code, entry.name, entry.iso1, entry.nllb, entry.bouquet, entry.smol, entry.madlad, entry.opus100]
        assert {language(code).code for code in [*codes, *entry.aliases] if code} == {entry.code}


def test_the_table_records_languages_that_external_models_do_not_support():
    assert {entry.code for entry in list_languages() if entry.group and not entry.nllb} == {"pcm", "apd", "ktu"}
    assert all(entry.afrolid and entry.nllb in entry.glotlid for entry in list_languages("africa-iid"))
    assert not language("English").afrolid


def test_different_scripts_never_share_a_code():
    scripts = ("Latn", "Tfng", "Adlm", "Cyrl", "Arab", "Ethi")
    for entry in pycountry.languages:
        codes = {language(f"{entry.alpha_3}-{script}").code for script in scripts}
        assert len(codes) == len(scripts) and all(language(code).code == code for code in codes)


def test_flores_codes_need_a_script_only_for_a_second_script():
    from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

    valid_codes = [code for code in FAIRSEQ_LANGUAGE_CODES if pycountry.languages.get(alpha_3=code[:3])]
    expected = {"ace_Arab", "bjn_Arab", "kas_Deva", "knc_Arab", "sat_Beng", "srp_Cyrl", "taq_Tfng", "zho_Hant"}
    assert {code for code in valid_codes if language(code) != language(code[:3])} == expected


@pytest.mark.parametrize("header", ["en,shi-Latn,shi-Tfng", "eng_Latn,text_shi_Latn,text_shi_Tfng"])
def test_a_file_with_two_scripts_gives_two_corpora(tmp_path, header):
    (file := tmp_path / "corpus.csv").write_text(f"{header}\nWater,Aman,ⴰⵎⴰⵏ\n", encoding="utf-8")
    pairs = pl.concat(read_frame(file, "en", tgt) for tgt in ("shi-Latn", "shi-Tfng"))
    assert pairs.select("tgt_lang", "tgt").rows() == [("shi_Latn", "Aman"), ("shi_Tfng", "ⴰⵎⴰⵏ")]
    assert compute_pair_ids(pairs.with_columns(tgt=pl.lit("2027"))).n_unique() == 2


def test_declarations_can_set_the_script():
    try:
        declare_languages(
            Language("shi_Latn", "Tashelhit"), Language("srp", "Serbian", "Cyrl"), Language("hau", "Hausa", "Arab")
        )
        assert language("shi-Latn-MA") == Language("shi_Latn", "Tashelhit", "Latn")
        assert [language(tag).code for tag in ("sr-Cyrl", "ha-Arab", "hau_Latn")] == ["srp", "hau", "hau_Latn"]
        with pytest.raises(UserError, match="its code is 'ewe'"):
            declare_languages(Language("ewe_Latn", "Eve"))
    finally:
        declare_languages()
