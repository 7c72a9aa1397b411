"""A recipe on real corpora, from curation through adaptive synthesis, scoring and training to its report.

It needs only the installed package and the files that it names under the data directory, and downloads nothing:

    afrislm run "$(python tests/real_recipe.py DATA_DIRECTORY OUTPUT_DIRECTORY)"

The teacher and the student are tiny models that are made here, so the scores say nothing about translation quality.
"""

import json
import sys
from pathlib import Path

import polars as pl

from afrislm.train.blank import blank_model
from afrislm.translate.untrained import save_tiny_nllb

NTREX_CODES = {"hau": "hau", "swh": "swa", "yor": "yor", "zul": "zul"}
FLORES_CODES = [f"{code}_Latn" for code in NTREX_CODES]


def get_ntrex_files(data_directory, language):
    names = ("newstest2019-src.eng.txt", f"newstest2019-ref.{NTREX_CODES[language]}.txt")
    return [str(data_directory / "ntrex128" / name) for name in names]


def read_ntrex_pairs(data_directory):
    frames = []
    for language in NTREX_CODES:
        files = get_ntrex_files(data_directory, language)
        src, tgt = (Path(file).read_text(encoding="utf-8").strip().split("\n") for file in files)
        frames.append(pl.DataFrame({"src_lang": "eng", "tgt_lang": language, "src": src, "tgt": tgt}))
    return pl.concat(frames)


def write_real_recipe(data_directory, output_directory, engine="torch"):
    """Write the teacher, the student and the recipe to the new `output_directory`, and return the recipe's path."""
    data_directory, output_directory = Path(data_directory).resolve(), Path(output_directory).resolve()
    pairs = read_ntrex_pairs(data_directory)
    short_pairs = pairs.filter(pl.col("src").str.len_chars().is_between(45, 80))
    teacher_pairs = short_pairs.group_by("tgt_lang", maintain_order=True).head(6)  # with more, most of its output loops
    teacher = save_tiny_nllb(output_directory / "teacher", teacher_pairs, steps=150)
    blank_model(pairs, student := output_directory / "student", width=64, layers=2, vocabulary=2000)

    def describe_flores(role, split):
        files = [str(data_directory / f"flores200/{split}/{code}.{split}") for code in ("eng_Latn", "{tgt}")]
        return {"name": f"Flores {split}", "role": role, "src": "eng", "tgt": FLORES_CODES, "files": files}

    human = [
        {"name": f"NTREX/{code}", "role": "human", "src": "eng", "tgt": code, "limit": 300}
        | {"files": get_ntrex_files(data_directory, code)}
        for code in NTREX_CODES
    ]
    mafand = str(data_directory / "mafand/text_files/en-{tgt}/train")
    parallel = {"name": "MAFAND/yor", "role": "pool", "src": "eng", "tgt": "yor", "limit": 1000}
    documents = {"name": "MAFAND/eng", "src": "eng", "files": f"{mafand}.en".format(tgt="hau"), "limit": 2000}
    synthesis = {
        "teacher": {"use": "nllb", "engine": engine, "model": str(teacher), "max_new_tokens": 96},
        "languages": list(NTREX_CODES),
        "shard_rows": 2000,
        "adaptive": {"recall": 0.9, "probes": ["swh"], "sample": 1000},
    }
    recipe = {
        "description": "Real corpora, with a tiny teacher and a tiny student. Its scores say nothing about quality.",
        "sources": [
            parallel | {"files": [f"{mafand}.en", f"{mafand}.yor"]},
            *human,
            describe_flores("dev", "dev"),
            describe_flores("benchmark", "devtest"),
        ],
        "score": {"estimators": ["light"]},
        "select": {"threshold": 0},
        "mixes": {
            "synthetic": {"sources": [documents], "synthesize": synthesis, "select": {"threshold": None, "top": 150}}
        },
        "train": {"model": str(student), "learning_rate": 3e-3, "precision": "float32", "batch_sequences": 2}
        | {"max_length": 1024, "max_tokens": 60_000, "max_dev_tokens": 4000},
        "evaluate": {"sample": 4, "max_new_tokens": 16},
    }
    (path := output_directory / "real.yaml").write_text(json.dumps(recipe, indent=2), encoding="utf-8")
    return path


if __name__ == "__main__":
    print(write_real_recipe(*sys.argv[1:]))
