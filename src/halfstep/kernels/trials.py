"""Compares each of the GPU's kernels with its reference implementation, forward and backward."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.config.layers import AttentionContext
from halfstep.kernels import choices, norm
from halfstep.kernels.attention import RelativePositions, attention
from halfstep.kernels.convolution import (
    ConvAxis,
    activated_depthwise_convolution,
    convolve,
    gated_depthwise_convolution,
)
from halfstep.kernels.cross_entropy import linear_cross_entropy
from halfstep.kernels.ctc import ctc_losses
from halfstep.kernels.devices import fast_fp32, wait_for
from halfstep.kernels.dropout import dropout
from halfstep.kernels.gating import gated
from halfstep.kernels.layer_norm import Branch, add_and_norm
from halfstep.kernels.layout import PackedLayout
from halfstep.kernels.lstm import lstm
from halfstep.kernels.momentum import scaled_momentum_step
from halfstep.kernels.rope import grouped_to_qkv, split_heads
from halfstep.kernels.subsampling import first_convolution, strided_depthwise_convolution
from halfstep.kernels.transducer import TransducerOptions, transducer_losses

LENGTHS, WIDTH = (411, 397, 380, 377, 352, 349, 331, 320, 305, 129, 64, 1), 512
"""The batch has the size of a Conformer Large's."""
TOLERANCES = {torch.float32: 0.005, torch.float16: 0.02, torch.bfloat16: 0.05}
"""These bound each result's relative error. In fp32, matmuls have TF32's precision."""
_ROUNDS, _CALLS, _TIMED_COPIES = 3, 5, 6
"""Timing takes a batch of QuartzNet's size. With a smaller one, it would measure Python."""
_NOISE = 1.2
"""A kernel counts as slower if it takes this many times as long as its reference."""


