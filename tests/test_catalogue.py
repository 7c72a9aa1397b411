"""Each catalogue declaration is read with the real clients, from small mock files in its documented layout."""

import gzip
import io
import json
import random
import shutil
import zipfile

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from mock_hub import serve_mock_hub

from afrislm.corpus import catalogue, download, loaders
from afrislm.corpus.catalogue import expand_source, load_declaration
from afrislm.corpus.ingest import Read, find_row_files
from afrislm.corpus.sources import Source, check_roles
from afrislm.errors import UserError
from afrislm.store.stage import build_stage

SMOL_COMMIT, PARQUET_BRANCH = "43939e46fd7a708726df6ed9a23a980ab9806545", "refs/convert/parquet"
FLORES_COMMIT, BOUQUET_COMMIT = "71abf77d8b7beb5cfef59898d6b24d92ab7654fc", "9a6070a9652e350dda1d353c4fd198533199a911"
DEFAULT_SYSTEM_TURN, STANDARD_SPLITS = ("system", "You are a helpful assistant."), ("train", "validation", "test")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_mock_hub(monkeypatch, tmp_path) as server:
        yield server


def expand_sources(use, **keys):
    role = "benchmark" if load_declaration(use).kind == "benchmark" else "pool"
    return tuple(Source(**values) for values in expand_source({"use": use, "role": role} | keys))


@pytest.fixture
def read_dataset(tmp_path):
    def read_rows(use, **keys):
        sources = expand_sources(use, **keys)
        artifact = build_stage(Read(store=tmp_path / "store", name="test", sources=sources))
        return artifact.read_table("chats").sort("source", "row") if sources[0].chat else artifact.read_table("rows")

    return read_rows


def list_pairs(rows):
    return rows.select("source", "src_lang", "tgt_lang", "src", "tgt").rows()


def list_turns(rows):
    return [[tuple(turn.values()) for turn in messages] for messages in rows["messages"].to_list()]


def encode_jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def encode_parquet(*records, metadata=None, **options):
    pq.write_table(pa.Table.from_pylist(list(records), metadata=metadata), sink := io.BytesIO(), **options)
    return sink.getvalue()


def encode_arrow(*records):
    table, sink = pa.Table.from_pylist(list(records)), io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    return sink.getvalue()


def make_card(**configs):
    entries = [
        {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}
        for name, splits in configs.items()
    ]
    return {"README.md": f"---\nconfigs: {json.dumps(entries)}\n---\n".encode()}


def make_moses_zip(corpus, pair, *sides):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        for name, text in [("README", "About."), ("LICENSE", "Terms."), (f"{corpus}.{pair}.xml", "<cesAlign/>")]:
            archive.writestr(name, text)
        for code, text in zip(pair.split("-"), sides, strict=True):
            archive.writestr(f"{corpus}.{pair}.{code}", text)
    return {f"{corpus}/{pair}.txt.zip": sink.getvalue()}


def make_messages(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[number % 2], text), strict=True)) for number, text in enumerate(texts)]


def add_wmt22(hub):
    files = {
        "amh-eng": "ሰላም\tHello\t1.1\t0.9\t0.9\n",
        "eng-hau": '"Hi\tSannu\t1.2\t1\t1\nNA\tna"\t1.0\t1\t1\n',
        "eng-orm": "Thanks\tGalatoomi\t1.1\t1\t1\n",
        "amh-orm": "ውሃ\tBishaan\t1.1\t1\t1\n",
        "hau-orm": "Ruwa\tBishaan\t1.1\t1\t1\n",
        "eng-yor": "Water\tOmi\t1.1\t1\t1\n",
    }
    compressed_files = {f"wmt22_african_{pair}.gz": gzip.compress(text.encode()) for pair, text in files.items()}
    hub.add("allenai/wmt22_african", compressed_files | {"wmt22_african.py": b"raise SystemExit"})


def test_wmt22_keeps_the_file_order_and_downloads_only_requested_files(hub, read_dataset):
    add_wmt22(hub)
    assert list_pairs(read_dataset("wmt22-african", languages=["am", "Hausa", "om"], pairs="all")) == [
        ("wmt22-african/amh", "amh", "eng", "ሰላም", "Hello"),
        ("wmt22-african/hau", "eng", "hau", '"Hi', "Sannu"),
        ("wmt22-african/hau", "eng", "hau", "NA", 'na"'),
        ("wmt22-african/gaz", "eng", "gaz", "Thanks", "Galatoomi"),
        ("wmt22-african/amh-gaz", "amh", "gaz", "ውሃ", "Bishaan"),
        ("wmt22-african/hau-gaz", "hau", "gaz", "Ruwa", "Bishaan"),
    ]
    assert len(hub.sent) == 5


