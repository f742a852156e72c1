"""One optimizer step, and one pass over a validation set."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic

import torch
from torch import Tensor

from halfstep.config.training import TrainingConfig
from halfstep.data.prefetch import prefetched
from halfstep.engine.optimizers import build_optimizer
from halfstep.engine.overflow import first_overflow
from halfstep.engine.precision import LossScale, Precision, fast_fp32
from halfstep.nn.norms import BatchNorm, take_statistics, update_running_statistics
from halfstep.tasks.task import Batch, Feed, Metrics, Task


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    is_forward_finite: bool

    @classmethod
    def read(cls, loss: Tensor | float, grad_norm: Tensor, statistics: Tensor) -> "StepResult":
        """The step's one read from the device."""
        values = [torch.as_tensor(loss).to(grad_norm), grad_norm, statistics.sum().to(grad_norm)]
        loss_value, norm_value, statistics_sum = torch.stack(values).tolist()
        return cls(loss_value, norm_value, math.isfinite(loss_value + statistics_sum))

    @property
    def is_finite(self) -> bool:
        return self.is_forward_finite and math.isfinite(self.grad_norm)


class Trainer(Generic[Batch]):
    def __init__(
        self, task: Task[Batch], config: TrainingConfig, device: torch.device, precision: Precision
    ) -> None:
        self.task, self.config, self.device, self.precision = task, config.trainer, device, precision
        self.model = task.model.to(device, precision.weight_dtype)
        self.weights = {
            name: weight for name, weight in self.model.named_parameters() if weight.requires_grad
        }
        self.norms = [module for module in self.model.modules() if isinstance(module, BatchNorm)]
        self.optimizer = build_optimizer(config.optimizer, self.weights.values())
        self.loss_scale = LossScale.for_precision(precision)

    def step(self, micro_batches: Sequence[Batch], lr: float) -> StepResult:
        """A step that is not finite leaves no trace in the weights, the optimizer or the statistics."""
        count = sum(micro.count for micro in micro_batches)
        # An fp16 gradient that overflows is computed again at a lower scale, so that no step is lost to it.
        for scale in self.loss_scale.candidates():
            self.optimizer.zero_grad()
            loss = sum(self._forward_backward(micro, count, scale) for micro in micro_batches if micro.count)
            grad_norm = self._unscale_and_clip(scale)
            statistics = take_statistics(self.norms)
            result = StepResult.read(loss if count else math.nan, grad_norm, statistics)
            if result.is_finite or not result.is_forward_finite:
                break
        if result.is_finite:
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
            update_running_statistics(self.norms, statistics)
            self.loss_scale.after_good_step(scale)
        return result

    def _loss(self, micro: Batch, divide_by: float) -> Tensor:
        torch.manual_seed(micro.seed)
        return self.task.loss(micro, self.precision.dtype) / divide_by

    def _forward_backward(self, micro: Batch, divide_by: float, scale: float) -> Tensor:
        with fast_fp32(self.device):
            loss = self._loss(micro, divide_by)
            (loss * scale).backward()
        return loss.detach()

    def locate_overflow(self, micro_batches: Sequence[Batch]) -> tuple[str, Batch]:
        """Repeats a failed step to find where it first overflows, and in which micro-batch."""
        count = sum(micro.count for micro in micro_batches)
        for micro in micro_batches:
            if micro.count and (place := first_overflow(self.model, partial(self._loss, micro, count))):
                return place, micro
        return "the norm of the gradient", micro_batches[-1]

    def has_finite_state(self) -> bool:
        tensors = [*self.model.state_dict().values(), *self.optimizer_tensors().values()]
        return bool(torch.stack([tensor.sum().isfinite().cpu() for tensor in tensors]).all())

    def _unscale_and_clip(self, scale: float) -> Tensor:
        """Returns the gradient's norm before clipping."""
        grads = []
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            grads.append(weight.grad)
        if scale != 1:
            torch._foreach_div_(grads, scale)
        norm = torch.nn.utils.get_total_norm(grads)
        if self.config.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(self.weights.values(), self.config.clip_norm, norm)
        if self.config.clip_value:
            torch.nn.utils.clip_grad_value_(self.weights.values(), self.config.clip_value)
        return norm

    @torch.no_grad()
    def evaluate(self, feed: Feed[Batch], workers: int) -> Metrics:
        sums: defaultdict[str, float] = defaultdict(float)
        self.model.eval()
        for batch in prefetched(feed.load, feed.plan.epoch(), workers, ahead=workers + 1):
            for name, value in (self.task.score(batch).sums if batch.count else {}).items():
                sums[name] += value
        self.model.train()
        return self.task.summarize(sums)

    def optimizer_tensors(self) -> dict[str, Tensor]:
        """The optimizer's state under the weights' names, so that it outlives any reordering of them."""
        return {
            f"{name}:{part}": tensor
            for name, weight in self.weights.items()
            for part, tensor in self.optimizer.state.get(weight, {}).items()
            if tensor is not None
        }

    def load_optimizer_tensors(self, tensors: dict[str, Tensor]) -> None:
        numbers = {name: number for number, name in enumerate(self.weights)}
        state: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            name, part = key.rsplit(":", 1)
            state[numbers[name]][part] = tensor
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": dict(state)})
