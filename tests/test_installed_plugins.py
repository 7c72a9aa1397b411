"""A plug-in's signature covers its own code and no third-party library, however it is installed."""

import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

from afrislm.assets import PACKAGE
from afrislm.hashing import hash_code, list_code_files
from afrislm.plugins import load_plugin
from afrislm.protocols import Identifier

PLUGIN = """
class Constant:
    def knows(self, lang): return True
    def probability(self, texts, lang): return [1.0] * len(texts)
"""
DEEP_EXPRESSION = "TOTAL = " + " + ".join(["1"] * 600)  # as in SymPy: too deep for `ast.unparse`


def write_files(root, files):
    for name, source in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(source)


def install_distribution(root, name, files):
    record = "".join(f"{file},,\n" for file in files)
    write_files(root, files | {f"{name}-1.dist-info/METADATA": f"Name: {name}\n", f"{name}-1.dist-info/RECORD": record})


def assert_signature_covers(name, root, files):
    expected = hash_code([root / file for file in files])
    assert load_plugin(name, "identifier", {}, Identifier).signature()["plugin"][1] == expected


@pytest.fixture
def site_packages(tmp_path, monkeypatch):
    root = tmp_path / "venv/lib/site-packages"
    install_distribution(root, "fake_library", {"fake_library/__init__.py": DEEP_EXPRESSION, "fake_space/other.py": ""})
    write_files(root, {"fake_debian.py": "", "fake_debian-1.egg-info/PKG-INFO": "Name: fake-debian\n"})
    monkeypatch.syspath_prepend(root)
    yield root
    for name in [name for name in sys.modules if name.startswith("fake_")]:
        del sys.modules[name]


LIBRARIES = "import fake_library, fake_debian, fake_space.other\n"
LAYOUTS = {
    "fake_package.lid": {
        "fake_package/__init__.py": "THRESHOLD = 1",
        "fake_package/lid.py": f"{LIBRARIES}import fake_package.rules\nfrom .tables import WORDS{PLUGIN}",
        "fake_package/rules.py": "LIMIT = 2",
        "fake_package/tables.py": "WORDS = 3",
    },
    "fake_reexport": {
        "fake_reexport/__init__.py": "from .lid import Constant",
        "fake_reexport/lid.py": LIBRARIES + PLUGIN,
    },
    "fake_module": {
        "fake_module.py": f"{LIBRARIES}import fake_helper{PLUGIN}",
        "fake_helper.py": DEEP_EXPRESSION + "+2",
    },
    "fake_space.lid": {
        "fake_space/lid.py": f"{LIBRARIES}from . import other, rules{PLUGIN}",
        "fake_space/rules.py": "LIMIT = 2",
    },
}


@pytest.mark.parametrize("module_name", LAYOUTS)
@pytest.mark.parametrize("mode", ["wheel", "copied", "editable"])
def test_installed_plugin_covers_only_its_own_code(site_packages, tmp_path, monkeypatch, module_name, mode):
    files, root = LAYOUTS[module_name], tmp_path if mode == "editable" else site_packages
    if mode == "wheel":
        install_distribution(root, "fake_plugin", files)
    else:
        write_files(root, files)
    monkeypatch.syspath_prepend(root)
    assert_signature_covers(f"{module_name}:Constant", root, files)


def test_editable_package_in_a_directory_with_another_name(site_packages, tmp_path):
    files = {"src/__init__.py": f"{LIBRARIES}from fake_mapped.rules import LIMIT{PLUGIN}", "src/rules.py": "LIMIT = 2"}
    write_files(tmp_path, files)
    spec = importlib.util.spec_from_file_location("fake_mapped", tmp_path / "src/__init__.py")
    sys.modules["fake_mapped"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["fake_mapped"])
    assert_signature_covers("fake_mapped:Constant", tmp_path, files)


def test_file_plugin_beside_a_venv_and_a_target_install(site_packages, tmp_path):
    install_distribution(tmp_path, "fake_vendored", {"fake_vendored.py": "VERSION = 1"})
    files = {
        "lid.py": f"{LIBRARIES}import fake_vendored, fake_project{PLUGIN}",
        "fake_project/__init__.py": "LIMIT = 2",
    }
    write_files(tmp_path, files | {"fake_project.egg-info/top_level.txt": "fake_project"})
    assert_signature_covers(f"{tmp_path}/lid.py:Constant", tmp_path, files)


def test_extension_module_is_hashed_by_content(tmp_path):
    write_files(tmp_path, {"lid.py": "import native"})
    hashes = set()
    for content in (b"\x7fELF\0\xff1", b"\x7fELF\0\xff2"):
        (tmp_path / f"native{EXTENSION_SUFFIXES[0]}").write_bytes(content)
        hashes.add(hash_code(list_code_files(tmp_path / "lid.py")))
    assert len(hashes) == 2


def test_built_in_has_the_same_signature_in_site_packages(site_packages):
    shutil.copytree(PACKAGE, site_packages / "afrislm", ignore=shutil.ignore_patterns("__pycache__"))
    # A library that the built-in imports, beside it.
    (site_packages / "numpy").symlink_to(importlib.import_module("numpy").__path__[0])
    script = """
from afrislm import hub, plugins, protocols
hub.resolve_revision = str
from afrislm.curate import identify
print(plugins.load_plugin("afrislm.curate.identify:lid176", "identifier", {}, protocols.Identifier).signature())
print(identify.__file__)
"""
    for name in ("data_manifests", "papermill_runs"):
        (site_packages / name).symlink_to(PACKAGE.parent / name)
    outputs = [
        subprocess.check_output([sys.executable, "-c", script], cwd=root, env=os.environ | {"PYTHONPATH": str(root)})
        for root in (PACKAGE.parent, site_packages)
    ]
    (checkout_signature, checkout_file), (installed_signature, installed_file) = map(bytes.splitlines, outputs)
    assert checkout_signature == installed_signature and checkout_file != installed_file
