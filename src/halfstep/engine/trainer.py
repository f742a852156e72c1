"""One optimizer step, and one pass over a validation set."""

import heapq
import math
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, Protocol

import torch
from torch import Tensor, nn

from halfstep.config.training import RecomputeConfig, TrainingConfig
from halfstep.data.loader import Batch, DataLoader, prefetched
from halfstep.engine.checkpoints import OPTIMIZER
from halfstep.engine.distributed.data_parallel import DataParallel, Objective
from halfstep.engine.distributed.stages import PipelineStage
from halfstep.engine.distributed.world import World
from halfstep.engine.ema import UNAVERAGED, MovingAverage
from halfstep.engine.lora import FrozenBase
from halfstep.engine.optim import build_optimizer
from halfstep.engine.precision import LossScale, Precision, first_overflow
from halfstep.engine.task import Metrics, Score, Task
from halfstep.errors import UserError
from halfstep.formats.folder import distinct_state
from halfstep.formats.tensors import write_tensors
from halfstep.kernels.devices import fast_fp32, seed_generators, wait_for
from halfstep.kernels.momentum import norms_of
from halfstep.messages import listed
from halfstep.nn.compiling import begin_micro_batch, compile_layers
from halfstep.nn.freezing import freeze_statistics, matches
from halfstep.nn.frozen import A, B, frozen_matmuls
from halfstep.nn.norms import BatchNorm, take_statistics, update_running_statistics
from halfstep.nn.parallel import parallel_plan_of
from halfstep.nn.recompute import recompute_layers
from halfstep.nn.weights import LayerStack
from halfstep.observe.record import Example
from halfstep.phases import phase

WORST_EXAMPLES = 10


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    is_forward_finite: bool
    terms: list[float]

    @classmethod
    def read(cls, losses: Tensor, grad_norm: Tensor, statistics: Tensor) -> "StepResult":
        """Copies the results to the host, which is the step's only synchronization with the device."""
        # An empty tensor of statistics may be on the host.
        total = statistics.sum() if statistics.numel() else torch.zeros_like(grad_norm)
        values = [grad_norm[None], total[None].to(grad_norm), losses.to(grad_norm)]
        norm, statistics_sum, loss, *terms = torch.cat(values).tolist()
        return cls(loss, norm, math.isfinite(loss + statistics_sum), terms)

    @property
    def is_finite(self) -> bool:
        return self.is_forward_finite and math.isfinite(self.grad_norm)


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    worst: list[Example]
    errors: list[str]


class StepRunner(Protocol[Batch]):
    def forward_backward(
        self, micro_batches: Sequence[Batch], rounds: int, loss_of: Callable[[Batch], Tensor], scale: float
    ) -> Tensor: ...


def apply_recompute(model: nn.Module, recompute: RecomputeConfig | None) -> None:
    if recompute and (parallel_plan := parallel_plan_of(model)):
        layers = getattr(model, parallel_plan.layers)
        setattr(model, parallel_plan.layers, PipelineStage(layers, range(len(layers)), recompute))
    elif recompute:
        recompute_layers(model, recompute)


