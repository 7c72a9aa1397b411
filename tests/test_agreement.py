"""Agreement statistics against SciPy, and the readers of human judgements."""

import numpy as np
import papermill
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from afrislm.assets import STAGE_NOTEBOOKS
from afrislm.errors import UserError
from afrislm.quality.trials import (
    clean_corpora,
    measure_agreement,
    read_afrimte,
    read_flores_and_ntrex,
    read_paracrawl,
    read_wmt22,
)

SCIPY_STATISTICS = {
    "pearson": lambda x, y: stats.pearsonr(x, y).statistic,
    "spearman": lambda x, y: stats.spearmanr(x, y).statistic,
    "auc": lambda x, y: stats.mannwhitneyu(x[y], x[~y]).statistic / y.sum() / (~y).sum(),
}


def generate_correlated_values(size):
    rng = np.random.default_rng(1)
    x = rng.normal(size=size)
    return x.round(1), (x + rng.normal(size=size)).round(1)


def measure_columns(x, y, **options):
    return measure_agreement(pl.DataFrame({"z": x, "human": y}), ["z"], by=[], **options)


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode())
    return directory


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(-3, 3)), min_size=1, max_size=30), st.booleans())
def test_values_equal_scipy_with_ties(rows, is_boolean):
    x, y = np.array(rows).T
    y = y > 0 if is_boolean else y
    for name, value in measure_columns(x, y, samples=20)["statistic", "value"].iter_rows():
        is_defined = len(set(x)) > 1 and len(set(y)) > 1
        assert value == (pytest.approx(SCIPY_STATISTICS[name](x, y), abs=1e-12) if is_defined else None)


@pytest.mark.parametrize("is_boolean", [False, True])
def test_intervals_equal_scipy_on_the_same_samples(is_boolean):
    x, y = generate_correlated_values(1500)
    y = y > 0 if is_boolean else y
    for name, low, high in measure_columns(x, y, samples=200, seed=3)["statistic", "low", "high"].iter_rows():
        options = {"paired": True, "vectorized": False, "n_resamples": 200, "method": "percentile"}
        interval = stats.bootstrap(
            (np.arange(len(x)),),
            lambda indices, name=name: SCIPY_STATISTICS[name](x[indices], y[indices]),
            **options,
            rng=np.random.default_rng(3),
        ).confidence_interval
        assert (low, high) == pytest.approx(tuple(interval), abs=1e-9)


def test_groups_are_independent_and_exclude_nulls():
    x, y = generate_correlated_values(120)
    frame = pl.DataFrame({"z": x, "human": y, "lang": ["yor", "hau", "amh"] * 40})
    frame = frame.with_columns(z=pl.when(pl.col("lang") != "amh", pl.int_range(120) > 5).then("z"))
    table = measure_agreement(frame, ["z"], by=["lang"])
    assert table.filter(lang="hau").drop("lang").equals(measure_columns(x[7::3], y[7::3]))
    assert table.filter(lang="amh")["n", "value", "low"].rows() == [(0, None, None)] * 2


@pytest.mark.parametrize(
    ("z", "message"), [([1.0, np.nan], "NaN"), ([1.0, np.inf], "infinity"), (["1", "2"], "numbers")]
)
def test_non_finite_or_non_numeric_scores_are_rejected(z, message):
    with pytest.raises(UserError, match=message):
        measure_columns(z, [1.0, 2.0])


WMT22_FILES = {
    "gold/en-yo/test.2022.src": '"One\x0c\u2028\r\nTwo\r\n',
    "gold/en-yo/test.2022.mt": "NA\n\n",
    "gold/en-yo/test.2022.en-yo.da_score": "0.5\n-1",
    "submissions/Team a  - 3 submission/predictions.txt": "1\n2\n3\nen-yo\tx\t1\t7\nen-cs\tx\t0\t9\nen-yo\tx\t0\t8\n",
}
PARACRAWL_FILES = {
    "paracrawl-v3-validation-data/sorted.en-de": 'u\tu\t"Hi\tHallo\t0.1\t0.2\t0.9\tF\t\n',
    "paracrawl-v7-validation/sorted.en-fr": "u\tu\tNA\t007\t0.6\tMT\t\t10\n",
}


