"""The keyed cache: equal to a dict, with bounded reads, and safe under corruption, kills and concurrent writers."""

import io
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest
import xxhash

from afrislm.store import caches
from afrislm.store.caches import KeyedCache, ScoreCache, compute_text_ids


def make_rows(values):
    column = pl.Series("value", list(values), pl.Int64)
    return pl.DataFrame([compute_text_ids(map(str, column), [""] * len(column)), column])


def lookup_values(cache, values):
    return sorted(cache.lookup(make_rows(values)["id"])["value"])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache with small limits, so that a few thousand rows make a deep tree."""
    for name, limit in {"ROW_GROUP_ROWS": 16, "MAX_SEGMENT_ROWS": 256, "MAX_SEGMENTS": 3}.items():
        monkeypatch.setattr(caches, name, limit)
    return KeyedCache(tmp_path, {"value": pl.Int64})


@pytest.mark.parametrize("seed", range(3))
def test_lookup_equals_a_set(cache, seed):
    generator, expected = random.Random(seed), set()
    for _ in range(25):
        rows = make_rows(generator.choices(range(6000), k=generator.choice([0, 1, 30, 400])))
        if generator.random() < 0.3:  # one id range, as a partition of scoring adds
            rows = rows.filter(pl.col("id").str.starts_with("a"))
        cache.add(rows)
        expected.update(rows["value"])
        queried = generator.choices(range(6000), k=generator.choice([0, 5, 50]))
        assert lookup_values(cache, queried) == sorted(expected.intersection(queried))
    assert lookup_values(cache, range(6000)) == sorted(expected)
    assert max(len(list(directory.glob("*.parquet"))) for directory in cache.directory.glob("**/")) <= 3


def measure_lookup(cache, ids):
    """The bytes read, files opened and names listed by one lookup."""
    counts, list_names, read_footer = {"files": [], "names": []}, caches.list_names, caches._read_footer

    def count_bytes():
        return int(Path("/proc/self/io").read_text().split()[1])

    def count_names(directory):
        counts["names"] += (names := list_names(directory))
        return names

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(caches, "list_names", count_names)
        patch.setattr(caches, "_read_footer", lambda file: counts["files"].append(file) or read_footer(file))
        start = count_bytes()
        matches = cache.lookup(ids)
        return {"bytes": count_bytes() - start, **{name: len(items) for name, items in counts.items()}}, matches.height


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's I/O counters")
def test_lookup_cost_is_bounded_by_the_depth_and_not_by_the_row_count(cache):
    ids, row_count = make_rows([0, 1, -1, -2])["id"], 0
    for target_count in (2_000, 32_000):
        for start in range(row_count, target_count, 2000):
            cache.add(make_rows(range(start, start + 2000)))
        row_count = target_count
        cache.lookup(ids)  # imports are reads too
        cost, match_count = measure_lookup(cache, ids)
        files = list(cache.directory.rglob("*.parquet"))
        depth = max(len(file.relative_to(cache.directory).parts) for file in files)
        assert match_count == 2 and cost["files"] <= len(ids) * depth * 3 and cost["names"] <= len(ids) * depth * 19
        assert cost["bytes"] < 5000 * cost["files"]
    assert depth == 3 and cost["bytes"] < sum(file.stat().st_size for file in files) / 30


def test_a_corrupted_byte_never_gives_a_wrong_row(cache):
    cache.add(rows := make_rows(range(20)))
    (file,) = cache.directory.glob("*.parquet")
    data, match_counts = file.read_bytes(), set()
    for index in range(len(data)):
        file.write_bytes(data[:index] + bytes([data[index] ^ 1 << index % 8]) + data[index + 1 :])
        matches = cache.lookup(rows["id"])
        assert set(matches.rows()) <= set(rows.rows())
        match_counts.add(matches.height)
    assert {0, 4, 16} <= match_counts  # the footer, or one of the two row groups


def test_concurrent_writers_lose_no_row_and_readers_miss_none(cache):
    cache.add(make_rows(range(-50, 0)))

    def add_and_check(start):
        cache.add(make_rows(values := range(start, start + 60)))
        return lookup_values(cache, [*range(-50, 0, 10), *values[::10]]) == [*range(-50, 0, 10), *values[::10]]

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(add_and_check, range(0, 3000, 60)))
    assert sorted(pl.read_parquet(list(cache.directory.rglob("*.parquet")))["value"]) == list(range(-50, 3000))


def test_an_interrupted_merge_loses_no_row_and_is_taken_over(cache, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(caches, "_read_segment", raise_interrupt)
        for value in range(4):
            cache.add(make_rows([value]))
    cache.add(make_rows([4]))
    assert lookup_values(cache, range(9)) == list(range(5)) and len(list(cache.directory.iterdir())) == 5
    later = time.time() + caches.CLAIM_TIMEOUT + 2
    monkeypatch.setattr(time, "time", lambda: later)
    cache.add(make_rows([5]))
    assert lookup_values(cache, range(9)) == list(range(6)) and len(list(cache.directory.iterdir())) == 1


@pytest.mark.parametrize("is_writable", [True, False])
def test_format_1_score_files_are_read_and_migrated(tmp_path, monkeypatch, is_writable):
    rows = make_rows(range(30)).sort("id").select("id", x=pl.col("value").cast(pl.Float32))
    (directory := tmp_path / "eng-hau").mkdir()
    for index, batch in enumerate(rows.iter_slices(10)):
        batch.write_parquet(buffer := io.BytesIO())
        data = buffer.getvalue()
        name = f"{batch['id'][0][:8]}-{batch['id'][-1][:8]}-{len(data)}-{xxhash.xxh3_64_hexdigest(data)}.parquet"
        (directory / name).write_bytes(data[:-1] if index == 2 else data)
    released = set(directory.iterdir())

    def deny_write(*_):
        raise PermissionError

    if not is_writable:
        monkeypatch.setattr(caches, "_write_segment", deny_write)
    cache, keys = ScoreCache(tmp_path, ("x",)), rows.select("id", src_lang=pl.lit("eng"), tgt_lang=pl.lit("hau"))
    assert cache.lookup(keys[:3])["x"].equals(rows["x"][:3])
    assert len(released & set(directory.iterdir())) == (2 if is_writable else 3)
    for _ in range(2):
        assert cache.lookup(keys)["x"].to_list() == [*rows["x"][:20], *[None] * 10]
