# The paper's final recipe with all approximations. Its synthetic mix is not the paper's: it omits about a tenth of the rows from English
# sentences, and the report measures how many. docs/paper-recipes.md lists the differences.
extends: paper
description: TranslatePsy-AfriSLM, with adaptive fan-out, the PyTorch teacher and approximate lazy scoring.

score: {recall: 0.99}

mixes:
  synthetic:
    synthesize:
      teacher: {use: nllb, engine: torch, precision: float16}
      # The sample is 0.15% of the English sentences, which measures recall even in languages that keep few rows.
      adaptive: {recall: 0.9, probes: [hau, swh, zul], sample: 200_000}

sweep:
  0.8B: {labels: {size: 0.8B}, train: {model: Qwen/Qwen3.5-0.8B}}
  2B: {labels: {size: 2B}, train: {model: Qwen/Qwen3.5-2B}}
  4B: {labels: {size: 4B}, train: {model: Qwen/Qwen3.5-4B}}
