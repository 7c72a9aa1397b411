import random
import re
from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from afrislm.curate import near
from afrislm.curate.clean import clean_texts
from afrislm.curate.near import (
    Near,
    compute_sketches,
    find_candidate_links,
    get_partition_count,
    near_duplicates,
    verify_candidates,
)
from afrislm.curate.prefix_trie import Deduplicator, build_vocabulary
from afrislm.curate.shingles import Ragged
from afrislm.curate.similarity import (
    build_jaccard_index,
    find_duplicate_sets,
    find_duplicates_in_groups,
    search_jaccard_index,
)
from afrislm.errors import UserError
from afrislm.runs.plan import plan
from afrislm.store.artifact import Artifact
from afrislm.store.stage import build_stage
from benchmarks.growth import count_work, deduplicate_files
from benchmarks.templates import generate_pairs

UNITS = pytest.mark.parametrize("unit", ["chars", "tokens"])


def compute_jaccard(a, b):
    shared = len(a & b)
    return shared / max(len(a) + len(b) - shared, 1)


def build_reference_sets(pairs, unit, split=str.split):
    rows = [[re.sub("[‘’ʼ]", "'", side) for side in row] for row in pairs.select("^(src|tgt)$").rows()]
    if unit == "tokens":
        return [{(side, token) for side, text in enumerate(row) for token in split(text)} for row in rows]
    return [{text[i : i + 4] for i in range(max(len(text) - 3, 1))} for text in map(" ||| ".join, rows)]


def deduplicate_by_brute_force(sets, threshold):
    kept, removed = [], set()
    for row, a in enumerate(sets):
        if any(compute_jaccard(a, b) >= threshold for b in kept):
            removed.add(row)
        else:
            kept.append(a)
    return removed


def assert_removals_match(pairs, settings, expected=None, split=str.split):
    """Each removal is true and names an earlier kept row, and 99% of the `expected` ones are made."""
    sets, result = build_reference_sets(pairs, settings.unit, split), near_duplicates(pairs, settings)
    removed = set(result["place"])
    for row, other, similarity in result.rows():
        assert other < row and other not in removed
        assert similarity == compute_jaccard(sets[row], sets[other]) >= settings.threshold
    expected = deduplicate_by_brute_force(sets, settings.threshold) if expected is None else expected
    assert len(removed & expected) >= 0.99 * len(expected) > 0
    return removed


def generate_words(rng, count):
    return ["".join(rng.choices("abdeẹfgiklmnoọprsṣtuwyɓɗƙ", k=rng.randint(4, 7))) for _ in range(count)]


