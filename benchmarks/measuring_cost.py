"""What the always-on measuring and logging add to a step.

    python benchmarks/measuring_cost.py CONFIG MANIFEST [key=value ...] [--steps 200]

Each step of an ordinary run is followed by the bare optimizer step on the same micro-batches, so that both
meet the same machine. Data is loaded in the step's own thread, and that time is taken off.
"""

import argparse
import statistics
import tempfile
import time
from unittest.mock import patch

import halfstep
from halfstep.engine.loop import Loop
from halfstep.engine.steps import Step, Steps

LOG_EVERY, START_UP_STEPS = 10, 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("manifest")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    made: list[Step] = []
    pairs: list[tuple[float, float]] = []
    make, loop_step = Steps.make, Loop._step

    def keeping_make(steps: Steps, lr: float, **options: bool) -> Step:
        made[:] = [make(steps, lr, **options)]
        return made[0]

    def paired_step(loop: Loop) -> None:
        started = time.perf_counter()
        loop_step(loop)
        between = time.perf_counter()
        loop.trainer.step(made[0].micro_batches, 0.0)
        pairs.append((between - started - made[0].cost.waiting_seconds, time.perf_counter() - between))

    total = START_UP_STEPS + args.steps
    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(Steps, "make", keeping_make),
        patch.object(Loop, "_step", paired_step),
    ):
        flags = {"max_steps": total, "val_every": total, "log_every": LOG_EVERY, "workers": 0}
        halfstep.train(args.config, args.overrides, train=args.manifest, out=out, **flags)

    bare = statistics.median(seconds for _, seconds in pairs)
    added = [whole - seconds for whole, seconds in pairs]
    # The median passes over the machine's hiccups, but would also pass over the steps that log.
    steady = list(enumerate(added[START_UP_STEPS:], 1))
    logged = statistics.median(seconds for number, seconds in steady if number % LOG_EVERY == 0)
    others = statistics.median(seconds for number, seconds in steady if number % LOG_EVERY)
    each = others + (logged - others) / LOG_EVERY
    print(f"a bare step: {1000 * bare:.1f} ms")
    print(
        f"added: {1000 * others:.2f} ms to a step, {1000 * logged:.2f} ms to one that logs: {each / bare:.2%}"
    )
    once = sum(added[:START_UP_STEPS]) - START_UP_STEPS * each
    print(f"once (warming up, the largest batch, the profiled step and the advice): {once:.2f} s")


if __name__ == "__main__":
    main()
