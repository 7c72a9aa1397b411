"""NLLB-3.3B's shape at beam 3, with 33 tokens in and out: the PyTorch engine against bare CTranslate2.

Our time covers tokenising and detokenising. CTranslate2 takes sorted tokens, and is scored at its best compute type,
batch size and number of workers. It encodes a sentence again for each language, so it has one rate for both cases.
"""

import tempfile
from functools import partial
from pathlib import Path

import ctranslate2
import transformers

from afrislm.languages import list_languages
from afrislm.translate.ct2 import get_or_convert_model, load_cublas
from afrislm.translate.nllb import SENTENCE_TOKENS, TorchNllb, generate_sentences, save_random_nllb
from benchmarks.gpu.session import Session
from benchmarks.synthesize import BEAM, run_ctranslate2

PEER_BATCHES = [(256, 2), (512, 2), (1024, 1)]  # sentences in a batch, and batches in flight


def count_flops(config, target_count: int) -> float:
    """Two operations for each weight and token, for one pair."""
    width, layer_count = config.d_model, config.decoder_layers
    source = layer_count * 14 * width**2 * SENTENCE_TOKENS  # the encoder, and the decoder's keys and values
    target = (layer_count * 14 * width**2 + config.vocab_size * width) * BEAM * (1 + SENTENCE_TOKENS)
    return 2 * (source / target_count + target)


def run_peer(translator, rows: list, batch_size: int, worker_count: int) -> None:
    step = len(rows) if worker_count > 1 else batch_size
    for start in range(0, len(rows), step):
        run_ctranslate2(translator, rows[start : start + step], batch_size, SENTENCE_TOKENS)


def load_peer(directory: Path, compute_type: str, device: str, rows: list):
    translator = ctranslate2.Translator(str(directory), device, compute_type=compute_type, inter_threads=2)
    run_peer(translator, rows[:16], 8, 2)
    return translator


def measure_engine(session: Session) -> dict:
    sentences, device_type = generate_sentences(4 if session.is_tiny else 6144), session.device.partition(":")[0]
    targets = [entry.code for entry in list_languages("africa-iid")]
    compute_types = ["int8_float16", "float16"] if device_type == "cuda" else ["float32"]
    with tempfile.TemporaryDirectory() as directory:
        model = save_random_nllb(Path(directory, "model"), session.device, session.is_tiny)
        config, precision = transformers.AutoConfig.from_pretrained(model), TorchNllb.auto_precisions[device_type]
        engine = TorchNllb(model, BEAM, precision, SENTENCE_TOKENS, devices=[session.device])
        assert all(translation.cut_off for translation in engine.translate(sentences[:8], "eng", "swh"))
        codec = engine._pool.get_local_engine().codec
        rows = sorted(codec.encode(sentences[:2048], ["eng_Latn"]), key=len)
        session.log_progress("converting the model")
        path = get_or_convert_model(str(model), compute_types[-1], Path(directory))
        load_cublas()
        peers = {
            name: session.run_trial(name, partial(load_peer, path, name, device_type, rows)) for name in compute_types
        }
    session.wait_for_exclusive_access()

    multi_way = sentences[: max(1, len(sentences) // 12)]
    into_one, into_all = (
        partial(engine.translate_many, *job) for job in [(sentences, "eng", ["swh"]), (multi_way, "eng", targets)]
    )
    rates = {
        "one language": session.measure_rate("ours, one language", into_one, len(sentences)),
        "19 languages": session.measure_rate("ours, 19 languages", into_all, len(multi_way) * len(targets)),
    }
    session.print_profile("19 languages", partial(engine.translate_many, multi_way[:128], "eng", targets))
    engine.close()
    peer_rates = {}
    for name, translator in peers.items():
        for batch_size, worker_count in PEER_BATCHES if translator else ():
            label, run = (
                f"{name}, {worker_count} × {batch_size}",
                partial(run_peer, translator, rows, batch_size, worker_count),
            )
            peer_rates[label] = session.run_trial(label, partial(session.measure_rate, label, run, len(rows), 1)) or 0
        if translator:
            translator.unload_model()
    best = max(peer_rates.values(), default=0)
    ratios = {"synthesize-ctranslate2": rates["one language"], "synthesize-19-ctranslate2": rates["19 languages"]}
    return {
        "pairs_per_second": rates,
        "ctranslate2_pairs_per_second": peer_rates,
        "source_tokens": sum(map(len, rows)) / len(rows),
        "ratios": {name: round(rate / best, 2) for name, rate in ratios.items() if best},
        "utilisation": {"synthesize": session.compute_utilisation(rates["19 languages"] * count_flops(config, 19))},
    }
