"""One optimizer step, and one pass over a validation set."""

import heapq
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic

import torch
from torch import Tensor, nn

from halfstep.config.training import TrainingConfig
from halfstep.data.prefetch import prefetched
from halfstep.engine.optimizers import build_optimizer
from halfstep.engine.overflow import first_overflow
from halfstep.engine.parallel.data_parallel import DataParallel, Objective
from halfstep.engine.parallel.same_data import common_batch
from halfstep.engine.parallel.world import World
from halfstep.engine.precision import LossScale, Precision, fast_fp32, wait_for
from halfstep.nn.norms import BatchNorm, take_statistics, update_running_statistics
from halfstep.phases import phase
from halfstep.tasks.task import Batch, Example, Feed, Metrics, Score, Task

WORST_EXAMPLES = 10


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    is_forward_finite: bool
    terms: list[float]

    @classmethod
    def read(cls, losses: Tensor, grad_norm: Tensor, statistics: Tensor) -> "StepResult":
        """The step's one read from the device."""
        values = [grad_norm[None], statistics.sum()[None].to(grad_norm), losses.to(grad_norm)]
        norm, statistics_sum, loss, *terms = torch.cat(values).tolist()
        return cls(loss, norm, math.isfinite(loss + statistics_sum), terms)

    @property
    def is_finite(self) -> bool:
        return self.is_forward_finite and math.isfinite(self.grad_norm)


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    worst: list[Example]
    faults: list[str]


