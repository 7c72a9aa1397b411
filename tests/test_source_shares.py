"""The source key `share`, which splits one file among roles."""

import json
import unicodedata
from itertools import combinations

import pytest
from test_read import encode_tmx, encode_xlsx

from afrislm.assets import SAMPLE
from afrislm.corpus.catalogue import expand_source
from afrislm.corpus.ingest import Read
from afrislm.corpus.sources import Source, check_roles
from afrislm.errors import UserError
from afrislm.runs.plan import plan
from afrislm.runs.record import record_run
from afrislm.runs.why import why
from afrislm.store.stage import build_stage

PAIRS = [(f"The café’s bill is {amount} naira.", f"Kuɗin ya kai naira {amount}.") for amount in range(300)]


def make_source(file=SAMPLE / "human.tsv", **keys):
    return Source(**{"name": "a", "role": "pool", "src": "en", "tgt": "ha", "files": [str(file)]} | keys)


def test_a_share_depends_on_the_seed_and_not_on_the_file_format(tmp_path):
    def read_hausa_texts(name, content, **keys):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        source = make_source(tmp_path / name, **{"share": (0, 0.3)} | keys)
        rows = build_stage(Read(store=tmp_path, name="read", sources=(source,), shard_rows=7)).read_table("rows")
        return sorted(rows["tgt" if source.tgt == "hau" else "src"])

    expected, reformatted = read_hausa_texts("a.xlsx", encode_xlsx(PAIRS)), []
    for english, hausa in reversed(PAIRS):
        reformatted.append((unicodedata.normalize("NFD", english.upper().replace("’", "ʼ").replace(" ", "  ")), hausa))
    assert 60 < len(expected) < 120
    assert (
        expected
        == read_hausa_texts("b.tmx", encode_tmx(reformatted))
        == read_hausa_texts("c.tmx", encode_tmx(PAIRS), src="ha", tgt="en")
    )
    assert expected != read_hausa_texts("d.tmx", encode_tmx(PAIRS), seed=1)
    assert sorted(expected + read_hausa_texts("e.tmx", encode_tmx(PAIRS), share=(0.3, 1))) == sorted(
        hausa for _, hausa in PAIRS
    )
    with pytest.raises(UserError, match="no rows to read in the share"):
        read_hausa_texts("f.tmx", encode_tmx(PAIRS), share=(0, 1e-9))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"share": (0.4, 0.6)}, "a disjoint `share`"),
        ({"share": None}, "a disjoint `share`"),
        ({"seed": 1}, "one `seed`"),
        ({"src": "yo"}, "same first language"),
        ({"share": (0.5, 0.5)}, "start < end"),
        ({"share": (50, 100)}, "0 <= start < end <= 1"),
    ],
)
def test_training_and_held_out_shares_of_one_file_must_be_disjoint(keys, message):
    pool, test = make_source(share=(0, 0.5)), make_source(name="test", role="benchmark", share=(0.8, 1))
    dev = {"name": "dev", "role": "dev", "share": (0.5, 0.8)}
    check_roles([pool, make_source(**dev), test])
    with pytest.raises(ValueError, match=message):
        check_roles([pool, make_source(**dev | keys), test])


def test_a_catalogue_entry_accepts_a_share():
    (values,) = expand_source({"use": "smoldoc", "role": "human", "languages": "hau", "share": [0, 0.9], "seed": 3})
    assert (Source(**values).share, Source(**values).seed) == ((0, 0.9), 3)


def test_one_real_corpus_is_split_among_all_roles(data, tmp_path):
    file = tmp_path / "salt.jsonl"
    shards = sorted((data / "salt").glob("*.jsonl"))
    file.write_bytes(b"".join(shard.read_bytes().rstrip() + b"\n" for shard in shards))
    shares = {"pool": [0, 0.5], "human": [0.5, 0.7], "dev": [0.7, 0.8], "benchmark": [0.8, 1]}
    sources = [
        {"name": role, "role": role, "src": "eng", "tgt": "ach", "files": str(file), "share": share}
        for role, share in shares.items()
    ]
    run_plan = plan("sample", [f"sources={json.dumps(sources)}"], tmp_path)
    assert build_stage(run_plan.get_stage("mix")).read_table("examples").height > 300
    rows = record_run(run_plan).sql("SELECT role, row, src FROM read_rows")
    assert sorted(rows["row"]) == list(range(1, 1001))
    assert not any(set(left["src"]) & set(right["src"]) for left, right in combinations(rows.partition_by("role"), 2))
    _, row, text = rows.filter(role="pool").row(-1)
    assert f"salt.jsonl, line {row}" in str(why(text, store=tmp_path)[0])
