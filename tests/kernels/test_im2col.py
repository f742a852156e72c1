import pytest
import torch
from helpers import assert_all_close, with_gradients
from hypothesis import given
from hypothesis import strategies as st

from halfstep.kernels.convolution import ConvAxis, convolution_relu, reference_convolution
from halfstep.kernels.cpu import machine
from halfstep.kernels.cpu.im2col import Im2col

AXES = st.sampled_from(
    [
        ConvAxis(),
        ConvAxis(3, 2, 1, 1, 1),
        ConvAxis(3, 2, 1, 2, 1),
        ConvAxis(5, 1, 2, 8, 0),
        ConvAxis(7, 3, 1, 3, 3),
    ]
)
SHAPES = st.sampled_from([(1, 1, 1), (9, 5, 3), (700, 21, 4), (2500, 1, 300)])


@pytest.mark.slow
@given(SHAPES, AXES, AXES, st.booleans(), st.booleans())
def test_im2col_equals_pytorchs_convolution(build, monkeypatch, shape, time, band, with_relu, own_matmuls):
    monkeypatch.setattr(machine, "has_slow_blas", lambda: own_matmuls)
    torch.manual_seed(0)
    inputs = [torch.randn(shape), torch.randn(6, shape[2], time.kernel, band.kernel), torch.randn(6)]

    def run(x, weight, bias=None):
        if with_relu:
            return convolution_relu(x, weight, bias, time, band, torch.tensor([0]), x.dtype)
        if x.dtype == torch.float32:
            return Im2col.apply(x, weight, None, time, band, None, x.dtype, False)
        return reference_convolution(x, weight, None, time, band)

    inputs = inputs[: 2 + with_relu]
    assert_all_close(with_gradients(run, *inputs), with_gradients(run, *(x.double() for x in inputs)), 1e-5)
