"""Commands replace only their own output, sync it before publishing it, and clean up on SIGTERM."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from recipes import make_plugin_spec

from afrislm.assets import SAMPLE
from afrislm.corpus.outputs import OutputFile, read_provenance
from afrislm.curate.api import curate
from afrislm.errors import UserError
from afrislm.quality.api import score_files
from afrislm.store.files import publish_path, write_atomically, write_text

POOL, HUMAN = SAMPLE / "pool.eng-hau.tsv", SAMPLE / "human.tsv"
LANGUAGES = ("--src", "en", "--tgt", "ha")


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_score_replaces_only_its_own_output(cli, tmp_path):
    (output := tmp_path / "my_test.tsv").write_text("Water\tRuwa\n")
    command = ("score", POOL, *LANGUAGES, "--human", HUMAN, "--out", output)
    with pytest.raises(SystemExit, match=r"my_test\.tsv exists.*--force"):
        cli(*command)
    assert read_tree(tmp_path) == {output: b"Water\tRuwa\n"}
    cli(*command, "--force")
    cli(*command)
    expected = read_tree(tmp_path)
    for files, human, estimators in [
        (HUMAN, HUMAN, "light"),
        (POOL, POOL, "light"),
        (POOL, HUMAN, make_plugin_spec("Other")),
    ]:
        with pytest.raises(UserError, match="other inputs"):
            score_files(files, "en", "ha", human, output, estimators)
    assert read_tree(tmp_path) == expected and pl.read_parquet(output)["z"].count()


def test_curate_replaces_only_output_from_the_same_inputs(cli, tmp_path):
    corpus, output_directory = shutil.copy(HUMAN, tmp_path / "corpus.tsv"), tmp_path / "out"
    curate(HUMAN, "en", "ha", output_directory, lid="none", near=None)
    curate(corpus, "eng", "Hausa", output_directory, lid="none", near=None, cap=50)
    expected = read_tree(output_directory)
    for files, tgt, test_sets in [(POOL, "ha", ()), (corpus, "yo", ()), (corpus, "ha", SAMPLE / "test.tsv")]:
        with pytest.raises(UserError, match=r"kept\.parquet exists and was written from other inputs"):
            curate(files, "en", tgt, output_directory, test_sets=test_sets, lid="none")
    with pytest.raises(SystemExit, match="other inputs"):
        cli("score", HUMAN, *LANGUAGES, "--human", HUMAN, "--out", output_directory / "kept.parquet")
    assert read_tree(output_directory) == expected
    cli("curate", POOL, *LANGUAGES, "--lid", "none", "--set", "near=null", "--out", output_directory, "--force")
    assert pl.read_parquet(output_directory / "kept.parquet").height > 50


@pytest.mark.parametrize("row_count", [0, 3, 300_000])
def test_an_edit_that_preserves_the_metadata_is_detected(tmp_path, row_count):
    output = OutputFile(tmp_path / "scores.parquet", "inputs")
    output.write(output.path, [pl.DataFrame({"row": pl.int_range(row_count, eager=True)})] * 2)
    assert read_provenance(output.path) == "inputs"
    table, metadata = pq.read_table(output.path), pq.read_metadata(output.path).metadata
    edited = pa.concat_tables([table, pa.table({"row": [-1]})])
    pq.write_table(edited.replace_schema_metadata(metadata), output.path, compression="zstd")
    with pytest.raises(UserError, match="was edited"):
        output.check_replaceable()


def test_a_file_that_appears_during_the_work_is_not_replaced(tmp_path):
    output = OutputFile(tmp_path / "scores.parquet", "inputs")
    with pytest.raises(UserError, match="exists"), write_atomically(output.path) as temporary_path:
        output.path.write_text("other")
        output.write(temporary_path, [pl.DataFrame({"z": [0.5]})])
    with (
        pytest.raises(UserError, match="another process"),
        write_atomically(output.path, overwrite=False) as temporary_path,
    ):
        temporary_path.write_text("new")
    assert read_tree(tmp_path) == {output.path: b"other"}


def test_data_is_synced_before_it_is_published(tmp_path, monkeypatch):
    file, directory, synced = tmp_path / "file", tmp_path / "model", {}
    monkeypatch.setattr(os, "fsync", lambda fd: synced.update({os.fstat(fd).st_ino: set(tmp_path.iterdir())}))
    write_text(file, "data")
    assert file not in synced[file.stat().st_ino]
    (tmp_path / "draft/weights").mkdir(parents=True)
    (tmp_path / "draft/weights/0").write_text("data")
    publish_path(tmp_path / "draft", directory)
    assert all(directory not in synced[path.stat().st_ino] for path in (directory, *directory.rglob("*")))


def test_a_failed_sync_publishes_nothing(tmp_path, monkeypatch):
    def fail_sync(_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(OSError, match="quota"):
        write_text(tmp_path / "file", "data")
    assert not read_tree(tmp_path)


BLOCKING_PLUGIN = """
import pathlib, time
def block():
    pathlib.Path("started").touch()
    time.sleep(120)
"""
MAIN = "from afrislm.cli.main import main; main()"
CURATE_CALL = f"from afrislm.curate.api import curate; curate({str(POOL)!r}, 'en', 'ha', 'out', lid='plugin.py:block')"


@pytest.mark.parametrize(
    ("arguments", "signal_number"),
    [
        ((MAIN, "curate", POOL, *LANGUAGES, "--lid", "plugin.py:block", "--out", "out"), signal.SIGTERM),
        ((MAIN, "translate", "Water", *LANGUAGES, "--model", "plugin.py:block", "--out", "out/a.txt"), signal.SIGHUP),
        ((CURATE_CALL,), signal.SIGTERM),
    ],
    ids=["curate", "translate", "python"],
)
def test_termination_leaves_no_hidden_files(tmp_path, arguments, signal_number):
    (tmp_path / "plugin.py").write_text(BLOCKING_PLUGIN)
    code = f"import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); {arguments[0]}"  # also under nohup
    with subprocess.Popen(
        [sys.executable, "-c", code, *arguments[1:]], cwd=tmp_path, stderr=subprocess.PIPE
    ) as process:
        while not (tmp_path / "started").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        assert list(tmp_path.glob("out/.*"))
        process.send_signal(signal_number)
        assert (process.stderr.read(), process.wait()) == (b"", -signal_number)
    assert not list(tmp_path.glob("out/*"))