def test_predictions_are_matched_by_their_index(tmp_path):
    frame = read_wmt22(write_files(tmp_path, WMT22_FILES))
    assert frame.columns[-2:] == ["human", "wmt22 Team a"]
    assert frame.rows() == [
        ("WMT22", "eng", "yor", '"One\x0c\u2028', "NA", 0.5, 8.0),
        ("WMT22", "eng", "yor", "Two", "", -1.0, 7.0),
    ]


def test_both_paracrawl_layouts_are_read(tmp_path):
    assert read_paracrawl(write_files(tmp_path, PARACRAWL_FILES)).rows() == [
        ("ParaCrawl v3", "eng", "deu", '"Hi', "Hallo", True, "F", 0.9),
        ("ParaCrawl v7", "eng", "fra", "NA", "007", False, "MT", 0.6),
    ]


@pytest.mark.parametrize(
    ("read", "files", "old", "new", "message"),
    [
        (read_wmt22, WMT22_FILES, "NA\n\n", "NA\n", "test.2022.mt has 1"),
        (read_wmt22, WMT22_FILES, "-1", "nan", "score 2 is 'nan'"),
        (read_wmt22, WMT22_FILES, "0.5", "good", "score 1 is 'good'"),
        (read_wmt22, WMT22_FILES, "x\t1\t7", "x\t0\t7", "one prediction for each"),
        (read_wmt22, WMT22_FILES, "x\t1\t7", "1\t7", "line 4: expected 4 cells, found 3"),
        (read_paracrawl, PARACRAWL_FILES, "MT", "Q", "Unknown label 'Q'"),
        (read_afrimte, {}, "", "", "has no"),
        (clean_corpora, {}, "", "", "none of the clean corpora"),
    ],
)
def test_malformed_judgement_files_are_rejected(tmp_path, read, files, old, new, message):
    with pytest.raises(UserError, match=message):
        read(write_files(tmp_path, {name: text.replace(old, new) for name, text in files.items()}))


def test_wmt22_system_correlations_equal_scipy(data):
    frame, pearson = read_wmt22(data / "wmt22-qe").filter(tgt_lang="yor"), []
    gold = np.loadtxt(data / "wmt22-qe/gold/en-yo/test.2022.en-yo.da_score")
    paths = sorted(data.glob("wmt22-qe/submissions/*/predictions.txt"))
    for path, column in zip(paths, frame.select("^wmt22 .*$").columns, strict=True):
        predicted = [float(line.split("\t")[3]) for line in path.read_text().split("\n") if line.startswith("en-yo")]
        values = measure_agreement(frame, [column], samples=0)["value"].to_list()
        assert values == pytest.approx(
            [SCIPY_STATISTICS[name](predicted, gold) for name in ("pearson", "spearman")], abs=1e-12
        )
        pearson.append(round(values[0], 2))
    assert (len(pearson), min(pearson), max(pearson)) == (5, -0.20, 0.43)


def test_published_judgements_are_read_and_disjoint_from_training_data(data):
    afrimte = read_afrimte(data / "afrimte")
    assert (len(afrimte), len(read_paracrawl(data / "paracrawl-human-eval"))) == (1984, 12_000)
    human = read_flores_and_ntrex(data, "eng", "yor")
    assert len(human) == 997 + 1997 and not set(human["src"]) & set(afrimte["src"])


@pytest.mark.integration
def test_agreement_notebook_writes_expected_tables(data, tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    for name in ("flores200", "afrimte", "wmt22-qe", "paracrawl-human-eval", "salt"):
        (directory / name).symlink_to(data.resolve() / name)
    parameters = {"data": str(directory), "out": str(tmp_path)}
    papermill.execute_notebook(
        STAGE_NOTEBOOKS / "agreement.ipynb", tmp_path / "run.ipynb", parameters, progress_bar=False
    )
    assert pl.read_csv(tmp_path / "correlations.csv").filter(estimator="z", tgt_lang="yor")["low"].min() > 0
    assert pl.read_csv(tmp_path / "trials.csv").filter(estimator="z", damage="swapped")["value"].min() > 0.9
