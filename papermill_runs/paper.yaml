# The paper's final recipe (§5.4), for its three sizes. The other paper recipes extend this one, so they all share
# the curated data, the synthetic data and the scores. docs/paper-recipes.md lists the assumptions.
description: TranslatePsy-AfriSLM, trained on the synthetic, instruction and Asia-Europe mixes.

sources:
  - {use: smoldoc, role: human}
  - {use: afridoc-mt, role: human}
  - {use: flores-200, role: dev}
  - {use: flores-200, role: benchmark, languages: [africa, africa-ood, asia-europe]}
  - {use: bouquet, role: benchmark, languages: [africa, africa-ood, asia-europe]}
  - {use: smolsent, role: benchmark, languages: [africa, africa-ood, es]}  # of Asia-Europe, only Spanish
  # Appendix A.6: every language and split is excluded from the training data.
  - {use: flores-200, role: benchmark, languages: all, split: all, evaluate: false}
  - {use: bouquet, role: benchmark, languages: all, split: all, evaluate: false}
  - {use: smolsent, role: benchmark, languages: all, evaluate: false}
  - {use: wmt24pp, role: benchmark, languages: all, evaluate: false}

curate:
  lid: paper
  decontamination: {tokenizer: Qwen/Qwen3.5-2B}

score:
  estimators: [{use: paper, precision: bfloat16}]
  borrow: eng-{tgt}  # assumed: the paper does not say how it calibrates African-to-African pairs

mixes: [open-source, synthetic, human, afri-instruct, general-instruct, asia-europe, afrinllb]
train_on: [synthetic, afri-instruct, general-instruct, asia-europe]

train: {model: Qwen/Qwen3.5-2B}

evaluate:
  metrics: [comet22, ssacomet, metricx, chrf++, rates]

sweep:
  0.8B: {labels: {size: 0.8B}, train: {model: Qwen/Qwen3.5-0.8B}}
  2B: {labels: {size: 2B}, train: {model: Qwen/Qwen3.5-2B}}
  4B: {labels: {size: 4B}, train: {model: Qwen/Qwen3.5-4B}}
