"""Each Triton kernel on random shapes, against its reference in fp64, or with dropout the C kernel."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_all_close, with_gradients

from halfstep.config.layers import AttentionContext
from halfstep.kernels import backend, norm
from halfstep.kernels.attention import RelativePositions, attention
from halfstep.kernels.convolution import (
    ConvAxis,
    activated_depthwise_convolution,
    convolve,
    gated_depthwise_convolution,
)
from halfstep.kernels.cpu import machine
from halfstep.kernels.cross_entropy import linear_cross_entropy
from halfstep.kernels.ctc import ctc_losses
from halfstep.kernels.dropout import dropout
from halfstep.kernels.gating import FUNCTIONS, gated
from halfstep.kernels.layer_norm import Branch, add_and_norm
from halfstep.kernels.layout import PackedLayout
from halfstep.kernels.lstm import lstm
from halfstep.kernels.momentum import scaled_momentum_step
from halfstep.kernels.rope import grouped_to_qkv, split_heads
from halfstep.kernels.subsampling import first_convolution, strided_depthwise_convolution
from halfstep.kernels.transducer import Lattice, TransducerOptions, sum_paths, transducer_losses

Kernel = pytest.importorskip("halfstep.kernels.triton.launch").Kernel
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about lanes that are masked
TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
DTYPES = list(TOLERANCES)


class Case:
    """Seeds 0, 1 and 2 take the three dtypes, and every other three have dropout."""

    def __init__(self, seed, device, monkeypatch):
        self.rng, self.device, self.dtype = np.random.default_rng(seed), device, DTYPES[seed % 3]
        self.seed, self.rate, self.launched = seed, 0.25 * (seed // 3 % 2), []
        launch = Kernel.__call__
        monkeypatch.setattr(Kernel, "__call__", lambda *a, **k: self.launched.append(a[0]) or launch(*a, **k))
        torch.manual_seed(seed)

    def one_of(self, *options):
        return options[self.rng.integers(len(options))]

    def lengths(self, longest):
        return self.rng.permutation([1, *self.rng.integers(2, longest, 2)]).tolist()

    def values(self, *shape):
        return torch.randn(shape).to(self.dtype)

    def check(self, function, *inputs, has_dropout=False, with_matmuls=False):
        def results(kernels, convert):
            torch.manual_seed(self.seed)
            with backend.forced(kernels):
                return [each.cpu() for each in with_gradients(function, *map(convert, inputs))]

        actual = results(backend.TRITON, lambda x: x.to(self.device))
        assert self.launched
        if has_dropout and self.rate:
            expected = results(machine.instruction_sets()[0], torch.Tensor.float)
        else:
            expected = results(backend.REFERENCE, torch.Tensor.double)
        tf32 = 3e-3 * (with_matmuls and self.device.type == "cuda")
        assert_all_close(actual, expected, max(TOLERANCES[self.dtype], tf32), floor=1e-3)


@pytest.fixture(params=[0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def case(request, device, monkeypatch):
    return Case(request.param, device, monkeypatch)


def test_attention(case):
    lengths, heads, size = case.lengths(90), case.one_of(1, 2), case.one_of(5, 16, 44, 128)
    limits = [{}, {"right": 0}, {"left": 7, "right": 2}, {"left": 12, "right": 0, "chunk": 6}, {"left": 40}]
    context = AttentionContext(**limits[case.seed % 5])

    def run(qkv, *relative):
        relative = RelativePositions(*relative) if relative else None
        return attention(qkv, PackedLayout(lengths, qkv.device), heads, context, relative, case.rate)

    relative = [torch.randn(2 * max(lengths) - 1, heads * size), torch.randn(2, heads, size)]
    qkv = case.values(sum(lengths), 3 * heads * size)
    case.check(run, qkv, *relative[: 2 * (case.seed % 4 != 3)], has_dropout=True, with_matmuls=True)


def test_depthwise_convolution(case):
    lengths, width, kernel = case.lengths(30), case.one_of(3, 24, 130), (3, 1, 9, 17, 4, 33)[case.seed % 6]
    settings = {"stride": case.one_of(1, 2), "dilation": case.one_of(1, 2), "lookahead": case.one_of(None, 0)}

    def run(x, weight):
        return convolve(x, weight, PackedLayout(lengths, x.device), **settings)

    case.check(run, case.values(sum(lengths), width), torch.randn(width, 1, kernel))


def test_gated_depthwise_convolution(case):
    lengths, width, kernel = case.lengths(25), case.one_of(5, 32), case.one_of(3, 9, 19)
    axis = ConvAxis.padded(kernel, 1, 1, case.one_of(None, 0))

    def run(x, weight, bias=None):
        return gated_depthwise_convolution(x, weight, bias, PackedLayout(lengths, x.device), axis)

    weights = [torch.randn(width, 1, kernel), torch.randn(width)][: 2 - case.seed % 2]
    case.check(run, case.values(sum(lengths), 2 * width), *weights)


def test_batch_norm_and_activation_within_a_depthwise_convolution(case):
    lengths, width, known = case.lengths(25), case.one_of(5, 32), torch.rand(2, 32) + 0.5
    axis = ConvAxis.padded(kernel := case.one_of(3, 19), case.one_of(1, 2), case.one_of(1, 2), None)
    activation = "silu" if case.seed % 3 else "relu"

    def run(x, factors, weight):
        layout, statistics = PackedLayout(lengths, x.device), known[:, :width].to(weight)
        normed = norm.Affine(x, *factors, statistics=norm.Statistics(*statistics, 1e-3, False))
        if case.seed % 4 < 3:
            statistics = torch.var_mean(x.detach().to(weight), 0, correction=0)[::-1]
            normed = norm.Affine(x, *factors, statistics=norm.Statistics(*statistics, 1e-3, True))
        return activated_depthwise_convolution(x, normed, activation, weight, layout, axis)

    case.check(run, case.values(sum(lengths), width), torch.randn(2, width), torch.randn(width, 1, kernel))


def test_batch_norm_with_residuals(case):
    lengths, width, count = case.lengths(60), case.one_of(3, 40, 150), 1 + case.seed % 4
    activation, known = case.one_of("identity", "silu", "gelu", "selu"), torch.rand(2, width) + 0.5
    activation = "relu" if case.seed == 0 else activation  # whose kink rounding may cross

    def run(xs, weights, biases):
        layout, branches = PackedLayout(lengths, xs.device), []
        for number, (x, *factors) in enumerate(zip(xs, weights, biases, strict=True)):
            if (case.seed + number) % 5 == 4:
                branches.append(norm.fixed_norm(x, layout, *known.to(weights), *factors, 1e-3))
            else:
                branches.append(norm.batch_norm(x, layout, *factors, 1e-3)[0])
        return norm.activate(branches, layout, activation, case.rate)

    case.check(run, case.values(count, sum(lengths), width), *torch.randn(2, count, width), has_dropout=True)


def test_batch_statistics_keep_their_digits_under_a_large_mean(device):
    x = 1000 + torch.randn(700, 200, generator=torch.Generator().manual_seed(0))
    with backend.forced(backend.TRITON):
        ones = torch.ones(200, device=device)
        _, *statistics = norm.batch_norm(x.to(device), PackedLayout([700], device), ones, ones, 1e-5)
    assert_all_close(
        [each.cpu() for each in statistics], [x.double().mean(0), x.double().var(0, False)], 1e-4
    )


def test_bias_and_activation(case):
    activation, rows, width = case.one_of("silu", "gelu"), case.one_of(1, 37), case.one_of(7, 200)

    def run(x, bias):
        def matmul(x, with_bias):
            return x + bias if with_bias else x

        return norm.linear_activation(x, matmul, bias, PackedLayout([rows]), activation, case.rate)

    case.check(run, case.values(rows, width), torch.randn(width), has_dropout=True)


def test_dropout(case):
    case.rate = 0.3
    case.check(partial(dropout, rate=0.3), case.values(3, 11, case.one_of(1, 9, 140)), has_dropout=True)


def test_add_and_norm(case):
    rows, width = case.one_of(1, 50), case.one_of(6, 176, 1100)

    def run(stream, x, vectors):
        branch = Branch(x, vectors[0] if case.seed % 2 == 0 else None, 0.5, case.rate)
        bias, branch = vectors[2] if case.seed % 4 < 2 else None, None if case.seed % 5 == 1 else branch
        total, normed = add_and_norm(stream, branch, vectors[1], bias, 1e-5, x.dtype)
        return torch.stack([total, normed.to(total.dtype), x.to(total.dtype)])

    case.check(
        run, torch.randn(rows, width), case.values(rows, width), torch.randn(3, width), has_dropout=True
    )


def test_gated_activation(case):
    activation = list(FUNCTIONS)[case.seed % len(FUNCTIONS)]
    case.check(lambda x, factor: gated(x, activation, factor), *case.values(2, 33, case.one_of(5, 96)))


def test_rope(case):
    tokens, size = case.one_of(1, 70), case.one_of(8, 20, 64)
    rope = torch.randn(2, tokens, size // case.one_of(2, 4))

    def run(grouped):
        angles = rope.to(grouped.device, torch.promote_types(grouped.dtype, torch.float32))
        parts = [each.flatten(1) for each in split_heads(grouped, angles)]
        return torch.cat([*parts, grouped_to_qkv(grouped, angles), grouped_to_qkv(grouped, None)], 1)

    case.check(run, case.values(tokens, case.one_of(1, 2), case.one_of(3, 5), size))


def test_subsampling(case):
    axis, channels = ConvAxis(3, 2, 1, 1 + case.seed % 2, 1), case.one_of(3, 70)
    features = torch.randn(case.one_of(2, 9, 12), case.one_of(5, 8), 1)

    def run(weights, biases):
        gaps = torch.tensor([1], device=weights.device)
        dtype = torch.float64 if weights.dtype == torch.float64 else case.dtype
        x = first_convolution(
            features.to(weights), weights[0], biases[0], axis, gaps[: len(features) > 2], dtype
        )
        return strided_depthwise_convolution(x, weights[1], biases[1], axis)

    case.check(run, torch.randn(2, channels, 1, 3, 3), torch.randn(2, channels))


def test_cross_entropy(case):
    classes = case.one_of(5, 2500)
    targets = torch.randint(-1, classes, (9,))

    def run(x, weight):
        return linear_cross_entropy(x, weight, targets.to(x.device), range(classes))

    case.check(run, case.values(9, 8), torch.randn(classes + case.seed % 4, 8) / 2)


def test_ctc(case):
    case.dtype, lengths, classes = torch.float32, case.lengths(25), case.one_of(3, 40)
    transcripts = [case.rng.integers(classes - 1, size=length // 2).tolist() for length in lengths]

    def run(logits):
        return ctc_losses(logits.log_softmax(1), PackedLayout(lengths, logits.device), transcripts)

    case.check(run, 3 * torch.randn(sum(lengths), classes))


def test_a_transcript_that_cannot_be_aligned_has_an_infinite_loss(device):
    with backend.forced(backend.TRITON):
        losses = ctc_losses(
            torch.zeros(5, 2, device=device).log_softmax(1), PackedLayout([2, 3], device), [[0, 0]] * 2
        )
    assert losses.tolist() == [torch.inf, pytest.approx(np.log(8))]


def test_transducer(case):
    lengths, durations = case.lengths(6), [(), (0, 1, 2), (1, 3), (0, 1, 2, 3, 4)][case.seed % 4]
    transcripts = [case.rng.integers(6, size=case.rng.integers(length)).tolist() for length in lengths]
    activation = "relu" if case.seed == 0 else case.one_of("tanh", "sigmoid")
    extras = 0.02 * bool(durations), case.one_of(0, 0.1), case.one_of(None, 0.2)
    options, outputs, width = (
        TransducerOptions(activation, case.rate, durations, *extras),
        7 + len(durations),
        12,
    )

    def run(frames, *others):
        return transducer_losses(frames, *others, PackedLayout(lengths, frames.device), transcripts, options)

    predictions = case.values(sum(map(len, transcripts)) + len(lengths), width)
    layer = torch.randn(outputs, width) / 2, torch.randn(outputs)
    case.check(run, case.values(sum(lengths), width), predictions, *layer, has_dropout=True)


@pytest.mark.slow
def test_a_transducers_lattice_may_be_wider_than_a_tile(device, monkeypatch):
    scores = torch.randn(66 * 68, 2, generator=torch.Generator().manual_seed(0))
    expected = sum_paths(scores.double(), Lattice(PackedLayout([66]), [[0] * 67], 1), (), True)
    with backend.forced(backend.TRITON):
        actual = sum_paths(scores.to(device), Lattice(PackedLayout([66], device), [[0] * 67], 1), (), True)
    assert_all_close([each.cpu() for each in actual], expected, 1e-5)


def test_lstm(case):
    width, inner = case.one_of(4, 130), 3 * (case.seed % 2)

    def run(gates, recurrent, projection=None):
        return lstm(gates, recurrent, projection, PackedLayout([3, 3, 2, 1], gates.device))

    weights = [torch.randn(4 * width, inner or width) / 8, torch.randn(inner, width) / 8][: 1 + bool(inner)]
    case.check(run, case.values(9, 4 * width), *weights)


def test_momentum(device):
    torch.manual_seed(0)
    state, factors = [[torch.randn(size) for size in (3, 20_000, 1024)] for _ in range(3)], torch.rand(3)
    weights, grads, momenta = ([each.to(device, copy=True) for each in own] for own in state)
    with backend.forced(backend.TRITON):
        scaled_momentum_step(factors.to(device), weights, grads, momenta, 0.9, 0.01, 0.5)
    expected = [0.9 * m + factor * g + 0.01 * w for factor, w, g, m in zip(factors, *state, strict=True)]
    expected += [w - 0.5 * m for w, m in zip(state[0], expected, strict=True)]
    assert_all_close([each.cpu() for each in momenta + weights], expected, 1e-6)
