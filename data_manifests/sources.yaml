# The paper's data sets. docs/sources.md describes the keys, and states which layouts were verified on real files.

# Parallel (§3.1)

wmt22-african:
  title: WMT22 African, mined from the web
  kind: parallel
  repo: allenai/wmt22_african
  licence: ODC-By-1.0
  path: wmt22_african_{src}-{tgt}.gz
  layout: {format: tsv, quoting: none, header: 0}
  columns: [1, 2]
  order: alphabetical
  has: [eng, afr, amh, hau, ibo, kin, lin, lug, nso, nya, orm, sna, som, swh, tsn, wol, xho, yor, zul]
  languages: africa
  between:
    - [hau, ibo, kin, lug, nso, nya, orm, sna, som, swh, tsn, xho, yor, zul]
    - [amh, nya, orm, sna, som, swh, tsn, xho, yor, zul]
    - [afr, som]
    - [som, wol]

mala:
  title: MaLA bilingual translation corpus
  kind: parallel
  repo: MaLA-LM/mala-bilingual-translation-corpus
  licence: ODC-By-1.0
  path: "{src}-{tgt}/*.parquet"
  columns: [src_text, tgt_text]
  order: both
  sparse: true
  codes: nllb
  has: [africa, africa-ood]
  spelt:
    swh: [swh_Latn, swa_Latn]
    gaz: [gaz_Latn, orm_Latn]
    plt: [plt_Latn, mlg_Latn]
    aka: [aka_Latn, twi_Latn]
  languages: africa
  between: [[africa, africa-ood]]

opus:
  title: Every corpus of OPUS
  kind: parallel
  opus: https://opus.nlpl.eu/opusapi
  licence: various, some non-commercial
  path: "{src}-{tgt}/*.zip"
  layout: {format: lines}
  without: [flores, ntrex, bouquet, smol, wmt24]  # exclude test sets, in case the API lists them
  order: alphabetical
  sparse: true
  codes: iso1
  spelt: {pcm: pcm, nso: nso, mos: mos, ktu: ktu, aka: [ak, tw]}
  languages: africa
  between: [[africa, africa-ood]]

