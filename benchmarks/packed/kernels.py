"""The two operations that know where a segment ends, each as a GPU kernel and in portable PyTorch.

A segment's keys are its prefix's and then its own, so the causal mask is aligned to the last key. In the delta rule, a
row whose `beta` and `log_decay` are zero leaves the state as it is, so padding and context rows change nothing.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

from afrislm.acceleration import get_compiler_status, supports_varlen_attention
from afrislm.batching import upload_array
from benchmarks.packed.segments import Segments


def attend_to_segments(query: Tensor, key: Tensor, value: Tensor, queries: Segments, keys: Segments) -> Tensor:
    "Causal attention within each segment, on tensors of shape (rows, heads, head_dim)."
    if supports_varlen_attention(query.device, query.dtype, query.shape[2]):
        max_lengths = int(queries.lengths.max()), int(keys.lengths.max())
        attended: Any = varlen_attn(query, key, value, queries.offsets, keys.offsets, *max_lengths, window_size=(-1, 0))
        return attended
    outputs = []
    for bucket in queries.buckets:
        padded = [queries.pad_rows(query, bucket), keys.pad_rows(key, bucket), keys.pad_rows(value, bucket)]
        positions = (keys.lengths - queries.lengths)[bucket, None] + np.arange(padded[0].shape[1])
        mask = upload_array(np.arange(padded[1].shape[1]) <= positions[:, None, :, None], query.device)
        query_batch, key_batch, value_batch = (batch.transpose(1, 2) for batch in padded)
        outputs.append(
            functional.scaled_dot_product_attention(query_batch, key_batch, value_batch, mask).transpose(1, 2)
        )
    return queries.unpad_rows(outputs)


_CHUNK_LENGTH = 32


def _run_padded_delta_rule(inputs: list[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    "The output and the final state for `inputs` of shape (segments, tokens, heads, ...), in float32."
    query, key, value, log_decay, beta = (rows.float().transpose(1, 2) for rows in inputs)
    query, key = (heads.repeat_interleave(value.shape[1] // key.shape[1], 1) for heads in (query, key))
    state = value.new_zeros(*value.shape[:2], key.shape[3], value.shape[3]) if state is None else state
    tensors, outputs = (query * key.shape[3] ** -0.5, key, value, log_decay[..., None], beta[..., None]), []
    with torch.autocast(value.device.type, enabled=False):
        for query, key, value, log_decay, beta in zip(*(rows.split(_CHUNK_LENGTH, 2) for rows in tensors), strict=True):
            elapsed = log_decay.cumsum(2)
            decay, pairwise_decay = elapsed.exp(), (elapsed - elapsed.mT).tril().exp().tril()
            system, errors = beta * (key @ key.mT) * pairwise_decay, beta * (value - decay * (key @ state))
            corrections = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
            outputs.append(decay * (query @ state) + ((query @ key.mT) * pairwise_decay) @ corrections)
            state = decay[:, :, -1:] * state + (key * (elapsed[:, :, -1:] - elapsed).exp()).mT @ corrections
    return torch.cat(outputs, 2).transpose(1, 2).to(inputs[2].dtype), state


def _uses_fla(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float32 and get_compiler_status(device).is_enabled


def run_delta_rule(
    inputs: list[Tensor],  # query, key, value, log_decay and beta, with a row for each token
    segments: Segments,
    initial_states: Tensor | None,  # for each segment
    return_states: bool,
) -> tuple[Tensor, Any]:
    "The gated delta rule's output for each row, and each segment's final state if `return_states`."
    if _uses_fla(inputs[0].device, inputs[0].dtype):
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        output, states = chunk_gated_delta_rule(
            *(rows[None] for rows in inputs),
            initial_state=initial_states,
            output_final_state=return_states,
            cu_seqlens=segments.offsets,
            cu_seqlens_cpu=segments.host_offsets,
        )
        return output.squeeze(0), states
    outputs, final_states = [], []
    for bucket in segments.buckets:
        states = None if initial_states is None else initial_states[upload_array(bucket, segments.device)]
        output, states = _run_padded_delta_rule([segments.pad_rows(rows, bucket) for rows in inputs], states)
        outputs.append(output)
        final_states.append(states)
    order = upload_array(np.argsort(np.concatenate(segments.buckets)), segments.device)
    return segments.unpad_rows(outputs), torch.cat(final_states)[order] if return_states else None
