"""Training is repeated if and only if its examples, or the settings or code that determine its weights, change."""

import shutil
from dataclasses import dataclass

import pytest
from tiny import sample_pairs, save_tiny_llama

from afrislm.assets import PACKAGE
from afrislm.errors import UserError
from afrislm.hashing import hash_value
from afrislm.store.artifact import read_record, write_record
from afrislm.store.stage import Stage, build_stage
from afrislm.train import settings, sft
from afrislm.train.settings import Training, hash_training_code

PAIRS = sample_pairs("dev")[:6]


@pytest.fixture
def edit_code(tmp_path, monkeypatch):
    """Replaces text in a copy of the package, which `hash_training_code` then reads."""
    package = shutil.copytree(PACKAGE, tmp_path / "afrislm", ignore=shutil.ignore_patterns("__pycache__", "_assets"))
    monkeypatch.setattr(settings, "PACKAGE", package)

    def replace_text(module, old, new):
        source = (package / module).read_text(encoding="utf-8")
        assert old in source
        (package / module).write_text(source.replace(old, new), encoding="utf-8")

    return replace_text


@pytest.mark.parametrize(
    ("module", "old", "new"),
    [
        ("train/worker.py", "tokens/s", "tokens per second"),
        ("train/worker.py", '"self-check"', '"checking the gradient"'),
        ("train/worker.py", "_list_checkpoints(directory)[:2]", "_list_checkpoints(directory)[:3]"),
        ("train/worker.py", "        trainer.train()", '        print("start")\n        trainer.train()'),
        ("train/packing.py", '"packing")', '"counting steps")'),
        ("train/trainer.py", "Set train.path=trl.", "Use train.path=trl."),
        ("train/trainer.py", '"bfloat16": 0.2}', '"bfloat16": 0.3}'),
        ("train/trainer.py", "0.85 *", "0.8 *"),
        ("train/shared_prefix.py", "The summed loss", "The total loss"),
        ("train/shared_prefix.py", "token_budget: int,", "token_budget: float,"),
        ("train/distributed.py", "time.sleep(0.2)", "time.sleep(1)"),
    ],
)
def test_logging_checkpoint_and_message_edits_keep_the_code_hash(edit_code, module, old, new):
    expected = hash_training_code()
    edit_code(module, old, new)
    assert hash_training_code() == expected


@pytest.mark.parametrize(
    ("module", "old", "new"),
    [
        ("train/shared_prefix.py", "return label_logits -", "return 0.9 * label_logits -"),
        ("train/shared_prefix.py", ".to(state.dtype), state]", ".detach().to(state.dtype), state]"),
        (
            "train/shared_prefix.py",
            "class PrefixCache",
            'torch.set_float32_matmul_precision("high")\nclass PrefixCache',
        ),
        ("train/packing.py", "np.argsort(-lengths", "np.argsort(lengths"),
        ("train/packing.py", "1 << 25", "1 << 24"),
        ("train/packing.py", "np.where(is_answer,", "np.where(True,"),
        ("train/trainer.py", "adamw_torch_fused", "sgd"),
        ("train/trainer.py", "int(warmup * self.total)", "round(warmup * self.total)"),
        ("train/worker.py", "torch.zeros_like(parameter)", "torch.ones_like(parameter)"),
        ("train/worker.py", "lora_alpha=2", "lora_alpha=4"),
        ("translate/models.py", "dtype=precision", "dtype=precision, attention_dropout=0.1"),
    ],
)
def test_loss_cache_packing_and_optimizer_edits_change_the_hash_of_their_module(edit_code, module, old, new):
    before = hash_training_code()
    edit_code(module, old, new)
    assert [name for name, digest in hash_training_code().items() if digest != before[name]] == [module]


