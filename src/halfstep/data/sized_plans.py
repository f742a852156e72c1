"""Batch plans that go by the examples' sizes, or by a stated global batch."""

import functools
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from halfstep.data.plan import BatchPlan, Draw, Integers

_TRIAL_ORDERS, _ATTEMPTS = 4, 16


@dataclass(frozen=True, eq=False)
class Budget:
    """What each example costs, and the most that one micro-batch may cost."""

    costs: Integers
    most: int


class _Cutter:
    """Cuts stretches of a row of examples into parts. One that is over the limit by itself goes alone."""

    def __init__(self, costs: Integers, most_cost: int | None, most_examples: int) -> None:
        self._sums = np.concatenate([[0], np.cumsum(costs)])
        starts = np.arange(len(costs))
        self._reach = starts + most_examples  # the furthest end of a part, for each start
        if most_cost is not None:
            affordable = self._sums.searchsorted(self._sums[:-1] + most_cost, "right") - 1
            self._reach = np.clip(affordable, starts + 1, self._reach)

    def fewest(self, start: int, stop: int) -> int:
        parts = 0
        while start < stop:
            start, parts = self._reach.item(start), parts + 1
        return parts

    def cut(self, start: int, stop: int, parts: int) -> list[int]:
        """The bounds of that many parts, of about equal cost."""
        earliest = [stop]  # where a part must end for the rest to fit into the parts that are left
        for _ in range(parts - 1):
            earliest.append(int(self._reach.searchsorted(earliest[-1])))
        bounds, sums = [start], self._sums
        for left in range(parts, 0, -1):
            goal = sums.item(start) + (sums.item(stop) - sums.item(start)) // left
            end = int(sums.searchsorted(goal))
            end -= end > 0 and goal - sums.item(end - 1) < sums.item(end) - goal
            start = min(max(end, earliest[left - 1], start + 1), self._reach.item(start), stop - left + 1)
            bounds.append(start)
        return bounds


@dataclass(eq=False, kw_only=True)
class FilledPlan(BatchPlan):
    """Micro-batches that are filled up to a budget, with at most `batch_size` examples.

    Every epoch has the same number of them: as many as a few trial orders need.
    """

    budget: Budget

    def __post_init__(self) -> None:
        trials = range(_TRIAL_ORDERS if self.shuffle else 1)
        self._count = max(self._cutter(self._order(0, trial)).fewest(0, self.examples) for trial in trials)

    @property
    def micro_batches_per_epoch(self) -> int:
        return self._limited(self._count)

    @property
    def global_batch(self) -> int:
        return round(self.examples * min(self.micro_batches_per_step / self._count, 1))

    def _members(self, epoch: int, number: int) -> Integers:
        order, bounds = self._cut(epoch if self.shuffle else 0)
        return order[bounds[number] : bounds[number + 1]]

    def _cutter(self, order: Integers) -> _Cutter:
        return _Cutter(self.budget.costs[order], self.budget.most, self.batch_size)

    @functools.lru_cache(maxsize=3)  # noqa: B019
    def _cut(self, epoch: int) -> tuple[Integers, list[int]]:
        """An order that needs more micro-batches is drawn again. The last resort is known to fit."""
        for key in [*((self.seed, epoch, attempt) for attempt in range(_ATTEMPTS)), (0, 0)]:
            cutter = self._cutter(order := self._order(*key))
            if cutter.fewest(0, self.examples) <= self._count:
                break
        return order, cutter.cut(0, self.examples, self._count)


@dataclass(eq=False, kw_only=True)
class GlobalPlan(BatchPlan):
    """Steps of a stated size, each cut into the fewest micro-batches that `batch_size` and `budget` allow.

    Those two never change which examples a step takes, so `limit` and `drop_last` count whole steps.
    Where the number of micro-batches varies, `micro_batches_per_step` is the most of the first epoch.
    """

    step_size: int
    sizes: Integers | None = None
    """With these, `step_size` is the mean of a step's summed sizes. Without, it counts examples."""
    budget: Budget | None = None

    def __post_init__(self) -> None:
        if self.sizes is None:
            self._steps = self._batches_of(self.step_size)
        else:
            self._steps = min(max(round(int(self.sizes.sum()) / self.step_size), 1), self.examples)
        self._is_regular = self.sizes is None and self.budget is None
        self.micro_batches_per_step = -(-self.step_size // self.batch_size)
        if not self._is_regular:
            _, starts, cutter = self._cut(0)
            self.micro_batches_per_step = max(cutter.fewest(*bounds) for bounds in pairwise(starts))

    @property
    def steps_per_epoch(self) -> int:
        return self._limited(self._steps)

    @property
    def global_batch(self) -> int:
        return self.step_size if self.sizes is None else round(self.examples / self._steps)

    def step(self, step: int) -> list[Draw]:
        epoch, within = divmod(step, self.steps_per_epoch)
        if self._is_regular:  # the same draws as accumulation gives, if the batch size divides the step
            members = self._order(self.seed, epoch)[within * self.step_size : (within + 1) * self.step_size]
            count = self.micro_batches_per_step
            parts = np.split(members, [-(-part * self.step_size // count) for part in range(1, count)])
            return [self._draw(part, epoch, within * count + n) for n, part in enumerate(parts) if len(part)]
        order, starts, cutter = self._cut(epoch if self.shuffle else 0)
        start, stop = starts[within : within + 2]
        bounds = pairwise(cutter.cut(start, stop, cutter.fewest(start, stop)))
        return [self._draw(order[first:last], epoch, within, n) for n, (first, last) in enumerate(bounds)]

    @functools.lru_cache(maxsize=2)  # noqa: B019
    def _cut(self, epoch: int) -> tuple[Integers, list[int], _Cutter]:
        """The epoch's order, the bounds of its steps, and what cuts those."""
        order = self._order(self.seed, epoch)
        if self.sizes is None:
            starts = [*range(0, self.examples, self.step_size), self.examples]
        else:
            starts = _Cutter(self.sizes[order], None, self.examples).cut(0, self.examples, self._steps)
        costs, most = (self.budget.costs, self.budget.most) if self.budget else (self.sizes, None)
        assert costs is not None
        return order, starts, _Cutter(costs[order], most, self.batch_size)
