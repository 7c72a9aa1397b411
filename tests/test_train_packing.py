"""Tokenising, shuffling and packing: every example once, in the same steps after any interruption."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import build_tiny_tokenizer, sample_pairs, save_tiny_qwen
from trl import pack_dataset

from afrislm.corpus.ingest import Read
from afrislm.corpus.sources import Source
from afrislm.languages import language
from afrislm.mix.mix_stages import EXAMPLE_SCHEMA
from afrislm.store.stage import Stage, build_stage, get_lineage, run_stage_task
from afrislm.store.views import query_artifacts
from afrislm.train.packing import (
    Example,
    PackedDataset,
    assign_to_rank,
    group_by_prefix,
    pack_sequences,
    split_micro_batches,
    to_examples,
)
from afrislm.train.settings import Training
from afrislm.train.sft import plan_training
from afrislm.train.tokenize import filter_kept_examples, tokenize_rows
from afrislm.translate.prompts import Prompts

PAIRS = sample_pairs("dev")


@pytest.fixture(scope="module")
def encoder():
    return Prompts(build_tiny_tokenizer("qwen3_5_think"))


def make_turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=80))
def test_packing_fills_sequences_as_trl_does(lengths):
    dataset = Dataset.from_dict({"input_ids": [[0] * length for length in lengths]})
    expected = pack_dataset(dataset, 40, "bfd")["seq_lengths"]
    actual = np.bincount(pack_sequences(np.array(lengths), 40), weights=lengths)
    assert sorted(actual) == sorted(map(sum, expected))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(2, 50)), max_size=40), st.integers(1, 5), st.integers(1, 200))
def test_every_example_is_in_one_micro_batch_of_one_rank(shapes, world_size, token_budget):
    examples = [Example(np.full(3 * kind + size, kind), np.array([0, 0]), 3 * kind) for kind, size in shapes]
    all_indices = list(range(len(examples)))
    shards = [assign_to_rank(examples, rank, world_size) for rank in range(world_size)]
    groups = group_by_prefix(examples, token_budget)
    lengths = np.array([size for _, size in shapes])
    batches = split_micro_batches(lengths, token_budget)
    for partition in (shards, groups, batches):
        assert sorted(index for indices in partition for index in indices) == all_indices
    assert all(len({bool(examples[index].prefix) for index in group}) == 1 for group in groups)
    assert all(len(rows) == 1 or len(rows) * lengths[rows].max() <= token_budget for rows in batches)


def test_micro_batch_width_is_rounded_up_to_the_multiple():
    assert [len(rows) for rows in split_micro_batches([20] * 512, 16384)] == [512]
    assert [len(rows) for rows in split_micro_batches([20] * 512, 16384, width_multiple=64)] == [256] * 2
    assert [len(rows) for rows in split_micro_batches([65] * 512, 16384, width_multiple=64)] == [128] * 4


def test_untrainable_examples_are_dropped_with_a_reason(encoder):
    hello, answer = ("user", "Sannu"), ("assistant", "Yauwa")
    cases = {
        "long pair": ("maji " * 3000, None, "too_long"),
        "blank pair": (" ", None, "empty"),
        "null pair": (None, None, "empty"),
        "control token": ("Habari<|im_end|>", None, None),
        "conversation": (None, make_turns(hello, answer, hello, answer, hello), None),
        "long conversation": (None, make_turns(hello, ("assistant", "maji " * 3000)), "too_long"),
        "no answer": (None, make_turns(hello), "empty"),
        "no turns": (None, [], "empty"),
        "null answer": (None, make_turns(hello, ("assistant", None)), "empty"),
        "no question": (None, make_turns(answer), "refused"),
        "late system": (None, make_turns(hello, ("system", "Be brief."), answer), "refused"),
        "other role": (None, make_turns(("narrator", "Once"), hello, answer), "refused"),
    }
    pair = {"src_lang": "eng", "tgt_lang": "swh", "src": "News"}
    rows = [
        {"id": name, "tgt": tgt, "messages": chat, **({} if chat else pair)} for name, (tgt, chat, _) in cases.items()
    ]
    rows = tokenize_rows(pl.DataFrame(rows, EXAMPLE_SCHEMA), encoder, 2048)
    assert dict(rows.select("id", "reason").rows()) == {name: case[2] for name, case in cases.items()}
    chat, pair = to_examples(filter_kept_examples(rows).sort("prefix"))
    assert encoder.tokenizer.decode(chat.ids[chat.get_labels() >= 0]) == "Yauwa<|im_end|>\n" * 2
    assert (
        pair.ids.tolist()
        == encoder.encode_prompts([("News", "eng", "swh")])[0] + encoder.encode_answers(["Habari<|im_end|>"])[0]
    )
    assert filter_kept_examples(rows).sort("prefix")["answer_tokens"].to_list() == [
        chat.count_answer_tokens(),
        pair.count_answer_tokens(),
    ]


@pytest.fixture(scope="module")
def mixes(tmp_path_factory):
    """A large mix in two shards, a small one and an empty one. An example's tokens are all its number."""
    directory, files, first = tmp_path_factory.mktemp("tokens"), [], 0
    for count in (300, 260, 40, 0):
        numbers = range(first, first := first + count)
        ids = pl.Series([[number] * (3 + number % 29) for number in numbers], dtype=pl.List(pl.Int32))
        rows = pl.DataFrame({"id": pl.Series(numbers, dtype=pl.Int64), "input_ids": ids})
        rows = rows.with_columns(spans=[1, 2], prefix=0, tokens=ids.list.len().cast(pl.Int64), answer_tokens=1)
        files.append(directory / f"[{len(files)}].parquet")
        rows.write_parquet(files[-1], row_group_size=32)
    return [files[:2], files[2:3], files[3:]]


