# What `afrislm run --dry-run` assumes until the store holds a comparable measurement. No result depends on this file.

# Rows per second on one H100. A rate with `parameter_billions` is scaled to models of other sizes. One with `measured: true` comes from a
# benchmark on that GPU. The others are a count of arithmetic, divided by `gpu_speed`.
gpu_rates:
  # Pairs, by `engine`: NLLB-3.3B with a beam of 3, on 33 tokens in and 33 out. `torch` is assumed to be twice as fast.
  teacher:
    ctranslate2: {per_second: 92, parameter_billions: 3.3, measured: false}
    torch: {per_second: 184, parameter_billions: 3.3, measured: false}
  # One direction of a pair, 66 tokens. Any other estimator takes africomet's rate, divided by its `cost`.
  estimator:
    africomet: {per_second: 4_900, measured: false}
    ssa_comet: {per_second: 4_900, measured: false}
    metricx: {per_second: 1_090, measured: false}
  # Examples of 131 tokens, for Qwen3.5-0.8B.
  training:
    student: {per_second: 238, parameter_billions: 0.8, measured: false}

# Of the sentences of a mix with English and other documents, until they are curated: 136M of the paper's 196M.
english_fraction: 0.69
# Of the English sentences, those that adaptive fan-out forwards, until its cut is fitted (docs/synthesis.md, "Adaptive fan-out").
forwarded_fraction: 0.35

# Bytes of a source file for each row: 3.76 GB for 10M pairs (docs/curation.md, "Scale").
source_row_bytes: 376
# Rows of a source whose size is not known before it is downloaded. The paper caps a language pair at 5M,
# and a Flores split has about 1,000 rows. The figures for human data and conversations are guesses.
unknown_rows: {pool: 5_000_000, chat: 50_000, human: 20_000, dev: 1_000, benchmark: 1_000}

# Operations per second, in billions, for what has no rate above. The GPU is an H100 at about a fifth of its bfloat16 peak, as short sentences
# leave it idle for much of the time. The core is a round figure for float32 products on a recent processor.
gpu_speed: 200_000
core_speed: 50
# The total `cost` of the paper's three estimators. For other estimators, such as `embedding`, the scoring stages'
# `parameter_billions` is scaled by their total cost over this.
paper_estimator_cost: 11.2

# A measurement is used only where these parameters, of the stage and of all before it, are the same.
match_keys: [model, precision, estimators, sieves, lid, translator, teacher, system, scorer]
# The stage's own parameters must be the same too, except these.
ignored_keys: [name, title, description, sources, origins, languages, monolingual, directions, borrowed, test_sets, sample,
  seed, cap, limit, epochs, max_tokens, learning_rate, warmup]

# The rates of each kind of stage, per input row:
#   input_kinds               it processes the rows of its nearest dependencies of these kinds. Default: its largest input
#   input_limits              the parameters that limit those rows, each with a multiplier: a number, or the count of
#                             language `pairs`, `directions` or `sources`
#   output_limits             the same, for its output rows
#   output_ratio              output rows
#   bytes                     disk space
#   model_bytes               disk space per model parameter, independent of the rows
#   seconds                   core-seconds, if it runs no model
#   operations_per_parameter  if it runs a model: 2 per token of a forward pass
#   computed_fraction         the fraction of that work that is not skipped
#   parameter_billions        the model's size, unless its files or its name (Qwen3.5-2B) give it
# Unlisted kinds and omitted keys have these defaults.
default: {output_ratio: 1, bytes: 200, seconds: 2.0e-5, operations_per_parameter: 260, parameter_billions: 1}

kinds:
  # Curation took 38 core-microseconds and 654 bytes a row in all (docs/curation.md, "Scale").
  # Its division among these stages is a guess, and so are the fractions of rows that they keep.
  read: {seconds: 4.0e-6, bytes: 190}
  audit: {seconds: 1.0e-4, bytes: 1, parameter_billions: 0.1}
  # With a neural identifier of AfroLID's size, both sides of a pair: 66 tokens.
  clean: {input_kinds: [read, synthesize], output_ratio: 0.85, output_limits: {cap: pairs}, seconds: 1.9e-5, bytes: 240, operations_per_parameter: 132, parameter_billions: 0.1}
  dedup: {input_kinds: [clean], output_ratio: 0.8, seconds: 3.0e-6, bytes: 4}
  sketch: {input_kinds: [dedup], seconds: 6.0e-6, bytes: 40}
  link: {input_kinds: [dedup], seconds: 3.0e-6, bytes: 2}
  confirm: {input_kinds: [dedup], seconds: 2.0e-6, bytes: 2}
  curate: {input_kinds: [clean], output_ratio: 0.75, seconds: 5.0e-6, bytes: 230}

  # The paper's three estimators read 66 tokens in each of two directions. Without their embeddings they have about
  # 2 billion parameters together. `light` scored 245,000 rows a second on two cores; storing them is assumed to double that.
  calibrate: {input_kinds: [curate], seconds: 2.0e-4, bytes: 100, operations_per_parameter: 264, parameter_billions: 2}
  score: {input_kinds: [curate], input_limits: {sample: pairs}, seconds: 1.6e-5, bytes: 140, operations_per_parameter: 264, parameter_billions: 2}
  # The scores of its sample are cached. It adds at most one negative for every five pairs of a full sample.
  negatives: {input_kinds: [curate], input_limits: {sample: pairs}, seconds: 1.6e-5, bytes: 170, operations_per_parameter: 264, parameter_billions: 2, computed_fraction: 0.2}
  # Lazy scoring did 1.4 to 2.7 times less work (docs/benchmarks.md, "Lazy scoring").
  sieve: {input_kinds: [curate], seconds: 3.2e-5, bytes: 140, operations_per_parameter: 264, parameter_billions: 2, computed_fraction: 0.5}
  # Two directions of each pair, of which 15% are assumed to pass a numeric threshold. An example has 131 tokens.
  select: {input_kinds: [curate], output_ratio: 0.3, output_limits: {selection.top: directions, selection.tokens: 0.0076}, seconds: 2.0e-6, bytes: 8}
  measure: {input_kinds: [curate], seconds: 1.0e-4, bytes: 40}
  # A conversation is assumed to be five times as long as a pair.
  chats: {output_ratio: 0.95, seconds: 2.0e-4, bytes: 1000}
  mix: {input_kinds: [select, chats], seconds: 1.0e-5, bytes: 190}

  # NLLB-3.3B on 33 tokens in and 33 out, each through half of the model, with a beam of 3, and decoding assumed to reach
  # a fifth of the speed above. A row is a translated pair.
  synthesize: {input_kinds: [curate], bytes: 193, operations_per_parameter: 660, parameter_billions: 3.3}
  route: {input_kinds: [score], seconds: 2.0e-6, bytes: 8}

  tokenize: {input_kinds: [mix], seconds: 1.0e-4, bytes: 300}
  # 131 tokens an example, at 8 operations each with gradient checkpointing. The disk is the model and a checkpoint.
  train: {input_kinds: [mix], input_limits: {training.max_tokens: 0.0076}, bytes: 0, model_bytes: 16, operations_per_parameter: 1050}
  # A sentence of one direction: 131 tokens, with decoding at a fifth of the speed above.
  translate: {input_kinds: [read], bytes: 300, operations_per_parameter: 1300}
  # Three neural metrics, as large as the estimators, on a source, a translation and a reference: 100 tokens.
  evaluate: {input_kinds: [translate], seconds: 1.0e-3, bytes: 200, operations_per_parameter: 200, parameter_billions: 2}
  report: {seconds: 2.0e-6, bytes: 0}
