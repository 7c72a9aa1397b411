"""The private library APIs that `afrislm.train.trainer` adapts still exist."""

from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer
from trl import SFTTrainer


def test_trl_sends_telemetry_through_the_overridden_method():
    assert callable(SFTTrainer._send_telemetry)


def test_transformers_layers_have_the_checkpoint_cache_flag():
    assert LlamaDecoderLayer._can_checkpoint_with_cache is Qwen3_5DecoderLayer._can_checkpoint_with_cache is False


def test_deepspeed_has_the_optimizer_state_hook_and_the_op_registry(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")  # DeepSpeed reads this on import
    import deepspeed
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    assert callable(DeepSpeedZeroOptimizer._lazy_init_hp_params_optimizer_state)
    assert "deepspeed_shm_comm" in deepspeed.ops.__compatible_ops__
