"""Fragments, edited copies and other spellings of a test sentence are rejected on every route to training."""

import json
import random
import textwrap

import polars as pl
import pytest

from afrislm.corpus.sources import Source
from afrislm.curate import containment
from afrislm.curate.api import Curation, curate_pairs, plan_human, plan_read
from afrislm.curate.chat_stage import plan_chats
from afrislm.curate.clean import clean_texts
from afrislm.curate.decontaminate import BenchmarkIndex, Decontamination
from afrislm.runs.plan import plan
from afrislm.store.stage import build_stage
from benchmarks import leaks

TEST_SENTENCES = [
    "The council promised to repair the wooden bridge before the long rains begin in the northern district.",
    "Traders from three villages carry their onions across it every market day.",
    "Àwọn àgbẹ̀ ń ṣiṣẹ́ ní oko wọn.",
    "Ƴaƴan ƙauyen sun ɗauki ɓawon.",
    "Yεbεkɔ afuom ɔkyena.",
    "ፀሐይ ዛሬ ወጣች።",
    "Izingane zasesikoleni zihambile ngokushesha ekuseni namuhla.",
    "今天早上村里的孩子们一起去了河边的市场买水果和蔬菜。",
    "วันนี้ตอนเช้าเด็กๆในหมู่บ้านไปตลาดริมแม่น้ำเพื่อซื้อผลไม้และผัก",
    "Ọkọ̀",
    "वह काम करता है।",
]
FRAGMENT = "promised to repair the wooden bridge before the"


def match_text(index, text):
    return index.match(clean_texts(pl.Series([text]))["text"]).item()


@pytest.fixture(scope="module")
def index():
    return BenchmarkIndex(pl.Series(TEST_SENTENCES))


@pytest.mark.parametrize(
    ("text", "position"),
    [
        (FRAGMENT, 0),
        (f"Nobody believes that they {FRAGMENT} election, or at any other time", 0),
        ("Summarise this:\nto repair the wooden bri-\ndge before the long rains", 0),
        ("The council promised to repair the iron bridge before the long rains begin in the southern district.", 0),
        ("Traders from villages carry all their onions across it every day.", 1),
        ("NewsTraders from three villages carry their onions across it every market day.", 1),
        ("in the northern district. Traders from three villages carry", 1),
        ("Izingane zasesikoleni zihambile masinyane ekuseni namuhla.", 6),
        ("孩子们一起去了河边的市场", 7),
        ("เด็กๆในหมู่บ้านไปตลาดริมแม่น้ำเพื่อซื้อ", 8),
        ("before the long rains", None),
        ("We must plant the beans before the long rains begin.", None),
        ("The council promised to open a clinic in the northern district.", None),
        ("他们一起去了学校。", None),
        ("ฉันชอบผลไม้และผัก", None),
    ],
)
def test_fragments_and_edited_copies_match(index, text, position):
    assert match_text(index, text) == position


@pytest.mark.parametrize(
    ("text", "position"),
    [
        ("Awon agbe n sise ni oko won.", 2),
        ("Àwo\u0329n àgbe\u0329\u0300 ń s\u0329is\u0329e\u0329\u0301 ní oko wo\u0329n.", 2),
        ("'Ya'yan kauyen sun dauki bawon.", 3),
        ("Yɛbɛkɔ afuom ɔkyena.", 4),
        ("YƐBƐKƆ AFUOM ƆKYENA", 4),
        ("Yєbєkↄ afuom ↄkyena.", 4),
        ("Yebeko afuom okyena.", 4),
        ("ጸሀይ ዛሬ ወጣች።", 5),
        ("o\u0329ko\u0329\u0300!", 9),
        ("ọkọ", None),
        ("oko", None),
        ("वह कम करता है।", None),
    ],
)
def test_other_spellings_match_except_for_a_single_short_word(index, text, position):
    assert match_text(index, text) == position


def test_containment_can_be_disabled():
    assert match_text(BenchmarkIndex(pl.Series(TEST_SENTENCES), Decontamination(containment=False)), FRAGMENT) is None


def align_words(row, i, test, j):
    """Return the index pairs of the greedy alignment through `row[i]` and `test[j]`."""
    pairs = [(i, j)]
    for step in (-1, 1):
        a, b = i, j
        while matches := [
            (x, y)
            for x, y in ((a + step * (1 + m), b + step * (1 + n)) for m, n in containment._SKIPS)
            if 0 <= x < len(row) and 0 <= y < len(test) and row[x] == test[y]
        ]:
            a, b = matches[0]
            pairs.append((a, b))
    return pairs


def is_contained(row, sentences):
    """Apply the documented rules to the one-segment `row`, without an index."""
    test = [word for sentence in sentences for word in sentence]
    owners = [number for number, sentence in enumerate(sentences) for _ in sentence]
    ngrams = {tuple(test[j : j + 8]) for j in range(len(test) - 7)}
    if any(tuple(row[i : i + 8]) in ngrams for i in range(len(row) - 7)):
        return True
    for i, j in ((i, j) for i in range(len(row) - 2) for j in range(len(test)) if row[i : i + 3] == test[j : j + 3]):
        row_indices, test_indices = zip(*align_words(row, i, test, j), strict=True)
        test_length = sum(map(len, sentences[owners[min(test_indices)] : owners[max(test_indices)] + 1]))
        letter_count = sum(len(row[index]) for index in row_indices)
        sizes = len(row_indices) / min(len(row), test_length), len(row_indices), letter_count
        if (sizes >= containment.COVERAGE_RULES).all(axis=1).any():
            return True
    return False


