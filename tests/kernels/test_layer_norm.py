import pytest
import torch
import torch.nn.functional as F
from helpers import assert_all_close, with_gradients
from hypothesis import given
from hypothesis import strategies as st

from halfstep.kernels.dropout import dropout, hashed_masks
from halfstep.kernels.layer_norm import Branch, add_and_norm


@given(
    st.integers(2, 300),
    st.sampled_from([5, 16, 67, 176]),
    st.integers(0, 2),
    st.booleans(),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_kernel_equals_its_reference(build, rows, width, branch_parts, uses_sum, dtype):
    torch.manual_seed(0)
    branch = [torch.randn(rows, width).to(dtype), torch.randn(width)][:branch_parts]
    inputs = [torch.randn(rows, width) + 3, torch.randn(width), torch.randn(width), *branch]

    def run(stream, weight, bias, *branch):
        out_dtype = dtype if stream.dtype == torch.float32 else stream.dtype
        total, normed = add_and_norm(
            stream, Branch(*branch, gain=0.5) if branch else None, weight, bias, 1e-5, out_dtype
        )
        assert (total.dtype, normed.dtype) == (stream.dtype, out_dtype)
        return torch.cat([total, normed]) if uses_sum else normed

    expected = with_gradients(run, *(tensor.double() for tensor in inputs))
    assert_all_close(with_gradients(run, *inputs), expected, 1e-5 if dtype == torch.float32 else 5e-3)


def test_dropout_masks_the_branch_alike_in_both_passes(build):
    inputs = [torch.randn(200, 45), torch.rand(200, 45) + 1, torch.rand(45), torch.randn(45)]

    def run(stream, x, bias, weight):
        return torch.stack(
            add_and_norm(stream, Branch(x, bias, 0.5, 0.2), weight, 0 * weight, 1e-5, torch.float32)
        )

    actual = with_gradients(run, *inputs)
    kept = actual[0][0] != inputs[0]
    assert kept.double().mean().item() == pytest.approx(0.8, abs=0.02)

    def with_that_mask(stream, x, bias, weight):
        total = stream + 0.5 * (x + bias) * kept / 0.8
        return torch.stack([total, F.layer_norm(total, [45], weight)])

    assert_all_close(actual, with_gradients(with_that_mask, *inputs), 1e-5)


def test_whole_numbers_reach_the_kernel_as_fractions_do(build):
    stream, weight, bias = torch.randn(3, 5), torch.randn(5), torch.randn(5)
    for branch in (None, Branch(stream, gain=1, rate=0)):
        total, normed = add_and_norm(stream, branch, weight, bias, 1, torch.float32)
        assert_all_close([normed], [F.layer_norm(total, (5,), weight, bias, 1.0)], 1e-5)


@pytest.fixture(params=[False, True])
def older_masks(request):
    with hashed_masks(not request.param):
        yield


@given(
    st.integers(1, 300),
    st.sampled_from([5, 16, 67]),
    st.booleans(),
    st.sampled_from([0, 0.3]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_a_branch_is_added_without_a_norm(build, older_masks, rows, width, has_bias, rate, dtype):
    torch.manual_seed(0)
    inputs = [torch.randn(rows, width), torch.randn(rows, width).to(dtype), torch.randn(width)][
        : 2 + has_bias
    ]
    torch.manual_seed(1)
    gains = dropout(torch.ones(rows, width), rate)

    def fused(stream, x, bias=None):
        torch.manual_seed(1)
        return Branch(x, bias, 0.5, rate).added_to(stream)

    expected = with_gradients(
        lambda stream, *terms: stream + 0.5 * gains * sum(terms), *(x.double() for x in inputs)
    )
    assert_all_close(with_gradients(fused, *inputs), expected, 1e-5 if dtype == torch.float32 else 5e-3)
