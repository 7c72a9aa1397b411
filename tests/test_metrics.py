"""chrF++, BLEU and spBLEU equal sacrebleu's, and the command that scores files."""

import gzip
import json
import subprocess
import sys
import unicodedata

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.tokenizers import tokenizer_spm
from tiny import sample_pairs

from afrislm.errors import UserError
from afrislm.evaluate import metrics as metrics_module
from afrislm.evaluate.api import evaluate_files, evaluate_translations
from afrislm.evaluate.metrics import LEXICAL_METRICS, compute_chrf, compute_lexical_score


def make_texts(lang):
    pairs = sample_pairs("test").filter(pl.col("tgt_lang") == lang)
    references = pairs["tgt"].to_list()
    hypotheses = ["", f" {references[1]} ", *(" ".join(text.split()[1:]) for text in references[2:])]
    return {"hyp": hypotheses, "ref": references, "source": pairs["src"].to_list()}


def write_line_files(directory, lines_by_name):
    for name, lines in lines_by_name.items():
        (directory / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def run_sacrebleu(*flags, references=("ref",)):
    command = [sys.executable, "-m", "sacrebleu", *references, "-i", "hyp", "-w", "10", *flags]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_line_files(tmp_path, make_texts("yor"))
    return tmp_path


@pytest.mark.parametrize("lang", ["amh", "yor"])
def test_scores_and_signatures_equal_the_sacrebleu_command(lang, working_directory, cli):
    write_line_files(working_directory, make_texts(lang))
    bleu, chrf = run_sacrebleu("-m", "bleu", "chrf", "--chrf-word-order", "2")
    expected = {
        name: {"score": pytest.approx(item["score"]), "signature": item["signature"]}
        for name, item in {"chrf++": chrf, "bleu": bleu}.items()
    }
    flags = ("evaluate", "--hyp", "hyp", "--ref", "ref", "--json", "--metrics")
    assert json.loads(cli(*flags, "chrF++, BLEU")) == expected and 0 < bleu["score"] < 100
    frame_scores = json.loads(cli(*flags, "chrf++,bleu,empty"))
    assert frame_scores.pop("empty")["score"] == pytest.approx(100 / 24) and frame_scores == expected


LINES = st.lists(
    st.sampled_from([*"aab..(!ọ̀ሰ😀\t\xa0\x1c", " ", " ", " na ", "&amp;", "3,5", "-\n", "7", ",", "-", "<skipped>"]),
    max_size=25,
)


TEXTS = LINES.map("".join)


def assert_equal_to_sacrebleu(hypotheses, reference_sets, lang=None):
    tokenize = {None: "13a", "zho": "zh", "tha": "char"}[lang]
    reference_metrics = {
        "chrf++": (CHRF(word_order=2),) * 2,
        "bleu": (BLEU(tokenize=tokenize), BLEU(tokenize=tokenize, effective_order=True)),
    }
    for name, (corpus, sentence) in reference_metrics.items():
        actual = compute_lexical_score(name, hypotheses, reference_sets[0], lang, reference_sets[1:])
        assert actual.score == corpus.corpus_score(hypotheses, reference_sets).score
        assert actual.signature == str(corpus.get_signature())
        assert LEXICAL_METRICS[name](actual.statistics.sum(0)) == pytest.approx(actual.score)
        expected_sentences = [
            sentence.sentence_score(item, references).score
            for item, *references in zip(hypotheses, *reference_sets, strict=True)
        ]
        assert actual.sentences == pytest.approx(expected_sentences)


@given(st.lists(st.tuples(*[TEXTS] * 4), max_size=8), st.sampled_from([None, None, "zho", "tha"]), st.integers(1, 3))
def test_any_text_is_scored_as_by_sacrebleu(rows, lang, reference_count):
    hypotheses, *reference_sets = zip(*rows, ("na gode", "na gode sosai", "gode", "na na"), strict=True)
    assert_equal_to_sacrebleu(hypotheses, reference_sets[:reference_count], lang)


@pytest.mark.parametrize("lang", [None, "tha"])
def test_large_alphabets_and_several_batches_are_scored_as_by_sacrebleu(lang, monkeypatch):
    monkeypatch.setattr(metrics_module, "_BATCH_SENTENCES", 9)
    generator = np.random.default_rng(0)
    symbols = generator.integers(0x4E00, 0xA000, (10, 2500))
    variants = [np.where(generator.random(symbols.shape) < 0.1, 0x4E00, symbols) for _ in range(3)]
    hypotheses, *reference_sets = ([" ".join(map(chr, row)) for row in variant] for variant in variants)
    assert_equal_to_sacrebleu(hypotheses, reference_sets, lang)


def test_several_references_equal_the_sacrebleu_command(working_directory, cli):
    texts = make_texts("yor")
    other_references = [" ".join(text.split()[:-2]) for text in texts["hyp"]]
    write_line_files(working_directory, {"ref2": other_references})
    items = run_sacrebleu("-m", "bleu", "chrf", "-cw", "2", references=("ref", "ref2"))
    expected = [(pytest.approx(item["score"]), item["signature"]) for item in items]
    for metrics in ("bleu,chrf++", "bleu,chrf++,empty"):
        scores = json.loads(
            cli("evaluate", "--hyp", "hyp", "--ref", "ref", "--ref", "ref2", "--json", "--metrics", metrics)
        )
        assert [tuple(scores[name].values()) for name in ("bleu", "chrf++")] == expected
    scores = evaluate_translations(
        {"a": texts["ref"], "b": texts["hyp"]}, [texts["ref"], other_references], metrics="bleu,chrf++"
    )
    assert scores.filter(system="b").select("score", "signature").rows() == expected


@pytest.mark.parametrize("convert", [list, tuple, np.array, pl.Series])
def test_evaluate_translations_equals_evaluate_files(convert, working_directory):
    texts, options = make_texts("yor"), {"metrics": "chrf++,bleu,copy", "src": "en", "tgt": "yo"}
    expected = evaluate_files("hyp", "ref", "source", **options).metrics
    actual = evaluate_translations(*(convert(texts[name]) for name in ("hyp", "ref", "source")), **options)
    assert actual.drop("system", "reason").equals(expected.select("metric", "score", "sentences", "signature"))


def test_evaluate_translations_scores_named_systems_and_gives_a_skipped_metric_a_reason():
    scores = evaluate_translations({"exact": ["Habari."], "blank": [""]}, ["Habari."], metrics="chrf++,cut_off")
    assert scores.select("system", "score").rows() == [("exact", 100), ("exact", None), ("blank", 0), ("blank", None)]
    assert scores["reason"].to_list() == [None, "a file does not say what was cut off"] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("Habari.", ["Habari."]), "`hypotheses` must be a list"),
        (([None], ["Habari."]), "must be a string, got None"),
        (({}, ["Habari."]), "at least one system"),
        (([], []), "nothing to score"),
        ((["a", "b"], ["a"]), "2 translations for 1 references"),
        ((["a"], ["a"], ["a", "b"]), "`sources` has 2 texts"),
        ((["a"], ["a"], None, "copy"), "source sentences are needed for copy"),
    ],
)
def test_evaluate_translations_validates_its_arguments(arguments, message):
    with pytest.raises(UserError, match=message):
        evaluate_translations(*arguments)


