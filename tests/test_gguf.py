"""Locating llama.cpp, and export and translation with the real programs, which `.ci/llama` installs."""

import json
import os
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import polars as pl
import psutil
import pytest
import torch
import transformers
from tiny import SMOLLM2, build_tiny_tokenizer, sample_pairs

from afrislm.assets import SAMPLE
from afrislm.corpus.sources import Source
from afrislm.errors import UserError
from afrislm.evaluate.api import evaluate_models
from afrislm.hub import download_model
from afrislm.runs.plan import plan
from afrislm.runs.record import record_run
from afrislm.store.stage import build_stage
from afrislm.translate.causal_lm import ChatModel
from afrislm.translate.chat import Conversation
from afrislm.translate.export import _link_data_files, export_gguf
from afrislm.translate.gguf import GGUFModel, fetch_gguf_file, find_llama_converter, find_llama_program
from afrislm.translate.openai_client import OpenAIClient

PAIRS = sample_pairs("test").gather_every(49)
REQUESTS = PAIRS.select("src", "src_lang", "tgt_lang").rows()


def write_script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_configured_location_is_the_only_one_searched(tmp_path, monkeypatch):
    server, convert = (
        write_script(tmp_path / "bin/llama-server", ""),
        write_script(tmp_path / "convert_hf_to_gguf.py", ""),
    )
    monkeypatch.setenv("AFRISLM_LLAMA_CPP", str(tmp_path))
    monkeypatch.delenv("AFRISLM_LLAMA_CONVERTER", raising=False)
    assert (find_llama_program("llama-server"), find_llama_converter()) == (server, convert)
    with pytest.raises(UserError, match=f"llama-quantize is not in {tmp_path}"):
        export_gguf(tmp_path, tmp_path / "out")
    monkeypatch.setenv("AFRISLM_LLAMA_CONVERTER", str(tmp_path / "typo.py"))
    with pytest.raises(UserError, match=r"is not at .*typo\.py"):
        find_llama_converter()


def test_server_startup_failure_reports_its_log(tmp_path, monkeypatch):
    write_script(tmp_path / "llama-server", "echo loading; echo 'error: bad magic' >&2; exit 1")
    monkeypatch.setenv("AFRISLM_LLAMA_CPP", str(tmp_path))
    with pytest.raises(UserError, match=r"cannot run .*: error: bad magic$"):
        GGUFModel(write_script(tmp_path / "model.gguf", "")).translate(["Water"], "eng", "swh")


def test_directory_must_contain_exactly_one_gguf_file(tmp_path):
    for name in ("a.gguf", "mmproj-a.gguf"):
        (tmp_path / name).touch()
    assert fetch_gguf_file(str(tmp_path)).name == "a.gguf"
    (tmp_path / "b.gguf").touch()
    with pytest.raises(UserError, match=r"Available files: a\.gguf, b\.gguf"):
        fetch_gguf_file(str(tmp_path))


def test_converter_input_contains_no_code(tmp_path):
    (checkpoint := tmp_path / "checkpoint").mkdir(), (linked := tmp_path / "linked").mkdir()
    for name in ("config.json", "tokenizer_config.json", "model.safetensors", "theirs.py", "pytorch_model.bin"):
        (checkpoint / name).write_text('{"auto_map": {"AutoTokenizer": "theirs.Tokenizer"}, "kept": 1}')
    _link_data_files(checkpoint, linked)
    assert sorted(file.name for file in linked.iterdir()) == [
        "config.json",
        "model.safetensors",
        "tokenizer_config.json",
    ]
    assert json.loads((linked / "tokenizer_config.json").read_text()) == {"kept": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--model, or the run"),
        (["--model", "m", "--types", "Q4"], "Unknown GGUF type"),
        (["--model", "m", "--name", "../up"], "`name` must consist of"),
        (["--model", "m", "--name", "old"], r"old-Q8_0\.gguf exists"),
        (["--model", "m", "--test-set", "pairs.tsv"], "--src and --tgt"),
    ],
)
def test_invalid_arguments_raise_before_conversion(cli, tmp_path, arguments, message):
    (old := tmp_path / "old-Q8_0.gguf").write_text("mine")
    with pytest.raises(SystemExit, match=message):
        cli("export", "model", "--out", tmp_path, *arguments)
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "mine"