def test_mala_has_either_order_and_either_code(hub, read_dataset):
    pairs_by_directory = {"eng_Latn-swh_Latn": ("Water", "Maji"), "eng_Latn-swa_Latn": ("Fire", "Moto")}
    pairs_by_directory |= {"swh_Latn-eng_Latn": ("Mvua", "Rain"), "hau_Latn-eng_Latn": ("Ruwa", "Water")}
    files = {
        f"{name}/part-0.parquet": encode_parquet({"src_text": a, "tgt_text": b})
        for name, (a, b) in pairs_by_directory.items()
    }
    hub.add("MaLA-LM/mala-bilingual-translation-corpus", files)
    assert list_pairs(read_dataset("mala")) == [
        ("mala/hau-eng", "hau", "eng", "Ruwa", "Water"),
        ("mala/eng-swh", "eng", "swh", "Water", "Maji"),
        ("mala/eng-swh", "eng", "swh", "Fire", "Moto"),
        ("mala/swh-eng", "swh", "eng", "Mvua", "Rain"),
    ]
    with pytest.raises(UserError, match="Nothing was found for mala in Wolof"):
        read_dataset("mala", languages=["hau", "wol"])
    with pytest.raises(UserError, match=r"Nothing was found for mala\."):
        read_dataset("mala", languages="africa-ood")


def test_opus_reads_small_corpora_first_and_resumes_downloads(hub, read_dataset):
    hub.zips |= make_moses_zip("Big", "en-ha", "One\fline\nTwo\nThree\n" * 9, "Ɗaya\nBiyu\nUku\n" * 9)
    hub.zips |= make_moses_zip("Tanzil", "en-ha", "Water\n", "Ruwa\n") | make_moses_zip(
        "NTREX", "en-ha", "Test\n", "Gwaji\n"
    )
    hub.zips |= make_moses_zip("GNOME", "am-en", "ፋይል\n", "File\n")
    api = f"{hub.url}/opusapi"
    assert read_dataset("opus", opus=api, languages="hau", limit=1)["tgt"].to_list() == ["Ruwa"]
    assert list(hub.sent) == ["Tanzil/en-ha.txt.zip"]
    hub.cut.add(large_zip := "Big/en-ha.txt.zip")
    rows = read_dataset("opus", opus=api, languages=["amh", "hau"], pairs="all")
    assert rows.height == 29 and list_pairs(rows)[:3] == [
        ("opus/amh", "amh", "eng", "ፋይል", "File"),
        ("opus/hau", "eng", "hau", "Water", "Ruwa"),
        ("opus/hau", "eng", "hau", "One\fline", "Ɗaya"),
    ]
    assert hub.sent[large_zip] == len(hub.zips[large_zip]) + 1  # the download resumed with one byte of overlap


def test_fine_translations_documents_are_split_into_aligned_lines(hub, read_dataset):
    documents = [
        (["Sannu.\nNa gode.", "Ruwa\nWuta"], ["Hello.\nThanks.", "Water, fire"]),
        (["A", "B"], ["A"]),
        ([], None),
    ]
    records = [
        {"og_full_text": "…", "og_chunks": chunks, "translated_chunks": english} for chunks, english in documents
    ]
    hub.add("HuggingFaceFW/finetranslations", {"data/hau_Latn/000_00000.parquet": encode_parquet(*records)})
    rows = read_dataset("fine-translations", languages="hau")
    assert rows["src_lang"][0] == "hau"
    expected = [("Sannu.", "Hello."), ("Na gode.", "Thanks."), ("Ruwa\nWuta", "Water, fire"), ("A", ""), ("", "")]
    assert rows.select("src", "tgt").rows() == expected


def test_madlad_samples_english_from_a_few_files(hub, read_dataset, monkeypatch):
    monkeypatch.setattr(loaders, "SAMPLED_FILE_COUNT", 3)
    files = {f"data/en/en_clean_{n:04}.jsonl.gz": [f"{n} {row}" for row in range(9)] for n in range(12)}
    files |= {"data/ha/ha_clean_0000.jsonl.gz": [r"Labari.\nƘarshe."], "data/ha/ha_clean_0001.jsonl.gz": ["Wani."]}
    files |= {"data/ha/ha_noisy_0000.jsonl.gz": ["no"], "data-v1p5/ha/clean_docs_v2-00000.jsonl.gz": ["no"]}
    compressed_files = {
        name: gzip.compress(encode_jsonl(*({"text": text} for text in texts))) for name, texts in files.items()
    }
    hub.add("allenai/MADLAD-400", compressed_files)
    assert read_dataset("madlad-400", languages="hau").select("src", "tgt").rows() == [
        ("Labari.\nƘarshe.", None),
        ("Wani.", None),
    ]

    def read_sample(size, seed):
        return read_dataset("madlad-400", languages="eng", sample={"eng": size}, seed=seed)["src"].to_list()

    assert len(set(read_sample(7, 0))) == 7 and len({text.split()[0] for text in read_sample(7, 0)}) == 3
    assert len(hub.sent) == 2 + 3
    assert read_sample(7, 1) != read_sample(7, 0) and len(set(read_sample(40, 0))) == 40
    assert [source.origin.sample for source in expand_sources("madlad-400")] == [3_600_000] + [None] * 19