fine-translations:
  title: FineTranslations, web documents translated into English by a model
  kind: parallel
  repo: HuggingFaceFW/finetranslations
  licence: ODC-By-1.0
  path: data/{lang}/*.parquet
  columns: [og_chunks, translated_chunks]
  documents: true
  order: to_english
  sparse: true
  codes: nllb
  has: [africa, africa-ood]
  spelt: {aka: twi_Latn, pcm: pcm_Latn}
  languages: africa

# Monolingual (§3.1)

madlad-400:
  title: MADLAD-400, the clean split of its first release
  kind: monolingual
  repo: allenai/MADLAD-400
  licence: ODC-By-1.0
  path: data/{lang}/{lang}_{split}_*.jsonl.gz
  splits: clean
  columns: text
  escaped: true
  codes: madlad
  languages: [eng, africa]
  sample: {eng: 3600000}

# Human (A.2)

smoldoc:
  title: SmolDoc, flattened to sentences
  kind: parallel
  repo: google/smol
  revision: 43939e46fd7a708726df6ed9a23a980ab9806545
  licence: CC-BY-4.0
  path: smoldoc/en_{lang}.jsonl
  columns: [srcs, trgs]
  codes: smol
  has: [africa, africa-ood]
  spelt: {ary: ar-MA}
  languages: [africa, pcm, ary]

afridoc-mt:
  title: AfriDoc-MT, health and technology
  kind: parallel
  repo: masakhane/AfriDocMT
  licence: CC-BY-NC-SA-3.0
  config: [health, tech]
  optional_config: tech  # its owners withdrew it on GitHub
  splits: [train, validation, test]
  dev: validation
  test: test
  columns: ["{src}", "{tgt}"]
  has: [en, am, ha, sw, yo, zu]
  between: [[am, ha, sw, yo, zu]]

# The baseline (A.5), Asia-Europe (A.4) and the authors' own mix

afrinllb:
  title: AfriNLLB's training data
  kind: parallel
  repo: AfriNLP/AfriNLLB-train
  licence: CC-BY-NC-4.0
  columns: [source, target]
  where: {src_lang: "{src}", tgt_lang: "{tgt}"}
  order: both
  sparse: true
  codes: nllb
  has: [afr, amh, hau, ibo, lin, som, swh, wol, yor, zul, arb, fra, por, spa]
  spelt: {arz: arz_Arab}
  pairs: all
  between: [[fra, lin], [fra, wol]]

opus-100:
  title: OPUS-100
  kind: parallel
  repo: Helsinki-NLP/opus-100
  licence: various, some non-commercial
  config: "{src}-{tgt}"
  columns: ["translation.{src}", "translation.{tgt}"]
  order: alphabetical
  codes: opus100

afrislm-synthetic:
  title: The authors' released synthetic mix
  kind: parallel
  repo: qvac/TranslatePsy-AfriSLM-Synthetic-Mix
  licence: CC-BY-NC-4.0
  path: data-*.arrow
  columns: [source, target]
  where: {source_lang: "{src}", target_lang: "{tgt}"}
  grouped: true
  order: both
  has: [English, Afrikaans, Amharic, Hausa, Igbo, Kinyarwanda, Lingala, Luganda, Malagasy, Nyanja, Oromo, Shona, Somali,
        Southern Sotho, Swahili, Tswana, Wolof, Xhosa, Yoruba, Zulu]

# Afri-Instruct (A.3, Table 9). The system prompts are the authors'.

african-ultrachat:
  title: African UltraChat
  kind: chat
  repo: masakhane/african-ultrachat
  licence: MIT
  splits: [train, test]
  where: {language: "{lang}"}
  has: [Amharic, Hausa, Igbo, Kinyarwanda, Sesotho, Shona, Somali, Swahili, Xhosa, Yoruba, Zulu]
  turns: {messages: messages, system: &helpful You are a helpful assistant.}

african-alpaca:
  title: Alpaca, translated by a model
  kind: chat
  repo: masakhane/african-translated-alpaca
  licence: CC-BY-NC-4.0
  path: train/{lang}.json
  has: [afr, amh, ibo, kin, lin, lug, nya, plt, sna, som, sot, swh, wol, xho, yor, zul, gaz]
  languages: [afr, amh, ibo, kin, lin, lug, nya, plt, sna, som, sot, swh, wol, xho, yor, zul]
  turns: {user: ["{instruction}", "{input}"], assistant: "{output}", system: *helpful}

kakugo:
  title: Kakugo
  kind: chat
  repo: ptrdvn/kakugo-{lang}
  licence: Apache-2.0
  has: [amh, hau, ibo, kin, nya, plt, sna, sot, swa, xho, yor, zul]
  turns: {messages: messages, system_column: system}

aya:
  title: Aya, in all its languages
  kind: chat
  repo: CohereLabs/aya_dataset
  licence: Apache-2.0
  turns: {user: "{inputs}", assistant: "{targets}", system: *helpful}

afri-code:
  title: Afri-Code
  kind: chat
  repo: michsethowusu/Code-170k-{lang}
  licence: Apache-2.0
  has: [afrikaans, amharic, hausa, igbo, kinyarwanda, lingala, luganda, malagasy, oromo, sesotho, shona, somali, swahili,
        tswana, wolof, xhosa, yoruba, zulu]
  cap: 30000
  seed: 42
  turns: {messages: conversations, system: *helpful}

afrisenti:
  title: AfriSenti
  kind: chat
  repo: shmuhammad/AfriSenti-twitter-sentiment
  revision: refs/convert/parquet
  licence: CC-BY-4.0
  seen: true
  data_dir: "{lang}"
  splits: [train, validation, test]
  release: {path: "{lang}/{split}.tsv", splits: [train, dev, test]}
  has: [amh, hau, ibo, kin, orm, pcm, swa, yor]
  turns:
    user: "{tweet}"
    assistant: "{label}"
    labels: [positive, neutral, negative]
    system: >-
      You are a sentiment classifier. Analyze the sentiment of the given text and respond with exactly one word:
      positive, negative, or neutral.

masakhanews:
  title: MasakhaNEWS, as headline writing
  kind: chat
  repo: masakhane/masakhanews
  revision: refs/convert/parquet
  licence: CC-BY-NC-4.0
  seen: true
  data_dir: "{lang}"
  splits: [train, validation, test]
  release: {path: "{lang}/{split}.tsv", splits: [train, dev, test], layout: {quoting: csv}}
  has: [amh, hau, ibo, lin, lug, orm, pcm, sna, som, swa, xho, yor]
  turns:
    user: "{text}"
    assistant: "{headline}"
    system: >-
      You are a news editor. Given a news article, generate a concise and informative headline that captures the main
      point of the article.

xlsum:
  title: XL-Sum
  kind: chat
  repo: csebuetnlp/xlsum
  revision: refs/convert/parquet
  licence: CC-BY-NC-SA-4.0
  data_dir: "{lang}"
  splits: [train, validation, test]
  has: [amharic, hausa, igbo, oromo, somali, swahili, yoruba]
  turns:
    user: "{text}"
    assistant: "{summary}"
    system: >-
      You are a summarization assistant. Read the following text and produce a clear, concise summary that captures the
      key information.

afriadr:
  title: AfriADR, restoring diacritics
  kind: chat
  repo: masakhane/AfriADR
  revision: refs/convert/parquet
  data_dir: "{lang}"
  splits: [train, validation, test]
  has: [ibo, wol, yor]
  turns:
    user: "{text}"
    assistant: "{target}"
    system: >-
      You are a diacritics restoration assistant. Given text with missing or simplified diacritical marks, restore the
      correct tone marks, accents, and diacritics.

afrixnli:
  title: AfriXNLI
  kind: chat
  repo: masakhane/afrixnli
  revision: refs/convert/parquet
  licence: Apache-2.0
  seen: true
  data_dir: "{lang}"
  splits: [validation, test]
  release: {path: "{lang}/{split}.csv", splits: [dev, test]}
  has: [amh, hau, ibo, kin, lin, lug, orm, sna, swa, wol, xho, yor, zul]
  turns:
    user: "Premise: {premise}\nHypothesis: {hypothesis}"
    assistant: "{label}"
    labels: [entailment, neutral, contradiction]
    system: >-
      You are a natural language inference assistant. Given a premise and a hypothesis, determine the relationship
      between them. Respond with exactly one word: entailment, neutral, or contradiction.

afriqa:
  title: AfriQA, as translation and question answering
  kind: chat
  repo: masakhane/afriqa
  revision: refs/convert/parquet
  licence: CC-BY-SA-4.0
  seen: true
  data_dir: "{lang}"
  splits: [train, validation, test]
  release: {path: "**/queries.afriqa.{lang}.*.{split}.json", splits: [train, dev, test]}
  has: [hau, ibo, kin, swa, wol, yor, zul]
  turns: {task: afriqa, pivots: {wol: fra}, system: *helpful}

