"""Layers with weights. Each is initialized from the seed and its own name, regardless of other layers."""

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any, Protocol, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from halfstep.config.layers import Initializer
from halfstep.errors import UserError
from halfstep.kernels.convolution import (
    ConvAxis,
    activated_depthwise_convolution,
    convolve,
    gated_depthwise_convolution,
)
from halfstep.kernels.layer_norm import Branch, linear_branch
from halfstep.kernels.layout import AnyLayout, Layout, PackedLayout
from halfstep.kernels.linear import linear
from halfstep.kernels.memory import release_pages
from halfstep.kernels.norm import Affine, Normed, activate, linear_activation
from halfstep.kernels.prepacked import (
    FUSED_ACTIVATIONS,
    Bf16,
    Int8,
    PrepackedWeights,
    WeightFormat,
    prepack,
    supports_prepacking,
)

_MOST_LAYERS, _LAYER_OVERHEAD = 1024, 10_000

Module = TypeVar("Module", bound=nn.Module)
Init = Initializer | float
"""An initialization scheme, or the standard deviation of a normal weight whose bias is zero."""

# The variance of a weight, from its fan-in and fan-out.
_VARIANCES: dict[Initializer, Callable[[int, int], float]] = {
    "xavier_uniform": lambda fan_in, fan_out: 2 / (fan_in + fan_out),
    "xavier_normal": lambda fan_in, fan_out: 2 / (fan_in + fan_out),
    "kaiming_uniform": lambda fan_in, _: 2 / fan_in,
    "kaiming_normal": lambda fan_in, _: 2 / fan_in,
    "tds_uniform": lambda fan_in, _: 4 / (3 * fan_in),
    "tds_normal": lambda fan_in, _: 4 / fan_in,
    "torch": lambda fan_in, _: 1 / (3 * fan_in),
}


class PackedMatmul(Protocol):
    def __call__(self, x: Tensor, *, with_bias: bool = True, activation: str | None = None) -> Tensor: ...


class Prepackable(nn.Module):
    """A layer that can keep a copy of its weights in the form that is fastest for inference on a CPU."""

    packed_stride = 1
    form: WeightFormat | None = None
    """The format that the layer was prepacked in."""
    prepacked: PrepackedWeights | None = None
    on_first_input: Callable[[Tensor], None] | None = None
    """It is set only during int8 calibration."""

    def __init__(self) -> None:
        super().__init__()
        self.frozen: PackedMatmul | None = None
        """Under LoRA, it replaces the layer's weights, in training too."""

    def packed_parts(self) -> Sequence["Weighted"]:
        """Returns the layers whose weights, stacked along their outputs, are the prepacked matrix."""
        return []

    def packed_weight(self) -> Tensor:
        """Returns that matrix, as [out, in, taps]."""
        weights = [part.weight.detach() for part in self.packed_parts()]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        return weight.reshape(*weight.shape[:2], -1)

    def packed_bias(self) -> Tensor | None:
        biases: list[Tensor] = [part.bias for part in self.packed_parts() if part.bias is not None]
        return torch.cat(biases) if biases else None

    def prepacked_as(self, form: WeightFormat) -> PrepackedWeights:
        return prepack(self.packed_weight(), self.packed_bias(), form, self.packed_stride)

    def prepack(self, form: WeightFormat) -> None:
        self.form = Int8() if isinstance(form, Int8) else form
        if parts := self.packed_parts():
            self.prepacked = self.prepacked_as(form)
            for part in parts:
                release_pages(part.weight)

    def prepacked_for(self, x: Tensor) -> PackedMatmul | None:
        if self.frozen:
            return self.frozen
        if self.on_first_input:
            self.on_first_input(x)
        return self.prepacked if self.prepacked and self.prepacked.suits(x) else None

    def runs_prepacked(self, x: Tensor) -> bool:
        """Returns whether this is inference with prepacked weights and fp32 activations."""
        is_fp32 = x.dtype == torch.float32 and self.form not in (None, torch.bfloat16, torch.float16)
        return is_fp32 and supports_prepacking(x) and not torch.is_grad_enabled()

    def unbatched(
        self, function: Callable[[Tensor, AnyLayout], Tensor], x: Tensor, layout: AnyLayout
    ) -> Tensor:
        """Calls a function whose rounding may depend on the batch, as that of BLAS does.

        Rounding to bf16 or int8 magnifies such differences until they change words. In those formats the
        function therefore gets one utterance at a time.
        """
        if isinstance(self.form, Bf16 | Int8) and isinstance(layout, PackedLayout) and self.runs_prepacked(x):
            return torch.cat([function(each, type(layout)([len(each)])) for each in layout.split(x)])
        return function(x, layout)