class Inputs:
    """Makes the same random inputs in every run. Those of later runs are not made, or timed, again."""

    def __init__(
        self, device: torch.device, rounding: torch.dtype, dtype: torch.dtype, copies: int = 1
    ) -> None:
        self.layout, self.width, self.dtype = PackedLayout(LENGTHS * copies, device), WIDTH, dtype
        self.exact, self.leaves = torch.promote_types(dtype, torch.float32), dict[str, Tensor]()
        self._device, self._rounding = device, rounding
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=self._device)
        return values.to(self._rounding).to(self.exact)

    def weight(self, name: str, *shape: int, gain: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        if name not in self.leaves:
            self.leaves[name] = (self.random(*shape) * gain).to(dtype or self.exact).requires_grad_()
        return self.leaves[name]

    def frames(self, name: str, *shape: int) -> Tensor:
        return self.weight(name, self.layout.frames, *shape, dtype=self.dtype)

    def transcripts(self, frames_each: int, classes: int) -> list[list[int]]:
        rng = np.random.default_rng(0)
        return [rng.integers(classes, size=length // frames_each).tolist() for length in self.layout.lengths]


def _attention(is_relative: bool, of: Inputs, rate: float) -> list[Tensor]:
    qkv, heads = of.frames("qkv", 3 * of.width), max(of.width // 64, 1)
    causal = attention(qkv, of.layout, heads, AttentionContext(right=0), None, rate)
    if not is_relative:
        return [causal, attention(qkv, of.layout, heads, AttentionContext(), None, rate)]
    positions = of.weight("positions", 2 * of.layout.longest(qkv) - 1, of.width)
    relative = RelativePositions(positions, of.weight("biases", 2, heads, of.width // heads))
    wide = replace(relative, biases=relative.biases.view(2, (heads + 1) // 2, -1))  # as in Parakeet
    return [
        causal,
        attention(qkv, of.layout, heads, AttentionContext(), relative, rate),
        attention(qkv, of.layout, (heads + 1) // 2, AttentionContext(left=70, right=3), wide, rate),
    ]


def _convolution(of: Inputs, rate: float) -> list[Tensor]:
    short, bias, axis = (
        of.weight("short", of.width, 1, 9),
        of.weight("bias", of.width),
        ConvAxis.padded(9, 1, 1, None),
    )
    x, filters = of.frames("normed", of.width), of.weight("filters", of.width, 1, 9)
    statistics = norm.Statistics(
        x.detach().to(of.exact).mean(0), x.detach().to(of.exact).var(0, False), 1e-3, True
    )
    normed = norm.Affine(x, of.weight("scale", of.width), of.weight("shift", of.width), statistics=statistics)
    return [
        activated_depthwise_convolution(x, normed, "silu", filters, of.layout, axis),
        convolve(of.frames("x", of.width), of.weight("long", of.width, 1, 19, gain=0.125), of.layout),
        gated_depthwise_convolution(of.frames("gated", 2 * of.width), short, bias, of.layout, axis),
    ]


def _norm(of: Inputs, rate: float) -> list[Tensor]:
    factors = [(of.weight(f"weight {n}", of.width), of.weight(f"bias {n}", of.width)) for n in range(2)]
    normed = [norm.batch_norm(of.frames(f"x {n}", of.width), of.layout, *factors[n], 1e-3) for n in range(2)]
    fixed = norm.fixed_norm(
        of.frames("x 0", of.width), of.layout, normed[1][1], normed[1][2], *factors[0], 1e-3
    )
    sums = [[each[0] for each in normed], [fixed]]
    return [*(norm.activate(each, of.layout, "silu", rate) for each in sums), *normed[0][1:]]


def _layer_norm(of: Inputs, rate: float) -> list[Tensor]:
    stream, weight, bias = (
        of.frames("stream", of.width),
        of.weight("weight", of.width),
        of.weight("bias", of.width),
    )
    branch = Branch(of.frames("x", of.width), of.weight("shift", of.width), 0.5, rate)
    return [
        each
        for own in (bias, None)
        for each in add_and_norm(stream.to(of.exact), branch, weight, own, 1e-5, of.dtype)
    ]


def _dropout(of: Inputs, rate: float) -> list[Tensor]:
    """The masks differ, so the dropped values are restored. That fails if the gradient has another mask."""
    y = dropout(x := of.frames("x", of.width), 0.5)
    return [y.where(y != 0, 2 * x), ((y == 0).float().mean() - 0.5).abs().clamp_min(0.1)]


def _gating(of: Inputs, rate: float) -> list[Tensor]:
    return [gated(of.frames("x", 4 * of.width), "silu", of.frames("factor", 4 * of.width))]


def _rope(of: Inputs, rate: float) -> list[Tensor]:
    grouped = of.frames("grouped", max(of.width // 128, 1), 5, 64)
    rope = of.layout.derive("rope", lambda: of.random(2, of.layout.frames, 32).to(of.dtype))
    return [*split_heads(grouped, rope), grouped_to_qkv(grouped, rope)]


def _subsampling(of: Inputs, rate: float) -> list[Tensor]:
    channels, axis = of.width // 2, ConvAxis(3, 2, 1, 1, 1)
    first, second = (
        (of.weight(name, channels, 1, 3, 3), of.weight(f"{name} bias", channels)) for name in "ab"
    )
    features = of.layout.derive("features", lambda: of.random(of.layout.frames, 40, 1))
    out = first_convolution(features, *first, axis, None, of.dtype)
    return [out, strided_depthwise_convolution(of.frames("x", 10, channels), *second, axis)]


def _cross_entropy(of: Inputs, rate: float) -> list[Tensor]:
    classes, weight = range(32 * of.width - 3), of.weight("weight", 32 * of.width, 64, gain=0.25)
    targets = of.layout.positions(weight) % len(classes)
    return [linear_cross_entropy(of.frames("x", 64), weight, targets, classes)]


def _ctc(of: Inputs, rate: float) -> list[Tensor]:
    log_probs = of.frames("logits", of.width + 1).log_softmax(1)
    return [ctc_losses(log_probs, of.layout, of.transcripts(4, of.width))]


def _transducer(of: Inputs, rate: float) -> list[Tensor]:
    transcripts, options = of.transcripts(12, of.width), TransducerOptions("tanh", rate, (0, 1, 2))
    predictions = of.weight("predictions", sum(map(len, transcripts)) + len(transcripts), of.width // 4)
    layer = of.weight("weight", of.width + 4, of.width // 4, gain=0.125), of.weight("bias", of.width + 4)
    frames = of.frames("frames", of.width // 4)
    kinds = options, replace(options, durations=())
    return [transducer_losses(frames, predictions, *layer, of.layout, transcripts, each) for each in kinds]


def _lstm(of: Inputs, rate: float) -> list[Tensor]:
    steps, recurrent = (
        PackedLayout([len(LENGTHS)] * len(LENGTHS) + [1], of.layout.device),
        of.weight("weight", 4 * of.width, of.width, gain=0.03),
    )
    return [lstm(of.weight("gates", steps.frames, 4 * of.width), recurrent, None, steps)]


def _momentum(of: Inputs, rate: float) -> list[Tensor]:
    def made() -> list[list[Tensor]]:
        return [[of.random(size) for size in [of.width**2, of.width + 1, 3] * 50] for _ in range(3)]

    weights, grads, momenta = of.layout.derive("state", made)
    factors = of.layout.derive("factors", lambda: of.random(len(weights)))
    return [
        torch.cat(scaled_momentum_step(factors, weights, grads, momenta, 0.9, 0.1, 0.5)[:3] + momenta[-3:])
    ]


@dataclass(frozen=True)
class Trial:
    run: Callable[[Inputs, float], Sequence[Tensor]]
    """Takes the inputs and a dropout rate."""
    dtypes: Sequence[torch.dtype] = choices.DTYPES["triton"]
    """The types that the first arguments of the kernel's operations may have."""
    is_mixed: bool = False
    """Whether a first argument in fp32 can come with others in 16 bits, so that those need a check too."""


TRIALS = {
    "flash/attention": Trial(partial(_attention, False), choices.DTYPES["flash"]),
    "triton/attention": Trial(partial(_attention, True)),
    "triton/convolution": Trial(_convolution),
    "triton/norm": Trial(_norm),
    "triton/layer_norm": Trial(_layer_norm, is_mixed=True),
    "triton/dropout": Trial(_dropout),
    "triton/gating": Trial(_gating),
    "triton/rope": Trial(_rope),
    "triton/subsampling": Trial(_subsampling, is_mixed=True),
    "triton/cross_entropy": Trial(_cross_entropy),
    "triton/ctc": Trial(_ctc, [torch.float32]),
    "triton/transducer": Trial(_transducer),
    "triton/lstm": Trial(_lstm, [torch.float32]),
    "triton/momentum": Trial(_momentum, [torch.float32]),
}


def results(trial: Trial, inputs: Inputs, rate: float) -> list[Tensor]:
    """Returns the outputs, and then the gradients for a random weighting of them."""
    outputs = [*trial.run(inputs, rate)]
    trained = [each for each in outputs if each.requires_grad]
    weights = inputs.layout.derive(
        "weights", lambda: [inputs.random(*each.shape).to(each.dtype) for each in trained]
    )
    return [*outputs, *(torch.autograd.grad(trained, [*inputs.leaves.values()], weights) if trained else ())]


def largest_error(kernel: str, device: torch.device, dtype: torch.dtype) -> float:
    """Returns the largest relative error among the kernel's results, against the reference in fp64."""
    with choices.only(kernel):
        actual = results(TRIALS[kernel], Inputs(device, dtype, dtype), 0.0)
    with choices.only(""):
        expected = results(TRIALS[kernel], Inputs(device, dtype, torch.float64), 0.0)
    pairs = zip(actual, expected, strict=True)
    errors = [F.mse_loss(a.double(), e.double()) / e.double().square().mean() for a, e in pairs]
    return torch.stack(errors).detach().max().sqrt().item()


def seconds(kernel: str, used: str, device: torch.device, dtype: torch.dtype) -> float:
    """Times a kernel's trial while `used` is the only kernel in use."""
    inputs, times = Inputs(device, dtype, dtype, _TIMED_COPIES), []
    with choices.only(used):
        for calls in [1, *[_CALLS] * _ROUNDS]:  # the first call compiles
            wait_for(device)
            started = time.perf_counter()
            for _ in range(calls):
                results(TRIALS[kernel], inputs, 0.1)
            wait_for(device)
            times.append((time.perf_counter() - started) / calls)
    return min(times[1:])


def fault_of(kernel: str, device: torch.device, dtype: torch.dtype) -> str:
    """Returns why the kernel should not be used, or nothing. Errors are raised."""
    is_gpu = device.type == "cuda"
    with (
        torch.cuda.device(device) if is_gpu else nullcontext(),
        torch.random.fork_rng([device] if is_gpu else []),
        torch.autograd.set_multithreading_enabled(False),  # so that `choices.only` holds in backward passes
        fast_fp32(device),
    ):
        for each in TRIALS[kernel].dtypes if TRIALS[kernel].is_mixed else [dtype]:
            if not (error := largest_error(kernel, device, each)) <= TOLERANCES[each]:
                return f"its results differ by {error:.1%}"
        with choices.only(kernel):  # the reference has other masks
            if not all(
                each.isfinite().all() for each in results(TRIALS[kernel], Inputs(device, dtype, dtype), 0.1)
            ):
                return "its results with dropout are not finite"
        is_slower = seconds(kernel, kernel, device, dtype) > _NOISE * seconds(kernel, "", device, dtype)
    return choices.SLOWER if is_slower else ""


def has_crashed(device: torch.device) -> bool:
    """After an illegal access, every call of CUDA fails."""
    with suppress(RuntimeError):
        wait_for(device)
        return False
    return True
