import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afrislm.assets import SAMPLE
from afrislm.corpus import records
from afrislm.corpus.catalogue import expand_source
from afrislm.corpus.conversations import read_conversations
from afrislm.corpus.ingest import Read
from afrislm.corpus.sources import Source
from afrislm.corpus.streams import ReadRequest
from afrislm.curate.chat_stage import Chats, plan_chats
from afrislm.curate.decontaminate import Decontamination
from afrislm.errors import UserError
from afrislm.prompts import build_prompt_messages
from afrislm.store.stage import build_stage

TEST_SENTENCE = "The men are digging a well behind the school."


def make_conversation(*texts, roles=("user", "assistant")):
    return [{"role": roles[index % len(roles)], "content": text} for index, text in enumerate(texts)]


def write_source(path, text, **options):
    text = (
        text
        if isinstance(text, str)
        else "".join(json.dumps({"messages": conversation}) + "\n" for conversation in text)
    )
    path.write_bytes(text.encode())
    return Source(name=path.stem, role="pool", chat=True, files=[str(path)], **options)


def curate_chats(store, *sources, held_out=None, test_sets=()):
    artifact = build_stage(plan_chats(store, "mix", sources, held_out, test_sets, Decontamination()))
    return artifact.read_table("kept"), artifact.read_table("rejected").sort("source", "row")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", json.dumps({"messages": make_conversation("NA", "007")})),
        (
            "a.jsonl",
            "\ufeff\r\n"
            + json.dumps({"Messages": make_conversation("NA", "007", roles=("User", "ASSISTANT"))})
            + "\r\n\r\n",
        ),
        (
            "a.json",
            json.dumps(
                [{"conversations": [{"from": "human", "value": "NA"}, {"from": "gpt", "value": "007"}]}], indent=2
            ),
        ),
        ("a.jsonl", json.dumps({"messages": make_conversation([{"type": "text", "text": "NA"}], "007")})),
        ("a.jsonl", json.dumps({"messages": make_conversation("NA", "007", "And then?")})),
        ("a.jsonl", json.dumps({"instruction": "NA", "input": "", "output": "007"})),
        ("a.jsonl", json.dumps({"prompt": "NA", "completion": "007", "system": None})),
        ("a.csv", "Question;Answer\r\nNA;007\r\n"),
        ("a.tsv", "My questions\n\nid\tuser\tassistant\n1\tNA\t007\n"),
    ],
)
def test_supported_formats_give_the_same_conversation(tmp_path, name, text):
    (frame,) = read_conversations(write_source(tmp_path / name, text), [])
    assert frame["messages"].to_list() == [make_conversation("NA", "007")] and frame["reason"][0] is None


def test_all_prompt_columns_are_concatenated(tmp_path):
    (frame,) = read_conversations(write_source(tmp_path / "a.csv", "instruction,input,context,output\nA,B,C,D\n"), [])
    assert frame["messages"].to_list() == [make_conversation("A\n\nB\n\nC", "D")]
    rows = [{"instruction": "A", "output": "D"}] * 1000 + [{"instruction": "A", "input": "B", "output": "D"}]
    with pytest.raises(UserError, match="line 1001: has `input`"):
        list(read_conversations(write_source(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows))), []))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('{"q": "a", "r": "b"}', {}, "Set the columns"),
        ('{"q": "a"}', {"turns": {"user": "{q}", "assistant": "{r}"}}, "other columns than declared"),
        ('{"messages": []}\n{"messages": "Hi"}', {}, "line 2: 'Hi' is not a list of turns"),
        ('{"messages": []}\n{"messages": [', {}, "line 2: is not valid JSON"),
        ('{"messages": [{"role": "user", "content": [{"image": "a.png"}]}]}', {}, "is not text"),
        ('{"messages": [{"role": "user", "content": "\\ud800"}]}', {}, "surrogate"),
        (
            '{"q": "a", "r": 2}',
            {"turns": {"user": "{q}", "assistant": "{r}", "labels": ["no", "yes"]}},
            "none of no, yes",
        ),
        ("\n", {}, "is empty"),
    ],
)
def test_invalid_file_raises_user_error(tmp_path, text, options, message):
    with pytest.raises(UserError, match=message):
        list(read_conversations(write_source(tmp_path / "a.jsonl", text, **options), []))