def test_the_hash_follows_an_import_into_a_new_module(edit_code):
    (helper := settings.PACKAGE / "smoothing.py").write_text("WEIGHT = 0.9")
    edit_code("train/shared_prefix.py", "import torch\n", "import torch\nfrom ..smoothing import WEIGHT\n")
    edit_code("train/shared_prefix.py", "return label_logits -", "return WEIGHT * label_logits -")
    before = hash_training_code()
    helper.write_text("WEIGHT = 0.8")
    assert hash_training_code() != before


def test_the_format_1_equivalent_hash_is_current():
    # Update the constant in nbs/09_train/00_settings.ipynb if the arithmetic is unchanged, or else set it to None.
    assert settings.FORMAT_1_EQUIVALENT_HASH in (None, hash_value(hash_training_code()))


@dataclass(frozen=True, eq=False, kw_only=True)
class SampleMix(Stage):
    kind = "mix"
    row_count: int

    def process_partition(self, partition_index, output):
        output.write_table("examples", PAIRS[: self.row_count])


@pytest.fixture(scope="module")
def defaults(tmp_path_factory):
    return {"model": str(save_tiny_llama(tmp_path_factory.mktemp("model"))), "precision": "float32", "path": "trl"}


@pytest.fixture
def plan_stage(tmp_path, defaults):
    def plan_with_changes(row_count=4, **changes):
        mix = SampleMix(store=tmp_path / "store", name="pool", row_count=row_count)
        return sft.plan_training(mix.store, (mix,), None, Training(**defaults, **changes), ("eng",))

    return plan_with_changes


def test_only_a_loss_edit_retrains_after_changes_to_dev_every_and_a_message(plan_stage, edit_code):
    # Each `dev_every` gives the stage a new fingerprint, as an edit to the real package would.
    original = build_stage(plan_stage())
    edit_code("train/worker.py", "tokens/s", "tokens per second")
    assert build_stage(plan_stage(dev_every=7)).manifest["reused_from"] == f"train/{original.path.name}"
    edit_code("train/shared_prefix.py", "return label_logits -", "return 0.9 * label_logits -")
    assert not build_stage(plan_stage(dev_every=8)).manifest["reused_from"]


def test_fine_tune_does_not_return_a_model_from_other_training_code(defaults, edit_code, tmp_path):
    sft.fine_tune(PAIRS, None, Training(**defaults), tmp_path / "out")
    edit_code("train/trainer.py", "adamw_torch_fused", "sgd")
    with pytest.raises(UserError, match="other training code"):
        sft.fine_tune(PAIRS, None, Training(**defaults), tmp_path / "out")


def convert_to_format_1(artifact, code_hash):
    """Rewrite the identity of a `train` artifact as format 1 would have written it with the code `code_hash`."""
    manifest = read_record(artifact.path / "manifest.json")
    manifest |= {"fingerprint": hash_value([1, "train", manifest["parameters"], code_hash]), "reuse_key": None}
    write_record(artifact.path / "manifest.json", manifest)


def test_a_format_1_model_needs_equal_examples_and_settings_and_unedited_code(plan_stage, edit_code, monkeypatch):
    def find_model(**changes):
        stage = plan_stage(dev_every=7, **changes)
        build_stage(stage.tokens[0])
        return sft._find_format_1_model(stage)

    monkeypatch.setattr(settings, "FORMAT_1_EQUIVALENT_HASH", hash_value(hash_training_code()))
    original = build_stage(plan_stage())
    convert_to_format_1(original, "edited before training")
    assert find_model() is None
    convert_to_format_1(original, sft._FORMAT_1_CODE_HASH)
    assert find_model() == original
    assert find_model(seed=1) is None and find_model(row_count=5) is None
    edit_code("train/trainer.py", "adamw_torch_fused", "sgd")
    assert find_model() is None
    edit_code("train/trainer.py", '"sgd"', '"adamw_torch_fused"')
    assert find_model() == original
    (original.path / "model/model.safetensors").write_bytes(b"truncated")
    assert find_model() is None
