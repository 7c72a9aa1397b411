"""Pair ids, artifacts, stages, code hashes and plug-in signatures."""

import ast
import json
from dataclasses import dataclass

import polars as pl
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from afrislm.assets import IMPORTED_SOURCES, PACKAGE
from afrislm.corpus.pairs import compute_pair_ids, in_hash_partition, swap_direction
from afrislm.errors import UserError
from afrislm.hashing import _INFRASTRUCTURE_MODULES, _SHALLOW_NAMES, check_code_unchanged, hash_path, list_code_files
from afrislm.plugins import Plugin, load_plugin
from afrislm.protocols import Translator
from afrislm.store.artifact import Artifact
from afrislm.store.caches import ScoreCache
from afrislm.store.reuse import AUDITED_STAGES
from afrislm.store.stage import Stage, build_stage, finalize_stage, run_stage_task
from afrislm.store.views import query_artifacts

COLUMNS = ["src_lang", "tgt_lang", "src", "tgt"]


def compute_reference_id(src_lang, tgt_lang, src, tgt):
    if tgt_lang == "eng" or (src_lang != "eng" and tgt_lang < src_lang):
        src_lang, tgt_lang, src, tgt = tgt_lang, src_lang, tgt, src
    joined = f"{src_lang}\t{tgt_lang}\t{len(src.encode())}\t{src}\t{tgt}"
    return xxhash.xxh3_128_hexdigest(src.encode())[:4] + xxhash.xxh3_128_hexdigest(joined.encode())[4:]


@given(st.permutations(["amh", "eng", "yor"]), st.text(), st.text())
def test_ids_follow_their_definition_in_either_direction(langs, src, tgt):
    rows = pl.DataFrame([(*langs[:2], src, tgt)], COLUMNS, orient="row")
    assert (
        compute_pair_ids(rows)[0]
        == compute_pair_ids(swap_direction(rows))[0]
        == compute_reference_id(*langs[:2], src, tgt)
    )


def test_text_cannot_move_between_the_sides_of_an_id():
    rows = pl.DataFrame([("eng", "hau", "a\tb", "c"), ("eng", "hau", "a", "b\tc")], COLUMNS, orient="row")
    assert compute_pair_ids(rows).str.tail(28).n_unique() == 2


@given(st.integers(1, 300), st.sampled_from(["0" * 32, "f" * 32, "8000" + "0" * 28, "7fff" + "f" * 28]))
def test_each_id_is_in_exactly_one_range(partition_count, pair_id):
    memberships = (in_hash_partition("id", index, partition_count) for index in range(partition_count))
    assert pl.DataFrame({"id": [pair_id]}).select(pl.sum_horizontal(memberships)).item() == 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Numbers(Stage):
    kind = "numbers"
    input_row_count: int = 3

    def count_partitions(self):
        return 3

    def count_input_rows(self):
        return self.input_row_count

    def process_partition(self, partition_index, output):
        rows = pl.DataFrame({"src_lang": ["eng"], "tgt_lang": "hau", "number": partition_index})
        output.write_table("rows", rows)
        output.count_outcomes(rows, pl.lit(None, pl.String))


def test_finalize_raises_on_missing_partitions_and_lost_rows(tmp_path):
    run_stage_task(stage := Numbers(store=tmp_path, name="n"), task_index=0, task_count=2)
    with pytest.raises(UserError, match="1 of 3 partitions"):
        finalize_stage(stage)
    with pytest.raises(RuntimeError, match="has 4 input rows, but its counts total 3"):
        build_stage(Numbers(store=tmp_path, name="n", input_row_count=4))


@pytest.mark.parametrize("corrupted_file", ["rows/00001-00000.parquet", "manifest.json"])
@pytest.mark.parametrize("corrupt", [lambda file: file.unlink(), lambda file: file.write_bytes(file.read_bytes()[:20])])
def test_a_corrupt_artifact_is_rebuilt(tmp_path, corrupted_file, corrupt):
    corrupt(build_stage(Numbers(store=tmp_path, name="n")).path / corrupted_file)
    stage = Numbers(store=tmp_path, name="n")
    assert not stage.artifact.is_built
    assert build_stage(stage).read_table("rows")["number"].to_list() == [0, 1, 2]


def test_a_newer_store_format_raises(tmp_path):
    manifest = build_stage(Numbers(store=tmp_path, name="n")).path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="newer afrislm"):
        Artifact(manifest.parent).read_table("rows")


def test_a_store_path_may_contain_glob_and_sql_characters(tmp_path):
    artifact = build_stage(Numbers(store=tmp_path / "it's [2] a=b *", name="n"))
    assert query_artifacts([artifact], "FROM numbers_rows").equals(artifact.read_table("rows"))