def build_pairs(rows):
    halves = [(" ".join(row[: len(row) // 2]), " ".join(row[len(row) // 2 :])) for row in rows]
    return pl.DataFrame(halves, ["src", "tgt"], orient="row")


def generate_clusters(count, cluster_count, seed=0):
    """Each row is an earlier one with a few words changed, so clusters are dense and full of chains."""
    rng = random.Random(seed)
    rows = [generate_words(rng, rng.randint(20, 40)) for _ in range(cluster_count)]
    while len(rows) < count:
        rows.append(row := list(rng.choice(rows)))
        for word in generate_words(rng, rng.randint(1, 3)):
            row[rng.randrange(len(row))] = word
    rng.shuffle(rows)
    return build_pairs(rows)


def to_ragged(sets):
    values = np.array([value + 1 for members in sets for value in members], np.uint64)
    return Ragged(values, np.cumsum([0, *map(len, sets)]))


SETS = st.lists(st.sets(st.integers(0, 11)), max_size=40)


@given(SETS, SETS, st.sampled_from([0.5, 0.6, 2 / 3, 0.7, 0.75, 0.8, 0.9, 1.0]))
def test_the_exact_search_equals_brute_force(sets, queries, threshold):
    matches, _ = find_duplicate_sets([to_ragged(sets[:7]), to_ragged(sets[7:])], threshold)
    assert set(np.flatnonzero(matches >= 0)) == deduplicate_by_brute_force(sets, threshold)
    assert (
        (find_duplicates_in_groups(to_ragged(sets), np.zeros(len(sets), int), threshold)[0] >= 0) == (matches >= 0)
    ).all()
    queries += [members | {99} for members in sets]
    for members, other in zip(
        queries,
        search_jaccard_index(build_jaccard_index([to_ragged(sets)], threshold), to_ragged(queries)),
        strict=True,
    ):
        assert (other >= 0) == any(compute_jaccard(members, b) >= threshold for b in sets)
        assert other < 0 or compute_jaccard(members, sets[other]) >= threshold


@pytest.mark.parametrize("threshold", [0.5, 2 / 3, 0.8, 0.9])
@pytest.mark.parametrize(
    ("shared_count", "distinct_count", "vocabulary"), [(0, 14, 24), (30, 10, 60), (70, 16, 300), (10, 5, 40)]
)
def test_the_exact_search_equals_brute_force_when_no_token_is_rare(threshold, shared_count, distinct_count, vocabulary):
    rng = random.Random(shared_count)
    sets = [
        {
            *range(rng.randint(0, 2), shared_count),
            *rng.sample(range(100, 100 + vocabulary), rng.randint(distinct_count // 2, distinct_count)),
        }
        for _ in range(600)
    ]
    assert set(np.flatnonzero(find_duplicate_sets([to_ragged(sets)], threshold)[0] >= 0)) == deduplicate_by_brute_force(
        sets, threshold
    )


@UNITS
@pytest.mark.parametrize("max_exact_rows", [near._MAX_EXACT_ROWS, 1], ids=["exact search", "prefix trie"])
@pytest.mark.parametrize(("cluster_count", "threshold"), [(1, 0.8), (100, 0.8), (20, 0.5), (20, 0.9)])
def test_dense_clusters(monkeypatch, unit, cluster_count, threshold, max_exact_rows):
    monkeypatch.setattr(near, "_MAX_EXACT_ROWS", max_exact_rows)
    assert_removals_match(generate_clusters(700, cluster_count), Near(unit=unit, threshold=threshold))


@pytest.mark.parametrize(("size", "count"), [(5, 3000), (20, 3000), (150, 1500), (1500, 300)])
@UNITS
def test_pairs_at_the_threshold_are_removed_and_those_just_below_are_kept(unit, size, count):
    rng, rows = random.Random(size), []
    for _ in range(count):
        if unit == "chars":
            text = "".join(map(chr, rng.sample(range(0x4E00, 0x9000), size + 4)))
            rows += [text[: size * 4 // 5 + 3], text[: size + 3], text]
        else:
            tokens = [f"w{number}" for number in rng.sample(range(10**9), size + 1)]
            rows += [" ".join(tokens[:end]) for end in (size * 4 // 5, size, size + 1)]
    at, below = (pl.DataFrame({"src": rows[::3] + rows[offset::3]}) for offset in (1, 2))
    assert_removals_match(at, Near(unit=unit), expected=set(range(count, 2 * count)))
    assert near_duplicates(below, Near(unit=unit)).is_empty()


@pytest.mark.parametrize("distinct_count", [5, 10, 15, 20, 30])
def test_duplicates_are_found_among_many_rows_of_one_template(distinct_count):
    rng = random.Random(distinct_count)
    template = [f"t{i}" for i in range(44 - distinct_count)]
    rows = [template + [f"r{row}w{i}" for i in range(distinct_count + 1)] for row in range(12_000)]
    rows += [[*row[:-5], *generate_words(rng, 5)] for row in rng.sample(rows, 1500)]
    pairs = pl.DataFrame({"src": [" ".join(row) for row in rows]})
    assert min(assert_removals_match(pairs, Near(unit="tokens"), expected=set(range(12_000, 13_500)))) >= 12_000


@UNITS
def test_100_000_nearly_identical_rows_keep_only_the_first(unit):
    src = "Your order has been sent and should arrive at the shop within three days, number {}"
    pairs = pl.select(src=pl.format(src, pl.int_range(100_000)), tgt=pl.lit("Oda yako imetumwa na itafika siku tatu"))
    removed = near_duplicates(pairs, Near(unit=unit))
    assert removed["place"].to_list() == list(range(1, 100_000))
    assert removed["duplicate_of"].max() == 0


def test_100_000_rows_of_a_template_just_below_the_threshold_are_all_kept():
    template = " ".join(f"t{i}" for i in range(23))  # 23 shared of 29
    row = pl.int_range(100_000)
    pairs = pl.select(src=pl.format(template + " a{} b{} c{}", row, row, row))
    assert near_duplicates(pairs, Near(unit="tokens")).is_empty()


@UNITS
@pytest.mark.parametrize(
    ("shard_rows", "band_partition_count", "group_partition_count"), [(1500, 3, 1), (211, 21, 2), (800, 70, 5)]
)
def test_the_result_does_not_depend_on_the_partitioning(
    tmp_path, monkeypatch, unit, shard_rows, band_partition_count, group_partition_count
):
    settings = Near(unit=unit)
    pairs = generate_clusters(1500, 60).with_columns(place=pl.int_range(pl.len(), dtype=pl.UInt64) * 7 + 2**63)
    expected = near_duplicates(pairs, settings)
    monkeypatch.setattr(near, "_SPILL_ROWS", 400)
    shards = [pairs.clear(), *pairs.iter_slices(shard_rows), pairs.clear()]
    files = [tmp_path / f"[{k}].parquet" for k in range(len(shards))]
    for shard, file in zip(shards, files, strict=True):
        compute_sketches(shard, settings).write_parquet(file)
    links = [
        find_candidate_links(files, settings, partition, band_partition_count)
        for partition in range(band_partition_count)
    ]
    results = [
        verify_candidates(links, files, shards.__getitem__, settings, partition, group_partition_count)
        for partition in range(group_partition_count)
    ]
    assert len(expected) > 300 and pl.concat(results).sort("place").equals(expected)


@given(SETS, st.integers(0, 40), st.sampled_from([0.5, 2 / 3, 0.8, 0.9, 1.0]))
def test_the_prefix_trie_equals_brute_force_while_no_list_overflows(sets, sample_size, threshold):
    sets = sets[:16]
    deduplicator = Deduplicator(build_vocabulary([to_ragged(sets[:sample_size])]), len(sets), threshold)
    results = [deduplicator.add_sets(to_ragged(batch)) for batch in (sets[:7], sets[7:])]
    matches, similarities = (np.concatenate(column) for column in zip(*results, strict=True))
    removed, kept = np.flatnonzero(matches >= 0), np.flatnonzero(matches < 0)
    assert set(removed) == deduplicate_by_brute_force(sets, threshold)
    assert all(similarities[row] == compute_jaccard(sets[row], sets[kept[matches[row]]]) for row in removed)


def test_the_prefix_trie_grows_past_an_unrepresentative_sample():
    rng = random.Random(0)
    sets = [set(rng.sample(range(3000), rng.randint(1, 900))) for _ in range(200)]
    deduplicator = Deduplicator(build_vocabulary([to_ragged([{1}, {1}])]), 400, 0.8)
    assert deduplicator.add_sets(to_ragged(sets * 2))[0].tolist() == [-1] * 200 + list(range(200))
    with pytest.raises(ValueError, match="row_count=400"):
        deduplicator.add_sets(to_ragged([{1}]))


@pytest.mark.parametrize(
    ("template", "unit"),
    [("transfer", "chars"), ("variable_length", "chars"), ("weather", "chars"), ("weather", "tokens")],
)
def test_a_large_templated_group_matches_the_exact_search(template, unit):
    pairs, settings = generate_pairs(template, 12_000).drop("place"), Near(unit=unit)
    pairs = pl.concat([pairs, pairs.sample(300, seed=0).with_columns(pl.col("src").str.replace(r"\d", "x"))])
    expected = np.flatnonzero(find_duplicate_sets(near.iter_row_sets(pairs, settings), settings.threshold)[0] >= 0)
    assert_removals_match(pairs, settings, set(expected), split=re.compile(r"\w+|\S").findall)


@pytest.mark.parametrize("template", ["transfer", "identical"])
def test_spilling_to_disk_bounds_the_records_in_memory_and_changes_no_result(monkeypatch, template):
    pairs, settings = generate_pairs(template, 9000), Near()
    expected, expected_links = (
        near_duplicates(pairs, settings),
        find_candidate_links([compute_sketches(pairs, settings)], settings, 3, 21),
    )
    for name, value in {"_MAX_RECORDS": 3000, "_MAX_ARRAY_BYTES": 4000, "_SPILL_ROWS": 1000}.items():
        monkeypatch.setattr(near, name, value)
    shards = [pairs.clear(), *pairs.iter_slices(1700)]
    sketches = [compute_sketches(shard, settings) for shard in shards]
    with count_work() as counts:
        links = [find_candidate_links(sketches, settings, partition, 21) for partition in range(21)]
    assert 0 < counts["max_records"] <= 3000 and links[3].equals(expected_links)
    results = [verify_candidates(links, sketches, shards.__getitem__, settings, partition, 2) for partition in range(2)]
    assert len(expected) > 0 and pl.concat(results).sort("place").equals(expected)


def test_a_large_group_rejects_shards_out_of_order(monkeypatch):
    monkeypatch.setattr(near, "_SPILL_ROWS", 1000)
    shards = [generate_pairs("identical", 5000, start) for start in (5000, 0)]
    sketches = [compute_sketches(shard, Near()) for shard in shards]
    with pytest.raises(UserError, match="ascending order of `place`"):
        verify_candidates([find_candidate_links(sketches, Near())], sketches, shards.__getitem__, Near())


def count_file_work(directory, template, row_count):
    paths = [directory / f"{start}.parquet" for start in range(0, row_count, 10_000)]
    for path in paths:
        generate_pairs(template, 10_000, int(path.stem)).write_parquet(path)
    with count_work() as counts:
        deduplicate_files(paths, row_count, Near(scope="global"))
    return counts


@pytest.mark.parametrize(("template", "max_comparisons_per_row"), [("transfer", 1100), ("identical", 100)])
def test_work_per_row_is_bounded(tmp_path, monkeypatch, template, max_comparisons_per_row):
    monkeypatch.setattr(near, "_MAX_RECORDS", 40_000)
    small, large = (count_file_work(tmp_path, template, row_count) for row_count in (10_000, 100_000))
    assert large["max_records"] <= 40_000
    assert 0 < large["bytes_read"] <= 10.1 * small["bytes_read"]
    assert 100_000 <= large["comparisons"] <= 100_000 * max_comparisons_per_row


@UNITS
def test_the_number_of_passes_over_the_sketches_is_bounded(unit):
    assert {get_partition_count(10**power, Near(unit=unit)) for power in range(6, 10)} == {2}


def test_only_shards_with_linked_rows_are_loaded_and_a_changed_shard_raises():
    rows = pl.DataFrame({"place": [1, 2, 3], "src": ["Habari za asubuhi rafiki", "Sannu", "Habari za asubuhi rafiki!"]})
    sketches, loaded = [compute_sketches(shard, Near()) for shard in rows.iter_slices(1)], []
    links = [find_candidate_links(sketches, Near())]
    assert verify_candidates(links, sketches, lambda k: loaded.append(k) or rows, Near())["place"].to_list() == [3]
    assert loaded == [0, 2]
    with pytest.raises(UserError, match="Shard 2"):
        verify_candidates(links, sketches, lambda _: rows[:2], Near())


@UNITS
@pytest.mark.parametrize(("scope", "removed"), [("pair", [(2, 0)]), ("global", [(1, 0), (2, 0)])])
def test_scope_separates_language_pairs(unit, scope, removed):
    pairs = pl.DataFrame({"tgt_lang": ["zul", "xho", "zul"]}).with_columns(
        src_lang=pl.lit("eng"), src=pl.lit("Water"), tgt=pl.lit("Amanzi")
    )
    assert near_duplicates(pairs, Near(unit=unit, scope=scope)).drop("similarity").rows() == removed


@UNITS
def test_short_and_empty_rows(unit):
    texts = ["Ee", "’n", "ọkọ", "", "ọkọ̀", "oko", None, "Ee", "'n", "", "Ina kwana"]
    for pairs in (pl.DataFrame({"src": texts}), pl.DataFrame({"src": texts, "tgt": None})):
        assert near_duplicates(pairs, Near(unit=unit)).rows() == [(7, 0, 1.0), (8, 1, 1.0)]
        assert near_duplicates(pairs.clear(), Near(unit=unit)).columns == ["place", "duplicate_of", "similarity"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a"]}, "needs a column `src`"),
        ({"src": ["a", "b"], "place": [1, 1]}, "`place` must hold distinct"),
        ({"src": ["a", "b"], "place": [-1, 1]}, "`place` must hold distinct"),
        ({"src": ["a", "b"], "place": ["Kano", "Jos"]}, "`place` must hold distinct"),
    ],
)
def test_invalid_frames_raise(columns, message):
    with pytest.raises(UserError, match=message):
        near_duplicates(pl.DataFrame(columns))


def test_bpe_tokens(tmp_path):
    pairs = generate_clusters(400, 30)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.train_from_iterator(pairs["src"], trainers.BpeTrainer(vocab_size=600, show_progress=False))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert_removals_match(
        pairs, Near(unit="tokens", tokenizer=str(tmp_path)), split=lambda text: tokenizer.encode(text).ids
    )


def test_corrected_flores_duplicates_the_original(data):
    def read_lines(directory, name):
        return (data / directory / "devtest" / f"{name}_Latn.devtest").read_text("utf-8").rstrip("\n").split("\n")[:400]

    sides = {
        "src": read_lines("flores200", "eng") * 2,
        "tgt": read_lines("flores200", "zul") + read_lines("flores200-corrected", "zul"),
    }
    assert_removals_match(
        pl.DataFrame({side: clean_texts(pl.Series(texts))["text"] for side, texts in sides.items()}), Near()
    )


def test_a_round_after_selection_scans_its_inputs_once_per_process(tmp_path, monkeypatch):
    mix = plan("sample", ["curate={lid: none, near: null}", "select={by: none}", "near=[{}]"], tmp_path).get_stage(
        "mix"
    )
    sketch_stage, scans, scan = mix.near[0].link.sketch, Counter(), Artifact.scan_table
    build_stage(mix.chosen)
    monkeypatch.setattr(
        Artifact, "scan_table", lambda self, table: scans.update([(self.path, table)]) or scan(self, table)
    )
    monkeypatch.setattr(type(mix), "count_partitions", lambda self: 3)
    build_stage(sketch_stage)
    assert sketch_stage.count_partitions() > 1 and scans[mix.chosen.artifact.path, "chosen"] == 1
    assert len(build_stage(mix).list_files("examples")) == 3 and scans[mix.near[0].artifact.path, "verdicts"] == 1
