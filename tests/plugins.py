"""Plug-ins that the tests name in recipes, as a user would."""

import os
import signal
from pathlib import Path

import numpy as np
import polars as pl
import xxhash

from afrislm.assets import SAMPLE
from afrislm.protocols import Scale, Translation


def _hash_to_uniform(*texts):
    return xxhash.xxh3_64_intdigest("\t".join(texts).encode()) / 2**64


class Noisy:
    """A synthetic quality of the pair, plus noise that depends on `name`. It logs each scored row to $SCORED."""

    def __init__(self, name, error=False, cost=0):
        self.scales = (Scale(name, False, 0, 25) if error else Scale(name),)
        self.cost = cost

    def score(self, pairs):
        (scale,) = self.scales
        rows = pairs.select("src", "tgt").rows()
        _append_log("SCORED", ((scale.name, *row) for row in pairs.iter_rows()))
        quality = np.array([_hash_to_uniform(*sorted(row)) + _hash_to_uniform(scale.name, *row) / 3 for row in rows])
        return quality if scale.higher_is_better else np.clip(12 - 10 * quality, 0, 25)


class Matching(Noisy):
    """`Noisy` with a penalty if the two sides have different four-digit numbers, or are a swap of sample pairs."""

    def __init__(self, name, cost=0):
        super().__init__(name, name == "error", cost)

    def score(self, pairs):
        table = pl.read_csv(SAMPLE / "human.tsv", separator="\t", quote_char=None)
        indices = {text: index for index, row in enumerate(table.iter_rows()) for text in row}
        keys = [
            pairs[side].replace_strict(indices, default=pairs[side].str.extract(r"(\d{4})").cast(pl.Int64))
            for side in ("src", "tgt")
        ]
        penalties = np.where(keys[0].ne_missing(keys[1]), 1, 0)
        return super().score(pairs) + (12 if self.scales[0].name == "error" else -3) * penalties


class Fragile(Noisy):
    """Once the file $FAULT_COUNTDOWN has counted down to 0, it kills its process, or with $RAISE set, raises."""

    def score(self, pairs):
        countdown_file = Path(os.environ.get("FAULT_COUNTDOWN", "/nonexistent"))
        if countdown_file.exists():
            remaining_calls = int(countdown_file.read_text())
            if remaining_calls == 0 and os.environ.get("RAISE"):
                raise ZeroDivisionError("injected fault")
            if remaining_calls == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            countdown_file.write_text(str(remaining_calls - 1))
        return super().score(pairs)


class Constant:
    scales = (Scale("constant"),)

    def __init__(self, value):
        self.value = float(value)

    def score(self, pairs):
        return np.full(len(pairs), self.value)


class OnlyEnglish:
    def knows(self, lang):
        return lang == "eng"

    def probability(self, texts, lang):
        return np.ones(len(texts))


class Echo:
    def translate(self, texts, src_lang, tgt_lang):
        return [Translation(text) for text in texts]


class Parrot:
    """A teacher that returns sample sentences in the target language. With `leak`, the first is a test sentence."""

    def __init__(self, leak=False):
        self.leak = leak

    def translate(self, texts, src_lang, tgt_lang):
        references, test_sentences = (
            pl.read_csv(SAMPLE / name, separator="\t", quote_char=None)[tgt_lang] for name in ("human.tsv", "test.tsv")
        )
        outputs = [
            min(references, key=lambda other: abs(len(other) - len(text)) + 9 * _hash_to_uniform(other, text))
            for text in texts
        ]
        return [
            Translation(test_sentences[0] if self.leak and index == 0 else output)
            for index, output in enumerate(outputs)
        ]


def _append_log(variable, rows):
    if log := os.environ.get(variable):
        with Path(log).open("a", encoding="utf-8") as file:
            file.writelines("\t".join(row) + "\n" for row in rows)


class Reverser:
    """A teacher that reverses each text and fails on a tenth of the pairs. It logs each request to $TRANSLATED."""

    def translate(self, texts, src_lang, tgt_lang):
        _append_log("TRANSLATED", ((tgt_lang, text) for text in texts))
        return [Translation(f"{tgt_lang} {text[::-1]}", _hash_to_uniform(tgt_lang, text) < 0.1) for text in texts]


class SharedDifficulty:
    """An estimator that prefers short English sides in every language, with noise. It logs each row to $SCORED."""

    def __init__(self, name, cost=0):
        self.scales, self.cost = (Scale(name),), cost

    def score(self, pairs):
        name, rows = self.scales[0].name, pairs.select("src_lang", "src", "tgt").rows()
        _append_log("SCORED", ((name, *row) for row in rows))
        lengths = np.array([len(src if src_lang == "eng" else tgt) for src_lang, src, tgt in rows])
        return np.array([_hash_to_uniform(name, *row) for row in rows]) - lengths / 40
