"""Rate limits, outages and withdrawn data, against a Hub on the loopback interface."""

import shutil
import socket
import time
from email.utils import formatdate

import pytest
from huggingface_hub import HfFileSystem, constants
from mock_hub import serve_mock_hub
from test_catalogue import SMOL_COMMIT, STANDARD_SPLITS, encode_jsonl, expand_sources, make_card

from afrislm.assets import RECIPES
from afrislm.corpus.ingest import Read
from afrislm.errors import UserError
from afrislm.hub import MAX_DELAY_SECONDS, UNRESOLVED, allow_unresolved, compute_delay, download_model, resolve_revision
from afrislm.runs.execute import preview
from afrislm.runs.plan import list_models, plan
from afrislm.runs.recipe import load_recipe
from afrislm.store.stage import build_stage
from afrislm.translate.models import TokenizerSpec

MODEL_FILES = {"config.json": b"{}", "tokenizer.json": b"{ }", "model.safetensors": b"weights"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_mock_hub(monkeypatch, tmp_path / "client") as server:
        yield server


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    monkeypatch.setattr(time, "sleep", (recorded := []).append)
    return recorded


def add_afridoc(hub, declared=("health", "tech"), stored=("health", "tech")):
    configs = {name: {split: f"{name}/{split}.csv" for split in STANDARD_SPLITS} for name in declared}
    files = {
        f"{name}/{split}.csv": f"en,ha\n{name} {split},Sannu\n".encode() for name in stored for split in STANDARD_SPLITS
    }
    hub.add("masakhane/AfriDocMT", files | make_card(**configs))


def read_texts(store, use, **keys):
    stage = Read(store=store, name="test", sources=expand_sources(use, **keys))
    return build_stage(stage).read_table("rows")["src"].to_list()


def read_model_files(_):
    return {file.name: file.read_bytes() for file in download_model("lab/model").iterdir()}


OPERATIONS = {
    "model": read_model_files,
    "configs": lambda store: read_texts(store, "afridoc-mt", languages="hau", split="train"),
    "ranges": lambda store: read_texts(store, "smoldoc", languages="hau", limit=1),
}


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_outage_at_any_request_gives_the_same_result(hub, tmp_path, operation, status):
    hub.add("lab/model", MODEL_FILES)
    hub.add("google/smol", {"smoldoc/en_ha.jsonl": encode_jsonl({"srcs": ["Hello"], "trgs": ["Sannu"]})}, SMOL_COMMIT)
    add_afridoc(hub)

    def run_with_empty_caches():
        shutil.rmtree(tmp_path / "client/hub", ignore_errors=True)
        shutil.rmtree(tmp_path / "client/cache/afrislm/sources", ignore_errors=True)
        shutil.rmtree(tmp_path / "store", ignore_errors=True)
        HfFileSystem.clear_instance_cache()
        hub.requests.clear()
        return OPERATIONS[operation](tmp_path / "store")

    expected = run_with_empty_caches()
    assert expected
    # 7 failures in a row outlast the client's own retries.
    for start in range(status == 503, len(hub.requests), 2):
        hub.get_failure = lambda index, start=start: (status, {}) if start <= index < start + 7 else None
        assert run_with_empty_caches() == expected, hub.requests[start]


@pytest.mark.parametrize("headers", [{"Retry-After": "120"}, {"RateLimit": '"api";r=0;t=120'}])
def test_delay_follows_the_response_headers(hub, delays, headers):
    add_afridoc(hub)
    hub.get_failure = lambda index: (429, headers) if index == 0 else None
    assert len(expand_sources("afridoc-mt")[0].origin.backend.get_version()) == 40
    assert len(delays) == 1 and 120 <= delays[0] <= 144


def test_retry_after_date_and_limits():
    date = formatdate(time.time() + 90, usegmt=True)
    assert compute_delay(0, {"retry-after": date}) == pytest.approx(90, abs=5)
    assert compute_delay(2, {"retry-after": "soon"}) == 4
    assert compute_delay(0, {"retry-after": "9" * 400}) == MAX_DELAY_SECONDS


def test_retries_are_bounded_and_only_for_transient_failures(hub, delays):
    with pytest.raises(UserError, match="Cannot get the model lab/misspelt"):
        resolve_revision("lab/misspelt")
    assert not delays
    hub.get_failure = lambda _: (429, {})
    with pytest.raises(UserError, match=r"Cannot get the model lab/model.*429"):
        resolve_revision("lab/model")
    assert sum(delays) > 300


# Dry runs


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_dry_run_of_every_recipe_works_offline(hub, monkeypatch, tmp_path, request, recipe):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    needs_data = recipe in ("cpu", "replication")
    stages = preview(recipe, [f"data={request.getfixturevalue('data')}"] if needs_data else [], tmp_path / "store")
    assert stages["core_hours"].sum() > 0 and not hub.requests
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.parent.name not in ("code", "hashes")]


