# A starting point for your own language and files. `afrislm start` copies it as recipe.yaml, for: afrislm run recipe.yaml
# Unedited, it reads the sample corpus. docs/your-language.md is a worked example, and docs/recipes.md explains every key.
languages:
  - {code: yor, name: Yoruba, script: Latn}  # only needed for a language that is not in the paper

sources:
  # One bilingual file (TSV, CSV, xlsx, TMX, JSON Lines, …), or two line-aligned ones. Paths are relative to this file.
  - {name: web, role: pool, src: yor, tgt: eng, files: "{sample}/pool.yor-eng.jsonl", licence: Apache-2.0}
  # At least 100 good translations, preferably a few hundred. They calibrate the scores.
  - {name: trusted, role: human, src: eng, tgt: yor, files: "{sample}/human.tsv"}
  - {name: dev, role: dev, src: eng, tgt: yor, files: "{sample}/dev.tsv"}
  - {name: test, role: benchmark, src: eng, tgt: yor, files: "{sample}/test.tsv"}
  # With only one file of good pairs, replace the four sources above with a range of it for each role:
  # - {name: train, role: pool, src: eng, tgt: yor, files: all.xlsx, share: [0, 0.5]}
  # - {name: trusted, role: human, src: eng, tgt: yor, files: all.xlsx, share: [0.5, 0.7]}
  # - {name: dev, role: dev, src: eng, tgt: yor, files: all.xlsx, share: [0.7, 0.8]}
  # - {name: test, role: benchmark, src: eng, tgt: yor, files: all.xlsx, share: [0.8, 1]}

score:
  estimators: [light]  # or `paper`, with a GPU

select:
  threshold: auto  # separates translations from misaligned pairs; or a number, where 0 is the median trusted pair

train:
  model: Qwen/Qwen3.5-0.8B  # without a GPU, try HuggingFaceTB/SmolLM2-135M-Instruct with `precision: float32`
  batch_sequences: 2  # the paper's 256 would put a small corpus into a single step

evaluate:
  metrics: [chrf++, rates]
