"""The trainer for tensor parallelism, pipeline parallelism and FSDP."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from halfstep.config.training import TrainingConfig
from halfstep.data.loader import Batch
from halfstep.engine.checkpoints import OPTIMIZER
from halfstep.engine.distributed.model_parallel import ShardedModel, WeightSource
from halfstep.engine.distributed.pipeline import Pipeline
from halfstep.engine.distributed.shards import apply_to_whole, gather, scatter
from halfstep.engine.distributed.world import World
from halfstep.engine.optim import Muon
from halfstep.engine.precision import Precision, first_overflow
from halfstep.engine.task import ModelParallelTask, Score, Task
from halfstep.engine.trainer import Trainer
from halfstep.formats.folder import WEIGHTS
from halfstep.formats.tensors import LARGEST_FILE, write_tensors
from halfstep.kernels.momentum import norms_of

SMALLEST_FILE = 2**26
_SCALARS = (":step", ":norms")
"""The optimizer state that does not have its weight's shape, and so is not sharded."""


class ModelParallelTrainer(Trainer[Batch]):
    """Trains this process's shards. Checkpoints hold unsharded tensors, so any layout can resume them."""

    runner: Pipeline[Batch]

    def __init__(
        self,
        task: Task[Batch],
        config: TrainingConfig,
        world: World,
        precision: Precision,
        values: WeightSource,
    ) -> None:
        self.sharded = ShardedModel(
            task.model,
            world,
            precision.weight_dtype,
            config.trainer.recompute,
            config.trainer.sequence_parallel,
        )
        self.sharded.fill(values)
        super().__init__(task, config, world, precision)
        self.flops_share = self.sharded.flops_share
        is_primary = [self.sharded.placements[name].is_primary(world.coordinate) for name in self.weights]
        self._counts = torch.tensor(is_primary, dtype=precision.weight_dtype, device=world.device)
        if isinstance(self.optimizer, Muon) and world.mesh.tp * world.mesh.fsdp > 1:
            self._placements = {
                weight: self.sharded.placements[name] for name, weight in self.weights.items()
            }
            self.optimizer.on_whole = self._on_whole

    def _on_whole(self, function: Callable[[Tensor], Tensor], weight: Tensor, stacked: Tensor) -> Tensor:
        return apply_to_whole(
            lambda whole: function(whole[None])[0], self._placements[weight], stacked[0], self.world
        )[None]

    def _set_up_model(self, filler: Batch | None) -> tuple[dict[str, Tensor], Pipeline[Batch]]:
        trained = {name: local for name, local in self.sharded.local_weights.items() if local.requires_grad}
        return trained, Pipeline(self.sharded, 1 + len(self.task.term_names), filler)

    def _norm_of(self, grads: list[Tensor]) -> Tensor:
        """Returns the global norm, so that all processes skip a step or lower the loss scale together."""
        squares = (norms_of(*grads).square() * self._counts).sum()
        return self.world.sum(squares).sqrt()

    def _overflows(self, micro_batches: Sequence[Batch], count: float) -> list[tuple[str | None, list[str]]]:
        usable, found = [micro for micro in micro_batches if micro.count], []
        loss_of = partial(self._loss, divide_by=count, dtype=self.precision.dtype)
        for index in range(max(self.world.gather(len(usable)))):
            own = usable[index : index + 1]
            passes = partial(self.runner.forward_backward, own, 1, loss_of, 1.0)
            location = first_overflow(self.model, passes, self.weights)
            found += [(location, micro.sources) for micro in own]
        return found

    def has_finite_state(self) -> bool:
        return all(self.world.gather(self._is_finite_with(self.sharded.local_weights.values())))

    def _scores(self, batches: Iterator[Batch], max_batches: int) -> Iterator[tuple[Batch, Score]]:
        """Scores the batches. FSDP needs equally many forward passes in every process, so it adds fillers."""
        for _ in range(max_batches):
            batch = next(batches, None)
            if batch and batch.count:
                yield batch, self.runner.forward(partial(self.task.score, batch))
                continue
            if self.world.mesh.fsdp > 1 and self.runner.filler:
                self.runner.forward(partial(self.task.score, self.runner.filler))
            if batch:
                yield batch, Score({})
        self.sharded.release()

    def write(self, folder: Path | None, *, with_optimizer: bool) -> None:
        self.optimizer.zero_grad()
        # Writing a file takes about as much memory as the gradients have just freed.
        own_bytes = sum(local.nbytes for local in self.weights.values())
        most_bytes = min(max(own_bytes // 2, SMALLEST_FILE), LARGEST_FILE)
        files = {WEIGHTS: self.sharded.full_weights()}
        files |= {OPTIMIZER: self._full_optimizer_state()} if with_optimizer else {}
        for name, tensors in files.items():
            if folder:
                write_tensors(folder / name, tensors, most_bytes)
            else:
                deque(tensors, maxlen=0)
        if folder:
            cast(ModelParallelTask, self.task).describe(folder)

    def _full_optimizer_state(self) -> Iterator[tuple[str, Tensor]]:
        own = self.optimizer_tensors()
        scalars = {key: tensor.cpu() for key, tensor in own.items() if key.endswith(_SCALARS)}
        is_sent = self.world.rank % (self.world.size // self.world.mesh.pp) == 0  # once for each stage
        shares = self.world.gather(scalars if is_sent else {})
        yield from {key: tensor for share in shares for key, tensor in share.items()}.items()
        for key in sorted(set[str]().union(*self.world.gather(own.keys() - scalars))):
            placement = self.sharded.placements[key.rpartition(":")[0]]
            yield key, gather(placement, own.get(key), self.sharded.dtype, self.world)

    def load_weights(self, read: Callable[[str], Tensor]) -> None:
        self.sharded.fill(WeightSource(read))

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor], loss_scale: tuple[float, int] | None) -> None:
        """Restores the optimizer state. Only the first process reads `tensors`."""
        world, own = self.world, dict[str, Tensor]()
        scalars = world.from_first(lambda: {k: tensors[k].clone() for k in tensors if k.endswith(_SCALARS)})
        for key in world.from_first(lambda: list(tensors)):
            local = self.weights.get(name := key.rpartition(":")[0])
            if local is not None:
                own[key] = scalars[key] if key in scalars else torch.empty_like(local)
            if key not in scalars:
                read = partial(tensors.__getitem__, key)
                scatter(read, self.sharded.placements[name], own.get(key), self.sharded.dtype, world)
        super().restore(own, loss_scale)