@pytest.mark.parametrize("outage", ["refused", "silent", 403, 429, 503])
def test_dry_run_without_the_hub_equals_one_with_it(hub, monkeypatch, tmp_path, delays, caplog, outage):
    with monkeypatch.context() as patch, socket.socket() as listener:
        if isinstance(outage, int):
            patch.setattr(hub, "get_failure", lambda _: (outage, {}))
        else:
            listener.bind(("127.0.0.1", 0))
            if outage == "silent":
                listener.listen()
            patch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{listener.getsockname()[1]}")
            patch.setattr("afrislm.hub.PROBE_TIMEOUT_SECONDS", 0.1)
        offline = preview("paper", store=tmp_path / "store")
    assert "Estimated without the revisions" in caplog.text and not delays and offline["folder"].is_null().all()
    if outage != "refused":
        return
    recipe = load_recipe("paper")
    for name in list_models(recipe):
        hub.add(name, MODEL_FILES | {"tokenizer.json": name.encode()})
    for origin in (source.origin for variant in recipe.variants.values() for source in variant.list_sources()):
        hub.add(origin.repo, {}, origin.revision)
    online = preview("paper", store=tmp_path / "store")
    assert offline.drop("stage", "folder").equals(online.drop("stage", "folder"))
    assert online["folder"].to_list() == [
        str(stage.artifact.path) for stage in plan("paper", store=tmp_path / "store").stages
    ]


def test_placeholder_revision_is_not_cached_after_the_dry_run(hub):
    with allow_unresolved():
        assert UNRESOLVED in TokenizerSpec("lab/model").signature()["tokenizer"]
        with pytest.raises(UserError, match=r"Cannot get the model \./no/such/model"):
            resolve_revision("./no/such/model")
    with pytest.raises(UserError, match="Cannot get the model lab/model"):
        TokenizerSpec("lab/model").signature()
    hub.add("lab/model", MODEL_FILES)
    assert list(TokenizerSpec("lab/model").signature()) == ["tokenizer.json"]


# Data that is missing from a repository


def test_paper_requests_only_smolsent_files_that_its_revision_has():
    expected_codes = "am ha ig ln so sw yo zu es om mg rw xh af wo lg pcm ny sn tn st ak ber bm nso mos apd ktu"
    in_recipe = [source for source in load_recipe("paper").sources if source.name.startswith("smolsent/")]
    for requested in (in_recipe, expand_sources("smolsent", languages=["africa", "africa-ood", "asia-europe"])):
        assert {source.origin.path[0] for source in requested} == {
            f"smolsent/en_{code}.jsonl" for code in expected_codes.split()
        }
    with pytest.raises(UserError, match="smolsent has no Hindi"):
        expand_sources("smolsent", languages="hin")
    assert len(expand_sources("smolsent", languages="hin", has="hin", revision="main")) == 1


@pytest.mark.parametrize(
    ("declared", "stored"),
    [(["health", "tech"], ["health", "tech"]), (["health"], ["health"]), (["health", "tech"], ["health"])],
)
def test_withdrawn_config_is_omitted_and_reported(hub, tmp_path, caplog, declared, stored):
    add_afridoc(hub, declared, stored)
    texts = read_texts(tmp_path / "store", "afridoc-mt", languages="hau")
    assert texts == [f"{name} {split}" for name in stored for split in STANDARD_SPLITS]
    (recipe := tmp_path / "recipe.yaml").write_text(
        "sources: [{use: afridoc-mt, role: pool, languages: hau}]\ncurate: {lid: null}\nscore: null\n"
    )
    report = plan(recipe, store=tmp_path / "store").stages[-1]
    for text in (report.description, caplog.text):
        assert ("masakhane/AfriDocMT no longer has the config `tech`" in text) == ("tech" not in stored)
    if "tech" not in stored:
        with pytest.raises(UserError, match="Cannot get masakhane/AfriDocMT"):
            read_texts(tmp_path / "store", "afridoc-mt", languages="hau", config="tech")