# General-Instruct (A.3, Table 10)

smoltalk2:
  title: SmolTalk2, six splits without reasoning
  kind: chat
  repo: HuggingFaceTB/smoltalk2
  licence: Apache-2.0 and its parts' own
  config: SFT
  splits:
    - smoltalk_multilingual_8languages_lang_5_no_think
    - smoltalk_smollm3_systemchats_30k_no_think
    - smoltalk_smollm3_everyday_conversations_no_think
    - smoltalk_smollm3_explore_instruct_rewriting_no_think
    - smoltalk_smollm3_smol_rewrite_no_think
    - smoltalk_smollm3_smol_summarize_no_think
  turns: {messages: messages, system_column: chat_template_kwargs.custom_instructions, system: *helpful}

dolci:
  title: Dolci-Instruct, without tools
  kind: chat
  repo: allenai/Dolci-Instruct-SFT-No-Tools
  licence: ODC-By-1.0
  turns: {messages: messages, system: *helpful}

# Test sets (§4.2, A.6)

flores-200:
  title: Flores-200
  kind: benchmark
  repo: facebook/flores
  revision: 71abf77d8b7beb5cfef59898d6b24d92ab7654fc
  gated: true
  licence: CC-BY-SA-4.0
  seen: true
  path: data/language/{lang}/{split}-*.parquet
  columns: sentence
  id: id
  splits: [dev, devtest]
  dev: dev
  test: devtest
  release: {path: "**/{split}/{lang}.{split}", columns: [], id: "", layout: {format: lines}}
  codes: nllb
  spelt: {tgl: tgl_Latn, srp: srp_Cyrl}
  languages: africa