def test_spbleu_uses_the_model_in_the_sacrebleu_directory(working_directory, monkeypatch, cli):
    import sentencepiece

    def raise_offline(*_):
        raise OSError("no network")

    monkeypatch.setattr(tokenizer_spm, "SACREBLEU_DIR", str(working_directory))
    monkeypatch.setattr(tokenizer_spm, "download_file", raise_offline)
    monkeypatch.setenv("SACREBLEU", str(working_directory))
    flags = ("evaluate", "--hyp", "hyp", "--ref", "ref", "--metrics", "spbleu", "--json")
    with pytest.raises(SystemExit, match="needs the Flores-200 SentencePiece model") as error:
        cli(*flags)
    model = working_directory / "models" / "flores200sacrebleuspm"
    assert str(model) in str(error.value)
    model.parent.mkdir()
    with model.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(input="ref", model_writer=file, vocab_size=120, minloglevel=2)
    expected = run_sacrebleu("-tok", "flores200")
    assert "tok:flores200" in expected["signature"]
    assert json.loads(cli(*flags))["spbleu"] == {
        "score": pytest.approx(expected["score"]),
        "signature": expected["signature"],
    }


def test_one_file_is_scored_without_the_heavy_imports(working_directory):
    code = (
        "import atexit, sys; from afrislm.cli.main import main;"
        "atexit.register(lambda: print({'polars', 'pyarrow', 'torch'} & set(sys.modules))); main()"
    )
    command = [sys.executable, "-c", code, "evaluate", "--hyp", "/dev/stdin", "--ref", "ref"]
    stdout = subprocess.run(
        command, input=(working_directory / "ref").read_bytes(), capture_output=True, check=True
    ).stdout.split()
    assert stdout[:2] == [b"chrf++", b"100.00"] and stdout[-1] == b"set()"


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("bom", lambda data: b"\xef\xbb\xbf" + data),
        ("crlf", lambda data: data.replace(b"\n", b"\r\n")),
        ("unended", lambda data: data[:-1]),
        ("separators", lambda data: data.replace(b" ", "\u2028".encode(), 3).replace(b" ", b"\r", 3)),
        ("hyp.gz", gzip.compress),
        ("utf16", lambda data: data.decode().encode("utf-16")),
    ],
)
def test_score_is_independent_of_bom_line_endings_and_compression(name, transform, working_directory):
    (working_directory / name).write_bytes(transform((working_directory / "hyp").read_bytes()))
    assert evaluate_files(["hyp", name], "ref").metrics["score"].n_unique() == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hyp short --ref ref", "short has 1 lines, but ref has 24"),
        ("--hyp hyp --ref ref --source short", "short has 1 lines"),
        ("--hyp hyp --hyp short --ref ref", "short has 1 lines"),
        ("--hyp absent --ref ref", "absent: no such file"),
        ("--hyp . --ref ref", "cannot be read"),
        ("--hyp latin --ref ref", "not UTF-8"),
        ("--hyp cut.gz --ref ref", "cannot be read"),
        ("--hyp hyp.jsonl --ref ref", "with its markup"),
        ("--hyp empty --ref empty", "nothing to score"),
        ("--hyp empty --ref empty --metrics empty", "is empty"),
        ("--hyp short --ref blank", "nothing to score"),
        ("--hyp hyp --hyp hyp --ref ref", "each file once"),
        ("--hyp hyp", "Give --hyp and --ref"),
        ("--hyp hyp --ref ref --sample 3", "only for models"),
        ("--hyp hyp --ref ref --metrics chrf", r"Did you mean 'chrf\+\+'"),
        ("--hyp hyp --ref ref --metrics metricx", "--source"),
        ("--hyp hyp --ref ref --metrics wrong_language", "--tgt"),
        ("--hyp hyp --ref ref --metrics cut_off", "cannot be measured"),
        ("--hyp hyp --ref ref --tgt klingonese", "Unknown language"),
        ("--hyp hyp --ref ref --metrics [{use:", "--metrics"),
    ],
)
def test_invalid_input_exits_with_a_message(flags, message, working_directory, cli):
    for name, data in {"short": b"a\n", "blank": b" \n", "empty": b"", "latin": b"\xe9\n" * 24}.items():
        (working_directory / name).write_bytes(data)
    (working_directory / "hyp.jsonl").write_text('{"text": "a"}')
    (working_directory / "cut.gz").write_bytes(gzip.compress(b"a\n" * 24)[:-9])
    with pytest.raises(SystemExit, match=message):
        cli("evaluate", *flags.split())


