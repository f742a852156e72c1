"""The CTC loss on packed frames."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from halfstep.kernels.backend import operation
from halfstep.kernels.layout import PackedLayout


def ctc_losses(log_probs: Tensor, layout: PackedLayout, transcripts: Sequence[Sequence[int]]) -> Tensor:
    """Returns each utterance's loss from [frames, classes] log-probabilities. The blank is the last class."""
    tokens = np.fromiter(chain.from_iterable(transcripts), np.int64)
    assert len(transcripts) == len(layout) and ((tokens >= 0) & (tokens < log_probs.shape[1] - 1)).all()
    return packed_ctc(log_probs, layout, tokens, [len(transcript) for transcript in transcripts])


@operation("cpu", "triton")
def packed_ctc(
    log_probs: Tensor, layout: PackedLayout, tokens: NDArray[np.int64], lengths: list[int]
) -> Tensor:
    longest, utterances, blank = int(layout.lengths.max()), len(layout), log_probs.shape[1] - 1
    rows = layout.rows(np.arange(utterances), step=utterances)
    padded = log_probs.new_zeros(longest * utterances, blank + 1).index_copy_(0, rows, log_probs)
    by_time = padded.view(longest, utterances, -1)
    if by_time.is_meta:  # F.ctc_loss has no kernel there
        return by_time.sum((0, 2))
    counts = torch.from_numpy(layout.lengths), torch.tensor(lengths)
    return F.ctc_loss(by_time, layout.on_device(tokens), *counts, blank, reduction="none")
