"""Layouts, which say where each utterance lies in a packed [frames, channels] matrix."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.kernels.padding import RepeatRows, RowPadding, to_device

T = TypeVar("T")
AnyLayout = TypeVar("AnyLayout", bound="Layout")


def round_size(size: int, choices: int = 32) -> int:
    """Rounds up to one of so many sizes for each doubling, so that libraries reuse their plans and graphs."""
    step = 1 << max(size.bit_length() - choices.bit_length(), 0)
    return -(-size // step) * step


class Layout:
    """Describes one utterance of any length. It reads no length in Python, so exports use it."""

    def strided(self, stride: int) -> "Layout":
        """Returns the layout of every `stride`-th frame of each utterance."""
        return self

    def subsample(self, x: Tensor, stride: int) -> Tensor:
        return x[::stride]

    def mean(self, x: Tensor) -> Tensor:
        """Returns each utterance's mean as [utterances, channels], in at least fp32."""
        return x.mean(0, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))

    def spread(self, rows: Tensor) -> Tensor:
        """Expands [utterances, channels] so that it broadcasts against [frames, channels]."""
        return rows

    def counts(self, x: Tensor) -> Tensor:
        """Returns each utterance's number of frames, as [utterances, 1]."""
        return torch.ones_like(x[:, :1]).sum(0, keepdim=True)

    def longest(self, x: Tensor) -> int:
        return x.shape[0]

    def positions(self, x: Tensor) -> Tensor:
        """Returns each frame's index within its utterance."""
        return torch.arange(x.shape[0], device=x.device)

    def along_time(self, convolve: Callable[[Tensor], Tensor], x: Tensor, gap: int, stride: int) -> Tensor:
        """Applies a zero-padded convolution that reaches `gap` frames, to each utterance separately."""
        return convolve(x)

    def without_padding(
        self, convolve: Callable[[Tensor], Tensor], x: Tensor, reach: int, stride: int
    ) -> tuple[Tensor, "Layout"]:
        """Applies an unpadded convolution with a receptive field of `reach`. No utterance may be shorter."""
        return convolve(x), self


