import json

import pytest
import torch
from safetensors import safe_open

from afrislm.translate.models import load_model, load_prompt_encoder, save_model
from afrislm.translate.untrained import save_tiny_qwen


@pytest.mark.parametrize("has_head", [False, True])
def test_saved_config_declares_only_the_mtp_layers_that_it_has(tmp_path, has_head):
    config_file = save_tiny_qwen(tmp_path / "base") / "config.json"
    config = json.loads(config_file.read_text())
    config["text_config"]["mtp_num_hidden_layers"] = 1  # as in the published checkpoints
    config_file.write_text(json.dumps(config))
    prompts = load_prompt_encoder(str(config_file.parent))
    model = load_model(str(config_file.parent), prompts)
    assert model.config.mtp_num_hidden_layers == 1
    if has_head:
        model.mtp = torch.nn.Linear(2, 2)
    save_model(model, prompts.tokenizer, tmp_path / "saved", save_original_format=False)
    with safe_open(tmp_path / "saved/model.safetensors", "pt") as weights:
        assert ("mtp.weight" in list(weights.keys())) == has_head
    assert json.loads((tmp_path / "saved/config.json").read_text())["mtp_num_hidden_layers"] == int(has_head)
