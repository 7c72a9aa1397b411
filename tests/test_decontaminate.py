import csv
import random
import re
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st
from text_files import read_lines
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from afrislm.curate.clean import clean_texts
from afrislm.curate.decontaminate import BenchmarkIndex, Decontamination

TEST_SENTENCES = [
    "The farmers didn't sell their maize this year.",
    "Ọ̀rọ̀ náà dùn mọ́ àwọn ọmọ ilé ẹ̀kọ́.",
    "The river rose. Nobody could cross it.",
    "ልጆቹ ዛሬ ወደ ትምህርት ቤት ሄዱ።",
    "Yes.",
    "1.",
    "Fish &amp; chips are <b>sold</b> at the cafÃ© by the harbour.",
    "今天早上孩子们去了市场。",
    "เด็กๆไปตลาดเมื่อเช้านี้",
    "Dr. Musa paid 3.5 naira at 10:30 a.m. on Monday.",
    "It was late. The bus from the northern towns had still not reached our village.",
    "One. Two. Three. Four. Five. Six. Seven. Eight. Nine. Ten.",
    "Die Straße ist heute leider gesperrt.",
    None,
    "...",
]
VERBATIM_SENTENCES = [
    "Nobody was hurt. Police closed the road. Schools stayed open.",
    "Yes. Mr. Bello sat down. Akekho owalimala.",
    "I didn't go.",
    "Ufikile u-Musa.",
    "Ufikile uThemba.",
    "She is now here.",
    "Prices of maize rose sharply last week.",
    "Umongameli uHifikepunye wafika izolo.",
    "We don 't know what the l' eau sign means .",
    "今天早上孩子们去了市场。",
    "เด็กๆไปตลาดกับคุณแม่เมื่อเช้านี้",
    "ขอบคุณครับ",
]
WRAPPERS = [
    "Translate into Hausa\n{}",
    "KANO - {}",
    "(Reuters) {}",
    "1) {}",
    "He said, {}",
    "[INST] {} [/INST]",
    "He said '{}' and left",
    "He said ‘{}’ and left",
    "<h1>Market news</h1><p>{}</p>",
    "<|im_start|>user\n{}<|im_end|>",
]


def clean_to_series(texts):
    return clean_texts(pl.Series(texts, dtype=pl.String))["text"]


@pytest.fixture(scope="module")
def tokenizer_directory(tmp_path_factory):
    directory, tokenizer = tmp_path_factory.mktemp("bpe"), Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([text.lower() for text in TEST_SENTENCES if text], trainer)
    tokenizer.save(str(directory / "tokenizer.json"))
    return str(directory)


@pytest.fixture(scope="module", params=["words", "bpe"])
def index(request, tokenizer_directory):
    return BenchmarkIndex(
        pl.Series(TEST_SENTENCES), Decontamination(tokenizer=tokenizer_directory if request.param == "bpe" else None)
    )


