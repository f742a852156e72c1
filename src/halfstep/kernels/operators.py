"""Registers the wrappers of kernels as PyTorch operators."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, cast

import torch

from halfstep.kernels.backend import Function
from halfstep.kernels.flops import Count, LabeledOperator
from halfstep.messages import note

WRAPPERS: dict[str, LabeledOperator] = {}
_operators = torch.library.Library("halfstep", "DEF")
_is_fake = ContextVar("is_fake", default=False)
is_fake = _is_fake.get
"""Returns whether an operator runs only for the shapes of its outputs."""


def no_flops(*_: object) -> int:
    """Returns the FLOP count of an operator that is neither a matmul nor a convolution."""
    return 0


def _needs_dispatcher() -> bool:
    """PyTorch's dispatcher takes longer than a small kernel, so only profilers and tracers get it."""
    try:  # no public function tells whether either is active
        return torch._C._autograd._profiler_enabled() or torch._C._len_torch_dispatch_stack() > 0
    except AttributeError:
        _note_slower_calls()
        return True


@functools.cache
def _note_slower_calls() -> None:
    note(f"with PyTorch {torch.__version__}, every kernel call goes through the dispatcher, which is slower")


def operator(
    dispatch_key: str, *mutated: str, flops: Count, recomputed: Count = no_flops
) -> Callable[[Function], Function]:
    """Registers a wrapper as `torch.ops.halfstep.NAME`, for profilers and `torch.compile`.

    The wrapper allocates its outputs and has kernels fill them, without reading a tensor's values. Its
    fake implementation is therefore the same function with the kernels skipped. `flops` counts a call's work,
    and `recomputed` the part of it that repeats the forward pass.
    """

    def register(function: Function) -> Function:
        def fake(*arguments: Any) -> object:
            token = _is_fake.set(True)
            try:
                return function(*arguments)
            finally:
                _is_fake.reset(token)

        name = function.__name__.lstrip("_")
        _operators.define(name + torch.library.infer_schema(function, mutates_args=mutated))
        WRAPPERS[name] = LabeledOperator(function, flops, recomputed)
        _operators.impl(name, WRAPPERS[name], dispatch_key)
        _operators.impl(name, fake, "Meta")
        dispatched = getattr(torch.ops.halfstep, name).default
        parameters = inspect.signature(function).parameters.values()
        doubles = [place for place, parameter in enumerate(parameters) if parameter.annotation is float]

        def run(*arguments: Any) -> object:
            if torch.compiler.is_compiling() or _needs_dispatcher():
                return dispatched(*arguments)
            converted = list(arguments)
            for place in doubles:  # as the dispatcher does, or C would get a whole number as an integer
                converted[place] = float(converted[place])
            return function(*converted)

        return cast(Function, run)

    return register
