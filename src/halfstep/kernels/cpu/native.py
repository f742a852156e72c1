"""Calls the C kernels through ctypes."""

import ctypes
import functools
from pathlib import Path

import torch
from torch import Tensor

from halfstep.kernels import backend, operators
from halfstep.kernels.cpu import machine

Argument = Tensor | list[Tensor] | torch.dtype | int | float | None


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(machine.library_path(name)))
    pytorch = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"))))
    library.set_up(pytorch.torch_parallel_for, pytorch.torch_get_num_threads, machine.has_bf16_dot())
    return library


def _to_c(argument: Argument) -> object:
    if argument is None:
        return None
    if isinstance(argument, int):  # first, since a test for Tensor is slow
        return ctypes.c_int64(argument)
    if isinstance(argument, Tensor):
        assert argument.is_contiguous() and argument.is_cpu
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, list):
        assert all(tensor.is_contiguous() and tensor.is_cpu for tensor in argument)
        return (ctypes.c_void_p * len(argument))(*(tensor.data_ptr() for tensor in argument))
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    if isinstance(argument, torch.dtype):
        argument = argument == torch.bfloat16
    return ctypes.c_int64(argument)


def in_pairs(dtype: torch.dtype) -> bool:
    """Returns whether a kernel that can also multiply in fp32 should multiply pairs of bf16 values.

    Beside AMX that instruction is slower than fp32's, and other CPUs without it have to widen the pairs.
    """
    return dtype == torch.bfloat16 and backend.in_use() == "avx512" and machine.has_fast_bf16_dot()


def call(function: str, *arguments: Argument) -> None:
    """Passes tensors as pointers, floats as double, integers as int64_t, and a dtype as an `is_bf16` flag."""
    if not operators.is_fake() and getattr(_library(backend.in_use()), function)(*map(_to_c, arguments)):
        raise MemoryError(f"the {function} kernel could not allocate its scratch memory")


operator = functools.partial(operators.operator, "CPU")
no_flops = operators.no_flops
