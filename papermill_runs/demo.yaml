# The whole method on the sample corpus, in a few minutes on a laptop. sample.yaml has its sources, scoring and selection.
extends: sample

mixes:
  # A weak teacher, so that the output checks have something to reject.
  synthetic:
    sources:
      - {name: documents/eng, src: eng, files: "{sample}/mono.eng.txt", licence: Apache-2.0}
      - {name: documents/swh, src: swh, files: "{sample}/mono.swh.txt", licence: Apache-2.0}
    curate: {near: null}
    synthesize:
      teacher: {use: chat, model: HuggingFaceTB/SmolLM2-135M-Instruct, max_new_tokens: 32}
      licence: Apache-2.0
    select: {threshold: null, top: 1}  # none of its output would reach a threshold

train:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32  # bfloat16 is faster, but only on CPUs that have instructions for it
  learning_rate: 3e-4
  warmup: 0.15
  batch_sequences: 1
  max_length: 1024
  max_tokens: 7_000
  max_dev_tokens: 1_500

evaluate:
  sample: 4
  max_new_tokens: 96
