import json
import math
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import fasttext
import numpy as np
import polars as pl
import pytest
from text_files import read_lines

from afrislm.assets import SAMPLE
from afrislm.corpus.sources import Source
from afrislm.curate import ngram_lid
from afrislm.curate.api import Curation, curate_pairs, plan_curation
from afrislm.curate.auto_lid import AutoIdentifier
from afrislm.curate.identify import IDENTIFIERS, AfroLID, FastText, Paper, cache_identifier, glotlid, lid176
from afrislm.curate.ngram_lid import NgramIdentifier, fit_ngram_identifier
from afrislm.curate.screen import Screening, screen
from afrislm.errors import UserError
from afrislm.evaluate.api import evaluate_translations
from afrislm.languages import Language, declare_languages, language, list_languages
from afrislm.plugins import Plugin, load_plugin
from afrislm.protocols import Identifier, Signed
from afrislm.runs.plan import plan
from afrislm.store.stage import build_stage
from benchmarks import identify as benchmark

WORDS = {
    "swh": "watoto wanacheza shule chakula asubuhi kwa sana mwalimu nyumbani",
    "hau": "yara suna wasa makaranta abinci safe sosai malami gida",
    "eng": "the children play school food morning with teacher through",
}


def generate_texts(lang, count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS[lang].split(), k=rng.randint(5, 9))) for _ in range(count)]


def train_fasttext(path, labels, **options):
    rows = [f"__label__{label} {text}\n" for label, lang in labels.items() for text in generate_texts(lang, 300)]
    random.Random(0).shuffle(rows)
    path.with_suffix(".txt").write_text("".join(rows))
    # With under ten threads, fastText leaves part of its matrix uninitialised.
    model = fasttext.train_supervised(str(path.with_suffix(".txt")), dim=8, lr=0.5, thread=12, verbose=0, **options)
    model.save_model(str(path))


@pytest.fixture(scope="module")
def fasttext_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fasttext")
    train_fasttext(directory / "lid.176.bin", {"en": "eng", "sw": "swh"}, loss="hs")
    train_fasttext(
        directory / "model_v3.bin", {"eng_Latn": "eng", "swh_Latn": "swh", "swc_Latn": "swh", "hau_Latn": "hau"}
    )
    return directory


