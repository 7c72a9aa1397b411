"""A padding-free training pass: a candidate to replace the prefix cache of `afrislm.train.shared_prefix`.

`make bench-gpu` times it beside the cache, as `packed_over_cache`. It should move into the package once that is 1.3 or
more on an H100.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from afrislm.batching import upload_array
from afrislm.train.packing import Example
from afrislm.train.shared_prefix import chunked_cross_entropy
from benchmarks.packed.layers import compute_answer_states
from benchmarks.packed.segments import PackedBatch

MIN_EXAMPLE_TOKENS = 32  # that an example counts for, since it holds a copy of its prefix's states


def plan_packed_passes(examples: Sequence[Example], budget: int) -> list[list[int]]:
    "Indices into `examples` for each pass. A pass has at most `budget` tokens, or one example."
    order = sorted(range(len(examples)), key=lambda index: (examples[index].get_prefix_key(), len(examples[index].ids)))
    costs = [max(len(example.ids) - example.prefix - 1, MIN_EXAMPLE_TOKENS) for example in examples]
    even_size = sum(costs) / max(1, math.ceil(sum(costs) / (0.95 * budget)))
    plan: list[list[int]] = []
    token_count, suffix_token_count, prefix = 0, 0, b""
    for index in order:
        example = examples[index]
        token_count += costs[index] + (0 if example.get_prefix_key() == prefix else example.prefix)
        if not plan or token_count > budget or suffix_token_count >= even_size:
            plan.append([])
            token_count, suffix_token_count = costs[index] + example.prefix, 0
        plan[-1].append(index)
        suffix_token_count, prefix = suffix_token_count + costs[index], example.get_prefix_key()
    return plan


def compute_packed_losses(
    model: Any,  # a Llama or a Qwen3.5 for causal language modelling
    examples: Sequence[Example],
    budget: int,  # tokens in one pass
    backward: Callable[[Tensor], object] | None = None,  # is called with each pass's scaled loss
    scale: float = 1.0,  # of the gradient
) -> Tensor:
    "The summed loss of each example's answers."
    weight, device = model.get_output_embeddings().weight, model.device
    weight = weight.to(torch.get_autocast_dtype(device.type)) if torch.is_autocast_enabled(device.type) else weight
    losses = torch.zeros(len(examples), device=device)
    for indices in plan_packed_passes(examples, budget):
        batch = PackedBatch([examples[index] for index in indices], device)
        total, token_losses = chunked_cross_entropy(compute_answer_states(model, batch), weight, batch.labels)
        losses.index_add_(0, upload_array(np.array(indices), device)[batch.answer_owners], token_losses)
        if backward:
            with torch.autocast(device.type, enabled=False):
                backward(total * scale)
    return losses
