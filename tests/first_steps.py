"""Runs the first training step of a family's tiny model."""

from typing import NamedTuple

import pytest
import torch

from halfstep.engine.distributed.world import World
from halfstep.engine.precision import Precision
from halfstep.engine.setup.launch import Request
from halfstep.engine.setup.run import Checked, Setup
from halfstep.kernels.padding import to_device


class Step(NamedTuple):
    loss: float
    gradient: torch.Tensor
    code_logits: list[torch.Tensor]
    buffers: list[torch.Tensor]


def first_step(tiny, family, device, precision="fp32", seen=None, like=None, more=()):
    """Runs one step. A quantizer picks the codes that it picked in the step `like`.

    Otherwise rounding turns a near tie between two codes, and one other target changes the gradient a lot.
    """
    code_logits = []

    def noise(logits):
        code_logits.append(logits := logits.detach())
        wanted = to_device(like.code_logits[len(code_logits) - 1], logits.device) if like else logits
        return wanted - logits

    config, overrides, flags = tiny(family)
    setup = Setup(
        Request.of(config, [*overrides, *more], flags | {"device": device}), World(), Checked(), resumes=False
    )
    prepared = setup.prepare(*setup.open_data())
    with prepared.placed(World()) as world, pytest.MonkeyPatch.context() as patch:
        patch.setattr("halfstep.models.wav2vec2.quantizer.gumbel_noise", noise)
        trainer, data_loader = prepared.trainer(world, Precision(precision, "")), prepared.task.train
        assert all(weight.device.type == device for weight in trainer.weights.values())
        trainer.loss_scale.value = min(trainer.loss_scale.value, 16)  # so that the step is made only once
        if seen is not None:
            seen.clear()
        result = trainer.step([data_loader.load(draw) for draw in data_loader.plan.step(0)], 0.001)
        gradient = torch.cat([weight.grad.flatten() for weight in trainer.weights.values()])
        return Step(result.loss, gradient, code_logits, [*trainer.model.buffers()])
