# The whole method on real public corpora, without a GPU: afrislm run cpu --set data=DIRECTORY
# docs/data.md lists where to download the files.
description: >-
  The whole pool is curated and scored with the light estimators. The student is far smaller than the paper's
  and sees a sliver of the mix, so its scores are not comparable with the paper's.

sources:
  - name: WebCrawl
    role: pool
    src: eng
    tgt: [amh, hau, ibo, lin, nya, orm, yor]
    files:
      - "{data}/webcrawl-african/African_English_parallel_corpora/webcrawl-african-{tgt}-eng.eng"
      - "{data}/webcrawl-african/African_English_parallel_corpora/webcrawl-african-{tgt}-eng.{tgt}"
    licence: CC BY-NC-SA 4.0
  - name: WebCrawl/tsn
    role: pool
    src: eng
    tgt: tsn
    files:
      - "{data}/webcrawl-african/African_English_parallel_corpora/webcrawl-african-tsn-eng.eng.gz"
      - "{data}/webcrawl-african/African_English_parallel_corpora/webcrawl-african-tsn-eng.tsn.gz"
    licence: CC BY-NC-SA 4.0
  - name: Autshumato/afr-train
    role: pool
    src: eng
    tgt: afr
    files: ["{data}/autshumato/en_af/enaf_parallel.train.en.gz", "{data}/autshumato/en_af/enaf_parallel.train.af.gz"]
    licence: CC BY-NC-SA 2.5 ZA
  - name: Autshumato/afr-dev
    role: pool
    src: eng
    tgt: afr
    files: ["{data}/autshumato/en_af/enaf_parallel.dev.en.gz", "{data}/autshumato/en_af/enaf_parallel.dev.af.gz"]
    licence: CC BY-NC-SA 2.5 ZA
  - name: Autshumato/nso
    role: pool
    src: eng
    tgt: nso
    files: ["{data}/autshumato/en_nso/ennso_parallel.train.en.gz", "{data}/autshumato/en_nso/ennso_parallel.train.nso.gz"]
    licence: CC BY-NC-SA 2.5 ZA
  - name: Autshumato/tsn
    role: pool
    src: eng
    tgt: tsn
    files: ["{data}/autshumato/en_tn/entn_parallel.dev.en.gz", "{data}/autshumato/en_tn/entn_parallel.dev.tn.gz"]
  - name: Autshumato/zul
    role: pool
    src: eng
    tgt: zul
    files: ["{data}/autshumato/en_zu/enzu_parallel.en.gz", "{data}/autshumato/en_zu/enzu_parallel.zu.gz"]

  - name: NTREX
    role: human
    src: eng
    tgt: [afr, amh, hau, ibo, nya, orm, tsn, yor, zul]
    files: ["{data}/ntrex128/newstest2019-src.eng.txt", "{data}/ntrex128/newstest2019-ref.{tgt}.txt"]
    licence: CC BY-SA 4.0
  # The file that NTREX labels as Sepedi is in Southern Sotho, and TICO-19 and MAFAND have none.
  - name: Autshumato eval
    role: human
    src: eng
    tgt: nso
    files: ["{data}/autshumato/autshumato_eval_set/english.txt", "{data}/autshumato/autshumato_eval_set/sepedi.txt"]
  - {name: TICO-19, role: human, src: eng, tgt: [ha, om, zu], files: "{data}/tico19/TM/all.en-{tgt}.tmx.zip", licence: CC0 1.0}
  - {name: TICO-19/ln, role: human, src: eng, tgt: ln, files: "{data}/tico19/TM/all.en-ln.tmx", licence: CC0 1.0}
  - name: TICO-19/am
    role: human
    src: eng
    tgt: am
    files: ["{data}/tico19/moses/en-am/tico19-test.en", "{data}/tico19/moses/en-am/tico19-test.am"]
    licence: CC0 1.0
  - name: MAFAND/train
    role: human
    src: eng
    tgt: [hau, ibo, tsn, yor, zul]
    files: ["{data}/mafand/text_files/en-{tgt}/train.en", "{data}/mafand/text_files/en-{tgt}/train.{tgt}"]
    licence: CC BY-NC 4.0
  - name: MAFAND/dev
    role: human
    src: eng
    tgt: [amh, hau, ibo, nya, tsn, yor, zul]
    files: ["{data}/mafand/text_files/en-{tgt}/dev.en", "{data}/mafand/text_files/en-{tgt}/dev.{tgt}"]
    licence: CC BY-NC 4.0

  - name: Flores dev
    role: dev
    src: eng
    tgt: &flores [afr_Latn, amh_Ethi, gaz_Latn, hau_Latn, ibo_Latn, lin_Latn, nso_Latn, nya_Latn, tsn_Latn, yor_Latn, zul_Latn]
    files: ["{data}/flores200/dev/eng_Latn.dev", "{data}/flores200/dev/{tgt}.dev"]
    licence: CC BY-SA 4.0
  - name: Flores devtest
    role: benchmark
    src: eng
    tgt: *flores
    files: ["{data}/flores200/devtest/eng_Latn.devtest", "{data}/flores200/devtest/{tgt}.devtest"]
    licence: CC BY-SA 4.0

score:
  estimators: [light]

select:
  threshold: 0
  top: 2000

train:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: float32  # bfloat16 is faster, but only on CPUs that have instructions for it
  learning_rate: 1e-4
  warmup: 0.15
  batch_sequences: 1
  max_length: 1536
  max_tokens: 40_000
  max_dev_tokens: 5_000

evaluate:
  sample: 4
  max_new_tokens: 160