@given(
    values=st.lists(st.lists(st.text('a"\\,]\nọ ', max_size=9), max_size=2), min_size=1, max_size=6),
    block_bytes=st.integers(1, 40),
    indent=st.sampled_from([None, 1]),
)
def test_json_array_parsing_is_independent_of_block_size(tmp_path_factory, values, block_bytes, indent):
    text = json.dumps([{"a": value} for value in values], indent=indent, ensure_ascii=False)
    path = tmp_path_factory.getbasetemp() / "array.json"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "BLOCK_BYTES", block_bytes)
        path.write_text(" " * ((1 << 16) - 9) + text, encoding="utf-8")
        assert [
            record["a"] for batch in records._read_json_array(ReadRequest(str(path))) for _, record in batch
        ] == values
        for invalid_json in (text[:-1], text + "\n[]", text[:-1] + ","):
            path.write_text(" " * ((1 << 16) - 9) + invalid_json, encoding="utf-8")
            with pytest.raises(UserError, match="not valid JSON"):
                list(records._read_json_array(ReadRequest(str(path))))


def test_each_rejection_reason_is_assigned(tmp_path):
    long_text = "Here is my essay about the village. It has many parts, and I would like to hear about each. " * 20
    question = "Kí ni ọ̀rọ̀ yìí?"
    cases = [
        (make_conversation(unicodedata.normalize("NFD", question), "A"), None),
        (make_conversation(question, "A"), "duplicate"),
        (make_conversation(question, "a"), None),
        (make_conversation("???", "42"), None),
        (make_conversation("Q", "A", " \n", "A"), "empty"),
        (make_conversation("Q", None), "empty"),
        ([], "empty"),
        (make_conversation("Q"), "no_answer"),
        (make_conversation("A", "Q", roles=("assistant", "user")), "no_answer"),
        (make_conversation("Q", "{}", "A", roles=("user", "tool", "assistant")), "role"),
        (make_conversation("Q", "S", "A", roles=("user", "system", "assistant")), "role"),
        (make_conversation("Q", "A", "Q", TEST_SENTENCE), "test_set"),
        (
            make_conversation(f"Answer as if {TEST_SENTENCE.lower()}", "Q", "A", roles=("system", "user", "assistant")),
            "test_set",
        ),
        (
            make_conversation(
                f"{long_text} I wrote that the men are digging a well behind the school, you see. {long_text}", "A"
            ),
            "test_set",
        ),
        (make_conversation("Q", f'<img alt="{TEST_SENTENCE}">'), "test_set"),
        (make_conversation("Q", "Maza suna <b>haƙa</b> rijiya a bayan&nbsp;makaranta."), "test_set"),
        (make_conversation(long_text, "The men are behind the school."), None),
    ]
    (benchmark_path := tmp_path / "gap.tsv").write_text(
        f"eng\thau\n{TEST_SENTENCE}\tMaza suna haƙa rijiya a bayan makaranta.\nOnly one side.\t\n"
    )
    benchmark = Source(name="test", role="benchmark", src="eng", tgt="hau", files=[str(benchmark_path)])
    held_out = Read(store=tmp_path, name="held-out", sources=(benchmark,))
    kept, rejected = curate_chats(
        tmp_path, write_source(tmp_path / "a.jsonl", [conversation for conversation, _ in cases]), held_out=held_out
    )
    assert rejected.select("line", "reason").rows() == [(n, reason) for n, (_, reason) in enumerate(cases, 1) if reason]
    assert kept.filter(row=1)["messages"].to_list() == [make_conversation(question, "A")]
    assert rejected.filter(reason="test_set")["test_sentence"][0] == TEST_SENTENCE


