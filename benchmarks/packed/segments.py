"""The tokens of a pass, end to end: its distinct prefixes, and then each example's suffix.

A suffix is an example after its prefix, without its last token. For Qwen3.5's convolution, each segment is preceded by
copies of the last rows of its prefix, or by zeros, so that the convolution is a sum of shifted rows.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from afrislm.batching import upload_array
from afrislm.train.packing import IGNORE_INDEX, Example


class Segments:
    "Consecutive ranges of the rows of a tensor."

    def __init__(self, lengths: Sequence[int] | np.ndarray, device: torch.device) -> None:
        self.lengths, self.device = np.asarray(lengths, np.int64), device
        self.starts, self.row_count = self.lengths.cumsum() - self.lengths, int(self.lengths.sum())
        self.host_offsets = torch.from_numpy(np.append(self.starts, self.row_count).astype(np.int32))
        self.offsets = upload_array(self.host_offsets.numpy(), device)

    @cached_property
    def buckets(self) -> list[np.ndarray]:
        "The indices of the segments in each padded batch."
        sizes = np.ceil(np.log2(self.lengths))
        return [np.flatnonzero(sizes == size) for size in np.unique(sizes)]

    def pad_rows(self, rows: Tensor, bucket: np.ndarray) -> Tensor:
        "The `bucket`'s segments of `rows`, as (segments, longest length, ...), with zeros on the right."
        columns = np.arange(self.lengths[bucket].max())
        is_row = columns < self.lengths[bucket, None]
        index = upload_array(((self.starts[bucket, None] + columns) * is_row).ravel(), self.device)
        mask = upload_array(is_row.reshape(-1, *[1] * (rows.ndim - 1)), self.device)
        return (rows.index_select(0, index) * mask).unflatten(0, is_row.shape)

    def unpad_rows(self, batches: Sequence[Tensor]) -> Tensor:
        "The inverse of `pad_rows`, from a padded batch for each of the `buckets`."
        widths = np.repeat([batch.shape[1] for batch in batches], [len(batch) for batch in batches])
        padded_starts = (widths.cumsum() - widths)[np.argsort(np.concatenate(self.buckets))]
        index = np.arange(self.row_count) + np.repeat(padded_starts - self.starts, self.lengths)
        return torch.cat([batch.flatten(0, 1) for batch in batches]).index_select(0, upload_array(index, self.device))


class PackedBatch:
    "The tokens of `examples` as [prefix 0, prefix 1, ..., suffix 0, suffix 1, ...]."

    def __init__(self, examples: Sequence[Example], device: torch.device) -> None:
        prefixes = {example.get_prefix_key(): example.ids[: example.prefix] for example in examples if example.prefix}
        numbers = {key: number for number, key in enumerate(prefixes)}
        token_ids = [*prefixes.values(), *(example.ids[example.prefix : -1] for example in examples)]
        self.device, self.prefix_count = device, len(prefixes)
        self.segments = Segments([len(ids) for ids in token_ids], device)
        # For each segment, the prefix that it continues, or `prefix_count` if none.
        self.parents = np.array(
            [len(prefixes)] * len(prefixes)
            + [numbers.get(example.get_prefix_key(), len(prefixes)) for example in examples]
        )
        self.past_lengths = np.array([0] * len(prefixes) + [example.prefix for example in examples])
        self.token_ids = upload_array(np.concatenate(token_ids).astype(np.int64), device)

        lengths, starts = self.segments.lengths, self.segments.starts
        positions = np.arange(self.segments.row_count) + np.repeat(self.past_lengths - starts, lengths)
        self.positions = upload_array(positions, device)
        labels = np.concatenate([example.get_labels()[example.prefix + 1 :] for example in examples])
        answers = np.flatnonzero(labels != IGNORE_INDEX)
        owners = np.repeat(np.arange(len(examples)), lengths[len(prefixes) :])
        self.answer_rows = upload_array(starts[len(prefixes)] + answers, device)
        self.labels, self.answer_owners = upload_array(labels[answers], device), upload_array(owners[answers], device)

    def locate_context(self, context_lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        "The rows of each segment, after so many rows of its prefix, and their offsets from its start."
        lengths = self.segments.lengths + context_lengths
        owners = np.repeat(np.arange(len(lengths)), lengths)
        offsets = np.arange(len(owners)) - (lengths.cumsum() - self.segments.lengths)[owners]
        prefix_ends = self.segments.starts[self.parents] + self.past_lengths
        rows = np.where(offsets < 0, prefix_ends[owners], self.segments.starts[owners]) + offsets
        return np.where(offsets < -self.past_lengths[owners], -1, rows), offsets

    @cached_property
    def keys(self) -> tuple[Tensor, Segments]:
        "The rows that each segment attends to: its prefix and itself."
        rows, _ = self.locate_context(self.past_lengths)
        return upload_array(rows, self.device), Segments(self.past_lengths + self.segments.lengths, self.device)


class ConvolutionLayout:
    "The rows of `batch` with `context_length` more before each segment."

    def __init__(self, batch: PackedBatch, context_length: int) -> None:
        rows, offsets = batch.locate_context(np.full(len(batch.parents), context_length))
        lengths, device = batch.segments.lengths + context_length, batch.device
        self.rows, self.has_input = upload_array(rows.clip(0), device), upload_array(rows >= 0, device)
        self.is_token = upload_array(offsets >= 0, device)  # and not a copy
        self.token_rows = upload_array(np.flatnonzero(offsets >= 0), device)
        self.prefixes, self.suffixes = (Segments(part, device) for part in np.split(lengths, [batch.prefix_count]))
        self.parents = upload_array(batch.parents[batch.prefix_count :], device)
