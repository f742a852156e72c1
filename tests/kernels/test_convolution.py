import pytest
import torch
import torch.nn.functional as F
from helpers import assert_all_close, operators_called, with_gradients
from hypothesis import example, given
from hypothesis import strategies as st

from halfstep.kernels import backend
from halfstep.kernels.convolution import (
    ConvAxis,
    activated_depthwise_convolution,
    convolve,
    convolve_sequence,
    gated_depthwise_convolution,
)
from halfstep.kernels.cpu import machine
from halfstep.kernels.layout import PackedLayout
from halfstep.kernels.norm import ACTIVATIONS, Affine

LENGTHS = st.lists(st.one_of(st.integers(1, 20), st.integers(200, 700)), min_size=1, max_size=4)
GEOMETRY = st.tuples(
    st.sampled_from([1, 3, 5, 11, 33, 87]),
    st.sampled_from([(1, 1), (2, 1), (3, 1), (1, 2), (1, 3)]),
    st.sampled_from([None, 0, 1]),
).map(lambda g: (g[0], dict(stride=g[1][0], dilation=g[1][1], lookahead=g[2] and min(g[2], g[0] - 1))))


def one_by_one(x, weight, lengths, stride, dilation, lookahead):
    kernel = weight.shape[2]
    right = dilation * (kernel // 2 if lookahead is None else lookahead)
    padding, groups = (dilation * (kernel - 1) - right, right), x.shape[1] // weight.shape[1]
    clips = [F.pad(clip.T, padding) for clip in x.split(lengths)]
    return torch.cat([F.conv1d(clip, weight, None, stride, 0, dilation, groups).T for clip in clips])


@pytest.mark.slow
@given(
    LENGTHS,
    st.sampled_from([2, 7, 16, 64, 77, 130]),
    GEOMETRY,
    st.sampled_from([torch.float32, torch.bfloat16]),
)
@example([1, 253, 505, 2], 77, (87, dict(stride=1, dilation=2, lookahead=None)), torch.float32)
def test_depthwise_kernel_equals_its_reference(build, terms, lengths, channels, geometry, dtype):
    torch.manual_seed(0)
    kernel, options = geometry
    x, weight = torch.randn(sum(lengths), channels).to(dtype), torch.randn(channels, 1, kernel)

    def run(x, weight):
        return convolve(x, weight, PackedLayout(lengths), **options)

    expected = with_gradients(run, x.double(), weight.double())
    assert_all_close(with_gradients(run, x, weight), expected, 1e-5 if dtype == torch.float32 else 5e-3)


@given(
    LENGTHS,
    st.sampled_from([7, 32, 77]),
    GEOMETRY,
    st.sampled_from(["relu", "silu", "gelu", "selu"]),
    st.booleans(),
)
@example(
    [700, 1, 1400], 256, (33, dict(stride=1, dilation=1, lookahead=None)), "silu", False
)  # bypasses the caches
def test_activation_within_the_depthwise_kernel(
    build, terms, lengths, channels, geometry, activation, is_bf16
):
    torch.manual_seed(0)
    (kernel, options), x = geometry, torch.randn(sum(lengths), channels).bfloat16()
    tensors = [x if is_bf16 else x.float(), *torch.randn(2, channels), torch.randn(channels, 1, kernel)]
    axis = ConvAxis.padded(kernel, **options)

    def fused(x, scale, shift, weight):
        return activated_depthwise_convolution(
            x, Affine(x, scale, shift), activation, weight, PackedLayout(lengths), axis
        )

    def formula(x, scale, shift, weight):
        return one_by_one(ACTIVATIONS[activation](x * scale + shift), weight, lengths, **options)

    expected = with_gradients(formula, *(each.double() for each in tensors))
    assert_all_close(with_gradients(fused, *tensors), expected, 2e-2 if is_bf16 else 2e-5)


@given(
    LENGTHS, st.sampled_from([7, 32]), st.sampled_from([1, 9, 31]), st.sampled_from([None, 0]), st.booleans()
)
def test_glu_and_bias_around_the_depthwise_kernel(
    build, terms, lengths, channels, kernel, lookahead, is_bf16
):
    torch.manual_seed(0)
    x, axis = torch.randn(sum(lengths), 2 * channels).bfloat16(), ConvAxis.padded(kernel, 1, 1, lookahead)
    tensors = [x if is_bf16 else x.float(), torch.randn(channels, 1, kernel), torch.randn(channels)]
    actual = with_gradients(
        lambda *own: gated_depthwise_convolution(*own, PackedLayout(lengths), axis), *tensors
    )
    expected = with_gradients(
        lambda x, w, bias: one_by_one(F.glu(x), w, lengths, 1, 1, lookahead) + bias,
        *(each.double() for each in tensors),
    )
    assert_all_close(actual, expected, 2e-2 if is_bf16 else 2e-5)


@given(LENGTHS, st.sampled_from([(2, 16, 16), (3, 18, 50), (2, 17, 16)]), GEOMETRY, st.booleans())
@example([150, 3], (4, 48, 48), (128, dict(stride=1, dilation=1, lookahead=63)), False)
@example([150, 3], (4, 48, 48), (128, dict(stride=1, dilation=1, lookahead=63)), True)
@example([70], (2, 64, 64), (131, dict(stride=1, dilation=1, lookahead=0)), False)  # too large to pack whole
def test_grouped_convolution_equals_each_utterance_alone(
    build, monkeypatch, lengths, shape, geometry, is_bf16
):
    monkeypatch.setattr(machine, "has_slow_blas", lambda: True)
    torch.manual_seed(0)
    (groups, inputs, outputs), (kernel, options) = shape, geometry
    x, weight = (
        torch.randn(sum(lengths), groups * inputs).bfloat16(),
        torch.randn(groups * outputs, inputs, kernel),
    )

    def run(x, weight):
        return convolve(x if is_bf16 else x.float(), weight, PackedLayout(lengths), **options)

    expected = with_gradients(lambda x, w: one_by_one(x, w, lengths, **options), x.double(), weight.double())
    assert_all_close(
        with_gradients(run, x if is_bf16 else x.float(), weight), expected, 1e-2 if is_bf16 else 1e-5
    )
    if kernel > 100 and not (is_bf16 and machine.has_bf16_matrix_units()):
        assert "halfstep::linear" in operators_called(lambda: run(x, weight))


@given(LENGTHS, st.sampled_from([(6, 4, 1), (6, 9, 3), (5, 5, 5), (1, 1, 1)]), GEOMETRY)
def test_reference_equals_each_utterance_alone(lengths, shape, geometry):
    torch.manual_seed(0)
    (inputs, outputs, groups), (kernel, options) = shape, geometry
    x, weight = (
        torch.randn(sum(lengths), inputs).double(),
        torch.randn(outputs, inputs // groups, kernel).double(),
    )
    actual = with_gradients(lambda x, w: convolve(x, w, PackedLayout(lengths), **options), x, weight)
    assert_all_close(
        actual, with_gradients(lambda x, w: one_by_one(x, w, lengths, **options), x, weight), 1e-12
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kernel", [15, 33, 87])
@pytest.mark.parametrize("channels", [2, 16, 17])
def test_long_depthwise_kernels_on_few_channels_finish_in_16_bits(channels, kernel, dtype):
    """On a CPU with AVX-512 and bf16, oneDNN hangs if it is given up to 16 of these channels in bf16."""
    torch.manual_seed(0)
    lengths, options = [150, 50], dict(stride=1, dilation=1, lookahead=None)
    x, weight = torch.randn(200, channels).to(dtype), torch.randn(channels, 1, kernel)
    with backend.forced(backend.REFERENCE):
        actual = with_gradients(lambda x, w: convolve(x, w, PackedLayout(lengths)), x, weight)
        with torch.no_grad():
            inferred = convolve(x, weight, PackedLayout(lengths))
    expected = with_gradients(lambda x, w: one_by_one(x, w, lengths, **options), x.double(), weight.double())
    assert inferred.dtype == actual[0].dtype == dtype
    assert_all_close([inferred, *actual], [expected[0], *expected], 1e-2)


@pytest.mark.parametrize("kernels", [backend.REFERENCE, backend.in_use()])
@pytest.mark.parametrize(("frames", "kernel", "stride"), [(1, 5, 2), (1, 11, 2), (2, 5, 3), (3, 11, 4)])
def test_bf16_gradients_with_fewer_frames_than_the_stride(kernels, frames, kernel, stride):
    torch.manual_seed(0)
    x, weight = torch.randn(frames, 32).bfloat16(), torch.randn(32, 32, kernel)
    axis = ConvAxis(kernel, stride, 1, kernel // 2, kernel // 2)
    for size in range(1, 9):
        torch.full((4096 * size,), torch.nan)  # so that memory which is never written shows
    with backend.forced(kernels):
        actual = with_gradients(lambda x, w: convolve_sequence(x, w, axis), x, weight)
    expected = with_gradients(
        lambda x, w: one_by_one(x, w, [frames], stride, 1, None), x.double(), weight.double()
    )
    assert_all_close(actual, expected, 1e-2)


def test_kernel_is_used_unless_the_reference_is_asked_for(build):
    def run():
        convolve(torch.randn(9, 4), torch.randn(4, 1, 3), PackedLayout([4, 5]))

    assert "halfstep::depthwise" in operators_called(run)
    with backend.forced(backend.REFERENCE):
        assert "halfstep::depthwise" not in operators_called(run)


def test_weight_gradient_alone_and_on_any_number_of_threads(build):
    x, weight = torch.randn(3000, 70), torch.randn(70, 1, 13, requires_grad=True)
    layout, threads, grads = PackedLayout([1000, 7, 1993]), torch.get_num_threads(), []
    try:
        for count, needs_grad in [(1, True), (3, False)]:
            torch.set_num_threads(count)
            out = convolve(x.clone().requires_grad_(needs_grad), weight, layout)
            grads.append(torch.autograd.grad(out.square().sum(), weight)[0])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*grads)


def test_nan_stays_in_its_own_utterance(build):
    x = torch.randn(30, 9)
    x[10:20] = torch.nan
    out = convolve(x, torch.randn(9, 1, 11), PackedLayout([10, 10, 10]))
    assert out[:10].isfinite().all() and out[20:].isfinite().all() and out[10:20].isnan().all()
