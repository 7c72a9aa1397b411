"""Curation with other tools. Each takes Moses sources, uses one process per core, and returns its kept rows."""

import hashlib
import logging
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import ftfy
import regex
from datasketch import MinHash, MinHashLSH

BOILERPLATE = "all rights reserved|lorem ipsum|uses cookies|enable javascript|^click here|^read more|^privacy policy"
NOISE = re.compile(r"</?[a-zA-Z][^<>]*>|https?://\S+|www\.\S+")
LETTER = regex.compile(r"[\p{L}\p{M}]")
WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")


def read_lines(path):
    return Path(path).read_bytes().decode("utf-8-sig").split("\n")[:-1]


def get_script(source):
    return "Ethiopic" if source["tgt"] == "amh" else "Latin"


def import_peers(_):
    import opusfilter.opusfilter  # noqa: F401


def start_workers(core_count):
    """Return a process pool whose workers have finished their imports."""
    pool = ProcessPoolExecutor(core_count, get_context("spawn"), import_peers, (None,))
    list(pool.map(import_peers, range(4 * core_count)))
    return pool


def sort_by_size(sources):
    return sorted(
        (source.model_dump() for source in sources), key=lambda source: -Path(source["files"][0]).stat().st_size
    )


def compute_minhash(items, empty_minhash):
    signature = empty_minhash.copy()
    signature.update_batch([item.encode() for item in set(items)])
    return signature


def passes_filters(src, tgt, script_pattern):
    letter_counts = [len(LETTER.findall(text)) for text in (src, tgt)]
    return (
        min(letter_counts) > 0
        and all(4 * count >= len(text) for count, text in zip(letter_counts, (src, tgt), strict=True))
        and src.lower() != tgt.lower()
        and max(len(src), len(tgt)) <= 3 * min(len(src), len(tgt)) + 20
        and 5 * len(script_pattern.findall(tgt)) >= letter_counts[1]
        and not re.search(BOILERPLATE, src, re.IGNORECASE)
    )


def _sketch_test_set(file):
    empty_minhash = MinHash(256)
    return [compute_minhash(WORD.findall(line.lower()), empty_minhash) for line in read_lines(file)]


def _curate_with_datasketch(source, test_index):
    near_index, seen_keys, kept = MinHashLSH(0.8, 128), set(), []
    script_pattern, empty_minhash, empty_test_minhash = (
        regex.compile(rf"\p{{{get_script(source)}}}"),
        MinHash(128),
        MinHash(256),
    )
    for row, raw in enumerate(zip(*map(read_lines, source["files"]), strict=True), 1):
        src, tgt = (" ".join(NOISE.sub(" ", ftfy.fix_text(text, uncurl_quotes=False)).split()) for text in raw)
        text = f"{src} ||| {tgt}"
        if not passes_filters(src, tgt, script_pattern) or (key := hashlib.md5(text.encode()).digest()) in seen_keys:
            continue
        seen_keys.add(key)
        if near_index.query(
            signature := compute_minhash((text[i : i + 4] for i in range(len(text) - 3)), empty_minhash)
        ):
            continue
        near_index.insert(row, signature, check_duplication=False)
        if not any(
            test_index.query(compute_minhash(WORD.findall(side.lower()), empty_test_minhash)) for side in (src, tgt)
        ):
            kept.append((row, text))
    Path(f"{source['files'][0]}.datasketch").write_text("".join(f"{text}\n" for _, text in kept), encoding="utf-8")
    return [(source["name"], row) for row, _ in kept]


def run_datasketch(pool, sources, test_sets):
    """Run the paper's pipeline: ftfy, rules, a hash set, and MinHash LSH for near duplicates and test sentences."""
    test_index = MinHashLSH(0.9, 256)
    for index, signature in enumerate(
        signature for signatures in pool.map(_sketch_test_set, test_sets) for signature in signatures
    ):
        test_index.insert(index, signature, check_duplication=False)
    return {
        row
        for rows in pool.map(partial(_curate_with_datasketch, test_index=test_index), sort_by_size(sources))
        for row in rows
    }


def _curate_with_opusfilter(source):
    from opusfilter.opusfilter import OpusFilter

    logging.disable(logging.WARNING)
    files = [list(source["files"]), *([f"{file}.{step}" for file in source["files"]] for step in ("1", "2", "3"))]
    cleaning = [{"RegExpSub": {"patterns": [[NOISE.pattern, " ", 0, []]]}}, {"WhitespaceNormalizer": {}}]
    filters = [
        {"LengthFilter": {"unit": "char", "min_length": 1, "max_length": 10_000}},
        {"LengthRatioFilter": {"unit": "char", "threshold": 3}},
        {"AlphabetRatioFilter": {"threshold": 0.25}},
        {"RegExpFilter": {"regexps": f"(?i){BOILERPLATE}"}},
        {"CharacterScoreFilter": {"scripts": ["Latin", get_script(source)], "thresholds": [0.2, 0.2]}},
        {"SimilarityFilter": {"threshold": 1, "lowercase": True}},
    ]
    steps = [("preprocess", {"preprocessors": cleaning}), ("filter", {"filters": filters}), ("remove_duplicates", {})]
    configuration = {
        "common": {"output_directory": str(Path(files[0][0]).parent)},
        "steps": [
            {"type": step_type, "parameters": {"inputs": files[index], "outputs": files[index + 1], **parameters}}
            for index, (step_type, parameters) in enumerate(steps)
        ],
    }
    with Path(f"{files[0][0]}.log").open("w") as log, redirect_stderr(log):
        OpusFilter(configuration).execute_steps(overwrite=True)
    return files[-1]


def run_opusfilter(pool, sources):
    """Run cleaning, the closest equivalent filters and exact deduplication. Return the files of kept rows."""
    return list(pool.map(_curate_with_opusfilter, sort_by_size(sources)))
