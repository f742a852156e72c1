"""How much the processes of a run send one another."""

from functools import partial

import pytest
from jobs import numbers_exchanged

import halfstep
from halfstep.engine.distributed.processes import run_in_processes


@pytest.mark.slow
def test_gradients_are_exchanged_once_in_a_step_of_many_micro_batches(tones, tmp_path, forked_workers):
    flags = dict(train=tones / "train.json", out=tmp_path, max_steps=5, accumulate=6, batch_size=1)
    exchanged = run_in_processes(partial(numbers_exchanged, (tones / "tiny.yaml", [], flags)), 2)
    parameters = halfstep.check(tones / "tiny.yaml", train=tones / "train.json").parameters
    # Batch-norm statistics and a few counts come on top of the gradients.
    assert 5 * parameters <= exchanged < 5 * 1.2 * parameters