def test_smol_rows_are_joined_by_id(hub, read_dataset):
    english = ["Hello.", "Come in.", "Thanks."]
    translations = {
        "ha": {0: "Sannu.", 1: "Shigo.", 2: "Na gode."},
        "so": {2: "Mahadsanid.", 0: "Salaan."},
        "aeb": {0: "عسلامة"},
    }
    files = {
        f"smolsent/en_{code}.jsonl": encode_jsonl(
            *({"id": n, "src": english[n], "trg": text} for n, text in texts.items())
        )
        for code, texts in translations.items()
    }
    files["smoldoc/en_ar-MA.jsonl"] = encode_jsonl({"id": "a", "srcs": ["Yes.", "No."], "trgs": ["آه.", "لا."]})
    files["smoldoc/en_ha.jsonl"] = encode_jsonl({"id": "a", "srcs": ["Yes.", "No."], "trgs": ["I."]})
    hub.add("google/smol", files, SMOL_COMMIT)
    assert list_pairs(read_dataset("smoldoc", role="human", languages="ary"))[1] == (
        "smoldoc/ary",
        "eng",
        "ary",
        "No.",
        "لا.",
    )
    with pytest.raises(UserError, match=r"smoldoc/hau cannot be read.*different lengths"):
        read_dataset("smoldoc", role="human", languages="hau")
    rows = read_dataset("smolsent", languages=["ha", "so"])
    assert rows.filter(src="Thanks.").select("row", "tgt").rows() == [(3, "Na gode."), (3, "Mahadsanid.")]
    assert read_dataset("smolsent", src="hau", languages="som").select("source", "row", "src", "tgt").rows() == [
        ("smolsent/hau-som", 1, "Sannu.", "Salaan."),
        ("smolsent/hau-som", 2, "Shigo.", ""),
        ("smolsent/hau-som", 3, "Na gode.", "Mahadsanid."),
    ]
    rows = read_dataset("smolsent", evaluate=False)
    assert {*rows["src"], *rows["tgt"]} == {
        *english,
        *(text for texts in translations.values() for text in texts.values()),
    }


def test_afridoc_reads_configurations_and_splits(hub, read_dataset):
    configs = {
        name: {split: f"{name}/{split}.csv" for split in STANDARD_SPLITS} for name in ("health", "tech", "doc_health")
    }
    files = {
        path: f'am,en,ha,sw,yo,zu\nNA,"{path}, en",007,NA,NA,{path}\n'.encode()
        for splits in configs.values()
        for path in splits.values()
    }
    hub.add("masakhane/AfriDocMT", files | make_card(**configs))
    rows = read_dataset("afridoc-mt", role="human", languages="hau")
    assert rows["src"].to_list() == [
        f"{name}/{split}.csv, en" for name in ("health", "tech") for split in STANDARD_SPLITS
    ]
    assert set(rows["tgt"]) == {"007"}
    held_out = read_dataset("afridoc-mt", role="benchmark", languages="zul", src="hau", config="health")
    assert list_pairs(held_out) == [("afridoc-mt-test/hau-zul", "hau", "zul", "007", "health/test.csv")]
    test = expand_sources("afridoc-mt", role="benchmark")
    check_roles(expand_sources("afridoc-mt", role="human", split="train") + test)
    with pytest.raises(UserError, match="read the same data"):
        check_roles(expand_sources("afridoc-mt", role="human") + test)


def test_afrinllb_rows_are_selected_by_language_columns(hub, read_dataset):
    rows = [("Water", "Omi", "eng", "yor"), ("Ndox", "Eau", "wol", "fra"), ("Omi", "Water", "yor", "eng")]
    records = [{"source": a, "target": b, "src_lang": f"{c}_Latn", "tgt_lang": f"{d}_Latn"} for a, b, c, d in rows]
    files = {"data/train-00000-of-00002.parquet": encode_parquet(*records[:2])}
    hub.add("AfriNLP/AfriNLLB-train", files | {"data/train-00001-of-00002.parquet": encode_parquet(records[2])})
    assert sorted(read_dataset("afrinllb").select("src", "tgt", "src_lang", "tgt_lang").rows()) == sorted(rows)


def test_opus_100_pairs_are_in_alphabetical_order(hub, read_dataset):
    configs = {pair: {split: f"{pair}/{split}-*" for split in ("train", "test")} for pair in ("de-en", "en-fr")}
    files = {
        f"{pair}/{split}-00000-of-00001.parquet": encode_parquet(
            {"translation": {c: f"{split} {c}" for c in pair.split("-")}}
        )
        for pair in configs
        for split in configs[pair]
    }
    hub.add("Helsinki-NLP/opus-100", files | make_card(**configs))
    assert list_pairs(read_dataset("opus-100", languages=["de", "fr"])) == [
        ("opus-100/deu", "deu", "eng", "train de", "train en"),
        ("opus-100/fra", "eng", "fra", "train en", "train fr"),
    ]
    names = [source.origin.config[0] for source in expand_sources("opus-100")]
    assert len(names) == 38
    assert {name[:2] for name in names if not name.startswith("en")} == {"ar", "bg", "bn", "cs", "da", "de", "el"}


def test_the_synthetic_mix_keeps_rows_at_file_boundaries(hub, read_dataset):
    names = [name for name in load_declaration("afrislm-synthetic").has if name != "English"]
    records = [
        {
            "source": f"{src} {n}",
            "target": f"{tgt} {n}",
            "messages": make_messages("…"),
            "source_lang": src,
            "target_lang": tgt,
        }
        for name in names
        for src, tgt in (("English", name), (name, "English"))
        for n in range(5)
    ]
    files = {f"data-{n:05}-of-00048.arrow": encode_arrow(*records[4 * n : 4 * n + 4]) for n in range(48)}
    hub.add("qvac/TranslatePsy-AfriSLM-Synthetic-Mix", files)
    rows = read_dataset("afrislm-synthetic", languages="sot")
    assert rows["src"].to_list() == [f"{name} {n}" for name in ("English", "Southern Sotho") for n in range(5)]
    assert read_dataset("afrislm-synthetic", languages="hau", limit=1)["src_lang"].to_list() == ["eng", "hau"]
    assert read_dataset("afrislm-synthetic").height == len(records)


