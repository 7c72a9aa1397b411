"""Inputs and subprocess calls that the parity tests and benchmarks use to run the peers in the COMET environment."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

XLMR, FLAN = "FacebookAI/xlm-roberta-base", "google/flan-t5-small"
REGRESSION, REFERENCELESS, UNIFIED = "regression_metric", "referenceless_regression_metric", "unified_metric"

# Input on which tokenisers and truncation tend to differ: (src, mt, ref).
EDGE_CASE_ROWS = [
    ("Good morning.", "", "Ẹ káàárọ̀."),
    ("", "Ẹ káàárọ̀.", ""),
    ("", "", ""),
    ("  Two  spaces\tand a tab ", " ’Ya’ya\x85suna\u200b gida. ", "\n"),
    ("A <pad> and a </s> tag", "<s>ሰላም<pad> ነው፡፡ <mask> <unk>", "<pad>"),
    ("The rain fell. " * 600, "Mvua ilinyesha.", "Mvua ilinyesha sana."),
    ("The rain fell.", "Mvua ilinyesha. " * 600, "Mvua ilinyesha sana."),
    ("The rain fell. " * 50, "Mvua ilinyesha. " * 50, "Mvua ilinyesha sana. " * 600),
]


def read_lines(file: Path) -> list[str]:
    return file.read_text(encoding="utf-8").removesuffix("\n").split("\n")


def read_real_rows(data: Path, rows_per_language: int) -> list[tuple[str, str, str]]:
    """Return (src, mt, ref) rows: machine translations into three languages, and human ones into Amharic."""
    rows = []
    for pair in ("eng-hau", "eng-swh", "eng-yor"):
        columns = [
            read_lines(data / f"afrimte/AfriMTE-ade-devtest-v2.{pair}.{suffix}.txt")
            for suffix in ("src", "hyp-1", "ref")
        ]
        rows += list(zip(*columns, strict=True))[:rows_per_language]
    english, amharic = (read_lines(data / f"flores200/devtest/{code}.devtest") for code in ("eng_Latn", "amh_Ethi"))
    return rows + list(zip(english, amharic, amharic[1:], strict=False))[:rows_per_language]


def add_reverse_rows(pairs):
    return [row for src, tgt in pairs for row in ((src, tgt), (tgt, src))]


def to_columns(rows):
    return [list(column) for column in zip(*rows, strict=True)]


def write_multilingual_t5_tokenizer(xlmr: Path, directory: Path) -> Path:
    """Write XLM-R's tokenizer with mT5's post-processor. The two vocabularies have the same type and size."""
    from tokenizers import Tokenizer, processors

    tokenizer = Tokenizer.from_file(str(xlmr / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
    directory.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return directory


def time_function(function, repeats: int = 1):
    """Return the minimum duration of `function()` in seconds, and its result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def search_batch_size(run, start: int, repeats: int = 1):
    """Halve and double `start` while `run(batch_size)` gets 2% faster. Return the seconds by size, and the scores."""
    seconds = {}
    seconds[start], scores = time_function(partial(run, start), repeats)
    for factor in (0.5, 2):
        previous_size = start
        while 1 <= (size := int(previous_size * factor)) <= min(len(scores), 512):
            seconds[size], _ = time_function(partial(run, size), repeats)
            if seconds[size] > 0.98 * seconds[previous_size]:
                break
            previous_size = size
    return dict(sorted(seconds.items())), scores


@contextmanager
def start_peer(script: str):
    """Run `script` in the COMET environment. Yields `call(name, arguments)`, which calls one of its functions."""
    import torch

    from afrislm.quality.unbabel import find_comet_python

    def call_function(name: str, arguments: dict):
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps([name, arguments], default=str).encode() + b"\n")
        if not (reply := process.stdout.readline()):
            process.wait()
            log.seek(0)
            raise RuntimeError(f"{script} failed:\n{log.read().decode(errors='replace')[-4000:]}")
        return json.loads(reply)

    command = [find_comet_python(), Path(__file__).with_name(script), str(torch.get_num_threads())]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryDirectory() as directory,
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=log, cwd=directory) as process,
    ):
        yield call_function


def call_peer(script: str, *calls: tuple[str, dict]) -> list:
    """Run `calls`, which are (function name, keyword arguments) pairs, in `script` and return their results."""
    with start_peer(script) as call:
        return [call(name, arguments) for name, arguments in calls]


def serve_calls(functions: dict) -> None:
    """Serve the calls of `start_peer` from standard input."""
    import torch

    torch.set_num_threads(int(sys.argv[1]))
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # send library output to stderr, so that it is not parsed as a reply
    for name, arguments in map(json.loads, sys.stdin):
        print(json.dumps(functions[name](**arguments)), file=replies, flush=True)
