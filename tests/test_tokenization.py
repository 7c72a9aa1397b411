"""Every transformers tokenizer follows the pipeline in its files."""

import json
import re
import shutil

import polars as pl
import pytest
import sentencepiece
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from afrislm.assets import PACKAGE, SAMPLE
from afrislm.curate.identify import AfroLID
from afrislm.errors import UserError
from afrislm.hub import download_model
from afrislm.quality.weights import read_tokenizer
from afrislm.tokenization import load_tokenizer
from afrislm.translate.models import load_chat_tokenizer

LINES = (SAMPLE / "human.tsv").read_text(encoding="utf-8").splitlines()
TEXTS = [" ".join(cell.split()) for line in LINES for cell in line.split("\t") if cell.strip()]
SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
# AfroLID and the COMET encoders, mT5 and MADLAD, NLLB, and the chat models.
CLASSES = ["XLMRoberta", "T5", "Nllb", "Qwen2", "Qwen3_5", "Gemma", "Llama", "GPT2", "Cohere"]


def write_config(directory, class_name):
    (directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": f"{class_name}Tokenizer"}))


def write_tokenizer_json(directory, algorithm):
    "A pipeline that no class builds: it lowercases and splits digits."
    options = {"vocab_size": 600, "special_tokens": SPECIAL_TOKENS, "show_progress": False}
    is_bpe = algorithm == "bpe"
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>") if is_bpe else models.Unigram())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    splitters = [pre_tokenizers.Metaspace(), pre_tokenizers.Split(Regex(r"\d"), "isolated")]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(splitters), decoders.Metaspace()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    trainer = trainers.BpeTrainer(**options) if is_bpe else trainers.UnigramTrainer(unk_token="<unk>", **options)
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.save(str(directory / "tokenizer.json"))
    return tokenizer


def write_sentencepiece(file, algorithm, **options):
    with file.open("wb") as writer:
        options |= {"model_type": algorithm, "vocab_size": 600, "minloglevel": 2, "num_threads": 1}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS), model_writer=writer, **options)
    return sentencepiece.SentencePieceProcessor(model_file=str(file))


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
@pytest.mark.parametrize("class_name", CLASSES)
def test_tokenizer_json_determines_the_pipeline(tmp_path, class_name, algorithm):
    reference = write_tokenizer_json(tmp_path, algorithm)
    write_config(tmp_path, class_name)
    expected = [encoding.ids for encoding in reference.encode_batch(TEXTS, add_special_tokens=False)]
    tokenizer = load_chat_tokenizer(str(tmp_path))
    assert tokenizer(TEXTS, add_special_tokens=False).input_ids == expected
    assert tokenizer.decode(expected[5]) == reference.decode(expected[5])
    tokenizer.save_pretrained(tmp_path / "saved")
    assert load_tokenizer(tmp_path / "saved")(TEXTS, add_special_tokens=False).input_ids == expected


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
@pytest.mark.parametrize("class_name", ["XLMRoberta", "T5", "Nllb"])
def test_sentencepiece_model_determines_the_algorithm(tmp_path, class_name, algorithm):
    file = tmp_path / ("spiece.model" if class_name == "T5" else "sentencepiece.bpe.model")
    special_ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1} if class_name == "T5" else {}
    processor = write_sentencepiece(file, algorithm, **special_ids)
    write_config(tmp_path, class_name)
    expected = [processor.id_to_piece(ids) for ids in processor.encode(TEXTS)]
    for backend in (load_tokenizer(tmp_path).backend_tokenizer, read_tokenizer(tmp_path)):
        encodings = backend.encode_batch(TEXTS, add_special_tokens=False)
        assert [list(map(backend.id_to_token, encoding.ids)) for encoding in encodings] == expected


def test_sentencepiece_model_that_the_class_cannot_reproduce_is_an_error(tmp_path):
    write_sentencepiece(tmp_path / "sentencepiece.bpe.model", "unigram", add_dummy_prefix=False)
    write_config(tmp_path, "XLMRoberta")
    with pytest.raises(UserError, match="XLMRobertaTokenizer does not tokenize as"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("file_format", ["json", "sentencepiece"])
def test_afrolid_with_a_bpe_vocabulary(tmp_path, file_format):
    texts = TEXTS[:40]
    if file_format == "json":
        rows = [encoding.ids for encoding in write_tokenizer_json(tmp_path, "bpe").encode_batch(texts)]
    else:  # fairseq's ids: SentencePiece's plus one, and 3 for an unknown piece
        processor = write_sentencepiece(tmp_path / "sentencepiece.bpe.model", "bpe")
        rows = [[0, *(index + 1 if index else 3 for index in ids), 2] for ids in processor.encode(texts)]
    write_config(tmp_path, "XLMRoberta")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.XLMRobertaConfig(
        vocab_size=602, id2label={0: "swh", 1: "hau"}, initializer_range=0.5, **sizes
    )
    (model := transformers.XLMRobertaForSequenceClassification(config).eval()).save_pretrained(tmp_path)
    expected = [model(torch.tensor([ids])).logits.softmax(-1)[0, 0].item() for ids in rows]
    assert AfroLID(str(tmp_path)).probability(pl.Series(texts), "swh").tolist() == pytest.approx(expected, abs=1e-4)


def test_no_other_module_loads_a_transformers_tokenizer():
    sources = {file.name: file.read_text(encoding="utf-8") for file in PACKAGE.rglob("*.py")}
    pattern = re.compile(r"AutoTokenizer|Tokenizer(?:Fast|sBackend)?\.from_pretrained")
    expected = {"tokenization.py", "migration.py"}  # the latter compares it with the loader of format 1
    assert {name for name, source in sources.items() if pattern.search(source)} == expected


@pytest.mark.integration
@pytest.mark.parametrize(
    "model", ["FacebookAI/xlm-roberta-base", "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_published_tokenizers(tmp_path, model):
    directory = download_model(model, ["config.json", "*token*.json", "*.model"])
    texts = [*TEXTS, "  two  spaces,\ta tab\nand 2024 ", "ﬁancé\u200b ①"]
    reference = Tokenizer.from_file(str(directory / "tokenizer.json"))
    assert load_tokenizer(directory)(texts).input_ids == [encoding.ids for encoding in reference.encode_batch(texts)]
    if any(directory.glob("*.model")):
        shutil.copytree(directory, tmp_path, ignore=shutil.ignore_patterns("tokenizer.json"), dirs_exist_ok=True)
        assert load_tokenizer(tmp_path)(TEXTS).input_ids == [encoding.ids for encoding in reference.encode_batch(TEXTS)]
