# The paper's central claim, at a scale that runs on two cores. docs/replication.md has the results.
description: >-
  Does z-filtered data train a better model than as many tokens of unfiltered data? English to Afrikaans, with the light
  estimators and a student of 1.4 million parameters that starts from random weights.

sources:
  - name: Autshumato
    role: pool
    src: eng
    tgt: afr
    files: ["{data}/autshumato/en_af/enaf_parallel.train.en.gz", "{data}/autshumato/en_af/enaf_parallel.train.af.gz"]
    licence: CC BY-NC-SA 2.5 ZA
  - name: NTREX
    role: human
    src: eng
    tgt: afr
    files: ["{data}/ntrex128/newstest2019-src.eng.txt", "{data}/ntrex128/newstest2019-ref.afr.txt"]
    licence: CC BY-SA 4.0
  - name: Flores dev
    role: dev
    src: eng
    tgt: afr
    files: ["{data}/flores200/dev/eng_Latn.dev", "{data}/flores200/dev/afr_Latn.dev"]
    licence: CC BY-SA 4.0
  - name: Flores devtest
    role: benchmark
    src: eng
    tgt: afr
    files: ["{data}/flores200/devtest/eng_Latn.devtest", "{data}/flores200/devtest/afr_Latn.devtest"]
    licence: CC BY-SA 4.0

# The settings with which the published results were obtained.
curate: {lid: learned}
score: {adapt: false}

select: {only: {src: eng}, threshold: null}

train:
  model: blank  # created by `afrislm blank`: pass its path with --set train.model=DIRECTORY
  precision: float32
  learning_rate: 2e-3
  warmup: 0.05
  epochs: 4
  batch_sequences: 2
  max_length: 1024
  dev_every: 2000

evaluate: {directions: [eng-afr], max_new_tokens: 128}

# A seed determines the order of the training examples, and the random sample of an unfiltered variant.
sweep:
  pool-0: {labels: {selection: unfiltered, budget: all}, train: {seed: 0}, select: {by: none}}
  pool-1: {labels: {selection: unfiltered, budget: all}, train: {seed: 1}, select: {by: none}}
  pool-2: {labels: {selection: unfiltered, budget: all}, train: {seed: 2}, select: {by: none}}
  random-2M-0: {labels: {selection: unfiltered, budget: 2M}, train: {seed: 0}, select: {by: none, tokens: 2_000_000, seed: 0}}
  random-2M-1: {labels: {selection: unfiltered, budget: 2M}, train: {seed: 1}, select: {by: none, tokens: 2_000_000, seed: 1}}
  random-2M-2: {labels: {selection: unfiltered, budget: 2M}, train: {seed: 2}, select: {by: none, tokens: 2_000_000, seed: 2}}
  z-2M-0: {labels: {selection: z, budget: 2M}, train: {seed: 0}, select: {tokens: 2_000_000}}
  z-2M-1: {labels: {selection: z, budget: 2M}, train: {seed: 1}, select: {tokens: 2_000_000}}
  z-2M-2: {labels: {selection: z, budget: 2M}, train: {seed: 2}, select: {tokens: 2_000_000}}
  random-1M-0: {labels: {selection: unfiltered, budget: 1M}, train: {seed: 0}, select: {by: none, tokens: 1_000_000, seed: 0}}
  random-1M-1: {labels: {selection: unfiltered, budget: 1M}, train: {seed: 1}, select: {by: none, tokens: 1_000_000, seed: 1}}
  random-1M-2: {labels: {selection: unfiltered, budget: 1M}, train: {seed: 2}, select: {by: none, tokens: 1_000_000, seed: 2}}
  z-1M-0: {labels: {selection: z, budget: 1M}, train: {seed: 0}, select: {tokens: 1_000_000}}
  z-1M-1: {labels: {selection: z, budget: 1M}, train: {seed: 1}, select: {tokens: 1_000_000}}
  z-1M-2: {labels: {selection: z, budget: 1M}, train: {seed: 2}, select: {tokens: 1_000_000}}
  reversed-1M-0: {labels: {selection: reversed z, budget: 1M}, train: {seed: 0}, select: {strategy: reversed, tokens: 1_000_000}}
  reversed-1M-1: {labels: {selection: reversed z, budget: 1M}, train: {seed: 1}, select: {strategy: reversed, tokens: 1_000_000}}
  reversed-1M-2: {labels: {selection: reversed z, budget: 1M}, train: {seed: 2}, select: {strategy: reversed, tokens: 1_000_000}}
