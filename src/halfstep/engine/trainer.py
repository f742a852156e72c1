"""One optimizer step, and one pass over a validation set."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from halfstep.config.training import TrainingConfig
from halfstep.data.prefetch import prefetched
from halfstep.engine.optimizers import build_optimizer
from halfstep.engine.precision import LossScale, Precision
from halfstep.nn.norms import BatchNorm, take_statistics, update_running_statistics
from halfstep.tasks.task import Batch, Feed, Metrics, Task


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    was_applied: bool


class Trainer(Generic[Batch]):
    def __init__(
        self, task: Task[Batch], config: TrainingConfig, device: torch.device, precision: Precision
    ) -> None:
        self.task, self.config, self.precision = task, config.trainer, precision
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
        loss = sum(self._forward_backward(micro, divide_by=count) for micro in micro_batches if micro.count)
        grad_norm = self._unscale_and_clip()
        statistics = take_statistics(self.norms)
        checks = [
            torch.as_tensor(loss).to(grad_norm),
            grad_norm,
            torch.nn.utils.get_total_norm(statistics, math.inf).to(grad_norm),
        ]
        values = torch.stack(checks).tolist()  # the step's one read from the device
        is_finite = count > 0 and all(map(math.isfinite, values))
        if is_finite:
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
            update_running_statistics(self.norms, statistics)
        self.optimizer.zero_grad()
        self.loss_scale.update(is_finite)
        return StepResult(values[0], values[1], is_finite)

    def _forward_backward(self, micro: Batch, divide_by: float) -> Tensor:
        torch.manual_seed(micro.seed)
        loss = self.task.loss(micro, self.precision.dtype) / divide_by
        (loss * self.loss_scale.value).backward()
        return loss.detach()

    def _unscale_and_clip(self) -> Tensor:
        """Returns the gradient's norm before clipping."""
        grads = []
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            grads.append(weight.grad)
        if self.loss_scale.value != 1:
            torch._foreach_div_(grads, self.loss_scale.value)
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
            for name, value in (self.task.score(batch) if batch.count else {}).items():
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