def add_flores(hub, column="sentence"):
    order = {"eng_Latn": (1, 2, 3), "hau_Latn": (3, 1, 2), "gaz_Latn": (1, 3), "ace_Arab": (1, 2, 3)}
    files = {
        f"data/language/{code}/{split}-00000-of-00001.parquet": encode_parquet(
            *({"id": n, "URL": "…", column: f"{code[:3]} {split} {n}"} for n in ids)
        )
        for code, ids in order.items()
        for split in ("dev", "devtest")
    }
    hub.add("facebook/flores", files | {"data/all/dev-00000-of-00001.parquet": b"unread"}, FLORES_COMMIT)


def test_flores_is_joined_by_id(hub, read_dataset):
    add_flores(hub)
    assert read_dataset("flores-200", languages=["hau", "orm"]).select("row", "src", "tgt").rows() == [
        (n, f"eng devtest {n}", f"{code} devtest {n}" if (code, n) != ("gaz", 2) else "")
        for code in ("hau", "gaz")
        for n in (1, 2, 3)
    ]
    assert list_pairs(read_dataset("flores-200", role="dev", src="hau", languages="orm"))[2] == (
        *("flores-200-dev/hau-gaz", "hau", "gaz", "hau dev 3", "gaz dev 3"),
    )
    assert read_dataset("flores-200", split="all", languages="hau")["row"].n_unique() == 6
    everything = {"split": "all", "languages": "all", "evaluate": False}
    assert read_dataset("flores-200", **everything)["tgt"].n_unique() == 22
    check_roles(
        expand_sources("flores-200")
        + expand_sources("flores-200", role="dev")
        + expand_sources("flores-200", **everything)
    )


def test_bouquet_has_its_english_as_the_target(hub, read_dataset):
    def encode_records(code, *ids):
        return encode_parquet(
            *({"uniq_id": n, "src_text": f"{code} {n}", "tgt_text": f"eng {n}", "orig_text": "?"} for n in ids)
        )

    files = {"data/sentence_level/test/swh_Latn.parquet": encode_records("swh", "P001-S1", "P001-S2", "P002-S1")}
    files["data/sentence_level/more/test/twi_Latn.parquet"] = encode_records("twi", "P002-S1", "P001-S1")
    hub.add(
        "facebook/bouquet",
        files | {"data/paragraph_level/test/swh_Latn.parquet": encode_records("no", "P001")},
        BOUQUET_COMMIT,
    )
    rows = read_dataset("bouquet", languages=["swh", "aka"])
    assert rows.height == 5 and rows["row"].n_unique() == rows.select("row", "src").n_unique() == 3
    assert all(src == f"eng {tgt[4:]}" for src, tgt in rows.select("src", "tgt").rows())
    assert ("swh P002-S1", "twi P002-S1") in read_dataset("bouquet", src="swh", languages="aka").select(
        "src", "tgt"
    ).rows()


def test_wmt24pp_excludes_bad_sources(hub, read_dataset):
    records = [{"segment_id": n, "source": f"en {n}", "target": f"sw {n}", "is_bad_source": not n} for n in range(3)]
    files = dict.fromkeys(("en-sw_KE.jsonl", "en-sw_TZ.jsonl"), encode_jsonl(*records))
    hub.add("google/wmt24pp", files, "fd7405c06494bc66a57b25f55d217a72f96e60dc")
    assert read_dataset("wmt24pp", languages="africa-iid", has="sw_KE")["tgt"].to_list() == ["sw 1", "sw 2"]
    assert read_dataset("wmt24pp", evaluate=False).height == 4


def test_ntrex_rejects_files_of_unequal_length(hub, read_dataset):
    files = {
        "eng_Latn/newstest2019-src.eng": b"Yes\r\nNo\r\n",
        "sna_Latn/newstest2019-ref.sna-Latn": b"Hongu\r\nKwete\r\n",
    }
    files = {f"data/{name}.txt": text for name, text in (files | {"hau_Latn/newstest2019-ref.hau": b"I\r\n"}).items()}
    hub.add("davidstap/NTREX", files, "fd20d54141b6da952d5c68a2989472892489da0f")
    assert read_dataset("ntrex", languages="sn").select("row", "src", "tgt").rows() == [
        (1, "Yes", "Hongu"),
        (2, "No", "Kwete"),
    ]
    with pytest.raises(UserError, match="differ in length: 2 and 1"):
        read_dataset("ntrex", languages="ha")


