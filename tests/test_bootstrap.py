"""Both bootstraps against reference loops and SciPy, and their false positive rates."""

import numpy as np
import polars as pl
import pytest
from sacrebleu.metrics import BLEU, CHRF
from scipy import stats
from tiny import sample_pairs

from afrislm.errors import UserError
from afrislm.evaluate.bootstrap import bootstrap, paper_bootstrap
from afrislm.evaluate.metrics import compute_lexical_score

PAIRS = [("a", "b")]


def make_score_frame(scores, metric="comet22"):
    """From an array by benchmark, system, direction and sentence."""
    indices = np.indices(scores.shape).reshape(4, -1)
    rows = pl.DataFrame(
        {
            "benchmark": indices[0],
            "system": indices[1],
            "tgt_lang": indices[2],
            "row": indices[3],
            "score": scores.ravel(),
        }
    )
    rows = rows.with_columns(pl.col("benchmark", "tgt_lang").cast(pl.String), src_lang=pl.lit("eng"))
    system = pl.col("system").replace_strict(dict(enumerate("abc")))
    return rows.with_columns(system, metric=pl.lit(metric)).drop_nans("score")


def simulate_equal_systems(benchmarks, directions, sentences, systems=2):
    """Skewed scores, with half of the variance shared by a sentence's directions."""
    generator = np.random.default_rng(1)
    shared = generator.exponential(size=(benchmarks, systems, 1, sentences))
    return shared + generator.exponential(size=(benchmarks, systems, directions, sentences))


def draw_resamples(size, samples):
    generator = np.random.default_rng(0)
    return [generator.integers(size, size=size) for _ in range(samples)]


def test_the_default_test_agrees_with_scipy():
    scores = simulate_equal_systems(1, 4, 300)
    scores[:, 0] += 0.1
    scores[:, :, 3, 200:] = np.nan  # a short direction weighs as much as the others
    deltas = scores[0, 0] - scores[0, 1]

    def compute_macro_delta(ids, axis):
        return np.nanmean(deltas[:, ids], -1).mean(0)

    reference = stats.bootstrap(
        (np.arange(300),), compute_macro_delta, method="percentile", n_resamples=10_000, batch=500, rng=5
    )
    actual = bootstrap(make_score_frame(scores), PAIRS).row(0, named=True)
    assert actual["delta"] == pytest.approx(np.nanmean(deltas, 1).mean())
    assert (actual["low"], actual["high"]) == pytest.approx(
        reference.confidence_interval, abs=0.15 * reference.standard_error
    )
    tail = np.mean(reference.bootstrap_distribution <= 0)
    assert actual["p"] == pytest.approx(2 * min(tail, 1 - tail), abs=0.03) and 0.001 < actual["p"] < 0.9


def test_the_papers_test_equals_a_loop_and_agrees_with_scipy():
    scores = simulate_equal_systems(1, 3, 100)
    deltas = (scores[0, 0] - scores[0, 1]).ravel()
    actual = paper_bootstrap(make_score_frame(scores), PAIRS, samples=5000).row(0, named=True)
    assert actual["delta"] == pytest.approx(deltas.mean())
    assert actual["p"] == np.mean(
        [deltas[indices].mean() * deltas.mean() <= 0 for indices in draw_resamples(300, 5000)]
    )
    reference = stats.bootstrap((deltas,), np.mean, method="percentile", n_resamples=5000, rng=5).bootstrap_distribution
    assert actual["p"] == pytest.approx(np.mean(reference * deltas.mean() <= 0), abs=0.03)


