import os
from pathlib import Path

import pytest
from hypothesis import settings

if "PYTEST_XDIST_WORKER" in os.environ:  # oversubscribed OpenMP threads busy-wait and slow down all workers
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The directory of the public corpora that docs/data.md describes."""
    directory = os.environ.get("AFRISLM_TEST_DATA")
    if not directory:
        pytest.skip("needs the public corpora: set AFRISLM_TEST_DATA (see docs/data.md)")
    return Path(directory)


@pytest.fixture
def cli(capsys):
    """Run `afrislm` in this process and return its standard output. A failure raises SystemExit with the message."""
    from afrislm.cli.main import main

    def run_command(*arguments):
        capsys.readouterr()
        try:
            main(list(map(str, arguments)))
        except SystemExit as error:
            if error.code:
                raise
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def isolate_conversion_cache(tmp_path, monkeypatch):
    """Convert models into a temporary directory, and resolve `auto` precisions again."""
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("AFRISLM_PLAN_DEVICE", "")