def list_ids(steps):
    return [step["id"].to_list() for step in steps]


@settings(max_examples=15)
@given(st.integers(0, 2**32 - 1), st.sampled_from([7, 30, 500]), st.sampled_from([3000, 10**6]), st.integers(0, 12))
def test_dataset_yields_every_example_once_and_resumes_at_any_step(mixes, seed, batch, window, completed_steps):
    settings = Training(batch_sequences=batch, max_length=64, seed=seed)
    steps = list((dataset := PackedDataset(mixes, settings, window)).iter_steps())
    assert len(steps) == len(dataset)
    assert sorted(pl.concat(steps)["id"]) == list(range(600))
    assert all(0.7 * batch * 64 < step["tokens"].sum() <= batch * 64 for step in steps[:-1])
    assert list_ids(dataset.iter_steps(completed_steps % len(steps))) == list_ids(steps[completed_steps % len(steps) :])
    assert [example.ids.tolist() for example in to_examples(steps[0])] == steps[0]["input_ids"].to_list()


def test_a_small_mix_is_spread_over_the_run_and_only_a_window_is_read(mixes, monkeypatch):
    dataset, read = PackedDataset(mixes, Training(batch_sequences=10, max_length=64), window_tokens=1100), []
    quarters = np.array_split(pl.concat(dataset.iter_steps())["id"].to_numpy(), 4)
    assert all(6 <= (quarter >= 560).sum() <= 14 for quarter in quarters)
    window = dataset._read_window
    monkeypatch.setattr(dataset, "_read_window", lambda *arguments: read.append(rows := window(*arguments)) or rows)
    list(dataset.iter_steps(len(dataset) - 1))
    assert sum(map(len, read)) <= 120


def test_seeds_and_epochs_shuffle_differently_and_token_limits_are_nested(mixes):
    def list_ordered_ids(**changes):
        dataset = PackedDataset(mixes, Training(batch_sequences=4, max_length=64, **changes), 3000)
        rows = pl.concat(dataset.iter_steps())
        assert rows["tokens"].sum() == sum(dataset.statistics["tokens"]) <= changes.get("max_tokens", 10**6)
        return rows["id"].to_list()

    two_epochs = list_ordered_ids(epochs=2)
    assert list_ordered_ids(seed=1) != list_ordered_ids()
    assert sorted(two_epochs) == sorted(list_ordered_ids() * 2)
    assert two_epochs[:100] != two_epochs[600:700]
    assert set(list_ordered_ids(max_tokens=1000)) < set(list_ordered_ids(max_tokens=4000)) < set(list_ordered_ids())


@dataclass(frozen=True, eq=False, kw_only=True)
class SampleMix(Stage):
    kind = "mix"

    def count_partitions(self):
        return 2

    def process_partition(self, partition_index, output):
        output.write_table("examples", pl.DataFrame(PAIRS[partition_index::2].to_dicts(), EXAMPLE_SCHEMA))

    def get_licences(self):
        return {"CC BY-NC 4.0"}


