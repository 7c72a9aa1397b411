"""Greedy decoding at Qwen3.5-0.8B's shape in bfloat16, compared with transformers' `generate`.

The prompts are random tokens, as many as Flores has in one direction and as long as the paper's. No output stops early,
which suits `generate`. It gets sorted batches of its best size.
"""

from functools import partial
from typing import Any

import torch
from transformers import Qwen3_5TextConfig

from afrislm.batching import BatchRunner
from afrislm.translate.causal_lm import CPU_BATCH_TOKENS, GPU_BATCH_TOKENS, generate_in_batches
from benchmarks.gpu.session import Session
from benchmarks.gpu.train import SHAPE, TINY, generate_examples
from benchmarks.train_steps import create_random_model


def run_engine(model: Any, prompts: list[list[int]], token_count: int) -> list[list[int]]:
    runner = BatchRunner(lambda _: model, None, (CPU_BATCH_TOKENS, GPU_BATCH_TOKENS))
    return generate_in_batches(runner, prompts, token_count, stop_ids={-1})  # no token has this id


def run_peer(model: Any, prompts: list[list[int]], token_count: int, batch_size: int) -> list[list[int]]:
    outputs = []
    for rows in (prompts[start : start + batch_size] for start in range(0, len(prompts), batch_size)):
        width = max(map(len, rows))
        ids = torch.tensor([[-1] * (width - len(row)) + row for row in rows], device=model.device)
        options = {"max_new_tokens": token_count, "do_sample": False, "pad_token_id": 0}
        outputs += model.generate(ids.clamp(min=0), attention_mask=ids >= 0, **options)[:, width:].tolist()
    return outputs


def measure_engine(session: Session) -> dict:
    shape, prompt_count, token_count, sizes = (TINY, 8, 4, [8]) if session.is_tiny else (SHAPE, 1012, 40, [506, 1012])
    model = (
        create_random_model(config := Qwen3_5TextConfig(**shape, tie_word_embeddings=True)).eval().to(torch.bfloat16)
    )
    examples = generate_examples(1, prompt_count, config.vocab_size)
    prompts = sorted((example.ids[: example.spans[0]].tolist() for example in examples), key=len)
    run_engine(model, prompts[::64], 4)
    run_peer(model, prompts[::64], 4, 16)
    session.wait_for_exclusive_access()

    rate = session.measure_rate("ours", decode := partial(run_engine, model, prompts, token_count), prompt_count)
    session.print_profile("ours", decode)
    peer_rates = {
        size: session.measure_rate(f"peer, {size}", partial(run_peer, model, prompts, token_count, size), prompt_count)
        for size in sizes
    }
    head_size = config.vocab_size * config.hidden_size
    unshared_tokens = sum(map(len, prompts)) / prompt_count - examples[0].prefix + token_count
    flops = 2 * ((model.num_parameters() - head_size) * unshared_tokens + head_size * token_count) * rate
    return {
        "prompts_per_second": rate,
        "peer_prompts_per_second": peer_rates,
        "ratios": {"generate-transformers": round(rate / max(peer_rates.values()), 2)},
        "utilisation": {"generate": session.compute_utilisation(flops)},
    }
