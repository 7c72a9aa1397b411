import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from afrislm.translate.faults import FAILURE_MODES, faults, flag_failure_modes, is_repetitive

RAIN = "It rained a lot last night."


def make_rows(src, tgt, cut_off=False):
    return pl.DataFrame({"src": src, "tgt": tgt}, {"src": pl.String, "tgt": pl.String}).with_columns(cut_off=cut_off)


@pytest.mark.parametrize(
    ("src", "tgt", "fault"),
    [
        (RAIN, "ትናንት ማታ ብዙ ዝናብ ዘነበ።", None),
        (RAIN, None, "empty"),
        (RAIN, "\u00a0\n", "empty"),
        ("", "", "empty"),
        (RAIN, "An yi <unk>ruwan sama", "unknown_token"),
        (RAIN, "An yi ⁇ ruwan sama", "unknown_token"),
        (RAIN, "ትናንት ማ\ufffd", "unknown_token"),
        ("Type <unk> here.", "Andika <unk> hapa.", None),
        (RAIN, "IT RAINED, a lot last night", "copy"),
        (RAIN, "ዝናብ " * 8, "loop"),
        (RAIN, "ฝนตก" * 9, "loop"),
        (RAIN, "Mvua" + "." * 40, "loop"),
        (RAIN, "Mvua ilinyesha sana jana usiku. " * 3, "loop"),
        (RAIN, " ".join(f"{number}. Mvua ilinyesha sana," for number in range(9)), "loop"),
        ("Very, very, very, very, very good.", "Nzuri sana, sana, sana, sana, sana, sana.", None),
        ("Contents" + "." * 40, "Yaliyomo" + "." * 40, None),
        ("It costs 1,000,000,000,000.", "Ni shilingi 1,000,000,000,000.", None),
        ("Slowly, little by little.", "Díẹ̀díẹ̀, díẹ̀díẹ̀.", None),
    ],
)
def test_failure_mode_is_detected(src, tgt, fault):
    assert faults(make_rows([src], [tgt])).to_list() == [fault]


def test_flags_are_independent_and_the_most_severe_is_reported():
    rows = make_rows([RAIN], ["<unk> " * 9], cut_off=True)
    assert flag_failure_modes(rows).row(0, named=True) == dict(
        zip(FAILURE_MODES, (False, True, True, True, False), strict=True)
    )
    assert faults(rows).to_list() == ["cut_off"]


def test_empty_frame_has_no_failure_modes():
    assert flag_failure_modes(make_rows([], [])).schema == dict.fromkeys(FAILURE_MODES, pl.Boolean)
    assert faults(make_rows([], [])).is_empty()


@given(st.text(max_size=40), st.text(min_size=3, max_size=30))
def test_phrase_repeated_ten_times_is_a_loop_unless_the_source_repeats_it(start, phrase):
    looping = start + phrase * 10
    assert is_repetitive(RAIN, looping) and not is_repetitive(looping, looping)


def read_lines(path):
    return path.read_text(encoding="utf-8").removesuffix("\n").split("\n")


def test_human_translations_have_no_failure_mode_in_any_script(data):
    english = read_lines(data / "flores200/devtest/eng_Latn.devtest")
    for path in (data / "flores200/devtest").glob("[!e]*.devtest"):
        assert faults(make_rows(english, read_lines(path))).drop_nulls().to_list() == [], path.name


def test_loops_in_real_system_output_are_detected(data):
    directory = data / "mafand-system-outputs/yor"
    rows = make_rows(read_lines(directory / "test.en"), read_lines(directory / "m2m100_en_yor_zero.txt"))
    words = pl.col("tgt").str.split(" ")
    repetitive_rows = rows.filter(words.list.len() > 5 * words.list.n_unique())
    assert len(repetitive_rows) > 100 and flag_failure_modes(repetitive_rows)["loop"].mean() > 0.99