class Trainer(Generic[Batch]):
    """Each process has one. They are handed their own micro-batches, and all return the same results."""

    def __init__(self, task: Task[Batch], config: TrainingConfig, world: World, precision: Precision) -> None:
        self.task, self.config, self.world, self.precision = task, config.trainer, world, precision
        self.model: nn.Module = task.model.to(world.device, precision.weight_dtype)
        self.weights = {
            name: weight for name, weight in self.model.named_parameters() if weight.requires_grad
        }
        self.norms = [module for module in self.model.modules() if isinstance(module, BatchNorm)]
        self.optimizer = build_optimizer(config.optimizer, self.weights.values())
        self.loss_scale = LossScale.for_precision(precision, config.trainer)
        filler = common_batch(task.train, world) if world.size > 1 else None
        pooled = self.norms if filler and self.config.sync_batchnorm else []
        self.layout = DataParallel(self.model, world, 1 + len(task.term_names), pooled, filler)

    def step(self, micro_batches: Sequence[Batch], lr: float) -> StepResult:
        """A step that is not finite leaves no trace in the weights, the optimizer or the statistics."""
        usable = [micro for micro in micro_batches if micro.count]
        counts, turns = self.world.gather_numbers(sum(micro.count for micro in usable), len(usable))
        loss_of = partial(self._loss, divide_by=(count := sum(counts)), dtype=self.precision.dtype)
        # An fp16 gradient that overflows is computed again at a lower scale, so that no step is lost to it.
        for scale in self.loss_scale.candidates():
            with phase("optimizer"):
                self.optimizer.zero_grad()
            with fast_fp32(self.world.device):
                loss = self.layout.forward_backward(usable, int(max(turns)), loss_of, scale)
            with phase("optimizer"):
                loss, statistics = self.world.sum_each(loss, take_statistics(self.norms))
                result = StepResult.read(
                    loss if count else loss + math.nan, self._unscale_and_clip(scale), statistics
                )
            if result.is_finite or not result.is_forward_finite:
                break
        if result.is_finite:
            with phase("optimizer"):
                for group in self.optimizer.param_groups:
                    group["lr"] = lr
                self.optimizer.step()
                update_running_statistics(self.norms, statistics)
                self.loss_scale.after_good_step(scale)
        return result

    def _loss(self, micro: Batch, divide_by: float, dtype: torch.dtype) -> Tensor:
        """The loss, followed by its terms."""
        torch.manual_seed(micro.seed)
        loss = self.task.loss(micro, dtype)
        return torch.stack([loss.total, *(term.detach().to(loss.total) for term in loss.terms)]) / divide_by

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

    def rehearse(self, micro: Batch, precision: Precision | None = None) -> float:
        """The seconds of a forward and a backward pass that leave no trace, and need no other process."""
        objective, precision = Objective(self.model), precision or self.precision
        stand_ins = {
            name: tensor.detach().to(precision.weight_dtype).requires_grad_(tensor.requires_grad)
            for name, tensor in (*objective.named_parameters(), *objective.named_buffers())
            if tensor.is_floating_point()
        }
        compute = partial(self._loss, micro, micro.count, precision.dtype)
        wait_for(self.world.device)
        started = time.perf_counter()
        try:
            with fast_fp32(self.world.device):
                torch.func.functional_call(objective, stand_ins, compute)[0].backward()
        finally:
            for norm in self.norms:
                norm.seen.clear()
        wait_for(self.world.device)
        return time.perf_counter() - started

    def locate_overflow(self, micro_batches: Sequence[Batch]) -> tuple[str, list[str]] | None:
        """Repeats a failed step to find where it first overflows, and in which examples, if it had any."""
        count = sum(self.world.gather(sum(micro.count for micro in micro_batches)))
        found = [
            (
                first_overflow(self.model, partial(self._loss, micro, count, self.precision.dtype)),
                micro.sources,
            )
            for micro in micro_batches
            if micro.count
        ]
        found = [each for share in self.world.gather(found) for each in share]
        place, sources = max(found, key=lambda each: each[0] is not None, default=(None, []))
        return (place or "the norm of the gradient", sources) if found else None

    def has_finite_state(self) -> bool:
        tensors = [*self.model.state_dict().values(), *self.optimizer_tensors().values()]
        return bool(torch.stack([tensor.sum().isfinite().cpu() for tensor in tensors]).all())

    @torch.no_grad()
    def evaluate(self, feed: Feed[Batch], workers: int, most_batches: int | None = None) -> Evaluation:
        """Each micro-batch is scored once, by one process, and the sums are added in the plan's order."""
        worst_of = partial(heapq.nlargest, WORST_EXAMPLES, key=lambda example: example.badness)
        own: list[Evaluation] = []
        self.model.eval()
        draws = self.world.share(feed.plan.epoch()[:most_batches])
        for batch in prefetched(feed.load, draws, workers, ahead=workers + 1):
            score = self.task.score(batch) if batch.count else Score({})
            own.append(Evaluation(score.sums, worst_of(score.examples), batch.faults))
        self.model.train()
        parts = self.world.gather_shares(own)
        sums: defaultdict[str, float] = defaultdict(float)
        for name, value in (item for part in parts for item in part.metrics.items()):
            sums[name] += value
        return Evaluation(
            self.task.summarize(sums),
            worst_of(example for part in parts for example in part.worst),
            [fault for part in parts for fault in part.faults],
        )

    def optimizer_tensors(self) -> dict[str, Tensor]:
        """The optimizer's state under the weights' names, so that it outlives any reordering of them."""
        return {
            f"{name}:{part}": tensor
            for name, weight in self.weights.items()
            for part, tensor in self.optimizer.state.get(weight, {}).items()
            if tensor is not None
        }

    def restore(self, tensors: dict[str, Tensor], loss_scale: tuple[float, int] | None) -> None:
        """From what `optimizer_tensors` gave."""
        if self.loss_scale.is_dynamic and loss_scale:
            self.loss_scale.value, self.loss_scale.good_steps = loss_scale
        grouped = (weight for group in self.optimizer.param_groups for weight in group["params"])
        numbers = {weight: number for number, weight in enumerate(grouped)}
        state: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            name, part = key.rsplit(":", 1)
            state[numbers[self.weights[name]]][part] = tensor
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": dict(state)})
