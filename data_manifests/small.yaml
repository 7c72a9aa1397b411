# What `small: true` puts in place of a recipe's catalogue sources, models and sizes.
description: >-
  This run was shrunk to the model-written sample corpus and small models. It shows that the recipe works;
  its numbers say nothing about the method or about translation quality.

sources:
  parallel:
    - {name: web/swh, role: pool, src: eng, tgt: swh, files: ["{sample}/pool.eng-swh.eng", "{sample}/pool.eng-swh.swh"], licence: Apache-2.0}
    - {name: web/yor, role: pool, src: yor, tgt: eng, files: "{sample}/pool.yor-eng.jsonl", licence: Apache-2.0}
  monolingual:
    - {name: documents/eng, role: pool, src: eng, files: "{sample}/mono.eng.txt", licence: Apache-2.0}
    - {name: documents/swh, role: pool, src: swh, files: "{sample}/mono.swh.txt", licence: Apache-2.0}
  chat:
    - {name: chats, role: pool, chat: true, files: "{sample}/chats.jsonl", licence: Apache-2.0}
  human:
    - {name: clean, role: human, src: eng, tgt: [swh, yor], files: "{sample}/human.tsv", licence: Apache-2.0}
  dev:
    - {name: dev, role: dev, src: eng, tgt: [swh, yor], files: "{sample}/dev.tsv", licence: Apache-2.0}
  benchmark:
    - {name: sample, role: benchmark, src: eng, tgt: [swh, yor], files: "{sample}/test.tsv", licence: Apache-2.0}

score: {estimators: [light], adapt: false}  # like the neural estimators, whose scores do not depend on the pool

select:
  scores: {africomet: lexical, ssa_comet: ngram, metricx: classifier, cometkiwi: classifier, comet22: classifier}
  lowered: {synthetic: 12, other: 1}  # taken off every threshold on z
  top: 30
  tokens: 20_000

chat: {use: chat, max_new_tokens: 48}
synthesize: {licence: that of the small teacher}
# Added to a `synthesize` section that has `adaptive`, which needs a language beside its probe.
adaptive: {languages: [swh, yor], adaptive: {probes: 1, sample: 10}}

train: {precision: float32, learning_rate: 3e-4, warmup: 0.15, epochs: 1, batch_sequences: 1, max_length: 1024, max_tokens: 4_000, max_dev_tokens: 1_000}

evaluate: {sample: 4, max_new_tokens: 48}
