"""Llama and Qwen3.5 on a packed batch, through their own modules. On a GPU the token-wise parts are compiled."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from afrislm.acceleration import compile_on_gpu
from benchmarks.packed.kernels import attend_to_segments, run_delta_rule
from benchmarks.packed.segments import ConvolutionLayout, PackedBatch


def _rotate_heads(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[1] // 2
    first, second, unrotated = heads.split([half, half, heads.shape[2] - 2 * half], 2)
    cos, sin = cos[:, None, :half], sin[:, None, :half]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, unrotated], 2)


@compile_on_gpu
def _project_attention(
    x: Tensor, cos: Tensor, sin: Tensor, key_rows: Tensor, norm: Any, attention: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    x, gate, config = norm(x), None, attention.config
    query = attention.q_proj(x).unflatten(1, (config.num_attention_heads, -1))
    key, value = (linear(x).unflatten(1, (-1, attention.head_dim)) for linear in (attention.k_proj, attention.v_proj))
    if hasattr(attention, "q_norm"):
        query, gate = query.chunk(2, 2)
        query, key = attention.q_norm(query), attention.k_norm(key)
    query, key = (_rotate_heads(heads, cos, sin).to(value.dtype) for heads in (query, key))
    key, value = (
        heads.index_select(0, key_rows).repeat_interleave(attention.num_key_value_groups, 1) for heads in (key, value)
    )
    return query, key, value, None if gate is None else gate.sigmoid()


@compile_on_gpu
def _project_attention_output(output: Tensor, gate: Tensor | None, attention: Any) -> Tensor:
    return attention.o_proj((output if gate is None else output * gate).flatten(1))


def _run_attention(layer: Any, x: Tensor, batch: PackedBatch, cos: Tensor, sin: Tensor) -> Tensor:
    key_rows, keys = batch.keys
    query, key, value, gate = _project_attention(x, cos, sin, key_rows, layer.input_layernorm, layer.self_attn)
    return _project_attention_output(attend_to_segments(query, key, value, batch.segments, keys), gate, layer.self_attn)


def _convolve_rows(rows: Tensor, weight: Tensor) -> Tensor:
    "The SiLU of a causal convolution of each channel. `weight` has the shape (kernel size, channels)."
    padded = functional.pad(rows, (0, 0, len(weight) - 1, 0))
    output = padded[: len(rows)] * weight[0]
    for shift in range(1, len(weight)):
        output = torch.addcmul(output, padded[shift : shift + len(rows)], weight[shift])
    return functional.silu(output)


@compile_on_gpu
def _project_linear_attention(
    x: Tensor, rows: Tensor, has_input: Tensor, is_token: Tensor, norm: Any, mixer: Any
) -> tuple[list[Tensor], Tensor]:
    x = norm(x).index_select(0, rows) * has_input[:, None]
    projected = mixer.in_proj_qkv(x)
    convolved = _convolve_rows(projected, mixer.conv1d.weight[:, 0].T.float().contiguous())
    query, key, value = convolved.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], 1)
    query, key = (heads.unflatten(1, (-1, mixer.head_k_dim)) for heads in (query, key))
    query, key = (heads * (heads.square().sum(2, keepdim=True) + 1e-6).rsqrt() for heads in (query, key))
    heads = [part.to(projected.dtype).contiguous() for part in (query, key, value.unflatten(1, (-1, mixer.head_v_dim)))]
    log_decay = -mixer.A_log.float().exp() * functional.softplus(mixer.in_proj_a(x).float() + mixer.dt_bias)
    beta = mixer.in_proj_b(x).sigmoid()
    return [*heads, log_decay * is_token[:, None], beta * is_token[:, None]], mixer.in_proj_z(x)


@compile_on_gpu
def _project_linear_output(output: Tensor, gate: Tensor, token_rows: Tensor, mixer: Any) -> Tensor:
    return mixer.out_proj(mixer.norm(output, gate.view_as(output)).flatten(1)).index_select(0, token_rows)


def _run_linear_attention(layer: Any, x: Tensor, layout: ConvolutionLayout) -> Tensor:
    mixer, prefixes, suffixes = layer.linear_attn, layout.prefixes, layout.suffixes
    inputs, gate = _project_linear_attention(
        x, layout.rows, layout.has_input, layout.is_token, layer.input_layernorm, mixer
    )
    if prefixes.row_count:
        parts = [rows.split([prefixes.row_count, suffixes.row_count]) for rows in inputs]
        prefix_output, states = run_delta_rule([rows for rows, _ in parts], prefixes, None, return_states=True)
        states = torch.cat([states, torch.zeros_like(states[:1])]).index_select(0, layout.parents)
        suffix_output, _ = run_delta_rule([rows for _, rows in parts], suffixes, states, return_states=False)
        output = torch.cat([prefix_output, suffix_output])
    else:
        output, _ = run_delta_rule(inputs, suffixes, None, return_states=False)
    return _project_linear_output(output, gate, layout.token_rows, mixer)


@compile_on_gpu
def _run_mlp(x: Tensor, update: Tensor, norm: Any, mlp: Any) -> Tensor:
    x = x + update
    return x + mlp(norm(x))


def _run_layer(layer: Any, batch: PackedBatch, layout: Any, cos: Tensor, sin: Tensor, x: Tensor) -> Tensor:
    if hasattr(layer, "linear_attn"):
        update = _run_linear_attention(layer, x, layout)
    else:
        update = _run_attention(layer, x, batch, cos, sin)
    return _run_mlp(x, update, layer.post_attention_layernorm, layer.mlp)


def compute_answer_states(model: Any, batch: PackedBatch) -> Tensor:
    "The final hidden states of `batch.answer_rows`. `model` is a Llama or a Qwen3.5 for causal language modelling."
    decoder, kernel_size = model.base_model, getattr(model.config, "linear_conv_kernel_dim", None)
    layout = ConvolutionLayout(batch, kernel_size - 1) if kernel_size else None
    x = decoder.embed_tokens(batch.token_ids)
    cos, sin = (table[0] for table in decoder.rotary_emb(x[None], batch.positions[None]))
    for layer in decoder.layers:
        run_layer = partial(_run_layer, layer, batch, layout, cos, sin)
        is_checkpointed = layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()
        x = checkpoint(run_layer, x, use_reentrant=False) if is_checkpointed else run_layer(x)
    return decoder.norm(x.index_select(0, batch.answer_rows))
