"""The walk-through of docs/your-language.md, on SALT's Acholi."""

import json
import re
import shlex
from xml.sax.saxutils import escape

import openpyxl
import pytest

from afrislm.assets import ROOT
from afrislm.languages import declare_languages, language
from afrislm.quality.api import read_frame
from afrislm.runs.plan import plan
from afrislm.runs.record import open_run, publish_reports, record_run
from afrislm.store.stage import build_stage


def save_acholi(data, directory):
    """Write SALT's Acholi as a spreadsheet with a title and notes, and as a UTF-16 TMX file."""
    lines = [line for file in sorted(data.glob("salt/*.jsonl")) for line in file.read_bytes().splitlines()]
    pairs = [(text["eng"], text["ach"]) for text in (json.loads(line)["text"] for line in lines)]
    workbook = openpyxl.Workbook()
    for row in [["Acholi translations"], [], ["No.", "English", "Acholi", "Notes"]]:
        workbook.active.append(row)
    for number, pair in enumerate(pairs, 1):
        workbook.active.append([number, *pair, "checked" if number % 9 == 0 else None])
    workbook.save(directory / "acholi.xlsx")
    unit_template = '<tu><tuv xml:lang="en-GB"><seg>{}</seg></tuv>\n<tuv xml:lang="ach-UG"><seg>{}</seg></tuv></tu>\n'
    (directory / "acholi.tmx").write_text(
        '<?xml version="1.0" encoding="UTF-16"?>\n<!DOCTYPE tmx SYSTEM "tmx14.dtd">\n'
        '<tmx version="1.4"><header srclang="en-GB" segtype="sentence"/><body>\n'
        + "".join(unit_template.format(*map(escape, pair)) for pair in reversed(pairs))
        + "</body></tmx>",
        encoding="utf-16",
        newline="\r\n",
    )


@pytest.mark.integration
def test_documented_commands_run_from_two_files_to_a_comparison(data, tmp_path, monkeypatch, cli, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(declare_languages)
    (tmp_path / "settings.ini").write_text("[afrislm]\nstore = store\n")
    monkeypatch.setenv("AFRISLM_SETTINGS", str(tmp_path / "settings.ini"))
    save_acholi(data, tmp_path)

    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/your-language.md").read_text("utf-8"), re.DOTALL))
    (tmp_path / "acholi.yaml").write_text(blocks["yaml"].replace("100_000", "10_000"))
    outputs = {}
    for _, command, *arguments in map(shlex.split, blocks["sh"].splitlines()):
        if command == "run":  # in this process, to avoid starting kernels
            record_run(recipe_plan := plan(arguments[0], arguments[2::2]))
            build_stage(recipe_plan.stages[-1])
            publish_reports(recipe_plan)
        else:
            extra_options = ["--only", "figure_04"] if command == "figures" else []
            outputs[command] = cli(command, *arguments, *extra_options)

    declare_languages()  # as in a new process, which has read no recipe
    assert language("ach").name == "Acoli"
    flags = ["--src", "English", "--tgt", "Acholi", "--max-new-tokens", 2, "--allow-incomplete"]
    cli("translate", "Good morning.", "--run", "acholi.filtered", *flags)
    assert language("ach").name == "Acholi"  # the name in the prompts that it was trained on

    variants = open_run("acholi").variants
    filtered, unfiltered = (
        set(variants[name].sql("SELECT src FROM mix")["src"]) for name in ("filtered", "unfiltered")
    )
    assert len(unfiltered) / 2 < len(filtered) and filtered < unfiltered
    tested = set(variants["filtered"].sql("SELECT src FROM translations")["src"])
    assert len(tested) > 150 and not tested & unfiltered
    assert re.search(r"filtered:after +chrf\+\+ +corpus +2 ", outputs["compare"])
    assert (tmp_path / "figures/figure_04.png").is_file()
    xlsx_pairs, tmx_pairs = (
        read_frame(f"acholi.{suffix}", "eng", "ach").select("src", "tgt") for suffix in ("xlsx", "tmx")
    )
    assert len(xlsx_pairs) == 1000 and xlsx_pairs.equals(tmx_pairs.reverse())