def test_export_accepts_a_fine_tune_result_and_any_table(tmp_path):
    trained = SimpleNamespace(model=tmp_path / "student")
    (tmp_path / "student-Q8_0.gguf").touch()
    with pytest.raises(UserError, match=r"student-Q8_0\.gguf exists"):
        export_gguf(trained, tmp_path)
    with pytest.raises(UserError, match=r"A pair needs .* got \{'src_lang': 'eng'"):
        export_gguf(trained, tmp_path / "out", test=PAIRS.drop("id", "tgt").to_arrow())


def save_convertible_qwen(directory):
    """A Qwen3.5 as fine-tuning saves it: text only, with a multi-token head declared but absent.

    The converter rejects unknown tokenizers, so this model has SmolLM2's under Qwen3.5's chat template.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(download_model(SMOLLM2))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = build_tiny_tokenizer("qwen3_5_think").chat_template
    config = transformers.Qwen3_5TextConfig(
        **{"vocab_size": len(tokenizer), "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4},
        **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256, "tie_word_embeddings": True},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 64},
        **{"linear_value_head_dim": 64, "mtp_num_hidden_layers": 1, "initializer_range": 0.05, "eos_token_id": 0},
    )
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForCausalLM(config).to(torch.bfloat16)
    is_ascii = [tokenizer.decode([index]).isascii() for index in range(len(tokenizer))]
    model.lm_head.weight.data[~torch.tensor(is_ascii)] *= 0.01  # avoid generating invalid UTF-8
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


@pytest.fixture
def llama_cpp():
    try:
        find_llama_converter(), *(find_llama_program(f"llama-{name}") for name in ("server", "quantize", "imatrix"))
    except UserError as error:
        (pytest.fail if os.environ.get("CI_REQUIRE_TOOLS") == "1" else pytest.skip)(str(error))


@pytest.fixture(autouse=True)
def limit_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # llama.cpp's threads spin, and other tests share the cores


@pytest.mark.integration
@pytest.mark.usefixtures("llama_cpp")
def test_a_tiny_qwen_exports_serves_and_translates(tmp_path):
    model, out = save_convertible_qwen(tmp_path / "student"), tmp_path / "out"
    calibration = [*sample_pairs("dev").head(16).to_dicts(), [{"role": "user", "content": "Sannu<|im_end|>"}]]
    report = export_gguf(model, out, ("F16", "Q8_0", "Q4_K_M"), calibration, PAIRS, max_new_tokens=4)
    assert sorted(file.name for file in out.iterdir()) == [
        f"student-{gguf_type}.gguf" for gguf_type in ("F16", "Q4_K_M", "Q8_0")
    ]
    assert report["type"].to_list() == ["checkpoint", "F16", "Q8_0", "Q4_K_M"]
    assert report["bytes"][1:].is_sorted(descending=True) and report["identical"][1] >= 0.75
    assert b"quantize.imatrix.entries_count" in (out / "student-Q4_K_M.gguf").read_bytes()

    with closing(
        GGUFModel(out / "student-F16.gguf", max_new_tokens=4, context=512, slots=1, prompt="afrique")
    ) as served:
        local = ChatModel(model, max_new_tokens=4, prompt="afrique")
        assert served.translate_mixed(REQUESTS[:2]) == local.translate_mixed(REQUESTS[:2])
        with pytest.raises(UserError, match="401"):
            OpenAIClient(served.client.url, "any").complete(["Water"])
        with pytest.raises(UserError, match="context"):
            served.translate(["maji " * 2000], "swh", "eng")
    assert not [child for child in psutil.Process().children() if child.name() == "llama-server"]

    benchmark = Source(name="sample", role="benchmark", files=[str(SAMPLE / "test.tsv")], src="en", tgt="ha")
    scored = evaluate_models([str(out / "student-Q8_0.gguf")], [benchmark], tmp_path, sample=2, max_new_tokens=2)
    assert len(scored.translations) == 4 and scored.translations["cut_off"].all()
    assert not [child for child in psutil.Process().children() if child.name() == "llama-server"]

    code = "import sys; from afrislm.translate.gguf import *; (m := GGUFModel(sys.argv[1])).client; print(); input()"
    command = [sys.executable, "-uc", code, out / "student-Q8_0.gguf"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ) as parent:
        parent.stdout.readline()
        (server,) = psutil.Process(parent.pid).children()
        parent.kill()
    assert not psutil.wait_procs([server], timeout=10)[1] or server.status() == psutil.STATUS_ZOMBIE


@pytest.mark.integration
@pytest.mark.usefixtures("llama_cpp")
def test_export_from_a_run_uses_its_model_mix_and_dev_data(cli, tmp_path):
    train = {"model": str(save_convertible_qwen(tmp_path / "base")), "max_tokens": 4000, "precision": "float32"}
    overrides = ["curate={lid: none, near: null}", "score=null", "select={by: none}", "sources.5.tgt=[hau]"]
    run_plan = plan("sample", [*overrides, f"train={json.dumps(train)}"], tmp_path)
    build_stage(run_plan.get_stage("train"))
    record_run(run_plan)
    run, out = ("--run", "sample", "--store", tmp_path, "--max-new-tokens", 2), tmp_path / "out"
    output = cli("export", "model", *run, "--out", out, "--types", "q4_k_m", "--examples", 20, "--sample", 3)
    assert "from 20 examples" in output and "the run's dev data" in output
    assert str(run_plan.get_stage("train").artifact.path / "model") in output and (out / "sample-Q4_K_M.gguf").is_file()
    assert cli("translate", "Water\n\nTea", "--src", "en", "--tgt", "ha", *run, "--allow-incomplete").count("\n") == 3


@pytest.mark.integration
@pytest.mark.usefixtures("llama_cpp")
def test_smollm2_exports_serves_and_translates(cli, tmp_path):
    pairs = {"eng": ["Thank you very much.", "Good morning."], "fra": ["Merci beaucoup.", "Bonjour."]}
    pl.DataFrame(pairs).write_csv(test := tmp_path / "test.csv")
    flags = ["--test-set", test, "--src", "en", "--tgt", "fr", "--sample", 2, "--max-new-tokens", 8]
    table = [line.split() for line in cli("export", "model", "--model", SMOLLM2, "--out", tmp_path, *flags).split("\n")]
    rows = {row[0]: dict(zip(table[0], row, strict=True)) for row in table[2:5]}
    assert list(rows) == ["checkpoint", "Q8_0", "Q4_K_M"] and float(rows["Q8_0"]["agreement"]) > 70

    request = ("translate", "Merci beaucoup.", "--src", "fr", "--tgt", "en", "--max-new-tokens", 3)
    request += ("--allow-incomplete", "--model")
    assert cli(*request, rows["Q8_0"]["file"]) == cli(*request, SMOLLM2)
    conversation, chunks = Conversation(rows["Q4_K_M"]["file"], temperature=0, max_new_tokens=12), []
    with closing(conversation.model):
        conversation.say("My name is Amina.")
        answer = conversation.say("What is my name?", chunks.append)
        (garbled,) = conversation.model.client.complete(["Hi"], 2, logit_bias={"240": 100})  # an invalid UTF-8 byte
    assert garbled.cut_off and "\ufffd" in garbled.text
    assert "Amina" in answer.text and "".join(chunks).strip() == answer.text and len(chunks) > 2
