"""Fuzz the readers and the recipe loader with memory and time limits. Each input is read or raises `UserError`.

For a longer run: `python tests/test_fuzz.py SUFFIX DIRECTORY CASE_COUNT SEED`. A failing input stays in the directory.
"""

import faulthandler
import io
import random
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from test_read import COMPRESSORS, ENCODERS, make_zip

from afrislm.assets import RECIPES
from afrislm.corpus.read import read_pairs, read_sentences
from afrislm.errors import UserError
from afrislm.runs.recipe import load_recipe

TIMEOUT_SECONDS, MEMORY_LIMIT_BYTES = 20, 4 << 30  # for one input, and for the process
ROWS = [(f'Good "day", {n}.', f"Ẹ káàárọ̀ <{n}> & ሰላም") for n in range(12)]
COMPRESSOR_BY_SUFFIX = {f"tsv.{end}": compress for end, compress in COMPRESSORS.items()} | {
    "tsv.zip": lambda data: make_zip({"a.tsv": data})
}
SUFFIXES = [*ENCODERS, *COMPRESSOR_BY_SUFFIX, "yaml"]
FRAGMENTS = [bytes([byte]) for byte in b"\0\xff\xc3\r\n\t\"'\\,;:<>&*![]{}-#0"] + [b"9" * 20]
FRAGMENTS += b"null true -1 1e999 .nan \\ud800 &#0; &#xD800; <![CDATA[ {data} {0} <<: \xef\xbb\xbf".split()


def corrupt_bytes(data, rng):
    for _ in range(rng.choice([1, 1, 2, 6])):
        start = rng.randrange(len(data) + 1)
        stop, offset = start + rng.choice([0, 1, 1, 4, 40, len(data)]), rng.randrange(len(data) + 1)
        fragment = rng.choice([b"", rng.randbytes(1), *rng.choices(FRAGMENTS, k=3), data[offset : offset + 30]])
        data = data[:start] + fragment * rng.choice([1, 1, 1, 1, 3000]) + data[stop:]
    return data


def generate_input(suffix, rng):
    if suffix == "yaml":
        name = rng.choice(["demo", "cpu", "replication", "template", "paper", "paper-directions"])
        return corrupt_bytes((RECIPES / f"{name}.yaml").read_bytes() + b"\ndata: .\n", rng)
    data = (
        COMPRESSOR_BY_SUFFIX[suffix](ENCODERS["tsv"](ROWS))
        if suffix in COMPRESSOR_BY_SUFFIX
        else ENCODERS[suffix](ROWS)
    )
    if suffix != "xlsx" or rng.random() < 0.2:
        return corrupt_bytes(data, rng)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:  # corrupt one member, so that the checksums stay valid
        members = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choice([name for name in members if name.startswith("xl/") and "theme" not in name])
    return make_zip(members | {name: corrupt_bytes(members[name], rng)})


def run_fuzzer(suffix, directory, case_count, seed):
    """Return the number of successful reads. Any exception other than `UserError` ends the process."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    rng, file, success_count = random.Random(seed), Path(directory, f"case.{suffix}"), 0
    readers = [load_recipe] if suffix == "yaml" else [lambda path: list(read_pairs([path], "en", "ha")), read_sentences]
    for _ in range(case_count):
        file.write_bytes(generate_input(suffix, rng))
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
        for reader in readers:
            try:
                reader(file)
                success_count += 1
            except UserError as error:
                assert 0 < len(str(error)) < 20_000
    return success_count


@pytest.mark.integration
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_corrupt_input_is_read_or_raises_a_user_error(tmp_path, suffix):
    process = subprocess.run([sys.executable, __file__, suffix, tmp_path, "300", "0"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    assert 0 < int(process.stdout) < 600


if __name__ == "__main__":
    print(run_fuzzer(*sys.argv[1:3], *map(int, sys.argv[3:])))