def test_result_is_independent_of_shard_and_partition_size(tmp_path):
    texts = {"b": [str(n * n % 37) for n in range(60)], "a": [str(n % 50) for n in range(70)]}
    sources = tuple(
        write_source(tmp_path / f"{name}.jsonl", [make_conversation(text, "A") for text in source_texts])
        for name, source_texts in texts.items()
    )
    first_occurrences = {}
    for name, source_texts in texts.items():
        for row, text in enumerate(source_texts, 1):
            first_occurrences.setdefault(text, (name, row))
    for shard_rows, unit_bytes in ((1000, 1 << 20), (7, 700)):
        read = Read(store=tmp_path, name="mix", sources=sources, shard_rows=shard_rows)
        test_data = {"held_out": None, "test_sets": (), "decontamination": Decontamination()}
        artifact = build_stage(Chats(store=tmp_path, name="mix", read=read, unit_bytes=unit_bytes, **test_data))
        assert artifact.read_table("kept")["id"].is_sorted()
        assert set(artifact.read_table("kept").select("source", "row").rows()) == set(first_occurrences.values())
        for name, row, *original in artifact.read_table("rejected").select("source", "row", "^duplicate_of.*$").rows():
            assert tuple(original) == first_occurrences[texts[name][row - 1]]
        assert set(artifact.get_counts().select("src_lang", "tgt_lang").rows()) == {("a", None), ("b", None)}
    assert len(artifact.list_files("kept")) > 10


def test_cap_takes_a_seeded_sample_and_limit_takes_the_first_rows(tmp_path):
    def list_kept_rows(**options):
        capped_source = write_source(
            tmp_path / "code.jsonl", [make_conversation(str(n), "A") for n in range(200)], **options
        )
        kept, rejected = curate_chats(
            tmp_path, write_source(tmp_path / "other.jsonl", [make_conversation("Q", "A")] * 3), capped_source
        )
        assert set(rejected.filter(source="code")["reason"]) <= {"cap"}
        return sorted(kept.filter(source="code")["row"])

    assert (
        len(list_kept_rows(cap=30)) == 30
        and max(list_kept_rows(cap=30)) > 150
        and list_kept_rows(cap=30) != list_kept_rows(cap=30, seed=1)
    )
    assert len(list_kept_rows(cap=500)) == 200 and list_kept_rows(limit=3) == [1, 2, 3]


def test_afriqa_translations_use_the_training_prompt(tmp_path):
    record = {"question": "Fan?", "answers": "['Fii']", "translated_question": "Où ?", "translated_answer": "['Ici']"}
    (tmp_path / "queries.afriqa.wol.fr.dev.json").write_text(json.dumps(record))
    (values,) = expand_source(
        {"use": "afriqa", "role": "pool", "copy": str(tmp_path), "split": "dev", "languages": "wol"}
    )
    kept = curate_chats(tmp_path / "store", Source(**values), test_sets=[str(SAMPLE / "test.tsv")])[0][
        "messages"
    ].to_list()
    assert len(kept) == 6 and all(turns[0]["role"] == "system" for turns in kept)
    assert [*build_prompt_messages("Où ?", "fra", "wol"), *make_conversation("Fan?", roles=["assistant"])] in kept
    assert "English" not in str(kept)


def test_file_used_as_both_conversations_and_test_set_raises(tmp_path):
    chat_source = write_source(tmp_path / "a.csv", "question,answer\nQ,A\n")
    benchmark = Source(name="test", role="dev", src="eng", tgt="hau", files=chat_source.files)
    with pytest.raises(UserError, match="read the same data"):
        curate_chats(tmp_path, chat_source, held_out=Read(store=tmp_path, name="held-out", sources=(benchmark,)))


@pytest.mark.integration
def test_recipe_decontaminates_conversations_against_a_catalogue_benchmark(tmp_path, cli):
    for split, text in (("dev", "Nobody asks about this sentence in any conversation."), ("devtest", TEST_SENTENCE)):
        (tmp_path / "flores" / split).mkdir(parents=True)
        (tmp_path / "flores" / split / f"ace_Latn.{split}").write_text(f"{text}\n")
    (recipe := tmp_path / "recipe.yaml").write_text(
        "sources: [{use: flores-200, role: benchmark, copy: flores, evaluate: false}]\n"
        "mixes: {chat: {sources: [{name: sample, chat: true, files: '{sample}/chats.jsonl'}]}}\n"
    )
    cli("run", recipe, "--store", tmp_path / "store")
    query = "SELECT string_agg(reason, ' ' ORDER BY row), (SELECT count(*) FROM mix) FROM chats_rejected"
    assert cli("sql", query, "--store", tmp_path / "store").split()[-4:] == ["empty", "duplicate", "test_set", "37"]
