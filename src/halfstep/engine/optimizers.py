"""The optimizers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.config.training import OptimizerConfig


class Novograd(torch.optim.Optimizer):
    """Ginsburg et al., 2019: momentum on gradients that are normalised tensor by tensor.

    The second moment starts at the first squared norm, so there is no bias correction.
    """

    def __init__(self, parameters: ParamsT, config: OptimizerConfig) -> None:
        super().__init__(parameters, {"lr": config.lr, "weight_decay": config.weight_decay})
        self.config = config

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        beta1, beta2 = self.config.betas or (0.95, 0.98)
        gain = 1 - beta1 if self.config.grad_averaging else 1
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight].update(momentum=torch.zeros_like(weight), norms=weight.new_zeros(2))
            grads = [weight.grad for weight in weights]
            momenta, norms = (
                [self.state[weight][name] for weight in weights] for name in ("momentum", "norms")
            )

            squares = torch.stack(torch._foreach_norm(grads)).square()
            average, highest = torch.stack(norms).T
            average = torch.where(average == 0, squares, torch.lerp(squares, average, beta2))
            highest = torch.maximum(highest, average)
            torch._foreach_copy_(norms, torch.stack([average, highest], dim=1).unbind())
            factors = gain / ((highest if self.config.amsgrad else average).sqrt() + self.config.eps)

            # A CPU takes one tensor through all the passes while it is in the cache; a GPU takes all at once.
            together = 1 if factors.is_cpu else len(weights)
            for first in range(0, len(weights), together):
                some = slice(first, first + together)
                torch._foreach_mul_(momenta[some], beta1)
                torch._foreach_addcmul_(momenta[some], grads[some], factors[some].unbind())
                if group["weight_decay"]:
                    torch._foreach_add_(momenta[some], weights[some], alpha=gain * group["weight_decay"])
                torch._foreach_add_(weights[some], momenta[some], alpha=-group["lr"])


def _groups(config: OptimizerConfig, weights: list[Tensor]) -> list[dict[str, Any]]:
    if config.decay_vectors:
        return [{"params": weights}]
    matrices = {"params": [weight for weight in weights if weight.ndim > 1]}
    vectors: dict[str, Any] = {
        "params": [weight for weight in weights if weight.ndim <= 1],
        "weight_decay": 0.0,
    }
    return [group for group in (matrices, vectors) if group["params"]]


def build_optimizer(config: OptimizerConfig, weights: Iterable[Tensor]) -> torch.optim.Optimizer:
    parameters = _groups(config, list(weights))
    if config.name == "novograd":
        return Novograd(parameters, config)
    shared: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay, "fused": True}
    if config.name == "sgd":
        return torch.optim.SGD(
            parameters,
            momentum=config.momentum,
            dampening=config.dampening,
            nesterov=config.nesterov,
            **shared,
        )
    adam = torch.optim.AdamW if config.name == "adamw" else torch.optim.Adam
    return adam(
        parameters, betas=config.betas or (0.9, 0.999), eps=config.eps, amsgrad=config.amsgrad, **shared
    )
