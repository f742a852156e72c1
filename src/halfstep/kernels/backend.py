"""Chooses the back end that runs each operation.

An operation is a function in `kernels/OP.py` whose body is the PyTorch reference implementation. Its
decorator names the back ends that also implement it: `@operation("cpu")` stands for the function of the same
name and parameters in `kernels/cpu/OP.py`. That function returns None for arguments that it does not support,
and then the next back end runs, or else the reference. A new back end is a folder and an entry in `BACKENDS`.
"""

import functools
import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from halfstep.errors import UserError
from halfstep.kernels import choices
from halfstep.kernels.cpu import machine
from halfstep.messages import note

REFERENCE = "reference"
"""The value of HALFSTEP_KERNELS that selects the reference implementations. `plain` is an older name."""

TRITON = "triton"
"""The value that selects the Triton kernels without their checks, and on a CPU Triton's interpreter."""
_MOST_GPU_VALUES = 2**31 - 2**24
"""The GPU's kernels index with 32 bits."""

Function = TypeVar("Function", bound=Callable[..., Any])

_forced: str | None = None
_is_simulating = ContextVar("is_simulating", default=False)


@functools.cache
def _default() -> str:
    available = machine.instruction_sets()
    if wanted := os.environ.get("HALFSTEP_KERNELS"):
        if wanted == TRITON:
            _require_triton()
        elif wanted not in [*available, REFERENCE, "plain"]:
            names = ", ".join([*available, TRITON, REFERENCE])
            raise UserError(f"HALFSTEP_KERNELS is {wanted!r}, which cannot run here. Use one of: {names}.")
        return REFERENCE if wanted == "plain" else wanted
    if (best := machine.supported_instruction_sets()[0]) not in available:
        instead = f"the slower {available[0]} ones" if available else "slower PyTorch operations"
        note(
            f"the tuned {best} kernels were not built, so {instead} are used. Install gcc or clang, then run "
            "`make -B install`, or `pip install --verbose --force-reinstall --no-deps --no-cache-dir .`."
        )
    return available[0] if available else REFERENCE


def _require_triton() -> None:
    if not importlib.util.find_spec("triton"):
        raise UserError("HALFSTEP_KERNELS is 'triton', which is not installed. Run `pip install triton`.")
    if not (_is_interpreted() or torch.cuda.is_available()):
        raise UserError(
            "HALFSTEP_KERNELS is 'triton', and there is no GPU. Set TRITON_INTERPRET=1 to run its kernels on "
            "the CPU, which is very slow, or unset HALFSTEP_KERNELS."
        )


@functools.cache
def _is_interpreted() -> bool:
    return bool(importlib.import_module("triton").knobs.runtime.interpret)


def in_use() -> str:
    """Returns the instruction set of the C kernels in use, or else `TRITON` or `REFERENCE`."""
    return _forced or _default()


def has_c_kernels() -> bool:
    return in_use() not in (REFERENCE, TRITON)


@contextmanager
def forced(name: str) -> Iterator[None]:
    """Overrides `in_use` within the block."""
    global _forced
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


@contextmanager
def simulating() -> Iterator[None]:
    """Sends tensors on the meta device to the CPU's operators, whose fake implementations only allocate."""
    token = _is_simulating.set(True)
    try:
        yield
    finally:
        _is_simulating.reset(token)


def _cpu_accepts(x: Tensor, module: str) -> bool:
    return (
        (x.is_cpu or (x.is_meta and _is_simulating.get()))
        and x.dtype in (torch.float32, torch.bfloat16)
        and has_c_kernels()
    )


def _gpu_accepts(folder: str, x: Tensor, module: str) -> bool:
    if (wanted := in_use()) == REFERENCE or not (x.is_cuda or wanted == TRITON):
        return False
    if x.dtype not in choices.DTYPES[folder] or not 0 < x.numel() < _MOST_GPU_VALUES:
        return False
    if wanted == TRITON:
        return (
            not _is_simulating.get()
            and folder == TRITON
            and (not x.is_cpu or _is_interpreted())
            and choices.is_allowed(f"{folder}/{module}")
        )
    return choices.is_chosen(f"{folder}/{module}", x.device, x.dtype)


BACKENDS: dict[str, Callable[[Tensor, str], bool]] = {
    "cpu": _cpu_accepts,
    **{folder: functools.partial(_gpu_accepts, folder) for folder in choices.DTYPES},
}
"""Maps each back end's folder to a test of whether it accepts an operation's first argument, in a module."""

_traced: dict[str, Callable[..., Any]] = {}
"""The kernels that `torch.compile` calls. It gets the references of all other operations, and fuses those."""


def prepare_tracing(device: torch.device, dtypes: Iterable[torch.dtype], *operations: Any) -> bool:
    """Gives `torch.compile` the Triton kernels of these operations, if all of them work, however slowly."""
    references = [each.__wrapped__ for each in operations]
    kernels = {f"{TRITON}/{each.__module__.rpartition('.')[2]}" for each in references}
    is_ready = all(dtype in choices.DTYPES[TRITON] for dtype in dtypes)
    if in_use() == TRITON:
        is_ready &= device.type == "cuda" or _is_interpreted()
    else:
        is_ready &= device.type == "cuda" and in_use() != REFERENCE and choices.has_triton(device)
        is_ready = is_ready and all(
            choices.works(each, device, dtype) for each in kernels for dtype in dtypes
        )
    if is_ready:
        _traced.update({each.__name__: implementation(TRITON, each) for each in references})
    return is_ready


@functools.cache
def implementation(name: str, reference: Callable[..., Any]) -> Callable[..., Any]:
    """Imports a back end's version of an operation at first use, so that an unused back end costs nothing."""
    package, _, module = reference.__module__.rpartition(".")
    function: Callable[..., Any] = getattr(
        importlib.import_module(f"{package}.{name}.{module}"), reference.__name__
    )
    return function


def operation(*backends: str) -> Callable[[Function], Function]:
    """Makes a reference implementation try these back ends first, in order."""

    def decorate(reference: Function) -> Function:
        module, function = reference.__module__.rpartition(".")[2], reference.__name__

        @functools.wraps(reference)
        def dispatch(x: Tensor, *arguments: Any, **options: Any) -> Any:
            result = None
            if not torch.compiler.is_compiling():
                for name in backends:
                    if result is None and BACKENDS[name](x, module):
                        result = implementation(name, reference)(x, *arguments, **options)
            elif function in _traced:
                result = _traced[function](x, *arguments, **options)
            return reference(x, *arguments, **options) if result is None else result

        return cast(Function, dispatch)

    return decorate
