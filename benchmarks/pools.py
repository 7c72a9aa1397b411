"""Labelled pools for the selection benchmarks: human translations with seeded noise, and out-of-domain human data."""

from functools import cache

import numpy as np
import polars as pl

from afrislm.quality.api import read_frame
from afrislm.quality.light import corrupt_targets
from benchmarks.corpora import get_data_directory

# Each corpus is a data set and a language that is paired with English. No held-out language occurs in tuning.
TUNING_CORPORA = [("mafand", "hau"), ("mafand", "swh"), ("ntrex", "yor"), ("ntrex", "zul"), ("tico", "lug")]
HELD_OUT_CORPORA = [
    *(("mafand", code) for code in ("ibo", "kin", "sna", "tsn")),
    *(("ntrex", code) for code in ("amh", "nya", "wol", "xho")),
    *(("tico", code) for code in ("lin", "som")),  # most Somali pairs from index 1,100 on are misaligned as published
]
PARACRAWL_CORPORA = [(version, code) for version in ("v3", "v7") for code in ("deu", "fra", "gle", "mlt")]
NOISE_TYPES = ("swapped", "shifted", "half swapped", "half copied", "truncated", "padded", "repeated", "garbled")

_FILE_CODES = {"swh": "swa"}
_TICO_FILES = {"lug": "all.en-lg.tmx", "lin": "all.en-ln.tmx", "som": "all.en-so.tmx.zip"}
_PARACRAWL_CODES = {"deu": "de", "fra": "fr", "gle": "ga", "mlt": "mt"}


def read_human_pairs(code: str, pair_count: int = 1000) -> pl.DataFrame:
    """Return the first `pair_count` pairs of Flores dev and devtest (Wikimedia text), from English."""
    directory = get_data_directory() / "flores200"
    splits = [
        [directory / split / f"eng_Latn.{split}", next((directory / split).glob(f"{code}_*"))]
        for split in ("dev", "devtest")
    ]
    return pl.concat(read_frame(files, "eng", code) for files in splits).head(pair_count).drop("row")


@cache
def read_true_pairs(dataset: str, code: str) -> pl.DataFrame:
    """Return the distinct human translations of a corpus in file order, without empty sides and copies."""
    directory, file_code = get_data_directory(), _FILE_CODES.get(code, code)
    if dataset == "mafand":
        files = [directory / f"mafand/text_files/en-{file_code}/test.{side}" for side in ("en", file_code)]
    elif dataset == "ntrex":
        files = [directory / f"ntrex128/newstest2019-{side}.txt" for side in ("src.eng", f"ref.{file_code}")]
    else:
        files = [directory / "tico19/TM" / _TICO_FILES[code]]
    pairs = read_frame(files, "eng", code).drop("row")
    pairs = pairs.filter(pl.col("src") != pl.col("tgt"), pl.col("src") != "", pl.col("tgt") != "")
    return pairs.unique("src", keep="first", maintain_order=True).unique("tgt", keep="first", maintain_order=True)


def make_pool(
    dataset: str,
    code: str,
    noise_fraction: float = 1 / 3,
    noise_type: str = "swapped",
    pair_count: int = 2000,
    seed: int = 0,
) -> pl.DataFrame:
    """Return up to `pair_count` pairs with the column `is_true`. The targets of `noise_fraction` of them are corrupted.

    `swapped` permutes the targets of the noisy rows at random, and `shifted` takes the target of the next line.
    """
    pairs = read_true_pairs(dataset, code).head(pair_count)
    indices = np.random.default_rng(seed).permutation(pairs.height)[: round(noise_fraction * pairs.height)]
    if noise_type == "swapped":
        noise = pairs["tgt"][np.roll(indices, 1)]
    elif noise_type == "shifted":
        noise = pairs["tgt"][(indices + 1) % pairs.height]
    else:
        noise = corrupt_targets(pairs["src"], pairs["tgt"])[noise_type][indices]
    targets = pairs["tgt"].clone().scatter(indices, noise)
    return pairs.with_columns(tgt=targets, is_true=~pl.int_range(pl.len()).is_in(indices.tolist()))


def read_paracrawl_labels(version: str, code: str) -> pl.DataFrame:
    """Return web-mined pairs with `bicleaner` and a human `label`, such as V (valid) or A (misaligned)."""
    subdirectory = {"v3": "paracrawl-v3-validation-data", "v7": "paracrawl-v7-validation"}[version]
    path = get_data_directory() / "paracrawl-human-eval" / subdirectory / f"sorted.en-{_PARACRAWL_CODES[code]}"
    offset = 6 if version == "v3" else 4
    lines = (line.split("\t") for line in path.read_bytes().decode().removesuffix("\n").split("\n"))
    rows = [("eng", code, cells[2], cells[3], float(cells[offset]), cells[offset + 1].strip()) for cells in lines]
    return pl.DataFrame(rows, ["src_lang", "tgt_lang", "src", "tgt", "bicleaner", "label"], orient="row")
