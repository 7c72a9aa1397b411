"""The `light` estimators: tokeniser, lexicon, classifier, adaptation to a pool, and calibration through English."""

import io
import math
import unicodedata
import zlib
from collections import Counter
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from afrislm.corpus.pairs import compute_pair_ids, swap_direction
from afrislm.corpus.read import Layout
from afrislm.errors import UserError
from afrislm.quality import adaptation, estimators, lexicon, light
from afrislm.quality.adaptation import AdaptiveLight
from afrislm.quality.api import read_frame, score
from afrislm.quality.lexicon import compute_alignment_stats, fit_lexicon, tokenize_texts
from afrislm.quality.light import Light, corrupt_targets, swap_by_length
from afrislm.quality.trials import (
    build_contrast_sets,
    clean_corpora,
    corrupt_pairs,
    measure_agreement,
    read_flores_and_ntrex,
)

SCRIPTS = {
    "latin": ("abdefgiklmnoprstuwy", " "),
    "marked": (["ọ̀", "ẹ́", "à", "ṣ", "b", "k", "l", "r", "ú", "j"], " "),
    "ethiopic": ([chr(0x1200 + 8 * row + order) for row in (0, 1, 3, 5, 6, 12, 14, 18) for order in range(7)], "፡"),
    "han": ([chr(0x4E00 + 7 * i) for i in range(300)], ""),
    "thai": ("กขคงจชดตทนบปพมยรลวสหอาเแ", ""),
    "adlam": ([chr(0x1E922 + i) for i in range(28)], " "),
}


def generate_corpus(pair_count, script="latin"):
    """Word-for-word translations between two synthetic languages, with Zipf's law for their 300 words."""
    rng, (letters, space) = np.random.default_rng(0), SCRIPTS[script]
    sizes = (1, 3) if script == "han" else (3, 7)
    source = ["".join(rng.choice(list("acehijnorstvxz"), rng.integers(3, 8))) for _ in range(300)]
    target = ["".join(rng.choice(list(letters), rng.integers(*sizes))) for _ in range(300)]
    weights = 1 / np.arange(3, 303)
    rows = [rng.choice(300, rng.integers(5, 14), p=weights / weights.sum()) for _ in range(pair_count)]
    src, tgt = (
        [separator.join(words[i] for i in row) for row in rows] for words, separator in ((source, " "), (target, space))
    )
    return pl.DataFrame({"src_lang": "eng", "tgt_lang": "swh", "src": src, "tgt": tgt})


def split_rows(tokens):
    return [row.tolist() for row in np.split(tokens.keys, tokens.starts[1:-1])]


def tokenize_text(text):
    return [split_rows(token_type)[0] for token_type in tokenize_texts(pl.Series([text]))]


def compute_aucs(scored, names):
    table = measure_agreement(build_contrast_sets(scored), names, by=["damage"], samples=0)
    return {(kind, name): value for kind, name, value in table["damage", "estimator", "value"].iter_rows()}


def list_position_bins(row):
    return [
        bin_index for bin_index in range(8) for _ in row[bin_index * len(row) // 8 : (bin_index + 1) * len(row) // 8]
    ]


@pytest.fixture(scope="module")
def weights():
    return Light().learn(generate_corpus(400))


@pytest.fixture(scope="module")
def held_out():
    return generate_corpus(500)[400:]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", 0),
        (" \t\n\u200b", 0),
        ("\u0301", 0),
        ("ọ̀rọ̀ àgbà", 2),
        ("’ya’ya ƙasa ɗaya har'a 'n ng'ombe", 6),
        ("ሰላም፡ነው።", 3),
        ("हिन्दी भाषा", 2),
        ("ⴰⵣⵓⵍ ⴼⵍⵍⴰⵡⵏ", 2),
        ("你好吗", 3),
        ("𠀀𪜀", 2),
        ("ngo-2020, 5km", 5),
        ("a\x00b", 2),
    ],
)
def test_word_count_is_correct_in_each_script(text, words):
    assert len(tokenize_text(text)[0]) == 3 * words


@given(st.text("aeoẹọṣńÀÉỌ \u0300\u0301\u0323", max_size=20))
def test_tokens_are_invariant_to_normal_form_and_case(text):
    assert tokenize_text(unicodedata.normalize("NFC", text)) == tokenize_text(
        unicodedata.normalize("NFD", text.lower())
    )