@pytest.mark.parametrize(
    ("text", "position"),
    [
        *((text, position) for position, text in enumerate(TEST_SENTENCES[:-2])),
        (TEST_SENTENCES[0].upper(), 0),
        ("«The farmers didn’t sell their maize this year»", 0),
        ("‘The farmers didnʼt sell their maize this year.’", 0),
        (f"Translate into Hausa: {TEST_SENTENCES[0]}", 0),
        (f'Please put "{TEST_SENTENCES[0][:-1]}" into Hausa', 0),
        (f"Hello.. {TEST_SENTENCES[0]} Why not?", 0),
        (f"Hello..{TEST_SENTENCES[0]}", 0),
        ("Some other words come first. " * 30 + TEST_SENTENCES[0], 0),
        (unicodedata.normalize("NFD", TEST_SENTENCES[1]).upper(), 1),
        (f"Translate into Hausa: {TEST_SENTENCES[2]}", 2),
        (f"It rained for days. {TEST_SENTENCES[2]} We waited.", 2),
        ("ሰላም ነው፡፡ ልጆቹ ዛሬ ወደ ትምህርት ቤት ሄዱ፡፡ ደህና ነኝ፡፡", 3),
        ("ሰላም፡ነው።ልጆቹ፡ዛሬ፡ወደ፡ትምህርት፡ቤት፡ሄዱ።", 3),
        ("YES!", 4),
        ("Fish & chips are sold at the café by the harbour.", 6),
        (f"你好。{TEST_SENTENCES[7]}然后下雨了。", 7),
        (f"Translate into Zulu: {TEST_SENTENCES[8]}", 8),
        (f"Guess what? {TEST_SENTENCES[9]} He did.", 9),
        ("The bus from the northern towns had still not reached our village.", 10),
        (f"Count with me: {TEST_SENTENCES[11]} Well done.", 11),
        ("DIE STRASSE IST HEUTE LEIDER GESPERRT", 12),
        ("Yes. We went home early.", None),
        ("1. Open the door.", None),
        ("It was late.", 10),
        ("It was late. We left.", None),
        ("The farmers didn't sell their goats.", None),
        ("Oro naa dun mo awon omo ile eko.", 1),
        ("今天晚上老师们去了学校。", None),
        ("?!", None),
        ("", None),
        (None, None),
    ],
)
def test_match_returns_the_expected_position(index, text, position):
    assert index.match(clean_to_series([text])).to_list() == [position]


@pytest.mark.parametrize("use_tokenizer", [False, True])
def test_embedded_respaced_and_split_test_lines_match(tokenizer_directory, use_tokenizer):
    cases = {wrapper.format(VERBATIM_SENTENCES[i]): i for wrapper in WRAPPERS for i in (6, 7, 8, 9, 10)} | {
        "Nobody was hurt.": 0,
        "police closed the road": 0,
        "Police closed the road. Schools stayed open.": 0,
        "Mr. Bello sat down.": 1,
        "Akekho owalimala.": 1,
        "I didn &apos;t go .": 2,
        "I did n't go .": 2,
        "Ufikile uMusa.": 3,
        "Ufikile u @-@ Themba .": 4,
        "Kuthiwa umongameli u-Hifikepunye wafika izolo ebusuku": 7,
        "Well, we don't know what the l'eau sign means at all": 8,
        "他说今天早上孩子们去了市场然后下雨了": 9,
        "他说 今天 早上 孩子们 去 了 市场 然后 下雨 了": 9,
        "เขาบอกว่าเด็กๆไปตลาดกับคุณแม่เมื่อเช้านี้แล้วกลับบ้าน": 10,
        "Yes.": None,
        "Mr.": None,
        "Nobody was hurt in the fire.": None,
        "She is nowhere.": None,
        "They say she is now here with us.": None,
        "In Kano and Zaria prices of maize rose sharply last weekend": None,
        "In Kano and Zaria caprices of maize rose sharply last week": None,
        "เขาบอกว่าขอบคุณครับแล้วกลับบ้าน": None,
    }
    index = BenchmarkIndex(
        pl.Series(VERBATIM_SENTENCES), Decontamination(tokenizer=tokenizer_directory if use_tokenizer else None)
    )
    assert dict(zip(cases, index.match(clean_to_series(list(cases))), strict=True)) == cases


def test_empty_index_and_empty_query_are_supported(index):
    assert BenchmarkIndex(pl.Series([], dtype=pl.String)).match(pl.Series(["Yes."])).to_list() == [None]
    assert index.match(pl.Series([], dtype=pl.String)).is_empty()


def test_index_is_thread_safe(index):
    texts = clean_to_series(TEST_SENTENCES * 200)
    with ThreadPoolExecutor(4) as pool:
        assert all(result.equals(index.match(texts)) for result in pool.map(index.match, [texts] * 4))


