"""MetricX-24's computation under transformers 4, one example at a time. Runs in the COMET environment."""

from functools import lru_cache

import torch
from neural_peers import serve_calls, time_function
from transformers import AutoTokenizer, MT5Config, MT5ForConditionalGeneration, T5ForConditionalGeneration

VOCABULARY_SIZE, SCORE_TOKEN = 250112, 250089


def _run_model(model, tokenizer, row, **options):
    text = "source: " + row[0] + " candidate: " + row[1] + (" reference: " + row[2] if len(row) == 3 else "")
    ids = tokenizer(text, max_length=1536, truncation=True)["input_ids"][:-1]
    with torch.no_grad():
        return model(torch.tensor([ids]), decoder_input_ids=torch.tensor([[0]]), use_cache=False, **options)


def _score_rows(model, tokenizer, rows):
    return [_run_model(model, tokenizer, row).logits[0, 0, SCORE_TOKEN].clamp(0, 25).item() for row in rows]


def build_model(directory, tokenizer, rows, shape=None, trained=None, **save_options):
    """Save an untied mT5 with the real vocabulary size: random at `shape`, or with the weights of the T5 `trained`."""
    torch.manual_seed(0)
    if trained:
        t5 = T5ForConditionalGeneration.from_pretrained(trained)
        names = ("d_model", "d_kv", "d_ff", "num_layers", "num_decoder_layers", "num_heads")
        shape = {name: getattr(t5.config, name) for name in names}
    with torch.device("meta"):
        model = MT5ForConditionalGeneration(MT5Config(vocab_size=VOCABULARY_SIZE, tie_word_embeddings=False, **shape))
    model.to_empty(device="cpu").eval().encoder.embed_tokens = model.decoder.embed_tokens = model.shared
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.data.uniform_(0.5, 1.5)
        else:
            limit = 2.0 if "bias" in name or "shared" in name else weight.shape[1] ** -0.5
            weight.data.uniform_(-limit, limit)
    if trained:
        for name, weight in t5.named_parameters():
            model.get_parameter(name).data[: len(weight)] = weight.data
    # Fit the score's row so that `rows` get scores with a mean of 10 and a standard deviation of 3.
    tokenizer, output = AutoTokenizer.from_pretrained(tokenizer), model.lm_head.weight.data[SCORE_TOKEN]
    runs = [_run_model(model, tokenizer, row, output_hidden_states=True) for row in rows]
    states = torch.stack([run.decoder_hidden_states[-1][0, 0] for run in runs])
    mean_direction = states.mean(0) / states.mean(0).square().sum()
    output -= (states @ output).mean() * mean_direction
    output.copy_(output * 3 / (states @ output).std() + 10 * mean_direction)
    model.save_pretrained(directory, **save_options)


@lru_cache(1)
def _load_model(directory, tokenizer):
    model = MT5ForConditionalGeneration.from_pretrained(directory).eval()
    assert not torch.equal(model.lm_head.weight[SCORE_TOKEN], model.shared.weight[SCORE_TOKEN])
    return model, AutoTokenizer.from_pretrained(tokenizer)


def predict_scores(directory, tokenizer, inputs):
    """Return the scores of each list of rows in `inputs`."""
    loaded = _load_model(directory, tokenizer)
    return [_score_rows(*loaded, rows) for rows in inputs]


def time_prediction(directory, tokenizer, rows):
    loaded = _load_model(directory, tokenizer)
    return time_function(lambda: _score_rows(*loaded, rows))


def time_output_matrix(directory, tokenizer):
    """Return the seconds that applying the full output matrix takes for one row."""
    model, _ = _load_model(directory, tokenizer)
    with torch.no_grad():
        return time_function(lambda: model.lm_head(torch.ones(1, 1, model.config.d_model)), repeats=5)[0]


if __name__ == "__main__":
    serve_calls(globals())
