"""Fast training and inference for speech models, from NeMo's configs, manifests and model files."""

import importlib
from typing import TYPE_CHECKING, Any

from halfstep.errors import TrainingError, UserError

if TYPE_CHECKING:
    from halfstep.api.exporting import export
    from halfstep.api.loading import load
    from halfstep.api.training import check, train

__all__ = ["TrainingError", "UserError", "check", "export", "load", "train"]

# Imported at first use, so that `halfstep --help` need not wait for PyTorch.
_HOMES = {"load": "loading", "export": "exporting", "train": "training", "check": "training"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'halfstep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"halfstep.api.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