class PackedLayout(Layout):
    """Describes concatenated utterances of known lengths. The lengths stay on the host."""

    def __init__(
        self, lengths: Sequence[int] | NDArray[np.int64], device: torch.device | str = "cpu"
    ) -> None:
        self.lengths = np.asarray(lengths, dtype=np.int64)
        assert self.lengths.min() > 0
        self.frames = int(self.lengths.sum())
        self.device = device
        self._derived: dict[Any, Any] = {}

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def offsets(self) -> Tensor:
        return torch.from_numpy(np.append(self.starts, self.frames))

    def derive(self, key: object, make: Callable[[], T]) -> T:
        """Caches a value that is computed from the lengths, for all the layers that need it."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def on_device(self, array: NDArray[Any]) -> Tensor:
        return to_device(torch.from_numpy(array), self.device)

    def host_rows(self, starts: NDArray[np.int64], step: int = 1) -> NDArray[np.int64]:
        """Returns each frame's row in another matrix, in which the utterances begin at `starts`."""
        return np.repeat(starts - step * self.starts, self.lengths) + step * np.arange(self.frames)

    def rows(self, starts: NDArray[np.int64], step: int = 1) -> Tensor:
        return self.on_device(self.host_rows(starts, step))

    def longest(self, x: Tensor) -> int:
        return int(self.lengths.max())

    def positions(self, x: Tensor) -> Tensor:
        return self.rows(0 * self.starts)

    @cached_property
    def sequence_ids(self) -> Tensor:
        """The index of each frame's utterance."""
        return self.rows(np.arange(len(self)), step=0)

    @cached_property
    def bounds(self) -> Tensor:
        """The rows at which each frame's utterance begins and ends, as [frames, 2] in int32."""
        spans = np.stack([self.starts, self.starts + self.lengths], 1).astype(np.int32)
        return self.on_device(spans.repeat(self.lengths, 0))

    def split(self, x: Tensor) -> list[Tensor]:
        return list(x.split(self.lengths.tolist()))

    def strided(self, stride: int) -> "PackedLayout":
        if stride == 1:
            return self
        return self.derive(("strided", stride), lambda: PackedLayout(-(-self.lengths // stride), self.device))

    def subsample(self, x: Tensor, stride: int) -> Tensor:
        if stride == 1:
            return x
        return x.index_select(
            0, self.derive(("kept", stride), lambda: self.strided(stride).rows(self.starts, stride))
        )

    def mean(self, x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        return x.new_zeros(len(self), x.shape[1]).index_add_(0, self.sequence_ids, x) / self.counts(x)

    def spread(self, rows: Tensor) -> Tensor:
        if rows.element_size() == 2:
            return RepeatRows.apply(rows, self.sequence_ids)
        return rows.index_select(0, self.sequence_ids)

    def counts(self, x: Tensor) -> Tensor:
        return self.derive(("counts", x.dtype), lambda: self.on_device(self.lengths[:, None]).to(x.dtype))

    def along_time(self, convolve: Callable[[Tensor], Tensor], x: Tensor, gap: int, stride: int) -> Tensor:
        """Convolves the batch in one call, as one sequence with stride-aligned gaps of zeros."""

        def plan() -> tuple[NDArray[np.int64], RowPadding]:
            spans = -(-(self.lengths + gap) // stride)
            starts = np.cumsum(spans) - spans
            size = round_size(int(starts[-1] * stride + self.lengths[-1]))
            return starts, RowPadding(self.host_rows(starts * stride), size, self.device)

        starts, padding = self.derive(("gaps", gap, stride), plan)
        out = convolve(padding.pad(x))
        if stride > 1:
            padding = RowPadding(self.strided(stride).host_rows(starts), len(out), self.device)
        return padding.unpad(out)

    def unpadded(self, reach: int, stride: int) -> "PackedLayout":
        """Returns the layout that `without_padding` gives."""
        lengths = (self.lengths - reach) // stride + 1
        return self.derive(("unpadded", reach, stride), lambda: PackedLayout(lengths, self.device))

    def without_padding(
        self, convolve: Callable[[Tensor], Tensor], x: Tensor, reach: int, stride: int
    ) -> tuple[Tensor, "PackedLayout"]:
        """Convolves the batch in one call, and drops the outputs that straddle two utterances."""
        spans, layout = -(-self.lengths // stride), self.unpadded(reach, stride)
        starts, gaps = np.cumsum(spans) - spans, spans * stride - self.lengths
        gaps[-1] += (round_size(int(spans.sum())) - spans.sum()) * stride
        # Concatenate, since indexing every sample's row would take the host longer than the copy.
        zeros = x.new_zeros(int(gaps.sum()), x.shape[1]).split(gaps.tolist())
        out = convolve(torch.cat([part for pair in zip(self.split(x), zeros, strict=True) for part in pair]))
        return out.index_select(0, layout.rows(starts)), layout


class DeviceLayout(Layout):
    """Describes a packed batch by tensors on its device alone, so that one CUDA graph serves many batches.

    The frames and the utterances are rounded up to a few sizes. The frames that this adds are one more
    utterance, which batch norm leaves out. There are no strides.
    """

    def __init__(self, layout: PackedLayout) -> None:
        frames, utterances = (
            round_size(max(layout.frames + 1, 64), 8),
            round_size(max(len(layout) + 1, 16), 1),
        )
        padded = PackedLayout(np.append(layout.lengths, frames - layout.frames), layout.device)
        self.bounds, self.sequence_ids = padded.bounds, padded.sequence_ids
        self.is_real = self.sequence_ids[:, None] < len(layout)
        self._counts = layout.on_device(np.append(padded.lengths, [1] * (utterances - len(padded)))[:, None])

    def mean(self, x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        return (
            x.new_zeros(self._counts.shape[0], x.shape[1]).index_add(0, self.sequence_ids, x) / self._counts
        )

    def spread(self, rows: Tensor) -> Tensor:
        wide = rows.to(torch.promote_types(rows.dtype, torch.float32))  # for the sum that is its gradient
        return wide.index_select(0, self.sequence_ids).to(rows.dtype)

    def counts(self, x: Tensor) -> Tensor:
        return self._counts.to(x.dtype)

    def positions(self, x: Tensor) -> Tensor:
        return super().positions(x) - self.bounds[:, 0]

    def along_time(self, convolve: Callable[[Tensor], Tensor], x: Tensor, gap: int, stride: int) -> Tensor:
        assert stride == 1
        rows = super().positions(x) + gap * self.sequence_ids
        spaced = x.new_zeros(x.shape[0] + gap * self._counts.shape[0], x.shape[1]).index_copy(0, rows, x)
        return convolve(spaced).index_select(0, rows)
