"""The optimizers and the learning-rate schedules."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from halfstep.config.training import OptimizerConfig, ScheduleConfig
from halfstep.kernels.devices import fast_fp32
from halfstep.kernels.linear import batched_matmul
from halfstep.kernels.momentum import norms_of, scaled_momentum_step

_MOST_STACKED = 2**24
"""Muon orthogonalizes matrices of one shape together, up to this many values at a time."""


class Novograd(torch.optim.Optimizer):
    """NovoGrad (Ginsburg et al., 2019) applies momentum to gradients that are normalized per tensor.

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
            if not weights:
                continue
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight].update(momentum=torch.zeros_like(weight), norms=weight.new_zeros(2))
            grads = [weight.grad for weight in weights]
            momenta = [self.state[weight]["momentum"] for weight in weights]
            norms = [self.state[weight]["norms"] for weight in weights]

            squares = norms_of(*grads).square()
            average, highest = torch.stack(norms).T
            average = torch.where(average == 0, squares, torch.lerp(squares, average, beta2))
            highest = torch.maximum(highest, average)
            torch._foreach_copy_(norms, torch.stack([average, highest], dim=1).unbind())
            factors = gain / ((highest if self.config.amsgrad else average).sqrt() + self.config.eps)

            scaled_momentum_step(
                factors, weights, grads, momenta, beta1, gain * group["weight_decay"], group["lr"]
            )


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the groups that have `is_orthogonalized` set, and AdamW for the others.

    Updates are scaled to AdamW's size (Liu et al., 2025), so both share a learning rate. PyTorch's Muon is
    not used because it iterates in bf16, whose rounding would make a run depend on its number of devices.
    """

    MOMENTUM = 0.95
    on_whole: Callable[[Callable[[Tensor], Tensor], Tensor, Tensor], Tensor] | None = None
    """For sharded weights, it applies a function to the whole of the update that a weight has a shard of."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("is_orthogonalized")]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in filter(lambda group: group.get("is_orthogonalized"), groups):
            for weights in self._alike([weight for weight in group["params"] if weight.grad is not None]):
                self._update(weights, group["lr"], group["weight_decay"])

    def _alike(self, weights: list[Tensor]) -> Iterator[list[Tensor]]:
        """Groups the weights that can be stacked. Shards go one by one, in every process alike."""
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[id(weight) if self.on_whole else weight.shape].append(weight)
        for alike in by_shape.values():
            together = max(_MOST_STACKED // max(alike[0].numel(), 1), 1)
            yield from (alike[first : first + together] for first in range(0, len(alike), together))

    def _update(self, weights: list[Tensor], lr: float, decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:  # AdamW expects a `step` in every state that it loads
                self.state[weight].update(momentum=torch.zeros_like(weight), step=weight.new_zeros(()))
        grads: list[Any] = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, grads, 1 - self.MOMENTUM)
        updates = torch.stack(torch._foreach_lerp(grads, momenta, self.MOMENTUM))
        updates = self.on_whole(_direction, weights[0], updates) if self.on_whole else _direction(updates)
        torch._foreach_mul_(weights, 1 - lr * decay)
        torch._foreach_add_(weights, updates.unbind(), alpha=-lr)


def _direction(updates: Tensor) -> Tensor:
    matrices = _orthogonalized(updates.flatten(2))
    return (matrices * (0.2 * math.sqrt(max(matrices.shape[1:])))).reshape(updates.shape)


def _orthogonalized(matrices: Tensor) -> Tensor:
    """Moves the singular values of [count, rows, columns] near 1, by five Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalized(matrices.mT).mT
    x = matrices.contiguous() / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min(1e-7)
    with fast_fp32(x.device):
        for _ in range(5):
            gram = batched_matmul(x, x.mT)
            x = batched_matmul(batched_matmul(gram, gram, gram, beta=-4.775, alpha=2.0315), x, x, beta=3.4445)
    return x


def _groups(config: OptimizerConfig, weights: list[Tensor]) -> list[dict[str, Any]]:
    if config.decay_vectors:
        return [{"params": weights}] if weights else []
    matrices, vectors = ([w for w in weights if (w.ndim > 1) == is_matrix] for is_matrix in (True, False))
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


def build_optimizer(
    config: OptimizerConfig, weights: Iterable[Tensor], in_layers: Iterable[Tensor] = ()
) -> torch.optim.Optimizer:
    """`in_layers` are the weights of the repeated layers, which embeddings and output layers are not."""
    weights, hidden = list(weights), set[Tensor]()
    if config.name == "muon":  # a depthwise filter is no matrix
        hidden = {weight for weight in in_layers if weight.ndim > 1 and weight.shape[1] > 1}
    parameters = _groups(config, [weight for weight in weights if weight not in hidden])
    if matrices := [weight for weight in weights if weight in hidden]:
        parameters.append({"params": matrices, "is_orthogonalized": True})
    if config.name == "novograd":
        return Novograd(parameters, config)
    shared: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay, "fused": True}
    if config.name == "sgd":
        shared |= config.model_dump(include={"momentum", "dampening", "nesterov"})
        return torch.optim.SGD(parameters, **shared)
    adam = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "muon": Muon}[config.name]
    betas = config.betas or (0.9, 0.999)
    return adam(parameters, betas=betas, eps=config.eps, amsgrad=config.amsgrad, **shared)


def state_copies(config: OptimizerConfig) -> int:
    """Returns how many tensors of each weight's size the optimizer keeps."""
    return {"novograd": 1, "sgd": int(config.momentum > 0)}.get(config.name, 2 + config.amsgrad)


class Schedule:
    def __init__(self, config: ScheduleConfig, lr: float, run_steps: int, epoch_steps: int = 1) -> None:
        self.config, self.lr, self.epoch_steps = config, lr, epoch_steps
        self.total = config.total_steps or run_steps
        self.warmup = self._length(config.warmup_steps, config.warmup_ratio)
        self.hold = self._length(config.hold_steps, config.hold_ratio)
        self.floor = self._length(config.floor_steps, config.floor_ratio) if config.name == "cosine" else 0

    def _length(self, steps: int | None, ratio: float | None) -> int:
        return steps if steps is not None else int((ratio or 0) * self.total)

    def __call__(self, step: int) -> float:
        """Returns the learning rate of a step, counted from 0."""
        config, lr, warmup = self.config, self.lr, self.warmup
        if config.name == "noam":
            step = max(step, 1)
            scaled = lr * (config.model_width or 1) ** -0.5
            return scaled * step * warmup**-1.5 if step <= warmup else max(scaled * step**-0.5, config.min_lr)
        if warmup and step <= warmup:
            return lr * step / warmup if self.floor else lr * (step + 1) / (warmup + 1)
        if step < warmup + self.hold or config.name == "constant":
            return lr
        if config.name == "step":
            decays = (step - warmup - self.hold) // (config.step_size or self.epoch_steps)
            return max(lr * (config.gamma or 1) ** decays, config.min_lr)
        if config.name == "cyclic":
            return self._cycled(step - warmup - self.hold)
        return config.min_lr if step > self.total else self._decayed(step)

    def _cycled(self, step: int) -> float:
        config = self.config
        up, down = config.step_size_up, config.step_size_down or config.step_size_up
        cycle, position = divmod(step, up + down)
        scales = {"triangular": 1, "triangular2": 0.5**cycle, "exp_range": (config.gamma or 1) ** step}
        height = min(position / up, (up + down - position) / down) * scales[config.mode]
        return config.min_lr + (self.lr - config.min_lr) * height

    def _decayed(self, step: int) -> float:
        config, lr, start = self.config, self.lr, self.warmup + self.hold
        done = min((step - start) / max(self.total - self.floor - start, 1), 1)
        match config.name:
            case "cosine":
                return config.min_lr + (lr - config.min_lr) * (1 + math.cos(math.pi * done)) / 2
            case "linear" | "polynomial":
                power = config.power if config.name == "polynomial" else 1
                return config.min_lr + (lr - config.min_lr) * (1 - done) ** power
            case "square":
                return max(lr * (1 - done) ** 2, config.min_lr)
            case "square_root":
                return max(lr * math.sqrt(1 - step / self.total), config.min_lr)
            case "one_minus_square_root":
                return max(lr * (1 - math.sqrt(done)), config.min_lr)
            case "inverse_square_root":
                return lr * math.sqrt((self.warmup + 1) / (step + 1))
            case _:  # noam_hold
                ratio = max(self.warmup, 1) / max(step - self.hold, 1)
                return max(lr * ratio**config.decay_rate, config.min_lr)

    @property
    def peak(self) -> float:
        return self.lr if self.config.name == "cyclic" else self(self.warmup)