def test_unicode_normalization_mismatch_warns(working_directory, cli):
    write_line_files(
        working_directory, {"nfd": [unicodedata.normalize("NFD", line) for line in make_texts("yor")["ref"]]}
    )
    for metrics in ("chrf++", "chrf++,empty"):
        with pytest.warns(UserWarning, match="only one of nfd and the reference is in Unicode NFC"):
            cli("evaluate", "--hyp", "nfd", "--ref", "ref", "--metrics", metrics)


def test_unequal_lengths_and_oversized_files_raise(working_directory, monkeypatch):
    with pytest.raises(UserError, match="1 translations for 2"):
        compute_chrf(["a"], ["a", "b"])
    monkeypatch.setattr(metrics_module, "MAX_BYTES", 100)
    with pytest.raises(UserError, match="over the limit"):
        metrics_module.read_segments("ref")


def test_several_files_are_tested_against_the_first(working_directory, cli):
    write_line_files(
        working_directory,
        {name: lines * 2 for name, lines in make_texts("yor").items()} | {"best": make_texts("yor")["ref"] * 2},
    )
    flags = ("evaluate", "--hyp", "hyp", "--hyp", "best", "--ref", "ref")
    result = json.loads(cli(*flags, "--json"))
    (test,) = result["best"]["chrf++"]["tests"]
    assert test["delta"] == pytest.approx(100 - result["hyp"]["chrf++"]["score"])
    assert test["low"] < test["delta"] < test["high"] and test["p"] < 0.001 and test["better"] == "best"
    assert "Against hyp. Paired bootstrap" in cli(*flags)


@pytest.mark.filterwarnings("ignore:.*Unicode NFC")
def test_error_rates_separate_tuned_and_untuned_yoruba_systems(data):
    directory = data / "mafand-system-outputs" / "yor"
    outputs = [directory / f"m2m100_en_yor_{name}.txt" for name in ("zero", "rel_news_newsft")]
    results = evaluate_files(outputs, directory / "test.yor", directory / "test.en", "chrf++,rates", "en", "yo")
    untuned, tuned = (dict(frame["metric", "score"].rows()) for frame in results.metrics.partition_by("system"))
    lines = [metrics_module.read_segments(file) for file in (outputs[1], directory / "test.yor")]
    assert tuned["chrf++"] == CHRF(word_order=2).corpus_score(lines[0], lines[1:]).score
    assert untuned["loop"] > 50 and tuned["loop"] < 3 and untuned["wrong_language"] > 3 > tuned["wrong_language"]
    test = results.tests(outputs[0].name, samples=1000).row(0, named=True)
    assert test["low"] > 5 and test["better"] == outputs[1].name
