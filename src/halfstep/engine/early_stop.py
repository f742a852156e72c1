"""Early stopping. It follows from the validations alone, so resuming does not change it."""

import math

from halfstep.engine.checkpoints import Progress
from halfstep.engine.outline import Outline
from halfstep.messages import counted
from halfstep.observe.display import describe


def reason_to_stop(outline: Outline, progress: Progress) -> str | None:
    config, step, name = outline.config.trainer.early_stop, progress.step, outline.stop_monitor
    if config is None or step not in progress.validations:
        return None
    if step < max(config.min_steps, config.min_epochs * outline.steps_per_epoch):
        return None
    sign = 1 if (config if config.monitor else outline.config.output).mode == "min" else -1
    best, waited = math.inf, 0
    for metrics in progress.validations.values():
        score = sign * metrics.get(name, math.nan)
        best, waited = (score, 0) if score < best - config.min_gain else (best, waited + 1)
    result = describe({f"val_{name}": sign * score})
    if config.good_enough is not None and score < sign * config.good_enough:
        return f"{result} is better than {config.good_enough:g}"
    if config.hopeless is not None and score > sign * config.hopeless:
        return f"{result} is worse than {config.hopeless:g}"
    if waited >= max(config.patience, 1):
        return f"{describe({f'val_{name}': sign * best})} was not bettered in {counted(waited, 'validation')}"
    return None
