"""Finding where a step stops being finite."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from torch import Tensor, nn


def first_overflow(
    model: nn.Module, passes: Callable[[], Tensor], weights: Mapping[str, Tensor]
) -> str | None:
    """Runs `passes`, forward and backward, and describes the first place with NaN or infinity.

    The loss is the first number that `passes` gives.
    """
    found: list[str] = []

    def check(place: str, value: object) -> None:
        if not found and not all(tensor.isfinite().all() for tensor in _tensors_in(value)):
            found.append(place)

    def after_forward(name: str, module: nn.Module, inputs: object, output: object) -> None:
        check(f"the input of {name}", inputs)
        check(f"the output of {name}", output)

    hooks = [
        module.register_forward_hook(partial(after_forward, name))
        for name, module in model.named_modules()
        if name
    ]
    for name, weight in weights.items():
        check(f"the weight {name}", weight)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            hooks.append(weight.register_hook(partial(check, f"the gradient of {name}")))
    try:
        if not passes()[0].isfinite() and (not found or found[0].startswith("the gradient")):
            found.insert(0, "the loss")
    finally:
        for hook in hooks:
            hook.remove()
    return found[0] if found else None


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in(list(vars(value).values()))
