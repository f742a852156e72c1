"""Counts the GPU work of a training step by running it on PyTorch's meta device.

Each launch of a Triton kernel is counted with all the tensors that it is given. Where CUDA has a fused
operator that the meta device would take apart (attention, dropout, RMSNorm, CTC), the call is counted as CUDA
makes it. Bytes are each call's inputs and outputs, as if nothing were cached.
"""

import argparse
import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from synthetic_runs import FAMILIES, request
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from halfstep import messages
from halfstep.engine.distributed.world import World
from halfstep.engine.precision import Precision
from halfstep.engine.setup.launch import Request
from halfstep.engine.setup.run import Checked, Setup
from halfstep.engine.trainer import Trainer
from halfstep.kernels import backend, operators
from halfstep.kernels.layout import PackedLayout
from halfstep.nn.transformer import SelfAttention

_FREE = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_ONLY_WRITING = {"zeros_like", "ones_like", "full_like", "rand_like", "new_zeros", "new_ones", "new_full"}
_GATHERING = {"index_select", "index", "gather", "embedding"}
_SCATTERING = {"index_copy_", "index_add_", "index_fill_", "index_put_", "scatter_", "scatter_add_"}
_TENSORS_A_LAUNCH = 48
"""A `_foreach` or fused operator takes 30 to 110 tensors per launch, depending on its number of lists."""


@dataclass
class Costs:
    calls: Counter[str] = field(default_factory=Counter)
    bytes: Counter[str] = field(default_factory=Counter)
    host_bytes: int = 0
    """The host's own operators move these bytes during the step, while the device may be idle."""
    reads: int = 0
    copies: int = 0
    waits: int = 0
    """These copies to the device block until its queue is empty."""
    flops: int = 0
    given: Counter[str] = field(default_factory=Counter)
    real: Counter[str] = field(default_factory=Counter)
    """For `convolution` and `attention`, these count the frames with padding and without."""

    launches: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    """Each launch of a Triton kernel, with its arguments and options."""

    def add(self, name: str, inputs: list[Tensor], outputs: list[Tensor], calls: int = 1) -> None:
        self.calls[name] += calls
        self.bytes[name] += _moved(name, inputs, outputs)

    def wasted(self, kind: str) -> str:
        return f"{1 - self.real[kind] / self.given[kind]:.1%}" if self.given[kind] else ""


def _size(tensor: Tensor) -> int:
    """Returns the bytes that are read. Broadcast values are read once."""
    size = tensor.element_size()
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        size *= length if stride else min(length, 1)
    return size