@given(st.lists(st.sampled_from(["a", "na", "maji", "majibu", "kijiji", "12"]), min_size=1, max_size=12))
def test_ngrams_equal_slices_of_the_text(words):
    text = f" {' '.join(words)} "
    slices = [text[max(end - 4, 0) : end] for end in range(3, len(text) + 1)]
    keys = tokenize_text(text)[1]
    assert len(set(zip(slices, keys, strict=True))) == len(set(slices)) == len(set(keys))


@given(st.lists(st.text(max_size=30) | st.sampled_from(["ﷺ" * 9, "!?" * 9, "1a" * 9, "㍿¼" * 9]), max_size=6))
def test_batched_tokenization_equals_per_row_tokenization(texts):
    column = pl.concat([pl.Series(["cut off"]), pl.Series([*texts, None], dtype=pl.String)])[1:]
    batched = zip(*map(split_rows, tokenize_texts(column)), strict=True)
    assert [list(row) for row in batched] == [*map(tokenize_text, texts), [[], []]]


@pytest.mark.parametrize("token_type", [0, 1])
def test_fitted_rates_equal_dense_em(token_type):
    pairs = generate_corpus(40)
    src, tgt = (tokenize_texts(pairs[side])[token_type] for side in ("src", "tgt"))
    fitted = fit_lexicon(src, tgt)
    ids = {key: i for i, key in enumerate(fitted.keys.tolist())}
    sources, targets = ([np.array([ids[key] for key in row]) for row in split_rows(side)] for side in (src, tgt))
    source_counts, target_counts = (
        np.bincount(np.concatenate(side), minlength=len(ids)) for side in (sources, targets)
    )
    rates = np.zeros((len(ids), len(ids)))
    for source, target in zip(sources, targets, strict=True):
        np.add.at(rates, np.ix_(source, target), 1)
    rates = (rates / (source_counts[:, None] + 8)).astype(np.float32).astype(float)
    rates *= rates > np.maximum(0.1, 1.2 * target_counts / len(pairs))
    for _ in range(4):
        expected_counts = np.zeros_like(rates)
        for source, target in zip(sources, targets, strict=True):
            links = (
                rates[np.ix_(source, target)]
                * lexicon._DIAGONAL_PRIOR[np.ix_(list_position_bins(target), list_position_bins(source))].T
            )
            np.add.at(
                expected_counts,
                np.ix_(source, target),
                links / (links.sum(0) + 0.3 * target_counts[target] / len(pairs)),
            )
        rates = expected_counts / (source_counts[:, None] + 8)
    actual = np.zeros_like(rates)
    actual[np.repeat(np.arange(len(fitted.starts) - 1), np.diff(fitted.starts)), fitted.targets] = fitted.rates
    assert actual.any()
    np.testing.assert_allclose(actual, rates * (rates > 0.015), atol=1e-5)


