# The paper's mixes. A recipe names one under `mixes`, and what it writes there is merged over this.
# The estimators, the language identifier and the decontamination are the recipe's: paper.yaml has the paper's.

# Table 4. The paper does not state the threshold or N of this configuration. The counts suggest these.
open-source:
  sources:
    - {use: wmt22-african, pairs: all}
    - {use: mala, pairs: all}
    - {use: opus, pairs: all}
    - {use: fine-translations}
  select: {threshold: -0.5, top: 1_000_000, rules: [{src: eng, top: 1_500_000}]}

# Table 5. Its 136M English sentences in 19 languages are 2.6 billion pairs, hence the large units.
synthetic:
  sources: [{use: madlad-400}]
  synthesize: {teacher: {use: nllb, precision: int8_float16}, shard_rows: 500_000}
  select: {threshold: 0.68}

# The authors' own synthetic mix, which is already selected and has both directions.
released:
  sources: [{use: afrislm-synthetic}]
  curate: {filters: [], lid: none, cap: null, near: null}
  select: {by: none, bidirectional: false}

# Table 8: both directions, exact duplicates, test sentences, near duplicates.
human:
  sources: [{use: smoldoc}, {use: afridoc-mt}]
  curate: {filters: [], lid: none, cap: null, exact: global, near: null}
  select: {by: none}
  near: [{unit: tokens, scope: global, tokenizer: Qwen/Qwen3.5-2B}]

# Table 9.
afri-instruct:
  sources:
    - {use: african-ultrachat}
    - {use: african-alpaca}
    - {use: kakugo}
    - {use: aya}
    - {use: afri-code}
    - {use: afrisenti}
    - {use: masakhanews}
    - {use: xlsum}
    - {use: afriadr}
    - {use: afrixnli}
    - {use: afriqa}

# Table 10.
general-instruct:
  sources: [{use: smoltalk2}, {use: dolci}]

# Tables 11 and 12.
asia-europe:
  sources: [{use: opus-100}]
  curate: {filters: [copy], lid: none, cap: null, near: null}
  score: {estimators: [{use: cometkiwi, precision: bfloat16}], calibrate: false}
  select: {by: cometkiwi, strategy: mean, threshold: 0.6, only: {src: eng}}
  near: [{unit: chars}, {unit: tokens, scope: global, tokenizer: Qwen/Qwen3.5-2B}]

# Table 13.
afrinllb:
  sources: [{use: afrinllb}]
  curate: {filters: [], lid: none, cap: null, near: null}
  select: {by: none, bidirectional: false}
  near: [{unit: chars}]
