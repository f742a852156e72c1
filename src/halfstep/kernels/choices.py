"""Decides which of the GPU's kernels are used: those that match their references, and are faster.

A kernel is named by its back end and its module, as `triton/attention`. It is tried once for each dtype, and
the verdict is cached for that kind of GPU and these versions of the software.
"""

import functools
import hashlib
import importlib.util
import json
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import torch

from halfstep.errors import UserError
from halfstep.files import atomic_write, cache_folder
from halfstep.messages import note

DTYPES = {"flash": (torch.bfloat16, torch.float16), "triton": (torch.float32, torch.bfloat16, torch.float16)}
"""The GPU's back ends, and the types that each takes."""
SLOWER = "it is slower"

chosen: dict[str, bool] = {}
"""Whether this process uses each kernel, by its name and dtype."""
_only: ContextVar[str | None] = ContextVar("only", default=None)
_choosing = threading.Lock()


@contextmanager
def only(kernel: str) -> Iterator[None]:
    """Makes this thread use one kernel, and the references of all others. An empty name selects none."""
    token = _only.set(kernel)
    try:
        yield
    finally:
        _only.reset(token)


def is_allowed(kernel: str) -> bool:
    return _only.get() in (None, kernel)


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Triton needs an Ampere GPU or a later one, as flash attention does. PyTorch brings it on Linux."""
    is_recent = bool(torch.version.cuda) and torch.cuda.get_device_capability(device)[0] >= 8
    return is_recent and importlib.util.find_spec("triton") is not None


def is_chosen(kernel: str, device: torch.device, dtype: torch.dtype) -> bool:
    if (tried := _only.get()) is not None:
        return tried == kernel
    if (key := _key(kernel, dtype)) not in chosen:
        with _choosing:
            if key not in chosen:
                chosen[key] = has_triton(device) and _decide(kernel, device, dtype, None)
    return chosen[key]


def choose_all(
    device: torch.device, dtypes: Iterable[torch.dtype], earlier: Mapping[str, bool]
) -> dict[str, bool]:
    if not has_triton(device):
        return {}
    from halfstep.kernels.trials import TRIALS

    return {
        _key(kernel, dtype): _decide(kernel, device, dtype, earlier.get(_key(kernel, dtype)))
        for dtype in dtypes
        for kernel, trial in TRIALS.items()
        if dtype in trial.dtypes
    }


@functools.cache
def _key(kernel: str, dtype: torch.dtype) -> str:
    return f"{kernel} {str(dtype).removeprefix('torch.')}"


def _decide(kernel: str, device: torch.device, dtype: torch.dtype, earlier: bool | None) -> bool:
    """An earlier choice overrules this GPU's timing, but not a failure."""
    if earlier is False:
        return False
    fault = _fault(kernel, device, dtype)
    if fault and not (earlier and fault == SLOWER):
        note(f"the kernel {_key(kernel, dtype)} is replaced by PyTorch's operations, as {fault}")
        return False
    return True


@functools.cache
def works(kernel: str, device: torch.device, dtype: torch.dtype) -> bool:
    return _fault(kernel, device, dtype) in ("", SLOWER)


def _fault(kernel: str, device: torch.device, dtype: torch.dtype) -> str:
    """An error is not cached, as its cause may be a missing compiler or another job on the GPU."""
    path = _folder(device) / f"{_key(kernel, dtype).replace('/', ' ')}.json"
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads(path.read_bytes())["fault"])
    from halfstep.kernels.trials import fault_of, has_crashed

    _note_trials()
    try:
        with ThreadPoolExecutor(1) as thread:  # which has none of the caller's modes, such as no_grad
            fault = thread.submit(fault_of, kernel, device, dtype).result()
    except Exception as error:
        last_line = str(error).strip().rpartition("\n")[2]
        fault = f"it fails with {type(error).__name__}: {last_line[:200]}"
        if not has_crashed(device):
            return fault
    with suppress(OSError), atomic_write(path) as draft:  # home may be read-only
        draft.write_text(json.dumps({"fault": fault}), encoding="utf-8")
    if has_crashed(device):
        raise UserError(
            f"the kernel {_key(kernel, dtype)} crashed on this GPU: {fault}. Start again, and it is left out."
        )
    return fault


@functools.cache
def _note_trials() -> None:
    note("compiling, checking and timing the kernels. That takes some minutes, once for this kind of GPU")


@functools.cache
def _folder(device: torch.device) -> Path:
    triton = importlib.import_module("triton")
    digest = hashlib.sha256(
        f"{torch.cuda.get_device_name(device)} {torch.__version__} {triton.__version__}".encode()
    )
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return cache_folder("kernels") / digest.hexdigest()[:16]
