"""From a split's clips to planned and loaded micro-batches of waves, for any task on speech."""

from typing import Any

import numpy as np

from halfstep.config.speech_data import SpeechSplit, TrainSplit
from halfstep.config.training import TrainingConfig
from halfstep.data.plan import BatchPlan, Integers
from halfstep.data.sized_plans import Budget, FilledPlan, GlobalPlan
from halfstep.errors import UserError
from halfstep.messages import counted, note


def plan_batches(lengths: Integers, split: SpeechSplit, config: TrainingConfig, rate: int) -> BatchPlan:
    """The plan that the split's settings ask for, over clips with these numbers of samples."""
    trainer, limit, budget = config.trainer, split.limit_batches, _budget(lengths, split, rate)
    common: dict[str, Any] = {
        "examples": len(lengths),
        "batch_size": split.batch_size or len(lengths),
        "seed": config.seed,
        "limit": limit * trainer.devices if isinstance(limit, int) else limit,
    }
    if isinstance(split, TrainSplit):
        common |= {"shuffle": split.shuffle, "drop_last": split.drop_last}
        full = split.global_batch or (not split.needs_lengths and split.batch_size)
        if split.drop_last and full and len(lengths) < full:
            raise UserError(
                f"{config.spelling('data.train.drop_last')} drops all {len(lengths)} training clips, as they "
                f"do not fill a batch of {full}. Switch it off, or use a smaller "
                f"{config.spelling('data.train.global_batch') if split.global_batch else '--batch-size'}."
            )
        stated = common | {"limit": limit, "budget": budget}
        if split.global_batch:
            return GlobalPlan(**stated, step_size=split.global_batch)
        if split.global_batch_seconds:
            return GlobalPlan(
                **stated, step_size=max(round(split.global_batch_seconds * rate), 1), sizes=lengths
            )
        common["micro_batches_per_step"] = trainer.devices * trainer.accumulate
    return FilledPlan(**common, budget=budget) if budget else BatchPlan(**common)


def _budget(lengths: Integers, split: SpeechSplit, rate: int) -> Budget | None:
    if split.batch_seconds is None:
        return None
    costs = lengths
    if split.quadratic_seconds:
        costs = np.ceil(lengths * (1 + lengths / (split.quadratic_seconds * rate))).astype(np.int64)
    budget = Budget(costs, min(round(split.batch_seconds * rate), int(costs.sum())))
    if over := int((costs > budget.most).sum()):
        note(
            f"a batch of {split.batch_seconds:g} s is too small for {counted(over, 'clip')}; each goes alone"
        )
    return budget
