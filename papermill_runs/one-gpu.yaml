# The paper's method with its real models, on three languages and a small fraction of the data. Sized for a few hours on one
# GPU of 24 GB or more, by estimate only: it has not run on a GPU. `--dry-run` shows the hours.
extends: paper
description: Hausa, Swahili and Yoruba, with the paper's estimators, teacher and smallest student.

sources:
  - {use: smoldoc, role: human, languages: &three [hau, swh, yor]}
  - {use: flores-200, role: dev, languages: *three}
  - {use: flores-200, role: benchmark, languages: *three}

mixes:
  open-source:
    sources: [{use: wmt22-african, languages: *three, limit: 30_000}]
  synthetic:
    sources: [{use: madlad-400, languages: [eng, hau, swh, yor], limit: 3_000}]
    synthesize: {limit: 20_000, shard_rows: 20_000}
train_on: [open-source, synthetic]

train: {model: Qwen/Qwen3.5-0.8B, batch_sequences: 16, max_dev_tokens: 200_000}
evaluate: {metrics: [ssacomet, chrf++, rates]}
