"""Build the documentation site into `_site`, and check its links. `make docs` runs this.

The site keeps the repository's layout, so relative links work both here and in a clone. Notebooks are not executed:
their stored outputs are shown.
"""

import inspect
import os
import re
import shutil
import subprocess
import sys
import tempfile
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import yaml
from fastcore.nbio import read_nb, write_nb
from nbdev.frontmatter import FrontmatterProc
from nbdev.process import NBProcessor
from nbdev.processors import hide_, populate_language, strip_ansi

import afrislm

ROOT = Path(__file__).parents[2]
SITE_DIRECTORY = ROOT / "_site"
QUARTO_CONFIG = Path(__file__).with_name("_quarto.yml")


def convert_notebook(path: Path) -> None:
    """Rewrite the notebook at `path` for Quarto: front matter in, directives and hidden cells out."""
    notebook = read_nb(path)
    NBProcessor(nb=notebook, procs=[FrontmatterProc, populate_language, strip_ansi, hide_]).process()
    notebook.cells = [cell for cell in notebook.cells if cell.source.strip()]
    notebook.cells[0].source = re.sub(r"(?m)^output-file: .*\n", "", notebook.cells[0].source)
    write_nb(notebook, path)


def format_signature(name: str, function: object) -> str:
    """The signature of `function`, with unqualified type names."""
    signature = inspect.signature(function).format(max_width=100, quote_annotation_strings=False)
    return name + re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Z]\w*)", "", signature)


def format_definition(name: str, definition: object, level: int = 2) -> str:
    """The Markdown section for a public function or class, including the public members of a class."""
    parts = [f"{'#' * level} `{name}`"]
    if fields := getattr(definition, "model_fields", None):
        defaults = (f"{key}={field.get_default(call_default_factory=True)!r}" for key, field in fields.items())
        parts.append("```python\n" + name + "(\n" + "".join(f"    {default},\n" for default in defaults) + ")\n```")
    elif callable(definition) and not (inspect.isclass(definition) and issubclass(definition, Exception)):
        parts.append(f"```python\n{format_signature(name, definition)}\n```")
    parts.append(inspect.getdoc(definition) or "")
    if inspect.isclass(definition):
        for member_name, member in vars(definition).items():
            is_routine = inspect.isfunction(member) or inspect.isdatadescriptor(member) or hasattr(member, "func")
            if is_routine and member.__doc__ and not member_name.startswith("_"):
                parts.append(format_definition(f"{name}.{member_name}", member, level + 1))
    return "\n\n".join(parts)


def format_api_reference(notebooks: dict[str, Path]) -> str:
    """The reference page for `afrislm.__all__`. `notebooks` maps each module name to its notebook."""
    sections = ["# API reference\n\n`import afrislm` provides these names. Each is loaded on first use."]
    for name in afrislm.__all__:
        definition = getattr(afrislm, name)
        link = f"Defined in [`{definition.__module__}`](../{notebooks[definition.__module__].as_posix()})."
        sections.append(format_definition(name, definition).replace("\n\n", f"\n\n{link}\n\n", 1))
    return "\n\n".join(sections) + "\n"


def add_front_matter(path: Path) -> None:
    """Turn the first heading of the Markdown file at `path` into its Quarto title."""
    heading, body = path.read_text(encoding="utf-8").split("\n", 1)
    front_matter = yaml.safe_dump({"title": heading.removeprefix("# ")})
    path.write_text(f"---\n{front_matter}---\n{body}", encoding="utf-8")


def build_sidebar(source_directory: Path) -> list[dict | str]:
    """The manual in the order of the README's table, then the notebooks by package."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    manual = list(dict.fromkeys(re.findall(r"\]\((docs/[\w-]+\.md)", readme[readme.index("## Manual") :])))
    if unlisted := {f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md")} - set(manual):
        sys.exit(f"README.md's manual table does not list {sorted(unlisted)}.")
    packages = [
        {
            "section": directory.name[3:],
            "contents": [path.relative_to(source_directory).as_posix() for path in sorted(directory.glob("*.ipynb"))],
        }
        for directory in sorted((source_directory / "nbs").glob("[0-9]*"))
    ]
    return [
        {"text": "Overview", "href": "index.md"},
        "nbs/tutorial/tutorial.ipynb",
        "docs/api.md",
        {"section": "Manual", "contents": manual},
        {"section": "Method notebooks", "contents": packages},
        "CHANGELOG.md",
    ]


def write_sources(source_directory: Path) -> None:
    """Copy the repository to `source_directory`, and convert its pages for Quarto."""
    ignored = shutil.ignore_patterns(".*", "_site", "__pycache__", "dist", "store", "afrislm")
    shutil.copytree(ROOT, source_directory, ignore=ignored)
    (source_directory / "README.md").rename(source_directory / "index.md")
    notebooks = {}
    for path in source_directory.glob("nbs/*/*.ipynb"):
        if match := re.search(r"#\| default_exp ([\w.]+)", path.read_text(encoding="utf-8")):
            notebooks[f"afrislm.{match[1]}"] = path.relative_to(source_directory)
        if path.parent.name != "stages":
            convert_notebook(path)
    (source_directory / "docs/api.md").write_text(format_api_reference(notebooks), encoding="utf-8")
    config = yaml.safe_load(QUARTO_CONFIG.read_text(encoding="utf-8"))
    for pattern in config["project"]["render"]:
        for path in source_directory.glob(pattern):
            if path.suffix == ".md":
                add_front_matter(path)
    config["website"]["sidebar"]["contents"] = build_sidebar(source_directory)
    (source_directory / "_quarto.yml").write_text(yaml.safe_dump(config), encoding="utf-8")


class LinkParser(HTMLParser):
    """Collects the link targets and the element ids of one HTML page."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.links, self.element_ids = set(), set()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.links |= {value for name, value in attrs if name in ("href", "src") and value}
        self.element_ids |= {value for name, value in attrs if name == "id"}


def find_broken_links(site_directory: Path) -> list[str]:
    """Each internal link whose file or anchor is missing. External links are not requested."""
    pages = {path.resolve(): LinkParser(path) for path in site_directory.rglob("*.html")}
    broken_links = []
    for path, page in pages.items():
        for link in sorted(page.links):
            url = urlsplit(link)
            if url.scheme or url.netloc:
                continue
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            anchor = unquote(url.fragment)
            is_anchor_missing = anchor and target in pages and anchor not in pages[target].element_ids
            if not target.exists() or is_anchor_missing:
                broken_links.append(f"{path.relative_to(site_directory.resolve())}: {link}")
    return broken_links


def main() -> None:
    quarto = os.environ.get("QUARTO", "quarto")
    if not shutil.which(quarto):
        sys.exit(f"Quarto was not found at {quarto!r}. Install it, or set QUARTO to its path.")
    with tempfile.TemporaryDirectory() as directory:
        source_directory = Path(directory, "source")
        write_sources(source_directory)
        subprocess.run([shutil.which(quarto), "render", source_directory, "--no-execute"], check=True)
        shutil.rmtree(SITE_DIRECTORY, ignore_errors=True)
        shutil.copytree(source_directory / "_site", SITE_DIRECTORY)
    if broken_links := find_broken_links(SITE_DIRECTORY):
        sys.exit("Broken links:\n" + "\n".join(broken_links))
    print(f"Built {SITE_DIRECTORY / 'index.html'}. All internal links resolve.")


if __name__ == "__main__":
    main()
