from types import SimpleNamespace

import pytest
import torch
from helpers import assert_all_close, with_gradients
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn.functional import conv2d, pad

from halfstep.kernels import backend, subsampling
from halfstep.kernels.convolution import ConvAxis
from halfstep.kernels.cpu.subsampling import subsample
from halfstep.kernels.layout import PackedLayout
from halfstep.kernels.subsampling import depthwise_stage
from halfstep.models.conformer.subsampling import StridedConv
from halfstep.nn.weights import initialize


def fused(x, layout, first, second, before, dtype=torch.float32):
    axis = ConvAxis(3, 2, 1, before, 1)
    stages = [SimpleNamespace(filters=each, axis=axis, is_separable=False) for each in (first, second)]
    return subsample(x, layout, stages, dtype)[0]


def layers(channels):
    """Returns weights in eighths, so that no sum is close enough to zero for rounding to switch its ReLU."""
    shapes = [(channels, 1, 3, 3), (channels,), (channels, channels, 3, 3), (channels,)]
    first, first_bias, second, bias = (torch.randint(-4, 5, shape) / 8 for shape in shapes)
    return first, first_bias + 1 / 16, second, bias + 1 / 256


def one_by_one(x, layout, weights, before):
    outs = []
    for image in layout.split(x.double()):
        image = image[None]
        for weight, bias in (weights[:2], weights[2:]):
            image = conv2d(pad(image, (before, 1, before, 1)), weight, bias, stride=2).relu()
        outs.append(image.permute(1, 2, 0))
    return torch.cat(outs)


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=4),
    st.sampled_from([1, 7, 16, 33]),
    st.sampled_from([1, 8, 13, 70]),
    st.sampled_from([1, 2]),
)
@example([500, 3, 170], 80, 20, 1)  # more than a chunk of tiles
@example([9], 5, 530, 2)  # more than a block of channels
def test_the_fused_kernel_equals_two_convolutions_of_each_utterance(build, lengths, bands, channels, before):
    torch.manual_seed(0)
    layout = PackedLayout(lengths)
    x, weights = torch.randint(-3, 4, (layout.frames, bands)).float(), layers(channels)
    assert_all_close(
        with_gradients(lambda *w: fused(x, layout, w[:2], w[2:], before), *weights),
        with_gradients(lambda *w: one_by_one(x, layout, w, before), *(each.double() for each in weights)),
        1e-5,
    )


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=4),
    st.sampled_from([7, 16, 33]),
    st.sampled_from([8, 13, 70]),
    st.sampled_from([1, 2]),
)
@example([500, 3, 170], 80, 20, 1)  # more than a chunk of tiles
@example([9], 5, 1030, 2)  # more than a stretch of pairs
def test_the_fused_kernel_rounds_little_in_bf16(build, terms, lengths, bands, channels, before):
    torch.manual_seed(0)
    layout = PackedLayout(lengths)
    x, weights = torch.randint(-3, 4, (layout.frames, bands)).float(), list(layers(channels))
    weights[2] = torch.randn_like(weights[2]) / channels**0.5
    expected = one_by_one(x, layout, [each.double() for each in weights], before)
    assert_all_close([fused(x, layout, weights[:2], weights[2:], before, torch.bfloat16)], [expected], 1e-2)
    weights[3] = 200 * weights[3].sign()  # so that rounding switches no ReLU
    assert_all_close(
        with_gradients(lambda *w: fused(x, layout, w[:2], w[2:], before, torch.bfloat16), *weights),
        with_gradients(lambda *w: one_by_one(x, layout, w, before), *(each.double() for each in weights)),
        1e-2,
    )


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=4),
    st.sampled_from([1, 7, 16]),
    st.sampled_from([1, 19]),
    st.booleans(),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
@example([700, 3, 170], 20, 33, False, torch.float32)  # several parts
def test_separable_stages_and_their_gradients(build, lengths, bands, channels, causal, dtype):
    torch.manual_seed(0)
    stages = torch.nn.ModuleList(StridedConv(channels if n else 1, channels, n > 0, causal) for n in range(3))
    layout, weights = PackedLayout(lengths), [*stages.parameters()]
    for weight in weights:  # so simple that rounding switches no ReLU
        weight.data = torch.randint(-1, 2, weight.shape) * (torch.rand(weight.shape) < 0.3) + 0.5 * (
            weight.ndim == 1
        )
    x = torch.randint(-1, 2, (layout.frames, bands)).float()

    def results(x, dtype):
        out = subsampling.subsample(x, layout, stages.to(x.dtype), dtype)[0]
        return [out, *torch.autograd.grad(out, weights, (torch.arange(out.numel()) % 5).view_as(out).to(out))]

    assert_all_close(
        results(x, dtype), results(x.double(), torch.float64), 1e-5 if dtype == torch.float32 else 0.02
    )


@pytest.mark.parametrize("neighbor", [1e6, torch.nan])
def test_a_neighbor_changes_no_bit(build, neighbor):
    torch.manual_seed(0)
    x, weights = torch.randn(21, 16), layers(8)
    alone = fused(x, PackedLayout([21]), weights[:2], weights[2:], 1)
    beside = torch.cat([torch.full((5, 16), neighbor), x, torch.full((9, 16), neighbor)])
    together = fused(beside, PackedLayout([5, 21, 9]), weights[:2], weights[2:], 1)
    assert torch.equal(together[2:8], alone)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("from_features", [False, True])
@torch.no_grad()
def test_the_depthwise_stage_equals_its_reference(build, causal, from_features):
    stages = torch.nn.ModuleList([StridedConv(1, 19, False, causal), StridedConv(19, 19, True, causal)])
    initialize(stages, 0)
    layout = PackedLayout([1, 2, 3, 4, 150, 7])
    x = torch.randn(
        layout.frames, *([13] if from_features else [6, 19]), generator=torch.Generator().manual_seed(0)
    )
    arguments = (x, layout, stages[0] if from_features else None, stages[1])
    with backend.forced(backend.REFERENCE):
        expected, expected_layout = depthwise_stage(*arguments)
    out, out_layout = depthwise_stage(*arguments)
    torch.testing.assert_close(out, expected)
    assert out_layout.lengths.tolist() == expected_layout.lengths.tolist()


def test_a_batch_too_large_for_one_image_is_convolved_in_parts(monkeypatch):
    stages = torch.nn.ModuleList(StridedConv(inputs, 4, inputs > 1, False) for inputs in (1, 4))
    initialize(stages, 0)
    layout, x, sizes = PackedLayout([40, 7, 33, 21, 1]), torch.randn(102, 12), []
    expected, expected_layout = subsampling.subsample(x, layout, stages, x.dtype)
    stages[0].register_forward_hook(lambda _, __, out: sizes.append(out.numel()))
    monkeypatch.setattr(subsampling, "_MOST_VALUES", 400)
    with backend.forced(backend.REFERENCE):
        found, found_layout = subsampling.subsample(x, layout, stages, x.dtype)
    assert_all_close([found], [expected], 1e-6)
    assert list(found_layout.lengths) == list(expected_layout.lengths) and len(sizes) > 2 and max(sizes) < 800
