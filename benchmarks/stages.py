"""The wall time of a recipe's stages, and of commands that use its model, at one size and at ten times that size.

    python -m benchmarks.stages

The student is `afrislm blank`'s default and the teacher a tiny NLLB, so that model time does not dominate our overhead.
There is no peer. A time that grows more than tenfold indicates superlinear scaling.
"""

import json
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from afrislm.translate.untrained import sample_pairs, save_tiny_nllb
from benchmarks.commands import AFRISLM, time_command, write_pool
from benchmarks.corpora import get_data_directory

PAIR_COUNT = 2000  # in the pool
SENTENCE_COUNT = 100  # in each of the teacher's input, the dev data and the test set
RECIPE = """
sources:
  - {name: pool, role: pool, src: eng, tgt: afr, files: [pool.en, pool.af]}
  - {name: human, role: human, src: eng, tgt: afr, files: [human.en, human.af]}
  - {name: dev, role: dev, src: eng, tgt: afr, files: [dev.en, dev.af]}
  - {name: test, role: benchmark, src: eng, tgt: afr, files: [devtest.en, devtest.af]}
select: {threshold: -1, tokens: 1_000_000_000}
mixes:
  synthetic:
    sources: [{name: news, src: eng, files: news.en}]
    curate: {lid: none}
    synthesize: {teacher: {use: ctranslate2, model: ./teacher, max_new_tokens: 64}, languages: [swh]}
    select: {by: none}
train: {model: ./blank, precision: float32, learning_rate: 2e-3, batch_sequences: 4, max_length: 1024}
train_on: [pool]
evaluate: {max_new_tokens: 32}
"""


def write_inputs(directory: Path, scale: int) -> None:
    write_pool(directory, PAIR_COUNT * scale)
    files = {
        f"{split}.{code}": f"flores200/{split}/{name}_Latn.{split}"
        for split in ("dev", "devtest")
        for code, name in (("en", "eng"), ("af", "afr"))
    }
    lines = {name: (get_data_directory() / file).read_bytes().splitlines(keepends=True) for name, file in files.items()}
    for name, split_lines in lines.items():
        (directory / name).write_bytes(b"".join(split_lines[: SENTENCE_COUNT * scale]))
    for name, file in {"human.af": "ref.afr", "human.en": "src.eng"}.items():
        ntrex_lines = (
            (get_data_directory() / f"ntrex128/newstest2019-{file}.txt").read_bytes().splitlines(keepends=True)
        )
        (directory / name).write_bytes(b"".join(ntrex_lines[:900]))
    (directory / "news.en").write_bytes(b"".join(ntrex_lines[900:][: SENTENCE_COUNT * scale]))
    save_tiny_nllb(directory / "teacher", sample_pairs("human").filter(tgt_lang="swh").head(40))
    (directory / "own.yaml").write_text(RECIPE)


def time_stages(directory: Path, *overrides: str, store: str) -> dict[str, int]:
    """Run the recipe, and sum the durations that it reports by stage kind."""
    command = [AFRISLM, "run", "own.yaml", "--store", store, *(f"--set={override}" for override in overrides)]
    stderr, seconds_by_kind = (
        subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stderr,
        Counter[str](),
    )
    for kind, elapsed in re.findall(r"\] (\w+) .*built in (\d+) s", stderr):
        seconds_by_kind[kind] += int(elapsed)
    return dict(seconds_by_kind)


def measure_scale(directory: Path, scale: int) -> dict[str, dict[str, float]]:
    write_inputs(directory, scale)
    pair, run = ("--src", "en", "--tgt", "af"), ("--run", "own", "--store", "store")
    commands = {"blank": time_command(directory, "blank", "pool.en", "pool.af", *pair, "--out", "blank")}
    synthesis_seconds = time_stages(directory, "train_on=[synthetic]", "train=null", "evaluate=null", store="other")
    stages = time_stages(directory, store="store") | {"synthesize": synthesis_seconds["synthesize"]}
    length_limit = ("--max-new-tokens", 32)
    command_arguments = {
        "translate": ("translate", "devtest.en", *pair, *run, *length_limit, "--allow-incomplete"),
        "compare": ("compare", "before", "after", *run),
        "sheet": ("sheet", "before", "after", *run, "--out", "sheet.xlsx"),
        "figures": ("figures", *run, "--out", "figures"),
    }
    return {
        "stages": stages,
        "commands": commands
        | {name: time_command(directory, *arguments) for name, arguments in command_arguments.items()},
    }


if __name__ == "__main__":
    results: dict = {"name": "stages", "ratios": {}}
    for size, scale in {"small": 1, "ten times": 10}.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            results[size] = measure_scale(Path(temporary_directory), scale)
    print(json.dumps(results))
