import itertools
import math

import pytest
import torch
from helpers import assert_all_close, with_gradients
from hypothesis import example, given
from hypothesis import strategies as st

from halfstep.kernels.ctc import ctc_losses
from halfstep.kernels.layout import PackedLayout

CLIPS = st.lists(
    st.tuples(st.lists(st.integers(0, 3), max_size=40), st.integers(0, 60)), min_size=1, max_size=4
)


def fewest_frames(tokens):
    return max(1, len(tokens) + sum(a == b for a, b in itertools.pairwise(tokens)))


@given(CLIPS, st.sampled_from([0.1, 1.0, 20.0]))
@example([([], 0), ([1, 1, 1], 0), ([0, 1, 2, 3] * 60, 1500)], 3.0)
def test_kernel_equals_its_reference(build, clips, sharpness):
    torch.manual_seed(0)
    layout = PackedLayout([fewest_frames(tokens) + spare for tokens, spare in clips])
    logits = torch.randn(layout.frames, 5) * sharpness

    def run(logits):
        return ctc_losses(logits.log_softmax(1), layout, [tokens for tokens, _ in clips])

    assert_all_close(with_gradients(run, logits), with_gradients(run, logits.double()), 1e-4, floor=1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_loss_is_the_sum_over_all_paths(build, dtype):
    log_probs = torch.randn(6, 3, dtype=dtype).log_softmax(1)
    likelihood = sum(
        log_probs[range(6), path].sum().exp().item()
        for path in itertools.product(range(3), repeat=6)
        if [token for token, _ in itertools.groupby(path) if token != 2] == [1, 1, 0]
    )
    assert ctc_losses(log_probs, PackedLayout([6]), [[1, 1, 0]]).item() == pytest.approx(
        -math.log(likelihood), rel=1e-5
    )


def test_invalid_inputs_are_not_hidden(build):
    log_probs = torch.randn(9, 3).log_softmax(1)
    log_probs[4] = torch.nan
    too_short, with_nan, healthy = ctc_losses(log_probs, PackedLayout([2, 4, 3]), [[1, 1], [0], [1]])
    assert too_short == torch.inf and not with_nan.isfinite() and healthy.isfinite()


@pytest.mark.slow
@pytest.mark.parametrize("frames", [2048, 2049, 2600])
def test_a_clip_whose_lattice_is_recomputed_in_blocks(build, frames):
    torch.manual_seed(0)
    layout, transcripts = PackedLayout([9, frames]), [[1, 2], torch.randint(4, (1006,)).tolist()]
    logits = torch.randn(layout.frames, 5)

    def run(logits):
        return ctc_losses(logits.log_softmax(1), layout, transcripts)

    assert_all_close(with_gradients(run, logits), with_gradients(run, logits.double()), 1e-4, floor=1e-2)