TRAIN_FILE = "data/train-00000-of-00001.parquet"
EXCHANGE = [("user", "Q"), ("assistant", "A")]
SMOLTALK_SPLITS = load_declaration("smoltalk2").splits
CHAT_CASES = {
    "african-ultrachat": (
        "masakhane/african-ultrachat",
        {
            "train/sesotho.jsonl": encode_jsonl({"language": "Sesotho", "messages": make_messages("Q", "A")}),
            "train/french.jsonl": encode_jsonl({"language": "French", "messages": make_messages("non", "non")}),
            "test/sesotho.jsonl": encode_jsonl({"language": "Sesotho", "messages": make_messages("Q", "A", "Q", "A")}),
        },
        "sot",
        [[DEFAULT_SYSTEM_TURN, *EXCHANGE], [DEFAULT_SYSTEM_TURN, *EXCHANGE, *EXCHANGE]],
    ),
    "african-alpaca": (
        "masakhane/african-translated-alpaca",
        {"train/plt.json": json.dumps([{"instruction": "Q", "input": x, "output": "A"} for x in (" ", "I")]).encode()},
        "mg",
        [[DEFAULT_SYSTEM_TURN, *EXCHANGE], [DEFAULT_SYSTEM_TURN, ("user", "Q\n\nI"), ("assistant", "A")]],
    ),
    "kakugo": (
        "ptrdvn/kakugo-swa",
        {TRAIN_FILE: encode_parquet(*({"system": text, "messages": make_messages("Q", "A")} for text in ("S", "")))},
        "swh",
        [[("system", "S"), *EXCHANGE], EXCHANGE],
    ),
    "aya": (
        "CohereLabs/aya_dataset",
        {TRAIN_FILE: encode_parquet({"inputs": "Q", "targets": "A"}), "data/test-00000-of-00001.parquet": b"unread"},
        "all",
        [[DEFAULT_SYSTEM_TURN, *EXCHANGE]],
    ),
    "afri-code": (
        "michsethowusu/Code-170k-tswana",
        {
            TRAIN_FILE: encode_parquet(
                {"conversations": make_messages("Q", "A", keys=("from", "value"), roles=("human", "gpt"))}
            )
        },
        "tsn",
        [[DEFAULT_SYSTEM_TURN, *EXCHANGE]],
    ),
    "smoltalk2": (
        "HuggingFaceTB/smoltalk2",
        make_card(SFT={split: f"SFT/{split}-*" for split in (*SMOLTALK_SPLITS, "OpenThoughts3_think")})
        | {
            f"SFT/{split}-00000-of-00001.parquet": encode_parquet(
                {
                    "messages": make_messages("Q", "A"),
                    "chat_template_kwargs": {"custom_instructions": "S" if split == SMOLTALK_SPLITS[1] else ""},
                }
            )
            for split in (*SMOLTALK_SPLITS, "OpenThoughts3_think")
        },
        "all",
        [[("system", "S") if number == 1 else DEFAULT_SYSTEM_TURN, *EXCHANGE] for number in range(6)],
    ),
    "dolci": (
        "allenai/Dolci-Instruct-SFT-No-Tools",
        {
            TRAIN_FILE: encode_parquet(
                {"messages": make_messages("Q", "A")},
                {"messages": make_messages("S", roles=["system"]) + make_messages("Q", "A")},
            )
        },
        "all",
        [[DEFAULT_SYSTEM_TURN, *EXCHANGE], [("system", "S"), *EXCHANGE]],
    ),
}


@pytest.mark.parametrize("name", CHAT_CASES)
def test_instruction_data_sets_give_the_expected_turns(hub, read_dataset, name):
    repo, files, language, expected = CHAT_CASES[name]
    hub.add(repo, files)
    rows = read_dataset(name, languages=language)
    assert list_turns(rows) == expected and rows["reason"].is_null().all()


TASK_CASES = {
    "afrisenti": ("orm", {"tweet": "Q", "label": 0}, "You are a sentiment classifier. ", "Q", "positive"),
    "masakhanews": (
        "swa",
        {"label": 3, "headline": "A", "text": "Q", "headline_text": "?"},
        "You are a news",
        "Q",
        "A",
    ),
    "xlsum": ("oromo", {"title": "?", "summary": "A", "text": "Q"}, "You are a summarization", "Q", "A"),
    "afriadr": ("yor", {"text": "oko", "target": "ọkọ̀"}, "You are a diacritics", "oko", "ọkọ̀"),
    "afrixnli": (
        "wol",
        {"premise": "P", "hypothesis": "H", "label": 2},
        *("You are a natural language inference", "Premise: P\nHypothesis: H", "contradiction"),
    ),
}


@pytest.mark.parametrize("name", TASK_CASES)
def test_task_data_sets_are_read_from_the_parquet_branch(hub, read_dataset, name):
    directory, record, system, user, assistant = TASK_CASES[name]
    splits = STANDARD_SPLITS[1:] if name == "afrixnli" else STANDARD_SPLITS
    hub.add(load_declaration(name).repo, {"script.py": b"raise SystemExit"})
    hub.add(
        load_declaration(name).repo,
        {f"{subset}/{s}/0000.parquet": encode_parquet(record) for subset in (directory, "eng") for s in splits},
        PARQUET_BRANCH,
    )
    conversations = list_turns(read_dataset(name, languages=directory))
    assert [turns[1:] for turns in conversations] == [[("user", user), ("assistant", assistant)]] * len(splits)
    assert conversations[0][0][1].startswith(system) and "\n" not in conversations[0][0][1]


