"""A sweep compares its variants in the directions that all of them trained on."""

import re

import pytest
from tiny import save_tiny_llama

from afrislm.assets import SAMPLE
from afrislm.report.builder import find_common_directions
from afrislm.report.summaries import ArtifactTables
from afrislm.runs.plan import plan
from afrislm.store.files import write_json
from afrislm.store.stage import build_stage


def test_summary_loss_excludes_directions_that_a_variant_did_not_train(tmp_path):
    sources = [
        {"name": role, "role": role, "src": "eng", "tgt": "hau", "files": str(SAMPLE / file), "limit": row_count}
        for role, file, row_count in [("pool", "human.tsv", 6), ("dev", "dev.tsv", 2)]
    ]
    train = {"model": str(save_tiny_llama(tmp_path / "tiny")), "precision": "float32", "max_length": 512}
    recipe = {"sources": sources, "score": None, "curate": {"lid": "none", "near": None}, "train": train}
    sweep = {name: {"select": {"by": "none", "only": {"src": name}}} for name in ("eng", "hau")}
    sweep |= {"both": {"select": {"by": "none"}}, "untrained": {"select": {"by": "none"}, "train": None}}
    write_json(path := tmp_path / "sweep.yaml", recipe | {"sweep": sweep})

    sweep_plan = plan(path, ["only=[eng, both, untrained]"], tmp_path / "store")
    summary = (build_stage(sweep_plan.get_stage("report", "sweep")).path / "summary.txt").read_text(encoding="utf-8")
    query = "SELECT after FROM held_out_losses WHERE src_lang = 'eng'"
    expected = [
        ArtifactTables([stage.artifact]).sql(query).item() for stage in sweep_plan.stages if stage.kind == "train"
    ]
    reported = re.findall(r"^ *(?:eng|both) +\S+ +\S+ +(\S+) *$", summary, re.MULTILINE)
    assert list(map(float, reported)) == pytest.approx(expected, abs=1e-4)
    assert "eng→hau" in summary and "hau→eng" not in summary

    disjoint_plan = plan(path, ["only=[eng, hau]"], tmp_path / "store")
    summary = (build_stage(report := disjoint_plan.get_stage("report", "sweep")).path / "summary.txt").read_text(
        encoding="utf-8"
    )
    assert find_common_directions(report.stages) == [] and "no held-out loss to compare" in " ".join(summary.split())
