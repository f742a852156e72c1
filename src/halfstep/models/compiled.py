"""Telling which of a model's modules train through `torch.compile`.

A new hook within one, or a pass of another shape, type or thread count, compiles it again. That takes
minutes, for which all other processes wait, and after a few times PyTorch stops compiling it at all.
"""

from torch import nn


def within_compiled(model: nn.Module) -> set[nn.Module]:
    """The modules inside those that set `is_compiled`."""
    compiled = (module for module in model.modules() if getattr(module, "is_compiled", False))
    return {inner for module in compiled for child in module.children() for inner in child.modules()}