def _moved(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if name in _GATHERING:
        inputs = inputs[1:] + outputs
    elif name == "index_fill_":
        return _size(inputs[0][0]) * len(inputs[1])
    elif name in _SCATTERING:
        inputs, outputs = inputs[1:], inputs[-1:] * (1 + ("add" in name))
    elif name in _ONLY_WRITING or name in ("copy_", "zero_", "fill_"):
        inputs = inputs[1:]
    elif name == "_foreach_copy_":
        outputs = []
    elif name.startswith(("_foreach", "_fused")) and name.endswith("_"):
        outputs = inputs[: len(inputs) // 2]
    return sum(map(_size, inputs + outputs))


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.costs = Costs()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, costs, kwargs = func._opname, self.costs, kwargs or {}
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if func.namespace == "halfstep":
            wrapper = operators.WRAPPERS[name]
            costs.flops += wrapper.flops(*args) - wrapper.recomputed(*args)
            with self:
                return wrapper.function(*args)
        is_many = name.startswith(("_foreach", "_fused"))
        out = None if is_many and name.endswith("_") else func(*args, **kwargs)
        outputs = [each for each in tree_leaves(out) if isinstance(each, Tensor)]
        if func.is_view or name in _FREE:
            return out
        if not any(each.is_meta for each in inputs + outputs):
            costs.host_bytes += _moved(name, inputs, outputs)
            return out
        if name == "_to_copy" and inputs[0].is_cpu:
            costs.copies += 1
            costs.waits += not kwargs.get("non_blocking")
            return out
        calls = 1
        if is_many:  # lists whose shapes differ are taken one tensor at a time
            shapes = {tuple(each.shape for each in own) for own in args if _is_tensor_list(own)}
            is_fused = len(shapes) == 1 or name.startswith("_fused")
            calls = -(-len(args[0]) // (_TENSORS_A_LAUNCH if is_fused else 1))
        costs.add(name, inputs, outputs, calls)
        if name in ("mm", "addmm", "bmm"):
            costs.flops += 2 * out.numel() * args[-1].shape[-2]
        elif name == "convolution":
            costs.flops += 2 * out.numel() * args[1].shape[1:].numel()
        elif name == "convolution_backward":
            costs.flops += 2 * args[0].numel() * args[2].shape[1:].numel() * sum(args[-1][:2])
        return out


def _is_tensor_list(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Tensor)


class _Fused(torch.autograd.Function):
    """Counts one call in each pass, and computes no values."""

    @staticmethod
    def forward(ctx: Any, costs: Costs, name: str, like: Tensor, *inputs: Tensor) -> Tensor:
        ctx.costs, ctx.name, ctx.inputs = costs, name, inputs
        costs.add(name, [*inputs], [out := torch.empty_like(like)])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = [torch.empty_like(each) if each.requires_grad else None for each in ctx.inputs]
        ctx.costs.add(f"{ctx.name}_backward", [grad, *ctx.inputs], [g for g in grads if g is not None])
        return None, None, None, *grads


@contextmanager
def as_on_cuda(costs: Costs) -> Iterator[None]:
    unfused_attention = F.scaled_dot_product_attention

    def attention(q: Tensor, k: Tensor, v: Tensor, mask: Any = None, rate: float = 0, **more: Any) -> Tensor:
        is_flash = mask is None and q.element_size() == 2
        is_efficient = q.shape == k.shape and q.shape[3] * q.element_size() % 16 == 0
        costs.given["attention"] += len(q) * q.shape[2] * (not more.get("is_causal"))
        if not (is_flash or is_efficient):
            return unfused_attention(q, k, v, mask, rate, **more)
        costs.flops += 3 * 4 * q.numel() * k.shape[2]
        like = q.new_empty(q.transpose(1, 2).shape).transpose(1, 2)
        return _Fused.apply(costs, "attention", like, q, k, v, *([] if mask is None else [mask]))

    def ctc_loss(log_probs: Tensor, *_: object, **__: object) -> Tensor:
        costs.copies, costs.waits = costs.copies + 6, costs.waits + 6  # three arrays of lengths, each way
        return _Fused.apply(costs, "ctc_loss", log_probs.new_empty(log_probs.shape[1]), log_probs)

    def read(tensor: Tensor) -> Any:
        costs.reads += tensor.is_meta
        return torch._C.TensorBase.tolist(torch.ones(tensor.shape) if tensor.is_meta else tensor)

    def spaced(method: Callable[..., Any]) -> Callable[..., Any]:
        def measured(
            layout: PackedLayout, convolve: Callable[[Tensor], Tensor], x: Tensor, *more: Any
        ) -> Any:
            def noted(given: Tensor) -> Tensor:
                costs.given["convolution"] += given.numel()
                costs.real["convolution"] += x.numel()
                return convolve(given)

            return method(layout, noted, x, *more)

        return measured

    def note_frames(module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        costs.real["attention"] += len(inputs[0]) if isinstance(module, SelfAttention) else 0

    stand_ins = [
        (F, "scaled_dot_product_attention", attention),
        (F, "dropout", lambda x, rate: torch.native_dropout(x, rate, True)[0]),
        (F, "rms_norm", lambda x, _, weight, eps: _Fused.apply(costs, "rms_norm", x, x, weight)),
        (F, "ctc_loss", ctc_loss),
        (Tensor, "tolist", read),  # any other read of a meta tensor raises
        (PackedLayout, "along_time", spaced(PackedLayout.along_time)),
        (PackedLayout, "without_padding", spaced(PackedLayout.without_padding)),
    ]
    with ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(patch.object(*stand_in))
        for home in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
            for kind in ("foreach", "fused"):
                stack.enter_context(patch(f"{home}._get_{kind}_kernels_supported_devices", lambda: ["meta"]))
        stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(note_frames))
        yield


@contextmanager
def counting_launches(costs: Costs) -> Iterator[None]:
    from halfstep.kernels.triton.launch import Kernel

    def launch(kernel: Kernel, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        name = f"{kernel.jit.fn.__module__.rpartition('.')[2]}.{kernel.jit.fn.__name__}"
        # Holding a gradient would make autograd copy it.
        costs.launches.append((kernel, tree_map_only(Tensor, Tensor.detach, arguments), options))
        costs.add(name, [each for each in tree_leaves(arguments) if isinstance(each, Tensor)], [])
        if name == "momentum._update":  # it is given addresses. It reads three tensors and writes two
            costs.bytes[name] += 5 * 4 * 2**14 * grid[0]

    with backend.forced(backend.TRITON), patch.object(Kernel, "__call__", launch):
        yield


def step_costs(
    name: str, folder: Path, precision: str, is_tiny: bool, with_kernels: bool = False
) -> tuple[Costs, int]:
    """Returns the costs of a step after the optimizer has made its state, and the model's FLOPs for it."""
    setup = Setup(Request.of(*request(name, folder, is_tiny=is_tiny)), World(), Checked(), resumes=False)
    task, _ = setup.open_data()
    batches = [task.train.load(draw) for draw in task.train.plan.step(0)]
    trainer = Trainer(task, setup.config, World(device=torch.device("meta")), Precision(precision, ""))
    with as_on_cuda(Costs()), Counting():
        trainer._unscale_and_clip(1)
        trainer.optimizer.step()
    counting = Counting()
    with (
        counting,
        as_on_cuda(counting.costs),
        counting_launches(counting.costs) if with_kernels else nullcontext(),
    ):
        trainer.step(batches, 0.001)
    return counting.costs, sum(map(task.flops, batches))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=", ".join(FAMILIES))
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="bf16")
    parser.add_argument("--operators", type=int, default=0, help="list so many that move the most bytes")
    parser.add_argument("--reference", action="store_true", help="count PyTorch's operations alone")
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    messages.logger.setLevel(logging.ERROR)
    print(
        "| Step | Launches | GB moved | Host MB | Reads | Copies (blocking) | Gaps | Padding | Wasted FLOPs |"
    )
    print("|---|" + "--:|" * 8)
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.families:
            costs, needed = step_costs(
                name, Path(folder), arguments.precision, arguments.tiny, not arguments.reference
            )
            print(
                f"| {FAMILIES[name].title} | {costs.calls.total():,} | {costs.bytes.total() / 1e9:.1f} "
                f"| {costs.host_bytes / 1e6:.0f} | {costs.reads} | {costs.copies} ({costs.waits}) "
                f"| {costs.wasted('convolution')} | {costs.wasted('attention')} "
                f"| {1 - needed / costs.flops:.1%} |"
            )
            for operator, moved in costs.bytes.most_common(arguments.operators):
                print(f"| `{operator}` | {costs.calls[operator]:,} | {moved / 1e9:.2f} |")


if __name__ == "__main__":
    main()