def test_a_corrupt_score_file_counts_as_missing(tmp_path):
    rows = pl.DataFrame({"id": ["a" * 32, "b" * 32], "src_lang": "eng", "tgt_lang": "hau"})
    cache = ScoreCache(tmp_path, ("x",))
    for row in rows.with_columns(x=pl.Series([1, 2], dtype=pl.Float32)).iter_slices(1):
        cache.add(row)
    file = next(tmp_path.glob("eng-hau/aaaa*"))
    file.write_bytes(file.read_bytes()[:-9])
    assert cache.lookup(rows)["x"].to_list() == [None, 2]
    file = next(tmp_path.glob("eng-hau/bbbb*"))
    file.write_bytes(file.read_bytes().replace(b"\0\0\0\x40", b"\0\0\0\x41"))  # 2.0 becomes 8.0
    assert cache.lookup(rows)["x"].to_list() == [None, None]


def test_code_files_are_only_the_imported_modules():
    def list_module_names(module):
        return {file.relative_to(PACKAGE).as_posix() for file in list_code_files(PACKAGE / module)}

    assert "curate/filters.py" in list_module_names("curate/clean_stages.py")
    assert not {"curate/near.py", "store/stage.py"} & list_module_names("curate/clean_stages.py")
    assert not {
        name for name in list_module_names("quality/light.py") if name in ("curate/filters.py", "curate/screen.py")
    }


def test_code_that_changed_after_import_raises(monkeypatch):
    file = PACKAGE / "curate/filters.py"
    monkeypatch.setitem(IMPORTED_SOURCES, file, file.read_bytes() + b"\n# only a comment\n")
    check_code_unchanged([file])
    monkeypatch.setitem(IMPORTED_SOURCES, file, file.read_bytes() + b"\nLIMIT = 1\n")
    with pytest.raises(UserError, match="Restart the kernel"):
        check_code_unchanged([file])


def test_a_plugin_signature_covers_its_code_imports_and_file_arguments(tmp_path):
    code = "import neighbour\nclass Translator:\n  def __init__(self, words): pass\n  def translate(self): return 1"

    def load_translator(directory, code=code, neighbour="N = 1", words="a"):
        (directory := tmp_path / directory).mkdir(exist_ok=True)
        for name, text in {"translator.py": code, "neighbour.py": neighbour, "words.txt": words}.items():
            (directory / name).write_text(text)
        return load_plugin(
            {"use": f"{directory}/translator.py:Translator", "words": [f"{directory}/words.txt", "."]},
            "translator",
            {},
            Translator,
        )

    first = load_translator("a").signature()
    assert load_translator("b", code=f"# comment\n{code}").signature() == first
    assert load_translator("a", words="b").signature() != first != load_translator("c", neighbour="N = 2").signature()
    edited = load_translator("a", code=f"{code}0")
    assert edited.signature() != first and edited.instance.translate() == 10
    dependent_code = code.replace("return 1", "return neighbour.N")
    plugins = (load_translator(name, dependent_code, f"N = {index}") for index, name in enumerate("aab"))
    assert [plugin.instance.translate() for plugin in plugins] == [0, 1, 2]


def test_the_cached_hash_of_a_large_file_changes_after_an_edit(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for last_byte in (b"a", b"b"):
        (file := tmp_path / "large").write_bytes(data := bytes(1 << 24) + last_byte)
        assert hash_path(file) == hash_path(file) == xxhash.xxh3_128_hexdigest(data)


def list_definitions(path):
    tree = ast.parse(path.read_bytes())
    aliases = {ast.unparse(node.targets[0]) for node in tree.body if isinstance(node, ast.Assign)}
    return aliases | {node.name for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}


def test_the_modules_and_names_in_the_hashing_tables_exist():
    assert all((PACKAGE / name).is_dir() or (PACKAGE / f"{name}.py").is_file() for name in _INFRASTRUCTURE_MODULES)
    for path, names in _SHALLOW_NAMES.items():
        assert names <= list_definitions(path), path
    assert set().union(*map(list_definitions, PACKAGE.rglob("*.py"))) >= AUDITED_STAGES


def test_a_stage_lists_the_models_that_its_own_plugins_declare(tmp_path):
    class Model:
        def __init__(self, *names):
            self.list_model_names = lambda: names

    @dataclass(frozen=True, eq=False, kw_only=True)
    class Scoring(Stage):
        estimators: tuple[Plugin, ...]
        metrics: dict[str, Plugin]
        upstream: Stage | None = None

    first, second, third = (Plugin("model", Model(name, "lab/tokenizer"), {}) for name in ("lab/a", "lab/b", "lab/c"))
    upstream = Scoring(store=tmp_path, name="upstream", estimators=(third,), metrics={})
    estimators = (first, Plugin("rules", object(), {}))
    stage = Scoring(store=tmp_path, name="scoring", estimators=estimators, metrics={"b": second}, upstream=upstream)
    assert stage.list_model_names() == ["lab/a", "lab/tokenizer", "lab/b"]