bouquet:
  title: BOUQuET, by sentence
  kind: benchmark
  repo: facebook/bouquet
  revision: 9a6070a9652e350dda1d353c4fd198533199a911
  gated: true
  licence: CC-BY-4.0, not for training
  path: data/sentence_level/**/{split}/{lang}.parquet
  columns: [tgt_text, src_text]
  id: uniq_id
  splits: [dev, test]
  dev: dev
  test: test
  codes: bouquet
  spelt: {tgl: tgl_Latn, srp: srp_Cyrl}
  languages: africa

smolsent:
  title: SmolSent
  kind: benchmark
  repo: google/smol
  revision: 43939e46fd7a708726df6ed9a23a980ab9806545
  licence: CC-BY-4.0
  path: smolsent/en_{lang}.jsonl
  columns: [src, trg]
  id: id
  first_id: 0
  codes: smol
  has: [africa, africa-ood, es]  # the languages that the authors used at this revision
  languages: africa

wmt24pp:
  title: WMT24++
  kind: benchmark
  repo: google/wmt24pp
  revision: fd7405c06494bc66a57b25f55d217a72f96e60dc
  licence: Apache-2.0
  path: en-{lang}.jsonl
  columns: [source, target]
  id: segment_id
  first_id: 0
  where: {is_bad_source: false}
  has: [sw_KE, zu_ZA, ar_SA, bg_BG, bn_IN, cs_CZ, da_DK, de_DE, el_GR, es_MX, et_EE, fa_IR, fi_FI, fr_FR, hi_IN, hr_HR,
        hu_HU, id_ID, is_IS, it_IT, ja_JP, ko_KR, lt_LT, lv_LV, nl_NL, pl_PL, pt_PT, ro_RO, ru_RU, sk_SK, sv_SE, th_TH,
        tr_TR, uk_UA, ur_PK, vi_VN, zh_CN]

ntrex:
  title: NTREX-128
  kind: benchmark
  repo: davidstap/NTREX
  revision: fd20d54141b6da952d5c68a2989472892489da0f
  licence: CC-BY-SA-4.0
  seen: true
  path: ["**/newstest2019-src.{lang}.txt", "**/newstest2019-ref.{lang}.txt"]
  layout: {format: lines}
  splits: test
  has: [eng, afr, amh, hau, ibo, kin, mlg, nya, orm, sna-Latn, som, swa, tsn, wol, xho, yor, zul, nso, arb, ben, bul, zho-CN,
        hrv, ces, dan, nld, est, fin, fra, deu, ell, hin, hun, isl, ind, ita, jpn, kaz, kor, lav, lit, msa, fas, pol, por,
        ron, rus, sin, slk, spa, swe, tha, tur, ukr, urd, vie]
  languages: africa
