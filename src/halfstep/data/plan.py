"""The batch plan: which examples each step takes. It depends on the data, the seed and the step alone."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

SHARDS_IN_WINDOW = 16
_MOST_SEARCHED = 5000


@dataclass(frozen=True)
class Draw:
    """One micro-batch's examples, and the seed of everything random that happens to it."""

    indices: list[int]
    seed: int
    step: int = 0
    """The steps made before its own, in training. Whatever anneals is a function of this."""


@dataclass(eq=False)
class BatchPlan:
    """Micro-batches of `batch_size` examples."""

    examples: int
    batch_size: int
    micro_batches_per_step: int = 1
    shuffle: bool = False
    drop_last: bool = False
    limit: int | float | None = None
    """The most batches in an epoch if a whole number, else their share."""
    seed: int = 0
    shards: NDArray[np.int32] | None = None
    """The archive that holds each example, or -1. Shuffling then reads from a few archives at a time."""

    @property
    def micro_batches_per_epoch(self) -> int:
        return self._limited(self._batches_of(self.batch_size))

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.micro_batches_per_epoch // self.micro_batches_per_step)

    @property
    def global_batch(self) -> int:
        """The examples in a step; their mean, if the number varies."""
        return self.batch_size * self.micro_batches_per_step

    def step(self, step: int) -> list[Draw]:
        """The micro-batches of a step, counted from 0. An epoch's last step may have fewer."""
        epoch, within = divmod(step, self.steps_per_epoch)
        first = within * self.micro_batches_per_step
        last = min(first + self.micro_batches_per_step, self.micro_batches_per_epoch)
        return [self._draw(self._members(epoch, number), epoch, number) for number in range(first, last)]

    def epoch(self) -> list[Draw]:
        """All micro-batches of the first epoch."""
        return [draw for step in range(self.steps_per_epoch) for draw in self.step(step)]

    def largest(self, sizes: Integers, steps: range) -> Draw:
        """The largest micro-batch of these steps, given each example's size.

        Of very many steps only the first are searched, and an outlier that those lack is swapped in.
        """
        draws = (draw for step in steps for draw in self.step(step))
        found = max(itertools.islice(draws, _MOST_SEARCHED), key=lambda draw: sizes[draw.indices].sum())
        longest, *others = sorted(found.indices, key=lambda index: -sizes[index])
        if next(draws, None) and sizes.max() > 1.5 * sizes[longest]:
            return Draw([int(sizes.argmax()), *others], found.seed)
        return found

    def _members(self, epoch: int, number: int) -> Integers:
        return self._order(self.seed, epoch)[number * self.batch_size : (number + 1) * self.batch_size]

    def _batches_of(self, size: int) -> int:
        whole, rest = divmod(self.examples, size)
        return whole + (rest > 0 and not self.drop_last)

    def _limited(self, count: int) -> int:
        if isinstance(self.limit, float):
            return min(count, max(int(count * self.limit), self.limit > 0))
        return count if self.limit is None else min(count, self.limit)

    def _draw(self, members: Integers, *key: int) -> Draw:
        seed = np.random.SeedSequence(self.seed, spawn_key=key).generate_state(1)[0]
        return Draw(members.tolist(), int(seed))

    @functools.lru_cache(maxsize=3)  # noqa: B019 (kept outside the plan, so that it is not pickled)
    def _order(self, seed: int, *key: int) -> Integers:
        if not self.shuffle:
            return np.arange(self.examples)
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
        order = rng.permutation(self.examples)
        if self.shards is None:
            return order
        # The shards are dealt into windows at random, and so are the examples that lie in no shard.
        in_use, shards = np.unique(self.shards, return_inverse=True)
        count = -(-len(in_use) // SHARDS_IN_WINDOW)
        windows = (rng.permutation(len(in_use)) % count)[shards]
        windows = np.where(self.shards < 0, rng.integers(count, size=self.examples), windows)
        return order[np.argsort(windows[order], kind="stable")]