class Weighted(Prepackable):
    """A weight of shape [out, in, ...] and perhaps a bias. They hold no values until `initialize`."""

    def __init__(self, shape: tuple[int, ...], bias: bool, init: Init) -> None:
        super().__init__()
        try:
            self.weight = nn.Parameter(torch.empty(shape))
        except RuntimeError:
            raise UserError(
                f"the model does not fit in memory: one weight of shape {list(shape)} alone needs "
                f"{4 * math.prod(shape) / 1e9:,.0f} GB. Use smaller sizes in its config."
            ) from None
        self.bias = nn.Parameter(torch.empty(shape[0])) if bias else None
        self.init = init
        self.cast: Tensor | None = None
        """Within `CastWeights`, the weight in the form that its kernel reads."""

    def weight_for(self, x: Tensor) -> Tensor:
        is_suitable = self.cast is not None and self.cast.dtype in (x.dtype, self.weight.dtype)
        return cast(Tensor, self.cast) if is_suitable else self.weight

    @torch.no_grad()
    def init_weights(self, generator: torch.Generator) -> None:
        if isinstance(self.init, float):
            self.weight.normal_(0, self.init, generator=generator)
            if self.bias is not None:
                self.bias.zero_()
            return
        fan_in, fan_out = self.weight[0].numel(), self.weight[:, 0].numel()
        deviation = math.sqrt(_VARIANCES[self.init](fan_in, fan_out))
        if self.init.endswith("normal"):
            self.weight.normal_(0, deviation, generator=generator)
        else:
            self.weight.uniform_(-(3**0.5) * deviation, 3**0.5 * deviation, generator=generator)
        if self.bias is not None:
            self.bias.uniform_(-(fan_in**-0.5), fan_in**-0.5, generator=generator)

    def flops(self, outputs: int) -> int:
        """Counts the FLOPs for this many output rows. A multiply-add counts as two."""
        return 2 * self.weight.numel() * outputs


class Linear(Weighted):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = True, init: Init = "torch") -> None:
        super().__init__((outputs, inputs), bias, init)

    def forward(self, x: Tensor) -> Tensor:
        return self.matmul(x, with_bias=True)

    def matmul(self, x: Tensor, *, with_bias: bool) -> Tensor:
        if prepacked := self.prepacked_for(x):
            return prepacked(x, with_bias=with_bias)
        return linear(x, self.weight_for(x), self.bias if with_bias else None)

    def branch(self, x: Tensor, gain: float, rate: float) -> Branch:
        """Returns the output as a residual branch, with this gain and dropout rate."""
        return linear_branch(x, self.matmul, self.bias, gain, rate)

    def activated(self, x: Tensor, layout: Layout, activation: str, rate: float = 0.0) -> Tensor:
        """Applies the layer, then the activation, then dropout at this rate."""
        can_fuse = activation in FUSED_ACTIVATIONS and not rate and not self.frozen
        if can_fuse and (prepacked := self.prepacked_for(x)):
            return prepacked(x, activation=activation)
        return linear_activation(x, self.matmul, self.bias, layout, activation, rate)

    def packed_parts(self) -> list[Weighted]:
        return [self]