def test_stored_label_names_override_the_declared_order(hub, read_dataset):
    stored = {
        "huggingface": json.dumps({"info": {"features": {"label": {"names": ["negative", "neutral", "positive"]}}}})
    }
    file = encode_parquet({"tweet": "Q", "label": 0}, {"tweet": "Q", "label": -1}, metadata=stored)
    hub.add(load_declaration("afrisenti").repo, {"hau/train/0000.parquet": file}, PARQUET_BRANCH)
    rows = read_dataset("afrisenti", languages="hau", split="train")
    assert list_turns(rows)[0][2] == ("assistant", "negative") and rows["reason"].to_list() == [None, "empty"]
    with pytest.raises(UserError, match="it has no split 'validation', only train"):
        read_dataset("afrisenti", languages="hau")


def test_afriqa_gives_six_examples_per_valid_row(hub, read_dataset):
    record = {
        "question": "Q",
        "answers": "['A']",
        "translated_question": "q",
        "translated_answer": "['a']",
        "lang": "wol",
    }
    file = encode_parquet(record, record | {"answers": "['A', 'B']"}, record | {"answers": "['N'Djamena']"})
    hub.add(
        "masakhane/afriqa",
        {f"{code}/{split}/0000.parquet": file for code in ("wol", "hau") for split in STANDARD_SPLITS},
        PARQUET_BRANCH,
    )
    rows = read_dataset("afriqa", languages=["wol", "hau"])
    assert rows.height == 2 * 3 * 8 and rows["reason"].drop_nulls().to_list() == ["answers"] * 12
    assert set(rows.drop_nulls("src_lang").select("src_lang", "tgt_lang").rows()) == {
        *(("hau", "eng"), ("eng", "hau"), ("wol", "fra"), ("fra", "wol"))
    }
    assert [turns[1:] for turns in list_turns(rows.filter(pl.col("src_lang").is_null(), source="afriqa/wol"))[:4]] == [
        [("user", "Q"), ("assistant", "A")],
        [("user", "Q\n\nAnswer the question in French."), ("assistant", "a")],
        [("user", "q"), ("assistant", "a")],
        [("user", "q\n\nAnswer the question in Wolof."), ("assistant", "A")],
    ]


def test_defaults_match_the_paper_and_need_no_requests(hub):
    expected = {"wmt22-african": 17, "mala": 38, "opus": 19, "fine-translations": 19, "madlad-400": 20, "smoldoc": 21}
    expected |= {"afridoc-mt": 5, "afrinllb": 34, "opus-100": 38, "afrislm-synthetic": 38, "african-ultrachat": 11}
    expected |= {"african-alpaca": 16, "kakugo": 12, "aya": 1, "afri-code": 18, "afrisenti": 8, "masakhanews": 12}
    expected |= {"xlsum": 7, "afriadr": 3, "afrixnli": 13, "afriqa": 7, "smoltalk2": 1, "dolci": 1}
    expected |= {"flores-200": 19, "bouquet": 19, "smolsent": 19, "wmt24pp": 37, "ntrex": 16}
    assert {name: len(expand_sources(name)) for name in catalogue.listing()["id"]} == expected
    assert {source.cap for source in expand_sources("afri-code")} == {30_000}
    assert [source.tgt for source in expand_sources("flores-200", languages="africa-ood")] == [
        "aka",
        "tzm",
        "bam",
        "nso",
        "mos",
    ]
    assert len(expand_sources("opus", pairs="all")) == 19 + 19 * 18 // 2
    assert not hub.requests


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use": "flores-200", "role": "pool"}, "is a test set"),
        ({"use": "bouquet", "role": "human", "split": "dev"}, "is a test set"),
        ({"use": "flores-200", "role": "pool", "kind": "parallel"}, "cannot be changed"),
        ({"use": "flores-200", "role": "benchmark", "languages": "pcm"}, "has no Nigerian Pidgin"),
        ({"use": "flores-200", "role": "benchmark", "src": "pcm"}, "has no Nigerian Pidgin"),
        ({"use": "flores-200", "role": "benchmark", "split": "test"}, "Did you mean 'devtest'"),
        ({"use": "flores-200", "role": "benchmark", "evaluate": False, "limit": 5}, "would not be kept out"),
        ({"use": "smolsent", "role": "dev"}, "no split for the role dev"),
        ({"use": "wmt22-african", "role": "pool", "src": "amh", "languages": "hau"}, "no pairs of Amharic and Hausa"),
        ({"use": "afriadr", "role": "pool", "languages": "africa-ood"}, "has none of the languages"),
        ({"use": "aya", "role": "pool", "languages": "hau"}, "not divided by language"),
        ({"use": "aya", "role": "human"}, "role `pool`"),
        ({"use": "mala", "role": "pool", "langauges": "hau"}, "Did you mean 'languages'"),
        ({"use": "mala", "role": "pool", "limit": 0}, "at limit"),
        ({"use": "mala"}, "at role"),
        ({"use": "no.yaml:mala", "role": "pool"}, "Cannot read no.yaml"),
        ({"use": {"kind": "parallel", "repo": "a/b", "has": "ha"}, "role": "pool"}, "needs a `name`"),
        ({"use": {"kind": "parallel", "has": "ha"}, "role": "pool", "name": "x"}, "needs a location"),
        ({"use": "mala", "role": "pool", "path": "{language}/*"}, "Unknown placeholder"),
    ],
)
def test_invalid_entries_raise(keys, message):
    with pytest.raises(ValueError, match=message):
        [Source(**values) for values in expand_source(keys)]