def list_runs(text, lengths, min_words):
    """Return the words of the whole Latin-script `text`, then of each run of segments with at least `min_words`."""
    text = unicodedata.normalize("NFKD", regex.sub(r"[\p{Cf}'‘’ʼ`´]", "", text).casefold())
    text = regex.sub(r"\p{M}", "", text).translate(str.maketrans("ɓɗƙƴ", "bdky"))
    segments = [
        words for segment in re.split('[.!?:"“”«»]', text) if (words := regex.findall(r"[\p{L}\p{M}\p{N}]+", segment))
    ]
    runs = [segments[i : i + n] for n in lengths for i in range(len(segments) - n + 1)]
    runs = [segments, *(run for run in runs if sum(map(len, run)) >= min_words)]
    return [[word for segment in run for word in segment] for run in runs if run]


def list_variants(text):
    joined = re.sub(r" ?(?:@-@|[-‐‑]) ?| ['‘’ʼ] ?|['‘’ʼ] | ([nN]['’][tT])", r"\1", text)
    return {text, joined} if len(text) <= 60 else {text}


def build_reference_index(variants):
    """Return the token sets, phrases and sentences that the documented rules index for `variants`."""
    indexed_runs = [words for variant in variants for words in list_runs(variant, (1, 8), 8)]
    runs = [(words, "".join(words)) for variant in variants for words in list_runs(variant, range(1, 9), 1)]
    return (
        [set(words) for words in indexed_runs],
        {"".join(words) for words in indexed_runs if len("".join(words)) >= (10 if len(words) >= 6 else 32)},
        {tuple(words) for words, letters in runs if words[1:] and len(letters) >= (5 if words[2:] else 12)},
    )


def matches_reference(text, sets, phrases, sentences, threshold):
    if not (runs := list_runs(text, range(1, 9), 4)):
        return False
    substrings = {"".join(runs[0][i:j]) for j in range(len(runs[0]) + 1) for i in range(j)}
    is_similar = (len(a & b) / len(a | b) >= threshold for a in map(set, runs) for b in sets)
    return tuple(runs[0]) in sentences or bool(substrings & phrases) or any(is_similar)


def match_and_verify(tests, texts, threshold=0.9):
    """Return the matches of `BenchmarkIndex` without containment, after checking them against brute force."""
    variants = [{raw, *list_variants(text)} for raw, text in zip(tests, clean_to_series(tests), strict=True)]
    texts, full_index = clean_to_series(texts), build_reference_index(set().union(*variants))
    settings = Decontamination(threshold=threshold, containment=False)
    matches = BenchmarkIndex(pl.Series(tests, dtype=pl.String), settings).match(texts)
    for text, position in zip(texts, matches, strict=True):
        reference_index = full_index if position is None else build_reference_index(variants[position])
        assert any(matches_reference(variant, *reference_index, threshold) for variant in list_variants(text)) == (
            position is not None
        ), text
    return matches


@pytest.mark.parametrize("seed", range(3))
def test_respaced_substring_matches_equal_brute_force(seed):
    rng = random.Random(seed)

    def generate_noise(max_length):
        return "".join(rng.choices("abcd .'-", [6, 6, 6, 6, 7, 1, 1, 1], k=rng.randint(0, max_length)))

    shared_prefix = "abcd" * 9  # lines that share an anchor
    tests = [rng.choice(["", "", shared_prefix, shared_prefix[:11]]) + generate_noise(70) for _ in range(150)]
    respaced = [re.sub(" ", lambda _: rng.choice([" ", "", "-"]), test) for test in tests * 2]
    texts = [
        generate_noise(20) + rng.choice(["", " "]) + text + rng.choice(["", " "]) + generate_noise(20)
        for text in respaced + tests
    ]
    texts += [segment for test in tests for segment in test.split(".")]
    assert 100 < match_and_verify(tests, texts, 1.0).null_count() < len(texts) - 100


