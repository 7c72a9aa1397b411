"""The public corpora for the curation benchmarks, and seeded synthetic data of any size derived from them."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import polars as pl

from afrislm.corpus.sources import Source
from afrislm.curate.clean import clean_texts
from afrislm.quality.api import read_frame

WEBCRAWL_PATH = "webcrawl-african/African_English_parallel_corpora/webcrawl-african-{0}-eng.{1}"
CORPUS_FILES = {
    **{code: [WEBCRAWL_PATH.format(code, side) for side in ("eng", code)] for code in ("amh", "hau", "orm", "yor")},
    **{code: [f"mafand/text_files/en-{code}/train.{side}" for side in ("en", code)] for code in ("ibo", "swa")},
    "nso": [f"autshumato/en_nso/ennso_parallel.train.{side}.gz" for side in ("en", "nso")],
    "tsn": [f"autshumato/en_tn/entn_parallel.dev.{side}.gz" for side in ("en", "tn")],
    "zul": [f"autshumato/en_zu/enzu_parallel.{side}.gz" for side in ("en", "zu")],
}


def get_data_directory() -> Path:
    if not (directory := os.environ.get("AFRISLM_TEST_DATA")):
        sys.exit("The benchmarks need the public corpora: set AFRISLM_TEST_DATA (see docs/data.md).")
    return Path(directory)


def read_corpora(data_directory: Path) -> dict[str, pl.DataFrame]:
    return {
        code: read_frame([data_directory / file for file in files], "eng", code) for code, files in CORPUS_FILES.items()
    }


def write_source(directory: Path, code: str, frames: Iterable[pl.DataFrame]) -> Source:
    """Write the frames as two plain Moses files, which every tool can read."""
    files = [directory / f"{code}.{side}" for side in ("src", "tgt")]
    with files[0].open("wb") as src, files[1].open("wb") as tgt:
        for frame in frames:
            for side, file in (("src", src), ("tgt", tgt)):
                frame.select(side).write_csv(file, include_header=False, quote_style="never")
    return Source(name=code, role="pool", files=list(map(str, files)), src="eng", tgt=code)


def recombine_pairs(pairs: pl.DataFrame, row_count: int, seed: int) -> Iterator[pl.DataFrame]:
    """Yield rows that join two real pairs. 10% duplicate another row, and 5% duplicate one with a number added."""
    pairs = pairs.select(clean_texts(pairs[side])["text"].alias(side) for side in ("src", "tgt")).unique(
        maintain_order=True
    )
    pairs = pairs.filter(pl.col("src", "tgt").str.len_chars().is_between(40, 160).pipe(pl.all_horizontal))
    rng = np.random.default_rng(seed)
    choices = rng.integers(len(pairs), size=(row_count, 2))
    draws = rng.random(row_count)
    original_indices = np.flatnonzero(draws >= 0.15)
    choices[draws < 0.15] = choices[rng.choice(original_indices, row_count - len(original_indices))]
    for start in range(0, row_count, 200_000):
        first, second = (pairs[column] for column in choices[start : start + 200_000].T)
        suffix = pl.Series(rng.integers(1000, size=len(first))).cast(pl.String).str.pad_start(4)
        suffix = pl.select(pl.when(pl.Series(draws[start : start + 200_000] < 0.05)).then(suffix).otherwise(pl.lit("")))
        yield pl.DataFrame({side: first[side] + " " + second[side] + suffix.to_series() for side in ("src", "tgt")})