def test_an_unreadable_data_set_raises(hub, read_dataset):
    with pytest.raises(UserError, match="Cannot get allenai/wmt22_african"):
        read_dataset("wmt22-african", languages="hau")
    add_wmt22(hub)
    with pytest.raises(UserError, match=r"wmt22-african/ibo cannot be read.*no file wmt22_african_eng-ibo.gz"):
        read_dataset("wmt22-african", languages=["hau", "ibo"])
    add_flores(hub, column="text")
    with pytest.raises(UserError, match=r"flores-200/hau has other columns than declared.*'sentence'.*'text'"):
        read_dataset("flores-200", languages="hau")


@pytest.mark.parametrize("keys", [{}, {"limit": 1}])
def test_a_gated_data_set_reports_how_to_get_access(hub, read_dataset, keys):
    hub.add(repo := "HuggingFaceFW/finetranslations", {"data/hau_Latn/0.parquet": b"unread" * 9})
    hub.gated.add(repo)
    with pytest.raises(UserError, match=f"accept its terms at https://huggingface.co/datasets/{repo}.*hf auth login"):
        read_dataset("fine-translations", languages="hau", **keys)


def test_a_gated_data_set_is_detected_through_the_datasets_library(hub, read_dataset):
    hub.add(*CHAT_CASES["dolci"][:2])
    hub.gated.add(CHAT_CASES["dolci"][0])
    with pytest.raises(UserError, match="accept its terms"):
        read_dataset("dolci")


def test_a_row_is_traced_to_its_file_and_line(hub, tmp_path):
    files = {f"data/ha/ha_clean_{n}.jsonl.gz": [{"text": f"{n} {line}"} for line in (1, 2, 3)] for n in range(5)}
    hub.add("allenai/MADLAD-400", {name: gzip.compress(encode_jsonl(*records)) for name, records in files.items()})
    sources = expand_sources("madlad-400", languages="hau", sample={"hau": 9})
    artifact = build_stage(Read(store=tmp_path, name="test", sources=sources, shard_rows=3))
    for row, line, text in artifact.read_table("rows").select("row", "line", "src").rows():
        assert find_row_files(artifact.get_metadata()[0], row) == [
            f"allenai/MADLAD-400/data/ha/ha_clean_{text[0]}.jsonl.gz"
        ]
        assert line == int(text[2])


def test_a_limit_downloads_few_ranges_and_caches_them(hub, read_dataset, monkeypatch):
    monkeypatch.setattr(download, "RANGE_BYTES", 1 << 16)
    random_bytes = random.Random(0).randbytes
    records = [{"src_text": str(n), "tgt_text": random_bytes(40).hex()} for n in range(60_000)]
    file = encode_parquet(*records, row_group_size=2000, compression="none")
    hub.add(load_declaration("mala").repo, {f"eng_Latn-hau_Latn/{n}.parquet": file for n in range(2)})
    assert read_dataset("mala", languages="hau", limit=3)["src"].to_list() == ["0", "1", "2"]
    (sent,) = hub.sent.values()
    assert sent < len(file) / 3
    assert read_dataset("mala", languages="hau", limit=4).height == 4 and list(hub.sent.values()) == [sent]


def make_read_stage(store, *source_groups):
    return Read(store=store, name="test", sources=tuple(source for group in source_groups for source in group))


def test_a_branch_is_resolved_once_and_planning_downloads_nothing(hub, tmp_path):
    def compute_fingerprint():
        groups = [expand_sources("wmt22-african", pairs="all"), expand_sources("flores-200"), expand_sources("opus")]
        return make_read_stage(tmp_path, *groups).fingerprint

    add_wmt22(hub)
    original_fingerprint = compute_fingerprint()
    assert len(hub.requests) == 1
    del hub.branches["allenai/wmt22_african", "main"]
    add_wmt22(hub)
    assert compute_fingerprint() == original_fingerprint
    shutil.rmtree(download.get_cache_directory("allenai/wmt22_african"))
    assert compute_fingerprint() != original_fingerprint


def test_a_mirror_replaces_the_network_with_the_same_fingerprint(hub, tmp_path, monkeypatch, cli):
    add_wmt22(hub)
    add_flores(hub)
    hub.add(*CHAT_CASES["dolci"][:2])
    hub.zips |= make_moses_zip("Tanzil", "en-ha", "Water\n", "Ruwa\n")
    entries = [
        {"use": "wmt22-african", "role": "pool", "languages": "hau", "limit": 1},
        {"use": "opus", "role": "pool", "languages": "hau", "opus": f"{hub.url}/opusapi"},
        {"use": "flores-200", "role": "benchmark", "languages": "hau"},
    ]
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        json.dumps({"sources": entries, "mixes": {"chat": {"sources": [{"use": "dolci"}]}}, "score": None})
    )

    def make_stage(store):
        return make_read_stage(tmp_path / store, *(expand_sources(**keys) for keys in entries), expand_sources("dolci"))

    online = build_stage(make_stage("online"))
    monkeypatch.setenv("AFRISLM_MIRROR", str(tmp_path / "filled"))
    assert "flores-200" in cli("sources", "--download", recipe)
    hub.requests.clear()
    for name in ("hub", "cache"):
        shutil.rmtree(tmp_path / name)
    monkeypatch.setenv("AFRISLM_MIRROR", str(shutil.copytree(tmp_path / "filled", tmp_path / "moved")))
    shutil.rmtree(tmp_path / "filled")
    offline = build_stage(make_stage("offline"))
    assert not hub.requests and offline.path.name == online.path.name
    assert all(offline.read_table(table).equals(online.read_table(table)) for table in ("rows", "chats"))


