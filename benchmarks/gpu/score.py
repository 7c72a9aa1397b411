"""The paper's three estimators in bfloat16, at the shapes of XLM-R large and mT5-XL, against the transformers models.

Both sides tokenise, and score both directions of each pair, with about 83 tokens in a row. The peer makes the sorted
batches that `comet.predict` makes, at its best batch size. For MetricX it is given padded batches too, which the
reference script lacks.
"""

import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.nn.attention import sdpa_kernel

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from oracle import neural_peers as peers

from afrislm.batching import ATTENTION_BACKENDS
from afrislm.quality.comet import CometEngine
from afrislm.quality.metricx import MetricXEngine
from afrislm.quality.reference import ReferenceComet, ReferenceMetricX
from afrislm.quality.untrained import untrained_comet, untrained_metricx
from afrislm.quality.weights import read_comet_checkpoint
from afrislm.translate.untrained import sample_pairs
from benchmarks.gpu.session import Session

XLMR_LARGE = {"vocab_size": 250002, "hidden_size": 1024, "num_hidden_layers": 24}
XLMR_LARGE |= {"num_attention_heads": 16, "intermediate_size": 4096}
MT5_XL = {"d_model": 2048, "d_kv": 64, "num_heads": 32, "d_ff": 5120, "num_layers": 24}
XLMR_WEIGHTS, MT5_WEIGHTS = 24 * 12 * 1024**2, 24 * (4 * 2048**2 + 3 * 2048 * 5120)  # of the encoders' layers
ESTIMATORS = {  # the class, the pairs to score, and the operations for each token of a row
    "comet-referenceless": (peers.REFERENCELESS, 8192, XLMR_WEIGHTS),  # a sentence is encoded once for two rows
    "comet-unified": (peers.UNIFIED, 8192, 2 * XLMR_WEIGHTS),
    "metricx": (None, 2048, 2 * MT5_WEIGHTS),
}
WORDS = sorted({word for text in sample_pairs("human")["src"] for word in text.split()})[:1400]


def generate_rows(pair_count: int) -> list[tuple[str, str]]:
    """Generate pairs of random one-token words. As in Flores, the African side is the longer, by a varying amount."""
    generator = np.random.default_rng(0)
    lengths = generator.gamma(7, 33 / 7, (pair_count, 1)) * generator.lognormal([0, 0.33], [0, 0.2], (pair_count, 2))
    texts = [" ".join(generator.choice(WORDS, 1 + int(length))) for length in lengths.ravel()]
    return peers.add_reverse_rows(zip(texts[::2], texts[1::2], strict=True))


def save_tokenizer(directory: Path, special_tokens: list[str], template: str) -> None:
    """Write a Unigram tokenizer, like the real ones, with a piece for each word."""
    pieces = [*special_tokens, *(f"▁{word}" for word in [*WORDS, "source:", "candidate:"])]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], special_tokens.index("<unk>")))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special_ids = [(token, index) for index, token in enumerate(special_tokens)]
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=special_ids)
    tokenizer.save(str(directory / "tokenizer.json"))


def build_engines(session: Session, directory: Path, kind: str | None) -> tuple:
    """Return the engine and the peer, with the same random weights."""
    with torch.device(session.device):
        if kind:
            shape = {} if session.is_tiny else {"shape": XLMR_LARGE, "hidden_sizes": [3072, 1024]}
            untrained_comet(directory, kind, **shape, layer_transformation="softmax", layer_norm=False)
        else:
            untrained_metricx(directory, *([] if session.is_tiny else [MT5_XL]))
    torch.cuda.empty_cache()
    if kind:
        save_tokenizer(directory / "encoder", ["<s>", "<pad>", "</s>", "<unk>"], "<s> $A </s>")
        engine = CometEngine(read_comet_checkpoint(directory), directory / "encoder", "bfloat16", session.device)
    else:
        save_tokenizer(directory, ["<pad>", "</s>", "<unk>"], "$A </s>")
        engine = MetricXEngine(directory, directory, "bfloat16", session.device)
    return engine, (ReferenceComet if kind else ReferenceMetricX)(directory, session.device, torch.bfloat16)


def measure_engine(session: Session) -> dict:
    engines, results, ratios, utilisation = {}, {}, {}, {}
    for name, (kind, _, _) in ESTIMATORS.items():
        with tempfile.TemporaryDirectory() as directory:
            engine, peer = engines[name] = build_engines(session, Path(directory), kind)
        rows = generate_rows(2 if session.is_tiny else 128)
        scores, expected = engine.score(*peers.to_columns(rows)), peer.predict(rows, 64)
        results[name] = {"mean_difference": float(np.abs(scores - expected).mean()), "spread": float(expected.std())}
    session.wait_for_exclusive_access()

    for name, (_, pair_count, token_flops) in ESTIMATORS.items():
        (engine, peer), rows = engines.pop(name), generate_rows(2 if session.is_tiny else pair_count)
        rate = session.measure_rate(name, score := partial(engine.score, *peers.to_columns(rows)), len(rows))
        session.print_profile(name, score)
        peer_rates = {}
        for size, allows_cudnn in [(128, False), (256, False), (512, False), (256, True)]:
            label = f"{size} rows{', cuDNN allowed' if allows_cudnn else ''}"
            # cuDNN builds a plan for each new shape.
            with nullcontext() if allows_cudnn else sdpa_kernel(ATTENTION_BACKENDS):
                peer_rates[label] = session.measure_rate(f"peer, {label}", partial(peer.predict, rows, size), len(rows))
        row_tokens = 4 + np.mean([len(f"{src} {tgt}".split()) for src, tgt in rows])
        results[name] |= {"rows_per_second": rate, "peer_rows_per_second": peer_rates, "row_tokens": row_tokens}
        ratios[f"{name}-transformers"] = round(rate / max(peer_rates.values()), 2)
        utilisation[name] = session.compute_utilisation(rate * row_tokens * token_flops)
    return {"estimators": results, "ratios": ratios, "utilisation": utilisation}
