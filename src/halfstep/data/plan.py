"""The batch plan: which examples each step takes. It depends on the data, the seed and the step alone."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Draw:
    """One micro-batch's examples, and the seed of everything random that happens to it."""

    indices: list[int]
    seed: int


@dataclass(frozen=True)
class BatchPlan:
    examples: int
    batch_size: int
    micro_batches_per_step: int = 1
    shuffle: bool = False
    drop_last: bool = False
    limit: int | float | None = None
    """The most micro-batches in an epoch if a whole number, else their share."""
    seed: int = 0

    @property
    def micro_batches_per_epoch(self) -> int:
        whole, rest = divmod(self.examples, self.batch_size)
        count = whole + (rest > 0 and not self.drop_last)
        if isinstance(self.limit, float):
            return min(count, max(int(count * self.limit), self.limit > 0))
        return count if self.limit is None else min(count, self.limit)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.micro_batches_per_epoch // self.micro_batches_per_step)

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.micro_batches_per_step

    def step(self, step: int) -> list[Draw]:
        """The micro-batches of a step, counted from 0. An epoch's last step may have fewer."""
        epoch, within = divmod(step, self.steps_per_epoch)
        first = within * self.micro_batches_per_step
        last = min(first + self.micro_batches_per_step, self.micro_batches_per_epoch)
        return [self._draw(epoch, number) for number in range(first, last)]

    def epoch(self) -> list[Draw]:
        """All micro-batches of the first epoch."""
        return [self._draw(0, number) for number in range(self.micro_batches_per_epoch)]

    def _draw(self, epoch: int, number: int) -> Draw:
        places = range(number * self.batch_size, min((number + 1) * self.batch_size, self.examples))
        indices = _order(self.examples, self.seed, epoch)[places].tolist() if self.shuffle else list(places)
        seed = np.random.SeedSequence(self.seed, spawn_key=(epoch, number)).generate_state(1)[0]
        return Draw(indices, int(seed))


@functools.lru_cache(maxsize=2)
def _order(examples: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch,))).permutation(examples)