@pytest.mark.parametrize("token_type", [0, 1])
def test_alignment_stats_equal_naive_loop(token_type, held_out):
    fitted = fit_lexicon(*(tokenize_texts(generate_corpus(100)[side])[token_type] for side in ("src", "tgt")))
    pairs = corrupt_pairs(held_out[:3]).select("src", "tgt")
    pairs = pl.concat([pairs, pl.DataFrame({"src": ["", "Amina 12"], "tgt": [pairs["tgt"][0], ""]})])
    src, tgt = (tokenize_texts(side)[token_type] for side in pairs)
    ids, features = lexicon._build_id_table(fitted.keys), lexicon._compute_token_features(fitted).astype(float)
    null_mass, copy_rate, rarity, source_affinity, in_vocabulary = features.T
    rates = [
        dict(zip(fitted.targets[start:stop], fitted.rates[start:stop], strict=True))
        for start, stop in pairwise(fitted.starts)
    ]
    expected = []
    for source_keys, target_keys in zip(split_rows(src), split_rows(tgt), strict=True):
        source, target = ids[source_keys].tolist(), ids[target_keys].tolist()
        halves, occurrences = [0.0, 0.0], Counter(target)
        for target_id, target_bin in zip(target, list_position_bins(target), strict=True):
            rate = 0
            for source_id, source_bin in zip(source, list_position_bins(source), strict=True):
                link_rate = rates[source_id].get(target_id, 0) + (copy_rate[source_id] if source_id == target_id else 0)
                rate += link_rate * fitted.order[target_bin, source_bin]
            odds = 1 + null_mass[source].sum() + rate * rarity[target_id] / occurrences[target_id]
            halves[target_bin // 4] += math.log(odds / (len(source) + 1))
        copied = [target_id for target_id in target if target_id in source]
        sums = source_affinity[copied].sum(), source_affinity[target].sum(), in_vocabulary[target].sum()
        expected.append([*halves, len(copied), *sums, len(target) - len(occurrences), len(target)])
    np.testing.assert_allclose(np.stack(compute_alignment_stats(fitted, src, tgt), 1), expected, atol=1e-3)


def test_word_order_is_learned():
    pairs = generate_corpus(600)
    reversed_targets = pairs["tgt"].str.split(" ").list.reverse().list.join(" ")
    same, reverse = (
        fit_lexicon(tokenize_texts(pairs["src"])[0], tokenize_texts(target)[0]).order
        for target in (pairs["tgt"], reversed_targets)
    )
    assert same[0, 0] > 2 * same[0, -1] and reverse[0, -1] > 2 * reverse[0, 0]


@given(st.lists(st.text("ab ", max_size=6), min_size=2, max_size=12).filter(lambda texts: len(set(texts)) > 1))
def test_swap_returns_different_text_of_adjacent_length(texts):
    column = pl.Series(texts)
    for text, other in zip(texts, swap_by_length(column, column.str.len_chars()), strict=True):
        low, high = sorted([len(text), len(other)])
        assert other != text and other in texts and not any(low < len(between) < high for between in texts)


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_scale_detects_every_corruption_in_every_script(script):
    pairs, estimator = generate_corpus(400, script), Light()
    fitted, names = estimator.learn(pairs[:300]), [scale.name for scale in estimator.scales]
    for direction in (pairs[300:], swap_direction(pairs[300:])):
        rows = corrupt_pairs(direction)
        scored = rows.hstack(pl.DataFrame(estimator.score(rows, fitted), names))
        assert min(compute_aucs(scored, names).values()) > 0.85


def test_scores_do_not_depend_on_the_batch(weights, held_out, monkeypatch):
    rows = corrupt_pairs(held_out[:10])
    rows = pl.concat([rows, swap_direction(rows), rows[:5]])
    expected, order = Light().score(rows, weights), np.random.default_rng(0).permutation(len(rows))
    assert np.array_equal(Light().score(rows[order], weights), expected[order])
    for row in order[:8].tolist():
        assert np.array_equal(Light().score(rows[row], weights)[0], expected[row])
    monkeypatch.setattr(light, "_CHUNK_BYTES", 3000)
    assert np.array_equal(Light().score(rows, weights), expected)
    assert Light().score(rows[:0], weights).shape == (0, 3)


def test_scores_depend_on_direction_and_weight_the_target_higher(weights, held_out):
    assert (Light().score(held_out, weights) != Light().score(swap_direction(held_out), weights)).all()
    garbled = held_out.with_columns(tgt=corrupt_targets(held_out["src"], held_out["tgt"])["garbled"])
    assert (Light().score(garbled, weights) < Light().score(swap_direction(garbled), weights))[:, 2].mean() > 0.8


def test_weights_are_deterministic_plain_arrays(weights, held_out):
    np.savez(file := io.BytesIO(), **Light().learn(generate_corpus(400)))
    loaded = dict(np.load(io.BytesIO(file.getvalue()), allow_pickle=False))
    assert loaded.keys() == weights.keys() and all(np.array_equal(loaded[name], weights[name]) for name in weights)
    assert np.array_equal(Light().score(held_out, loaded), Light().score(held_out, weights))


def test_degenerate_text_gets_finite_low_scores(weights, held_out):
    degenerate = [None, "", " ", "1", "...", "12 345 2020", "😀", "\x00", "a" * 200_000, held_out["src"][0] * 2000]
    rows = pl.DataFrame({"src": degenerate}).join(pl.DataFrame({"tgt": degenerate}), how="cross")
    scores = Light().score(rows.with_columns(src_lang=pl.lit("eng"), tgt_lang=pl.lit("swh")), weights)
    assert np.isfinite(scores).all() and (scores < np.quantile(Light().score(held_out, weights), 0.1, axis=0)).all()


@pytest.mark.parametrize("pair_count", [39, 40, 150])
def test_small_corpus_gives_nonzero_mad(pair_count, held_out):
    scores = Light().score(held_out, Light().learn(generate_corpus(pair_count)))
    assert np.isfinite(scores).all() and (np.median(abs(scores - np.median(scores, 0)), 0) > 0).all()


def test_whitespace_only_training_data_gives_finite_scores(held_out):
    blank = pl.Series([" " * length for length in range(1, 9)])
    assert np.isfinite(
        Light().score(held_out, Light().learn(generate_corpus(8).with_columns(src=blank, tgt=blank)))
    ).all()


def test_training_sample_is_evenly_spaced_and_bounded(monkeypatch):
    monkeypatch.setattr(light, "_MAX_ALIGNMENT_CELLS", 3e5)
    pairs = generate_corpus(400).with_row_index()
    sample = light.select_training_pairs(pairs)
    area = (sample["src"].str.len_chars() * sample["tgt"].str.len_chars()).sum()
    assert area == pytest.approx(3e5, rel=0.15) and sample["index"].diff().max() <= 400 / len(sample) + 1


@pytest.mark.parametrize(
    ("human", "message"),
    [
        (generate_corpus(7), "have 7 for eng-swh"),
        (generate_corpus(7)[:0], "have 0"),
        (pl.concat([generate_corpus(1)] * 50), "have 1 "),
        (generate_corpus(20).with_columns(pl.col("src") + "x" * 2000), "split it into sentences"),
        (pl.concat([generate_corpus(20), swap_direction(generate_corpus(20))]), "one direction"),
    ],
)
def test_unusable_human_data_is_rejected(human, message):
    with pytest.raises(UserError, match=message):
        Light().learn(human)


def swap_every_third_target(pairs):
    is_true = pl.int_range(pl.len()) % 3 > 0
    return pairs.with_columns(
        tgt=pl.when(is_true).then("tgt").otherwise(pl.col("tgt").shift(-3).forward_fill())
    ).with_columns(is_true=is_true)


def compute_separation(scored):
    """The difference in mean z between true and swapped pairs, in standard deviations of the true pairs."""
    true_z, swapped_z = (scored.filter(is_true=label)["z"] for label in (True, False))
    return (true_z.mean() - swapped_z.mean()) / true_z.std()


@pytest.fixture(scope="module")
def human_and_pool():
    pairs = generate_corpus(600)
    return pairs[:100], swap_every_third_target(pairs[100:])


def test_adaptation_separates_better_and_is_cached_and_order_independent(human_and_pool, tmp_path, monkeypatch):
    human, pool = human_and_pool
    scored = score(pool, human, store=tmp_path)
    assert compute_separation(scored) > 1.2 * compute_separation(score(pool, human, adapt=False))
    assert abs(scored.filter("is_true")["z"].median()) < 0.3  # the pool has the distribution of the human pairs
    reordered = score(pl.concat([pool.reverse(), swap_direction(pool[:9])]), human)
    assert reordered["z"][: pool.height].reverse().equals(scored["z"])
    monkeypatch.setattr(AdaptiveLight, "adapt", lambda *_: pytest.fail("adapt was called"))
    assert score(pool, human, store=tmp_path).equals(scored)
    with pytest.raises(pytest.fail.Exception, match="adapt was called"):
        score(pool[1:], human, store=tmp_path)


def test_no_pair_is_scored_by_a_model_that_was_fitted_to_one_of_its_sentences(human_and_pool, monkeypatch):
    human, pool, training_sets = human_and_pool[0], human_and_pool[1].drop("is_true"), []

    def record_training_set(pairs):
        training_sets.append({*pairs["src"], *pairs["tgt"]})
        return light.fit_lexicons(pairs)

    monkeypatch.setattr(adaptation, "fit_lexicons", record_training_set)
    weights, training_sets = AdaptiveLight().adapt(human, pool), training_sets[-6:]
    assert all(len(sentences) > 400 for sentences in training_sets)
    pairs = pl.concat([human, pool, pool.with_columns(pl.col("tgt").reverse())])
    indices = adaptation._assign_models(pairs["src"].str.to_uppercase(), pairs["tgt"] + "!", weights)
    assert all(
        training_sets[index].isdisjoint(row) for index, row in zip(indices, pairs["src", "tgt"].rows(), strict=True)
    )
    for direction in (pairs[::97], swap_direction(pairs[::97])):
        models = (adaptation._get_model(weights, index) for index in indices[::97])
        expected = [Light().score(direction[row], model)[0] for row, model in enumerate(models)]
        assert np.array_equal(AdaptiveLight().score(direction, weights), expected)


def test_tiny_or_noise_only_pool_is_not_adapted_to(human_and_pool):
    human, pool = human_and_pool[0], generate_corpus(600)[100:]
    for unusable in (pool[:0], pool[:20], pool.with_columns(pl.col("tgt").reverse()), pl.concat([pool[0]] * 99), human):
        assert AdaptiveLight().adapt(human, unusable) is None


def test_pool_sample_is_bounded_and_independent_of_batches(monkeypatch):
    monkeypatch.setattr(estimators, "POOL_SAMPLE_PAIRS", 20)
    pairs = generate_corpus(100)
    pairs = pairs.with_columns(compute_pair_ids(pairs))
    expected = estimators.sample_pool(pairs.lazy())
    samples = [estimators.sample_pool(batch.lazy()) for batch in (swap_direction(pairs[30:]), pairs[:60].reverse())]
    assert expected.height == 20 and estimators.merge_pool_samples(samples).equals(expected)


def translate_words(text):
    """A word-for-word translation into a third synthetic language."""
    return " ".join(
        "".join(SCRIPTS["ethiopic"][0][byte % 56] for byte in zlib.crc32(word.encode()).to_bytes(4))
        for word in text.split()
    )


@pytest.mark.integration
def test_pool_between_two_languages_is_calibrated_through_english(caplog):
    swahili = generate_corpus(1100)
    amharic = swahili.with_columns(tgt_lang=pl.lit("amh"), tgt=pl.Series(list(map(translate_words, swahili["src"]))))
    direct = swahili.with_columns(src_lang=pl.lit("amh"), src=amharic["tgt"])
    pool = swap_every_third_target(direct[600:])
    expected = score(pool, direct[:300], adapt=False)
    assert score(pool, pl.concat([amharic[:300], swahili[:300]]), adapt=False).equals(expected)

    unrelated = pl.concat([amharic[:300], swahili[300:600]])
    mined = score(pool, unrelated)
    assert compute_separation(mined) > 3 and abs(mined.filter("is_true")["z"].median()) < 0.4
    assert "relative to" in caplog.text
    with pytest.raises(UserError, match="fewer than 100 pairs of the pool are clearly translations"):
        score(pool.with_columns(pl.col("tgt").reverse()), unrelated)
    with pytest.raises(UserError, match="between English and each of its languages"):
        score(pool, amharic)


@pytest.mark.integration
@pytest.mark.parametrize(("benchmark", "lang"), [("MAFAND", "yor"), ("MAFAND", "zul"), ("TICO-19", "amh")])
def test_z_separates_correct_from_corrupted_pairs(data, benchmark, lang):
    pairs = clean_corpora(data).filter(benchmark=benchmark, tgt_lang=lang)
    scored = score(
        pl.concat([corrupt_pairs(pairs), corrupt_pairs(swap_direction(pairs))]),
        read_flores_and_ntrex(data, "eng", lang),
    )
    for direction in scored.partition_by("src_lang"):
        actual = compute_aucs(direction, ["z"])
        assert min(actual["swapped", "z"], actual["swapped by words", "z"], actual["copied", "z"]) >= 0.97
        assert min(actual.values()) > 0.8


@pytest.mark.integration
@pytest.mark.parametrize(
    ("code", "other"),
    [("zho_Hans", "jpn_Jpan"), ("tha_Thai", "hin_Deva"), ("tzm_Tfng", "arb_Arab"), ("lug_Latn", "kin_Latn")],
)
def test_z_detects_wrong_language_in_real_scripts(data, code, other):
    def read_flores(split, target):
        files = [data / f"flores200/{split}/{side}.{split}" for side in ("eng_Latn", target)]
        return read_frame(files, "eng", code, Layout(other_languages="keep"))

    correct = read_flores("devtest", code)
    wrong = read_flores("devtest", other).with_columns(damage=pl.lit("wrong language"))
    actual = compute_aucs(score(pl.concat([corrupt_pairs(correct), wrong]), read_flores("dev", code)), ["z"])
    assert actual["swapped", "z"] > 0.97 and actual["wrong language", "z"] > 0.95