@pytest.fixture(scope="module")
def afrolid_directory(tmp_path_factory):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, XLMRobertaConfig, XLMRobertaForSequenceClassification

    directory = tmp_path_factory.mktemp("afrolid")
    vocabulary = {word: n for n, word in enumerate(["<unk>", "<pad>", *" ".join(WORDS.values()).split()])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", unk_token="<unk>")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = XLMRobertaConfig(vocab_size=len(vocabulary), id2label={0: "swh", 1: "hau", 2: "swc"}, **sizes)
    model = XLMRobertaForSequenceClassification(config)
    batch = tokenizer(
        generate_texts("swh", 32) + generate_texts("hau", 32) + generate_texts("swh", 32),
        padding=True,
        return_tensors="pt",
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(30):
        model(**batch, labels=torch.arange(3).repeat_interleave(32)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def ngram_weights():
    return fit_ngram_identifier({lang: pl.Series(generate_texts(lang, 100)) for lang in ("swh", "eng")})


@pytest.fixture(params=["lid176", "glotlid", "afrolid", "paper", "learned"])
def identifier(request):
    get_fixture = request.getfixturevalue
    if request.param == "learned":
        return NgramIdentifier(get_fixture("ngram_weights"))
    if request.param == "paper":
        return Paper(get_fixture("afrolid_directory"), get_fixture("fasttext_directory"))
    return IDENTIFIERS[request.param](
        get_fixture("afrolid_directory" if request.param == "afrolid" else "fasttext_directory")
    )


def test_identifier_is_accurate_thread_safe_and_independent_of_batching(identifier):
    assert isinstance(identifier, Identifier) and isinstance(identifier, Signed) and identifier.signature()
    assert identifier.knows("swh") and not identifier.knows("wol")
    other_lang = "hau" if identifier.knows("hau") else "eng"
    texts = pl.Series(
        [*generate_texts("swh", 70, 1), *generate_texts(other_lang, 70, 1), "", None, "kwa\nsana", "sana " * 2000]
    )
    with ThreadPoolExecutor(3) as pool:
        probabilities, *repeats = pool.map(lambda _: identifier.probability(texts, "swh"), range(3))
    assert all(np.array_equal(probabilities, repeat) for repeat in repeats)
    assert (
        (probabilities[:70] > 0.8).all()
        and (probabilities[70:140] < 0.2).all()
        and ((probabilities >= 0) & (probabilities <= 1)).all()
    )
    assert identifier.probability(texts[65:75], "swh") == pytest.approx(probabilities[65:75], abs=1e-5)
    assert identifier.probability(texts[:0], "swh").shape == (0,)


def test_afrolid_results_are_cached_per_store(afrolid_directory, fasttext_directory, tmp_path, monkeypatch):
    texts, calls, probability = pl.Series([*generate_texts("swh", 20, 3), None]), [], AfroLID.probability
    expected = {lang: AfroLID(afrolid_directory).probability(texts, lang) for lang in ("swh", "hau")}
    monkeypatch.setattr(AfroLID, "probability", lambda *args: calls.append(len(args[1])) or probability(*args))
    standalone = load_plugin({"use": "afrolid", "model": str(afrolid_directory)}, "identifier", IDENTIFIERS, Identifier)
    paper = load_plugin(
        {"use": "paper", "afrolid": afrolid_directory, "fasttext": fasttext_directory},
        "identifier",
        IDENTIFIERS,
        Identifier,
    )
    cache_identifier(standalone, tmp_path).probability(texts.gather([0, 1, 0]), "swh")
    for plugin in (paper, standalone):
        for lang, probabilities in expected.items():
            assert cache_identifier(plugin, tmp_path).probability(texts, lang) == pytest.approx(probabilities, abs=1e-5)
    assert calls == [2, 19, 21] and len(list(tmp_path.glob("identifications/*/signature.json"))) == 1


def test_renaming_a_language_invalidates_the_plugin_cache(tmp_path):
    class NameLengthIdentifier:
        cost = 1

        def probability(self, texts, lang):
            return [len(language(lang).name) / 10] * len(texts)

    identifier = cache_identifier(Plugin("by_name", NameLengthIdentifier(), {"plugin": ["ByName", "0", {}]}), tmp_path)
    try:
        for name in ("Alpha", "Beta"):
            declare_languages(Language("qaa", name))
            assert identifier.probability(pl.Series(["text"]), "qaa").tolist() == [len(name) / 10]
    finally:
        declare_languages()


def test_rebuilt_curation_uses_cached_afrolid_results(afrolid_directory, tmp_path, monkeypatch):
    (file := tmp_path / "pool.txt").write_text("\n".join(generate_texts("swh", 30, 4) + generate_texts("hau", 10, 4)))
    sources = [Source(name="pool", role="pool", src="swh", files=[str(file)])]
    settings = {"lid": {"use": "afrolid", "model": str(afrolid_directory)}, "near": None}
    first = build_stage(plan_curation(tmp_path, sources, Curation(**settings))).get_counts()
    monkeypatch.setattr(AfroLID, "probability", None)
    second = build_stage(plan_curation(tmp_path, sources, Curation(**settings, min_probability=0))).get_counts()
    assert first.filter(outcome="wrong_language")["rows"].item() == 10 and "wrong_language" not in second["outcome"]


def test_afrolid_equals_the_transformers_pipeline(afrolid_directory):
    from transformers import pipeline

    texts = [*generate_texts("swh", 3, 2), "yara kwa sana gida"]
    predictions = pipeline("text-classification", str(afrolid_directory), top_k=None, device="cpu")(texts)
    expected = [
        sum(label_score["score"] for label_score in prediction if label_score["label"] != "hau")
        for prediction in predictions
    ]
    assert AfroLID(afrolid_directory).probability(pl.Series(texts), "swh") == pytest.approx(expected, abs=1e-5)


def test_afrolid_in_two_worker_processes_equals_one_device(afrolid_directory):
    texts = pl.Series([*generate_texts("swh", 5, 2), None, *generate_texts("hau", 4)])
    expected = AfroLID(afrolid_directory).probability(texts, "swh")
    assert AfroLID(afrolid_directory, ["cpu", "cpu"]).probability(texts, "swh") == pytest.approx(expected, abs=1e-5)
    assert expected.std() > 1e-4


def test_paper_identifier_uses_fasttext_for_english(afrolid_directory, fasttext_directory):
    texts = pl.Series(generate_texts("eng", 3))
    assert not AfroLID(afrolid_directory).knows("eng")
    assert np.array_equal(
        Paper(afrolid_directory, fasttext_directory).probability(texts, "eng"),
        lid176(fasttext_directory).probability(texts, "eng"),
    )


def test_signature_depends_on_the_weights(fasttext_directory, ngram_weights):
    assert (
        FastText(fasttext_directory / "lid.176.bin").signature()
        != FastText(fasttext_directory / "model_v3.bin").signature()
    )
    assert (
        NgramIdentifier(ngram_weights).signature()
        != NgramIdentifier(fit_ngram_identifier({"swh": pl.Series(generate_texts("swh", 100))})).signature()
    )


def test_directory_without_a_model_raises_user_error(tmp_path):
    with pytest.raises(UserError, match="Cannot load a fastText model"):
        glotlid(tmp_path).knows("eng")
    with pytest.raises(UserError, match=r"no config\.json"):
        AfroLID(tmp_path).knows("hau")


def test_ngram_weights_are_deterministic_and_round_trip_through_npz(ngram_weights, tmp_path):
    np.savez(tmp_path / "weights.npz", **ngram_weights)
    refitted = fit_ngram_identifier({lang: pl.Series(generate_texts(lang, 100)) for lang in ("eng", "swh")})
    assert NgramIdentifier(np.load(tmp_path / "weights.npz")).signature() == NgramIdentifier(refitted).signature()


def test_language_with_too_few_texts_is_skipped():
    assert not NgramIdentifier(
        fit_ngram_identifier({"swh": pl.Series(generate_texts("swh", 50)), "hau": pl.Series(generate_texts("hau", 5))})
    ).knows("hau")
    with pytest.raises(UserError, match="needs 20 distinct human sentences"):
        fit_ngram_identifier({"swh": pl.Series(["habari"] * 50 + [None])})


def test_summed_weights_equal_the_witten_bell_recursion():
    words = [f"^{word}$" for word in " ".join(generate_texts("swh", 20)).split()]
    counts = Counter(
        word[offset - n + 1 : offset + 1]
        for word in words
        for offset in range(1, len(word))
        for n in range(1, min(4, offset + 1) + 1)
    )
    total = sum(len(word) - 1 for word in words)

    def compute_probability(ngram):
        if len(ngram) == 1:
            return (counts[ngram] + 1) / total
        continuation_counts = [count for other, count in counts.items() if other[:-1] == ngram[:-1]]
        smoothing = ngram_lid.SMOOTHING * len(continuation_counts)
        return (
            (counts[ngram] + smoothing * compute_probability(ngram[1:])) / (sum(continuation_counts) + smoothing)
            if continuation_counts
            else compute_probability(ngram[1:])
        )

    model, margins = (
        ngram_lid._fit_models({"swh": ngram_lid._encode_texts(pl.Series(generate_texts("swh", 20)))}),
        np.empty(1, np.float32),
    )
    for word in ("watoto", "wanashule", "xyz", "a"):
        symbols = ngram_lid._encode_texts(pl.Series([word])).astype(np.uint32)
        ngram_lid._score_word(symbols, model["table"], model["floors"], np.zeros(1 << 16, np.float32), 0, margins)
        expected = sum(
            math.log(compute_probability(f"^{word}$"[max(0, offset - 3) : offset + 1]))
            for offset in range(1, len(word) + 2)
        )
        assert margins[0] == pytest.approx(expected, abs=0.5)  # the weights are quantised to eighths of a nat


@pytest.fixture(scope="module")
def corpora(data):
    """Flores dev, Flores devtest and NTREX, each as a dict from language code to sentences."""
    flores = [sorted(data.glob(f"flores200/{split}/*.{split}")) for split in ("dev", "devtest")]
    ntrex = {
        language(path.name.split(".")[1]).code: pl.Series(read_lines(path)) for path in data.glob("ntrex128/newstest*")
    }
    return *({language(path.stem).code: pl.Series(read_lines(path)) for path in paths} for paths in flores), ntrex


def compute_kept_fraction(corpus, lang, identifier):
    pairs = pl.DataFrame({"src": corpus["eng"], "tgt": corpus[lang]})
    return screen(pairs, "eng", lang, Screening(), identifier)["reason"].is_null().mean()


def test_ngram_identifier_separates_all_african_languages(corpora):
    dev, devtest, ntrex = corpora
    african = [entry.code for entry in list_languages("africa-iid")]
    identifier = NgramIdentifier(fit_ngram_identifier({lang: dev[lang] for lang in ["eng", *african]}))
    for lang in african:
        assert all(
            compute_kept_fraction(corpus, lang, identifier) >= 0.97 for corpus in (devtest, ntrex) if lang in corpus
        ), lang
        rejection_rates = {
            other: (identifier.probability(devtest[other][:200], lang) < 0.3).mean() for other in african
        }
        assert min(rate for other, rate in rejection_rates.items() if other != lang) > 0.5, (lang, rejection_rates)


@pytest.mark.parametrize("lang", ["amh", "hau", "ibo", "kin", "lug", "sna", "wol", "xho", "yor", "zul"])
def test_ngram_identifier_generalizes_from_200_short_sentences(data, corpora, lang):
    _, devtest, ntrex = corpora
    short_texts = {code: pl.read_csv(data / f"afrixnli/{code}/dev.csv")["hypothesis"][:200] for code in ("eng", lang)}
    identifier = NgramIdentifier(fit_ngram_identifier(short_texts))
    assert all(compute_kept_fraction(corpus, lang, identifier) >= 0.97 for corpus in (devtest, ntrex) if lang in corpus)
    rejection_rates = {
        other: (identifier.probability(devtest[other][:200], lang) < 0.3).mean() for other in devtest if other != lang
    }
    assert np.mean(list(rejection_rates.values())) > 0.7
    assert min(rejection_rates[other] for other in ("eng", "fra", "afr", "som", "arb")) > 0.8


def test_related_language_with_more_data_causes_few_false_rejections(corpora):
    dev, devtest, ntrex = corpora
    identifier = NgramIdentifier(
        fit_ngram_identifier({"eng": dev["eng"], "zul": dev["zul"][:200], "xho": pl.concat([dev["xho"], ntrex["xho"]])})
    )
    assert compute_kept_fraction(devtest, "zul", identifier) >= 0.97


@pytest.fixture(scope="module")
def sample():
    return pl.read_csv(SAMPLE / "human.tsv", separator="\t", quote_char=None)


def compute_rejected_fraction(sources, targets, lang, **settings):
    """Return the fraction of pairs that curation rejects as `wrong_language`."""
    result = curate_pairs({"src": sources, "tgt": targets}, "eng", lang, near=None, **settings)
    return (result.rejected["reason"] == "wrong_language").sum() / len(sources)


def test_auto_identifier_accepts_any_characters_and_is_independent_of_batching(sample):
    unusual_texts = [None, "", "\x00\x85\ufdd0\uffff\U0010ffff a b c d e", "<b>a</b> & " * 500, "ʼ ʼ ʼ ʼ ʼ"]
    texts = pl.Series([*sample["swh"][:9], *sample["hau"][:9], *unusual_texts])
    for lang in ("swh", "tsn", "nso", "ach"):
        probabilities = AutoIdentifier().probability(texts, lang)
        assert ((probabilities >= 0) & (probabilities <= 1)).all()
        assert probabilities.tolist() == [
            AutoIdentifier().probability(texts.slice(index, 1), lang)[0] for index in range(len(texts))
        ]
        assert AutoIdentifier().probability(texts[:0], lang).shape == (0,)


def test_default_curation_needs_no_human_data(sample):
    assert compute_rejected_fraction(sample["eng"], sample["swh"], "swh") < 0.03
    with pytest.warns(UserWarning, match="Most rows were rejected"):
        assert compute_rejected_fraction(sample["eng"], sample["hau"], "swh") > 0.95


@pytest.mark.parametrize("lang", ["ach", "nbl", "tir", "hau_Arab"])
def test_unsupported_language_is_accepted_with_a_limitation(sample, lang):
    identifier = AutoIdentifier()
    assert (identifier.probability(pl.concat([sample["amh"], sample["swh"]]), lang) == 1).all()
    assert "the identifier lacks" in identifier.get_limitation(lang)


def test_unsupported_language_warns_and_its_english_side_is_checked(sample):
    sources = pl.concat([sample["eng"][:30], sample["hau"][30:40]])
    with pytest.warns(UserWarning, match="may be kept as swc: the identifier lacks"):
        assert 0.2 <= compute_rejected_fraction(sources, sample["swh"][:40], "swc") <= 0.25  # 0.25 have a Hausa source


def test_human_data_that_the_pretrained_identifiers_reject_overrides_them(sample):
    with pytest.warns(UserWarning, match="human Lingala text is identified as another language, mostly Swahili"):
        assert (
            compute_rejected_fraction(
                sample["eng"][:30], sample["swh"][:30], "lin", human=(sample["eng"][30:], sample["swh"][30:])
            )
            < 0.1
        )


@pytest.mark.parametrize(
    ("lang", "row_count", "is_short", "reason"),
    [
        ("ach", 10, False, "the identifier lacks"),
        ("swc", 40, False, "cannot be distinguished from Swahili"),
        ("swh", 40, True, "under five words"),
    ],
)
def test_unmeasurable_rate_is_null_with_a_reason(sample, lang, row_count, is_short, reason, tmp_path, cli):
    references = sample["swh"][:row_count].to_list()
    hypotheses = ["Good morning."] * row_count if is_short else references
    scores = evaluate_translations(hypotheses, references, metrics="wrong_language", tgt=lang)
    assert scores["score"].to_list() == [None] and reason in scores["reason"].item()
    for name, lines in {"hyp": hypotheses, "copy": hypotheses, "ref": references}.items():
        (tmp_path / name).write_text("\n".join(lines))
    flags = ["evaluate", "--hyp", tmp_path / "hyp", "--ref", tmp_path / "ref", "--tgt", lang, "--metrics"]
    for metrics in ("wrong_language", "chrf++,wrong_language"):
        entry = json.loads(cli(*flags, metrics, "--json"))["wrong_language"]
        assert entry["score"] is None and reason in entry["reason"]
        assert f"null  {entry['reason']}" in cli(*flags, metrics)
        assert "wrong_language %" in cli(*flags, metrics, "--hyp", tmp_path / "copy")


def test_rate_of_a_supported_language_needs_no_minimum_of_references(sample):
    hypotheses = {"right": sample["swh"][5:10], "wrong": sample["hau"][:5]}
    scores = evaluate_translations(hypotheses, sample["swh"][:5], metrics="wrong_language", tgt="swh")
    assert scores["score"].to_list() == [0, 100] and "lid:auto|pycld2:" in scores["signature"][0]


@pytest.mark.parametrize(
    ("actual", "declared", "expected"), [("gaz", "som", 0.95), ("tsn", "sot", 0.95), ("xho", "zul", 0.85)]
)
def test_curate_and_evaluate_catch_a_related_language(corpora, actual, declared, expected):
    dev, devtest, _ = corpora
    sources, wrong, right = (devtest[lang][::4] for lang in ("eng", actual, declared))
    with pytest.warns(UserWarning, match="Most rows were rejected"):
        assert (
            compute_rejected_fraction(sources, wrong, declared, human=(dev["eng"][:300], dev[declared][:300]))
            >= expected
        )
    assert evaluate_translations(wrong, right, metrics="wrong_language", tgt=declared)["score"].item() >= 100 * expected


@pytest.mark.integration
def test_auto_identifier_separates_every_ordered_pair_without_human_data(corpora):
    identifiers = dict.fromkeys(benchmark.AFRICAN_LANGUAGES, AutoIdentifier())
    result = benchmark.measure_pairs(identifiers, corpora[1], 40)
    assert result["lowest_kept"][0][1] >= 0.97 and result["pairs_under_95_percent"] == 0
    assert all(caught >= 0.85 for _, _, caught, _ in result["xhosa_zulu"])


def test_unsupported_languages_and_short_texts_are_kept(data):
    dev, test = (benchmark.read_salt(data, split) for split in ("dev", "test"))
    for result in benchmark.measure_other_languages(dev, test, ["ach", "nyn"]).values():
        assert min(result["kept_with_human"], result["kept_without_human"]) >= 0.97
    assert benchmark.compute_caught_fractions(benchmark.fit_identifier(dev, "ach"), test["lug"], "ach")[1] > 0.9
    assert min(benchmark.measure_short_texts(data).values()) >= 0.97


ECHO_TRANSLATOR = """
from afrislm.protocols import Translation

class Echo:
    def translate(self, texts, src_lang, tgt_lang):
        return [Translation(text, False) for text in texts]
"""


def test_report_lists_unchecked_languages_and_unmeasured_rates(sample, tmp_path):
    sources = []
    for role, rows in {"pool": sample[:30], "benchmark": sample[30:40]}.items():
        rows.select("eng", swc="swh").write_ndjson(file := tmp_path / f"{role}.jsonl")
        sources.append({"name": role, "role": role, "src": "eng", "tgt": "swc", "files": str(file)})
    (plugin_file := tmp_path / "echo.py").write_text(ECHO_TRANSLATOR)
    recipe = {"sources": sources, "score": None, "select": {"by": "none"}, "curate": {"near": None}}
    evaluation = {"systems": {"echo": f"{plugin_file}:Echo"}, "metrics": "chrf++,wrong_language"}
    (path := tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"evaluate": evaluation}))
    report = (build_stage(plan(path, [], tmp_path / "store").get_stage("report")).path / "report.html").read_text()
    for title in ("Limits of language identification", "Not measured"):
        assert "the identifier lacks Congo Swahili" in report.rpartition(title)[2].partition("</table>")[0]
