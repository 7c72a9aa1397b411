"""Fine-tuning equals a reference loop over one example at a time, resumes exactly, and accepts any table."""

import json
import math
import os
import shutil

import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import SMOLLM2, sample_pairs, save_tiny_llama, save_tiny_qwen
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config, Qwen2ForCausalLM

from afrislm.errors import UserError
from afrislm.progress import listen_to_progress
from afrislm.prompts import build_prompt_messages
from afrislm.protocols import Translation
from afrislm.train.packing import PackedDataset
from afrislm.train.settings import Training
from afrislm.train.sft import fine_tune
from afrislm.train.tokenize import filter_kept_examples, prepare_examples, tokenize_rows
from afrislm.translate.api import translate_texts
from afrislm.translate.causal_lm import ChatModel
from afrislm.translate.models import load_model, load_prompt_encoder

PAIRS, DEV = sample_pairs("human"), sample_pairs("dev")[:5]


@pytest.fixture(scope="module", params=[save_tiny_llama, save_tiny_qwen])
def model_directory(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llama_directory(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"))


def make_settings(model, **changes):
    defaults = {"learning_rate": 1e-3, "batch_sequences": 1, "max_length": 512, "micro_tokens": 128}
    return Training(**{"model": str(model), "precision": "float32", **defaults, **changes})


def compute_mean_loss(model, tokenizer, pairs):
    """The mean loss over the answers' tokens, one unpadded conversation at a time."""
    losses = []
    for pair in pairs.iter_rows(named=True):
        turns = build_prompt_messages(pair["src"], pair["src_lang"], pair["tgt_lang"])
        render = tokenizer.apply_chat_template
        start = len(render(turns, add_generation_prompt=True, enable_thinking=False)["input_ids"])
        conversation = render([*turns, {"role": "assistant", "content": pair["tgt"]}], enable_thinking=False)
        ids = torch.tensor(conversation["input_ids"])
        logits = model(ids[None]).logits[0, start - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none"))
    return torch.cat(losses).mean()


@pytest.mark.parametrize("path", ["shared", "trl"])
@pytest.mark.parametrize("checkpointing", ["auto", "always"])
def test_training_equals_a_reference_loop(model_directory, tmp_path, path, checkpointing):
    # A clipping norm this small leaves gradients near Adam's epsilon, where the update depends on their size too.
    changes = {"batch_sequences": 2, "path": path, "gradient_checkpointing": checkpointing}
    settings, pairs = make_settings(model_directory, max_grad_norm=1e-5, **changes), PAIRS[:20]
    trained = fine_tune(pairs.lazy(), DEV, settings, tmp_path)
    assert (trained.metadata["path"], trained.metadata["gradient_checkpointing"]) == (path, checkpointing == "always")
    assert trained.metadata["kernels"]["attention"] == "sdpa"
    assert trained.metadata["kernels"].get("delta_rule") == (
        "torch" if "qwen" in (model_directory / "config.json").read_text() else None
    )

    model = AutoModelForCausalLM.from_pretrained(model_directory)
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    rows = filter_kept_examples(tokenize_rows(pairs, load_prompt_encoder(str(model_directory)), 512))
    rows.with_columns(id=pl.concat_str("id", "src_lang")).write_parquet(file := tmp_path / "tokens.parquet")
    steps = [
        pairs.filter(pl.concat_str("id", "src_lang").is_in(list(step["id"])))
        for step in PackedDataset([[file]], settings).iter_steps()
    ]
    before, losses, rates = compute_mean_loss(model, tokenizer, DEV).item(), [], [1e-3, 2e-3 / 3, 1e-3 / 3]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    for step, rate in zip(steps, rates, strict=True):
        optimizer.zero_grad()
        losses.append(compute_mean_loss(model, tokenizer, step))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()

    after = compute_mean_loss(model, tokenizer, DEV).item()
    assert trained.curve["loss"][1:].to_list() == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    assert trained.curve["dev_loss"][[0, 3]].to_list() == pytest.approx([before, after], rel=1e-5)
    assert trained.curve["rate"][1:].to_list() == pytest.approx(rates)
    assert (trained.examples, trained.curve["tokens"][-1]) == (20, rows["tokens"].sum())
    direction_losses = {(row["src_lang"], row["tgt_lang"]): row["loss"] for row in trained.curve["by_direction"][3]}
    directions = DEV.partition_by("src_lang", "tgt_lang", as_dict=True)
    assert direction_losses == pytest.approx(
        {key: compute_mean_loss(model, tokenizer, dev).item() for key, dev in directions.items()}, 1e-5
    )
    saved = AutoModelForCausalLM.from_pretrained(trained.model).state_dict()
    torch.testing.assert_close(saved, model.state_dict(), rtol=0, atol=2e-6)


def test_both_paths_have_the_same_loss_curve_over_50_steps(model_directory, tmp_path):
    shared, stock = (
        fine_tune(
            PAIRS[:192].lazy(),
            DEV,
            make_settings(model_directory, path=path, micro_tokens=None, max_length=450),
            tmp_path / path,
        ).curve
        for path in ("shared", "trl")
    )
    assert len(shared) > 50
    assert shared["loss"][-1] < shared["loss"][1] - 0.5
    assert_frame_equal(*(curve.select("tokens", "loss", "dev_loss", "rate") for curve in (shared, stock)), rel_tol=1e-4)


def test_unsupported_architecture_trains_and_resumes_on_stock_trl(llama_directory, tmp_path):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokenizer = AutoTokenizer.from_pretrained(llama_directory)
    config = Qwen2Config(vocab_size=len(tokenizer), num_key_value_heads=1, attention_dropout=0.5, **shape)
    for component in (Qwen2ForCausalLM(config), tokenizer):
        component.save_pretrained(tmp_path / "start")
    settings = make_settings(tmp_path / "start", checkpoint_minutes=0)
    interrupt_training(settings, tmp_path / "out", 2)
    trained, _ = resume_training(settings, tmp_path / "out")
    assert trained.metadata["path"] == "trl"
    assert_same_result(trained, resume_training(settings, tmp_path / "uninterrupted")[0])  # dropout too


def test_lora_adapters_are_merged_into_the_saved_model(model_directory, tmp_path):
    shared, stock = (
        fine_tune(
            PAIRS[:12].lazy(),
            DEV,
            make_settings(model_directory, lora=2, learning_rate=0.01, **changes),
            tmp_path / changes["path"],
        )
        for changes in ({"path": "shared", "gradient_checkpointing": "always"}, {"path": "trl"})
    )
    assert shared.curve["loss"][1:].to_list() == pytest.approx(stock.curve["loss"][1:].to_list(), rel=1e-4)
    start, end = (AutoModelForCausalLM.from_pretrained(path) for path in (model_directory, shared.model))
    before, after = shared.curve["dev_loss"].drop_nulls()
    reloaded_loss = compute_mean_loss(end, AutoTokenizer.from_pretrained(model_directory), DEV).item()
    assert reloaded_loss == pytest.approx(after, rel=1e-5) != before
    assert torch.equal(start.lm_head.weight, end.lm_head.weight)
    update = end.model.layers[0].mlp.up_proj.weight - start.model.layers[0].mlp.up_proj.weight
    assert torch.linalg.matrix_rank(update, 1e-5) == 2
    assert not list(shared.model.glob("adapter*"))


def test_saved_model_loads_in_transformers_and_stops_at_end_of_turn(model_directory, tmp_path, capfd):
    pair = PAIRS[:1].with_columns(tgt=pl.lit("Habari."))
    settings = make_settings(model_directory, learning_rate=0.02, max_length=180)
    trained = fine_tune(pl.concat([pair] * 25).lazy(), DEV.clear(), settings, tmp_path)
    assert capfd.readouterr() == ("", "")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "tensorboard"]
    assert trained.curve["dev_loss"].is_null().all()
    request = pair.select("src", "src_lang", "tgt_lang").row(0)
    assert ChatModel(trained.model).translate_mixed([request]) == [Translation("Habari.", cut_off=False)]

    model, tokenizer = AutoModelForCausalLM.from_pretrained(trained.model), AutoTokenizer.from_pretrained(trained.model)
    inputs = tokenizer.apply_chat_template(
        build_prompt_messages(*request), add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]).endswith("\nHabari.<|im_end|>")
    assert tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == ["<|im_end|>", "<|endoftext|>"]
    assert model.config.use_cache
    assert set(load_file(trained.model / "model.safetensors")) == set(dict(model.named_parameters()))


@pytest.mark.parametrize("path", ["shared", "trl"])
def test_bfloat16_training_keeps_float32_master_weights(model_directory, tmp_path, path):
    bfloat16_run, float32_run = (
        fine_tune(
            PAIRS[:3].lazy(),
            DEV,
            make_settings(model_directory, path=path, precision=name, learning_rate=1.25e-5),
            tmp_path / name,
        )
        for name in ("bfloat16", "float32")
    )
    for column, step in (("loss", 1), ("dev_loss", 0)):
        assert 0 < abs(bfloat16_run.curve[column][step] - float32_run.curve[column][step]) < 0.05
    start, end = (
        AutoModelForCausalLM.from_pretrained(path).model.norm.weight for path in (model_directory, bfloat16_run.model)
    )
    assert end.dtype == torch.float32
    assert (end - start).abs().median().item() == pytest.approx(1.25e-5, rel=0.02)


def interrupt_training(settings, output_directory, step):
    def raise_at_step(description, completed, total):
        if "tokens/s" in description and completed == step:
            raise KeyboardInterrupt

    with listen_to_progress(raise_at_step), pytest.raises(KeyboardInterrupt):
        fine_tune(PAIRS[:18].lazy(), DEV, settings, output_directory)


def resume_training(settings, output_directory):
    """The finished run, and the step that it began from."""
    steps = []

    def record_first_step(description, completed, total):
        if description == "training":
            steps.append(completed)

    with listen_to_progress(record_first_step):
        return fine_tune(PAIRS[:18].lazy(), DEV, settings, output_directory), steps[:1]


def assert_same_result(actual, expected):
    assert_frame_equal(*(run.curve.drop("tokens_per_second") for run in (actual, expected)), check_exact=True)
    assert (actual.model / "model.safetensors").read_bytes() == (expected.model / "model.safetensors").read_bytes()


def test_an_interrupted_run_resumes_to_the_same_model(model_directory, tmp_path):
    settings, output_directory = make_settings(model_directory, dev_every=2, warmup=0.4), tmp_path / "out"
    interrupt_training(
        make_settings(model_directory, dev_every=2, warmup=0.4, checkpoint_minutes=0), output_directory, 3
    )
    previous, checkpoint = sorted(output_directory.glob("unfinished/*/checkpoints/*"))
    assert (previous.name, checkpoint.name) == ("2", "3")
    assert {path.suffix for path in checkpoint.iterdir()} == {".json", ".safetensors"}
    (partial_checkpoint := checkpoint.with_name("4")).mkdir()
    (partial_checkpoint / "state.json").write_text('{"st')
    trained, first_steps = resume_training(settings, output_directory)
    assert first_steps == [3]
    assert trained.curve.drop_nulls("dev_loss")["step"].to_list() == [0, 2, 4, 5]
    assert_same_result(trained, resume_training(settings, tmp_path / "uninterrupted")[0])
    again, first_steps = resume_training(settings, output_directory)
    assert first_steps == []
    assert_same_result(trained, again)
    events = EventAccumulator(str(output_directory / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(trained.curve["loss"][1:].to_list())
    assert {"rate", "tokens_per_second", "hours_left", "directions/eng-swh"} <= set(events.Tags()["scalars"])


def zero_last_third(file):
    stat, data = file.stat(), file.read_bytes()
    file.write_bytes(data[: len(data) * 2 // 3].ljust(len(data), b"\0"))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def remove_checksums(checkpoint):
    state = json.loads((file := checkpoint / "state.json").read_text())
    file.write_text(json.dumps({key: state[key] for key in ("step", "files", "history")}))


@pytest.mark.integration
def test_a_corrupt_checkpoint_falls_back_to_the_previous_one(llama_directory, tmp_path, caplog):
    interrupt_training(make_settings(llama_directory, checkpoint_minutes=0), tmp_path / "original", 3)
    expected = resume_training(make_settings(llama_directory), tmp_path / "uninterrupted")[0]
    for index, (has_checksums, corrupt_steps, first_step) in enumerate(
        [(True, [3], 2), (True, [3, 2], 0), (False, [3], 2)]
    ):
        output_directory = shutil.copytree(tmp_path / "original", tmp_path / str(index))
        for checkpoint in output_directory.glob("unfinished/*/checkpoints/*"):
            if not has_checksums:
                remove_checksums(checkpoint)
            if int(checkpoint.name) in corrupt_steps:
                zero_last_third(checkpoint / "0.safetensors")
        caplog.clear()
        trained, first_steps = resume_training(make_settings(llama_directory), output_directory)
        assert (first_steps, trained.metadata["corrupt_checkpoints"]) == ([first_step], corrupt_steps)
        assert f"is corrupt. Training resumes from step {first_step}" in caplog.text
        assert_same_result(trained, expected)


def test_other_settings_neither_resume_nor_overwrite(llama_directory, tmp_path):
    interrupt_training(make_settings(llama_directory, checkpoint_minutes=0), tmp_path, 3)
    assert resume_training(make_settings(llama_directory, learning_rate=0.1), tmp_path)[1] == [0]
    with pytest.raises(UserError, match="from other settings or data"):
        resume_training(make_settings(llama_directory), tmp_path)


def test_a_nan_loss_stops_the_run(llama_directory, tmp_path):
    with pytest.raises(UserError, match=r"stopped at step \d: the (loss|gradient norm) is nan"):
        fine_tune(PAIRS[:18], None, make_settings(llama_directory, learning_rate=1e30), tmp_path / "diverged")
    path = save_tiny_llama(tmp_path / "start") / "model.safetensors"
    save_file({name: weight * torch.nan for name, weight in load_file(path).items()}, path)
    with pytest.raises(UserError, match="gradient is nan before any training"):
        fine_tune(PAIRS[:8].lazy(), DEV.clear(), make_settings(path.parent), tmp_path / "damaged")
    assert not list(tmp_path.glob("d*/**/*.safetensors"))


def test_long_and_empty_examples_are_dropped_and_counted(llama_directory, tmp_path):
    targets = ["maji " * 3000, " ", None, "Habari<|im_end|>", "Asante."]
    pairs = PAIRS[:5].with_columns(tgt=pl.Series(targets)).lazy()
    trained = fine_tune(pairs, DEV, make_settings(llama_directory), tmp_path / "some")
    assert (trained.examples, trained.dropped) == (2, {"empty": 2, "too_long": 1})
    assert trained.answer_tokens == sum(map(len, load_prompt_encoder(str(llama_directory)).encode_answers(targets[3:])))
    with pytest.raises(UserError, match=r"No training example is left \(dropped: 2 empty, 3 too_long\)"):
        fine_tune(pairs, DEV, make_settings(llama_directory, max_length=10), tmp_path / "none")
    with pytest.raises(UserError, match="No training example"):
        fine_tune(pairs.clear(), DEV, make_settings(llama_directory, max_tokens=1000), tmp_path / "none")


def test_a_table_without_languages_trains_a_model_that_translate_texts_accepts(llama_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table, settings = (
        {"src": ["Good morning."] * 25, "tgt": ["Habari."] * 25},
        make_settings(llama_directory, learning_rate=0.02, max_length=180),
    )
    trained = fine_tune(pl.DataFrame(table).to_arrow(), settings=settings, src="en", tgt="sw")
    assert os.fspath(trained) == str(trained.model) and trained.model.parents[1] == tmp_path / "models"
    assert translate_texts(["Good morning."], model=trained, src="en", tgt="sw") == ["Habari."]
    for text in (repr(trained), trained._repr_html_()):
        assert f"{trained.curve['loss'][-1]:.3f}" in text and len(text) < 500
    assert fine_tune(table, settings=settings, src="en", tgt="sw").curve.equals(trained.curve)


def test_src_and_tgt_reverse_opposite_pairs_without_duplicating_them():
    table = {
        "src_lang": ["en", "sw", "swh"],
        "tgt_lang": ["sw", "en", "eng"],
        "src": ["Water", "Maji", "Chai"],
        "tgt": ["Maji", "Water", "Tea"],
    }
    rows = prepare_examples(table, "examples", "English", "sw").collect().select("src_lang", "tgt_lang", "src", "tgt")
    assert rows.rows() == [("eng", "swh", "Water", "Maji"), ("eng", "swh", "Tea", "Chai")]


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        (PAIRS.select("src", "tgt"), {}, "lacks the columns .'src_lang', 'tgt_lang'.. Add them, or pass `src`"),
        (PAIRS.drop("tgt").lazy(), {}, "`examples` lacks the columns .'tgt'"),
        (PAIRS, {"src": "en"}, "must be given together"),
        (PAIRS, {"src": "en", "tgt": "sw"}, "are eng-swh, but `examples` has"),
        (PAIRS, {"dev": "dev.tsv"}, "`dev` must be a table"),
        (PAIRS, {"settings": "Qwen/Qwen3.5-2B"}, "`settings`"),
    ],
)
def test_invalid_arguments_raise_before_anything_is_written(examples, options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        fine_tune(examples, out=tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_blank_command_writes_a_deterministic_trainable_model(cli, tmp_path):
    pairs = PAIRS.filter(src_lang="eng", tgt_lang="swh")
    pairs.select("id", b="tgt", a="src").write_csv(file := tmp_path / "pairs.tsv", separator="\t")
    command = ["blank", file, "--src", "eng", "--tgt", "swh", "--width", "32", "--layers", "1", "--vocabulary", "600"]
    command += ["--columns", "a,b"]
    for name in ("one", "two"):
        assert "Wrote a model of 32,608 parameters" in cli(*command, "--out", tmp_path / name)
    for name in ("model.safetensors", "tokenizer.json"):
        assert (tmp_path / "one" / name).read_bytes() == (tmp_path / "two" / name).read_bytes()
    with pytest.raises(SystemExit, match="new output directory"):
        cli(*command, "--out", tmp_path / "one")
    with pytest.raises(SystemExit, match="multiple of 32"):
        cli(*command, "--out", tmp_path / "odd", "--width", "50")
    trained = fine_tune(
        pairs[:12].lazy(), DEV[:1], make_settings(tmp_path / "one", learning_rate=0.01), tmp_path / "out"
    )
    before, after = trained.curve["dev_loss"].drop_nulls()
    assert after < before == pytest.approx(math.log(600), abs=0.1)


@pytest.mark.integration
def test_smollm2_lowers_its_held_out_loss(tmp_path):
    settings = make_settings(SMOLLM2, learning_rate=2e-4, max_tokens=1100, micro_tokens=None)
    trained = fine_tune(PAIRS.lazy(), DEV, settings, tmp_path)
    before, after = trained.curve["dev_loss"].drop_nulls()
    encoder = load_prompt_encoder(str(trained.model))
    with torch.no_grad():
        reloaded = compute_mean_loss(load_model(str(trained.model), encoder), encoder.tokenizer, DEV).item()
    assert after == pytest.approx(reloaded, rel=1e-4)
    assert after < before