LINES = st.lists(st.lists(st.sampled_from([*"abcdeFGHọ1", ".", ",", ":", "'"]), max_size=30).map(" ".join), max_size=12)


@given(LINES, LINES, st.sampled_from([0.5, 0.75, 0.9, 1.0]))
def test_random_line_matches_equal_brute_force(tests, texts, threshold):
    assert len(match_and_verify(tests, texts, threshold)) == len(texts)


@pytest.mark.parametrize("threshold", [0.7, 0.9])
def test_matches_near_the_threshold_equal_brute_force(threshold):
    rng, vocabulary = random.Random(0), [f"w{i}" for i in range(150)]
    tests = [rng.sample(vocabulary, rng.randint(1, 45)) for _ in range(200)]
    texts = [
        test[rng.randint(0, 3) :] + rng.sample([*vocabulary, *"abcdefghijklm."], rng.randint(0, 3))
        for test in tests * 4
    ]
    matches = match_and_verify([" ".join(test) for test in tests], [" ".join(text) for text in texts], threshold)
    assert 50 < matches.null_count() < 750


@pytest.mark.parametrize("name", ["hau", "nso", "zul"])
def test_corrected_flores_matches_equal_brute_force(data, name):
    original, corrected = (
        read_lines(data / directory / f"devtest/{name}_Latn.devtest")
        for directory in ("flores200", "flores200-corrected")
    )
    changed = [text for text, original_text in zip(corrected, original, strict=True) if text != original_text]
    assert match_and_verify(original, changed).null_count() < len(changed)
    matches = BenchmarkIndex(pl.Series(original)).match(clean_to_series(corrected))
    assert all(
        position is not None
        for position, before, after in zip(matches, original, corrected, strict=True)
        if before == after
    )


@pytest.mark.parametrize("name", ["eng_Latn", "zul_Latn", "amh_Ethi", "yor_Latn"])
def test_flores_matches_in_any_wrapper_and_spacing(data, name):
    tests = read_lines(data / f"flores200/devtest/{name}.devtest")
    index, long_lines = (
        BenchmarkIndex(pl.Series(tests)),
        [line for line in tests if len(regex.findall(r"\p{L}", line)) >= 32],
    )
    rows = [wrapper.format(line) for wrapper in WRAPPERS for line in long_lines]
    rows += [re.sub(r"(\w)['’](\w)", r"\1 &apos;\2", line) for line in tests] + [
        line.replace("-", "") for line in tests
    ]
    assert len(long_lines) > 900 and index.match(clean_to_series(rows)).null_count() == 0


def test_flores_index_matches_afrimte_and_almost_no_ntrex(data):
    index = BenchmarkIndex(
        pl.Series([line for file in sorted(data.glob("flores200/dev*/*")) for line in read_lines(file)])
    )
    sources = [line for file in data.glob("afrimte/*.eng-*.src.txt") for line in read_lines(file)]
    assert len(sources) > 1000 and index.match(clean_to_series(sources)).null_count() == 0
    ntrex_lines = [line for file in data.glob("ntrex128/**/newstest*") for line in read_lines(file)]
    assert len(ntrex_lines) > 40_000 and index.match(clean_to_series(ntrex_lines)).count() < 0.001 * len(ntrex_lines)


def test_mafand_test_sentences_are_detected_in_menyo(data):
    tests = read_lines(data / "mafand/text_files/en-yor/test.en")
    english = []
    for path in data.glob("menyo20k/*.tsv"):
        with path.open(encoding="utf-8", newline="") as file:
            english += [row[0] for row in csv.reader(file, delimiter="\t") if row]
    shared = sorted(set(english) & set(tests))
    index = BenchmarkIndex(pl.Series(tests))
    assert len(shared) > 1000 and index.match(clean_to_series(shared)).null_count() == 0
    assert len(shared) <= index.match(clean_to_series(english)).count() < len(english) / 10