def test_a_local_copy_is_identified_by_its_content(hub, read_dataset, tmp_path, monkeypatch):
    for directory in ("copy [1]", "mirror/wmt22-african"):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "wmt22_african_eng-hau.gz").write_bytes(gzip.compress(b"Water\tRuwa\t1\n"))
    keys = {"languages": "hau", "copy": str(tmp_path / "copy [1]")}
    assert read_dataset("wmt22-african", **keys)["tgt"].to_list() == ["Ruwa"]
    before = make_read_stage(tmp_path, expand_sources("wmt22-african", **keys)).fingerprint
    monkeypatch.setenv("AFRISLM_MIRROR", str(tmp_path / "mirror"))
    assert make_read_stage(tmp_path, expand_sources("wmt22-african", languages="hau")).fingerprint == before
    (tmp_path / "copy [1]/wmt22_african_eng-hau.gz").write_bytes(gzip.compress(b"Fire\tWuta\t1\n"))
    assert read_dataset("wmt22-african", **keys)["tgt"].to_list() == ["Wuta"]
    (file := tmp_path / "mirror/kakugo/kakugo-swa" / TRAIN_FILE).parent.mkdir(parents=True)
    file.write_bytes(CHAT_CASES["kakugo"][1][TRAIN_FILE])
    assert list_turns(read_dataset("kakugo", languages="sw")) == CHAT_CASES["kakugo"][3]
    assert not hub.requests


def test_user_declarations_are_read_from_a_file_or_inline(hub, read_dataset, tmp_path, cli):
    (tmp_path / "news").mkdir()
    (tmp_path / "news/en-no.csv").write_text("Norwegian;English\nVann;Water\n")
    file = tmp_path / "my.yaml"
    file.write_text("news:\n  kind: parallel\n  copy: news\n  path: en-{lang}.csv\n  has: [no]\n  licence: CC0-1.0\n")
    assert list_pairs(read_dataset(f"{file}:news")) == [("news/nor", "eng", "nor", "Water", "Vann")]
    assert "CC0-1.0" in cli("sources", file)
    hub.add("org/set", {"en-hau/train.jsonl": encode_jsonl({"translation": {"hau": "Ruwa", "en": "Water"}})})
    inline = {"kind": "parallel", "repo": "org/set", "data_dir": "en-{lang}", "has": ["hau"]}
    assert list_pairs(read_dataset(inline, name="mine")) == [("mine/hau", "eng", "hau", "Water", "Ruwa")]


@pytest.mark.parametrize("columns", [["en", "{lang}"], ["{src}", "{tgt}"]])
def test_a_multilingual_table_is_read_as_a_benchmark(hub, read_dataset, tmp_path, columns):
    (tmp_path / "test.tsv").write_text("en\tha\tyo\nWater\tRuwa\tOmi\n")
    declaration = {
        "kind": "benchmark",
        "copy": str(tmp_path),
        "path": "test.tsv",
        "columns": columns,
        "has": ["en", "ha", "yo"],
    }
    rows = read_dataset(declaration, name="mine", src="hau", languages=["eng", "yor"])
    assert list_pairs(rows) == [
        ("mine/hau-eng", "hau", "eng", "Ruwa", "Water"),
        ("mine/hau-yor", "hau", "yor", "Ruwa", "Omi"),
    ]
    assert read_dataset(declaration, name="mine", evaluate=False)["tgt"].to_list() == ["Ruwa", "Omi"]


def test_the_access_check_reports_every_failure_and_downloads_no_weights(hub, tmp_path, cli):
    from afrislm.runs import check

    add_wmt22(hub)
    add_flores(hub, column="text")
    for name in ("org/open", "org/gated"):
        hub.add(name, {"config.json": b"{}", "model.safetensors": b"weights"})
    hub.add("org/bare", {"config.json": b"{}"})
    hub.gated.add("org/gated")
    table = check._check_access([], ["org/open", "org/gated", "org/bare", "org/none"], read_all=False)
    assert table["ok"].to_list() == [True, False, False, False] and "hf auth login" in table["detail"][1]
    assert "org/open/model.safetensors" not in hub.sent
    entries = [{"use": use, "role": "pool", "languages": "hau"} for use in ("wmt22-african", "mala")]
    entries += [{"use": "flores-200", "role": "benchmark", "languages": "hau"}]
    (recipe := tmp_path / "recipe.yaml").write_text(
        json.dumps({"sources": entries, "score": None, "curate": {"lid": "none"}})
    )
    assert dict(check.check(recipe).select("name", "ok").rows()) == {
        "wmt22-african": True,
        "mala": False,
        "flores-200": False,
    }
    _, rows = check.sample_sources(check.load_recipe(recipe))
    assert rows.select("source", "src_lang", "tgt_lang").unique().rows() == [("wmt22-african", "eng", "hau")]
    with pytest.raises(SystemExit, match=r"(?s)2 of 3 .*Cannot get MaLA.*other columns than declared"):
        cli("sources", "--check", recipe)
    assert "1 source" in cli("sources", "--check", recipe, "--set", f"sources={json.dumps(entries[:1])}")