@pytest.mark.parametrize("seed", range(2))
def test_containment_equals_brute_force(seed):
    rng = random.Random(seed)
    vocabulary = [letter * length for letter in "abcdefgh" for length in (3, 5, 9)]
    sentences = [rng.choices(vocabulary, k=rng.randint(3, 16)) for _ in range(25)]
    words, rows = [word for sentence in sentences for word in sentence], []
    for _ in range(400):
        start = rng.randrange(len(words))
        row = words[start : start + rng.randint(3, 12)]
        for _ in range(rng.randint(0, 4)):
            position = rng.randint(0, len(row))
            row[position : position + rng.randint(0, 1)] = rng.choices(vocabulary, k=rng.randint(0, 3))
        rows.append(row)
    tests, texts = (pl.Series([" ".join(row) for row in table]) for table in (sentences, rows))
    whole_matches = BenchmarkIndex(tests, Decontamination(containment=False)).match(texts).is_not_null()
    expected = whole_matches | pl.Series([is_contained(row, sentences) for row in rows])
    assert BenchmarkIndex(tests).match(texts).is_not_null().to_list() == expected.to_list()
    assert whole_matches.sum() + 50 < expected.sum() < 350


def test_frequent_ngrams_do_not_hide_a_fragment():
    tests = pl.Series([f"Please tell me the name of item {n} and of shelf {n} in the store." for n in range(5000)])
    assert match_text(BenchmarkIndex(tests), "of item 4321 and of shelf 4321 in") is not None


def test_pairs_are_rejected_and_kept_text_retains_its_diacritics():
    pairs = pl.DataFrame(
        {
            "src": [FRAGMENT, "The farmers are working.", "It is a vehicle.", "It is a vehicle."],
            "tgt": ["Wọ́n ṣèlérí láti tún afárá náà ṣe.", "Awon agbe n sise ni oko won.", "Ọkọ̀ ni.", "Oko ni."],
        }
    )
    result = curate_pairs(pairs, "en", "yo", test_sets=[TEST_SENTENCES], lid="none", near=None)
    assert result.rejected.select("row", "reason", "test_sentence").rows() == [
        (1, "test_set", TEST_SENTENCES[0]),
        (2, "test_set", TEST_SENTENCES[2]),
    ]
    assert result.kept["tgt"].to_list() == ["Ọkọ̀ ni.", "Oko ni."]


def test_wrapped_lines_of_a_document_are_rejected():
    document = "\n".join([*textwrap.wrap(TEST_SENTENCES[0], 56), "The clinic opens on Monday."])
    result = curate_pairs([document], "en", None, test_sets=[TEST_SENTENCES], lid="none")
    assert result.kept["src"].to_list() == ["The clinic opens on Monday."]


@pytest.fixture
def test_set(tmp_path):
    (file := tmp_path / "test.txt").write_text("\n".join(TEST_SENTENCES), encoding="utf-8")
    return str(file)


def test_conversations_are_rejected(tmp_path, test_set):
    prompts = [f"What does {FRAGMENT} mean?", "Translate this: Awon agbe n sise ni oko won", "Name a river."]
    records = [
        {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "Nile"}]} for text in prompts
    ]
    (file := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    source = Source(name="chats", role="pool", chat=True, files=[str(file)])
    artifact = build_stage(plan_chats(tmp_path / "store", "mix", [source], None, [test_set], Decontamination()))
    assert artifact.read_table("rejected").sort("row").select("row", "reason").rows() == [
        (1, "test_set"),
        (2, "test_set"),
    ]


def test_human_pairs_are_rejected(tmp_path, test_set):
    (file := tmp_path / "human.tsv").write_text(f"eng\tswh\n{FRAGMENT}\tWaliahidi.\nGood morning.\tHabari.\n")
    source = Source(name="human", role="human", src="eng", tgt="swh", files=[str(file)])
    stage = plan_human(plan_read(tmp_path / "store", "human", [source], "human"), None, Curation(test_sets=[test_set]))
    assert build_stage(stage).read_table("kept")["src"].to_list() == ["Good morning."]


TEACHER = """
from afrislm.protocols import Translation

class Teacher:
    def translate(self, texts, src_lang, tgt_lang):
        return [Translation("Awon agbe n sise ni oko won." if "farmers" in text else "Ojo n ro.") for text in texts]
"""


def test_teacher_output_is_rejected(tmp_path, test_set):
    (teacher := tmp_path / "teacher.py").write_text(TEACHER)
    (documents := tmp_path / "documents.txt").write_text("The farmers are at work.\nIt is raining today.\n")
    mix = {
        "sources": [{"name": "web", "src": "eng", "files": str(documents)}],
        "synthesize": {"teacher": f"{teacher}:Teacher", "languages": ["yo"]},
        "score": None,
    }
    benchmark = {"name": "test", "role": "benchmark", "src": "eng", "tgt": "yor", "files": [test_set, test_set]}
    recipe = {"name": "leak", "sources": [benchmark], "curate": {"lid": "none"}, "mixes": {"synthetic": mix}}
    artifact = build_stage(plan(recipe, [], tmp_path / "store").get_stage("curate"))
    assert artifact.read_table("kept")["tgt"].to_list() == ["Ojo n ro."]
    assert artifact.read_table("rejected")["reason"].to_list() == ["test_set"]


@pytest.mark.integration
@pytest.mark.parametrize("code", leaks.LANGUAGES)
def test_escape_and_false_removal_rates_meet_the_targets(data, code):
    rates = leaks.measure_language(data, code)
    assert rates.pop("unrelated_removed") <= 0.5
    assert max(rates.values()) <= 3, rates
