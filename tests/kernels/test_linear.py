import torch
import torch.nn.functional as F
from helpers import assert_all_close, operators_called, with_gradients
from hypothesis import example, given
from hypothesis import strategies as st

from halfstep.kernels.cpu import machine
from halfstep.kernels.linear import batched_matmul, linear

WIDTHS = st.one_of(st.integers(1, 70), st.sampled_from([176, 256, 513]))


@given(st.integers(64, 400), WIDTHS, WIDTHS, st.booleans())
@example(131, 1100, 600, True)
def test_kernel_equals_the_formula(build, monkeypatch, rows, inputs, outputs, has_bias):
    monkeypatch.setattr(machine, "has_slow_blas", lambda: True)
    torch.manual_seed(0)
    tensors = [torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)][: 2 + has_bias]
    expected = with_gradients(lambda x, w, b=0: x @ w.T + b, *(tensor.double() for tensor in tensors))
    assert_all_close(with_gradients(linear, *tensors), expected, 1e-5)


@given(st.integers(1, 300), WIDTHS, WIDTHS, st.booleans(), st.sampled_from([torch.float32, torch.bfloat16]))
@example(131, 1101, 1031, True, torch.float32)
@example(700, 33, 2100, False, torch.bfloat16)
def test_bf16_kernel_sums_the_rounded_factors(build, monkeypatch, rows, inputs, outputs, has_bias, stored):
    monkeypatch.setattr(machine, "has_bf16_matrix_units", lambda: False)
    torch.manual_seed(0)
    x, weight = torch.randn(rows, inputs).bfloat16(), torch.randn(outputs, inputs).to(stored)
    bias, grad = torch.randn(outputs) if has_bias else None, torch.randn(rows, outputs).bfloat16()
    out = linear(x.requires_grad_(), weight.requires_grad_(), bias)
    x_grad, weight_grad = torch.autograd.grad(out, [x, weight], grad)
    x, weight, grad = x.detach().double(), weight.detach().bfloat16().double(), grad.double()
    assert_all_close([out, x_grad], [x @ weight.T + (bias if has_bias else 0), grad @ weight], 2**-8)
    assert_all_close([weight_grad], [grad.T @ x], 1e-5 if stored == torch.float32 else 2**-8, rows**0.5)


def test_the_gradient_of_a_bias_is_summed_in_fp32_with_or_without_the_weights(build, monkeypatch):
    monkeypatch.setattr(machine, "has_bf16_matrix_units", lambda: False)
    torch.manual_seed(0)
    x, bias, grad = (
        torch.randn(601, 600).bfloat16(),
        torch.randn(53, requires_grad=True),
        torch.randn(601, 53).bfloat16(),
    )
    for is_trained in (True, False):
        out = linear(x, torch.randn(53, 600, requires_grad=is_trained), bias)
        assert_all_close(torch.autograd.grad(out, bias, grad), [grad.double().sum(0)], 1e-5)


def test_with_matrix_units_onednn_sees_few_shapes(build, monkeypatch):
    monkeypatch.setattr(machine, "has_bf16_matrix_units", lambda: True)
    torch.manual_seed(0)
    x, weight, shapes = torch.randn(1200, 24).bfloat16(), torch.randn(40, 24), set()
    expected = with_gradients(lambda x, w: x @ w.T, x[:1001].double(), weight.double())
    assert_all_close(with_gradients(linear, x[:1001], weight), expected, 1e-2)
    monkeypatch.setattr(F, "linear", lambda x, *_: shapes.add(x.shape) or x)
    for rows in range(600, 1200):
        linear(x[:rows], weight)
    assert 1 < len(shapes) < 40


def test_either_gradient_alone_and_on_any_number_of_threads(build, monkeypatch):
    monkeypatch.setattr(machine, "has_slow_blas", lambda: True)
    x, weight, threads = torch.randn(300, 90), torch.randn(70, 90), torch.get_num_threads()
    assert "halfstep::linear" in operators_called(lambda: linear(x, weight))
    _, x_grad, weight_grad = with_gradients(linear, x, weight)
    try:
        torch.set_num_threads(5)
        assert torch.equal(with_gradients(lambda x: linear(x, weight), x)[1], x_grad)
        assert torch.equal(with_gradients(lambda weight: linear(x, weight), weight)[1], weight_grad)
    finally:
        torch.set_num_threads(threads)


@given(st.integers(1, 9), *[st.sampled_from([1, 64, 77, 600])] * 3, st.booleans())
def test_batched_matmul(build, monkeypatch, count, rows, inputs, columns, is_transposed):
    monkeypatch.setattr(machine, "has_slow_blas", lambda: True)
    torch.manual_seed(0)
    a, b, start = (
        torch.randn(count, *shape) for shape in [(rows, inputs), (inputs, columns), (rows, columns)]
    )
    b = b.mT.contiguous().mT if is_transposed else b
    product = a.double() @ b.double()
    actual = [batched_matmul(a, b), batched_matmul(a, b, start, beta=-2, alpha=0.5)]
    assert_all_close(actual, [product, 0.5 * product - 2 * start], 1e-5)
    if rows >= 64:  # so Muon's update does not depend on which matrices are stacked
        assert torch.equal(batched_matmul(a[-1:], b[-1:]), actual[0][-1:])
