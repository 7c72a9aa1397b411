"""Near deduplication beside rensa and datatrove: the same 4-character shingles, 128 permutations and threshold 0.8."""

import json
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
import polars as pl
from xxhash import xxh64_intdigest

from afrislm.curate.clean import build_dedup_key
from afrislm.curate.near import Near, iter_row_sets, near_duplicates
from afrislm.curate.similarity import build_jaccard_index, find_duplicate_sets, search_jaccard_index

SETTINGS = Near()
DATATROVE_ROWS = 30_000  # it is too slow for more, and a smaller index only helps it


def join_sides(pairs: pl.DataFrame) -> list[str]:
    return pairs.select(build_dedup_key(pl.concat_str("src", "tgt", separator=" ||| "))).to_series().to_list()


def list_shingles(text: str) -> list[str]:
    return [text[i : i + 4] for i in range(len(text) - 3)]


def run_afrislm(pairs: pl.DataFrame) -> np.ndarray:
    return near_duplicates(pairs, SETTINGS)["place"].to_numpy()


def run_rensa(pairs: pl.DataFrame) -> np.ndarray:
    """As under "Keep unique documents" in its README."""
    from rensa import RMinHashDeduplicator

    dedup = RMinHashDeduplicator(threshold=SETTINGS.threshold, num_perm=SETTINGS.permutation_count, use_lsh=True)
    keep = dedup.add_pairs((str(i), list_shingles(text)) for i, text in enumerate(join_sides(pairs)))
    return np.flatnonzero(~np.array(keep))


def run_datatrove(pairs: pl.DataFrame) -> np.ndarray:
    """Its signature, bucket and cluster steps with their default bands, and no normalisation of the text."""
    from datatrove.data import Document
    from datatrove.pipeline.dedup import minhash
    from datatrove.utils.logging import logger
    from datatrove.utils.text import TextNormConfig
    from datatrove.utils.word_tokenizers import WordTokenizer

    class Shingles(WordTokenizer):
        def word_tokenize(self, text):
            return list(set(list_shingles(text)))

        sent_tokenize = span_tokenize = None

    logger.disable("datatrove")
    config = minhash.MinhashConfig(n_grams=1, norm_config=TextNormConfig(False, False, False, False, False))
    documents = (Document(text, str(i)) for i, text in enumerate(join_sides(pairs)))
    with tempfile.TemporaryDirectory() as directory:
        signatures = minhash.MinhashDedupSignature(f"{directory}/signatures", config, Shingles())
        # Its own wrapper passes a str to the same function, which xxhash 4 refuses.
        signatures._hash_func = lambda shingle: xxh64_intdigest(shingle.encode())
        signatures.run(documents)
        buckets = minhash.MinhashDedupBuckets(
            f"{directory}/signatures", f"{directory}/pairs", None, config, lines_to_buffer=-1
        )
        for bucket in range(config.num_buckets):
            buckets.run(None, bucket, config.num_buckets)
        clusters = minhash.MinhashDedupCluster(f"{directory}/pairs", f"{directory}/remove", config, lines_to_buffer=-1)
        clusters.run()
        if not clusters.output_folder.exists("000000.remove"):
            return np.empty(0, np.int64)
        return np.fromfile(f"{directory}/remove/000000.remove", "<u4")


def find_exact_removals(pairs: pl.DataFrame) -> np.ndarray:
    """What brute force removes, by the exact search and without MinHash."""
    return np.flatnonzero(find_duplicate_sets(iter_row_sets(pairs, SETTINGS), SETTINGS.threshold)[0] >= 0)


def count_errors(pairs: pl.DataFrame, removed: np.ndarray) -> dict:
    """Errors by the true Jaccard values, whichever row of a cluster a tool chooses to keep."""
    is_removed = np.isin(np.arange(len(pairs)), removed)
    kept = pairs.filter(~is_removed)
    index = build_jaccard_index(iter_row_sets(kept, SETTINGS), SETTINGS.threshold)
    false_removal_count = sum(
        int((search_jaccard_index(index, sets) < 0).sum()) for sets in iter_row_sets(pairs.filter(is_removed), SETTINGS)
    )
    return {"removed": len(removed), "removed_falsely": false_removal_count, "missed": len(find_exact_removals(kept))}


def measure_tool(tool: Callable[[pl.DataFrame], np.ndarray], pairs: pl.DataFrame) -> dict:
    tool(pairs.head(2_000))  # imports and compilation
    start = time.perf_counter()
    removed = tool(pairs)
    seconds = time.perf_counter() - start
    return {"pairs": len(pairs), "pairs_per_second": round(len(pairs) / seconds), **count_errors(pairs, removed)}


def compare_tools(pairs: pl.DataFrame) -> dict:
    """Speed and errors of each tool on cleaned `pairs`, and under `ratios` our throughput over each peer's."""
    pairs = pairs.select("src", "tgt")
    tools = {
        "afrislm": measure_tool(run_afrislm, pairs),
        "rensa": measure_tool(run_rensa, pairs),
        "datatrove": measure_tool(run_datatrove, pairs.head(DATATROVE_ROWS)),
    }
    speed = {name: result["pairs_per_second"] for name, result in tools.items()}
    return {**tools, "ratios": {peer: round(speed["afrislm"] / speed[peer], 2) for peer in ("rensa", "datatrove")}}


if __name__ == "__main__":
    print(json.dumps({"name": "near", **compare_tools(pl.read_parquet(sys.argv[1]))}))
