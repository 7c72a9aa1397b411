"""Builds, trains, saves, loads and runs models with unbabel-comet 2.2.7. Runs in the COMET environment."""

import json
from functools import lru_cache
from pathlib import Path

import pandas as pd
import pytorch_lightning as lightning
import torch
import yaml
from comet import load_from_checkpoint
from comet.models import str2model
from neural_peers import search_batch_size, serve_calls, time_function
from transformers import XLMRobertaConfig, XLMRobertaModel


def to_samples(rows):
    return [dict(zip(("src", "mt", "ref"), row, strict=False)) for row in rows]


def write_tiny_encoder(directory, xlmr):
    """Write a small random XLM-R. Its tokenizer is the real one without the rare pieces, so that it loads quickly."""
    tokenizer = json.loads(Path(xlmr, "tokenizer.json").read_text())
    *pieces, mask = tokenizer["model"]["vocab"]
    kept = [piece for rank, piece in enumerate(pieces) if rank < 6000 or (len(piece[0]) == 1 and piece[0] < "\u2100")]
    tokenizer["model"]["vocab"], tokenizer["added_tokens"][-1]["id"] = [*kept, mask], len(kept)
    shape = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 64}
    shape["max_position_embeddings"] = 194  # faster, and tests that the length limit is read from the config
    config = XLMRobertaConfig.from_pretrained(xlmr, vocab_size=len(kept) + 1, initializer_range=0.2, **shape)
    torch.manual_seed(0)
    model = XLMRobertaModel(config)
    for parameter in model.parameters():  # biases and norms too, which start as constants
        parameter.data += torch.randn_like(parameter) / 20
    model.save_pretrained(directory)
    Path(directory, "tokenizer.json").write_text(json.dumps(tokenizer))


def rescale_head(model, rows):
    """Rescale the head so that the standard deviation on `rows` is 1 for its hidden units and 0.2 for its output."""

    def rescale_linear(linear, inputs):
        outputs = torch.nn.functional.linear(inputs[0], linear.weight)
        std, centre = (0.2, 0.6) if linear.out_features == 1 else (1.0, 0.0)
        factor = std / outputs.std(0).mean()
        linear.weight *= factor
        linear.bias.copy_(centre - factor * outputs.mean(0))

    linears = [module for module in model.estimator.modules() if isinstance(module, torch.nn.Linear)]
    hooks = [linear.register_forward_pre_hook(rescale_linear) for linear in linears]
    with torch.no_grad():
        model.eval().predict_step(model.prepare_for_inference(to_samples(rows)))
    for hook in hooks:
        hook.remove()


def train_model(directory, kind, settings, rows, hparams_overrides=None, scalars=None):
    """Save a briefly trained model. `hparams_overrides` affects only hparams.yaml. `scalars` set the layer mix."""
    lightning.seed_everything(0)
    Path(directory, "checkpoints").mkdir(parents=True)
    table = pd.DataFrame(to_samples(rows)).assign(score=[index / len(rows) for index in range(len(rows))])
    table.assign(pos=table.ref, neg=table.mt).to_csv(file := f"{directory}/train.csv")
    model = str2model[kind](train_data=[file], **settings)
    if model.layerwise_attention:
        for index, scalar in enumerate(model.layerwise_attention.scalar_parameters):
            scalar.data[0] = scalars[index] if scalars else torch.randn(()) / 3
        model.layerwise_attention.gamma.data[0] = 1.3
    training = model.read_training_data(file)
    loader = torch.utils.data.DataLoader(training, 4, collate_fn=lambda batch: model.prepare_sample(batch, "fit"))
    trainer_options = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    # Word-level training calls .cuda(), so such a model is saved as built.
    steps = 0 if settings.get("word_level_training") or kind == "xcomet_metric" else 3
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, limit_val_batches=0, **trainer_options)
    trainer.fit(model, loader)
    if hasattr(model, "estimator"):
        rescale_head(model, rows)
    trainer.save_checkpoint(f"{directory}/checkpoints/model.ckpt")
    Path(directory, "hparams.yaml").write_text(
        yaml.safe_dump({**model.hparams, "class_identifier": kind, **(hparams_overrides or {})})
    )


@lru_cache(1)
def _load_predictor(directory):
    model = load_from_checkpoint(f"{directory}/checkpoints/model.ckpt")
    return lambda rows, size: model.predict(to_samples(rows), batch_size=size, gpus=0, progress_bar=False).scores


def predict_scores(directory, inputs):
    """Return the scores of each list of rows in `inputs`."""
    run = _load_predictor(directory)
    return [run(rows, 2) for rows in inputs]


def find_batch_size(directory, rows):
    """Return the batch size at which `comet.predict` is fastest on `rows`."""
    run = _load_predictor(directory)
    run(rows[:4], 4)
    seconds, _ = search_batch_size(lambda size: run(rows, size), start=4)
    return min(seconds, key=seconds.get)


def time_prediction(directory, rows, batch_size):
    return time_function(lambda: _load_predictor(directory)(rows, batch_size))


if __name__ == "__main__":
    serve_calls(globals())