@dataclass(frozen=True, eq=False, kw_only=True)
class SourcedMix(Stage):
    kind = "mix"
    read: Read


def test_tokenize_fingerprint_depends_only_on_the_languages_of_its_mix(tmp_path, monkeypatch):
    def compute_fingerprints(*languages):
        stage = plan_training(tmp_path, (mix,), None, Training(model=str(tmp_path / "model")), languages)
        return stage.tokens[0].fingerprint, stage.fingerprint

    def fingerprint_with_renamed_language(code):
        with monkeypatch.context() as patch:
            for module in ("tokenize", "sft"):
                patch.setattr(
                    f"afrislm.train.{module}.language",
                    lambda spelling: language("zul" if spelling == code else spelling),
                )
            return compute_fingerprints("eng", "hau", "yor")

    (tmp_path / "model").mkdir()
    (file := tmp_path / "pairs.tsv").write_text("Hello\tSannu\n")
    source = Source(name="news", role="pool", files=(str(file),), src="eng", tgt="hau")
    mix = SourcedMix(store=tmp_path, name="pool", read=Read(store=tmp_path, name="pool", sources=(source,)))
    tokens, train = compute_fingerprints("eng", "hau", "yor")
    assert (
        compute_fingerprints("eng", "hau")[0]
        == tokens
        == fingerprint_with_renamed_language("yor")[0]
        != fingerprint_with_renamed_language("hau")[0]
    )
    assert fingerprint_with_renamed_language("yor")[1] != train


def test_stages_count_tokens_by_mix_and_write_a_model_card(encoder, tmp_path):
    def plan_stage(directory, **changes):
        settings = Training(model=str(directory), max_length=130, max_tokens=400, precision="float32", **changes)
        return plan_training(tmp_path, mixes, None, settings, ("eng", "hau"))

    mixes = tuple(SampleMix(store=tmp_path, name=name) for name in ("human", "synthetic"))
    stage = plan_stage(save_tiny_qwen(tmp_path / "small", "qwen3_5_think"))
    same_tokenizer, other_tokenizer = (
        save_tiny_qwen(tmp_path / "twin", "qwen3_5_think"),
        save_tiny_qwen(tmp_path / "other"),
    )
    (same_tokenizer / "model.safetensors").write_bytes(b"other weights")
    assert (
        stage.tokens[0].fingerprint
        == plan_stage(same_tokenizer).tokens[0].fingerprint
        != plan_stage(other_tokenizer).tokens[0].fingerprint
    )
    assert (
        stage.fingerprint
        == plan_stage(tmp_path / "small", ranks=4).fingerprint
        != plan_stage(same_tokenizer).fingerprint
    )

    build_stage(mixes[0])
    run_stage_task(stage.tokens[0], task_index=1, task_count=2)
    card = (build_stage(stage).path / "model/README.md").read_text(encoding="utf-8")
    prompts, answers = (
        encoder.encode_prompts(PAIRS.select("src", "src_lang", "tgt_lang").rows()),
        encoder.encode_answers(PAIRS["tgt"]),
    )
    kept_sizes = [
        (len(prompt + answer), len(answer))
        for prompt, answer in zip(prompts, answers, strict=True)
        if len(prompt + answer) <= 130
    ]
    sizes = {"examples": len(kept_sizes), "tokens": sum(size for size, _ in kept_sizes)}
    sizes |= {"answer_tokens": sum(size for _, size in kept_sizes), "dropped": len(PAIRS) - len(kept_sizes)}
    token_counts = query_artifacts([step.artifact for step in get_lineage(stage)], "FROM tokens")
    assert token_counts.to_dicts() == [{"mix": mix.name, **sizes} for mix in mixes]
    assert stage.artifact.get_metadata()[0]["dropped"] == {"too_long": 2 * sizes["dropped"]}
    assert all(text in card for text in ("- CC BY-NC 4.0", "| synthetic |", "max_length: 130"))
    assert str(tmp_path) not in card

    weights = stage.artifact.path / "model/model.safetensors"
    modified_ns, original_bytes = weights.stat().st_mtime_ns, weights.read_bytes()
    stage.artifact.list_files("history")[0].unlink()
    assert len(build_stage(stage).read_table("history")) == 2
    assert weights.stat().st_mtime_ns == modified_ns
    weights.write_bytes(b"truncated")
    build_stage(stage)
    assert weights.read_bytes() == original_bytes
