import ast
import graphlib
import json
import re
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from importlib.util import resolve_name
from itertools import chain
from pathlib import Path

import pytest

from afrislm.assets import ROOT, STAGE_NOTEBOOKS
from afrislm.runs.notebook import PARAMETERS

BIN_DIRECTORY = Path(sys.executable).parent
PACKAGE_ORDER = [
    *("core", "store", "corpus", "curate", "translate", "synthesize", "quality", "mix", "train", "evaluate"),
    *("report", "runs", "figures", "cli"),
]


def read_files(directory, pattern):
    files = (file for file in directory.rglob(pattern) if ".ipynb_checkpoints" not in file.parts)
    return {file.relative_to(directory): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def module_trees():
    """The syntax tree of each module of the package, by dotted name."""
    return {
        ".".join(["afrislm", *path.with_suffix("").parts]): ast.parse(source)
        for path, source in read_files(ROOT / "afrislm", "*.py").items()
        if path.stem not in ("__init__", "_modidx")
    }


@pytest.fixture(scope="module")
def imports(module_trees):
    """The dotted names that each module imports at run time, including lazy and function-level imports."""
    names = {module: set() for module in module_trees}
    for module, tree in module_trees.items():
        statements = (node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING:"))
        for node in chain.from_iterable(map(ast.walk, statements)):
            if isinstance(node, ast.Import):
                names[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                parent = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                names[module] |= {parent, *(f"{parent}.{alias.name}" for alias in node.names)}
    return names


def test_the_export_is_current_and_the_notebooks_are_clean(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "afrislm").mkdir()
    shutil.copy(ROOT / "afrislm/__init__.py", tmp_path / "afrislm")  # nbdev reads the version from it
    for command in ("nbdev-clean", "nbdev-export"):
        subprocess.run([BIN_DIRECTORY / command], cwd=tmp_path, check=True)
    for directory, pattern in (("afrislm", "*.py"), ("nbs", "*.ipynb")):
        actual, expected = read_files(ROOT / directory, pattern), read_files(tmp_path / directory, pattern)
        stale = sorted(str(name) for name in actual.keys() | expected.keys() if actual.get(name) != expected.get(name))
        assert not stale, "run `make export`"


@pytest.mark.parametrize("path", sorted(STAGE_NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_stage_notebooks_keep_their_parameters_tag(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    (cell,) = (cell for cell in cells if "parameters" in cell["metadata"].get("tags", ()))
    if any("open_stage(" in "".join(cell["source"]) for cell in cells):
        assert tuple(line.split()[0] for line in cell["source"]) == PARAMETERS


@pytest.mark.parametrize(
    ("code", "heavy_modules"),
    [
        ("import afrislm", {"torch", "polars", "numpy", "afrislm.errors"}),
        ("from afrislm import *", {"torch", "transformers"}),
        ("import afrislm.cli.main", {"torch", "polars", "numpy"}),
        ("import afrislm.runs.execute", {"torch", "transformers", "matplotlib", "papermill"}),
        ("import afrislm.curate.api, afrislm.quality.api, afrislm.mix.mix_stages", {"torch", "papermill", "typer"}),
    ],
)
def test_imports_stay_light(code, heavy_modules):
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    assert not heavy_modules & set(loaded.split())


def test_a_package_imports_only_earlier_packages(imports):
    def get_package_index(module):
        if module == "afrislm.figures.training":  # a report plot, at the import path that the manual documents
            return PACKAGE_ORDER.index("report")
        components = module.split(".")
        return PACKAGE_ORDER.index(components[1] if len(components) > 2 else "core")

    violations = [
        f"{module} imports {name}"
        for module, names in imports.items()
        for name in sorted(names & imports.keys())
        if get_package_index(name) > get_package_index(module)
    ]
    assert not violations


def test_modules_have_no_import_cycle(imports):
    graph = {module: names & imports.keys() for module, names in imports.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == imports.keys()


def test_public_class_names_are_unique(module_trees):
    names = Counter(node.name for tree in module_trees.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1 and not name.startswith("_")]


def test_every_import_is_a_declared_dependency(imports):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["lab"]
    distributions = [re.match(r"[\w-]+", name)[0].lower().replace("-", "_") for name in requirements]
    import_names = {"ipython": "IPython", "pyyaml": "yaml", "fla_core": "fla", "fasttext_community": "fasttext"}
    declared = {import_names.get(name, name) for name in distributions}
    imported = {name.partition(".")[0] for names in imports.values() for name in names}
    comet_worker_imports = {"comet", "lightning_utilities"}
    assert imported - declared - sys.stdlib_module_names == {"afrislm", *comet_worker_imports}