class Trainer(Generic[Batch]):
    """Trains one process's replica on its own micro-batches. All processes get the same results."""

    flops_share = 1.0
    """This process's fraction of the FLOPs of its micro-batches."""

    def __init__(
        self,
        task: Task[Batch],
        config: TrainingConfig,
        world: World,
        precision: Precision,
        base: FrozenBase | None = None,
    ) -> None:
        self.task, self.config, self.world, self.precision = task, config.trainer, world, precision
        self.model: nn.Module = task.model
        self.base, task.val_dtype = base, precision.dtype if config.trainer.val_in_precision else None
        if base:
            base.pack(self.model, world, precision.weight_dtype)
        self.norms = [module for module in self.model.modules() if isinstance(module, BatchNorm)]
        filler = common_batch(task.train, world) if world.size > 1 else None
        self.weights, self.runner = self._set_up_model(filler)
        self._replays_graphs = config.compile and not parallel_plan_of(self.model)  # GPT compiles itself
        if self._replays_graphs:
            if config.trainer.recompute:
                key = config.spelling("trainer.recompute")
                raise UserError(f"--compile does not work with {key} for this model. Leave one of them out.")
            compile_layers(self.model)
        stacks = tuple(
            f"{name}."
            for name, each in self.model.named_modules()
            if isinstance(each, LayerStack | PipelineStage)
        )
        in_layers = (
            weight
            for name, weight in self.weights.items()
            if name.startswith(stacks) and not name.endswith("bias")
        )
        self.optimizer = build_optimizer(config.optimizer, self.weights.values(), in_layers)
        self.loss_scale = LossScale.for_precision(precision, config.trainer)
        self.ema = MovingAverage(self.weights, config.trainer.ema) if config.trainer.ema else None
        self._done, self._frozen_names = 0, list[str]()
        for step in (module.first_step for module in task.frozen_modules):
            if all(matches(name, self._frozen_in(step)) for name in self.weights):
                raise UserError(
                    f"the `freeze` settings leave no weight to train in step {step:,}. Freeze less."
                )

    def _frozen_in(self, step: int) -> list[str]:
        return [module.name for module in self.task.frozen_modules if module.covers(step)]

    def begin_step(self, done: int) -> None:
        """Freezes and unfreezes weights for the step that follows this many."""
        self._done, names = done, self._frozen_in(done + 1)
        if names != self._frozen_names:
            for name, weight in self.weights.items():
                weight.requires_grad_(not matches(name, names))
            freeze_statistics(self.model)
            self._frozen_names = names

    def averaged(self) -> AbstractContextManager[None]:
        """Gives the model its moving average, if it has one, for the duration of the context."""
        return self.ema.swapped() if self.ema else nullcontext()

    def finish(self) -> None:
        """Gives the model its moving average for good."""
        if self.ema:
            self.ema.swap()
            self.ema = None

    @property
    def matmul_dtype(self) -> torch.dtype:
        """The type of the large matmuls, whose peak the MFU refers to."""
        packed = (matmul.prepacked_dtype for matmul in frozen_matmuls(self.model))
        return next(packed, None) or self.precision.dtype

    def _set_up_model(self, filler: Batch | None) -> tuple[dict[str, Tensor], StepRunner[Batch]]:
        """Moves the model to its device, and returns the trainable weights and the runner of its passes."""
        model = self.model.to(self.world.device, self.precision.weight_dtype)
        apply_recompute(model, self.config.recompute)
        synced_norms = self.norms if filler and self.config.sync_batchnorm else []
        trained: dict[str, Tensor] = {
            name: each for name, each in model.named_parameters() if each.requires_grad
        }
        return trained, DataParallel(model, self.world, 1 + len(self.task.term_names), synced_norms, filler)

    def step(self, micro_batches: Sequence[Batch], lr: float) -> StepResult:
        """Runs one optimizer step. A non-finite step changes no weight, optimizer state or statistic."""
        usable = [micro for micro in micro_batches if micro.count]
        counts, rounds = self.world.gather_numbers(sum(micro.count for micro in usable), len(usable))
        count = sum(self.world.of_replicas(counts))
        loss_of = partial(self._loss, divide_by=count, dtype=self.precision.dtype)
        # After an fp16 overflow, the gradients are recomputed at a lower scale, so the step is not lost.
        for scale in self.loss_scale.candidates():
            with phase("optimizer"):
                self.optimizer.zero_grad()
            with fast_fp32(self.world.device):
                loss = self.runner.forward_backward(usable, int(max(rounds)), loss_of, scale)
            with phase("optimizer"):
                loss, statistics = self.world.sum_each(loss, take_statistics(self.norms))
                grad_norm = self._unscale_and_clip(scale)
                result = StepResult.read(loss if count else loss + math.nan, grad_norm, statistics)
            if result.is_finite or not result.is_forward_finite:
                break
        if result.is_finite:
            with phase("optimizer"):
                for group in self.optimizer.param_groups:
                    group["lr"] = lr
                self.optimizer.step()
                if self.ema:
                    self.ema.update(self._done)
                update_running_statistics(self.norms, statistics)
                self.loss_scale.after_good_step(scale)
        return result

    def _loss(self, micro: Batch, divide_by: float, dtype: torch.dtype) -> Tensor:
        """Returns a vector of the loss and its logged terms."""
        seed_generators(micro.seed, self.world.device)
        if self._replays_graphs:
            begin_micro_batch(self.model)
        loss = self.task.loss(micro, dtype)
        losses = torch.stack([loss.total, *(term.detach().to(loss.total) for term in loss.terms)])
        return losses.requires_grad_() / divide_by  # layer drop may have skipped every layer that is trained

    def _unscale_and_clip(self, scale: float) -> Tensor:
        """Returns the gradient's norm before clipping."""
        grads = []
        for weight in self.weights.values():
            if not weight.requires_grad:  # so that neither momentum nor weight decay changes it
                weight.grad = None
                continue
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            grads.append(weight.grad)
        if scale != 1:
            torch._foreach_div_(grads, scale)
        norm = self._norm_of(grads)
        # Only a CPU can ask for free whether there is anything to clip.
        if self.config.clip_norm and not (norm.is_cpu and norm <= self.config.clip_norm):
            torch.nn.utils.clip_grads_with_norm_(self.weights.values(), self.config.clip_norm, norm)
        if self.config.clip_value:
            torch.nn.utils.clip_grad_value_(self.weights.values(), self.config.clip_value)
        return norm

    def _norm_of(self, grads: list[Tensor]) -> Tensor:
        return torch.linalg.vector_norm(norms_of(*grads)) if grads else torch.zeros(())

    def dry_run(
        self, micro: Batch, precision: Precision | None = None, *, accumulates: bool = False
    ) -> float:
        """Times a forward and backward pass that changes no state and involves no other process.

        With `accumulates`, the gradients take memory from the start, as they do after a first micro-batch.
        """
        objective, precision = Objective(self.model), precision or self.precision
        copies = {
            name: tensor.detach().to(precision.weight_dtype).requires_grad_(tensor.requires_grad)
            for name, tensor in (*objective.named_parameters(), *objective.named_buffers())
            if tensor.is_floating_point()
        }
        for copy in copies.values():
            copy.grad = torch.zeros_like(copy) if accumulates and copy.requires_grad else None
        compute = partial(self._loss, micro, micro.count, precision.dtype)
        wait_for(self.world.device)
        started = time.perf_counter()
        try:
            with fast_fp32(self.world.device):
                torch.func.functional_call(objective, copies, compute)[0].backward()
        finally:
            for norm in self.norms:
                norm.seen.clear()
        wait_for(self.world.device)
        return time.perf_counter() - started

    def locate_overflow(self, micro_batches: Sequence[Batch]) -> tuple[str, list[str]] | None:
        """Repeats a failed step, and returns its first overflow and its examples, if it had any."""
        count = sum(self.world.of_replicas(self.world.gather(sum(micro.count for micro in micro_batches))))
        found = [each for share in self.world.gather(self._overflows(micro_batches, count)) for each in share]
        location, sources = min(found, key=lambda each: _causal_order(each[0]), default=(None, []))
        return (location or "the norm of the gradient", sources) if found else None

    def _overflows(self, micro_batches: Sequence[Batch], count: float) -> list[tuple[str | None, list[str]]]:
        def passes(micro: Batch) -> Tensor:
            (loss := self._loss(micro, count, self.precision.dtype))[0].backward()
            return loss

        locate = partial(first_overflow, self.model, weights=dict(self.model.named_parameters()))
        return [(locate(partial(passes, micro)), micro.sources) for micro in micro_batches if micro.count]

    def has_finite_state(self) -> bool:
        return self._is_finite_with(self.model.state_dict().values())

    def _is_finite_with(self, weights: Iterable[Tensor]) -> bool:
        tensors = [*weights, *self.optimizer_tensors().values()]
        return bool(torch.stack([tensor.sum().isfinite().cpu() for tensor in tensors]).all())

    @torch.no_grad()
    def evaluate(
        self, data_loader: DataLoader[Batch], workers: int, batch_limit: int | None = None
    ) -> Evaluation:
        """Scores a data set. Sums are added in the plan's order, so they are equal at any world size."""
        worst_of = partial(heapq.nlargest, WORST_EXAMPLES, key=lambda example: example.badness)
        own: list[Evaluation] = []
        self.model.eval()
        draws = data_loader.plan.epoch()[:batch_limit]
        batches = prefetched(data_loader.load, self.world.share(draws), workers, ahead=workers + 1)
        with self.averaged(), fast_fp32(self.world.device):
            for batch, score in self._scores(batches, max_batches=-(-len(draws) // self.world.mesh.replicas)):
                own.append(Evaluation(score.sums, worst_of(score.examples), batch.errors))
        self.model.train()
        parts = self.world.gather_shares(own)
        sums: defaultdict[str, float] = defaultdict(float)
        for name, value in (item for part in parts for item in part.metrics.items()):
            sums[name] += value
        worst = worst_of(example for part in parts for example in part.worst)
        errors = [error for part in parts for error in part.errors]
        return Evaluation(self.task.summarize(sums), worst, errors)

    def _scores(self, batches: Iterator[Batch], max_batches: int) -> Iterator[tuple[Batch, Score]]:
        """Yields each batch with its score. `max_batches` is the largest number of batches in any process."""
        return ((batch, self.task.score(batch) if batch.count else Score({})) for batch in batches)

    def write(self, folder: Path | None, *, with_optimizer: bool) -> None:
        """Writes a model folder. Every process must call it, and only the first passes a folder."""
        if not folder:
            return
        if self.base:
            (self.base.save_changes if with_optimizer else self.base.save_merged)(self.task, folder)
        else:
            self.task.save(folder)
        if with_optimizer:
            write_tensors(folder / OPTIMIZER, self.optimizer_tensors())

    def load_weights(self, read: Callable[[str], Tensor]) -> None:
        """Loads weights in every process. Only the first calls `read`."""
        unsaved = {*self.base.description.base_weights} if self.base else set()
        for name, tensor in distinct_state(self.model).items():
            if name.endswith((A, B)):  # whose rank may differ
                self.model.get_parameter(name).data = self.world.from_first(partial(read, name)).to(tensor)
            elif name not in unsaved:
                tensor.copy_(self.world.from_first(partial(read, name)))

    def optimizer_tensors(self) -> dict[str, Tensor]:
        """Returns the optimizer state, keyed by weight name so that it survives a reordering."""
        others = self.ema.others if self.ema else {}
        return {f"{name}:{UNAVERAGED}": tensor for name, tensor in others.items()} | {
            f"{name}:{part}": tensor
            for name, weight in self.weights.items()
            for part, tensor in self.optimizer.state.get(weight, {}).items()
            if tensor is not None
        }

    def restore(self, tensors: Mapping[str, Tensor], loss_scale: tuple[float, int] | None) -> None:
        """Restores the loss scale and the state that `optimizer_tensors` returned."""
        if self.loss_scale.is_dynamic and loss_scale:
            self.loss_scale.value, self.loss_scale.good_steps = loss_scale
        grouped = (weight for group in self.optimizer.param_groups for weight in group["params"])
        numbers = {weight: number for number, weight in enumerate(grouped)}
        state: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            name, part = key.rsplit(":", 1)
            if part == UNAVERAGED:
                self.weights[name].detach().copy_(tensor)
            else:
                state[numbers[self.weights[name]]][part] = tensor
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": dict(state)})


def _causal_order(overflow: str | None) -> tuple[bool, ...]:
    """Sorts overflows from cause to effect: weights, then outputs, then gradients."""
    location = overflow or ""
    return not location, location.startswith("the gradient"), not location.startswith("the weight")


_STEPS_TRIED = 20


def common_batch(data_loader: DataLoader[Batch], world: World) -> Batch | None:
    """Returns an early micro-batch, after checking that every process loads the same one."""
    for draw in (draw for step in range(_STEPS_TRIED) for draw in data_loader.plan.step(step)):
        micro = data_loader.load(draw)
        found = world.gather((socket.gethostname(), micro.size, micro.errors))
        for rank, (host, size, errors) in enumerate(found):
            if size != found[0][1]:
                raise UserError(
                    f"process {rank} on {host} does not find the training data that process 0 finds. Every "
                    f"host needs it at the same paths.{listed(errors, 3)}"
                )
        if micro.count:
            return micro
    return None