@pytest.mark.parametrize(("name", "reference"), [("chrf++", CHRF(word_order=2)), ("bleu", BLEU())])
def test_corpus_scores_are_resampled_as_sacrebleu_would_score_them(name, reference):
    generator, frames, texts = np.random.default_rng(0), [], {}
    for lang in ("swh", "hau"):
        references = sample_pairs("human").filter(tgt_lang=lang)["tgt"][:30].to_numpy()
        for system in "ab":
            hypotheses = np.array(
                [" ".join(word for word in text.split() if generator.random() < 0.8) for text in references]
            )
            result, texts[system, lang] = compute_lexical_score(name, hypotheses, references), (hypotheses, references)
            labels = {"system": system, "benchmark": "", "src_lang": "eng", "tgt_lang": lang, "metric": name}
            statistics = pl.Series(result.statistics.tolist())
            frames.append(
                pl.DataFrame(labels | {"row": range(30), "score": result.sentences, "statistics": statistics})
            )

    def compute_delta(indices):
        scores = {
            key: reference.corpus_score(list(hypotheses[indices]), [list(references[indices])]).score
            for key, (hypotheses, references) in texts.items()
        }
        return np.mean([scores["a", lang] - scores["b", lang] for lang in ("swh", "hau")])

    actual = bootstrap(rows := pl.concat(frames), PAIRS, samples=20).row(0, named=True)
    assert (actual["aggregate"], actual["delta"]) == ("corpus", pytest.approx(compute_delta(np.arange(30))))
    expected_interval = np.quantile(list(map(compute_delta, draw_resamples(30, 20))), [0.025, 0.975])
    assert [actual["low"], actual["high"]] == pytest.approx(expected_interval, abs=1e-3)
    for test in (bootstrap(rows.drop("statistics"), PAIRS, samples=20), paper_bootstrap(rows, PAIRS, samples=20)):
        assert test["aggregate"][0] == "sentence mean" and test["delta"][0] != pytest.approx(actual["delta"])


def test_default_test_is_calibrated_under_the_null_and_the_papers_is_not():
    rows = make_score_frame(simulate_equal_systems(400, 4, 150)).with_columns(
        system=pl.col("system") + pl.col("benchmark"), benchmark=0
    )
    pairs = [(f"a{trial}", f"b{trial}") for trial in range(400)]
    actual, paper_tests = (test(rows, pairs, samples=1000) for test in (bootstrap, paper_bootstrap))
    assert 0.025 < (actual["p"] < 0.05).mean() < 0.08 and stats.kstest(actual["p"], "uniform").pvalue > 0.01
    assert 0.92 < ((actual["low"] < 0) & (actual["high"] > 0)).mean() < 0.975
    assert (paper_tests["p"] < 0.05).mean() > 0.2


@pytest.mark.parametrize("test", [bootstrap, paper_bootstrap])
def test_results_respect_polarity_and_ignore_row_order_and_other_pairs(test):
    scores = simulate_equal_systems(1, 2, 60, systems=3)
    same = test(make_score_frame(scores[:, [0, 0]]), PAIRS, samples=200)
    assert same.select("delta", "p", "better").row(0) == (0, 1, None)
    for metric, better in {"comet22": "system", "metricx": "baseline"}.items():
        result = test(make_score_frame(scores + np.array([2, 0, 0])[:, None, None], metric), PAIRS, samples=200).row(
            0, named=True
        )
        assert result["delta"] > 0 and result["p"] < 0.01 and result["better"] == result[better]
    scores[:, 2, 1], scores[:, 2, 0, 50:] = np.nan, np.nan  # c lacks a direction and some sentences
    together = test(
        make_score_frame(scores).sample(fraction=1, shuffle=True, seed=0), [*PAIRS, ("a", "c")], samples=200
    )
    alone = test(make_score_frame(scores), PAIRS, samples=200)
    assert together.head(1).drop("p_holm").equals(alone.drop("p_holm")) and together["p_holm"][0] > alone["p_holm"][0]
    assert together["delta"][1] == pytest.approx((scores[0, 0, 0] - scores[0, 2, 0])[:50].mean())


@pytest.mark.parametrize(
    ("transform", "settings", "message"),
    [
        (lambda rows: pl.concat([rows, rows.head(1)]), {}, "one finite score"),
        (lambda rows: rows.with_columns(score=float("nan")), {}, "one finite score"),
        (lambda rows: rows.with_columns(tgt_lang="system"), {}, "nothing to test"),
        (lambda rows: rows, {"samples": 10**9}, "from 1 to 100,000"),
        (lambda rows: rows, {"confidence": 95}, "between 0 and 1"),
    ],
)
def test_invalid_input_raises(transform, settings, message):
    with pytest.raises(UserError, match=message):
        bootstrap(transform(make_score_frame(simulate_equal_systems(1, 1, 40))), PAIRS, **settings)
