"""Choosing the parts of a model that training leaves as they are."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from halfstep.errors import UserError
from halfstep.messages import listed
from halfstep.nn.norms import BatchNorm
from halfstep.nn.weights import LayerStack, Weighted


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Returns the model's repeated layers, lowest first."""
    return [layer for stack in model.modules() if isinstance(stack, LayerStack) for layer in stack]


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Returns whether a pattern names a weight or a module around it. It may leave out the leading parts."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def require_matches(key: str, patterns: list[str], names: list[str]) -> None:
    """Refuses a pattern that matches none of the names."""
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            kinds = (".".join("*" if part.isdecimal() else part for part in n.split(".")) for n in names)
            choices = dict.fromkeys(kind.removesuffix(".weight").removesuffix(".bias") for kind in kinds)
            raise UserError(
                f"{key} has {pattern!r}, which matches nothing. Use a part of one of these names:"
                f"{listed([*choices], 40)}"
            )


def freeze_lowest(model: nn.Module, count: int) -> None:
    """Freezes this many layers, and the modules that come before them."""
    remaining = {weight for layer in layers_of(model)[:count] for weight in layer.parameters()}
    for weight in model.parameters():
        if remaining:
            remaining.discard(weight.requires_grad_(False))


def freeze_statistics(model: nn.Module) -> None:
    """Makes each batch norm use its running statistics if, and only if, its weight is frozen."""
    for norm in model.modules():
        if isinstance(norm, BatchNorm):
            norm.is_frozen = not norm.weight.requires_grad


def after_first_trained(model: nn.Module) -> set[nn.Module]:
    """Returns the modules that the backward pass can reach: all but the frozen layers at the bottom."""
    reached = set(model.modules())
    first = next((weight for weight in model.parameters() if weight.requires_grad), None)
    order = {weight: number for number, weight in enumerate(model.parameters())}
    for layer in layers_of(model):
        if first is None or all(order[weight] < order[first] for weight in layer.parameters()):
            reached -= set(layer.modules())
    return reached


def backward_share(model: nn.Module) -> float:
    """Estimates the share of a whole backward pass that freezing leaves, from the layers' sizes.

    A weight costs as much for its own gradient as for that of its input. An adapter also has a forward pass.
    """
    parts = [part for layer in layers_of(model) for part in layer.modules() if isinstance(part, Weighted)]
    if all(part.weight.requires_grad for part in parts):
        return 1.0
    reached = after_first_trained(model)
    work = sum(part.weight.numel() * (part.weight.requires_grad + (part in reached)) for part in parts)
    adapters = sum(
        weight.numel()
        for name, weight in model.named_parameters()
        if ".lora." in name and weight.requires_grad
    )
    return (work + 3 * adapters) / (2 * sum(part.weight.numel() for part in parts))
