"""Runs an encoder's repeated layers through `torch.compile`, and on a GPU as CUDA graphs.

A layer gets its frames padded to one of a few sizes and a layout that is all on the device. So one compiled
program serves all batches and all like layers, and few graphs are recorded.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from halfstep.kernels.attention import RelativePositions
from halfstep.kernels.devices import can_compile_layers
from halfstep.kernels.layout import DeviceLayout, PackedLayout, round_size
from halfstep.messages import note
from halfstep.nn.freezing import layers_of
from halfstep.nn.norms import BatchNorm

_MOST_PROGRAMS = 64
"""Each of a Jasper's kinds of block needs its own, and PyTorch would stop compiling after eight."""


def compile_layers(model: nn.Module) -> None:
    """Layers whose `needs_lengths` is true, such as those with a stride, stay as they are."""
    # Each subset of the layers would record its own graphs.
    has_graphs = not any(getattr(getattr(each, "config", each), "layer_drop", 0) for each in model.modules())
    for layer in layers_of(model):
        if not getattr(layer, "needs_lengths", False):
            norms = [module for module in layer.modules() if isinstance(module, BatchNorm)]
            vars(layer).update(forward=functools.partial(_run, layer, norms, has_graphs), is_compiled=True)


def begin_micro_batch(model: nn.Module) -> None:
    """Lets the CUDA graphs reuse their memory, in which an earlier micro-batch may have left gradients."""
    weights = [weight for weight in model.parameters() if weight.grad is not None and weight.is_cuda]
    if grads := [weight.grad for weight in weights if weight.grad is not None]:
        for weight, copy in zip(weights, torch._foreach_mul(grads, 1.0), strict=True):
            weight.grad = copy
    torch.compiler.cudagraph_mark_step_begin()


@functools.cache
def _compiled(forward: Callable[..., Tensor], has_graphs: bool) -> Callable[..., Tensor]:
    return torch.compile(forward, dynamic=False, mode="reduce-overhead" if has_graphs else None)


@functools.cache
def _note_uncompiled() -> None:
    note("--compile has no effect, as a speech model needs the Triton kernels for it. See docs/gpu.md.")


def _varying(x: Tensor) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return x


def _on_device(layout: PackedLayout) -> DeviceLayout:
    padded = DeviceLayout(layout)
    for tensor in vars(padded).values():
        _varying(tensor)
    return padded


def _widened(relative: RelativePositions) -> RelativePositions:
    longest = (len(relative.positions) + 1) // 2
    spare = round_size(max(longest, 256), 1) - longest
    return RelativePositions(_varying(F.pad(relative.positions, (0, 0, spare, spare))), relative.biases)


def _run(
    layer: nn.Module,
    norms: list[BatchNorm],
    has_graphs: bool,
    x: Any,
    layout: Any,
    *others: Any,
    **options: Any,
) -> Tensor:
    """`x` is the frames, or a list of such tensors."""
    forward, like = type(layer).forward, x if isinstance(x, Tensor) else x[0]
    if not layer.training or like.is_meta or any(norm.pool for norm in norms):
        return forward(layer, x, layout, *others, **options)
    if not can_compile_layers(
        like.device, like.dtype, *(each for each in others if isinstance(each, torch.dtype))
    ):
        _note_uncompiled()
        return forward(layer, x, layout, *others, **options)
    padded = layout.derive("on the device", lambda: _on_device(layout))
    x = tree_map_only(
        Tensor, lambda each: _varying(F.pad(each, (0, 0, 0, len(padded.bounds) - len(each)))), x
    )
    others = tuple(_widened(each) if isinstance(each, RelativePositions) else each for each in others)
    earlier = [norm.seen for norm in norms]
    for norm in norms:  # or each length of the list would need its own program
        norm.seen = []
    with torch._dynamo.config.patch(recompile_limit=_MOST_PROGRAMS):
        out = _compiled(forward, has_graphs and like.is_cuda)(layer, x, padded, *others, **options)
    for norm, seen in zip(norms, earlier, strict=True):
        # The statistics must outlive the graph's memory.
        norm.seen = seen + [(layout.frames, *torch.stack(each[1:3]).unbind(), True) for each in norm.seen]  # type: ignore[misc]
    return out[: layout.frames]
