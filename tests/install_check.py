"""The package in a fresh virtual environment, used from outside the checkout. `make test-install` runs this file."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import polars as pl
import pytest

from afrislm.assets import ROOT, SAMPLE

PLUGIN_PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "length-gap"
version = "1"
"""
PLUGIN = """
import numpy as np
import sympy  # too deeply nested for `ast.unparse`

from afrislm.protocols import Scale


class LengthGap:
    scales = (Scale("length_gap", higher_is_better=False, low=0),)

    def score(self, pairs):
        lengths = [pairs[side].str.len_chars().cast(float).to_numpy() for side in ("src", "tgt")]
        return np.abs(lengths[0] - lengths[1])
"""


class Installation:
    "A virtual environment that is never activated, and a working directory."

    def __init__(self, directory):
        self.directory, self.bin = directory, directory / "venv/bin"
        venv.create(directory / "venv", with_pip=True)
        excluded = ("PYTHON", "AFRISLM_", "VIRTUAL_ENV", "JUPYTER", "PYTEST")
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(excluded)}
        self.environment |= {"PATH": os.defpath, "XDG_DATA_HOME": str(directory / "data")}

    def run(self, program, *arguments):
        command = [self.bin / program, *arguments]
        process = subprocess.run(command, cwd=self.directory, env=self.environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout[-4000:] + process.stderr[-4000:]
        return process.stdout

    def install(self, requirement):
        self.run("pip", "uninstall", "--yes", "afrislm")
        self.run("pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", requirement)


def create_git_url(directory):
    "A repository with the working tree as its one commit."
    subprocess.run(["git", "init", "--quiet", "--bare", directory], check=True)
    git = ["git", f"--git-dir={directory}", f"--work-tree={ROOT}", "-c", "user.name=test", "-c", "user.email=test@test"]
    subprocess.run([*git, "add", "--all"], cwd=ROOT, check=True)
    subprocess.run([*git, "commit", "--quiet", "--no-gpg-sign", "--message=Working tree"], check=True)
    return f"git+{directory.as_uri()}"


def build_wheel(directory):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", directory, ROOT], check=True)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    "Shared by both sources, so that the dependencies are installed once."
    installation = Installation(tmp_path_factory.mktemp("install"))
    yield installation
    shutil.rmtree(installation.directory / "venv")


@pytest.fixture(scope="module", params=[create_git_url, build_wheel], ids=["git", "wheel"])
def installed(request, environment, tmp_path_factory):
    environment.install(request.param(tmp_path_factory.mktemp("source")))
    package = Path(environment.run("python", "-c", "import afrislm; print(afrislm.__path__[0])").strip())
    assert package.is_relative_to(environment.directory) and not list(package.glob("_assets/papermill_runs/store"))
    return environment


CORPUS = [SAMPLE / "pool.eng-swh.eng", SAMPLE / "pool.eng-swh.swh", "--src", "en", "--tgt", "sw"]
ROW_COUNT = len(CORPUS[0].read_bytes().splitlines())


def test_demo_runs_and_reuses_stages_across_installs(installed):
    "The second install reuses the stages that the first one built, because equal code has equal fingerprints."
    installed.run("afrislm", "run", "demo")
    assert "Funnel" in (installed.directory / "afrislm-store/runs/demo/report.html").read_text(encoding="utf-8")
    assert len(list(installed.directory.glob("afrislm-store/train/*/manifest.json"))) == 1


def test_recipe_runs_in_an_empty_store(installed, tmp_path):
    installed.run("afrislm", "run", "sample", "--store", tmp_path)
    assert "Funnel" in (tmp_path / "runs/sample/report.html").read_text(encoding="utf-8")


def test_real_corpora_through_adaptive_synthesis_and_training(installed, data, request, tmp_path):
    if request.node.callspec.id == "wheel":
        pytest.skip("the wheel has the same code as the git install")
    script = shutil.copy(ROOT / "tests/real_recipe.py", tmp_path)
    recipe = installed.run("python", script, data, tmp_path / "recipe").splitlines()[-1]
    installed.run("afrislm", "run", recipe, "--store", tmp_path / "store")
    report = (tmp_path / "store/runs/real/report.html").read_text(encoding="utf-8")
    assert all(title in report for title in ("Adaptive fan-out", "Training", "Scores by direction"))


def test_curate_accounts_for_every_row(installed, tmp_path):
    installed.run("afrislm", "curate", *CORPUS, "--human", SAMPLE / "human.tsv", "--out", tmp_path)
    kept, rejected = (pl.read_parquet(tmp_path / f"{name}.parquet") for name in ("kept", "rejected"))
    assert kept.height > rejected.height > 0 and {*kept["row"], *rejected["row"]} == set(range(1, ROW_COUNT + 1))


def test_score_writes_a_z_for_every_row(installed, tmp_path):
    installed.run("afrislm", "score", *CORPUS, "--human", SAMPLE / "human.tsv", "--out", tmp_path / "scores.parquet")
    scores = pl.read_parquet(tmp_path / "scores.parquet")
    assert scores.height == ROW_COUNT and scores["z"].std() > 0


def test_installed_plugin_is_loaded(installed, tmp_path):
    (tmp_path / "pyproject.toml").write_text(PLUGIN_PROJECT)
    (tmp_path / "length_gap.py").write_text(PLUGIN)
    installed.run("pip", "install", "--quiet", tmp_path)
    options = ["--human", SAMPLE / "human.tsv", "--estimators", "length_gap:LengthGap"]
    installed.run("afrislm", "score", *CORPUS, *options, "--out", tmp_path / "scores.parquet")
    assert pl.read_parquet(tmp_path / "scores.parquet")["length_gap"].max() > 0


def test_notebooks_and_published_tables_are_packaged(installed, tmp_path):
    installed.run("afrislm", "start", tmp_path)
    assert (tmp_path / "tutorial.ipynb").read_bytes() == (ROOT / "nbs/tutorial/tutorial.ipynb").read_bytes()
    installed.run("afrislm", "figures", "--published", "--out", tmp_path)
    assert (tmp_path / "table_03.csv").read_bytes() == (ROOT / "paper_figures/table_03.csv").read_bytes()


def test_every_module_imports_without_the_dev_extra(installed):
    script = (
        "import afrislm, importlib, pkgutil\n"
        "for module in pkgutil.walk_packages(afrislm.__path__, 'afrislm.'):\n"
        "    print(importlib.import_module(module.name).__name__)"
    )
    assert "afrislm.train.trainer" in installed.run("python", "-c", script).split()