class TimeConv(Weighted):
    """A convolution along time. With fewer `filters` than outputs, the filters repeat over the channels."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        *,
        stride: int = 1,
        dilation: int = 1,
        lookahead: int | None = None,
        groups: int = 1,
        filters: int | None = None,
        bias: bool = False,
        init: Initializer = "torch",
        after_glu: bool = False,
    ) -> None:
        """With `after_glu`, a depthwise convolution takes twice its inputs, and applies a GLU to them."""
        super().__init__((filters or outputs, inputs // groups, kernel), bias, init)
        self.copies = outputs // (filters or outputs)
        self.stride, self.dilation, self.lookahead = stride, dilation, lookahead
        self.is_pointwise, self.after_glu = kernel == groups == self.copies == 1 and not after_glu, after_glu

    def packed_parts(self) -> list[Weighted]:
        return [self] if self.is_pointwise else []

    @property
    def axis(self) -> ConvAxis:
        return ConvAxis.padded(self.weight.shape[2], self.stride, self.dilation, self.lookahead)

    def after_activation(self, normed: Normed, layout: Layout, activation: str, rate: float) -> Tensor:
        """Convolves `activate([normed], ...)`, which a depthwise kernel need not store."""
        is_simple = self.weight.shape[1] == self.copies == 1 and self.bias is None and not rate
        if not (is_simple and isinstance(normed, Affine)):
            return self(activate([normed], layout, activation, rate), layout)
        weight = self.weight_for(normed.x)
        return activated_depthwise_convolution(normed.x, normed, activation, weight, layout, self.axis)

    def forward(self, x: Tensor, layout: Layout, is_centered_next: bool = False) -> Tensor:
        if prepacked := self.prepacked_for(x):
            return prepacked(layout.subsample(x, self.stride))
        weight = self.weight_for(x) if self.copies == 1 else self.weight.repeat(self.copies, 1, 1)
        bias = without_gradient(self.bias) if is_centered_next and self.bias is not None else self.bias
        if self.after_glu:
            return gated_depthwise_convolution(x, weight, bias, layout, self.axis)
        run = partial(convolve, stride=self.stride, dilation=self.dilation, lookahead=self.lookahead)
        if weight.shape[1] == 1 or not self.runs_prepacked(x):
            out = run(x, weight, layout)
        else:
            dtype = torch.bfloat16 if self.form == Bf16() else x.dtype
            out = self.unbatched(lambda x, layout: run(x.to(dtype), weight, layout), x, layout).to(x.dtype)
        return out if bias is None else out + bias.to(out.dtype)

    def flops(self, outputs: int) -> int:
        return self.copies * super().flops(outputs)


def without_gradient(bias: Tensor) -> Tensor:
    """Zeroes the gradient of a bias that a later softmax or norm cancels.

    That gradient would be rounding noise, which Adam and Novograd scale up into updates that differ with the
    number of devices.
    """
    return _ZeroGradient.apply(bias)


class _ZeroGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.zeros_like(grad)


def _bounded(modules: Iterable[Module]) -> list[Module]:
    """Stops building layers at a number that no real model has, long before they use up the memory."""
    if len(built := list(islice(modules, _MOST_LAYERS + 1))) > _MOST_LAYERS:
        size = sum(weight.nbytes for weight in built[-1].parameters()) + _LAYER_OVERHEAD
        raise UserError(
            f"the model has more than {_MOST_LAYERS:,} layers, and each needs over {size / 1e6:,.2f} MB of "
            "memory. Use fewer layers in its config, or restore the model's file if it is damaged."
        )
    return built


def module_list(modules: Iterable[Module]) -> Sequence[Module]:
    """Returns an `nn.ModuleList` whose items keep their type."""
    return cast(Sequence[Module], nn.ModuleList(_bounded(modules)))


class LayerStack(nn.ModuleList):
    """Marks a model's repeated layers, which LoRA adapts and `freeze.layers` counts."""


def layer_stack(layers: Iterable[Module]) -> Sequence[Module]:
    return cast(Sequence[Module], LayerStack(_bounded(layers)))


def generator_for(seed: int, name: str) -> torch.Generator:
    own_seed = np.random.SeedSequence([seed, zlib.crc32(name.encode())]).generate_state(1)[0]
    return torch.Generator().manual_seed(int(own_seed))


def initialize(model: nn.Module, seed: int) -> None:
    for name, module in model.named_modules():
        if isinstance(module, Weighted):
            module.init_weights(generator_for(seed, name))
